//! The last day's traffic, in frames of three widths. The frames are part of the stored formats.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

/// The width of each tier's frames in milliseconds, and how many are kept. The finest ranks no clients.
pub(crate) const TIERS: [(u64, u64); 3] = [(4_000, 75), (60_000, 60), (900_000, 96)];
pub(crate) const CLIENTS_PER_FRAME: usize = 100;
const RULES_PER_SLICE: usize = 200;

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Frame {
    /// Admitted, refused and shadow-refused requests, by rule; the empty name is all together.
    pub counts: BTreeMap<String, [u64; 3]>,
    /// The busiest and the most refused, by their handles.
    pub clients: [BTreeMap<String, u64>; 2],
}

/// A frame or a note, as the state folder keeps it.
pub(crate) struct TrafficRow {
    pub expires: u64,
    pub name: String,
    pub text: String,
}

/// A frame's tier and its start.
pub(crate) type FrameId = (usize, u64);

#[derive(Default)]
pub(super) struct History {
    frames: BTreeMap<FrameId, Frame>,
    changed: BTreeSet<FrameId>,
}

impl Frame {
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

    /// Keeps the busiest rules, and so many clients.
    pub(super) fn trim(&mut self, clients: usize) {
        self.clients.iter_mut().for_each(|ranks| keep_greatest(ranks, clients, |count| *count));
        keep_greatest(&mut self.counts, RULES_PER_SLICE, |counts| counts.iter().sum());
    }
}

impl History {
    pub(super) fn add(&mut self, time: u64, slice: &Frame) {
        for place in frame_ids(time) {
            let frame = self.frames.entry(place).or_default();
            for (rule, counts) in &slice.counts {
                frame.count(rule, *counts);
            }
            if place.0 > 0 {
                frame.add_clients(slice);
            }
            frame.trim(CLIENTS_PER_FRAME);
            self.changed.insert(place);
        }
    }

    pub(super) fn get(&self, place: FrameId) -> Frame {
        self.frames.get(&place).cloned().unwrap_or_default()
    }

    pub(super) fn forget(&mut self, now: u64) {
        self.frames.retain(|place, _| now < expires(*place));
        self.changed.retain(|place| now < expires(*place));
    }

    pub(super) fn take_changed(&mut self) -> Vec<TrafficRow> {
        let row = |place: FrameId| TrafficRow {
            expires: expires(place),
            name: format!("frame {} {}", place.0, place.1),
            text: serde_json::to_string(&self.frames[&place])
                .expect("a frame has only string keys"),
        };
        std::mem::take(&mut self.changed).into_iter().map(row).collect()
    }

    pub(super) fn restore(&mut self, name: &str, json: &str) -> Option<()> {
        let (tier, start) = name.strip_prefix("frame ")?.split_once(' ')?;
        let tier = tier.parse().ok().filter(|tier| *tier < TIERS.len())?;
        self.frames.insert((tier, start.parse().ok()?), serde_json::from_str(json).ok()?);
        Some(())
    }
}

/// The frame of each tier that contains `time`.
pub(crate) fn frame_ids(time: u64) -> [FrameId; 3] {
    std::array::from_fn(|tier| (tier, time - time % TIERS[tier].0))
}

pub(crate) fn expires((tier, start): FrameId) -> u64 {
    start + TIERS[tier].0 * (TIERS[tier].1 + 1)
}

/// Adds each of `more` to its sum.
pub(super) fn add<const N: usize>(sums: &mut [u64; N], more: [u64; N]) {
    for (sum, more) in sums.iter_mut().zip(more) {
        *sum += more;
    }
}

fn keep_greatest<V>(map: &mut BTreeMap<String, V>, most: usize, size: impl Fn(&V) -> u64) {
    if map.len() > most {
        let mut all: Vec<_> = std::mem::take(map).into_iter().collect();
        all.sort_by_key(|(_, value)| Reverse(size(value)));
        map.extend(all.into_iter().take(most));
    }
}
