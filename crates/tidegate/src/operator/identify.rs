//! From a refusal's code, or one key, to all the keys of a client.

use std::sync::Arc;

use tidegate_core::decide::{Reference, RefusalRecord};
use tidegate_core::key::Subject;
use tidegate_core::policy::RuleId;
use tidegate_core::records::Ban;

use super::naming::named_subjects;
use crate::engine::Engine;
use crate::error::Error;
use crate::stats::BEAT;
use crate::stats::references::slots_of_part;

const MOST_KEYS: usize = 100;
/// Bans on keys of several parts are searched among the newest so many.
const BANS_SEARCHED: usize = 20_000;

/// A client's keys, and those that have come with them.
pub(crate) struct Client {
    pub own: Vec<Subject>,
    pub related: Vec<Subject>,
    /// For a refusal's code, the counts that applied to its request.
    pub counts: Vec<(RuleId, u64)>,
}

pub(crate) async fn identify(engine: &Engine, text: &str) -> Result<Client, Error> {
    // During an outage no node knows what the others count.
    if let Some(cause) = engine.store.status().outage {
        return Err(Error::Store(format!("the store cannot be used: {cause}")));
    }
    engine.store.catch_up().await;
    let mut own = match (named_subjects(engine, text), text.parse()) {
        (Ok(subjects), _) => subjects,
        (_, Ok(Reference::Address(address))) => {
            engine.policy.load().subjects(&address.to_string())?
        }
        (_, Ok(Reference::Stored(slot))) => return identify_by_code(engine, slot).await,
        (Err(cause), Err(nor)) => return Err(Error::Invalid(format!("{cause}; and {nor}"))),
    };
    // A key of several parts is the client's too, if it has all that was given.
    let wanted: Vec<Vec<u64>> =
        own.iter().map(Subject::part_digests).filter(|parts| !parts.is_empty()).collect();
    let slots: Vec<u64> = wanted.iter().flat_map(|parts| slots_of_part(parts[0])).collect();
    let others = read_notes(engine, &slots).await?.subjects;
    let has_all = |subject: &Subject| {
        let parts = subject.part_digests();
        wanted.iter().any(|wanted| wanted.iter().all(|part| parts.contains(part)))
    };
    let of_parts =
        |ban: &&Arc<Ban>| matches!(&ban.subject, Subject::Key(spec, _) if spec.len() > 1);
    let banned: Vec<Subject> = engine
        .store
        .replica
        .read()
        .bans()
        .newest_first(None)
        .take(BANS_SEARCHED)
        .filter(of_parts)
        .map(|ban| ban.subject.clone())
        .collect();

    let mut related = Vec::new();
    for subject in others.into_iter().chain(banned.into_iter().filter(has_all)) {
        let list = if has_all(&subject) { &mut own } else { &mut related };
        if list.len() < MOST_KEYS && !list.contains(&subject) {
            list.push(subject);
        }
    }
    Ok(Client { own, related, counts: Vec::new() })
}

async fn identify_by_code(engine: &Engine, slot: u64) -> Result<Client, Error> {
    let mut noted = read_notes(engine, &[slot]).await?;
    if noted.subjects.is_empty() && engine.store.is_shared() {
        // Another node may be about to write it.
        tokio::time::sleep(2 * BEAT).await;
        noted = read_notes(engine, &[slot]).await?;
    }
    match noted.subjects.is_empty() {
            true => Err(Error::NotFound("no client has this code: it has a letter wrong, is over a day old, or came during a flood. Ask for a new one, or give the client's address or key".into())),
            false => Ok(Client { own: noted.subjects, related: Vec::new(), counts: noted.counts }),
        }
}

async fn read_notes(engine: &Engine, slots: &[u64]) -> Result<RefusalRecord, Error> {
    let (mut noted, of_fleet) = (
        RefusalRecord::default(),
        match &engine.store.fleet {
            Some(fleet) if !slots.is_empty() => fleet.notes(slots).await?,
            _ => Vec::new(),
        },
    );
    slots
        .iter()
        .flat_map(|slot| engine.traffic.references.find(*slot))
        .chain(of_fleet)
        .for_each(|words| noted.read(&words));
    Ok(noted)
}
