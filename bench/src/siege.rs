//! What an ordinary visitor and the probes get from a gate that is under attack.

use std::net::{Ipv4Addr, SocketAddr};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use tempfile::TempDir;
use tidegate_testkit::{Attack, Nginx, Process, Siege, connect_from, free_port};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::{sleep, timeout};

use crate::measure::{self, OTHER_CORE, SUBJECT_CORE};
use crate::program::tidegate;

const OPEN_FILES: usize = 1_024;
const DURATION: Duration = Duration::from_secs(8);
const VISITOR: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 2);
const VISIT_PAUSE: Duration = Duration::from_millis(20);
const MAX_WAIT: Duration = Duration::from_secs(1);
/// The default budget, and 100 MiB.
const MAX_MEBIBYTES: usize = 356;

/// What one client saw of its requests.
#[derive(Default)]
struct Visits {
    count: usize,
    failed: usize,
    slowest: Duration,
}

pub(crate) fn run() {
    let files = TempDir::new().unwrap();
    std::fs::File::create(files.path().join("endless")).unwrap().set_len(1 << 30).unwrap();
    measure::pin_this_thread(OTHER_CORE);
    // nginx reads a whole body before it proxies it, so `/upload` waits as an application would.
    let site = Nginx::start(
        "sendfile on;",
        &format!(
            "location / {{ return 200 'hello'; }} location /endless {{ root {}; }}
             location /upload {{ proxy_pass http://127.0.0.1:$server_port/; }}",
            files.path().display()
        ),
    );

    println!("\n### A visitor and the probes, with {OPEN_FILES} files and the default budget\n");
    println!(
        "| attack | connections | addresses | visitor's failures | slowest ms | probe's failures | slowest ms | peak MiB | target |"
    );
    println!("|{}", " --- |".repeat(9));
    let alone = Attack::ALL.map(|attack| (format!("{attack:?}"), vec![attack]));
    for (case, attacks) in alone.into_iter().chain([("all at once".into(), Attack::ALL.to_vec())]) {
        if case.contains(&std::env::var("CASE").unwrap_or_default()) {
            for addresses in [1, 200] {
                besiege(&case, &attacks, addresses, site.port);
            }
        }
    }
}

/// How many connections each attack has. One over HTTP/2 with 200 streams needs fewer.
fn connections(attack: Attack) -> usize {
    if attack.has_many_streams() { 200 } else { 1_600 }
}

fn besiege(case: &str, attacks: &[Attack], addresses: usize, site_port: u16) {
    let (gate, proxy, admin, _folder) = start_gate(site_port);
    let mut total = 0;
    let (visitor, probe) = measure::block_on(async {
        let mut siege = Siege::default();
        for attack in attacks {
            for _ in 0..connections(*attack) / if attacks.len() > 1 { 4 } else { 1 } {
                let from = Ipv4Addr::new(127, 0, 1, (total % addresses) as u8 + 1);
                siege.add(*attack, 1, from, proxy);
                total += 1;
            }
        }
        // They have threads of their own, so that they do not wait for the attackers' turns.
        let [visitor, probe] = [(proxy, "/"), (admin, "/readyz")].map(|(address, path)| {
            tokio::task::spawn_blocking(move || measure::block_on(visit(address, path)))
        });
        (visitor.await.unwrap(), probe.await.unwrap())
    });

    let peak = gate.peak_memory() >> 20;
    let is_met =
        [&visitor, &probe].iter().all(|visits| visits.failed == 0 && visits.slowest < MAX_WAIT)
            && peak <= MAX_MEBIBYTES;
    let cells = |visits: &Visits| {
        format!("{} of {} | {}", visits.failed, visits.count, visits.slowest.as_millis())
    };
    let target = if is_met { "met" } else { "**missed**" };
    println!(
        "| {case} | {total} | {addresses} | {} | {} | {peak} | {target} |",
        cells(&visitor),
        cells(&probe)
    );
}

/// Returns the gate, and the addresses of its proxy and its admin API.
fn start_gate(site_port: u16) -> (Process, SocketAddr, SocketAddr, TempDir) {
    let folder = TempDir::new().unwrap();
    let admin_port = free_port();
    let (gate, port) = Process::serve(|port| {
        let policy = format!(
            "admin.listen = {admin_port}
             proxy = {{ listen = {port}, upstream = 'http://127.0.0.1:{site_port}' }}
             rule = [{{ name = 'login', match.path = '/login', key = 'form.user', limit = '100000/1m' }}]"
        );
        std::fs::write(folder.path().join("tidegate.toml"), policy).unwrap();
        let mut command = Command::new("taskset");
        command.args([
            "-c",
            &SUBJECT_CORE.to_string(),
            "prlimit",
            &format!("--nofile={OPEN_FILES}"),
        ]);
        command.arg(tidegate(&folder).get_program()).arg("serve");
        command.current_dir(&folder).stderr(Stdio::null());
        command
    });
    let [proxy, admin] =
        [port, admin_port].map(|port| SocketAddr::from((Ipv4Addr::LOCALHOST, port)));
    (gate, proxy, admin, folder)
}

/// Asks for `path` again and again, each time on a new connection.
async fn visit(address: SocketAddr, path: &str) -> Visits {
    let request = format!("GET {path} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n");
    let ask = async || {
        let mut socket = connect_from(VISITOR, address).await?;
        socket.write_all(request.as_bytes()).await?;
        let mut answer = String::new();
        socket.read_to_string(&mut answer).await?;
        Ok::<_, std::io::Error>(answer)
    };
    let mut visits = Visits::default();
    let end = Instant::now() + DURATION;
    while Instant::now() < end {
        sleep(VISIT_PAUSE).await;
        let asked = Instant::now();
        let answer = timeout(DURATION, ask()).await;
        visits.count += 1;
        if !matches!(&answer, Ok(Ok(answer)) if answer.starts_with("HTTP/1.1 200")) {
            eprintln!("a request for {path} got {answer:?}");
            visits.failed += 1;
        }
        visits.slowest = visits.slowest.max(asked.elapsed());
    }
    visits
}
