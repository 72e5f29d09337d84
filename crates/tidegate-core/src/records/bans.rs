//! The indexes of the bans that a node knows.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound::{Excluded, Unbounded};
use std::sync::Arc;

use super::ban::Ban;
use super::id::RecordId;
use super::subjects::BySubject;

/// The active bans, and those that have ended but still count as a strike.
#[derive(Debug, Default)]
pub struct Bans {
    /// The bans, indexed by subject.
    pub subjects: BySubject<Ban>,
    by_start: BTreeMap<(u64, RecordId), Arc<Ban>>,
    /// The end time and id of each ban that is kept after its end, as a strike.
    remembered: BTreeSet<(u64, RecordId)>,
}

impl Bans {
    /// Returns the bans from newest to oldest. `after` is the start time and id of the last ban on
    /// the previous page.
    pub fn newest_first(&self, after: Option<(u64, RecordId)>) -> impl Iterator<Item = &Arc<Ban>> {
        self.by_start
            .range((Unbounded, after.map_or(Unbounded, Excluded)))
            .rev()
            .map(|(_, ban)| ban)
    }

    /// Returns how many bans there are, leaving out those that are kept only as a strike.
    pub(super) fn count(&self, now: u64) -> usize {
        self.by_start.len() - self.remembered.iter().take_while(|(ends, _)| *ends <= now).count()
    }

    pub(super) fn insert(&mut self, id: RecordId, ban: &Arc<Ban>) {
        self.subjects.insert(&ban.subject, ban);
        self.by_start.insert((ban.started, id), ban.clone());
        self.remembered
            .extend(ban.ends.filter(|_| ban.expires() != ban.ends).map(|ends| (ends, id)));
    }

    pub(super) fn remove(&mut self, id: RecordId, ban: &Arc<Ban>) {
        self.subjects.remove(&ban.subject, ban);
        self.by_start.remove(&(ban.started, id));
        self.remembered.remove(&(ban.end(), id));
    }
}
