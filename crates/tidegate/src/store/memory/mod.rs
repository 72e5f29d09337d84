//! The memory store: counters in many small tables, each behind its own lock.

mod budget;
mod entry;
mod eviction;
mod journal;
mod shard;

use parking_lot::Mutex;
use siphasher::sip128::SipHasher13;
use smallvec::SmallVec;
use tidegate_core::charge::{Charge, StoreReply};
use tidegate_core::counter::Reading;
use tidegate_core::key::Key;

use super::counters::{CallOptions, CounterStore, Unavailable};
use super::error::StoreError;
use super::state_folder::{SecretName, StateFolder, Write};
use crate::clock::Clock;
use budget::Budget;
use entry::{CounterId, Entry, KeyDigest};
pub(crate) use journal::Extent;
use shard::Shard;

/// A full shard is about this large, so that growing or sweeping one is a short pause.
const SHARD_BYTES: usize = 1 << 20;
pub(crate) const SWEEP_TICKS: usize = 20;

pub(crate) struct MemoryStore {
    shards: Box<[Padded]>,
    /// Keyed at random, so that clients can aim at neither a counter nor a shard.
    hasher: SipHasher13,
    budget: Budget,
    clock: Clock,
    /// Is locked from encoding counters until they are queued, so that they reach the disk in order.
    saving: Mutex<()>,
}

/// How full a [`MemoryStore`] is.
pub(crate) struct MemoryUsage {
    pub bytes: usize,
    pub counters: usize,
    /// How many counters were dropped early, to stay under the cap.
    pub evicted: u64,
    /// How many charges went to shared counters, because none could be dropped.
    pub overflowed: u64,
}

/// Keeps neighbouring locks out of each other's cache line.
#[repr(align(128))]
struct Padded(Mutex<Shard>);

impl MemoryStore {
    pub(crate) fn new(cap: usize, clock: Clock) -> Result<Self, StoreError> {
        // The first reading calibrates the clock, which no request should wait for.
        clock.now();
        let mut secret = [0; 16];
        getrandom::fill(&mut secret)?;
        // Nobody waits through a pause on a manual clock, and fewer shards stay in the cache.
        let has_real_clock = clock.manual_now().is_none();
        let most = if has_real_clock { 1 << 16 } else { 64 };
        let shards = (cap / SHARD_BYTES).next_power_of_two().clamp(16, most);
        Ok(Self {
            shards: (0..shards).map(|_| Padded(Shard::new(has_real_clock).into())).collect(),
            hasher: SipHasher13::new_with_key(&secret),
            budget: Budget::new(cap),
            clock,
            saving: Mutex::default(),
        })
    }

    /// Queues counters to be written to `folder`. The future ends when they are on disk, and need not be polled.
    pub(crate) fn save(
        &self,
        folder: &StateFolder,
        extent: Extent,
    ) -> impl Future<Output = Result<(), StoreError>> + use<> {
        let _in_order = self.saving.lock();
        let pieces = self
            .shards
            .iter()
            .enumerate()
            .filter_map(|(number, shard)| shard.0.lock().save(number, extent));
        let forget = (extent != Extent::Changes).then_some(Write::ForgetCounters);
        folder.write(forget.into_iter().chain(pieces.map(Write::Counters)).collect())
    }

    /// Queues the changes to the counters of `key` to be written to `folder`.
    pub(crate) fn save_key(&self, folder: &StateFolder, key: &Key) {
        let _in_order = self.saving.lock();
        let number = self.shard_of(CounterId::new(self.digest(key), 0));
        let piece = self.shards[number].0.lock().save(number, Extent::Changes);
        drop(folder.write(piece.into_iter().map(Write::Counters).collect()));
    }

