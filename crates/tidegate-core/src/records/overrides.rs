//! Overrides: counts that replace a rule's own, for one key or for all.

use std::fmt;
use std::str::FromStr;

use hashbrown::HashMap;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;
use smol_str::SmolStr;

use super::error::RecordError;
use super::id::RecordId;
use super::sharded_map::ShardedMap;
use crate::digest::digest;
use crate::key::{Key, KeySpec, Subject};
use crate::units::{Factor, parse_count};

/// An override, as it is stored.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Override {
    /// The name of the rule whose count is replaced.
    pub rule: SmolStr,
    /// The key that the override is for. `None` is every key of the rule.
    pub key: Option<OverriddenKey>,
    /// The new count, or a percentage of the count that would apply otherwise.
    pub amount: Amount,
    /// How the override combines with others on the same key or rule.
    pub tier: Tier,
    /// When the override ends. `None` is never.
    pub ends: Option<u64>,
    /// The name of the operator that set the override or, for a throttle, of the rule.
    pub by: SmolStr,
}

/// The key of an override.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct OverriddenKey {
    /// The rule's `key` when the override was set. If that changes, the override no longer applies.
    of: SmolStr,
    value: Key,
    /// The key in words. It is part of the stored format, and is never shown.
    subject: SmolStr,
}

/// A count, or a percentage of the count that would apply otherwise.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Amount {
    /// A count, such as `500`.
    Count(u64),
    /// A percentage, such as `50%`.
    Share(Factor),
}

/// The kind of an override. A key or a rule has at most one timed and one lasting override.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Tier {
    /// An override with an end. It hides a lasting one, which applies again afterwards.
    Timed,
    /// An override with no end.
    Lasting,
    /// An override that a rule's `throttle` set. It can lower the count, but never raise it.
    Throttle,
}

/// The parts of an override that a decision needs, copied into the index to save following a
/// pointer.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct IndexedOverride {
    pub amount: Amount,
    pub tier: Tier,
    pub ends: u64,
}

/// The overrides, by [`override_id`] and then by key. Those for a whole rule have the empty key.
#[derive(Debug, Default)]
pub(crate) struct Overrides(HashMap<u64, ShardedMap<Key, SmallVec<IndexedOverride, 1>>>);

impl Override {
    /// Returns the bytes that start the ids of the overrides of `rule`, or with `None` of all
    /// overrides.
    pub fn group(rule: Option<&str>) -> Vec<u8> {
        let of_rule =
            rule.into_iter().flat_map(|rule| digest(&[&rule.to_ascii_lowercase()]).to_le_bytes());
        b"o".iter().copied().chain(of_rule.take(3)).collect()
    }

    /// Creates an operator's override of the rule named `rule`, which counts by `spec`.
    pub(crate) fn new(
        rule: &str,
        spec: &KeySpec,
        key: Option<Key>,
        amount: Amount,
        ends: Option<u64>,
        by: &str,
    ) -> Self {
        let key = key.map(|value| OverriddenKey {
            of: spec.to_string().into(),
            subject: Subject::new(spec, &value).to_string().into(),
            value,
        });
        let tier = if ends.is_some() { Tier::Timed } else { Tier::Lasting };
        Self { rule: rule.into(), key, amount, tier, ends, by: by.into() }
    }

    /// Returns whom the override is for, or `None` if it is for every key of its rule.
    pub fn subject(&self) -> Option<Subject> {
        let key = self.key.as_ref()?;
        let sources = key.of.split(" + ").filter_map(|source| source.parse().ok()).collect();
        Some(Subject::new(&KeySpec::new(sources, None, false), &key.value))
    }

    /// Returns the override's record id. Each throttling rule has its own id for a key, so that
    /// throttles do not replace each other and the lowest applies.
    pub fn id(&self) -> RecordId {
        let throttler = (self.tier == Tier::Throttle).then_some(&self.by);
        RecordId::of(&Self::group(Some(&self.rule)), &(self.place(), self.tier, throttler))
    }

    /// Returns where the override is in [`Overrides`].
    fn place(&self) -> (u64, Key) {
        let key = self.key.as_ref();
        (
            override_id(&self.rule, key.map(|key| &*key.of)),
            key.map(|key| key.value.clone()).unwrap_or_default(),
        )
    }

    fn indexed(&self) -> IndexedOverride {
        IndexedOverride {
            amount: self.amount,
            tier: self.tier,
            ends: self.ends.unwrap_or(u64::MAX),
        }
    }
}

impl Overrides {
    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Returns the overrides of one key, under the rule with this `key_id`.
    #[inline]
    pub(crate) fn of_key(&self, key_id: u64, key: &Key) -> &[IndexedOverride] {
        self.0.get(&key_id).and_then(|keys| keys.get(key)).map_or(&[], |entries| entries)
    }

    /// Returns the overrides for every key of the rule with this `name_id`.
    #[inline]
    pub(crate) fn of_rule(&self, name_id: u64) -> &[IndexedOverride] {
        self.0
            .get(&name_id)
            .and_then(|only| only.get(&Key::default()))
            .map_or(&[], |entries| entries)
    }

    pub(super) fn insert(&mut self, change: &Override) {
        let (group, key) = change.place();
        self.0.entry(group).or_default().update(key, |entries| {
            entries.push(change.indexed());
            true
        });
    }

    pub(super) fn remove(&mut self, change: &Override) {
        let (group, key) = change.place();
        let Some(keys) = self.0.get_mut(&group) else { return };
        keys.update(key, |entries| {
            if let Some(index) = entries.iter().position(|entry| *entry == change.indexed()) {
                entries.remove(index);
            }
            !entries.is_empty()
        });
        if keys.is_empty() {
            self.0.remove(&group);
        }
    }
}

impl FromStr for Amount {
    type Err = RecordError;

    fn from_str(text: &str) -> Result<Self, RecordError> {
        match text.trim() {
            text if text.ends_with('%') => Ok(Self::Share(text.parse()?)),
            text if text.contains('/') => Err(RecordError::AmountWithPeriod(text.into())),
            text => Ok(Self::Count(parse_count(text)?)),
        }
    }
}

impl fmt::Display for Amount {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Count(count) => count.fmt(f),
            Self::Share(share) => share.fmt(f),
        }
    }
}

/// Returns the id under which a rule's overrides are indexed. `key` is the rule's key in words for
/// overrides of single keys, and `None` for those of the whole rule.
pub(crate) fn override_id(name: &str, key: Option<&str>) -> u64 {
    let name = name.to_ascii_lowercase();
    key.map_or_else(|| digest(&[&name]), |key| digest(&[&name, key]))
}
