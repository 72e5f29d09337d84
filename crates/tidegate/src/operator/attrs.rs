//! Attaching attributes to subjects.

use std::collections::BTreeMap;
use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tidegate_core::records::{Attr, Mask, Record};

use super::changes::{Operator, each};
use super::naming::named_subjects;
use crate::entries::{Action, AuditEntry};
use crate::error::Error;
use crate::store::Change;

/// Attributes to attach.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SubjectAttrs {
    /// Such as `header.x-api-key=k1`.
    pub subject: String,
    /// Values by name.
    pub attrs: BTreeMap<String, String>,
}

/// An attribute.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct AttrEntry {
    /// It can be removed by this, as well as by its subject.
    pub id: String,
    /// Whose it is.
    pub subject: String,
    /// What names that subject in a call.
    #[serde(default)]
    pub handle: String,
    /// Its name.
    pub name: String,
    /// Its value.
    pub value: String,
}

/// Whom attributes are for, and why they may have no effect.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct AttrEffect {
    /// Whose they are.
    pub subject: String,
    /// Values by name, as they are stored.
    pub attrs: BTreeMap<String, String>,
    /// What looks like a mistake, such as a name that no rule reads.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub notes: Vec<String>,
}

impl Operator<'_> {
    /// Gives requests that carry each subject these attributes, beside any others that it has:
    /// all of them, or none if one is wrong.
    pub async fn set_attrs(&self, subjects: &[SubjectAttrs]) -> Result<(), Error> {
        let engine = self.engine()?;
        let records = each(subjects, |SubjectAttrs { subject, attrs }| {
            let subject = named_subjects(engine, subject)?.swap_remove(0);
            let record = |(name, value): (&String, &String)| {
                Ok(Record::Attr(Arc::new(Attr::new(subject.clone(), name, value)?)))
            };
            attrs.iter().map(record).collect::<Result<Vec<_>, Error>>()
        })?;
        let entry = |record: &Record| {
            self.attr_entry(Action::AttrSet, attr_of(record).expect("it is an attr"))
        };
        self.store_all(records.into_iter().flatten().collect(), entry).await
    }

    /// Removes the named attributes of `subject`, or with no names all of them. `subject` may also
    /// be an attribute's id. Returns what went.
    pub async fn unset_attrs(
        &self,
        subject: &str,
        names: &[impl AsRef<str>],
    ) -> Result<Vec<AttrEntry>, Error> {
        let mut attrs = self.find_attrs(subject).await?;
        attrs.retain(|attr| {
            names.is_empty()
                || names.iter().any(|name| Attr::normal_name(name.as_ref()) == attr.name)
        });
        if attrs.is_empty() {
            return Err(Error::NotFound("there is no such attr".into()));
        }
        let changes = attrs
            .iter()
            .map(|attr| Change::remove(attr.id(), self.attr_entry(Action::AttrUnset, attr)));
        self.engine()?.store.commit(changes.collect()).await?;
        Ok(attrs.iter().map(|attr| AttrEntry::new(attr, &self.engine.mask())).collect())
    }

    pub(crate) async fn find_attrs(&self, subject: &str) -> Result<Vec<Arc<Attr>>, Error> {
        self.engine.store.catch_up().await;
        if let Some(id) = self.engine.mask().parse_id(subject) {
            let records = self.engine.store.replica.read();
            return Ok(records.get(id).and_then(attr_of).cloned().into_iter().collect());
        }
        let subjects = named_subjects(self.engine, subject)?;
        let records = self.engine.store.replica.read();
        Ok(subjects.iter().flat_map(|subject| records.attrs().on(subject)).cloned().collect())
    }

    fn attr_entry(&self, action: Action, attr: &Attr) -> AuditEntry {
        self.entry(
            action,
            self.engine.mask().name(&attr.subject),
            None,
            Some(format!("{}={}", attr.name, attr.value)),
        )
    }
}

impl AttrEntry {
    pub(crate) fn new(attr: &Attr, mask: &Mask) -> Self {
        Self {
            id: mask.id(attr.id(), Some(&attr.subject)),
            subject: mask.name(&attr.subject),
            handle: mask.handle(&attr.subject),
            name: attr.name.to_string(),
            value: attr.value.to_string(),
        }
    }
}

pub(crate) fn attr_of(record: &Record) -> Option<&Arc<Attr>> {
    if let Record::Attr(attr) = record { Some(attr) } else { None }
}
