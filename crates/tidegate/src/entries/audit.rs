//! The entries of the audit trails.

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tidegate_core::key::Subject;
use tidegate_core::records::{Ban, Mask};
use tidegate_core::time::timestamp;

use super::ban::BanEntry;
use super::limit::LimitEntry;

/// Who changed what, when and why.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct AuditEntry {
    /// When the change was made.
    #[schemars(with = "String")]
    pub time: Timestamp,
    /// The operator who made the change. There is none if a rule made it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub by: Option<String>,
    /// The kind of change.
    pub action: Action,
    /// The client, key or signal that the change concerns.
    pub subject: String,
    /// The rule that the change concerns.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rule: Option<String>,
    /// The count, attribute or value that changed, or what was wrong with an inbox entry.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub detail: Option<String>,
    /// The reason that the operator gave.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    /// The ban that was started or lifted.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ban: Option<BanEntry>,
}

/// A kind of change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Action {
    /// A ban was started.
    Ban,
    /// A ban was lifted.
    Unban,
    /// A count was cleared.
    Reset,
    /// An override was set.
    LimitSet,
    /// An override was removed.
    LimitUnset,
    /// A rule lowered another rule's count for a key.
    Throttle,
    /// An attribute was attached.
    AttrSet,
    /// An attribute was removed.
    AttrUnset,
    /// A signal was given a value.
    SignalSet,
    /// A signal's value was taken away.
    SignalUnset,
    /// An entry of the inbox was malformed, or had nothing to act on.
    Ignore,
}

/// One of the two audit trails. They are separate, so that an attack cannot push out what
/// operators did.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Trail {
    /// What operators did.
    #[default]
    Operators,
    /// What rules did.
    Rules,
}

impl AuditEntry {
    /// Returns the entry for the start of `ban`.
    pub(crate) fn of_ban(ban: &Ban, mask: &Mask) -> Self {
        let ban = BanEntry::new(ban, mask);
        let BanEntry { started: time, by, subject, rule, reason, .. } = ban.clone();
        Self { time, by, action: Action::Ban, subject, rule, detail: None, reason, ban: Some(ban) }
    }

    /// Returns the entry for the start of `throttle`.
    pub(crate) fn of_throttle(throttle: &LimitEntry, now: u64) -> Self {
        Self {
            time: timestamp(now),
            by: None,
            action: Action::Throttle,
            subject: throttle.subject.clone().unwrap_or_default(),
            rule: Some(throttle.by.clone()),
            detail: Some(format!("{} to {}", throttle.rule, throttle.detail())),
            reason: None,
            ban: None,
        }
    }

    /// Masks what version 0.1 stored of a secret: its plain digest, and the id and handle made from it.
    pub(crate) fn mask_plain_digests(&mut self, mask: &Mask) {
        self.subject = Mask::without_plain_digests(&self.subject);
        let Some(ban) = &mut self.ban else { return };
        if let Some((subject, id)) = Subject::from_handle(&ban.handle).zip(mask.parse_id(&ban.id)) {
            ban.id = mask.id(id, Some(&subject));
            ban.handle = mask.handle(&subject);
            ban.subject = mask.name(&subject);
            self.subject.clone_from(&ban.subject);
        }
    }

    /// Returns the trail that the entry belongs in.
    pub(crate) fn trail(&self) -> Trail {
        if self.by.is_some() { Trail::Operators } else { Trail::Rules }
    }
}
