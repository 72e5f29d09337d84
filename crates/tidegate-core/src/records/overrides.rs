//! Counts that stand in for a rule's own, for one key or for all.

use std::fmt;
use std::str::FromStr;

use hashbrown::HashMap;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;
use smol_str::SmolStr;

use super::RecordId;
use super::sharded_map::ShardedMap;
use crate::key::{Key, KeySpec, Subject};
use crate::policy::{Policy, Rule, digest, override_id};
use crate::units::{Factor, parse_count};

/// An override, as it is stored.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Override {
    /// The rule's name.
    pub rule: SmolStr,
    /// The key, unless it is for the whole rule.
    pub key: Option<OverriddenKey>,
    /// What applies.
    pub amount: Amount,
    /// How it ranks.
    pub tier: Tier,
    /// When it ends, if it does.
    pub ends: Option<u64>,
    /// The operator, or for a throttle the rule, that set it.
    pub by: SmolStr,
}

/// The key of an override.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct OverriddenKey {
    /// The rule's `key` at the time. If that changes, the override no longer applies.
    of: SmolStr,
    value: Key,
    /// In words. It is part of the stored format, and is never shown.
    subject: SmolStr,
}

/// A count, or a percentage of the count that would apply otherwise.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Amount {
    /// Such as `500`.
    Count(u64),
    /// Such as `50%`.
    Share(Factor),
}

/// A key or a rule has at most one override of each of the first two kinds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Tier {
    /// It sits above a lasting one, which returns afterwards.
    Timed,
    /// It has no end.
    Lasting,
    /// A rule set it. It lowers whatever else applies, and never raises it.
    Throttle,
}

/// What a decision needs of an override, kept in the index so that it follows no pointer.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct IndexedOverride {
    pub amount: Amount,
    pub tier: Tier,
    pub ends: u64,
}

/// By [`Rule::name_id`] with the empty key, and by [`Rule::key_id`].
#[derive(Debug, Default)]
pub(crate) struct Overrides(HashMap<u64, ShardedMap<Key, SmallVec<[IndexedOverride; 1]>>>);

impl Override {
    /// What the ids of overrides start with: all of them, or those of one rule.
    pub fn group(rule: Option<&str>) -> Vec<u8> {
        let of_rule =
            rule.into_iter().flat_map(|rule| digest(&[&rule.to_ascii_lowercase()]).to_le_bytes());
        b"o".iter().copied().chain(of_rule.take(3)).collect()
    }

    /// An operator's override of `rule`.
    pub fn new(rule: &Rule, key: Option<Key>, amount: Amount, ends: Option<u64>, by: &str) -> Self {
        let key = key.map(|value| OverriddenKey {
            of: rule.key.to_string().into(),
            subject: Subject::new(&rule.key, &value).to_string().into(),
            value,
        });
        let tier = if ends.is_some() { Tier::Timed } else { Tier::Lasting };
        Self { rule: rule.name.clone(), key, amount, tier, ends, by: by.into() }
    }

    /// Whom it is for, unless that is every key of its rule.
    pub fn subject(&self) -> Option<Subject> {
        let key = self.key.as_ref()?;
        let sources = key.of.split(" + ").filter_map(|source| source.parse().ok()).collect();
        Some(Subject::new(&KeySpec::new(sources, None, false), &key.value))
    }

    /// Each throttling rule has its own, so that the lowest can stand.
    pub fn id(&self) -> RecordId {
        let throttler = (self.tier == Tier::Throttle).then_some(&self.by);
        RecordId::of(&Self::group(Some(&self.rule)), &(self.place(), self.tier, throttler))
    }

    /// The ids that overrides and throttles of this key, or of the whole rule, would have.
    pub fn possible_ids(policy: &Policy, rule: &Rule, key: Option<Key>) -> Vec<RecordId> {
        let any = Self::new(rule, key, Amount::Count(0), None, "");
        let throttlers = policy
            .rules()
            .iter()
            .filter(|other| other.throttle.is_some())
            .map(|other| (Tier::Throttle, other.name.clone()));
        let kinds = [Tier::Timed, Tier::Lasting]
            .into_iter()
            .map(|tier| (tier, SmolStr::default()))
            .chain(throttlers);
        kinds.map(|(tier, by)| Self { tier, by, ..any.clone() }.id()).collect()
    }

    fn place(&self) -> (u64, Key) {
        let key = self.key.as_ref();
        (
            override_id(&self.rule, key.map(|key| &*key.of)),
            key.map(|key| key.value.clone()).unwrap_or_default(),
        )
    }

    fn layer(&self) -> IndexedOverride {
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

    #[inline]
    pub(crate) fn of_key(&self, rule: &Rule, key: &Key) -> &[IndexedOverride] {
        self.0.get(&rule.key_id).and_then(|keys| keys.get(key)).map_or(&[], |layers| layers)
    }

    #[inline]
    pub(crate) fn of_rule(&self, rule: &Rule) -> &[IndexedOverride] {
        self.0
            .get(&rule.name_id)
            .and_then(|only| only.get(&Key::default()))
            .map_or(&[], |layers| layers)
    }

    pub(super) fn insert(&mut self, change: &Override) {
        let (group, key) = change.place();
        self.0.entry(group).or_default().update(key, |layers| {
            layers.push(change.layer());
            true
        });
    }

    pub(super) fn remove(&mut self, change: &Override) {
        let (group, key) = change.place();
        let Some(keys) = self.0.get_mut(&group) else { return };
        keys.update(key, |layers| {
            if let Some(index) = layers.iter().position(|layer| *layer == change.layer()) {
                layers.remove(index);
            }
            !layers.is_empty()
        });
        if keys.is_empty() {
            self.0.remove(&group);
        }
    }
}

impl FromStr for Amount {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.trim() {
            text if text.ends_with('%') => text.parse().map(Self::Share),
            text if text.contains('/') => {
                Err(format!("{text:?} has a period, but an override changes only the count"))
            }
            text => parse_count(text).map(Self::Count),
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
