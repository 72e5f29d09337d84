//! `on_outage`: deciding what Redis does not.

use tidegate_core::charge::{Charge, CounterKind, Op, StoreReply};
use tidegate_core::counter::Reading;
use tidegate_core::policy::OnOutage;
use tokio::time::Instant;

use super::RedisStore;
use super::layout::Place;
use crate::memory::MemoryStore;

impl RedisStore {
    /// Applies the charges in the node's memory, each with the node's share of its limit.
    pub(super) fn apply_locally(
        &self,
        charges: &mut [Charge<'_>],
        places: &[Place],
        memory: &MemoryStore,
    ) -> StoreReply {
        let (nodes, local_now) = (self.fleet_size(), self.shared.time.local(Instant::now()));
        // Readings that stand in for the memory's, each with the time at which it holds.
        let mut instead: Vec<(usize, Reading, u64)> = Vec::new();
        for (index, (charge, place)) in charges.iter_mut().zip(places).enumerate() {
            let gates = charge.op.gates() && charge.cost > 0;
            match charge.rule.on_outage() {
                _ if charge.kind != CounterKind::Usage => {}
                OnOutage::Allow => charge.op = Op::Read,
                OnOutage::Deny if gates => {
                    instead.push((index, Reading { unavailable: true, ..Reading::default() }, 0))
                }
                _ => match self.refusals.known(charge, place, local_now).filter(|_| gates) {
                    Some((reading, now)) => instead.push((index, reading, now)),
                    None => charge.terms = charge.terms.share(nodes, charge.cost),
                },
            }
        }
        if !instead.is_empty() {
            charges.iter_mut().for_each(|charge| charge.op = charge.op.unrecorded());
        }
        let mut outcome = memory.apply(charges);
        for (index, reading, now) in instead {
            // No ban may rest on it.
            outcome.readings[index] = Reading { shared: true, ..reading.moved(now, outcome.now) };
        }
        outcome.readings.iter_mut().for_each(|reading| reading.in_memory = true);
        outcome
    }
}
