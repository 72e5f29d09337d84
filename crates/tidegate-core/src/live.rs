//! What changes while a policy runs. Every node holds a copy, so a decision reads no store for it.

use std::collections::BTreeSet;
use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use hashbrown::HashMap;
use serde::{Deserialize, Serialize};

use crate::ban::{Ban, Bans};

/// All the records that a node knows.
#[derive(Debug, Default)]
pub struct Live {
    records: HashMap<RecordId, Record>,
    expiries: BTreeSet<(u64, RecordId)>,
    bans: Bans,
}

/// One lasting fact. Its JSON is the stored format.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Record {
    /// A ban.
    Ban(Arc<Ban>),
}

/// A digest of what a record is about, so that a later record on the same thing replaces it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RecordId([u8; 12]);

impl Live {
    /// Whether there are no records.
    pub fn is_empty(&self) -> bool {
        self.records.is_empty()
    }

    /// The record with this id.
    pub fn get(&self, id: RecordId) -> Option<&Record> {
        self.records.get(&id)
    }

    /// The bans.
    pub fn bans(&self) -> &Bans {
        &self.bans
    }

    /// Stores, replaces or removes a record.
    pub fn set(&mut self, id: RecordId, record: Option<Record>) {
        if let Some(old) = self.records.remove(&id) {
            if let Some(expires) = old.expires() {
                self.expiries.remove(&(expires, id));
            }
            match &old {
                Record::Ban(ban) => self.bans.remove(id, ban),
            }
        }
        let Some(record) = record else { return };
        self.expiries.extend(record.expires().map(|expires| (expires, id)));
        match &record {
            Record::Ban(ban) => self.bans.insert(id, ban),
        }
        self.records.insert(id, record);
    }

    /// The records that have expired, oldest first.
    pub fn expired(&self, now: u64) -> impl Iterator<Item = RecordId> {
        self.expiries.iter().take_while(move |(expires, _)| *expires <= now).map(|(_, id)| *id)
    }
}

impl Record {
    /// When it can be dropped, if ever.
    pub fn expires(&self) -> Option<u64> {
        match self {
            Self::Ban(ban) => ban.expires(),
        }
    }

    /// When it stops having effect, with `u64::MAX` for never.
    pub fn end(&self) -> u64 {
        match self {
            Self::Ban(ban) => ban.end(),
        }
    }
}

impl RecordId {
    pub(crate) fn of(identity: &impl Serialize) -> Self {
        let digest = blake3::hash(&serde_json::to_vec(identity).expect("an identity has no maps"));
        Self(*digest.as_bytes().first_chunk().expect("a digest has 32 bytes"))
    }
}

impl fmt::Display for RecordId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&hex::encode(self.0))
    }
}

impl FromStr for RecordId {
    type Err = hex::FromHexError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        hex::FromHex::from_hex(text).map(Self)
    }
}
