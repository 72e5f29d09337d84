//! Two gates through short pauses of Redis, under a `concurrency` rule, a failure rule and a quota.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::thread::{scope, sleep};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde_json::{Value, json};
use tempfile::TempDir;
use tidegate_testkit::{Process, Redis};

use crate::program::gate_with_policy;

const PAUSES: usize = 6;
const BETWEEN_PAUSES: Duration = Duration::from_millis(1_500);
/// For each pause, so many clients have spent their count and have not been refused yet.
const SPENT_PER_PAUSE: usize = 25;
const RULES: &str = "rule = [
    { name = 'slots', match.path = '/slots', key = 'global', algorithm = 'concurrency', limit = 50 },
    { name = 'login', match.path = '/login', key = 'attr.user', failure = true, limit = '5/10m', ban = '30m' },
    { name = 'quota', match.path = '/quota', key = 'attr.user', limit = '10/1mo' }]";

/// One of the rules, and its clients.
struct Case {
    label: &'static str,
    path: &'static str,
    honest_callers: usize,
    /// What a client may spend, or 0 if nothing stays spent.
    count: usize,
}

const CASES: [Case; 3] = [
    Case {
        label: "`concurrency`, 45 callers for 50 slots",
        path: "/slots",
        honest_callers: 45,
        count: 0,
    },
    Case {
        label: "failures, five right passwords at once",
        path: "/login",
        honest_callers: 5,
        count: 5,
    },
    Case { label: "a monthly quota", path: "/quota", honest_callers: 5, count: 10 },
];

#[derive(Default)]
struct Tally {
    /// When an honest request was refused.
    refusals: Mutex<Vec<Instant>>,
    honest: AtomicUsize,
    spent_tries: AtomicUsize,
    spent_admitted: AtomicUsize,
    /// How many pauses have begun.
    pauses: AtomicUsize,
    is_over: AtomicBool,
}

/// A connection to a gate's API.
struct Api(BufReader<TcpStream>);

pub(crate) fn run() {
    println!("\n### Two gates through {PAUSES} short pauses of Redis, with a timeout of 100 ms\n");
    println!(
        "| rule | pause, ms | honest requests | refused | the latest, ms after Redis was back | tries by clients who had spent their count | admitted |\n|{}",
        " --- |".repeat(7)
    );
    for case in &CASES {
        for pause in [150, 300] {
            case.run(Duration::from_millis(pause));
        }
    }
}

impl Case {
    fn run(&self, pause: Duration) {
        let redis = Redis::start_freezable();
        let gates = [(); 2].map(|()| gate(&redis));
        let ports = gates.each_ref().map(|(_, port, _)| *port);
        // Each gate hears of the other within two seconds.
        sleep(Duration::from_secs(3));
        let mut apis = ports.map(Api::connect);
        for client in 0..PAUSES * SPENT_PER_PAUSE {
            for hit in 0..self.count {
                assert!(apis[hit % 2].visit(self.path, &format!("spent {client}"), "failure"));
            }
        }

        let tally = &Tally::default();
        let mut paused = Vec::new();
        scope(|scope| {
            for caller in 0..self.honest_callers {
                scope.spawn(move || {
                    self.keep_calling(Api::connect(ports[caller % 2]), caller, tally)
                });
            }
            for caller in 0..if self.count > 0 { SPENT_PER_PAUSE } else { 0 } {
                scope.spawn(move || self.keep_trying_spent(ports.map(Api::connect), caller, tally));
            }
            for _ in 0..PAUSES {
                sleep(BETWEEN_PAUSES);
                let began = Instant::now();
                redis.process.signal("STOP");
                tally.pauses.fetch_add(1, Relaxed);
                sleep(pause);
                redis.process.signal("CONT");
                paused.push(began..Instant::now());
            }
            sleep(BETWEEN_PAUSES);
            tally.is_over.store(true, Relaxed);
        });

        let refusals = tally.refusals.lock();
        let since_back = |refused: &Instant| {
            let before = paused.iter().rfind(|pause| pause.start <= *refused);
            refused.duration_since(before.expect("nobody is refused before the first pause").end)
        };
        let latest = refusals.iter().map(since_back).max();
        let [honest, tries, admitted] = [&tally.honest, &tally.spent_tries, &tally.spent_admitted]
            .map(|count| count.load(Relaxed));
        println!(
            "| {} | {} | {honest} | {} | {} | {} |",
            self.label,
            pause.as_millis(),
            refusals.len(),
            latest.map_or(String::new(), |latest| latest.as_millis().to_string()),
            if self.count > 0 { format!("{tries} | {admitted}") } else { " |".into() }
        );
    }

    /// Under the quota it is a new customer after every five requests. Otherwise all callers are one user.
    fn keep_calling(&self, mut api: Api, caller: usize, tally: &Tally) {
        for request in (0..).take_while(|_| !tally.is_over.load(Relaxed)) {
            let user = if self.path == "/quota" {
                format!("{caller} {}", request / 5)
            } else {
                "honest".into()
            };
            tally.honest.fetch_add(1, Relaxed);
            if !api.visit(self.path, &user, "success") {
                tally.refusals.lock().push(Instant::now());
            }
            sleep(Duration::from_millis(2));
        }
    }

    /// Each pause brings another spent client, whose first try comes during it.
    fn keep_trying_spent(&self, mut apis: [Api; 2], caller: usize, tally: &Tally) {
        for attempt in (caller..).take_while(|_| !tally.is_over.load(Relaxed)) {
            if let Some(pause) = tally.pauses.load(Relaxed).checked_sub(1) {
                let user = format!("spent {}", pause * SPENT_PER_PAUSE + caller);
                tally.spent_tries.fetch_add(1, Relaxed);
                let is_admitted = apis[attempt % 2].visit(self.path, &user, "failure");
                tally.spent_admitted.fetch_add(is_admitted.into(), Relaxed);
            }
            sleep(Duration::from_millis(10));
        }
    }
}

impl Api {
    fn connect(port: u16) -> Self {
        Self(BufReader::new(TcpStream::connect(("127.0.0.1", port)).unwrap()))
    }

    /// Checks a request and, if it has a ticket, works for a moment and reports once. Returns whether it was admitted.
    fn visit(&mut self, path: &str, user: &str, outcome: &str) -> bool {
        let verdict = self.post("/v1/check", &json!({ "path": path, "attrs": { "user": user } }));
        if let Some(ticket) = verdict["ticket"].as_str() {
            sleep(Duration::from_millis(10));
            self.post("/v1/report", &json!({ "ticket": ticket, "outcome": outcome }));
        }
        verdict["allowed"].as_bool().expect("a verdict")
    }

    fn post(&mut self, path: &str, body: &Value) -> Value {
        let body = body.to_string();
        let request = format!(
            "POST {path} HTTP/1.1\r\nhost: 127.0.0.1\r\ncontent-type: application/json\r\ncontent-length: {}\r\n\r\n{body}",
            body.len()
        );
        self.0.get_mut().write_all(request.as_bytes()).unwrap();
        let head = (&mut self.0).lines().map(Result::unwrap).take_while(|line| !line.is_empty());
        let length =
            head.filter_map(|line| line.strip_prefix("content-length: ")?.parse().ok()).last();
        serde_json::from_reader((&mut self.0).take(length.expect("a length"))).unwrap()
    }
}

fn gate(redis: &Redis) -> (Process, u16, TempDir) {
    gate_with_policy(&format!(
        "store = {{ url = '{}', prefix = 'bench' }}\n{RULES}\n[api]",
        redis.url()
    ))
}
