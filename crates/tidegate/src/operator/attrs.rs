//! Attaching attributes to subjects.

use std::collections::BTreeMap;
use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tidegate_core::records::{Attr, Mask, Record};

use super::changes::{Operator, convert_each};
use super::naming::named_subjects;
use crate::entries::{Action, AuditEntry};
use crate::error::Error;
use crate::store::Change;

/// The attributes to attach to one subject.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SubjectAttrs {
    /// The subject, such as `header.x-api-key=k1`.
    pub subject: String,
    /// The values of the attributes, by name.
    pub attrs: BTreeMap<String, String>,
}

/// An attribute that is attached to a subject.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct AttrEntry {
    /// The attribute's id. It can be removed by this id, as well as by its subject.
    pub id: String,
    /// The subject that the attribute is attached to.
    pub subject: String,
    /// Text that stands for the subject in a call, even if the subject is a secret.
    #[serde(default)]
    pub handle: String,
    /// The attribute's name.
    pub name: String,
    /// The attribute's value.
    pub value: String,
}

/// Whom attributes are for, and why they may have no effect.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct AttrEffect {
    /// The subject that the attributes are attached to.
    pub subject: String,
    /// The values of the attributes, by name, as they are stored.
    pub attrs: BTreeMap<String, String>,
    /// What looks like a mistake, such as a name that no rule reads.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub notes: Vec<String>,
}

impl Operator<'_> {
    /// Attaches attributes to each of `subjects`, beside any that it already has. Requests that
    /// carry a subject then have its attributes. If one is invalid, none is stored.
    pub async fn set_attrs(&self, subjects: &[SubjectAttrs]) -> Result<(), Error> {
        self.check_reason()?;
        let records = convert_each(subjects, |SubjectAttrs { subject, attrs }| {
            let subject = named_subjects(self.engine, subject)?.swap_remove(0);
            let record = |(name, value): (&String, &String)| {
                Ok(Record::Attr(Arc::new(Attr::new(subject.clone(), name, value)?)))
            };
            attrs.iter().map(record).collect::<Result<Vec<_>, Error>>()
        })?;
        let entry = |record: &Record| {
            self.attr_audit_entry(Action::AttrSet, attr_of(record).expect("it is an attr"))
        };
        self.store_records(records.into_iter().flatten().collect(), entry).await
    }

    /// Removes the named attributes of `subject`, or with no names all of them. `subject` may also
    /// be an attribute's id. Returns the removed attributes.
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
            .map(|attr| Change::remove(attr.id(), self.attr_audit_entry(Action::AttrUnset, attr)));
        self.check_reason()?;
        self.engine.store.commit(changes.collect()).await?;
        Ok(attrs.iter().map(|attr| AttrEntry::new(attr, &self.engine.mask())).collect())
    }

    /// Returns the attributes of `subject`, or the one whose id it is.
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

    fn attr_audit_entry(&self, action: Action, attr: &Attr) -> AuditEntry {
        self.audit_entry(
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
