//! Builds the response to `GET /v1/status`.

use std::collections::BTreeMap;

use super::messages::Status;
use crate::config;
use crate::gate::Gate;
use crate::http_error::HttpError;

pub(super) async fn collect(gate: &Gate) -> Result<Status, HttpError> {
    let limiter = &gate.limiter;
    let nodes = limiter.nodes().await;
    let signals = limiter.signals(None, 100).await?.items;
    let policy = limiter.policy();
    let health = limiter.health();

    let mut warnings = gate.warnings(&health);
    for node in nodes.iter().filter(|node| node.policy != nodes[0].policy) {
        warnings.push(format!("the node {} has another policy", node.name));
    }
    for node in &nodes[1..] {
        if let Some(problem) = &node.trouble {
            warnings.push(format!("the node {}: {problem}", node.name));
        }
    }
    warnings.extend(limiter.store_warnings().await);
    let server = gate.settings.load_full();
    warnings.extend(config::warnings(&policy, &server));

    Ok(Status {
        version: env!("CARGO_PKG_VERSION").into(),
        uptime_s: gate.started.elapsed().as_secs(),
        ready: !gate.is_draining(),
        store: policy.store.url.to_string(),
        rules: policy.rules().len(),
        bans: limiter.ban_count(),
        memory_keys: health.memory_keys,
        memory_bytes: health.memory_bytes,
        delayed: health.held,
        fleet_size: health.fleet_size,
        shadow_refused: shadow_refusals(gate),
        signals,
        nodes,
        warnings,
        notes: config::notes(&policy, &server),
        outage: health.outage,
    })
}

/// Returns how many requests each shadow rule would have refused, leaving out rules with none.
fn shadow_refusals(gate: &Gate) -> BTreeMap<String, u64> {
    let Some(totals) = gate.limiter.totals() else { return BTreeMap::new() };
    totals
        .rules
        .into_iter()
        .map(|(rule, [_admitted, _refused, shadow_refused, ..])| (rule, shadow_refused))
        .filter(|(_, count)| *count > 0)
        .collect()
}
