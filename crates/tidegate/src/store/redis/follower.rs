//! Keeps a node's copy of the records current: a snapshot, and then the stream of changes.

use std::sync::Arc;
use std::time::Duration;

use redis::FromRedisValue;
use redis::aio::MultiplexedConnection;
use tidegate_core::records::{Record, RecordId, Records};

use super::client::Client;
use super::connector::{LONG_TIMEOUT, within};
use super::failure::RedisFailure;
use super::stream::{StreamEntry, StreamId};
use crate::store::records::Change;

/// How long one read waits for a change. A dead connection is noticed soon after.
const WAIT: Duration = Duration::from_secs(2);
const IDLE_TURNS_PER_COMPARISON: u64 = 8;
const RECORDS_PER_SCAN: usize = 500;
/// They are applied in one go, on a thread that also serves requests.
const ENTRIES_PER_READ: usize = 5;

/// A stream's key, and its new entries.
type Stream = (String, Vec<StreamEntry>);

/// It has its own connection, since it spends its time blocked.
struct Follower<'s> {
    client: &'s Client,
    connection: MultiplexedConnection,
    /// The generation of the records that the copy was made from.
    generation: &'s mut String,
}

/// How far the copy has got.
struct Position {
    /// The change that the next one must name as the one before it.
    head: String,
    read_up_to: StreamId,
    /// The first change that the records ever had. If it differs, Redis has lost them.
    generation: String,
}

/// Runs until the task is aborted.
pub(super) async fn keep_following(client: Arc<Client>) {
    let (mut position, mut generation, mut reported) = (None, String::new(), None);
    loop {
        let Err(cause) = match client.router.connect(&client.layout.records).await {
            Ok(connection) => {
                Follower { client: &client, connection, generation: &mut generation }
                    .follow(&mut position)
                    .await
            }
            Err(cause) => Err(cause),
        };
        // Until now, opening the store has waited for the first snapshot.
        client.followed.send_modify(|seen| *seen = seen.or(Some(StreamId::default())));
        if client.router.pause_after_failure().await && reported.as_ref() != Some(&cause) {
            tracing::warn!(
                "lost the stream of changes from {}, and will catch up: {cause}",
                client.name
            );
            reported = Some(cause);
        }
    }
}

impl Follower<'_> {
    async fn follow(
        mut self,
        position: &mut Option<Position>,
    ) -> Result<std::convert::Infallible, RedisFailure> {
        let mut idle_turns = 0u64;
        loop {
            // A node that was away, or stood still, may find no change left to tell it so.
            if idle_turns.is_multiple_of(IDLE_TURNS_PER_COMPARISON) {
                let present = self.present_position().await?;
                position.take_if(|known| known.head != present.head);
            }
            let current = match position {
                Some(current) => current,
                None => position.insert(self.reload().await?),
            };
            self.client.followed.send_replace(Some(current.read_up_to));
            let mut read = redis::pipe();
            read.cmd("XREAD")
                .arg("COUNT")
                .arg(ENTRIES_PER_READ)
                .arg("BLOCK")
                .arg(WAIT.as_millis() as u64);
            read.arg("STREAMS")
                .arg(&self.client.layout.changes)
                .arg(current.read_up_to.to_string());
            let (streams,): (Option<Vec<Stream>>,) = self.query(&read).await?;
            idle_turns = if streams.is_some() { 1 } else { idle_turns + 1 };
            let mut entries = streams.into_iter().flatten().flat_map(|(_, entries)| entries);
            if !entries.all(|entry| self.apply(entry, current)) {
                *position = None;
            }
        }
    }

    /// False if a change before this one was missed.
    fn apply(&mut self, (id, fields): StreamEntry, position: &mut Position) -> bool {
        let Some(([_, after], edits)) = fields.as_chunks().0.split_first() else { return false };
        if *after != position.head {
            return false;
        }
        let edits: Vec<_> = edits.iter().filter_map(|[id, value]| parse(id, value)).collect();
        self.client
            .replica
            .update(|records| edits.into_iter().for_each(|(id, record)| records.set(id, record)));
        if after.is_empty() {
            self.generation.clone_from(&id);
        }
        (position.read_up_to, position.head) = (StreamId::parse(&id).unwrap_or_default(), id);
        true
    }

    /// The position is taken first, so changes that race with the scan are applied again after it.
    async fn reload(&mut self) -> Result<Position, RedisFailure> {
        let position = self.present_position().await?;
        let (mut records, mut cursor) = (Records::default(), 0u64);
        loop {
            let mut scan = redis::pipe();
            scan.cmd("HSCAN")
                .arg(&self.client.layout.records)
                .arg(cursor)
                .arg("COUNT")
                .arg(RECORDS_PER_SCAN);
            let ((next, fields),): ((u64, Vec<(String, String)>),) = self.query(&scan).await?;
            for (id, record) in fields.iter().filter_map(|(id, value)| parse(id, value)) {
                records.set(id, record);
            }
            cursor = next;
            if cursor == 0 {
                break;
            }
        }
        self.keep_what_redis_lacks(&position, &mut records);
        // The old copy is freed after the lock is.
        drop(self.client.replica.update(|old| std::mem::replace(old, records)));
        Ok(position)
    }

    /// If Redis has come back empty, the node writes back every record that it has.
    fn keep_what_redis_lacks(&mut self, position: &Position, snapshot: &mut Records) {
        let Client { replica, pending_writes, name, .. } = self.client;
        let known = std::mem::replace(self.generation, position.generation.clone());
        if !known.is_empty() && known != position.generation {
            let known_records: Vec<Change> = replica
                .read()
                .group(&[], None)
                .map(|(_, record)| Change::put(record.clone(), 0, None))
                .collect();
            if !known_records.is_empty() {
                tracing::warn!(
                    "{name} has lost its records; putting back the {} that this node holds",
                    known_records.len()
                );
            }
            pending_writes.lock().extend(known_records);
        }
        for change in pending_writes.lock().iter() {
            change.apply(snapshot);
        }
    }

    async fn present_position(&mut self) -> Result<Position, RedisFailure> {
        let layout = &self.client.layout;
        let mut read = redis::pipe();
        read.atomic().cmd("HMGET").arg(&layout.records).arg(&["format", "head", "generation"]);
        read.cmd("XREVRANGE").arg(&layout.changes).arg("+").arg("-").arg("COUNT").arg(1);
        let ([format, head, generation], last): ([Option<String>; 3], Vec<StreamEntry>) =
            self.query(&read).await?;
        if let Some(format) = format.filter(|format| format != "1") {
            return Err(RedisFailure::NewerRecords(format));
        }
        let head = head.unwrap_or_default();
        let read_up_to =
            StreamId::parse(last.first().map_or(&head, |(id, _)| id)).unwrap_or_default();
        Ok(Position { head, read_up_to, generation: generation.unwrap_or_default() })
    }

    async fn query<T: FromRedisValue>(
        &mut self,
        commands: &redis::Pipeline,
    ) -> Result<T, RedisFailure> {
        within(WAIT + LONG_TIMEOUT, commands.query_async(&mut self.connection)).await
    }
}

/// A value is its end and its JSON, or empty for a removal. Other fields of the hash have no id.
fn parse(id: &str, value: &str) -> Option<(RecordId, Option<Record>)> {
    let id = id.parse().ok()?;
    let record = value.split_once(' ').map(|(_, json)| serde_json::from_str(json)).transpose();
    record
        .inspect_err(|error| tracing::warn!("ignoring the record {id}: {error}"))
        .ok()
        .map(|record| (id, record))
}
