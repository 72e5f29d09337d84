//! The metrics that a gate reports, and where their values come from.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;

use prometheus::proto::MetricFamily;
use tidegate::{Policy, Totals};

use super::family::{counter, gauge, histogram, labelled_counter, labelled_gauge};
use crate::capacity::{Capacity, Load};
use crate::gate::Gate;

/// The `outcome` label for each of a rule's counts in [`Totals::rules`].
const RULE_OUTCOMES: [&str; 5] = ["admitted", "refused", "shadow_refused", "flagged", "skipped"];

/// Returns the current value of every metric.
pub(super) fn families(gate: &Gate) -> Vec<MetricFamily> {
    let mut families = Vec::new();
    if let Some(totals) = gate.limiter.totals() {
        families.extend(decisions(totals, &gate.limiter.policy()));
    }
    families.extend(health(gate));
    families.extend(listeners(gate));
    families.push(certificate_expiry(gate));
    families
}

/// Returns the metrics on decisions. Every series starts at zero, so that Prometheus's `increase`
/// sees its first request.
fn decisions(mut totals: Totals, policy: &Policy) -> Vec<MetricFamily> {
    for rule in policy.rules() {
        totals.rules.entry(rule.name().into()).or_default();
    }
    let by_reason = Totals::reasons()
        .map(|reason| ([("reason", reason)], totals.decisions.get(reason).copied().unwrap_or(0)));
    let by_rule = totals.rules.iter().flat_map(|(rule, counts)| {
        let outcomes = RULE_OUTCOMES.into_iter().zip(*counts);
        outcomes.map(|(outcome, count)| ([("rule", rule.as_str()), ("outcome", outcome)], count))
    });
    vec![
        labelled_counter("decisions_total", "Requests, by why they passed or not.", by_reason),
        labelled_counter(
            "rule_decisions_total",
            "Requests, by what a rule did with them.",
            by_rule,
        ),
        histogram(
            "decision_duration_seconds",
            "How long decisions took; sampled under load.",
            &totals.latencies,
        ),
    ]
}

/// Returns the metrics on what each listener is using.
fn listeners(gate: &Gate) -> Vec<MetricFamily> {
    let capacities = gate.servers.capacities();
    let series = |value: fn(&Capacity, Load) -> usize| {
        capacities.iter().map(move |capacity| {
            ([("listener", capacity.listener)], value(capacity, capacity.load()) as u64)
        })
    };
    vec![
        labelled_gauge(
            "connections",
            "Open connections; a WebSocket counts twice.",
            series(|_, load| load.connections),
        ),
        labelled_gauge(
            "connections_limit",
            "The most connections.",
            series(|capacity, _| capacity.limits.connections),
        ),
        labelled_gauge(
            "upstream_sockets",
            "Sockets to the site that carry a request.",
            series(|_, load| load.upstream_sockets),
        ),
        labelled_gauge(
            "waiting_for_socket",
            "Requests that are waiting for a socket to the site.",
            series(|_, load| load.waiting_for_socket),
        ),
        labelled_gauge(
            "listener_memory_bytes",
            "Memory for connections, requests and bodies.",
            series(|_, load| load.memory),
        ),
        labelled_gauge(
            "listener_memory_limit_bytes",
            "The budget for that memory.",
            series(|capacity, _| capacity.limits.memory.0),
        ),
        labelled_counter(
            "closed_for_room_total",
            "Connections and streams closed to make room.",
            series(|_, load| load.closed_for_room),
        ),
        labelled_counter(
            "turned_away_total",
            "Connections and requests that found no room.",
            series(|_, load| load.turned_away),
        ),
    ]
}

fn certificate_expiry(gate: &Gate) -> MetricFamily {
    let identities = gate.certificates.identities();
    let by_file: BTreeMap<_, _> = identities
        .iter()
        .filter_map(|identity| {
            Some((identity.file().to_str()?, identity.expiry()?.as_second().max(0) as u64))
        })
        .collect();
    labelled_gauge(
        "certificate_expiry_timestamp_seconds",
        "When each certificate that is being served expires.",
        by_file.into_iter().map(|(file, expiry)| ([("file", file)], expiry)),
    )
}

/// Returns the metrics on the process and its store.
fn health(gate: &Gate) -> Vec<MetricFamily> {
    let health = gate.limiter.health();
    let is_policy_stale = gate.reload_problem.lock().is_some();
    let reloads = [
        ([("result", "ok")], gate.successful_reloads.load(Relaxed)),
        ([("result", "failed")], gate.failed_reloads.load(Relaxed)),
    ];
    vec![
        labelled_counter("reloads_total", "Times that a changed policy file was read.", reloads),
        labelled_gauge(
            "build_info",
            "The version.",
            [([("version", env!("CARGO_PKG_VERSION"))], 1)],
        ),
        counter("store_calls_total", "Calls that carried decisions to Redis.", health.store_calls),
        counter("store_errors_total", "Calls to Redis that failed.", health.store_errors),
        counter(
            "local_decisions_total",
            "Decisions made by on_outage, without Redis.",
            health.local_decisions,
        ),
        counter(
            "store_lost_shards_total",
            "Times that Redis was found to have lost a shard's counters.",
            health.lost_shards,
        ),
        gauge(
            "unsent_counters",
            "Counters with usage from an outage that Redis has yet to get.",
            health.unsent_counters as u64,
        ),
        counter(
            "local_hits_lost_total",
            "Hits from an outage that could not be kept for Redis.",
            health.lost_local_hits,
        ),
        gauge(
            "state_folder_failing",
            "1 while the state folder cannot be written.",
            health.disk_trouble.is_some().into(),
        ),
        gauge(
            "state_file_damaged",
            "1 if the state file was damaged at the start, and was kept aside.",
            health.damaged_state.is_some().into(),
        ),
        counter(
            "clock_jumps_total",
            "Jumps of this machine's clock or of Redis's.",
            health.clock_jumps,
        ),
        gauge("store_outage", "1 while Redis cannot be used.", health.outage.is_some().into()),
        gauge(
            "policy_stale",
            "1 while the policy file is not fully applied.",
            is_policy_stale.into(),
        ),
        counter(
            "log_lines_lost_total",
            "Lines that could not be written to the log.",
            (gate.lost_log_lines)(),
        ),
        counter(
            "access_log_lines_lost_total",
            "Lines that could not be written to the access log.",
            gate.access_log.as_ref().map_or(0, |log| log.lost_lines()),
        ),
        counter(
            "task_restarts_total",
            "Times that a background task panicked and was started again.",
            health.task_restarts.values().sum(),
        ),
        gauge("fleet_nodes", "Nodes that share the store.", health.fleet_size),
        gauge("bans", "Active bans.", gate.limiter.ban_count() as u64),
        gauge("held_requests", "Requests that max_delay is delaying.", health.held as u64),
        gauge("memory_bytes", "Bytes in the memory store.", health.memory_bytes as u64),
        gauge("memory_keys", "Counters in the memory store.", health.memory_keys as u64),
        counter(
            "memory_evictions_total",
            "Counters dropped early at the memory cap.",
            health.evicted,
        ),
        counter(
            "memory_overflows_total",
            "Charges that went to shared counters at the memory cap.",
            health.overflowed,
        ),
    ]
}
