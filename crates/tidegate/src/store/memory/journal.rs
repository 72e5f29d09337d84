//! Keeping track of which counters of a shard the state folder lacks.

use std::borrow::Cow;

use hashbrown::HashTable;
use tidegate_core::charge::{Charge, CounterKind, Op};
use tidegate_core::counter::Counter;

use super::entry::{CounterId, Entry, Saving, rule_tag};
use crate::store::state_folder::{CounterPiece, DURABLE_PERIOD, SavedCounter};

/// A shard is saved afresh once the folder has this many entries for it, beyond two for each counter.
const SPARE_ENTRIES: usize = 64;

/// Which counters to save.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Extent {
    /// The durable ones that have changed since they were last saved.
    Changes,
    /// All durable ones.
    Durable,
    /// All, with what is in flight. That is for a graceful stop.
    All,
}

/// What one shard has saved.
#[derive(Default)]
pub(super) struct Journal {
    /// Whether there is a state folder.
    pub is_kept: bool,
    has_changes: bool,
    /// Whether counters have gone that the folder may still have. A restart must not load those too.
    has_evicted: bool,
    /// How many entries the folder has for the shard, outdated ones included.
    saved_entries: usize,
}

impl Journal {
    /// Notes that `charge` has fitted `entry`. Call it only if the journal `is_kept`.
    #[inline(always)]
    pub(super) fn note(&mut self, entry: &mut Entry, charge: &Charge<'_>) {
        if charge.op == Op::Look {
            return;
        }
        let is_durable = charge.terms.period >= DURABLE_PERIOD
            && matches!(charge.kind, CounterKind::Usage | CounterKind::Failures)
            && !charge.rule.counts_slots();
        if is_durable || entry.saving != Saving::NotDurable {
            entry.saving = if is_durable { Saving::Changed } else { Saving::NoLongerDurable };
            entry.rule = rule_tag(charge);
            self.has_changes = true;
        }
    }

    /// Notes that counters have been dropped before they expired.
    pub(super) fn note_eviction(&mut self) {
        self.has_evicted = self.saved_entries > 0;
        self.has_changes |= self.has_evicted;
    }

    /// Encodes the counters of `table`, which is that of `shard`. Returns `None` if there is nothing to save.
    pub(super) fn save(
        &mut self,
        table: &mut HashTable<Entry>,
        shard: u32,
        mut extent: Extent,
    ) -> Option<CounterPiece> {
        if !std::mem::take(&mut self.has_changes) && extent == Extent::Changes {
            return None;
        }
        let is_mostly_outdated = self.saved_entries > 2 * table.len() + SPARE_ENTRIES;
        if (std::mem::take(&mut self.has_evicted) || is_mostly_outdated)
            && extent == Extent::Changes
        {
            extent = Extent::Durable;
        }
        let list: Vec<_> = table.iter().filter_map(|entry| saved(entry, table, extent)).collect();
        let bytes = postcard::to_vec(&list).expect("a vector takes any bytes");
        let replaces = extent != Extent::Changes;
        let earlier = std::mem::replace(&mut self.saved_entries, list.len());
        self.saved_entries += if replaces { 0 } else { earlier };
        let has_news = !list.is_empty() || (replaces && earlier > 0);
        for entry in table.iter_mut() {
            match entry.saving {
                Saving::Changed => entry.saving = Saving::Saved,
                Saving::NoLongerDurable => entry.saving = Saving::NotDurable,
                _ => {}
            }
        }
        has_news.then_some(CounterPiece { shard, replaces, bytes })
    }
}

/// Returns what to save of `entry`, which is in `table`.
fn saved<'e>(
    entry: &'e Entry,
    table: &HashTable<Entry>,
    extent: Extent,
) -> Option<SavedCounter<'e>> {
    let counter = match (extent, entry.saving) {
        (Extent::All, _) => Cow::Borrowed(&entry.counter),
        (_, Saving::Changed) | (Extent::Durable, Saving::Saved) => {
            // Nobody settles an attempt after a crash, and it would pass for a failure.
            let id = entry.id.of_pending();
            let pending = table.find(id.hash, |other| other.id == id);
            pending.map_or(Cow::Borrowed(&entry.counter), |pending| {
                Cow::Owned(entry.counter.without(&pending.counter))
            })
        }
        (Extent::Changes, Saving::NoLongerDurable) => Cow::Owned(Counter::default()),
        _ => return None,
    };
    let Entry { id, fullness, shared, rule, saving, .. } = *entry;
    let is_durable = matches!(saving, Saving::Saved | Saving::Changed);
    Some(SavedCounter { id: (id.hash, id.rest), counter, fullness, shared, rule, is_durable })
}

impl From<SavedCounter<'_>> for Entry {
    fn from(saved: SavedCounter<'_>) -> Self {
        let SavedCounter { id: (hash, rest), counter, fullness, shared, rule, is_durable } = saved;
        let saving = if is_durable { Saving::Saved } else { Saving::NotDurable };
        Self {
            id: CounterId { hash, rest },
            counter: counter.into_owned(),
            fullness,
            rule,
            shared,
            saving,
        }
    }
}
