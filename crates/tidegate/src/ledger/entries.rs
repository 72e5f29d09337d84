//! Bans and changes as operators see them. Their JSON is that of the admin API and the webhook.

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tidegate_core::key::Subject;
use tidegate_core::records::{Ban, Cause, Mask, Scope};
use tidegate_core::time::timestamp;

use crate::LimitEntry;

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

/// Who changed what, when and why.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct AuditEntry {
    /// When.
    #[schemars(with = "String")]
    pub time: Timestamp,
    /// The operator; or nobody, if a rule did it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub by: Option<String>,
    /// What.
    pub action: Action,
    /// To whom.
    pub subject: String,
    /// The rule concerned.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rule: Option<String>,
    /// The count, attribute or value concerned, or what was wrong.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub detail: Option<String>,
    /// Why.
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
    /// A rule lowered another for a key.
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

/// The trails are kept apart, so that an attack cannot push out what operators did.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Trail {
    /// What operators did.
    #[default]
    Operators,
    /// What rules did.
    Rules,
}

/// Part of a list.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "{T}Page")]
pub struct Page<T> {
    /// The items.
    pub items: Vec<T>,
    /// Where the next page starts, if there is one.
    pub next: Option<String>,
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

impl AuditEntry {
    /// The start of `ban`.
    pub(crate) fn of_ban(ban: &Ban, mask: &Mask) -> Self {
        let ban = BanEntry::new(ban, mask);
        let BanEntry { started: time, by, subject, rule, reason, .. } = ban.clone();
        Self { time, by, action: Action::Ban, subject, rule, detail: None, reason, ban: Some(ban) }
    }

    pub(crate) fn of_throttle(throttle: &LimitEntry, now: u64) -> Self {
        let (subject, detail) = (
            throttle.subject.clone().unwrap_or_default(),
            format!("{} to {}", throttle.rule, throttle.detail()),
        );
        let rule = Some(throttle.by.clone());
        Self {
            time: timestamp(now),
            by: None,
            action: Action::Throttle,
            subject,
            rule,
            detail: Some(detail),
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

    pub(crate) fn trail(&self) -> Trail {
        if self.by.is_some() { Trail::Operators } else { Trail::Rules }
    }
}

impl<T> Page<T> {
    /// The first `length` of `items`, each of which comes with its place.
    pub(crate) fn of(items: impl Iterator<Item = (String, T)>, length: usize) -> Self {
        let (mut places, mut items): (Vec<String>, Vec<T>) = items.take(length + 1).unzip();
        let next = (items.len() > length).then(|| places.swap_remove(length - 1));
        items.truncate(length);
        Self { items, next }
    }
}
