//! The last day's traffic, in frames of three widths. The frames are part of the stored formats.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

/// The widths in which the traffic is kept, the finest first.
pub(super) const TIERS: [Tier; 3] = [
    Tier { width_ms: 4_000, frames_kept: 75 },
    Tier { width_ms: 60_000, frames_kept: 60 },
    Tier { width_ms: 900_000, frames_kept: 96 },
];
pub(crate) const CLIENTS_PER_FRAME: usize = 100;
const RULES_PER_FRAME: usize = 200;

/// A series of frames of one width.
pub(super) struct Tier {
    pub width_ms: u64,
    pub frames_kept: u64,
}

/// The traffic of one span of time.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Frame {
    /// The numbers of admitted, refused and shadow-refused requests, by rule. The empty name stands
    /// for all requests.
    pub counts: BTreeMap<String, [u64; 3]>,
    /// The request counts of the busiest clients and of the most refused ones, by their handles.
    pub clients: [BTreeMap<String, u64>; 2],
}

/// A frame or a note, as the state folder keeps it.
pub(crate) struct TrafficRow {
    pub expires: u64,
    pub name: String,
    pub text: String,
}

/// Which frame of which tier.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct FrameId {
    /// An index into `TIERS`.
    pub tier: usize,
    pub start_ms: u64,
}

/// One node's frames.
#[derive(Default)]
pub(super) struct History {
    frames: BTreeMap<FrameId, Frame>,
    /// The frames that the state folder has yet to get.
    changed: BTreeSet<FrameId>,
}

impl FrameId {
    /// Whether the frame ranks clients. Those of the finest tier do not.
    pub(crate) fn ranks_clients(self) -> bool {
        self.tier > 0
    }

    /// Returns the time from which no chart shows the frame.
    pub(crate) fn expires(self) -> u64 {
        let tier = &TIERS[self.tier];
        self.start_ms + tier.width_ms * (tier.frames_kept + 1)
    }
}

impl Frame {
    /// Adds admitted, refused and shadow-refused requests to those of `rule`.
    pub(crate) fn count(&mut self, rule: &str, counts: [u64; 3]) {
        add(self.counts.entry(rule.into()).or_default(), counts);
    }

    pub(super) fn add_clients(&mut self, other: &Self) {
        for (ranks, more) in self.clients.iter_mut().zip(&other.clients) {
            for (client, count) in more {
                *ranks.entry(client.clone()).or_default() += count;
            }
        }
    }

    /// Drops all but the busiest rules, and all but the top `clients` of each ranking.
    pub(super) fn trim(&mut self, clients: usize) {
        for ranks in &mut self.clients {
            keep_greatest(ranks, clients, |count| *count);
        }
        keep_greatest(&mut self.counts, RULES_PER_FRAME, |counts| counts.iter().sum());
    }
}

impl History {
    /// Adds `slice` to the frame of each tier that contains `time`.
    pub(super) fn add(&mut self, time: u64, slice: &Frame) {
        for id in frame_ids(time) {
            let frame = self.frames.entry(id).or_default();
            for (rule, counts) in &slice.counts {
                frame.count(rule, *counts);
            }
            if id.ranks_clients() {
                frame.add_clients(slice);
            }
            frame.trim(CLIENTS_PER_FRAME);
            self.changed.insert(id);
        }
    }

    pub(super) fn get(&self, id: FrameId) -> Frame {
        self.frames.get(&id).cloned().unwrap_or_default()
    }

    /// Drops the frames that have expired by `now`.
    pub(super) fn forget(&mut self, now: u64) {
        self.frames.retain(|id, _| now < id.expires());
        self.changed.retain(|id| now < id.expires());
    }

    /// Returns a row for each frame that has changed since the last call.
    pub(super) fn take_changed(&mut self) -> Vec<TrafficRow> {
        let row = |id: FrameId| TrafficRow {
            expires: id.expires(),
            name: format!("frame {} {}", id.tier, id.start_ms),
            text: serde_json::to_string(&self.frames[&id]).expect("a frame has only string keys"),
        };
        std::mem::take(&mut self.changed).into_iter().map(row).collect()
    }

    /// Puts back a row of the state folder. Returns `None` if the row is not a frame.
    pub(super) fn restore(&mut self, name: &str, json: &str) -> Option<()> {
        let (tier, start) = name.strip_prefix("frame ")?.split_once(' ')?;
        let tier = tier.parse().ok().filter(|tier| *tier < TIERS.len())?;
        let id = FrameId { tier, start_ms: start.parse().ok()? };
        self.frames.insert(id, serde_json::from_str(json).ok()?);
        Some(())
    }
}

/// Returns the frame of each tier that contains `time`.
pub(crate) fn frame_ids(time: u64) -> [FrameId; 3] {
    std::array::from_fn(|tier| FrameId { tier, start_ms: time - time % TIERS[tier].width_ms })
}

/// Adds each of `more` to its sum.
pub(super) fn add<const N: usize>(sums: &mut [u64; N], more: [u64; N]) {
    for (sum, more) in sums.iter_mut().zip(more) {
        *sum += more;
    }
}

/// Drops all but the `most` entries of `map` whose `size` is greatest.
fn keep_greatest<V>(map: &mut BTreeMap<String, V>, most: usize, size: impl Fn(&V) -> u64) {
    if map.len() > most {
        let mut all: Vec<_> = std::mem::take(map).into_iter().collect();
        all.sort_by_key(|(_, value)| Reverse(size(value)));
        map.extend(all.into_iter().take(most));
    }
}
