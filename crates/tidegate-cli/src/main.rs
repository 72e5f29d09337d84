//! The `tidegate` program.

mod admin;
mod api;
mod body;
mod commands;
mod demo;
mod envoy;
mod gate;
mod guard;
mod logs;
mod metrics;
mod occasional;
mod openapi;
mod probes;
mod proxy;
mod reload;
mod replay;
mod reply;
mod running;
mod server;
mod suggest;
mod upstream;
mod webhook;

use std::process::ExitCode;

use clap::Parser;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    let command = commands::Cli::parse();

    command.run().unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::FAILURE
    })
}
