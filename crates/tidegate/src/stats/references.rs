//! Which keys a refusal's code stands for. The notes are part of the stored formats.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

use hashbrown::{DefaultHashBuilder, HashMap};
use parking_lot::Mutex;
use tidegate_core::decide::{Plan, Reference};
use tidegate_core::key::Subject;

use super::history::TrafficRow;

pub(crate) const HOUR: u64 = 3_600_000;
pub(crate) const HOURS_KEPT: u64 = 25;
const TABLES: usize = 16;
/// A node keeps so many notes in each table in an hour, so that a flood cannot fill its memory.
const NOTES_PER_TABLE: usize = 500;
const MOST_UNSAVED: usize = 20_000;
/// So many requests that share a part are noted under it in an hour.
const WAYS: u64 = 32;

/// A request's [`refusal_record`](Plan::refusal_record), under its code and under each part of its keys.
#[derive(Clone)]
pub(crate) struct Note {
    pub hour: u64,
    pub slot: u64,
    pub handles: Arc<str>,
}

/// By hour, and then by slot.
type Table = Mutex<BTreeMap<u64, HashMap<u64, Arc<str>>>>;

#[derive(Default)]
pub(crate) struct References {
    tables: [Table; TABLES],
    unsaved: Mutex<Vec<Note>>,
    hasher: DefaultHashBuilder,
}

impl References {
    /// The code for a refused request.
    #[inline]
    pub(crate) fn issue(&self, plan: &Plan<'_>, now: impl FnOnce() -> u64) -> Option<Reference> {
        let of_address = match plan.client() {
            Some(IpAddr::V4(address)) => Some(Reference::Address(address)),
            _ => None,
        };
        let Some(reference @ Reference::Stored(slot)) =
            plan.hash_of_refusal_record(&self.hasher).map(Reference::stored)
        else {
            return of_address;
        };
        let hour = now() / HOUR;
        match self.table(slot).lock().get(&hour) {
            Some(notes) if notes.contains_key(&slot) => return Some(reference),
            // The address alone is better than a code that leads nowhere.
            Some(notes) if notes.len() >= NOTES_PER_TABLE => return of_address.or(Some(reference)),
            _ => {}
        }
        self.note(hour, slot, plan);
        Some(reference)
    }

    /// What this node has under `slot`, from any hour.
    pub(crate) fn find(&self, slot: u64) -> Vec<String> {
        self.table(slot)
            .lock()
            .values()
            .filter_map(|notes| notes.get(&slot))
            .map(|handles| handles.to_string())
            .collect()
    }

    pub(crate) fn take_new(&self) -> Vec<Note> {
        std::mem::take(&mut self.unsaved.lock())
    }

    pub(crate) fn keep_for_later(&self, notes: Vec<Note>) {
        let mut unsaved = self.unsaved.lock();
        unsaved.extend(notes);
        unsaved.truncate(MOST_UNSAVED);
    }

    pub(super) fn forget(&self, now: u64) {
        for table in &self.tables {
            table.lock().retain(|hour, _| now < (hour + HOURS_KEPT) * HOUR);
        }
    }

    pub(super) fn restore(&self, name: &str, handles: &str) -> Option<()> {
        let (hour, slot) = name.strip_prefix("note ")?.split_once(' ')?;
        self.insert(&Note {
            hour: hour.parse().ok()?,
            slot: slot.parse().ok()?,
            handles: handles.into(),
        });
        Some(())
    }

    #[cold]
    fn note(&self, hour: u64, code: u64, plan: &Plan<'_>) {
        let (subjects, handles) = plan.refusal_record();
        let (handles, mut parts) = (
            Arc::<str>::from(handles),
            subjects.iter().flat_map(Subject::part_digests).collect::<Vec<_>>(),
        );
        parts.sort_unstable();
        parts.dedup();
        // Nodes start at different ways, so that they seldom overwrite each other's.
        let free = |part| {
            slots_of_part(part).cycle().skip((code % WAYS) as usize).take(WAYS as usize).find(
                |slot| {
                    self.table(*slot)
                        .lock()
                        .get(&hour)
                        .is_none_or(|notes| !notes.contains_key(slot))
                },
            )
        };
        let notes = [code].into_iter().chain(parts.into_iter().filter_map(free)).map(|slot| Note {
            hour,
            slot,
            handles: handles.clone(),
        });
        self.keep_for_later(notes.filter(|note| self.insert(note)).collect());
    }

    fn insert(&self, note: &Note) -> bool {
        let mut table = self.table(note.slot).lock();
        let notes = table.entry(note.hour).or_default();
        notes.len() < NOTES_PER_TABLE && notes.insert(note.slot, note.handles.clone()).is_none()
    }

    fn table(&self, slot: u64) -> &Table {
        &self.tables[slot as usize % TABLES]
    }
}

impl Note {
    pub(super) fn row(&self) -> TrafficRow {
        TrafficRow {
            expires: (self.hour + HOURS_KEPT) * HOUR,
            name: format!("note {} {}", self.hour, self.slot),
            text: self.handles.to_string(),
        }
    }
}

/// The slots under which requests with one part of a key are noted. No code is so large.
pub(crate) fn slots_of_part(digest: u64) -> impl Iterator<Item = u64> + Clone {
    (0..WAYS).map(move |way| (digest ^ way) | 1 << 63)
}
