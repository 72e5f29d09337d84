//! What changes while a policy runs. Every node holds a copy, so a decision reads no store for it.

mod attrs;
pub(crate) mod ban;
mod bans;
mod overrides;
mod sharded_map;
mod signals;
mod subjects;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::ops::Bound::{Excluded, Included, Unbounded};
use std::str::FromStr;
use std::sync::Arc;

use hashbrown::HashMap;
use serde::{Deserialize, Serialize};
use smol_str::SmolStr;

use crate::key::{KeySpec, Subject};
pub use attrs::Attr;
pub use ban::{Ban, Cause, Scope};
pub use bans::Bans;
pub use overrides::{Amount, Override, Tier};
pub(crate) use overrides::{IndexedOverride, Overrides};
pub use signals::Signal;
pub(crate) use signals::Threshold;
pub use subjects::BySubject;

/// Clients can invent keys, and each ban takes memory on every node. Past this many, a rule still
/// refuses but starts no more.
const MOST_AUTOMATIC: usize = 100_000;

/// All the records that a node knows.
#[derive(Debug, Default)]
pub struct Records {
    records: BTreeMap<RecordId, Record>,
    expiries: BTreeSet<(u64, RecordId)>,
    bans: Bans,
    pub(crate) overrides: Overrides,
    attrs: BySubject<Attr>,
    signals: HashMap<SmolStr, Arc<Signal>>,
    /// How many bans and throttles each rule has started.
    automatic: HashMap<SmolStr, usize>,
}

/// One lasting fact. Its JSON is the stored format.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Record {
    /// A ban.
    Ban(Arc<Ban>),
    /// A count in place of a rule's own.
    Override(Arc<Override>),
    /// An attribute of some requests.
    Attr(Arc<Attr>),
    /// A number that `when` can test.
    Signal(Arc<Signal>),
}

/// What a record is about, so that a later record on the same thing replaces it: a few bytes that
/// keep its kind together, and then a digest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RecordId([u8; 16]);

impl Records {
    /// Whether there are no records.
    pub fn is_empty(&self) -> bool {
        self.records.is_empty()
    }

    /// The record with this id.
    pub fn get(&self, id: RecordId) -> Option<&Record> {
        self.records.get(&id)
    }

    /// The ban with this id.
    pub fn ban(&self, id: RecordId) -> Option<&Arc<Ban>> {
        if let Some(Record::Ban(ban)) = self.get(id) { Some(ban) } else { None }
    }

