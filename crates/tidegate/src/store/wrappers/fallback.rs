//! `on_outage`: deciding what the shared store does not.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use tidegate_core::charge::{Charge, CounterKind, Op, StoreReply};
use tidegate_core::counter::Reading;
use tidegate_core::policy::OnOutage;
use tokio::time::Instant;

use super::refusals::Refusals;
use crate::store::counters::{CallOptions, CounterStore, Unavailable};
use crate::store::memory::MemoryStore;

/// Applies charges in the node's memory when the store inside does not answer. Each gets the
/// node's share of its limit. It also settles what was reserved there.
pub(crate) struct Fallback<S> {
    pub inner: S,
    pub memory: Arc<MemoryStore>,
    /// A key that the store refused a moment ago stays refused.
    pub refusals: Arc<Refusals>,
    /// How many nodes share each limit.
    pub fleet_size: Arc<AtomicU64>,
}

impl<S: CounterStore> CounterStore for Fallback<S> {
    /// Either all of `charges` are `in_memory`, or none is.
    async fn apply(
        &self,
        charges: &mut [Charge<'_>],
        options: CallOptions,
    ) -> Result<StoreReply, Unavailable> {
        if !charges[0].in_memory {
            let reply = self.inner.apply(charges, options).await;
            if reply.is_ok() || !options.may_fall_back {
                return reply;
            }
        }
        Ok(self.apply_in_memory(charges))
    }
}

impl<S> Fallback<S> {
    fn apply_in_memory(&self, charges: &mut [Charge<'_>]) -> StoreReply {
        let nodes = self.fleet_size.load(Relaxed);
        // Readings that refuse whatever the memory says, each with its index and the time when it was true.
        let mut refusing: Vec<(usize, Reading, u64)> = Vec::new();
        // The indexes of the charges that get less than their whole limit.
        let mut reduced = Vec::new();
        for (index, charge) in charges.iter_mut().enumerate() {
            let can_refuse = charge.op.gates() && charge.cost > 0;
            match charge.rule.on_outage() {
                _ if charge.kind != CounterKind::Usage => {}
                OnOutage::Allow => charge.op = Op::Read,
                OnOutage::Deny if can_refuse => {
                    refusing.push((index, Reading { unavailable: true, ..Reading::default() }, 0));
                }
                _ => match self
                    .refusals
                    .still_refusing(charge, Instant::now())
                    .filter(|_| can_refuse)
                {
                    Some((reading, now)) => refusing.push((index, reading, now)),
                    None => {
                        let share = charge.terms.share(nodes, charge.cost);
                        if (share.capacity, share.count)
                            != (charge.terms.capacity, charge.terms.count)
                        {
                            reduced.push(index);
                        }
                        charge.terms = share;
                    }
                },
            }
        }
        if !refusing.is_empty() {
            for charge in charges.iter_mut() {
                charge.op = charge.op.unrecorded();
            }
        }

        let mut reply = self.memory.apply_now(charges);
        for index in reduced {
            // A client that has used one node's share has not used its limit, and earns no ban.
            reply.readings[index].shared = true;
        }
        for (index, reading, now) in refusing {
            // Marked as shared, so that no ban rests on it.
            reply.readings[index] = Reading { shared: true, ..reading.moved(now, reply.now) };
        }
        for reading in &mut reply.readings {
            reading.in_memory = true;
        }
        reply
    }
}
