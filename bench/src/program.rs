//! Starts the program, and puts it under `wrk`.

use std::io::read_to_string;
use std::process::{Command, Stdio};
use std::time::Duration;

use tempfile::TempDir;
use tidegate_testkit::Process;

use crate::measure::{self, OTHER_CORE, ROUND, Sample};

const CONNECTIONS: &str = "64";
/// How long each server has the load at a time, and in all, when several take turns.
const TURN: Duration = Duration::from_millis(100);
const TIME_OF_ALL_TURNS: Duration = Duration::from_secs(5);
/// How long `wrk` takes to make its requests and to connect.
const START_TIME: Duration = Duration::from_millis(250);
/// The load names its clients in `X-Forwarded-For`.
pub(crate) const TRUSTED: &str = "clients.trusted_proxies = '127.0.0.1'";
/// A rule that refuses nobody.
pub(crate) const WIDE_RULE: &str = "rule = [{ name = 'r', limit = '100000/1m' }]";

/// A server, and the kind of requests in `lua/wrk.lua` that it is to get.
#[derive(Clone, Copy)]
pub(crate) struct Loaded<'a> {
    pub server: &'a Process,
    pub port: u16,
    pub mode: &'a str,
}

/// Starts a gate with a rule that refuses nobody. `tables` ends in the listener's.
pub(crate) fn gate(tables: &str) -> (Process, u16, TempDir) {
    gate_with_policy(&format!("{TRUSTED}\n{WIDE_RULE}\n{tables}"))
}

/// Starts a gate whose `policy` ends in its listener's table.
pub(crate) fn gate_with_policy(policy: &str) -> (Process, u16, TempDir) {
    let folder = TempDir::new().unwrap();
    let (process, port) = Process::serve(|port| {
        std::fs::write(folder.path().join("tidegate.toml"), format!("{policy}\nlisten = {port}"))
            .unwrap();
        let mut command = tidegate(&folder);
        command.arg("serve").stderr(Stdio::null());
        command
    });
    (process, port, folder)
}

pub(crate) fn tidegate(folder: &TempDir) -> Command {
    let mut command = Command::new(std::env::current_exe().unwrap().with_file_name("tidegate"));
    command.current_dir(folder);
    command
}

/// Sends one round of the requests that `mode` names in `lua/wrk.lua`. The details are the server's
/// CPU time for each request, p50 and p99.
pub(crate) fn round(server: &Process, port: u16, mode: &str) -> Sample {
    let before = measure::cpu_micros(server.0.id());
    let Report { requests, micros, p50, p99 } = finish_load(start_load(port, mode, ROUND), mode);
    let cpu = measure::cpu_micros(server.0.id()) - before;
    Sample { per_second: requests / micros * 1e6, details: vec![cpu / requests, p50, p99] }
}

/// Returns each server's CPU time for a request, in microseconds. The servers take short turns
/// under load, so that a change in the machine's speed meets them all alike.
pub(crate) fn cpu_by_turns(servers: &[Loaded<'_>]) -> Vec<f64> {
    let cpu = |loaded: &Loaded<'_>| measure::cpu_micros(loaded.server.0.id());
    let before: Vec<_> = servers.iter().map(cpu).collect();
    let duration = TIME_OF_ALL_TURNS * servers.len() as u32;
    let mut loads = Vec::new();
    for loaded in servers {
        let load = start_load(loaded.port, loaded.mode, duration);
        std::thread::sleep(START_TIME);
        load.signal("STOP");
        loads.push(load);
    }
    let mut running: Vec<_> = loads.iter_mut().collect();
    while !running.is_empty() {
        running.retain_mut(|load| {
            load.signal("CONT");
            std::thread::sleep(TURN);
            load.signal("STOP");
            load.exit().is_none()
        });
    }
    let measured = servers.iter().zip(loads).zip(before);
    measured
        .map(|((loaded, load), before)| {
            (cpu(loaded) - before) / finish_load(load, loaded.mode).requests
        })
        .collect()
}

/// What `wrk` reports. The times are in microseconds.
struct Report {
    requests: f64,
    micros: f64,
    p50: f64,
    p99: f64,
}

fn start_load(port: u16, mode: &str, duration: Duration) -> Process {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/lua/wrk.lua");
    let scheme = if mode == "tls" { "https" } else { "http" };
    let mut wrk = Command::new("taskset");
    wrk.args(["-c", &OTHER_CORE.to_string(), "wrk", "-t", "1", "-c", CONNECTIONS, "-s", script]);
    wrk.args(["-d", &duration.as_secs().to_string(), "--timeout", "20"]);
    wrk.args([&format!("{scheme}://127.0.0.1:{port}"), "--", mode]);
    Process::spawn(wrk.stdout(Stdio::piped()))
}

/// Waits for a load to end, and checks that its requests got the answers that they were meant to.
fn finish_load(mut load: Process, mode: &str) -> Report {
    let report = read_to_string(load.0.stdout.take().unwrap()).unwrap();
    let numbers = measure::numbers(report.split_once("result").expect("wrk reports").1);
    let [requests, micros, errors, refused, p50, p99] = numbers[..] else { panic!("{report}") };
    let is_as_meant = if mode == "flood" { refused > 0.99 * requests } else { refused == 0.0 };
    assert!(errors == 0.0 && is_as_meant, "{report}");
    Report { requests, micros, p50, p99 }
}
