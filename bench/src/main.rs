//! Tidegate beside its baselines. `bench/run` builds and runs this; arguments pick sections.

mod bare_server;
mod cost;
mod faults;
mod floors;
mod grpc;
mod http;
mod layer;
mod live;
mod measure;
mod memory;
mod pauses;
mod peers;
mod program;
mod redis;
mod replay;
mod saving;
mod short_pauses;
mod siege;
mod traffic;
mod wide;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() {
    let sections: [(&str, fn()); _] = [
        ("redis", redis::run),
        ("bytes", redis::bytes),
        ("memory", memory::run),
        ("tower", layer::run),
        ("wide", wide::run),
        ("pauses", pauses::run),
        ("saving", saving::run),
        ("live", live::run),
        ("cost", cost::run),
        ("siege", siege::run),
        ("http", http::run),
        ("grpc", grpc::run),
        ("traffic", traffic::run),
        ("replay", replay::run),
        ("faults", faults::run),
    ];
    let wanted: Vec<String> = std::env::args().skip(1).collect();
    if let [role, port] = &wanted[..]
        && role == grpc::IDLE_SERVER
    {
        return grpc::serve_idly(port.parse().unwrap());
    }
    if let [role, port, work, policy @ ..] = &wanted[..]
        && role == bare_server::ROLE
    {
        return bare_server::serve(port.parse().unwrap(), work, policy.first());
    }
    let names = sections.map(|(name, _)| name);
    assert!(wanted.iter().all(|name| names.contains(&name.as_str())), "the sections are {names:?}");
    for (name, run) in sections {
        if wanted.is_empty() || wanted.iter().any(|wanted| wanted == name) {
            run();
        }
    }
}
