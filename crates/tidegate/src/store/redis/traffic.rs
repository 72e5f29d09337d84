//! The fleet's traffic, and its refusals' codes. Each node adds its own, so reading costs the same
//! for any number of nodes.

use std::collections::BTreeMap;

use futures_util::future::try_join_all;

use super::client::Client;
use super::scripts::TRAFFIC;
use crate::stats::Traffic;
use crate::stats::history::{CLIENTS_PER_FRAME, Frame, FrameId, expires, frame_ids};
use crate::stats::references::{HOUR, HOURS_KEPT, Note};
use crate::store::error::StoreError;
use crate::store::fleet::FleetFrames;

const NOTES_PER_HOUR: usize = 10_000;
const NOTES_PER_CALL: usize = 200;
const CLIENTS_READ: usize = 30;
const RANKS: [&str; 2] = ["busiest", "refused"];

/// What one call adds to one key.
struct Addition {
    key: String,
    kind: &'static str,
    expires: u64,
    most: usize,
    pairs: Vec<(String, String)>,
}

impl Client {
    /// Nothing is sent during an outage. A call that fails may have run, so its counts are not sent again.
    pub(super) async fn send_traffic(&self, traffic: &Traffic) {
        let _alone = traffic.sending.lock().await;
        let is_up =
            || self.router.link(&self.layout.records).is_ok_and(|link| link.outage().is_none());
        if is_up() {
            let notes = traffic.references.take_new();
            for some in
                notes.chunk_by(|a, b| a.hour == b.hour).flat_map(|hour| hour.chunks(NOTES_PER_CALL))
            {
                if !is_up() || self.add(vec![self.notes_addition(some)]).await.is_err() {
                    traffic.references.keep_for_later(some.into());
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

    /// The counts of some frames, and the clients of others.
    pub(super) async fn frames(
        &self,
        charted: &[FrameId],
        ranked: &[FrameId],
    ) -> Result<FleetFrames, StoreError> {
        let counts = charted.iter().map(async |place| {
            let (key, mut frame) = (self.frame_key(*place, "counts"), Frame::default());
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
        let clients = ranked.iter().map(async |place| {
            let mut frame = Frame::default();
            for (ranks, name) in frame.clients.iter_mut().zip(RANKS) {
                let key = self.frame_key(*place, name);
                *ranks = self
                    .query(
                        &key,
                        redis::cmd("ZRANGE")
                            .arg(&key)
                            .arg(-(CLIENTS_READ as i64))
                            .arg(-1)
                            .arg("WITHSCORES"),
                    )
                    .await?;
            }
            Ok::<_, StoreError>(frame)
        });
        Ok(FleetFrames {
            charted: try_join_all(counts).await?,
            ranked: try_join_all(clients).await?,
        })
    }

    /// What the fleet has noted under the `slots`, in any hour, the oldest first.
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
        for Addition { kind, expires, most, pairs, .. } in &additions {
            call.arg(kind).arg(expires.saturating_sub(now)).arg(most).arg(pairs.len()).arg(pairs);
        }
        self.eval(&self.layout.records, &TRAFFIC, &call).await
    }

    fn additions(&self, time: u64, slice: &Frame) -> Vec<Addition> {
        let mut additions = Vec::new();
        for place in frame_ids(time) {
            let mut add = |name, kind, pairs| {
                additions.push(Addition {
                    key: self.frame_key(place, name),
                    kind,
                    expires: expires(place),
                    most: CLIENTS_PER_FRAME,
                    pairs,
                })
            };
            let counts = slice.counts.iter().flat_map(|(rule, counts)| {
                counts
                    .iter()
                    .enumerate()
                    .map(move |(kind, count)| (format!("{kind} {rule}"), *count))
            });
            add(
                "counts",
                "counts",
                counts
                    .filter(|(_, count)| *count > 0)
                    .map(|(field, count)| (field, count.to_string()))
                    .collect(),
            );
            for (ranks, name) in slice
                .clients
                .iter()
                .zip(RANKS)
                .filter(|(ranks, _)| place.0 > 0 && !ranks.is_empty())
            {
                add(
                    name,
                    "ranks",
                    ranks
                        .iter()
                        .map(|(handle, count)| (handle.clone(), count.to_string()))
                        .collect(),
                );
            }
        }
        additions
    }

    fn notes_addition(&self, notes: &[Note]) -> Addition {
        let pairs =
            notes.iter().map(|note| (note.slot.to_string(), note.handles.to_string())).collect();
        Addition {
            key: self.notes_key(notes[0].hour),
            kind: "notes",
            expires: (notes[0].hour + HOURS_KEPT) * HOUR,
            most: NOTES_PER_HOUR,
            pairs,
        }
    }

    fn frame_key(&self, (tier, start): FrameId, name: &str) -> String {
        format!("{}:{tier}:{}:{name}", self.layout.traffic, start / 1000)
    }

    fn notes_key(&self, hour: u64) -> String {
        format!("{}:notes:{hour}", self.layout.traffic)
    }
}
