//! What the admin API and the operator's commands say to each other.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};
use tidegate::{CounterName, Trail};

use crate::gate::Gate;

#[derive(Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct ListQuery {
    pub after: Option<String>,
    pub limit: Option<usize>,
    pub trail: Trail,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct AddBans {
    pub subjects: Vec<String>,
    #[serde(rename = "for")]
    pub length: Option<String>,
    #[serde(default)]
    pub reason: String,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct RemoveBans {
    pub subject: String,
    #[serde(default)]
    pub reason: String,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Counter {
    pub rule: String,
    #[serde(default)]
    pub key: Vec<String>,
    pub ip: Option<IpAddr>,
    #[serde(default)]
    pub reason: String,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Status {
    pub version: String,
    pub uptime_s: u64,
    pub ready: bool,
    pub store: String,
    pub outage: Option<String>,
    pub rules: usize,
    pub bans: usize,
    pub memory_keys: usize,
    pub memory_bytes: usize,
    pub warnings: Vec<String>,
}

impl From<&Counter> for CounterName {
    fn from(counter: &Counter) -> Self {
        Self { rule: counter.rule.clone(), key: counter.key.clone(), ip: counter.ip }
    }
}

impl Status {
    pub(super) fn of(gate: &Gate) -> Self {
        let (policy, health) = (gate.limiter.policy(), gate.limiter.health());
        Self {
            version: env!("CARGO_PKG_VERSION").into(),
            uptime_s: gate.started.elapsed().as_secs(),
            ready: !gate.is_draining(),
            store: policy.store.url.to_string(),
            rules: policy.rules().len(),
            bans: gate.limiter.ban_count(),
            memory_keys: health.memory_keys,
            memory_bytes: health.memory_bytes,
            warnings: [gate.warnings(&health), policy.warnings()].concat(),
            outage: health.outage,
        }
    }
}
