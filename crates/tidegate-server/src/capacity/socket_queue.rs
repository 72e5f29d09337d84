//! The line in which requests wait for a socket to the site. Clients that hold less go first.

use std::collections::BTreeMap;

use parking_lot::Mutex;
use tokio::sync::oneshot;

/// Clients that hold at least this many sockets wait in the order in which they came.
const MAX_RANKED_SOCKETS: usize = 16;

/// The free sockets to the site, and the requests that wait for one.
pub(super) struct SocketQueue(Mutex<State>);

struct State {
    /// It is 0 whenever a request is waiting.
    free: usize,
    waiting: BTreeMap<Position, oneshot::Sender<()>>,
    arrivals: u64,
    /// How many waiting requests have been given a socket.
    served: u64,
}

/// The lowest position is served first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Position {
    /// The ranks are coarse, so that the requests of one client seldom overtake each other.
    rank: usize,
    arrival: u64,
}

/// A request's place in the line. Dropping it gives back any socket that it has not taken.
pub(super) struct Place<'q> {
    queue: &'q SocketQueue,
    position: Position,
    turn: oneshot::Receiver<()>,
}

impl SocketQueue {
    pub(super) fn new(sockets: usize) -> Self {
        Self(Mutex::new(State { free: sockets, waiting: BTreeMap::new(), arrivals: 0, served: 0 }))
    }

    pub(super) fn free(&self) -> usize {
        self.0.lock().free
    }

    /// Returns how many requests are in the line.
    pub(super) fn waiting(&self) -> usize {
        self.0.lock().waiting.len()
    }

    /// Returns a number that grows whenever the line moves.
    pub(super) fn served(&self) -> u64 {
        self.0.lock().served
    }

    /// Takes a socket, and returns whether one was free.
    pub(super) fn try_take(&self) -> bool {
        let mut state = self.0.lock();
        let is_free = state.free > 0;
        state.free -= usize::from(is_free);
        is_free
    }

    /// Joins the line for a client that already holds or awaits so many sockets.
    pub(super) fn join(&self, held: usize) -> Place<'_> {
        let (sender, turn) = oneshot::channel();
        let mut state = self.0.lock();
        state.arrivals += 1;
        let position = Position { rank: rank_of(held), arrival: state.arrivals };
        state.waiting.insert(position, sender);
        if state.free > 0 {
            state.free -= 1;
            state.pass_on();
        }
        Place { queue: self, position, turn }
    }

    pub(super) fn give_back(&self) {
        self.0.lock().pass_on();
    }
}

fn rank_of(held: usize) -> usize {
    (held.min(MAX_RANKED_SOCKETS) + 1).next_power_of_two()
}

impl State {
    fn pass_on(&mut self) {
        match self.waiting.pop_first() {
            // A place leaves the line before it stops listening.
            Some((_, turn)) => self.served += u64::from(turn.send(()).is_ok()),
            None => self.free += 1,
        }
    }
}

impl Place<'_> {
    /// Moves the request to where it belongs, now that its client holds or awaits so many sockets.
    pub(super) fn rank_again(&mut self, held: usize) {
        let mut state = self.queue.0.lock();
        if rank_of(held) != self.position.rank
            && let Some(turn) = state.waiting.remove(&self.position)
        {
            self.position.rank = rank_of(held);
            state.waiting.insert(self.position, turn);
        }
    }

    /// Waits until the request has a socket, which the caller must then give back.
    pub(super) async fn take_socket(&mut self) {
        // The sender is only dropped unused when this place is.
        let _ = (&mut self.turn).await;
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        let mut state = self.queue.0.lock();
        if state.waiting.remove(&self.position).is_none() && self.turn.try_recv().is_ok() {
            state.pass_on();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::pin::pin;
    use std::task::{Context, Waker};

    use super::*;

    fn takes_socket(place: &mut Place<'_>) -> bool {
        pin!(place.take_socket()).poll(&mut Context::from_waker(Waker::noop())).is_ready()
    }

    #[test]
    fn the_client_that_holds_least_goes_first_and_no_socket_is_lost() {
        let queue = SocketQueue::new(1);
        assert!(queue.try_take() && !queue.try_take());
        let [mut earlier, mut later, gone, mut newcomer] =
            [700, 0, 4, 30].map(|held| queue.join(held));
        later.rank_again(20);
        newcomer.rank_again(0);
        drop(gone);

        queue.give_back();
        assert!(!takes_socket(&mut earlier) && takes_socket(&mut newcomer));
        drop(newcomer);
        queue.give_back();
        assert!(takes_socket(&mut earlier));
        queue.give_back();
        assert_eq!(queue.free(), 0);
        drop((earlier, later));
        assert_eq!(queue.free(), 1);
    }
}