    /// The records whose ids start with `group`, in order, from just after `after`.
    pub fn group<'l>(
        &'l self,
        group: &'l [u8],
        after: Option<RecordId>,
    ) -> impl Iterator<Item = (RecordId, &'l Record)> {
        let mut first = RecordId([0; 16]);
        first.0[..group.len()].copy_from_slice(group);
        let rest = self.records.range((after.map_or(Included(first), Excluded), Unbounded));
        rest.take_while(|(id, _)| id.0.starts_with(group)).map(|(id, record)| (*id, record))
    }

    /// The bans.
    pub fn bans(&self) -> &Bans {
        &self.bans
    }

    /// How many bans hold.
    pub fn ban_count(&self, now: u64) -> usize {
        self.bans.count(now)
            - self
                .expired(now)
                .filter(|id| self.ban(*id).is_some_and(|ban| ban.expires() == ban.ends))
                .count()
    }

    /// The attributes.
    pub fn attrs(&self) -> &BySubject<Attr> {
        &self.attrs
    }

    /// The signal of this name, if it has a value.
    pub fn signal(&self, name: &str, now: u64) -> Option<&Signal> {
        self.signals
            .get(name)
            .map(Arc::as_ref)
            .filter(|signal| signal.ends.is_none_or(|ends| now < ends))
    }

    /// Whether `rule` holds as many bans and throttles as it may; without one, whether any does.
    pub fn is_full(&self, rule: Option<&str>) -> bool {
        match rule {
            Some(rule) => self.automatic.get(rule).is_some_and(|count| *count >= MOST_AUTOMATIC),
            None => self.automatic.values().any(|count| *count >= MOST_AUTOMATIC),
        }
    }

    /// Stores, replaces or removes a record.
    pub fn set(&mut self, id: RecordId, record: Option<Record>) {
        if let Some(old) = self.records.remove(&id) {
            if let Some(expires) = old.expires() {
                self.expiries.remove(&(expires, id));
            }
            if let Some(rule) = old.started_by() {
                *self.automatic.entry(rule.into()).or_default() -= 1;
            }
            match &old {
                Record::Ban(ban) => self.bans.remove(id, ban),
                Record::Override(change) => self.overrides.remove(change),
                Record::Attr(attr) => self.attrs.remove(&attr.subject, attr),
                Record::Signal(signal) => drop(self.signals.remove(&signal.name)),
            }
        }
        let Some(record) = record else { return };
        self.expiries.extend(record.expires().map(|expires| (expires, id)));
        if let Some(rule) = record.started_by() {
            *self.automatic.entry(rule.into()).or_default() += 1;
        }
        match &record {
            Record::Ban(ban) => self.bans.insert(id, ban),
            Record::Override(change) => self.overrides.insert(change),
            Record::Attr(attr) => self.attrs.insert(&attr.subject, attr),
            Record::Signal(signal) => {
                drop(self.signals.insert(signal.name.clone(), signal.clone()))
            }
        }
        self.records.insert(id, record);
    }

    /// The records that have expired, oldest first.
    pub fn expired(&self, now: u64) -> impl Iterator<Item = RecordId> {
        self.expiries.iter().take_while(move |(expires, _)| *expires <= now).map(|(_, id)| *id)
    }

    /// The kinds of key that bans and attributes are on.
    pub(crate) fn key_specs(&self) -> impl Iterator<Item = &KeySpec> {
        self.bans.subjects.key_specs().chain(self.attrs.key_specs())
    }
}

impl Record {
    /// Its id.
    pub fn id(&self) -> RecordId {
        match self {
            Self::Ban(ban) => ban.id(),
            Self::Override(change) => change.id(),
            Self::Attr(attr) => attr.id(),
            Self::Signal(signal) => Signal::id(&signal.name),
        }
    }

    /// Whom it is on, unless it is a signal or an override for a whole rule.
    pub fn subject(&self) -> Option<Subject> {
        match self {
            Self::Ban(ban) => Some(ban.subject.clone()),
            Self::Override(change) => change.subject(),
            Self::Attr(attr) => Some(attr.subject.clone()),
            Self::Signal(_) => None,
        }
    }

    /// When it can be dropped, if ever.
    pub fn expires(&self) -> Option<u64> {
        match self {
            Self::Ban(ban) => ban.expires(),
            _ => self.ends(),
        }
    }

    /// When it stops having effect, with `u64::MAX` for never.
    pub fn end(&self) -> u64 {
        self.ends().unwrap_or(u64::MAX)
    }

    fn ends(&self) -> Option<u64> {
        match self {
            Self::Ban(ban) => ban.ends,
            Self::Override(change) => change.ends,
            Self::Attr(_) => None,
            Self::Signal(signal) => signal.ends,
        }
    }

    fn started_by(&self) -> Option<&str> {
        match self {
            Self::Ban(ban) => ban.rule(),
            Self::Override(change) if change.tier == Tier::Throttle => Some(&change.by),
            _ => None,
        }
    }
}

impl RecordId {
    pub(crate) fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    pub(crate) fn of(group: &[u8], identity: &impl Serialize) -> Self {
        let digest = blake3::hash(&serde_json::to_vec(identity).expect("an identity has no maps"));
        let mut id = Self(*digest.as_bytes().first_chunk().expect("a digest has 32 bytes"));
        id.0[..group.len()].copy_from_slice(group);
        id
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