    /// Takes on the counters in `folder`, and from then on keeps track of which ones change.
    pub(crate) fn restore(&mut self, folder: &StateFolder) -> Result<(), StoreError> {
        let secret = folder.secret(SecretName::Counters)?;
        self.hasher = SipHasher13::new_with_key(&secret.as_chunks().0[0]);
        let now = self.clock.now();
        folder.read_counters(|saved| {
            let entry = Entry::from(saved);
            self.shards[self.shard_of(entry.id)].0.lock().restore(entry, now, &self.budget);
        })?;
        for shard in &mut self.shards {
            shard.0.get_mut().journal.is_kept = true;
        }
        // What a graceful stop has saved besides would be outdated after a crash. And the number of
        // shards may have changed.
        drop(self.save(folder, Extent::Durable));
        Ok(())
    }

    /// Applies `charges` atomically. It is [`CounterStore::apply`] for a store that never waits or fails.
    pub(crate) fn apply_now(&self, charges: &[Charge<'_>]) -> StoreReply {
        let mut reply = StoreReply::default();
        self.apply_into(charges, &mut reply);
        reply
    }

    /// Like [`apply_now`](Self::apply_now), but it fills an empty `reply` in place, which saves moving it.
    pub(crate) fn apply_into(&self, charges: &[Charge<'_>], reply: &mut StoreReply) {
        match charges {
            [] => {}
            [charge] => {
                let (reading, now) = self.apply_one(self.digest(&charge.key), charge);
                reply.now = now;
                reply.readings.push(reading);
            }
            _ => *reply = self.apply_several(charges),
        }
    }

    /// Applies one charge, whose key has this `digest`. Returns its reading and the time.
    #[inline(always)]
    pub(crate) fn apply_one(&self, digest: KeyDigest, charge: &Charge<'_>) -> (Reading, u64) {
        let id = CounterId::new(digest, charge.tag());
        let mut shard = self.shards[self.shard_of(id)].0.lock();
        shard.prefetch(id);
        let now = self.clock.now();
        (shard.apply(id, charge, now, &self.budget), now)
    }

    /// How full the store is.
    pub(crate) fn usage(&self) -> MemoryUsage {
        let counters = self.shards.iter().map(|shard| shard.0.lock().len()).sum();
        let (evicted, overflowed) = self.budget.pressure();
        MemoryUsage { bytes: self.budget.used(), counters, evicted, overflowed }
    }

    #[inline(never)]
    fn apply_several(&self, charges: &[Charge<'_>]) -> StoreReply {
        let mut ids = SmallVec::<CounterId, 4>::new();
        let mut digest = (0, 0);
        for (index, charge) in charges.iter().enumerate() {
            if index == 0 || charge.key != charges[index - 1].key {
                digest = self.digest(&charge.key);
            }
            ids.push(CounterId::new(digest, charge.tag()));
        }
        // Locks are taken in one order, so that two requests never wait for each other.
        let mut order: SmallVec<usize, 4> = ids.iter().map(|id| self.shard_of(*id)).collect();
        order.sort_unstable();
        order.dedup();
        let mut locked: SmallVec<_, 4> =
            order.iter().map(|index| self.shards[*index].0.lock()).collect();
        let place = |id| order.partition_point(|index| *index < self.shard_of(id));

        let now = self.clock.now();
        let look =
            |(id, charge): (&CounterId, _)| locked[place(*id)].look(*id, charge, now, &self.budget);
        let reply = StoreReply { now, readings: ids.iter().zip(charges).map(look).collect() };
        if reply.admits(charges) {
            for (id, charge) in ids.iter().zip(charges) {
                locked[place(*id)].apply(*id, charge, now, &self.budget);
            }
        }
        reply
    }

    #[inline(always)]
    pub(crate) fn digest(&self, key: &Key) -> KeyDigest {
        self.hasher.hash(key.as_bytes()).as_u64()
    }

    #[inline]
    fn shard_of(&self, id: CounterId) -> usize {
        id.rest as usize & (self.shards.len() - 1)
    }

    /// Frees the expired counters of some shards: of each, once in `SWEEP_TICKS` calls.
    pub(crate) fn sweep(&self, tick: usize) {
        for shard in self.shards_of(tick) {
            shard.0.lock().sweep(self.clock.now(), &self.budget);
        }
        self.budget.report(tick);
    }

    /// Frees the counters that are dated ahead, in the same shards as [`sweep`](Self::sweep).
    pub(crate) fn drop_dated_ahead(&self, tick: usize) {
        for shard in self.shards_of(tick) {
            shard.0.lock().drop_dated_ahead(self.clock.now(), &self.budget);
        }
    }

    fn shards_of(&self, tick: usize) -> impl Iterator<Item = &Padded> {
        self.shards.iter().skip(tick % SWEEP_TICKS).step_by(SWEEP_TICKS)
    }
}

impl CounterStore for MemoryStore {
    async fn apply(
        &self,
        charges: &mut [Charge<'_>],
        _: CallOptions<'_>,
    ) -> Result<StoreReply, Unavailable> {
        Ok(self.apply_now(charges))
    }
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, SystemTime};

    use tidegate_core::charge::{CounterKind, Op};

    use super::*;

    #[test]
    fn other_keys_do_not_change_what_a_key_reads_after_the_clock_steps_back() {
        let policy =
            crate::parse_policy("rule = [{ name = 'r', key = 'attr.k', limit = '5/1m' }]").unwrap();
        let start = SystemTime::now();
        let clock = Clock::manual(start);
        let store = MemoryStore::new(1 << 24, clock.clone()).unwrap();
        let used_before_charge = |key: u32| {
            let rule = &policy.rules()[0];
            let key = rule.key().key(&[key.to_string()], None).unwrap();
            store
                .apply_now(&[Charge::new(rule, CounterKind::Usage, key, Op::Charge, 1, 5)])
                .readings[0]
                .used
        };

        assert_eq!(used_before_charge(0), 0);
        clock.advance(Duration::from_secs(61));
        // These make every table grow.
        assert!((1..2_000).all(|key| used_before_charge(key) == 0));
        clock.set(start);
        assert_eq!(used_before_charge(0), 1);
    }

    #[test]
    fn expired_counters_do_not_take_the_room_that_a_swept_shard_needs() {
        let policy =
            crate::parse_policy("rule = [{ name = 'r', key = 'attr.k', limit = '1/1m' }]").unwrap();
        let rule = &policy.rules()[0];
        for tick in 0..16 {
            let clock = Clock::manual(SystemTime::now());
            let mut store = MemoryStore::new(1 << 20, clock.clone()).unwrap();
            store.hasher = SipHasher13::new_with_keys(tick as u64, 0);
            let flood = |keys: std::ops::Range<u32>| {
                for key in keys {
                    let key = rule.key().key(&[key.to_string()], None).unwrap();
                    store.apply_now(&[Charge::new(
                        rule,
                        CounterKind::Usage,
                        key,
                        Op::Charge,
                        1,
                        1,
                    )]);
                }
                store.usage().overflowed
            };
            let overflowed = flood(0..16_000);
            assert!(overflowed > 0);
            clock.advance(Duration::from_secs(200));
            store.sweep(tick);
            assert_eq!(flood(16_000..21_000), overflowed, "after sweep {tick}");
        }
    }

    #[test]
    fn sweeping_frees_expired_keys_and_their_memory() {
        let policy =
            crate::parse_policy("rule = [{ name = 'r', key = 'attr.k', limit = '5/1m' }]").unwrap();
        let clock = Clock::manual(SystemTime::now());
        let store = MemoryStore::new(1 << 28, clock.clone()).unwrap();
        let sweep_all = || (0..SWEEP_TICKS).for_each(|tick| store.sweep(tick));
        for key in (0..5_000).chain(0..5_000) {
            let rule = &policy.rules()[0];
            store.apply_now(&[Charge::new(
                rule,
                CounterKind::Usage,
                rule.key().key(&[key.to_string()], None).unwrap(),
                Op::Charge,
                1,
                5,
            )]);
            clock.advance(Duration::from_millis(1));
        }
        sweep_all();
        assert_eq!(store.usage().counters, 5_000);

        clock.advance(Duration::from_secs(60));
        sweep_all();
        assert_eq!((store.usage().counters, store.usage().bytes), (0, 0));
    }
}
