//! The memory store: counters in many small tables, each behind its own lock.

mod budget;
mod shard;

use std::hash::Hasher;
use std::sync::{Arc, Weak};
use std::thread;
use std::time::Duration;

use parking_lot::Mutex;
use siphasher::sip128::{Hasher128, SipHasher13};
use smallvec::{SmallVec, smallvec};
use tidegate_core::units::Size;
use tidegate_core::{Charge, Outcome};

use crate::{Clock, Health};
use budget::Budget;
use shard::{CounterId, Shard};

/// A full shard is about this large, so that growing or sweeping one is a short pause.
const SHARD_BYTES: usize = 1 << 20;
const SWEEP_TICK: Duration = Duration::from_millis(250);
/// Every shard is swept once in this many ticks.
const SWEEP_TICKS: usize = 20;
const SWEEPS_PER_REPORT: usize = 12;

pub(crate) struct MemoryStore {
    shards: Box<[Padded]>,
    /// Keyed at random, so that clients can aim at neither a counter nor a shard.
    hasher: SipHasher13,
    budget: Budget,
    clock: Clock,
}

/// Keeps neighbouring locks out of each other's cache line.
#[derive(Default)]
#[repr(align(128))]
struct Padded(Mutex<Shard>);

impl MemoryStore {
    pub(crate) fn open(cap: usize, clock: Clock) -> Result<Arc<Self>, String> {
        let store = Self::unswept(cap, clock)?;
        let weak = Arc::downgrade(&store);
        let sweeper = thread::Builder::new().name("tidegate-sweeper".into());
        sweeper.spawn(move || keep_sweeping(&weak)).map_err(|error| error.to_string())?;
        Ok(store)
    }

    /// A store that frees expired counters only when it needs their room.
    pub(crate) fn unswept(cap: usize, clock: Clock) -> Result<Arc<Self>, String> {
        let mut secret = [0; 16];
        getrandom::fill(&mut secret).map_err(|error| error.to_string())?;
        let shards = (cap / SHARD_BYTES).next_power_of_two().clamp(16, 1 << 16);
        Ok(Arc::new(Self {
            shards: (0..shards).map(|_| Padded::default()).collect(),
            hasher: SipHasher13::new_with_key(&secret),
            budget: Budget::new(cap),
            clock,
        }))
    }

    #[inline]
    pub(crate) fn apply(&self, charges: &[Charge<'_>]) -> Outcome {
        let [charge] = charges else { return self.apply_several(charges) };
        let id = self.id(charge);
        let mut shard = self.shards[self.shard_of(id)].0.lock();
        let now = self.clock.now();
        Outcome { now, readings: smallvec![shard.charge(id, charge, now, &self.budget)] }
    }

    pub(crate) fn health(&self) -> Health {
        let memory_keys = self.shards.iter().map(|shard| shard.0.lock().len()).sum();
        let (evicted, overflowed) = self.budget.pressure();
        Health { outage: None, memory_bytes: self.budget.used(), memory_keys, evicted, overflowed }
    }

    fn apply_several(&self, charges: &[Charge<'_>]) -> Outcome {
        let ids: SmallVec<[CounterId; 4]> = charges.iter().map(|charge| self.id(charge)).collect();
        // Locks are taken in one order, so that two requests never wait for each other.
        let mut order: SmallVec<[usize; 4]> = ids.iter().map(|id| self.shard_of(*id)).collect();
        order.sort_unstable();
        order.dedup();
        let mut locked: SmallVec<[_; 4]> =
            order.iter().map(|index| self.shards[*index].0.lock()).collect();
        let place = |id| order.partition_point(|index| *index < self.shard_of(id));

        let now = self.clock.now();
        let look =
            |(id, charge): (&CounterId, _)| locked[place(*id)].look(*id, charge, now, &self.budget);
        let outcome = Outcome { now, readings: ids.iter().zip(charges).map(look).collect() };
        if outcome.admits(charges) {
            for (id, charge) in ids.iter().zip(charges) {
                locked[place(*id)].charge(*id, charge, now, &self.budget);
            }
        }
        outcome
    }

    #[inline]
    fn id(&self, charge: &Charge<'_>) -> CounterId {
        let mut hasher = self.hasher;
        hasher.write_u64(charge.rule.id().0);
        hasher.write(charge.key.as_bytes());
        let (hash, rest) = hasher.finish128().as_u64();
        CounterId { hash, rest }
    }

    #[inline]
    fn shard_of(&self, id: CounterId) -> usize {
        id.rest as usize & (self.shards.len() - 1)
    }

    fn sweep(&self, tick: usize) {
        for shard in self.shards.iter().skip(tick % SWEEP_TICKS).step_by(SWEEP_TICKS) {
            shard.0.lock().sweep(self.clock.now(), &self.budget);
        }
    }
}

fn keep_sweeping(store: &Weak<MemoryStore>) {
    let (mut reported, mut next_report) = ((0, 0), 0);
    for tick in 0.. {
        thread::sleep(SWEEP_TICK);
        let Some(store) = store.upgrade() else { return };
        store.sweep(tick);
        let (evicted, overflowed) = store.budget.pressure();
        if (evicted, overflowed) != reported && tick >= next_report {
            tracing::warn!(
                "the memory store is at its cap of {}: it dropped {} little-used counters early, and \
                 charged {} requests to shared counters; raise store.max_memory",
                Size(store.budget.cap()),
                evicted - reported.0,
                overflowed - reported.1,
            );
            (reported, next_report) =
                ((evicted, overflowed), tick + SWEEP_TICKS * SWEEPS_PER_REPORT);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::SystemTime;

    use tidegate_core::Request;

    use super::*;

    #[test]
    fn sweeping_frees_expired_keys_and_their_memory() {
        let policy =
            crate::parse_policy("rule = [{ name = 'r', key = 'attr.k', limit = '5/1m' }]").unwrap();
        let clock = Clock::manual(SystemTime::now());
        let store = MemoryStore::open(1 << 28, clock.clone()).unwrap();
        let sweep_all = || (0..SWEEP_TICKS).for_each(|tick| store.sweep(tick));
        for key in (0..5_000).chain(0..5_000) {
            store.apply(&policy.plan(&Request::new().attr("k", &key.to_string())).unwrap().charges);
            clock.advance(Duration::from_millis(1));
        }
        sweep_all();
        assert_eq!(store.health().memory_keys, 5_000);

        clock.advance(Duration::from_secs(60));
        sweep_all();
        assert_eq!((store.health().memory_keys, store.health().memory_bytes), (0, 0));
    }
}
