//! The program's CPU time for each request, beside that of nginx with `limit_req`.

use tempfile::TempDir;
use tidegate_testkit::{Nginx, Redis};

use crate::bare_server;
use crate::measure::{self, OTHER_CORE, SUBJECT_CORE, Target};
use crate::program::{Loaded, TRUSTED, WIDE_RULE, cpu_by_turns, gate, gate_with_policy};

const NGINX_ZONES: &str =
    "set_real_ip_from 127.0.0.1; real_ip_header X-Forwarded-For; limit_req_status 429;
    limit_req_zone $binary_remote_addr zone=wide:32m rate=100000r/m;
    limit_req_zone $binary_remote_addr zone=narrow:1m rate=1r/m;";
const NGINX_LIMIT: &str = "limit_req zone=wide burst=100000 nodelay;";
/// What Tidegate tells a site, so that both proxies do the same work.
const NGINX_FORWARDING: &str = "proxy_http_version 1.1; proxy_set_header Connection '';
    proxy_set_header Host $http_host; proxy_set_header X-Real-IP $remote_addr;
    proxy_set_header X-Forwarded-For $proxy_add_x_forwarded_for;
    proxy_set_header X-Forwarded-Proto $scheme; proxy_set_header X-Forwarded-Host $http_host;
    proxy_pass http://site;";
/// By default nginx passes a large response through small buffers and a file, which costs it more.
const NGINX_STREAMING: &str = "proxy_buffering off; proxy_buffer_size 64k; proxy_buffers 4 64k;";
const NARROW_RULE: &str = "rule = [{ name = 'r', limit = '1/1m' }]";
/// A ratio of 0.91 is 10% more CPU time.
const LOG_TARGET: Target = Target::Ratio(0.91);
/// And one of 0.953 is 5% more.
const CONDITION_TARGET: Target = Target::Ratio(0.953);

pub(crate) fn run() {
    let files = TempDir::new().unwrap();
    let identity = rcgen::generate_simple_self_signed(["localhost".into()]).unwrap();
    let pem = identity.cert.pem() + &identity.signing_key.serialize_pem();
    for (name, bytes) in
        [("64kB", vec![b'x'; 64_000]), ("4MB", vec![b'x'; 4_000_000]), ("tls.pem", pem.into())]
    {
        std::fs::write(files.path().join(name), bytes).unwrap();
    }
    let folder = files.path().display();

    measure::pin_this_thread(OTHER_CORE);
    let redis = Redis::start();
    let site = Nginx::start(
        "sendfile on;",
        &format!("location / {{ return 200 'hello'; }} location ~ B$ {{ root {folder}; }}"),
    );
    measure::pin_this_thread(SUBJECT_CORE);
    let nginx = |listen_options, server: &str| {
        let upstream = format!(
            "server 127.0.0.1:{}; keepalive 256; keepalive_requests 1000000000;",
            site.port
        );
        Nginx::listening(
            listen_options,
            &format!("{NGINX_ZONES} upstream site {{ {upstream} }}"),
            server,
            &[],
        )
    };
    let forwarding = format!("location / {{ {NGINX_LIMIT} {NGINX_FORWARDING} }}");
    let answering = nginx("", &format!("location / {{ {NGINX_LIMIT} empty_gif; }}"));
    let proxying = nginx("", &forwarding);
    let streaming = nginx("", &format!("{NGINX_STREAMING} {forwarding}"));
    let refusing =
        nginx("", &format!("location / {{ limit_req zone=narrow; {NGINX_FORWARDING} }}"));
    let certificate =
        format!("ssl_certificate {folder}/tls.pem; ssl_certificate_key {folder}/tls.pem;");
    let securing = nginx("ssl", &format!("ssl_protocols TLSv1.3; {certificate} {forwarding}"));

    let on_redis = &*format!("store = {{ url = '{}', prefix = 'bench' }}", redis.url());
    let proxy = &*format!("[proxy]\nupstream = 'http://127.0.0.1:{}'", site.port);
    let secure_proxy =
        format!("{proxy}\ntls = {{ cert = '{folder}/tls.pem', key = '{folder}/tls.pem' }}");

    measure::table(
        "CPU time for a request: that of nginx with `limit_req` over the program's",
        &["case", "Tidegate µs", "nginx µs", "ratio", "target", "hyper alone", "with the library"],
    );
    for (case, store, listener, mode, nginx, target) in [
        ("proxy, memory", "", proxy, "get", &proxying, Target::Ratio(0.95)),
        ("proxy, Redis", on_redis, proxy, "get", &proxying, Target::Ratio(0.85)),
        ("`/v1/check`, memory", "", "[api]", "check", &answering, Target::Ratio(0.95)),
        ("`/v1/check`, Redis", on_redis, "[api]", "check", &answering, Target::Ratio(0.75)),
        ("forward-auth, memory", "", "[api]", "auth", &answering, Target::Unset),
        ("forward-auth, Redis", on_redis, "[api]", "auth", &answering, Target::Ratio(0.75)),
        ("a flood of refused requests", "", proxy, "flood", &refusing, Target::Ratio(0.95)),
        ("a browser's headers and cookies", "", proxy, "browser", &proxying, Target::Ratio(0.9)),
        ("a POST of 2 kB", "", proxy, "post", &proxying, Target::Ratio(0.9)),
        ("answers of 64 kB", "", proxy, "64kB", &streaming, Target::Ratio(0.9)),
        ("answers of 4 MB", "", proxy, "4MB", &streaming, Target::Ratio(0.9)),
        ("a new connection for each request", "", proxy, "close", &proxying, Target::Ratio(0.9)),
        ("TLS", "", &secure_proxy, "tls", &securing, Target::Ratio(0.9)),
    ] {
        if is_wanted(case) {
            let rule = if mode == "flood" { NARROW_RULE } else { WIDE_RULE };
            let policy = format!("{TRUSTED}\n{rule}\n{store}");
            let row = Row { case, policy: &policy, listener, mode, target };
            row.compare_with(nginx, site.port);
        }
    }

    measure::table(
        "CPU time for a request: the proxy's without a feature over that with it",
        &["case", "with µs", "without µs", "ratio", "target"],
    );
    let logged = &*format!("{WIDE_RULE}\n{proxy}\naccess_log = 'access.jsonl'");
    let with_patterns = &*format!("{}\n{proxy}", rules_with_agent_patterns(200));
    for (case, with, mode, target) in [
        ("access log, a small request", logged, "get", LOG_TARGET),
        ("access log, a browser's request", logged, "browser", LOG_TARGET),
        ("200 user-agent patterns", with_patterns, "browser", CONDITION_TARGET),
    ] {
        if is_wanted(case) {
            let gates = [gate_with_policy(&format!("{TRUSTED}\n{with}")), gate(proxy)];
            let cpu = cpu_by_turns(&gates.each_ref().map(|(server, port, _)| Loaded {
                server,
                port: *port,
                mode,
            }));
            println!("{}", cells(case, cpu[0], cpu[1], target));
        }
    }
}

