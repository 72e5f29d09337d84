//! Starts the program, and puts it under `wrk`.

use std::process::{Command, Stdio};

use tempfile::TempDir;
use tidegate_testkit::Process;

use crate::measure::{self, OTHER_CORE, ROUND, Sample};

const CONNECTIONS: &str = "64";
/// The load names its clients in `X-Forwarded-For`.
pub(crate) const TRUSTED: &str = "clients.trusted_proxies = '127.0.0.1'";

/// Starts a gate with a rule that refuses nobody. `tables` ends in the listener's.
pub(crate) fn gate(tables: &str) -> (Process, u16, TempDir) {
    gate_with_policy(&format!(
        "{TRUSTED}\nrule = [{{ name = 'r', limit = '100000/1m' }}]\n{tables}"
    ))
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
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/lua/wrk.lua");
    let scheme = if mode == "tls" { "https" } else { "http" };
    let mut wrk = Command::new("taskset");
    wrk.args(["-c", &OTHER_CORE.to_string(), "wrk", "-t", "1", "-c", CONNECTIONS, "-s", script]);
    wrk.args([
        "-d",
        &ROUND.as_secs().to_string(),
        &format!("{scheme}://127.0.0.1:{port}"),
        "--",
        mode,
    ]);
    let before = measure::cpu_micros(server.0.id());
    let report = String::from_utf8(wrk.output().unwrap().stdout).unwrap();
    let cpu = measure::cpu_micros(server.0.id()) - before;

    let numbers = measure::numbers(report.split_once("result").expect("wrk reports").1);
    let [requests, micros, errors, refused, p50, p99] = numbers[..] else { panic!("{report}") };
    let is_as_meant = if mode == "flood" { refused > 0.99 * requests } else { refused == 0.0 };
    assert!(errors == 0.0 && is_as_meant, "{report}");
    Sample { per_second: requests / micros * 1e6, details: vec![cpu / requests, p50, p99] }
}
