//! From the text that an operator gives to the subjects and keys that it names.

use std::net::IpAddr;

use tidegate_core::key::{Key, Subject};
use tidegate_core::policy::Rule;
use tidegate_core::records::{Record, RecordId};

use crate::engine::Engine;
use crate::entries::subject_of;
use crate::error::Error;

const UNKNOWN_ID: &str = "no ban, override or attr has this id: it may have ended or been removed";

/// What an operator's `text` can mean as a subject.
pub(crate) fn named_subjects(engine: &Engine, text: &str) -> Result<Vec<Subject>, Error> {
    if let Some(subject) = subject_of_id(engine, text)? {
        return Ok(vec![subject]);
    }
    let mask = engine.store.mask.load();
    if mask.parse_id(text).is_some() {
        return Err(Error::Invalid(UNKNOWN_ID.into()));
    }
    mask.unseal(text).and_then(|text| engine.policy.load().subjects(&text)).map_err(Error::from)
}

/// The subject of the ban, override or attr whose id is `text`. `None` if `text` may be a key's value.
fn subject_of_id(engine: &Engine, text: &str) -> Result<Option<Subject>, Error> {
    let Some(id) = engine.store.mask.load().parse_id(text) else { return Ok(None) };
    let record = engine.store.replica.read().get(id).cloned();
    let subject = match record {
        Some(Record::Override(change)) => subject_of(&change, &engine.policy.load()),
        Some(record) => record.subject(),
        // Many API keys have the form of a plain id. An encrypted id can be nothing else.
        None if text.trim().parse::<RecordId>().is_ok() => return Ok(None),
        None => return Err(Error::Invalid(UNKNOWN_ID.into())),
    };
    let whole_rule = "this is the id of an override for a whole rule, so it names no client or key";
    subject.map(Some).ok_or_else(|| Error::Invalid(whole_rule.into()))
}

/// The key of `rule` that an operator's `values` name.
pub(crate) fn key_of(
    engine: &Engine,
    rule: &Rule,
    values: &[impl AsRef<str>],
    address: Option<IpAddr>,
) -> Result<Key, Error> {
    for value in values {
        let Some(subject) = subject_of_id(engine, value.as_ref())? else { continue };
        if values.len() > 1 {
            return Err(Error::Invalid(
                "an id stands for a whole key, so give no other part with it".into(),
            ));
        }
        return rule.key().key(&[subject.plain_handle()], address).map_err(Error::from);
    }
    match values {
        [only] => engine
            .store
            .mask
            .load()
            .unseal(only.as_ref())
            .and_then(|only| rule.key().key(&[only], address)),
        _ => rule.key().key(values, address),
    }
    .map_err(Error::from)
}
