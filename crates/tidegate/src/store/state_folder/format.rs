//! What the database has. All of this is stored format, version 2.

use std::borrow::Cow;
use std::error::Error;

use redb::{Database, ReadableTable, TableDefinition, WriteTransaction};
use serde::{Deserialize, Serialize};
use tidegate_core::counter::Counter;
use tidegate_core::units::MINUTE;

const FORMAT: u64 = 2;
/// From this period on, a rule's counters are durable: they are saved while the process runs.
pub(crate) const DURABLE_PERIOD: u64 = 10 * MINUTE;

const META: TableDefinition<&str, u64> = TableDefinition::new("meta");
/// Each record's JSON, by its id.
pub(super) const RECORDS: TableDefinition<&str, &str> = TableDefinition::new("records");
/// Each audit entry's JSON, by trail and number.
pub(super) const AUDIT: TableDefinition<(u8, u64), &str> = TableDefinition::new("audit");
/// Lists of [`SavedCounter`], by shard and number. A counter in a later list replaces an earlier one.
pub(super) const COUNTERS: TableDefinition<(u32, u64), &[u8]> =
    TableDefinition::new("counter_lists");
/// Frames of the traffic, and notes on refusals, by when they expire and their name.
pub(super) const TRAFFIC: TableDefinition<(u64, &str), &str> = TableDefinition::new("traffic");
/// Random values that must outlast the process, by name.
pub(super) const SECRETS: TableDefinition<&str, &[u8; 32]> = TableDefinition::new("secrets");
/// In format 1: the key that counters are hashed with, and then lists of counters.
const COUNTERS_OF_FORMAT_1: TableDefinition<u64, &[u8]> = TableDefinition::new("counters");

pub(super) type DiskError = Box<dyn Error + Send + Sync>;

/// What a random value is for.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum SecretName {
    /// Masking the keys that are secrets.
    Mask,
    /// Hashing the keys of counters. Only its first half is used.
    Counters,
}

/// One counter of the memory store. An empty one deletes what was saved before.
#[derive(Serialize, Deserialize)]
pub(crate) struct SavedCounter<'c> {
    pub id: (u64, u64),
    pub counter: Cow<'c, Counter>,
    pub fullness: f32,
    pub shared: bool,
    /// The last bits of its rule's id, or 0 if that is not known.
    pub rule: u16,
    pub is_durable: bool,
}

impl SecretName {
    pub(super) fn as_str(self) -> &'static str {
        match self {
            Self::Mask => "mask",
            Self::Counters => "counters",
        }
    }
}

/// Commits `transaction`, and then an empty one. redb takes damage to the latest commit for a crash, and
/// goes back to the one before in silence. That one then has the same data.
pub(super) fn commit(database: &Database, transaction: WriteTransaction) -> Result<(), DiskError> {
    transaction.commit()?;
    Ok(database.begin_write()?.commit()?)
}

/// Brings `database` to the present format, with all its tables.
pub(super) fn prepare(database: &Database) -> Result<(), DiskError> {
    let transaction = database.begin_write()?;
    let found =
        transaction.open_table(META)?.insert("format", FORMAT)?.map(|format| format.value());
    match found {
        None | Some(FORMAT) => {}
        Some(1) => migrate_from_format_1(&transaction)?,
        Some(found) => {
            return Err(format!(
                "it has format {found}, and this Tidegate knows only {FORMAT}: upgrade it"
            )
            .into());
        }
    }
    transaction.open_table(RECORDS)?;
    transaction.open_table(AUDIT)?;
    transaction.open_table(COUNTERS)?;
    transaction.open_table(TRAFFIC)?;
    transaction.open_table(SECRETS)?;
    commit(database, transaction)
}

/// Format 1 has counters only after a graceful stop, and does not say which rule each is of.
fn migrate_from_format_1(transaction: &WriteTransaction) -> Result<(), DiskError> {
    let mut lists = transaction.open_table(COUNTERS)?;
    for row in transaction.open_table(COUNTERS_OF_FORMAT_1)?.iter()? {
        let (number, bytes) = row?;
        if number.value() == 0 {
            let secret = [<[u8; 16]>::try_from(bytes.value())?, [0; 16]];
            let secret: &[u8; 32] = secret.as_flattened().try_into()?;
            transaction.open_table(SECRETS)?.insert(SecretName::Counters.as_str(), secret)?;
            continue;
        }
        let counters: Vec<((u64, u64), Counter, f32, bool)> = postcard::from_bytes(bytes.value())?;
        let saved = counters.into_iter().map(|(id, counter, fullness, shared)| {
            let is_durable = counter.life() >= DURABLE_PERIOD;
            SavedCounter { id, counter: Cow::Owned(counter), fullness, shared, rule: 0, is_durable }
        });
        lists.insert((0, number.value()), &*postcard::to_vec(&saved.collect::<Vec<_>>())?)?;
    }
    transaction.delete_table(COUNTERS_OF_FORMAT_1)?;
    Ok(())
}
