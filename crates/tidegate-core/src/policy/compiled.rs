//! The compiled policy: its rules, indexed, and the settings that go with them.

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use smol_str::SmolStr;

use super::index::RuleIndex;
use super::matcher::Matcher;
use super::read_fields::ReadFields;
use super::rule::{Mode, Rule};
use super::store::StoreSettings;
use crate::key::KeySpec;
use crate::records::Signal;
use crate::request::{AddressSet, Clients, Source};
use crate::suggestion::name_advice;

/// A compiled policy: its rules, its clients and its store.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Policy {
    /// Where usage is counted.
    pub store: StoreSettings,
    /// How to find a request's client, and which clients are always allowed or denied.
    pub clients: Clients,
    pub(crate) rules: Vec<Rule>,
    pub(crate) index: RuleIndex,
    by_id: hashbrown::HashMap<u64, usize>,
    /// The indexes of the rules that can depend on a request's body.
    pub(crate) body_readers: Vec<usize>,
    /// The indexes of the rules with `true_cost`, apart from shadows.
    pub(crate) true_cost_rules: Vec<usize>,
    /// The names of the signals that the rules test.
    signals: Vec<SmolStr>,
    files: Vec<PathBuf>,
    by_name: hashbrown::HashMap<String, usize>,
    /// The sources that any rule treats as secret.
    secrets: HashSet<Source>,
    /// It is worked out when an access log first needs it.
    read_fields: OnceLock<ReadFields>,
    can_delay: bool,
    can_penalize: bool,
}

/// The policy has no rule of some name. The message suggests the nearest name, or lists them all.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("there is no rule {name:?}; {advice}")]
pub struct UnknownRule {
    name: String,
    advice: String,
}

impl UnknownRule {
    pub(crate) fn new(name: &str, rules: &[Rule]) -> Self {
        let names: Vec<&str> = rules.iter().map(Rule::name).collect();
        Self { name: name.into(), advice: name_advice(name, &names) }
    }
}

impl Policy {
    /// Indexes `rules`, which must have different names. `files` are those that the policy names.
    pub(crate) fn new(
        mut rules: Vec<Rule>,
        store: StoreSettings,
        clients: Clients,
        files: Vec<PathBuf>,
    ) -> Self {
        let parts = rules.iter().flat_map(|rule| rule.key.0.iter());
        let secrets =
            parts.filter(|part| part.secret).map(|part| part.source.canonical()).collect();
        for rule in &mut rules {
            keep_secrets(&secrets, &mut rule.key);
            rule.only_counts = rule.mode == Mode::Refuse
                && !rule.denies
                && rule.whens.is_empty()
                && rule.exceptions.is_empty()
                && !rule.awaits_outcome();
        }
        let indexes_where = |is_wanted: fn(&Rule) -> bool| {
            rules.iter().filter(|rule| is_wanted(rule)).map(Rule::index).collect()
        };
        let thresholds = rules.iter().flat_map(|rule| &rule.whens).flat_map(|when| &when.signals);
        Self {
            store,
            clients,
            index: RuleIndex::new(&rules),
            by_id: rules.iter().map(|rule| (rule.id.0, rule.index)).collect(),
            by_name: rules
                .iter()
                .map(|rule| (rule.name.to_ascii_lowercase(), rule.index))
                .collect(),
            body_readers: indexes_where(Rule::may_read_body),
            true_cost_rules: indexes_where(|rule| rule.has_true_cost() && !rule.is_shadow()),
            signals: thresholds.map(|(name, _)| name.clone()).collect(),
            can_delay: rules.iter().any(|rule| rule.delay.is_some()),
            can_penalize: rules
                .iter()
                .any(|rule| rule.ban_policy.is_some() || rule.throttle.is_some()),
            read_fields: OnceLock::new(),
            files,
            secrets,
            rules,
        }
    }

    pub(crate) fn read_fields(&self) -> &ReadFields {
        self.read_fields.get_or_init(|| ReadFields::of(&self.rules))
    }

    /// Returns whether any rule has `max_delay`.
    #[inline]
    pub fn can_delay(&self) -> bool {
        self.can_delay
    }

    /// Returns whether any rule has `ban` or `throttle`.
    #[inline]
    pub fn can_penalize(&self) -> bool {
        self.can_penalize
    }

    /// Returns the rules, in the order of the file.
    #[inline]
    pub fn rules(&self) -> &[Rule] {
        &self.rules
    }

    /// Returns the rule of this name, in any case.
    pub fn rule(&self, name: &str) -> Option<&Rule> {
        let index =
            self.by_name.get(name).or_else(|| self.by_name.get(&name.trim().to_ascii_lowercase()));
        index.map(|index| &self.rules[*index])
    }

    /// Returns the rule of this name, in any case, or an error that suggests the nearest name.
    pub fn find_rule(&self, name: &str) -> Result<&Rule, UnknownRule> {
        self.rule(name).ok_or_else(|| UnknownRule::new(name, &self.rules))
    }

    /// Returns the files that the rules and `[clients]` name with `@`.
    pub fn files(&self) -> &[PathBuf] {
        &self.files
    }

    /// Returns whether any `when` tests the signal of this name.
    pub fn tests_signal(&self, name: &str) -> bool {
        self.signals.iter().any(|tested| tested == name)
    }

    /// Returns whether a signal's change from `before` to `after` crosses the threshold of any
    /// `when`.
    pub fn crosses_threshold(&self, before: &Signal, after: &Signal) -> bool {
        let mut tests =
            self.rules.iter().flat_map(|rule| &rule.whens).flat_map(|when| &when.signals);
        tests.any(|(name, threshold)| {
            *name == after.name && threshold.is_met(before) != threshold.is_met(after)
        })
    }

    /// Returns a digest of the rules and `[clients]`, which shows whether two nodes run the same
    /// policy.
    pub fn fingerprint(&self) -> String {
        let mut hasher = blake3::Hasher::new();
        for rule in &self.rules {
            hasher.update(format!("{rule:?}").as_bytes());
        }
        hasher.update(format!("{:?}", self.clients).as_bytes());
        hasher.finalize().to_hex()[..12].to_owned()
    }

    /// Makes the rule at `index` match no request.
    pub fn disable_rule(&mut self, index: usize) {
        self.rules[index].matcher =
            Some(Matcher { addresses: Some(AddressSet::default()), ..Matcher::default() });
    }

    /// Returns the rule whose counters are stored under `id`.
    pub fn rule_by_id(&self, id: u64) -> Option<&Rule> {
        self.by_id.get(&id).map(|index| &self.rules[*index])
    }

    /// Marks each part of `spec` as secret if any rule treats its source so.
    pub(crate) fn keep_secrets(&self, spec: &mut KeySpec) {
        keep_secrets(&self.secrets, spec);
    }
}

/// Marks each part of `spec` whose source is in `secrets`, so that what one rule keeps secret no
/// other stores in the clear.
fn keep_secrets(secrets: &HashSet<Source>, spec: &mut KeySpec) {
    for part in Arc::make_mut(&mut spec.0) {
        part.secret |= secrets.contains(&part.source.canonical());
    }
}
