//! A ban as operators see it.

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tidegate_core::records::{Ban, Cause, Mask, Scope};
use tidegate_core::time::timestamp;

/// A ban, as lists and the audit trail show it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct BanEntry {
    /// The ban's id. It can be lifted by this id, as well as by its subject.
    pub id: String,
    /// Who is banned. A secret shows as a tag, after its last letters if it is a long token.
    pub subject: String,
    /// Text that stands for the subject in a call, even if the subject is a secret.
    #[serde(default)]
    pub handle: String,
    /// Which requests the ban covers: `all`, `rule`, or `host` and the host.
    pub scope: String,
    /// When the ban began.
    #[schemars(with = "String")]
    pub started: Timestamp,
    /// When the ban ends, if it does.
    #[schemars(with = "Option<String>")]
    pub ends: Option<Timestamp>,
    /// The rule that started the ban.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rule: Option<String>,
    /// 1 for that rule's first ban of this subject, 2 for the next, and so on.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub strike: Option<usize>,
    /// The times of the failures that caused the ban: at most the latest 20.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(with = "Vec<String>")]
    pub failures: Vec<Timestamp>,
    /// The operator who started the ban.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub by: Option<String>,
    /// The reason that the operator gave.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    /// In the reply to a change, a warning if it may not do what the operator expects.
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
                entry.by = Some(by.clone());
                entry.reason = Some(reason.clone()).filter(|reason| !reason.is_empty());
            }
            Cause::Rule { strike, failures, .. } => {
                entry.strike = Some(*strike);
                entry.failures = failures.iter().copied().map(timestamp).collect();
            }
        }
        entry
    }
}
