//! Adding the usage that a node has counted by itself to the shared store, once.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tidegate_core::charge::{Charge, CounterKind, Op};
use tidegate_core::counter::Shape;
use tidegate_core::policy::Policy;
use tokio::time::sleep;

use super::local::LocalCounting;
use super::unsent::CounterName;
use crate::store::counters::{AnyCounterStore, CallOptions, OnFailure};

/// How many counters are sent in one round.
const COUNTERS_PER_ROUND: usize = 256;
/// No round starts while so many counters wait to find out what became of their calls.
const MOST_WAITING: usize = 16_384;
/// How long a round waits for its counters, and how long it lasts if none could be sent.
const ROUND: Duration = Duration::from_millis(50);
/// Smaller changes in how far the store's clock is ahead of the node's are ignored, in milliseconds. So a
/// hit and its refund get the same time.
const IGNORED_DRIFT: u64 = 20;

impl LocalCounting {
    /// Sends the unsent usage whenever there is some. `counters` must have this inside it, and
    /// `store_time` gives its time. It never returns.
    pub(crate) async fn keep_sending(
        &self,
        counters: &dyn AnyCounterStore,
        policy: impl Fn() -> Arc<Policy>,
        store_time: impl Fn() -> u64,
    ) {
        let mut sending = FuturesUnordered::new();
        let mut skew = 0;
        loop {
            self.unsent.wait_for_any().await;
            let now = self.clock.now();
            let measured = store_time().cast_signed() - now.cast_signed();
            if measured.abs_diff(skew) > IGNORED_DRIFT {
                skew = measured;
            }
            if sending.len() < MOST_WAITING {
                let turns = self.unsent.lock().next_to_send(COUNTERS_PER_ROUND, now);
                sending.extend(
                    turns.into_iter().map(|name| self.send(name, counters, policy(), skew)),
                );
            }
            let mut round = pin!(sleep(ROUND));
            let mut has_sent_any = false;
            loop {
                tokio::select! {
                    biased;
                    Some(is_sent) = sending.next() => has_sent_any |= is_sent,
                    () = &mut round => break,
                }
                if has_sent_any && sending.is_empty() {
                    break;
                }
            }
        }
    }

    /// Sends all the usage of one counter. Returns false if some of it is left.
    async fn send(
        &self,
        name: CounterName,
        counters: &dyn AnyCounterStore,
        policy: Arc<Policy>,
        skew: i64,
    ) -> bool {
        let Some(rule) = policy.rule_by_id(name.0) else {
            self.unsent.lock().remove(&name);
            return true;
        };
        loop {
            let (steps, count) = self.unsent.lock().take_steps(&name, self.clock.now());
            let charge =
                |op, cost| Charge::new(rule, CounterKind::Usage, name.1.clone(), op, cost, count);
            let mut charges: Vec<_> =
                steps.iter().map(|(op, cost)| on_store_clock(charge(*op, *cost), skew)).collect();
            // With nothing left to send, the node looks at the sum. It shares out the rest in the next outage.
            if steps.is_empty() {
                charges.push(charge(Op::Read, 0));
            }
            let reply =
                counters.apply_boxed(&mut charges, CallOptions::new(OnFailure::FindOut)).await;
            let mut unsent = self.unsent.lock();
            if reply.is_err() {
                unsent.put_back(&name, steps);
                return false;
            }
            if steps.is_empty() && unsent.is_all_sent(&name) {
                self.memory.apply_now(&[charge(Op::Clear, 0)]);
                unsent.remove(&name);
                return true;
            }
        }
    }
}

fn on_store_clock(charge: Charge<'_>, skew: i64) -> Charge<'_> {
    let moved = |at: u64| at.saturating_add_signed(skew);
    let op = match (charge.op, charge.terms.shape) {
        (Op::TAKE_BACK_NEWEST, _) => charge.op,
        // The refund of an earlier hit may have cancelled this one before it was sent. The store then
        // has that earlier hit of the slice in its place.
        (Op::TakeBack(at), Shape::Sliding { slice }) => Op::TakeBack(moved(at) / slice * slice),
        (Op::TakeBack(at), _) => Op::TakeBack(moved(at)),
        (Op::Backdate(at), _) => Op::Backdate(moved(at)),
        (op, _) => op,
    };
    Charge { op, ..charge }
}
