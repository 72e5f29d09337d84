//! Finding all the keys of a client, from a refusal's code or from one of its keys.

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

/// The most keys that are listed as a client's own, and as related to it.
const MAX_KEYS: usize = 100;
/// How many of the newest bans are searched for keys of several parts.
const BANS_SEARCHED: usize = 20_000;
const UNKNOWN_CODE: &str = "no client has this code: it has a letter wrong, is over a day old, or came during a flood. \
    Ask for a new one, or give the client's address or key";

/// The keys of one client.
pub(crate) struct Client {
    pub(super) own: Vec<Subject>,
    /// Other keys that its refused requests carried. They may belong to someone else.
    pub(super) related: Vec<Subject>,
    /// If the client was found by a refusal's code, each rule's count for that request.
    pub(super) counts: Vec<(RuleId, u64)>,
}

/// Finds the client that `text` names: a subject, or a refusal's code.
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
        (Err(not_a_subject), Err(not_a_code)) => {
            return Err(Error::Invalid(format!("{not_a_subject}; and {not_a_code}")));
        }
    };
    // A key of several parts is the client's too, if it has all that was given.
    let wanted: Vec<Vec<u64>> =
        own.iter().map(Subject::part_digests).filter(|parts| !parts.is_empty()).collect();
    let slots: Vec<u64> = wanted.iter().flat_map(|parts| slots_of_part(parts[0])).collect();
    let others = read_refusals(engine, &slots).await?.subjects;
    let has_wanted_parts = |subject: &Subject| {
        let parts = subject.part_digests();
        wanted.iter().any(|wanted| wanted.iter().all(|part| parts.contains(part)))
    };
    let has_several_parts =
        |ban: &&Arc<Ban>| matches!(&ban.subject, Subject::Key(spec, _) if spec.len() > 1);
    let banned: Vec<Subject> = engine
        .store
        .replica
        .read()
        .bans()
        .newest_first(None)
        .take(BANS_SEARCHED)
        .filter(has_several_parts)
        .map(|ban| ban.subject.clone())
        .collect();

    let mut related = Vec::new();
    for subject in others.into_iter().chain(banned.into_iter().filter(has_wanted_parts)) {
        let list = if has_wanted_parts(&subject) { &mut own } else { &mut related };
        if list.len() < MAX_KEYS && !list.contains(&subject) {
            list.push(subject);
        }
    }
    Ok(Client { own, related, counts: Vec::new() })
}

async fn identify_by_code(engine: &Engine, slot: u64) -> Result<Client, Error> {
    let mut record = read_refusals(engine, &[slot]).await?;
    if record.subjects.is_empty() && engine.store.is_shared() {
        // Another node may be about to write it.
        tokio::time::sleep(2 * BEAT).await;
        record = read_refusals(engine, &[slot]).await?;
    }
    if record.subjects.is_empty() {
        return Err(Error::NotFound(UNKNOWN_CODE.into()));
    }
    Ok(Client { own: record.subjects, related: Vec::new(), counts: record.counts })
}

/// Merges what this node and the fleet have recorded of the refusals in `slots`.
async fn read_refusals(engine: &Engine, slots: &[u64]) -> Result<RefusalRecord, Error> {
    let fleet_notes = match &engine.store.fleet {
        Some(fleet) if !slots.is_empty() => fleet.notes(slots).await?,
        _ => Vec::new(),
    };
    let own_notes = slots.iter().flat_map(|slot| engine.traffic.references.find(*slot));
    let mut record = RefusalRecord::default();
    for note in own_notes.chain(fleet_notes) {
        record.read(&note);
    }
    Ok(record)
}
