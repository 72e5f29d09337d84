//! Bans: what one is, and how a rule's lengthen.

use serde::{Deserialize, Serialize};
use smol_str::SmolStr;

use super::RecordId;
use crate::key::{Key, Subject};
use crate::units::Span;

/// A ban, as it is stored. Times are milliseconds since 1970 on the store's clock.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ban {
    /// Whom it is on.
    pub subject: Subject,
    /// Which of their requests it covers.
    pub scope: Scope,
    /// When it began.
    pub started: u64,
    /// When it ends, if it does.
    pub ends: Option<u64>,
    /// Where it came from.
    pub cause: Cause,
}

/// Which requests of its subject a ban covers.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Scope {
    /// All of them.
    All,
    /// Those that its rule matches.
    Rule,
    /// Those to this host.
    Host(String),
}

/// Where a ban came from.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Cause {
    /// An operator.
    Manual {
        /// Who.
        by: String,
        /// Why.
        reason: String,
    },
    /// A rule whose count was used up.
    Rule {
        /// Its name.
        rule: SmolStr,
        /// The key of that count.
        key: Key,
        /// 1 for a first ban, 2 for the next before that is forgotten, and so on.
        strike: usize,
        /// When the latest of the failures were, oldest first.
        failures: Vec<u64>,
        /// When the strike is forgotten, if it is.
        forgotten: Option<u64>,
    },
}

/// A rule's `ban`, `ban_scope` and `ban_forget`.
#[derive(Clone, Debug)]
pub(crate) struct BanPolicy {
    /// For each strike; the last repeats. `None` has no end.
    pub lengths: Vec<Option<Span>>,
    pub scope: ScopeKind,
    pub forget: Span,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum ScopeKind {
    All,
    Rule,
    Host,
}

impl Ban {
    /// A subject has one ban from each rule in each scope, and one from operators.
    pub fn id(&self) -> RecordId {
        Self::id_of(&self.subject, &self.scope, self.rule())
    }

    pub(crate) fn id_of(subject: &Subject, scope: &Scope, rule: Option<&str>) -> RecordId {
        RecordId::of(b"b", &(subject, scope, rule))
    }

    /// The rule that started it, unless an operator did.
    pub fn rule(&self) -> Option<&str> {
        match &self.cause {
            Cause::Manual { .. } => None,
            Cause::Rule { rule, .. } => Some(rule),
        }
    }

    /// Whether it still holds.
    pub fn is_active_at(&self, now: u64) -> bool {
        now < self.end()
    }

    /// When it ends, with `u64::MAX` for never.
    pub fn end(&self) -> u64 {
        self.ends.unwrap_or(u64::MAX)
    }

    /// When nothing more need be known of it.
    pub(crate) fn expires(&self) -> Option<u64> {
        match self.cause {
            Cause::Manual { .. } => self.ends,
            Cause::Rule { forgotten, .. } => forgotten,
        }
    }
}

impl Scope {
    /// No real host is longer, and a ban must not store all that a client sends.
    pub(crate) fn host(host: Option<&str>) -> &str {
        host.map_or("", |host| &host[..host.floor_char_boundary(255)])
    }
}

impl BanPolicy {
    /// When a ban for this strike ends, and when the strike is forgotten.
    pub(crate) fn ends(&self, strike: usize, now: u64) -> (Option<u64>, Option<u64>) {
        let ends =
            self.lengths[strike.min(self.lengths.len()) - 1].map(|length| now + length.millis());
        let remembered = if self.lengths.len() > 1 { self.forget.millis() } else { 0 };
        (ends, ends.map(|ends| ends + remembered))
    }
}
