//! The fleet's traffic, and its refusals' codes. Each node adds its own, so reading costs the same
//! for any number of nodes.

use std::collections::BTreeMap;

use futures_util::future::try_join_all;

use super::client::Client;
use super::scripts::TRAFFIC;
use crate::stats::Traffic;
use crate::stats::history::{CLIENTS_PER_FRAME, Frame, FrameId, frame_ids};
use crate::stats::references::{HOUR, HOURS_KEPT, Note};
use crate::store::error::StoreError;
use crate::store::fleet::FleetFrames;

const NOTES_PER_HOUR: usize = 10_000;
const NOTES_PER_CALL: usize = 200;
/// How many of the top clients of each frame's rankings are read.
const CLIENTS_READ: usize = 30;
/// The names of the keys of a frame's rankings, in the order of `Frame::clients`.
const RANKINGS: [&str; 2] = ["busiest", "refused"];

/// What one call adds to one key.
struct Addition {
    key: String,
    /// How the script adds the pairs: `counts`, `ranks` or `notes`.
    kind: &'static str,
    expires: u64,
    max_entries: usize,
    pairs: Vec<(String, String)>,
}

impl Client {
    /// Sends the notes and counts that Redis has yet to get, unless there is an outage. A call that
    /// fails may have run, so its counts are not sent again.
    pub(super) async fn send_traffic(&self, traffic: &Traffic) {
        let _sending = traffic.sending.lock().await;
        let is_up =
            || self.router.link(&self.layout.records).is_ok_and(|link| link.outage().is_none());
        if is_up() {
            let notes = traffic.references.take_new();
            for batch in
                notes.chunk_by(|a, b| a.hour == b.hour).flat_map(|hour| hour.chunks(NOTES_PER_CALL))
            {
                if !is_up() || self.add(vec![self.notes_addition(batch)]).await.is_err() {
                    traffic.references.keep_for_later(batch.into());
                }
            }
        }
        let next = || is_up().then(|| traffic.unsent.lock().pop_front()).flatten();
        while let Some((time, slice)) = next() {
            if self.add(self.additions(time, &slice)).await.is_err() {
                return;
            }
        }
    }

    /// Reads the counts of the `charted` frames, and the clients of the `ranked` ones.
    pub(super) async fn frames(
        &self,
        charted: &[FrameId],
        ranked: &[FrameId],
    ) -> Result<FleetFrames, StoreError> {
        let counts = charted.iter().map(async |id| {
            let key = self.frame_key(*id, "counts");
            let mut frame = Frame::default();
            let fields: BTreeMap<String, u64> =
                self.query(&key, redis::cmd("HGETALL").arg(&key)).await?;
            for (field, count) in &fields {
                let (kind, rule) = field.split_once(' ').unwrap_or_default();
                frame.count(
                    rule,
                    ["0", "1", "2"].map(|known| if known == kind { *count } else { 0 }),
                );
            }
            Ok::<_, StoreError>(frame)
        });
        let clients = ranked.iter().map(async |id| {
            let mut frame = Frame::default();
            for (ranks, name) in frame.clients.iter_mut().zip(RANKINGS) {
                let key = self.frame_key(*id, name);
                let mut read = redis::cmd("ZRANGE");
                read.arg(&key).arg(-(CLIENTS_READ as i64)).arg(-1).arg("WITHSCORES");
                *ranks = self.query(&key, &read).await?;
            }
            Ok::<_, StoreError>(frame)
        });
        Ok(FleetFrames {
            charted: try_join_all(counts).await?,
            ranked: try_join_all(clients).await?,
        })
    }

    /// Reads what the fleet has noted under the `slots`, in any hour, the oldest first.
    pub(super) async fn notes(&self, slots: &[u64]) -> Result<Vec<String>, StoreError> {
        let hour = self.now() / HOUR;
        let reads = (hour.saturating_sub(HOURS_KEPT - 1)..=hour).map(async |hour| {
            let key = self.notes_key(hour);
            self.query::<Vec<Option<String>>>(&key, redis::cmd("HMGET").arg(&key).arg(slots)).await
        });
        Ok(try_join_all(reads).await?.into_iter().flatten().flatten().collect())
    }

    async fn add(&self, additions: Vec<Addition>) -> Result<(), StoreError> {
        let now = self.now();
        let mut call = TRAFFIC
            .call(&additions.iter().map(|addition| addition.key.as_str()).collect::<Vec<_>>());
        for Addition { kind, expires, max_entries, pairs, .. } in &additions {
            call.arg(kind)
                .arg(expires.saturating_sub(now))
                .arg(max_entries)
                .arg(pairs.len())
                .arg(pairs);
        }
        self.eval(&self.layout.records, &TRAFFIC, &call).await
    }

    /// Returns what `slice` adds to the frame of each tier that contains `time`.
    fn additions(&self, time: u64, slice: &Frame) -> Vec<Addition> {
        let mut count_pairs = Vec::new();
        for (rule, counts) in &slice.counts {
            for (kind, count) in counts.iter().enumerate().filter(|(_, count)| **count > 0) {
                count_pairs.push((format!("{kind} {rule}"), count.to_string()));
            }
        }
        let mut additions = Vec::new();
        for id in frame_ids(time) {
            let addition = |name, kind, pairs| Addition {
                key: self.frame_key(id, name),
                kind,
                expires: id.expires(),
                max_entries: CLIENTS_PER_FRAME,
                pairs,
            };
            additions.push(addition("counts", "counts", count_pairs.clone()));
            for (ranks, name) in slice.clients.iter().zip(RANKINGS) {
                if id.ranks_clients() && !ranks.is_empty() {
                    let pairs =
                        ranks.iter().map(|(handle, count)| (handle.clone(), count.to_string()));
                    additions.push(addition(name, "ranks", pairs.collect()));
                }
            }
        }
        additions
    }

    /// Returns the addition that stores `notes`, which are all from one hour.
    fn notes_addition(&self, notes: &[Note]) -> Addition {
        let pairs =
            notes.iter().map(|note| (note.slot.to_string(), note.handles.to_string())).collect();
        Addition {
            key: self.notes_key(notes[0].hour),
            kind: "notes",
            expires: (notes[0].hour + HOURS_KEPT) * HOUR,
            max_entries: NOTES_PER_HOUR,
            pairs,
        }
    }

    fn frame_key(&self, id: FrameId, name: &str) -> String {
        format!("{}:{}:{}:{name}", self.layout.traffic, id.tier, id.start_ms / 1000)
    }

    fn notes_key(&self, hour: u64) -> String {
        format!("{}:notes:{hour}", self.layout.traffic)
    }
}
