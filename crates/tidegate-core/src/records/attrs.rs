//! Attrs: values that operators attach to subjects, so that a proxy knows plans and customers.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use smol_str::SmolStr;

use super::error::{MAX_ATTR_NAME, MAX_ATTR_VALUE, RecordError};
use super::id::RecordId;
use super::subjects::BySubject;
use crate::key::{KeySpec, Subject};
use crate::request::facts::Facts;
use crate::request::text::fold;
use crate::request::{RequestError, Source};

/// A stored attr. Requests from its subject have its value as `attr.NAME`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Attr {
    /// The clients whose requests get the attr.
    pub subject: Subject,
    /// The attr's folded name, without `attr.`.
    pub name: SmolStr,
    /// The attr's value.
    pub value: SmolStr,
}

impl Attr {
    /// The bytes that the id of every attr starts with.
    pub const GROUP: &[u8] = b"a";

    /// Creates an attr, after checking the lengths of its name and value.
    pub fn new(subject: Subject, name: &str, value: &str) -> Result<Self, RecordError> {
        let name = Self::normal_name(name);
        let value = value.trim();
        if !(1..=MAX_ATTR_NAME).contains(&name.len())
            || !(1..=MAX_ATTR_VALUE).contains(&value.len())
        {
            return Err(RecordError::AttrLength);
        }
        Ok(Self { subject, name, value: value.into() })
    }

    /// Returns an attr's name as it is stored: folded, and without any leading `attr.`.
    pub fn normal_name(written: &str) -> SmolStr {
        let folded = fold(written);
        folded.strip_prefix("attr.").unwrap_or(&folded).into()
    }

    /// Returns the attr's record id, which depends only on its subject and name.
    pub fn id(&self) -> RecordId {
        RecordId::of(Self::GROUP, &(&self.subject, &self.name))
    }
}

impl BySubject<Attr> {
    /// Gives a request its attrs. For each name, the value comes from the first of these that has
    /// one: the caller, a record on a key of the request, a record on another attr (such as a
    /// customer's plan), and the record on the narrowest range.
    #[inline]
    pub(crate) fn attach<'r>(&'r self, facts: &mut Facts<'r>) -> Result<(), RequestError> {
        if self.is_empty() {
            return Ok(());
        }
        let is_attr =
            |spec: &KeySpec| spec.sources().any(|source| matches!(source, Source::Attr(_)));
        for of_attrs in [false, true] {
            let mut found = Vec::new();
            self.for_each_carried(
                facts,
                |spec| is_attr(spec) == of_attrs,
                |attr| found.push(attr),
            )?;
            found.retain(|attr| facts.attr(&attr.name).next().is_none());
            facts.attached.extend(found.into_iter().map(pair));
        }
        if let Some(client) = facts.client {
            self.for_each_containing(client, |attr| {
                if facts.attr(&attr.name).next().is_none() {
                    facts.attached.push(pair(attr));
                }
            });
        }
        Ok(())
    }
}

fn pair(attr: &Arc<Attr>) -> (&str, &str) {
    (&attr.name, &attr.value)
}
