//! Attributes that operators attach to subjects, so that a proxy knows plans and customers.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use smol_str::SmolStr;

use super::RecordId;
use super::subjects::BySubject;
use crate::key::{KeySpec, Source, Subject};
use crate::request::RequestError;
use crate::request::facts::Facts;
use crate::request::text::fold;

const LONGEST_NAME: usize = 64;
const LONGEST_VALUE: usize = 200;

/// Requests that carry the subject have `attr.NAME`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Attr {
    /// Whose it is.
    pub subject: Subject,
    /// Folded.
    pub name: SmolStr,
    /// Its value.
    pub value: SmolStr,
}

impl Attr {
    /// What the ids of attributes start with.
    pub const GROUP: &[u8] = b"a";

    /// Checks the name and the value.
    pub fn new(subject: Subject, name: &str, value: &str) -> Result<Self, String> {
        let (name, value) = (Self::name(name), value.trim());
        if !(1..=LONGEST_NAME).contains(&name.len()) || !(1..=LONGEST_VALUE).contains(&value.len())
        {
            return Err(format!(
                "an attr has a name of 1 to {LONGEST_NAME} bytes, and a value of 1 to {LONGEST_VALUE}"
            ));
        }
        Ok(Self { subject, name, value: value.into() })
    }

    /// A name as it is stored. It may be written as a policy's key is.
    pub fn name(written: &str) -> SmolStr {
        let folded = fold(written);
        folded.strip_prefix("attr.").unwrap_or(&folded).into()
    }

    /// A subject has one value for each name.
    pub fn id(&self) -> RecordId {
        RecordId::of(Self::GROUP, &(&self.subject, &self.name))
    }
}

impl BySubject<Attr> {
    /// Gives a request its attributes. For each name, the first of these that has a value stands:
    /// the caller, the request's keys, the attrs so far (a customer's plan), the narrowest range.
    #[inline]
    pub(crate) fn attach<'r>(&'r self, facts: &mut Facts<'r>) -> Result<(), RequestError> {
        if self.is_empty() {
            return Ok(());
        }
        let is_attr =
            |spec: &KeySpec| spec.sources().any(|source| matches!(source, Source::Attr(_)));
        for of_attrs in [false, true] {
            let mut found = Vec::new();
            self.carried(facts, |spec| is_attr(spec) == of_attrs, |attr| found.push(attr))?;
            found.retain(|attr| facts.attr(&attr.name).next().is_none());
            facts.attached.extend(found.into_iter().map(pair));
        }
        if let Some(client) = facts.client {
            self.around(client, |attr| {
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
