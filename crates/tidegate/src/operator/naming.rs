//! Finding the subjects and keys that an operator's text names.

use std::net::IpAddr;

use tidegate_core::key::{Key, Subject};
use tidegate_core::policy::Rule;
use tidegate_core::records::{Record, RecordId};

use crate::engine::Engine;
use crate::entries::subject_of;
use crate::error::Error;

/// Returns each subject that an operator's `text` can mean. There is at least one.
pub(crate) fn named_subjects(engine: &Engine, text: &str) -> Result<Vec<Subject>, Error> {
    let mask = engine.mask();
    if let Some(id) = mask.parse_id(text) {
        let subject = subject_of_record(engine, id)?.ok_or_else(unknown_id)?;
        return Ok(vec![subject]);
    }
    Ok(engine.policy.load().subjects(&mask.unseal(text)?)?)
}

/// Returns the key of `rule` that an operator's `values` name. `address` stands in for a missing part.
pub(super) fn key_of(
    engine: &Engine,
    rule: &Rule,
    values: &[impl AsRef<str>],
    address: Option<IpAddr>,
) -> Result<Key, Error> {
    let mask = engine.mask();
    for value in values.iter().map(AsRef::as_ref) {
        let Some(id) = mask.parse_id(value) else { continue };
        let Some(subject) = subject_of_record(engine, id)? else {
            // Many API keys have the form of a plain id. An encrypted id can be nothing else.
            if value.trim().parse::<RecordId>().is_ok() {
                continue;
            }
            return Err(unknown_id());
        };
        if values.len() > 1 {
            return Err(Error::Invalid(
                "an id stands for a whole key, so give no other part with it".into(),
            ));
        }
        return Ok(rule.key().key(&[subject.plain_handle()], address)?);
    }
    Ok(match values {
        [only] => rule.key().key(&[mask.unseal(only.as_ref())?], address)?,
        _ => rule.key().key(values, address)?,
    })
}

/// Returns the subject of the ban, override or attr with this `id`, or `None` if there is no such record.
fn subject_of_record(engine: &Engine, id: RecordId) -> Result<Option<Subject>, Error> {
    let record = engine.store.replica.read().get(id).cloned();
    let subject = match record {
        Some(Record::Override(change)) => subject_of(&change, &engine.policy.load()),
        Some(record) => record.subject(),
        None => return Ok(None),
    };
    let whole_rule = "this is the id of an override for a whole rule, so it names no client or key";
    subject.map(Some).ok_or_else(|| Error::Invalid(whole_rule.into()))
}

fn unknown_id() -> Error {
    Error::Invalid("no ban, override or attr has this id: it may have ended or been removed".into())
}
