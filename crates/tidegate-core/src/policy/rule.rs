//! A rule, as the engine uses it.

use smol_str::SmolStr;

use crate::algorithm::{Algorithm, Terms};
use crate::ban::Sentence;
use crate::charge::{Cell, Charge, Op};
use crate::failure::Failures;
use crate::key::{Key, KeySpec};
use crate::matcher::Matcher;
use crate::request::facts::Facts;
use crate::units::Limit;

/// One limit, on some requests, counted by one key.
#[derive(Clone, Debug)]
pub struct Rule {
    pub(crate) name: SmolStr,
    pub(crate) id: RuleId,
    pub(crate) matcher: Option<Matcher>,
    pub(crate) exceptions: Vec<Matcher>,
    pub(crate) key: KeySpec,
    pub(crate) on_missing: OnMissing,
    pub(crate) limit: Limit,
    pub(crate) algorithm: Algorithm,
    pub(crate) terms: Terms,
    pub(crate) cost: u64,
    pub(crate) failures: Option<Failures>,
    pub(crate) sentence: Option<Sentence>,
    pub(crate) pages: RefusalPages,
}

/// A digest of a rule's name, key and algorithm. Usage belongs to it, so it is part of the
/// stored formats.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RuleId(pub u64);

/// A rule's own answers to a refused request.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct RefusalPages {
    /// For a browser.
    pub html: Option<String>,
    /// For any other client.
    pub json: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum OnMissing {
    Ip,
    Skip,
    Deny,
}

impl Rule {
    /// The name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// What its usage belongs to.
    #[inline]
    pub fn id(&self) -> RuleId {
        self.id
    }

    /// What it counts by.
    pub fn key(&self) -> &KeySpec {
        &self.key
    }

    /// Its count and period.
    pub fn limit(&self) -> Limit {
        self.limit
    }

    /// How it counts.
    pub fn algorithm(&self) -> &Algorithm {
        &self.algorithm
    }

    /// Its own refusal pages.
    pub fn pages(&self) -> &RefusalPages {
        &self.pages
    }

    /// Whether it counts failures only.
    pub fn counts_failures(&self) -> bool {
        self.failures.is_some()
    }

    /// Whether a refusal by it can start a ban.
    #[inline]
    pub fn bans(&self) -> bool {
        self.sentence.is_some()
    }

    /// An operation on one of its counters.
    #[inline]
    pub fn charge(&self, cell: Cell, key: Key, op: Op, cost: u64) -> Charge<'_> {
        let terms = if cell == Cell::Usage { self.terms.clone() } else { self.terms.beside() };
        Charge { rule: self, cell, key, op, cost, terms }
    }

    #[inline]
    pub(crate) fn applies(&self, facts: &Facts<'_>) -> bool {
        self.matcher.as_ref().is_none_or(|matcher| matcher.holds(facts))
            && !self.exceptions.iter().any(|exception| exception.holds(facts))
    }
}

impl RuleId {
    pub(super) fn new(name: &str, key: &KeySpec, algorithm: &Algorithm) -> Self {
        let identity = format!("{}\n{key}\n{algorithm}", name.to_ascii_lowercase());
        let digest = blake3::hash(identity.as_bytes());
        Self(u64::from_le_bytes(*digest.as_bytes().first_chunk().expect("a digest has 32 bytes")))
    }
}

impl RefusalPages {
    /// What a page writes for the seconds until a retry passes.
    pub const RETRY_AFTER: &str = "{{retry_after}}";
}
