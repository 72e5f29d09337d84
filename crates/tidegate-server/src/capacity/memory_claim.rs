//! How a connection or stream takes its listener's memory.
//!
//! The more a client holds, the sooner its reservations are refused, so that there is still room
//! for a client that holds little. No reservation takes the last sixteenth of the budget, which is
//! for requests that have begun and need more.

use std::sync::atomic::Ordering::Relaxed;

use parking_lot::MutexGuard;

use super::ledger::Resource;
use super::occupant::Occupant;
use super::usage::{Instruction, Usage};

/// A client that holds no more than this is worth a new survey before it is turned away.
const NEWCOMER_MEMORY: usize = 256 << 10;
/// For each byte that a client holds, so many bytes of the budget are withheld from it.
const WITHHELD_FOR_EACH_BYTE: usize = 24;

/// Returns the most of a `budget` that is withheld from any client.
fn max_withheld(budget: usize) -> usize {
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
        let fits = self.is_plenty_left(total)
            || self.make_room(bytes, |withheld| margin(self.budget()) + withheld);
        if !fits {
            self.release_memory(bytes);
            self.capacity.note_turned_away(Resource::Memory);
        }
        fits
    }

    /// Counts `bytes` of memory that are in use already. If there is no room, the occupant is closed.
    pub(crate) fn count_memory(&self, bytes: usize) {
        let total = self.add_memory(&mut self.usage(), bytes);
        if !self.is_plenty_left(total) && !self.make_room(bytes, |_| 0) {
            self.capacity.close_for_room(&self.record, Resource::Memory);
        }
    }

    /// Counts the `bytes` of an HTTP/2 stream that has been turned away. A client can open many such
    /// streams, so they are closed before they take the room that a newcomer needs.
    pub(super) fn count_refused_stream(&self, bytes: usize) {
        let total = self.add_memory(&mut self.usage(), bytes);
        let must_stay_free = |withheld| margin(self.budget()) + withheld / 2;
        if !self.is_plenty_left(total) && !self.make_room(bytes, must_stay_free) {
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
        total <= budget - margin(budget) - max_withheld(budget)
    }

    /// Closes others until there is room for `bytes` that have just been added. Returns whether there
    /// is. `must_stay_free` gives how much of the budget that is, from what is withheld from the client.
    #[cold]
    fn make_room(&self, bytes: usize, must_stay_free: impl FnOnce(usize) -> usize) -> bool {
        let capacity = &self.capacity;
        let client = self.usage().client;
        let held = capacity.note_added_memory(client, bytes);
        let withheld = (WITHHELD_FOR_EACH_BYTE * held).min(max_withheld(self.budget()));
        let limit = self.budget() - must_stay_free(withheld);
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
        capacity.discard_stale_survey(Resource::Memory);
        close_others()
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use tidegate_core::units::Size;

    use super::*;
    use crate::capacity::{Capacity, Exchange, Limits};

    const BUDGET: usize = 64 << 20;
    const REQUEST: usize = 32 << 10;

    fn connection(capacity: &Arc<Capacity>, client: u16) -> Arc<Occupant> {
        let [high, low] = client.to_be_bytes();
        Occupant::of_connection(capacity, Some([198, 18, high, low].into()))
    }

    /// Returns a listener of whose budget `percent` is taken by a crowd, with one request for each client.
    fn crowded(percent: usize) -> (Arc<Capacity>, Vec<Exchange>) {
        let limits = Limits {
            connections: 9_999,
            upstream_sockets: 1,
            memory: Size(BUDGET),
            memory_remedy: "",
        };
        let capacity = Arc::new(Capacity::new("proxy", limits));
        let clients = 1..=(BUDGET / 100 * percent / REQUEST) as u16;
        let crowd = clients
            .map(|client| Exchange::on_connection(&connection(&capacity, client), REQUEST).0)
            .collect();
        (capacity, crowd)
    }

    #[test]
    fn requests_that_have_ended_do_not_count_against_a_clients_next() {
        let (capacity, _crowd) = crowded(90);
        let visitor = connection(&capacity, 0);
        assert!((0..200).all(|_| Exchange::on_connection(&visitor, REQUEST).1));
    }

    #[test]
    fn a_request_that_has_begun_may_grow_until_the_budget_is_full() {
        let (capacity, crowd) = crowded(92);
        assert!(!crowd[0].try_reserve_memory(1 << 20));
        crowd[0].count_memory(1 << 20);
        assert_eq!(capacity.load().closed_for_room, 0);
        crowd[0].count_memory(5 << 20);
        assert_eq!(capacity.load().closed_for_room, 1);
    }

    #[test]
    fn a_balancers_next_request_is_not_counted_against_its_last_client() {
        let (capacity, crowd) = crowded(88);
        crowd[0].count_memory(1 << 20);
        let balancer = Occupant::of_connection(&capacity, None);
        balancer.set_forwarded_client([198, 18, 0, 1].into());
        assert!(Exchange::on_connection(&balancer, REQUEST).1);
        assert!(!Exchange::on_connection(&connection(&capacity, 1), REQUEST).1);
    }
}
