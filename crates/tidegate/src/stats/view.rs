//! The traffic as a dashboard shows it.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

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
    /// When the first step starts, in milliseconds since 1970. The last step has not ended yet.
    pub start_ms: u64,
    /// How long each step is, in milliseconds.
    pub step_ms: u64,
    /// True if Redis gave no answer, so that these are this node's figures alone.
    pub only_this_node: bool,
    /// All requests. Those that a shadow rule would have refused are among the admitted too.
    pub all: Series,
    /// The requests that each rule counted, by the rule's name.
    pub rules: BTreeMap<String, Series>,
    /// The clients that sent the most. Under load their counts are estimates.
    pub busiest: Vec<ClientCount>,
    /// The clients that were refused the most.
    pub most_refused: Vec<ClientCount>,
}

/// Numbers of requests, with one number for each step of the period.
#[derive(Clone, Debug, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct Series {
    /// Requests that passed.
    pub admitted: Vec<u64>,
    /// Requests that were refused.
    pub refused: Vec<u64>,
    /// Requests that a shadow rule would have refused.
    pub shadow_refused: Vec<u64>,
}

/// One client's requests.
#[derive(Clone, Debug, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct ClientCount {
    /// The client, as lists show it.
    pub subject: String,
    /// Text that stands for the client in a call, wherever a subject or a key is taken.
    pub handle: String,
    /// The number of requests.
    pub requests: u64,
}

/// The frames from which the view of a period is made, the oldest first.
pub(crate) struct PeriodFrames {
    /// The frames that the chart shows.
    pub charted: Vec<FrameId>,
    /// The frames from which clients are ranked.
    pub ranked: Vec<FrameId>,
}

impl Period {
    /// Returns the frames of the period that ends `now`.
    pub(crate) fn frames(self, now: u64) -> PeriodFrames {
        let latest = |tier: usize, count: u64| -> Vec<FrameId> {
            let newest = frame_ids(now)[tier].start_ms;
            let start_of = |back: u64| newest.saturating_sub(back * TIERS[tier].width_ms);
            (0..count).rev().map(|back| FrameId { tier, start_ms: start_of(back) }).collect()
        };
        let tier = self as usize;
        let charted = latest(tier, TIERS[tier].frames_kept);
        // The finest tier ranks no clients, so five frames of one minute stand in for it.
        let ranked = if self == Self::Minutes { latest(1, 5) } else { charted.clone() };
        PeriodFrames { charted, ranked }
    }
}

impl TrafficView {
    /// Makes the view of the frames that [`Period::frames`] names. `first` is the id of the first
    /// charted frame.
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
        let names: BTreeSet<&String> = charted_frames
            .iter()
            .flat_map(|frame| frame.counts.keys())
            .filter(|name| !name.is_empty())
            .collect();
        let mut total = Frame::default();
        for frame in ranked_frames {
            total.add_clients(frame);
        }
        total.trim(CLIENTS_SHOWN);
        let [busiest, most_refused] = total.clients.map(|counts| ranking(counts, mask));
        Self {
            start_ms: first.start_ms,
            step_ms: TIERS[first.tier].width_ms,
            only_this_node: false,
            all: series(""),
            rules: names.into_iter().map(|name| (name.clone(), series(name))).collect(),
            busiest,
            most_refused,
        }
    }
}

/// Lists the clients in `counts`, the one with the most requests first.
fn ranking(counts: BTreeMap<String, u64>, mask: &Mask) -> Vec<ClientCount> {
    let known = counts.into_iter().filter_map(|(handle, requests)| {
        let subject = Subject::from_handle(&handle)?;
        Some(ClientCount { subject: mask.name(&subject), handle: mask.handle(&subject), requests })
    });
    let mut clients: Vec<_> = known.collect();
    clients.sort_by_key(|client| Reverse(client.requests));
    clients
}
