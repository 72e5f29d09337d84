//! A ban as operators see it.

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tidegate_core::records::{Ban, Cause, Mask, Scope};
use tidegate_core::time::timestamp;

/// A ban.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct BanEntry {
    /// It can be lifted by this, as well as by its subject.
    pub id: String,
    /// Whom it is on. A secret shows as a tag, after its last letters if it is a long token.
    pub subject: String,
    /// What names that subject in a call.
    #[serde(default)]
    pub handle: String,
    /// `all`, `rule`, or `host` and the host.
    pub scope: String,
    /// When it began.
    #[schemars(with = "String")]
    pub started: Timestamp,
    /// When it ends, if it does.
    #[schemars(with = "Option<String>")]
    pub ends: Option<Timestamp>,
    /// The rule that started it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rule: Option<String>,
    /// 1 for that rule's first ban of this subject, 2 for the next, and so on.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub strike: Option<usize>,
    /// When the failures that caused it were: at most the latest 20.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(with = "Vec<String>")]
    pub failures: Vec<Timestamp>,
    /// The operator who started it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub by: Option<String>,
    /// Why they did.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    /// In the reply to a change: what its operator may not expect.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub note: Option<String>,
}

impl BanEntry {
    pub(crate) fn new(ban: &Ban, mask: &Mask) -> Self {
        let mut entry = Self {
            id: mask.id(ban.id(), Some(&ban.subject)),
            subject: mask.name(&ban.subject),
            handle: mask.handle(&ban.subject),
            scope: match &ban.scope {
                Scope::All => "all".into(),
                Scope::Rule => "rule".into(),
                Scope::Host(host) => format!("host {host}"),
            },
            started: timestamp(ban.started),
            ends: ban.ends.map(timestamp),
            rule: ban.rule().map(String::from),
            strike: None,
            failures: Vec::new(),
            by: None,
            reason: None,
            note: None,
        };
        match &ban.cause {
            Cause::Manual { by, reason } => {
                (entry.by, entry.reason) =
                    (Some(by.clone()), Some(reason.clone()).filter(|reason| !reason.is_empty()));
            }
            Cause::Rule { strike, failures, .. } => {
                (entry.strike, entry.failures) =
                    (Some(*strike), failures.iter().copied().map(timestamp).collect());
            }
        }
        entry
    }
}
