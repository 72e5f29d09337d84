//! `tidegate replay` of a long combined log, beside `awk` counting requests by address and minute.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::net::Ipv4Addr;
use std::process::{Command, Stdio};
use std::time::Instant;

use tempfile::TempDir;

use crate::measure::{self, SUBJECT_CORE, Sample};

const COUNT_BY_MINUTE: &str =
    "{ n[$1 substr($4, 1, 18)]++ } END { for (k in n) if (n[k] > 100) over++; print over }";
const ONE_RULE: &str = "rule = [{ name = 'all', limit = '100/1m' }]";
const THREE_RULES: &str = "rule = [{ name = 'all', limit = '100/1m' }, { name = 'search', match.path = '/search/**', limit = '20/1m' },
    { name = 'login', match = { method = 'POST', path = '/login' }, failure = true, limit = '5/10m', ban = '30m' }]";
const AGENT: &str = "Mozilla/5.0 (X11; Linux x86_64) AppleWebKit/537.36 (KHTML, like Gecko) Chrome/150.0.0.0 Safari/537.36";
const PER_SECOND: u64 = 120;

pub(crate) fn run() {
    measure::pin_this_thread(SUBJECT_CORE);
    measure::heading("`replay` in lines a second, beside a one-line `awk` count", &["peak MiB"]);
    let folder = TempDir::new().unwrap();
    for (lines, policies) in [
        (1_000_000, &[("one rule", ONE_RULE)][..]),
        (10_000_000, &[("one rule", ONE_RULE), ("three rules, with bans", THREE_RULES)]),
    ] {
        write_log(&folder, lines);
        for (name, policy) in policies {
            std::fs::write(folder.path().join("tidegate.toml"), policy).unwrap();
            let (mut replay, mut awk) = (crate::program::tidegate(&folder), Command::new("awk"));
            replay.arg("replay");
            awk.arg(COUNT_BY_MINUTE);
            measure::compare(
                &format!("{lines} lines, {name}"),
                || round(&replay, &folder, lines),
                || round(&awk, &folder, lines),
            );
        }
    }
}

/// Visitors come and go, 2,000 at a time. One line in 20 is a scraper's, one in 100 a login, and
/// one in 25 is a little late.
fn write_log(folder: &TempDir, lines: u64) {
    let (mut log, mut state) =
        (BufWriter::new(File::create(folder.path().join("access.log")).unwrap()), 0);
    for line in 0..lines {
        let mut pick = |choices: u64| measure::random(&mut state, choices);
        let visitor = if pick(20) == 0 { pick(3) } else { 3 + line / 20 + pick(2_000) };
        let client = Ipv4Addr::from_bits((visitor as u32 + 1).wrapping_mul(2_654_435_761));
        let time = (line / PER_SECOND).saturating_sub(if pick(25) == 0 { pick(5) } else { 0 });
        let (request, status) = match pick(100) {
            0 => ("POST /login".into(), if visitor < 3 { 401 } else { 302 }),
            1..10 => (format!("GET /search/all?q=word{}", pick(9_999)), 200),
            10..40 => (format!("GET /products/{}", pick(99_999)), 200),
            _ => (format!("GET /assets/app-{:x}.js", pick(999)), 304),
        };
        let stamp =
            format!("07/Jan/2030:{:02}:{:02}:{:02} +0000", time / 3600, time / 60 % 60, time % 60);
        writeln!(log, "{client} - - [{stamp}] \"{request} HTTP/1.1\" {status} {} \"https://shop.example/\" \"{AGENT}\"", pick(50_000)).unwrap();
    }
    log.into_inner().unwrap().sync_all().unwrap();
}

fn round(program: &Command, folder: &TempDir, lines: u64) -> Sample {
    let mut timed = Command::new("/usr/bin/time");
    timed.args(["-f", "%M"]).arg(program.get_program()).args(program.get_args()).arg("access.log");
    let started = Instant::now();
    let output = timed.current_dir(folder).stdout(Stdio::null()).output().unwrap();
    let per_second = lines as f64 / started.elapsed().as_secs_f64();
    let kibibytes: f64 =
        String::from_utf8(output.stderr).unwrap().trim().parse().expect("it succeeds");
    Sample { per_second, details: vec![kibibytes / 1024.0] }
}
