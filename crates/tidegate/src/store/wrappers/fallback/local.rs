//! Counting in the node's memory, with a share of each limit.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use tidegate_core::charge::{Charge, CounterKind, Op, StoreReply};
use tidegate_core::counter::Reading;
use tidegate_core::policy::OnOutage;

use super::last_seen::LastSeen;
use super::unsent::UnsentUsage;
use crate::clock::Clock;
use crate::store::memory::MemoryStore;

/// The longest wait that a client is told of when only its share is used up, in milliseconds. The
/// shared store may be back at any moment.
const WAIT_FOR_STORE: u64 = 5_000;

/// What a node counts with while the shared store does not answer.
pub(crate) struct LocalCounting {
    pub(super) memory: Arc<MemoryStore>,
    /// How many nodes share each limit.
    fleet_size: Arc<AtomicU64>,
    last_seen: LastSeen,
    pub(super) unsent: UnsentUsage,
    pub(super) clock: Clock,
}

/// How one charge is decided.
enum Allowance {
    /// By the node's memory, under the charge's own terms.
    Whole,
    /// By the node's memory, under less than that. So much of the limit would be left without the node's own hits.
    Share { left: u64 },
    /// It passes, and the node's memory does not count it.
    Unlimited,
    /// It is refused with this reading.
    Refused(Reading),
}

impl LocalCounting {
    /// What it keeps besides `memory` is in proportion to `max_memory`.
    pub(crate) fn new(
        memory: Arc<MemoryStore>,
        fleet_size: Arc<AtomicU64>,
        max_memory: usize,
        clock: Clock,
    ) -> Self {
        let (last_seen, unsent) = (LastSeen::new(max_memory), UnsentUsage::new(max_memory));
        Self { memory, fleet_size, last_seen, unsent, clock }
    }

    /// How many counters have usage that the shared store has yet to get.
    pub(crate) fn unsent_counters(&self) -> usize {
        self.unsent.len()
    }

    /// How many hits the shared store will never get, because too many counters had unsent usage.
    pub(crate) fn lost_hits(&self) -> u64 {
        self.unsent.lost_hits()
    }

    /// Remembers the usage that the shared store has shown in `reply`.
    #[inline]
    pub(super) fn note_reply(&self, charges: &[Charge<'_>], reply: &StoreReply) {
        self.last_seen.note(charges, reply, &self.clock);
    }

    /// Whether `charges` refund the newest hits, and those may be ones that were counted here.
    #[inline]
    pub(super) fn has_hits_to_refund(&self, charges: &[Charge<'_>]) -> bool {
        self.unsent.len() > 0
            && charges.iter().any(|charge| {
                charge.op == Op::TAKE_BACK_NEWEST && self.unsent.lock().has_usage_of(charge)
            })
    }

    /// Applies `charges` as `on_outage` says, and keeps their usage for the shared store.
    pub(super) fn apply(&self, charges: &mut [Charge<'_>]) -> StoreReply {
        // The lock keeps a counter from being cleared between the two places that count a hit.
        let mut unsent = self.unsent.lock();
        let now = self.clock.now();
        let whole_terms: Vec<_> = charges.iter().map(|charge| charge.terms).collect();
        let allowances: Vec<_> = charges.iter_mut().map(|charge| self.allow(charge, now)).collect();
        if allowances.iter().any(|allowance| matches!(allowance, Allowance::Refused(_))) {
            for charge in charges.iter_mut() {
                charge.op = charge.op.unrecorded();
            }
        }
        let counted = charges.iter().zip(&allowances).map(|(charge, allowance)| match allowance {
            Allowance::Unlimited => Charge { op: Op::Read, ..charge.clone() },
            _ => charge.clone(),
        });
        let mut reply = self.memory.apply_now(&counted.collect::<Vec<_>>());

        for ((charge, reading), allowance) in
            charges.iter().zip(&mut reply.readings).zip(allowances)
        {
            match allowance {
                Allowance::Whole => {}
                Allowance::Share { left } => {
                    // A client that has used one node's share has not used its limit, and earns no ban.
                    reading.shared = true;
                    if !charge.fits(reading) && reading.used + charge.cost <= left {
                        reading.ends = reading.ends.min(reply.now + WAIT_FOR_STORE);
                    }
                }
                Allowance::Unlimited => reading.used = 0,
                Allowance::Refused(refusing) => *reading = Reading { shared: true, ..refusing },
            }
            reading.in_memory = true;
        }
        if reply.admits(charges) {
            for (index, terms) in whole_terms.iter().enumerate() {
                if let Some(change) = reply.settled_change(charges, index) {
                    unsent.note(&charges[index], terms, change, reply.now);
                }
            }
        }
        reply
    }

    /// Works out how `charge` is decided, and gives it the terms for that.
    fn allow(&self, charge: &mut Charge<'_>, now: u64) -> Allowance {
        let can_refuse = charge.op.gates() && charge.cost > 0;
        let whole = charge.terms;
        match charge.rule.on_outage() {
            _ if charge.kind != CounterKind::Usage => return Allowance::Whole,
            OnOutage::Allow => {
                if charge.wanted() > whole.capacity {
                    charge.op = Op::Read;
                }
                return Allowance::Unlimited;
            }
            OnOutage::Deny if can_refuse => {
                return Allowance::Refused(Reading { unavailable: true, ..Reading::default() });
            }
            // It refuses nobody, and what does not fit a share would be lost.
            _ if charge.op == Op::Try => return Allowance::Whole,
            _ => {}
        }
        let nodes = self.fleet_size.load(Relaxed);
        let can_fit = (1..=whole.capacity).contains(&charge.wanted());
        let seen = can_fit.then(|| self.last_seen.get(charge, now)).flatten().unwrap_or_default();
        let left = whole.capacity.saturating_sub(seen.used);
        // Other nodes may have admitted the client's last hits since this one saw it.
        let may_be_spent = seen.uses_other_nodes && left <= seen.used;
        // A share of a few tries would lock out someone who mistypes a password.
        let nodes = if charge.rule.counts_failures() && !may_be_spent { 1 } else { nodes };
        let share = match if may_be_spent { left / nodes } else { left.div_ceil(nodes) } {
            0 => 0,
            // A cost that fits what is left fits the share too.
            share => share.max(charge.cost.min(left)),
        };
        if can_refuse && can_fit && share < charge.cost {
            let ends = if left < charge.cost { seen.falls_at } else { now + WAIT_FOR_STORE };
            let used = seen.used.max(whole.capacity + 1 - charge.cost);
            return Allowance::Refused(Reading { used, stamp: now, ends, ..Reading::default() });
        }
        charge.terms = whole.share(nodes, share);
        if (share, charge.terms.count) == (whole.capacity, whole.count) {
            Allowance::Whole
        } else {
            Allowance::Share { left }
        }
    }
}
