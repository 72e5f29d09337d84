//! Keeps a node's copy of the records current: a snapshot, and then the stream of changes.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use redis::FromRedisValue;
use redis::aio::MultiplexedConnection;
use tidegate_core::records::{Record, RecordId, Records, Signal};

use super::client::Client;
use super::connector::{LONG_TIMEOUT, within};
use super::failure::RedisFailure;
use super::saving::restore;
use super::stream::{StreamEntry, StreamId};
use crate::store::records::Change;

/// How long one read waits for a change. If none comes, the position is compared with that of Redis,
/// so this is also how soon a flush is noticed.
const READ_WAIT: Duration = Duration::from_secs(1);
const RECORDS_PER_SCAN: usize = 500;
/// The entries of one read are applied in one go, on a thread that also serves requests.
const ENTRIES_PER_READ: usize = 5;

/// Stands for the generation of a copy that was read from the state folder.
const SAVED_GENERATION: &str = "saved";

/// A stream's key, and its new entries.
type Stream = (String, Vec<StreamEntry>);

/// Reads the stream of changes. It has its own connection, since it spends its time blocked.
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

/// Keeps the copy current, and connects again after a failure. It runs until the task is aborted.
pub(super) async fn keep_following(client: Arc<Client>) {
    let mut position = None;
    let mut generation = String::new();
    if !client.router.link(&client.layout.records).is_ok_and(|link| !link.is_down()) {
        start_without_redis(&client, &mut generation).await;
    }
    let mut last_logged = None;
    loop {
        let Err(cause) = match client.router.connect(&client.layout.records).await {
            Ok(connection) => {
                Follower { client: &client, connection, generation: &mut generation }
                    .follow(&mut position)
                    .await
            }
            Err(cause) => Err(cause),
        };
        start_without_redis(&client, &mut generation).await;
        if client.router.pause_after_failure().await && last_logged.as_ref() != Some(&cause) {
            tracing::warn!(
                "lost the stream of changes from {}, and will catch up: {cause}",
                client.name
            );
            last_logged = Some(cause);
        }
    }
}

/// If opening the store still waits for the first snapshot, lets it go on with the saved copy.
async fn start_without_redis(client: &Arc<Client>, generation: &mut String) {
    if client.followed.borrow().is_some() {
        return;
    }
    if restore(client).await {
        *generation = SAVED_GENERATION.into();
    }
    client.followed.send_replace(Some(StreamId::default()));
}

