//! An index of records by subject, so that their number does not slow a decision.

use std::hash::Hash;
use std::net::IpAddr;
use std::sync::Arc;

use smallvec::SmallVec;

use super::sharded_map::ShardedMap;
use crate::key::{Key, KeySpec, Subject};
use crate::request::facts::Facts;
use crate::request::{Range, RequestError, counted_address};

/// How many values of a key are looked up. It is more than a rule accepts, so a client cannot hide
/// a banned value among others.
const MAX_LOOKUPS: usize = 256;

type Few<T> = SmallVec<Arc<T>, 1>;

/// Bans or attrs, indexed by their subject.
#[derive(Debug)]
pub struct BySubject<T> {
    /// A map for each prefix length, the longest first. A range's key is its first address.
    v4: Vec<(u8, ShardedMap<u32, Few<T>>)>,
    v6: Vec<(u8, ShardedMap<u128, Few<T>>)>,
    keys: Vec<(KeySpec, ShardedMap<Key, Few<T>>)>,
}

impl<T> BySubject<T> {
    /// Returns the records on exactly this subject.
    pub fn on(&self, subject: &Subject) -> &[Arc<T>] {
        let found = match subject {
            Subject::Range(range) => match range.first() {
                IpAddr::V4(first) => find(&self.v4, &range.prefix(), &first.to_bits()),
                IpAddr::V6(first) => find(&self.v6, &range.prefix(), &first.to_bits()),
            },
            Subject::Key(spec, key) => find(&self.keys, spec, key),
        };
        found.map_or(&[], |few| few)
    }

    /// Visits the records on each range that contains `address` or the IPv4 address inside it, the
    /// narrowest first.
    #[inline]
    pub fn for_each_containing<'s>(&'s self, address: IpAddr, mut visit: impl FnMut(&'s Arc<T>)) {
        if let IpAddr::V4(address) = counted_address(address) {
            for (length, ranges) in &self.v4 {
                let first = address.to_bits() & !u32::MAX.unbounded_shr((*length).into());
                if let Some(records) = ranges.get(&first) {
                    records.iter().for_each(&mut visit);
                }
            }
        }
        if let IpAddr::V6(address) = address {
            for (length, ranges) in &self.v6 {
                let first = address.to_bits() & !u128::MAX.unbounded_shr((*length).into());
                if let Some(records) = ranges.get(&first) {
                    records.iter().for_each(&mut visit);
                }
            }
        }
    }

    /// Visits the records on each key that the request carries, among the kinds of key that are
    /// `wanted`.
    #[inline]
    pub(crate) fn for_each_carried<'s>(
        &'s self,
        facts: &Facts<'_>,
        wanted: impl Fn(&KeySpec) -> bool,
        mut visit: impl FnMut(&'s Arc<T>),
    ) -> Result<(), RequestError> {
        for (spec, attached) in self.keys.iter().filter(|(spec, _)| wanted(spec)) {
            let mut keys = SmallVec::new();
            match spec.read(facts, spec.0.len() > 1, MAX_LOOKUPS, &mut keys) {
                Ok(()) => {
                    keys.iter().filter_map(|key| attached.get(key)).flatten().for_each(&mut visit)
                }
                Err(error @ RequestError::TooManyValues { .. }) => return Err(error),
                // Only a rule on the route may insist on a body that can be read.
                Err(_) => {}
            }
        }
        Ok(())
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.v4.is_empty() && self.v6.is_empty() && self.keys.is_empty()
    }

    /// Returns the kinds of key that have a record on them.
    pub(crate) fn key_specs(&self) -> impl Iterator<Item = &KeySpec> {
        self.keys.iter().map(|(spec, _)| spec)
    }

    pub(super) fn insert(&mut self, subject: &Subject, item: &Arc<T>) {
        self.change(subject, |few| few.push(item.clone()));
    }

    pub(super) fn remove(&mut self, subject: &Subject, item: &Arc<T>) {
        self.change(subject, |few| few.retain(|kept| !Arc::ptr_eq(kept, item)));
    }

    fn change(&mut self, subject: &Subject, how: impl FnOnce(&mut Few<T>)) {
        let by_length = |range: &Range, length: &u8| *length < range.prefix();
        match subject {
            Subject::Range(range) => match range.first() {
                IpAddr::V4(first) => change(
                    &mut self.v4,
                    &range.prefix(),
                    |length| by_length(range, length),
                    first.to_bits(),
                    how,
                ),
                IpAddr::V6(first) => change(
                    &mut self.v6,
                    &range.prefix(),
                    |length| by_length(range, length),
                    first.to_bits(),
                    how,
                ),
            },
            Subject::Key(spec, key) => change(&mut self.keys, spec, |_| false, key.clone(), how),
        }
    }
}

impl<T> Default for BySubject<T> {
    fn default() -> Self {
        Self { v4: Vec::new(), v6: Vec::new(), keys: Vec::new() }
    }
}

fn find<'m, G: PartialEq, K: Eq + Hash, V: Default>(
    groups: &'m [(G, ShardedMap<K, V>)],
    group: &G,
    key: &K,
) -> Option<&'m V> {
    groups.iter().find(|(known, _)| known == group)?.1.get(key)
}

/// Applies `how` to the entry for `key` in `group`. Creates the group and the entry if they are
/// missing, and removes them if they end up empty.
fn change<G: PartialEq + Clone, K: Eq + Hash, T>(
    groups: &mut Vec<(G, ShardedMap<K, Few<T>>)>,
    group: &G,
    goes_before: impl Fn(&G) -> bool,
    key: K,
    how: impl FnOnce(&mut Few<T>),
) {
    let index = groups
        .iter()
        .position(|(known, _)| known == group || goes_before(known))
        .unwrap_or(groups.len());
    if groups.get(index).is_none_or(|(known, _)| known != group) {
        groups.insert(index, (group.clone(), ShardedMap::default()));
    }
    let entries = &mut groups[index].1;
    entries.update(key, |few| {
        how(few);
        !few.is_empty()
    });
    if entries.is_empty() {
        groups.remove(index);
    }
}
