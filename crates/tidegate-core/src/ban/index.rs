//! The bans that a node knows, indexed so that their number does not slow a decision.

use std::collections::BTreeMap;
use std::hash::Hash;
use std::net::IpAddr;
use std::ops::Bound::{Excluded, Unbounded};
use std::sync::Arc;

use hashbrown::HashMap;
use smallvec::SmallVec;

use super::{Ban, Scope};
use crate::key::{Key, KeySpec, Subject};
use crate::live::RecordId;
use crate::policy::Policy;
use crate::request::facts::Facts;
use crate::request::{Range, RequestError};

/// More values than a rule would take, so that padding hides no banned one.
const MOST_VALUES: usize = 256;

type Few = SmallVec<[Arc<Ban>; 1]>;

/// Bans that hold, and those that have ended but still count as a strike.
#[derive(Debug, Default)]
pub struct Bans {
    ranges: HashMap<Range, Few>,
    /// How many banned ranges are IPv6 or not, and of each length.
    lengths: BTreeMap<(bool, u8), usize>,
    keys: Vec<(KeySpec, HashMap<Key, Few>)>,
    by_start: BTreeMap<(u64, RecordId), Arc<Ban>>,
    automatic: usize,
}

impl Bans {
    /// Those on exactly this subject.
    pub fn on(&self, subject: &Subject) -> &[Arc<Ban>] {
        let found = match subject {
            Subject::Range(range) => self.ranges.get(range),
            Subject::Key(spec, key) => self
                .keys
                .iter()
                .find(|(known, _)| known == spec)
                .and_then(|(_, keys)| keys.get(key)),
        };
        found.map_or(&[], |bans| bans)
    }

    /// Those on any range that holds `address`.
    pub fn around(&self, address: IpAddr) -> impl Iterator<Item = &Arc<Ban>> {
        let lengths = self.lengths.keys().filter(move |(is_v6, _)| *is_v6 == address.is_ipv6());
        lengths
            .filter_map(move |(_, length)| {
                self.ranges.get(&Range::around(address, *length, *length))
            })
            .flatten()
    }

    /// The newest first, from just after the one that began at this time with this id.
    pub fn newest_first(&self, after: Option<(u64, RecordId)>) -> impl Iterator<Item = &Arc<Ban>> {
        self.by_start
            .range((Unbounded, after.map_or(Unbounded, Excluded)))
            .rev()
            .map(|(_, ban)| ban)
    }

    /// How many came from rules.
    pub fn automatic(&self) -> usize {
        self.automatic
    }

    pub(crate) fn reads_body(&self) -> bool {
        self.keys.iter().any(|(spec, _)| spec.reads_body())
    }

    /// The longest ban that covers a request.
    #[inline]
    pub(crate) fn covering(
        &self,
        facts: &Facts<'_>,
        policy: &Policy,
        now: &impl Fn() -> u64,
    ) -> Result<Option<Arc<Ban>>, RequestError> {
        if self.by_start.is_empty() {
            return Ok(None);
        }
        let mut found: Vec<&Arc<Ban>> =
            facts.client.iter().flat_map(|client| self.around(*client)).collect();
        // A trusted proxy may lie in a subnet that a rule has banned.
        found.retain(|ban| ban.rule().is_none() || !policy.clients.is_trusted(facts.client));
        let mut keys = SmallVec::new();
        for (spec, banned) in &self.keys {
            match spec.read(facts, spec.0.len() > 1, MOST_VALUES, &mut keys) {
                Ok(()) => found.extend(keys.iter().filter_map(|key| banned.get(key)).flatten()),
                Err(error @ RequestError::TooManyValues { .. }) => return Err(error),
                // Only a rule on the route may insist on a body that can be read.
                Err(_) => {}
            }
        }
        let covers = |ban: &&Arc<Ban>| match &ban.scope {
            Scope::All => true,
            Scope::Rule => ban
                .rule()
                .and_then(|name| policy.rule(name))
                .is_some_and(|rule| rule.applies(facts)),
            Scope::Host(host) => facts.host().unwrap_or_default() == host,
        };
        Ok(found
            .into_iter()
            .filter(covers)
            .max_by_key(|ban| ban.end())
            .filter(|ban| ban.holds_at(now()))
            .cloned())
    }

    pub(crate) fn insert(&mut self, id: RecordId, ban: &Arc<Ban>) {
        let few = match &ban.subject {
            Subject::Range(range) => {
                *self.lengths.entry(length(*range)).or_default() += 1;
                self.ranges.entry(*range).or_default()
            }
            Subject::Key(spec, key) => {
                let index =
                    self.keys.iter().position(|(known, _)| known == spec).unwrap_or_else(|| {
                        self.keys.push((spec.clone(), HashMap::new()));
                        self.keys.len() - 1
                    });
                self.keys[index].1.entry(key.clone()).or_default()
            }
        };
        few.push(ban.clone());
        self.by_start.insert((ban.started, id), ban.clone());
        self.automatic += usize::from(ban.rule().is_some());
    }

    pub(crate) fn remove(&mut self, id: RecordId, ban: &Arc<Ban>) {
        match &ban.subject {
            Subject::Range(range) => {
                remove_from(&mut self.ranges, range, ban);
                self.lengths.entry(length(*range)).and_modify(|count| *count -= 1);
                self.lengths.retain(|_, count| *count > 0);
            }
            Subject::Key(spec, key) => self.keys.retain_mut(|(known, keys)| {
                if known == spec {
                    remove_from(keys, key, ban);
                }
                !keys.is_empty()
            }),
        }
        self.by_start.remove(&(ban.started, id));
        self.automatic -= usize::from(ban.rule().is_some());
    }
}

fn length(range: Range) -> (bool, u8) {
    (range.first().is_ipv6(), range.prefix())
}

fn remove_from<K: Eq + Hash>(map: &mut HashMap<K, Few>, key: &K, ban: &Arc<Ban>) {
    let Some(few) = map.get_mut(key) else { return };
    few.retain(|kept| !Arc::ptr_eq(kept, ban));
    if few.is_empty() {
        map.remove(key);
    }
}
