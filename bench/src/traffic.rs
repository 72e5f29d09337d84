//! What the dashboard's figures, the metrics and the log cost a decision.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::sync::mpsc;
use std::time::Duration;

use tidegate_testkit::{Nginx, Redis, free_port};

use crate::measure::{self, OTHER_CORE, SUBJECT_CORE, Sample};
use crate::program::{gate, round};

/// The difference is smaller than that between rounds, so there are many.
const ROUNDS: usize = 15;

pub(crate) fn run() {
    measure::pin_this_thread(OTHER_CORE);
    let (redis, site) = (Redis::start(), Nginx::start("", "return 200 'hello';"));
    measure::pin_this_thread(SUBJECT_CORE);
    measure::heading(
        "With figures kept and a dashboard open, beside `keep_traffic = false`",
        &["CPU µs", "p50 µs", "p99 µs"],
    );
    let on_redis = format!(", url = '{}', prefix = 'bench'", redis.url());
    let proxy = format!("[proxy]\nupstream = 'http://127.0.0.1:{}'", site.port);
    for (case, store, listener, mode) in [
        ("`/v1/check`, memory", "", "[api]", "check"),
        ("`/v1/check`, Redis", &on_redis, "[api]", "check"),
        ("proxy, memory", "", &proxy, "get"),
    ] {
        let [(admin, watched), (_, plain)] = [true, false].map(|keeps| {
            let admin = free_port();
            (admin, gate(&format!("store = {{ keep_traffic = {keeps}{store} }}\nadmin = {{ listen = {admin}, token = 't' }}\n{listener}")))
        });
        measure::compare_over(
            ROUNDS,
            case,
            measure::Target::NoColumn,
            || while_watched(admin, || round(&watched.0, watched.1, mode)),
            || round(&plain.0, plain.1, mode),
        );
    }
}

/// Makes the calls of an open dashboard and of Prometheus, every two seconds.
fn while_watched(admin: u16, load: impl FnOnce() -> Sample) -> Sample {
    let (running, stop) = mpsc::channel::<()>();
    let watcher = std::thread::spawn(move || {
        let mut pause = Duration::from_secs(1);
        while stop.recv_timeout(std::mem::replace(&mut pause, Duration::from_secs(2)))
            == Err(mpsc::RecvTimeoutError::Timeout)
        {
            for path in ["/v1/traffic", "/v1/status", "/v1/bans", "/metrics"] {
                let (mut socket, mut reply) =
                    (TcpStream::connect(("127.0.0.1", admin)).unwrap(), String::new());
                write!(socket, "GET {path} HTTP/1.0\r\nAuthorization: Bearer t\r\n\r\n").unwrap();
                socket.read_to_string(&mut reply).unwrap();
                assert!(reply.starts_with("HTTP/1.0 200"), "{reply}");
            }
        }
    });
    let sample = load();
    drop(running);
    watcher.join().unwrap();
    sample
}
