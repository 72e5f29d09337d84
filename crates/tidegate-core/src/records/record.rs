//! A record of any of the four kinds.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::attrs::Attr;
use super::ban::Ban;
use super::id::RecordId;
use super::overrides::{Override, Tier};
use super::signals::Signal;
use crate::key::Subject;

/// A stored ban, override, attr or signal. Its JSON is the stored format.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Record {
    /// A ban.
    Ban(Arc<Ban>),
    /// A count in place of a rule's own.
    Override(Arc<Override>),
    /// A value that some requests get as `attr.NAME`.
    Attr(Arc<Attr>),
    /// A number that `when` can test.
    Signal(Arc<Signal>),
}

impl Record {
    /// Returns the id under which the record is stored.
    pub fn id(&self) -> RecordId {
        match self {
            Self::Ban(ban) => ban.id(),
            Self::Override(change) => change.id(),
            Self::Attr(attr) => attr.id(),
            Self::Signal(signal) => Signal::id(&signal.name),
        }
    }

    /// Returns whom the record is on, or `None` for a signal or an override of a whole rule.
    pub fn subject(&self) -> Option<Subject> {
        match self {
            Self::Ban(ban) => Some(ban.subject.clone()),
            Self::Override(change) => change.subject(),
            Self::Attr(attr) => Some(attr.subject.clone()),
            Self::Signal(_) => None,
        }
    }

    /// Returns when the record can be dropped, or `None` if it must be kept.
    pub fn expires(&self) -> Option<u64> {
        match self {
            Self::Ban(ban) => ban.expires(),
            _ => self.ends(),
        }
    }

    /// Returns when the record stops having effect, with `u64::MAX` for never.
    pub fn end(&self) -> u64 {
        self.ends().unwrap_or(u64::MAX)
    }

    fn ends(&self) -> Option<u64> {
        match self {
            Self::Ban(ban) => ban.ends,
            Self::Override(change) => change.ends,
            Self::Attr(_) => None,
            Self::Signal(signal) => signal.ends,
        }
    }

    /// Returns the name of the rule that started this ban or throttle.
    pub(super) fn started_by(&self) -> Option<&str> {
        match self {
            Self::Ban(ban) => ban.rule(),
            Self::Override(change) if change.tier == Tier::Throttle => Some(&change.by),
            _ => None,
        }
    }
}
