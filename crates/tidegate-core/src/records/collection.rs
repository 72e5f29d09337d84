//! All the records that a node knows, indexed for decisions.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound::{Excluded, Included, Unbounded};
use std::sync::Arc;

use hashbrown::HashMap;
use smol_str::SmolStr;

use super::attrs::Attr;
use super::ban::Ban;
use super::bans::Bans;
use super::id::RecordId;
use super::overrides::Overrides;
use super::record::Record;
use super::signals::Signal;
use super::subjects::BySubject;
use crate::key::KeySpec;

/// How many bans and throttles one rule may have at a time. Clients can invent keys, and each
/// record takes memory on every node. At this many, those that have ended give way. If none has, the
/// rule still refuses but starts no more.
const MAX_AUTOMATIC: usize = 100_000;

/// All the records that a node knows.
#[derive(Debug, Default)]
pub struct Records {
    records: BTreeMap<RecordId, Record>,
    expiries: BTreeSet<(u64, RecordId)>,
    bans: Bans,
    pub(crate) overrides: Overrides,
    attrs: BySubject<Attr>,
    signals: HashMap<SmolStr, Arc<Signal>>,
    /// The end and the id of each ban and throttle that a rule has started, by the rule's name.
    automatic: HashMap<SmolStr, BTreeSet<(u64, RecordId)>>,
}

impl Records {
    /// Returns whether there are no records.
    pub fn is_empty(&self) -> bool {
        self.records.is_empty()
    }

    /// Returns the record with this id.
    pub fn get(&self, id: RecordId) -> Option<&Record> {
        self.records.get(&id)
    }

    /// Returns the record with this id, if it is a ban.
    pub fn ban(&self, id: RecordId) -> Option<&Arc<Ban>> {
        if let Some(Record::Ban(ban)) = self.get(id) { Some(ban) } else { None }
    }

    /// Returns the records whose ids start with `group`, in order of id. `after` is the last id on
    /// the previous page.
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

    /// Returns the index of bans.
    pub fn bans(&self) -> &Bans {
        &self.bans
    }

    /// Returns how many bans are active at `now`.
    pub fn ban_count(&self, now: u64) -> usize {
        self.bans.count(now)
            - self
                .expired(now)
                .filter(|id| self.ban(*id).is_some_and(|ban| ban.expires() == ban.ends))
                .count()
    }

    /// Returns the attrs, indexed by subject.
    pub fn attrs(&self) -> &BySubject<Attr> {
        &self.attrs
    }

    /// Returns the signal of this name, unless it has ended by `now`.
    pub fn signal(&self, name: &str, now: u64) -> Option<&Signal> {
        self.signals
            .get(name)
            .map(Arc::as_ref)
            .filter(|signal| signal.ends.is_none_or(|ends| now < ends))
    }

    /// Returns whether `rule` has as many bans and throttles in force at `now` as it may. With `None`,
    /// returns whether any rule has.
    pub fn is_full(&self, rule: Option<&str>, now: u64) -> bool {
        let is_full = |started: &BTreeSet<(u64, RecordId)>| {
            started.len() >= MAX_AUTOMATIC && started.first().is_some_and(|(end, _)| now < *end)
        };
        match rule {
            Some(rule) => self.automatic.get(rule).is_some_and(is_full),
            None => self.automatic.values().any(is_full),
        }
    }

    /// Returns the records that must go before `rule` starts another ban or throttle: those that
    /// ended longest before `now`, and are kept only as strikes.
    pub fn strikes_to_forget(&self, rule: &str, now: u64) -> Vec<RecordId> {
        let Some(started) = self.automatic.get(rule) else { return Vec::new() };
        // Nodes that start bans at the same time can go past the limit. Forgetting up to two
        // strikes for each new ban brings the number back down.
        let surplus = (started.len() + 1).saturating_sub(MAX_AUTOMATIC);
        let oldest = started.iter().take(surplus.min(2));
        oldest.take_while(|(end, _)| *end <= now).map(|(_, id)| *id).collect()
    }

    /// Stores `record` under `id`, in place of any earlier one. `None` removes the record.
    pub fn set(&mut self, id: RecordId, record: Option<Record>) {
        if let Some(old) = self.records.remove(&id) {
            if let Some(expires) = old.expires() {
                self.expiries.remove(&(expires, id));
            }
            if let Some(rule) = old.started_by() {
                self.automatic.entry(rule.into()).or_default().remove(&(old.end(), id));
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
            self.automatic.entry(rule.into()).or_default().insert((record.end(), id));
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

    /// Returns the ids of the records that can be dropped at `now`, oldest first.
    pub fn expired(&self, now: u64) -> impl Iterator<Item = RecordId> {
        self.expiries.iter().take_while(move |(expires, _)| *expires <= now).map(|(_, id)| *id)
    }

    /// The kinds of key that bans and attributes are on.
    pub(crate) fn key_specs(&self) -> impl Iterator<Item = &KeySpec> {
        self.bans.subjects.key_specs().chain(self.attrs.key_specs())
    }
}