/// Returns the wide rule, beside one that denies `count` made-up crawlers by wildcards.
fn rules_with_agent_patterns(count: usize) -> String {
    let mut state = 0;
    let patterns = (0..count).map(|number| {
        let letters =
            (0..4 + number % 6).map(|_| char::from(b'a' + measure::random(&mut state, 26) as u8));
        let ending = ["bot", "spider", "-crawler", "/*compatible"][number % 4];
        format!("'*{}{ending}*'", letters.collect::<String>())
    });
    let patterns = patterns.collect::<Vec<_>>().join(", ");
    let denying =
        format!("{{ name = 'bots', action = 'deny', match.header.user-agent = [{patterns}] }}");
    WIDE_RULE.replace(']', &format!(", {denying}]"))
}

/// One row of the table beside nginx.
struct Row<'a> {
    case: &'a str,
    /// The policy, without the table of its listener.
    policy: &'a str,
    listener: &'a str,
    mode: &'a str,
    target: Target,
}

impl Row<'_> {
    /// Measures the gate, `nginx` and the two bare servers, and prints the row.
    fn compare_with(&self, nginx: &Nginx, site_port: u16) {
        let Self { case, policy, listener, mode, target } = *self;
        let (gate, port, _folder) = gate_with_policy(&format!("{policy}\n{listener}"));
        let is_forwarded = !matches!(mode, "check" | "auth" | "flood");
        let work = if is_forwarded { &site_port.to_string() } else { mode };
        let bare = [None, Some(policy)].map(|policy| bare_server::start(work, policy));

        let nginx_mode = if matches!(mode, "check" | "auth") { "get" } else { mode };
        let mut servers = vec![
            Loaded { server: &gate, port, mode },
            Loaded { server: &nginx.process, port: nginx.port, mode: nginx_mode },
        ];
        // The bare servers do not speak TLS.
        if mode != "tls" {
            servers.extend(bare.iter().map(|(server, port)| Loaded { server, port: *port, mode }));
        }
        let cpu = cpu_by_turns(&servers);
        let [alone, with_library] = [2, 3].map(|index| {
            cpu.get(index).map_or(String::new(), |bare| format!("{:.2}", cpu[1] / bare))
        });
        println!("{} {alone} | {with_library} |", cells(case, cpu[0], cpu[1], target));
    }
}

fn cells(case: &str, ours: f64, theirs: f64, target: Target) -> String {
    let ratio = theirs / ours;
    format!("| {case} | {ours:.1} | {theirs:.1} | {ratio:.2} |{}", target.cell(ratio))
}

/// The variable `CASE` picks the rows whose names contain it.
fn is_wanted(case: &str) -> bool {
    case.contains(&std::env::var("CASE").unwrap_or_default())
}