impl Follower<'_> {
    async fn follow(mut self, position: &mut Option<Position>) -> Result<Infallible, RedisFailure> {
        let mut is_idle = true;
        loop {
            // The changes that a disconnected or paused node has missed may have left the stream.
            if is_idle {
                let (latest, newest_entry) = self.latest_position().await?;
                position.take_if(|known| {
                    known.head != latest.head && newest_entry <= Some(known.read_up_to)
                });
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
                .arg(READ_WAIT.as_millis() as u64);
            read.arg("STREAMS")
                .arg(&self.client.layout.changes)
                .arg(current.read_up_to.to_string());
            let (streams,): (Option<Vec<Stream>>,) = self.query(&read).await?;
            is_idle = streams.is_none();
            let mut entries = streams.into_iter().flatten().flat_map(|(_, entries)| entries);
            if !entries.all(|entry| self.apply(entry, current)) {
                *position = None;
            }
        }
    }

    /// Applies one change to the copy. Returns false if a change before it was missed.
    fn apply(&mut self, (id, fields): StreamEntry, position: &mut Position) -> bool {
        let Some(([_, previous], edits)) = fields.as_chunks().0.split_first() else { return false };
        if *previous != position.head {
            return false;
        }
        let edits: Vec<_> = edits.iter().filter_map(|[id, value]| parse_field(id, value)).collect();
        let is_measurement = |record: &Option<Record>| matches!(record, Some(Record::Signal(signal)) if Signal::MEASURED.contains(&&*signal.name));
        let is_worth_saving = !edits.iter().all(|(_, record)| is_measurement(record));
        self.client.replica.update(|records| {
            for (id, record) in edits {
                records.set(id, record);
            }
        });
        if is_worth_saving {
            self.client.note_unsaved_change();
        }
        if previous.is_empty() {
            self.generation.clone_from(&id);
        }
        position.read_up_to = StreamId::parse(&id).unwrap_or_default();
        position.head = id;
        true
    }

    /// Replaces the copy with a snapshot. The position is read first, so changes that race with the
    /// scan are applied again after it.
    async fn reload(&mut self) -> Result<Position, RedisFailure> {
        let (position, _) = self.latest_position().await?;
        let mut records = Records::default();
        let mut cursor = 0u64;
        loop {
            let mut scan = redis::pipe();
            scan.cmd("HSCAN")
                .arg(&self.client.layout.records)
                .arg(cursor)
                .arg("COUNT")
                .arg(RECORDS_PER_SCAN);
            let ((next, fields),): ((u64, Vec<(String, String)>),) = self.query(&scan).await?;
            for (id, record) in fields.iter().filter_map(|(id, value)| parse_field(id, value)) {
                records.set(id, record);
            }
            cursor = next;
            if cursor == 0 {
                break;
            }
        }
        self.keep_what_redis_lacks(&position, &mut records);
        // The old copy is dropped after the lock is released.
        drop(self.client.replica.update(|old| std::mem::replace(old, records)));
        self.client.note_unsaved_change();
        Ok(position)
    }

    /// Adds the pending writes to `snapshot`. If Redis has come back empty, every record that the
    /// node has becomes a pending write first.
    fn keep_what_redis_lacks(&mut self, position: &Position, snapshot: &mut Records) {
        let Client { replica, pending_writes, name, .. } = self.client;
        let known = std::mem::replace(self.generation, position.generation.clone());
        let has_lost_records = match &*known {
            "" => false,
            // A saved copy may be old, so it gives way to any records that Redis has.
            SAVED_GENERATION => position.generation.is_empty(),
            known => known != position.generation,
        };
        if has_lost_records {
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

    /// Returns the position of a copy that has every change, and the id of the stream's newest entry.
    ///
    /// A full Redis 7.0 refuses `MULTI`, so a change can come between the two reads. In this order it
    /// is never missed: at worst it seems to follow a gap, and the copy is read again.
    async fn latest_position(&mut self) -> Result<(Position, Option<StreamId>), RedisFailure> {
        let layout = &self.client.layout;
        let mut read = redis::pipe();
        read.cmd("XREVRANGE").arg(&layout.changes).arg("+").arg("-").arg("COUNT").arg(1);
        read.cmd("HMGET").arg(&layout.records).arg(&["format", "head", "generation"]);
        let (last, [format, head, generation]): (Vec<StreamEntry>, [Option<String>; 3]) =
            self.query(&read).await?;
        if let Some(format) = format.filter(|format| format != "1") {
            return Err(RedisFailure::NewerRecords(format));
        }
        let head = head.unwrap_or_default();
        let newest_entry = last.first().and_then(|(id, _)| StreamId::parse(id));
        let read_up_to = newest_entry.or_else(|| StreamId::parse(&head)).unwrap_or_default();
        Ok((
            Position { head, read_up_to, generation: generation.unwrap_or_default() },
            newest_entry,
        ))
    }

    async fn query<T: FromRedisValue>(
        &mut self,
        commands: &redis::Pipeline,
    ) -> Result<T, RedisFailure> {
        within(READ_WAIT + LONG_TIMEOUT, commands.query_async(&mut self.connection)).await
    }
}

/// Parses a record's id and value. The value is the record's end and its JSON, or is empty for a
/// removal. Returns `None` for a field that is not a record.
fn parse_field(id: &str, value: &str) -> Option<(RecordId, Option<Record>)> {
    let id = id.parse().ok()?;
    let record = value.split_once(' ').map(|(_, json)| serde_json::from_str(json)).transpose();
    record
        .inspect_err(|error| tracing::warn!("ignoring the record {id}: {error}"))
        .ok()
        .map(|record| (id, record))
}
