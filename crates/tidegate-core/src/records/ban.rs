//! A ban, as it is stored.

use serde::{Deserialize, Serialize};
use smol_str::SmolStr;

use super::id::RecordId;
use crate::key::{Key, Subject};

/// A ban, as it is stored. Times are milliseconds since 1970 on the store's clock.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ban {
    /// The clients that are banned.
    pub subject: Subject,
    /// Which of the subject's requests are refused.
    pub scope: Scope,
    /// When the ban began.
    pub started: u64,
    /// When the ban ends. `None` is never.
    pub ends: Option<u64>,
    /// The operator or the rule that started the ban.
    pub cause: Cause,
}

/// Which requests of its subject a ban covers.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Scope {
    /// Every request.
    All,
    /// The requests that the ban's rule matches.
    Rule,
    /// The requests to this host.
    Host(String),
}

/// Where a ban came from.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Cause {
    /// An operator added the ban.
    Manual {
        /// The operator's name.
        by: String,
        /// The reason that the operator gave.
        reason: String,
    },
    /// A rule started the ban when it refused a request.
    Rule {
        /// The rule's name.
        rule: SmolStr,
        /// The key whose limit was used up.
        key: Key,
        /// 1 for a first ban, 2 for another before the first is forgotten, and so on.
        strike: usize,
        /// When the latest of the failures were, oldest first.
        failures: Vec<u64>,
        /// When the strike stops counting towards longer bans. `None` is never.
        forgotten: Option<u64>,
    },
}

impl Ban {
    /// Returns the ban's record id. A subject can have one ban from each rule in each scope, and
    /// one from operators.
    pub fn id(&self) -> RecordId {
        Self::id_of(&self.subject, &self.scope, self.rule())
    }

    pub(crate) fn id_of(subject: &Subject, scope: &Scope, rule: Option<&str>) -> RecordId {
        RecordId::of(b"b", &(subject, scope, rule))
    }

    /// Returns the name of the rule that started the ban, or `None` if an operator did.
    pub fn rule(&self) -> Option<&str> {
        match &self.cause {
            Cause::Manual { .. } => None,
            Cause::Rule { rule, .. } => Some(rule),
        }
    }

    /// Returns whether the ban is still active at `now`.
    pub fn is_active_at(&self, now: u64) -> bool {
        now < self.end()
    }

    /// Returns when the ban ends, with `u64::MAX` for never.
    pub fn end(&self) -> u64 {
        self.ends.unwrap_or(u64::MAX)
    }

    /// Returns the same ban with all its times earlier by `span`.
    pub fn moved_back(&self, span: u64) -> Self {
        let mut ban = self.clone();
        let mut times = vec![&mut ban.started];
        times.extend(&mut ban.ends);
        if let Cause::Rule { failures, forgotten, .. } = &mut ban.cause {
            times.extend(failures.iter_mut().chain(forgotten));
        }
        for time in times {
            *time = time.saturating_sub(span);
        }
        ban
    }

    /// Returns when the record can be dropped: once the ban has ended and its strike is forgotten.
    pub(crate) fn expires(&self) -> Option<u64> {
        match self.cause {
            Cause::Manual { .. } => self.ends,
            Cause::Rule { forgotten, .. } => forgotten,
        }
    }
}

impl Scope {
    /// Returns `host` as a ban stores it, cut to 255 bytes. No real host is longer, and a client
    /// must not be able to make a ban large.
    pub(crate) fn host(host: Option<&str>) -> &str {
        host.map_or("", |host| &host[..host.floor_char_boundary(255)])
    }
}
