//! The traffic as a dashboard shows it.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tidegate_core::key::Subject;
use tidegate_core::records::Mask;

use super::history::{Frame, FrameId, TIERS, frame_ids};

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

impl Period {
    /// Returns the frames that a chart of the period up to `now` shows, and those from which its
    /// clients are ranked.
    pub(crate) fn frames(self, now: u64) -> (Vec<FrameId>, Vec<FrameId>) {
        let latest = |tier: usize, count: u64| -> Vec<FrameId> {
            let newest = frame_ids(now)[tier].1;
            (0..count)
                .rev()
                .map(|back| (tier, newest.saturating_sub(back * TIERS[tier].0)))
                .collect()
        };
        let tier = self as usize;
        let charted = latest(tier, TIERS[tier].1);
        // The finest tier ranks no clients.
        let ranked = if tier == 0 { latest(1, 5) } else { charted.clone() };
        (charted, ranked)
    }
}

impl TrafficView {
    /// The view of the frames that [`Period::frames`] names. `first` is the id of the first charted one.
    pub(crate) fn new(
        first: FrameId,
        charted_frames: &[Frame],
        ranked_frames: &[Frame],
        mask: &Mask,
    ) -> Self {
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
        for frame in ranked_frames {
            whole.add_clients(frame);
        }
        whole.trim(CLIENTS_SHOWN);
        let [busiest, most_refused] = whole.clients.map(|counts| ranking(counts, mask));
        let (tier, start_ms) = first;
        Self {
            start_ms,
            step_ms: TIERS[tier].0,
            only_this_node: false,
            all: series(""),
            rules: names.into_iter().map(|name| (name.clone(), series(name))).collect(),
            busiest,
            most_refused,
        }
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
