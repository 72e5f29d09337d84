//! How a connection or stream takes its listener's memory.
//!
//! The more a client holds, the sooner the budget is full for it, so that there is still room for
//! a client that holds little. Memory that is in use already may go a margin further than a
//! reservation, since refusing it would close a connection.

use std::sync::atomic::Ordering::Relaxed;

use parking_lot::MutexGuard;

use super::ledger::Resource;
use super::occupant::Occupant;
use super::usage::{Instruction, Usage};

/// A client that holds no more than this is worth a new survey before it is turned away.
const NEWCOMER_MEMORY: usize = 256 << 10;
/// For each byte that a client holds, so many bytes of the budget are kept from it.
const KEPT_FOR_EACH_BYTE: usize = 24;

/// Returns the most of a `budget` that is kept from any client.
fn most_kept(budget: usize) -> usize {
    budget / 32 * 3
}

/// Returns the part of a `budget` that reservations leave for memory that is in use already.
fn margin(budget: usize) -> usize {
    budget / 16
}

impl Occupant {
    /// Takes `bytes` of the listener's memory, and closes others to make room. Returns whether it has.
    pub(crate) fn try_reserve_memory(&self, bytes: usize) -> bool {
        let total = self.add_memory(&mut self.usage(), bytes);
        self.confirm_reservation(bytes, total)
    }

    /// Completes a reservation of `bytes` that has brought the listener's memory to `total`.
    #[inline]
    pub(super) fn confirm_reservation(&self, bytes: usize, total: usize) -> bool {
        let fits = self.is_plenty_left(total) || self.make_room(bytes, margin(self.budget()));
        if !fits {
            self.release_memory(bytes);
            self.capacity.note_turned_away(Resource::Memory);
        }
        fits
    }

    /// Counts `bytes` of memory that are in use already. If there is no room, the occupant is closed.
    pub(crate) fn count_memory(&self, bytes: usize) {
        let total = self.add_memory(&mut self.usage(), bytes);
        if !self.is_plenty_left(total) && !self.make_room(bytes, 0) {
            self.capacity.close_for_room(&self.record, Resource::Memory);
        }
    }

    /// Gives back `bytes` of memory.
    pub(crate) fn release_memory(&self, bytes: usize) {
        self.give_back_memory(self.usage(), bytes);
    }

    /// Takes `bytes` off the occupant's memory, and off its client's share in the latest survey.
    pub(super) fn give_back_memory(&self, mut usage: MutexGuard<'_, Usage>, bytes: usize) {
        self.remove_memory(&mut usage, bytes);
        let client = usage.surveyed_client();
        // A survey locks each occupant in turn.
        drop(usage);
        self.capacity.note_release(Resource::Memory, client, bytes);
    }

    /// Adds to the occupant's memory, and returns the listener's total.
    pub(super) fn add_memory(&self, usage: &mut Usage, bytes: usize) -> usize {
        usage.memory += bytes;
        if usage.instruction == Instruction::Close {
            return 0;
        }
        self.capacity.memory.fetch_add(bytes, Relaxed) + bytes
    }

    pub(super) fn remove_memory(&self, usage: &mut Usage, bytes: usize) {
        usage.memory -= bytes;
        if usage.instruction != Instruction::Close {
            self.capacity.memory.fetch_sub(bytes, Relaxed);
        }
    }

    fn budget(&self) -> usize {
        self.capacity.limits.memory.0
    }

    /// Returns whether the listener's memory may be `total`, whoever the client is.
    fn is_plenty_left(&self, total: usize) -> bool {
        let budget = self.budget();
        total <= budget - margin(budget) - most_kept(budget)
    }

    /// Closes others until there is room for `bytes` that have just been added, with `margin` to
    /// spare. Returns whether there is.
    #[cold]
    fn make_room(&self, bytes: usize, margin: usize) -> bool {
        let capacity = &self.capacity;
        let client = self.usage().client;
        let held = capacity.note_claim(Resource::Memory, client, bytes) + bytes;
        let kept_for_others = (KEPT_FOR_EACH_BYTE * held).min(most_kept(self.budget()));
        let limit = self.budget() - margin - kept_for_others;
        let close_others = || {
            while capacity.memory.load(Relaxed) > limit {
                if !capacity.close_expendable(Resource::Memory)
                    && !capacity.close_from_heaviest(Resource::Memory, held)
                {
                    return false;
                }
            }
            true
        };
        let fits = close_others();
        if fits || held > NEWCOMER_MEMORY {
            return fits;
        }
        capacity.renew_survey(Resource::Memory);
        close_others()
    }
}
