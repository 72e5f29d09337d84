//! The traffic as a dashboard shows it.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tidegate_core::key::Subject;
use tidegate_core::records::Mask;

use super::Totals;
use super::history::{Frame, Place, TIERS, places};
use crate::Limiter;

const CLIENTS_SHOWN: usize = 20;

/// How far to look back.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, JsonSchema)]
pub enum Period {
    /// Five minutes.
    #[default]
    #[serde(rename = "5m")]
    Minutes,
    /// An hour.
    #[serde(rename = "1h")]
    Hour,
    /// A day.
    #[serde(rename = "24h")]
    Day,
}

/// The fleet's requests over a period.
#[derive(Clone, Debug, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct TrafficView {
    /// When the first step starts, in milliseconds since 1970. The last is under way.
    pub start_ms: u64,
    /// How long each step is.
    pub step_ms: u64,
    /// True if Redis gave no answer, so that these are this node's figures alone.
    pub only_this_node: bool,
    /// All requests. Those that a shadow rule would have refused are among the admitted too.
    pub all: Series,
    /// By rule.
    pub rules: BTreeMap<String, Series>,
    /// The clients that sent the most. Under load their counts are estimates.
    pub busiest: Vec<ClientCount>,
    /// Those that were refused the most.
    pub most_refused: Vec<ClientCount>,
}

/// A number for each step.
#[derive(Clone, Debug, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct Series {
    /// Requests that passed.
    pub admitted: Vec<u64>,
    /// Requests that did not.
    pub refused: Vec<u64>,
    /// Requests that a shadow rule would have refused.
    pub shadow_refused: Vec<u64>,
}

/// One client's requests.
#[derive(Clone, Debug, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct ClientCount {
    /// Who, in words.
    pub subject: String,
    /// What names it in a call, wherever a subject or a key is taken.
    pub handle: String,
    /// How many.
    pub requests: u64,
}

impl Limiter {
    /// The fleet's traffic. In memory it is kept only with `store.keep_traffic = true`.
    pub async fn traffic(&self, period: Period) -> TrafficView {
        let (engine, tier) = (self.engine(), period as usize);
        engine.close_slice();
        let now = engine.store.now();
        let latest = |tier: usize, count: u64| {
            (0..count)
                .rev()
                .map(move |back| (tier, places(now)[tier].1.saturating_sub(back * TIERS[tier].0)))
        };
        let charted: Vec<Place> = latest(tier, TIERS[tier].1).collect();
        let ranked: Vec<Place> = if tier == 0 { latest(1, 5).collect() } else { charted.clone() };

        let of_fleet = engine.store.fleet_frames(&engine.traffic, &charted, &ranked).await;
        let only_this_node = of_fleet.is_none() && engine.store.is_shared();
        let (charted_frames, ranked_frames) = of_fleet.unwrap_or_else(|| {
            let own = |places: &[Place]| {
                places.iter().map(|place| engine.traffic.history.lock().get(*place)).collect()
            };
            (own(&charted), own(&ranked))
        });

        let series = |rule: &str| {
            let [admitted, refused, shadow_refused] = std::array::from_fn(|kind| {
                charted_frames
                    .iter()
                    .map(|frame| frame.counts.get(rule).map_or(0, |counts| counts[kind]))
                    .collect()
            });
            Series { admitted, refused, shadow_refused }
        };
        let names: std::collections::BTreeSet<&String> = charted_frames
            .iter()
            .flat_map(|frame| frame.counts.keys())
            .filter(|name| !name.is_empty())
            .collect();
        let mut whole = Frame::default();
        ranked_frames.iter().for_each(|frame| whole.add_clients(frame));
        whole.trim(CLIENTS_SHOWN);
        let [busiest, most_refused] =
            whole.clients.map(|counts| ranking(counts, &engine.store.mask.load()));
        TrafficView {
            start_ms: charted[0].1,
            step_ms: TIERS[tier].0,
            only_this_node,
            all: series(""),
            rules: names.into_iter().map(|name| (name.clone(), series(name))).collect(),
            busiest,
            most_refused,
        }
    }

    /// What this node has decided since it started, if it keeps the [`traffic`](Self::traffic).
    pub fn totals(&self) -> Option<Totals> {
        self.engine().close_slice();
        self.engine().traffic.recorder.as_ref().map(|recorder| recorder.totals())
    }
}

fn ranking(counts: BTreeMap<String, u64>, mask: &Mask) -> Vec<ClientCount> {
    let known = counts.into_iter().filter_map(|(handle, requests)| {
        let subject = Subject::from_handle(&handle)?;
        Some(ClientCount { subject: mask.name(&subject), handle: mask.handle(&subject), requests })
    });
    let mut clients: Vec<_> = known.collect();
    clients.sort_by_key(|client| Reverse(client.requests));
    clients
}
