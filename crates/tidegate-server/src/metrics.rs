//! `/metrics`, in Prometheus's text format, and the listener that serves it alone.

use std::fmt::{Display, Write};

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use http::StatusCode;
use tidegate::{Latencies, Totals};

use crate::gate::Gate;
use crate::http_error::HttpError;
use crate::listen::{Handler, Peer, Request};
use crate::probes;
use crate::reply::{self, Response};

pub(crate) const PATH: &str = "/metrics";
const RULE_OUTCOMES: [&str; 5] = ["admitted", "refused", "shadow_refused", "flagged", "skipped"];

pub(crate) struct Metrics(pub Arc<Gate>);

/// Label values are fixed words or rules' names, none of which needs escaping.
#[derive(Default)]
struct Text(String);

impl Handler for Metrics {
    async fn handle(&self, request: Request, peer: &Peer) -> Response {
        match request.uri().path() {
            PATH => respond(&self.0),
            _ => probes::respond(&self.0, &request, peer.address).unwrap_or_else(|| {
                HttpError::new(StatusCode::NOT_FOUND, "there is nothing here; see /metrics")
                    .into_json()
            }),
        }
    }
}

pub(crate) fn respond(gate: &Gate) -> Response {
    let mut text = Text::default();
    let health = gate.limiter.health();
    gate.limiter.totals().into_iter().for_each(|totals| text.decisions(totals, gate));
    let reloads = [("ok", &gate.successful_reloads), ("failed", &gate.failed_reloads)]
        .map(|(result, count)| (format!("{{result=\"{result}\"}}"), count.load(Relaxed)));
    text.family("reloads_total", "Times that a changed policy file was read.", reloads);
    text.family(
        "build_info",
        "The version.",
        [(format!("{{version=\"{}\"}}", env!("CARGO_PKG_VERSION")), 1)],
    );
    for (name, help, value) in [
        ("store_calls_total", "Calls that carried decisions to Redis.", health.store_calls),
        ("store_errors_total", "Those of them that failed.", health.store_errors),
        ("store_outage", "1 while Redis cannot be used.", health.outage.is_some().into()),
        (
            "policy_stale",
            "1 while the policy file is not wholly in force.",
            gate.reload_problem.lock().is_some().into(),
        ),
        (
            "log_lines_lost_total",
            "Lines that could not be written to the log.",
            (gate.lost_log_lines)(),
        ),
        (
            "task_restarts_total",
            "Times that a background task panicked and was started again.",
            health.task_restarts.values().sum(),
        ),
        ("fleet_nodes", "Nodes that share the store.", health.fleet_size),
        ("bans", "Bans that hold.", gate.limiter.ban_count() as u64),
        ("held_requests", "Requests that max_delay is holding.", health.held as u64),
        ("memory_bytes", "Bytes in the memory store.", health.memory_bytes as u64),
        ("memory_keys", "Counters in the memory store.", health.memory_keys as u64),
        ("memory_evictions_total", "Counters dropped early at the memory cap.", health.evicted),
        (
            "memory_overflows_total",
            "Charges that went to shared counters at the memory cap.",
            health.overflowed,
        ),
    ] {
        text.family(name, help, [(String::new(), value)]);
    }
    reply::whole(StatusCode::OK, "text/plain; version=0.0.4; charset=utf-8", text.0)
}

impl Text {
    /// Every series is there from the start, so that `increase` sees its first request.
    fn decisions(&mut self, Totals { decisions, mut rules, latencies, .. }: Totals, gate: &Gate) {
        let reasons = Totals::reasons().map(|reason| {
            (format!("{{reason=\"{reason}\"}}"), decisions.get(reason).copied().unwrap_or(0))
        });
        self.family("decisions_total", "Requests, by why they passed or not.", reasons);
        gate.limiter
            .policy()
            .rules()
            .iter()
            .for_each(|rule| _ = rules.entry(rule.name().into()).or_default());
        let outcomes = rules.iter().flat_map(|(rule, counts)| {
            RULE_OUTCOMES.iter().zip(counts).map(move |(outcome, count)| {
                (format!("{{rule=\"{rule}\",outcome=\"{outcome}\"}}"), count)
            })
        });
        self.family("rule_decisions_total", "Requests, by what a rule did with them.", outcomes);

        let bounds = Latencies::BOUNDS
            .iter()
            .map(|micros| (*micros as f64 / 1e6).to_string())
            .chain(["+Inf".into()]);
        let buckets = bounds.enumerate().map(|(index, bound)| {
            (
                format!("_bucket{{le=\"{bound}\"}}"),
                latencies.counts[..=index].iter().sum::<u64>() as f64,
            )
        });
        let sums = [
            ("_sum".into(), latencies.sum as f64 / 1e9),
            ("_count".into(), latencies.counts.iter().sum::<u64>() as f64),
        ];
        self.family(
            "decision_duration_seconds",
            "How long decisions took; sampled under load.",
            buckets.chain(sums),
        );
    }

    /// Each sample comes with what follows the family's name.
    fn family(
        &mut self,
        name: &str,
        help: &str,
        samples: impl IntoIterator<Item = (String, impl Display)>,
    ) {
        let kind = [("_total", "counter"), ("_seconds", "histogram")]
            .into_iter()
            .find(|(end, _)| name.ends_with(end))
            .map_or("gauge", |(_, kind)| kind);
        let head = writeln!(self.0, "# HELP tidegate_{name} {help}\n# TYPE tidegate_{name} {kind}");
        let mut samples = samples.into_iter();
        head.and(
            samples.try_for_each(|(rest, value)| writeln!(self.0, "tidegate_{name}{rest} {value}")),
        )
        .expect("a string takes any text");
    }
}
