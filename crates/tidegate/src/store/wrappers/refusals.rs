//! The refusals that a node remembers for a moment.

use std::hash::BuildHasher;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use hashbrown::{DefaultHashBuilder, HashTable};
use parking_lot::{Mutex, MutexGuard};
use tidegate_core::charge::{Charge, CounterKind, Op, StoreReply};
use tidegate_core::counter::{Reading, Terms};
use tidegate_core::key::Key;
use tidegate_core::policy::RuleId;
use tokio::time::Instant;

use crate::clock::Clock;

/// How a refusal by a rule is reused. Its time bounds how late another node's change is seen.
const LIMITED: Reuse = Reuse { micros: 250_000, exact_answers: 8 };
/// How the waits of a banned client are reused. The ban refuses it in any case.
const BANNED: Reuse = Reuse { micros: 750_000, exact_answers: 4 };
const TABLES: usize = 16;
const MOST_PER_TABLE: usize = 4_096;

/// Recent refusals, by counter. Times are microseconds on the node's own clock, unless their
/// names say that they are the store's.
pub(crate) struct Refusals {
    tables: [Mutex<HashTable<Entry>>; TABLES],
    /// From this time no entry may be reused, so no table need be locked.
    all_stale: AtomicU64,
    hasher: DefaultHashBuilder,
    clock: Clock,
    origin: Instant,
}

/// For how long an answer of the store is reused, and for which requests.
struct Reuse {
    micros: u64,
    /// A request that differs from the remembered one is surely refused too, but may have a longer
    /// wait under another rule. So this many are still put to the store; more are a flood.
    exact_answers: u8,
}

struct Entry {
    hash: u64,
    about: About,
    /// When the store was asked.
    sent: u64,
    /// From this time the store must be asked again.
    stale: u64,
    /// A hash of all the charges of the request that the store last answered.
    request: u64,
    exact_answers_left: u8,
}

enum About {
    Counter(Refusal),
    /// The client whose ban has this hash of its subject. The refusals of its counters are entries of their own.
    BannedClient(u64),
}

/// What the store said of one counter that refused.
struct Refusal {
    rule: RuleId,
    key: Key,
    terms: Terms,
    cost: u64,
    reading: Reading,
    store_now: u64,
    received: u64,
    /// If false, it tells only how long a banned client must wait, and refuses nobody.
    can_refuse: bool,
}

impl Refusals {
    pub(crate) fn new(clock: Clock) -> Self {
        Self {
            tables: Default::default(),
            all_stale: AtomicU64::new(0),
            hasher: DefaultHashBuilder::default(),
            clock,
            origin: Instant::now(),
        }
    }

    /// Returns a reply for `charges`, if the store need not be asked.
    #[inline]
    pub(super) fn recall(
        &self,
        charges: &[Charge<'_>],
        banned_client: Option<u64>,
        now: u64,
    ) -> Option<StoreReply> {
        match banned_client {
            Some(client) => self.recall_for_banned(charges, client, now),
            None if now < self.all_stale.load(Relaxed) => self.recall_refusal(charges, now),
            None => None,
        }
    }

    /// Keeps the refusals in a `reply` that was asked for at `sent`, or forgets those that it has overtaken.
    pub(super) fn learn(
        &self,
        charges: &[Charge<'_>],
        reply: &StoreReply,
        banned_client: Option<u64>,
        sent: u64,
    ) {
        let is_admitted = reply.admits(charges);
        if !is_admitted {
            self.remember(charges, reply, sent, banned_client.is_some());
        }
        let may_be_reused = sent < self.all_stale.load(Relaxed) + 2 * BANNED.micros;
        if (is_admitted || banned_client.is_some()) && may_be_reused {
            for (charge, reading) in charges.iter().zip(&reply.readings) {
                let has_changed = charge.cost > 0 || charge.op == Op::Clear;
                if has_changed && !reading.in_memory && charge.fits(reading) {
                    self.forget(charge);
                }
            }
        }
        if let Some(client) = banned_client
            && let Ok(mut entry) =
                self.table(client).find_entry(client, |entry| entry.is_about_banned(client))
        {
            // Readings from an outage are not kept, so there is nothing to answer from.
            if reply.readings.iter().any(|reading| reading.in_memory) {
                entry.remove();
            } else {
                entry.get_mut().request = self.fingerprint(charges);
            }
        }
    }

    fn recall_refusal(&self, charges: &[Charge<'_>], now: u64) -> Option<StoreReply> {
        let mut reply = None;
        let mut request = None;
        let mut is_enough = false;
        for (index, charge) in charges.iter().enumerate().filter(|(_, charge)| charge.op.gates()) {
            self.with_refusal_of(charge, |entry| {
                let refusal =
                    entry.refusal().filter(|refusal| refusal.can_refuse && entry.is_fresh(now))?;
                refusal.write_to(reply.get_or_insert_with(|| blank_reply(charges)), index, now);
                is_enough |=
                    entry.answers(*request.get_or_insert_with(|| self.fingerprint(charges)));
                Some(())
            });
        }
        reply.filter(|_| is_enough)
    }

    fn recall_for_banned(
        &self,
        charges: &[Charge<'_>],
        client: u64,
        now: u64,
    ) -> Option<StoreReply> {
        let request = self.fingerprint(charges);
        let mut table = self.table(client);
        match table
            .find_mut(client, |entry| entry.is_about_banned(client))
            .filter(|entry| entry.is_fresh(now))
        {
            Some(entry) => entry.answers(request).then_some(())?,
            None => {
                let entry = Entry {
                    hash: client,
                    about: About::BannedClient(client),
                    sent: now,
                    stale: now + BANNED.micros,
                    request: 0,
                    exact_answers_left: BANNED.exact_answers - 1,
                };
                replace(&mut table, entry, |other| other.is_about_banned(client));
                return None;
            }
        }
        drop(table);

        let mut reply = blank_reply(charges);
        for (index, charge) in charges.iter().enumerate() {
            self.with_refusal_of(charge, |entry| {
                // The answers of the last period serve until those of this one have come.
                let is_recent = now < entry.sent + 2 * BANNED.micros;
                entry
                    .refusal()
                    .filter(|_| is_recent)
                    .map(|refusal| refusal.write_to(&mut reply, index, now))
            });
        }
        Some(reply)
    }

    fn remember(&self, charges: &[Charge<'_>], reply: &StoreReply, sent: u64, is_banned: bool) {
        let received = self.micros(Instant::now());
        let request = self.fingerprint(charges);
        for (index, (charge, reading)) in charges.iter().zip(&reply.readings).enumerate() {
            // What is in flight may be given back at once. And a ban must rest on a fresh reading,
            // or one that was just lifted would start again.
            let can_refuse = !charge.rule.is_provisional()
                && !charge.rule.bans()
                && reply.settled(charges, index) == reading.used;
            if charge.kind != CounterKind::Usage
                || reading.in_memory
                || charge.fits(reading)
                || !(can_refuse || is_banned)
            {
                continue;
            }
            // The store's time is cut to milliseconds, so the wait may be up to one shorter.
            let fits_at = charge.terms.fits_at(reading, charge.cost);
            let wait = fits_at.map_or(u64::MAX, |at| at.saturating_sub(reply.now + 1));
            let over = sent.saturating_add(wait.saturating_mul(1000));
            let refusal = Refusal {
                rule: charge.rule.id(),
                key: charge.key.clone(),
                terms: charge.terms,
                cost: charge.cost,
                reading: *reading,
                store_now: reply.now,
                received,
                can_refuse,
            };
            let mut entry = Entry {
                hash: self.hash_of(charge),
                about: About::Counter(refusal),
                sent,
                stale: over.min(sent + LIMITED.micros),
                request,
                exact_answers_left: LIMITED.exact_answers,
            };

            let mut table = self.table(entry.hash);
            // An exact answer does not renew the allowance of exact answers.
            if let Some(earlier) =
                table.find(entry.hash, |other| other.is_about(charge) && sent < other.stale)
            {
                entry.stale = entry.stale.min(earlier.stale);
                entry.exact_answers_left = earlier.exact_answers_left;
            }
            self.all_stale.fetch_max(entry.stale, Relaxed);
            replace(&mut table, entry, |other| other.is_about(charge));
        }
    }

    fn forget(&self, charge: &Charge<'_>) {
        let hash = self.hash_of(charge);
        if let Ok(entry) = self.table(hash).find_entry(hash, |entry| entry.is_about(charge)) {
            entry.remove();
        }
    }

    /// Calls `read` with the entry of the charge's counter, if its refusal covers the charge.
    #[inline]
    fn with_refusal_of<T>(
        &self,
        charge: &Charge<'_>,
        read: impl FnOnce(&mut Entry) -> Option<T>,
    ) -> Option<T> {
        let hash = self.hash_of(charge);
        let mut table = self.table(hash);
        let entry = table.find_mut(hash, |entry| entry.is_about(charge))?;
        entry
            .refusal()
            .filter(|refusal| charge.cost >= refusal.cost && charge.terms == refusal.terms)?;
        read(entry)
    }

    /// A table itself goes by the lowest and the highest bits of a hash.
    #[inline]
    fn table(&self, hash: u64) -> MutexGuard<'_, HashTable<Entry>> {
        self.tables[(hash >> 32) as usize % TABLES].lock()
    }

    #[inline]
    fn hash_of(&self, charge: &Charge<'_>) -> u64 {
        self.hasher.hash_one((charge.rule.id(), charge.key.as_bytes()))
    }

    #[inline]
    fn fingerprint(&self, charges: &[Charge<'_>]) -> u64 {
        charges.iter().fold(0, |sum, charge| {
            self.hasher.hash_one((
                sum,
                charge.tag(),
                charge.key.as_bytes(),
                charge.cost,
                charge.terms.count,
            ))
        })
    }

    /// The node's own time at `instant`. A manual clock stands in for that too, and gives its present time.
    #[inline]
    pub(super) fn micros(&self, instant: Instant) -> u64 {
        let since_origin = || instant.duration_since(self.origin).as_micros() as u64;
        self.clock.manual_now().map_or_else(since_origin, |now| now * 1000)
    }
}

impl Entry {
    #[inline]
    fn refusal(&self) -> Option<&Refusal> {
        match &self.about {
            About::Counter(refusal) => Some(refusal),
            About::BannedClient(_) => None,
        }
    }

    #[inline]
    fn is_about(&self, charge: &Charge<'_>) -> bool {
        charge.kind == CounterKind::Usage
            && self.refusal().is_some_and(|refusal| {
                refusal.rule == charge.rule.id() && refusal.key == charge.key
            })
    }

    fn is_about_banned(&self, client: u64) -> bool {
        matches!(self.about, About::BannedClient(own) if own == client)
    }

    #[inline]
    fn is_fresh(&self, now: u64) -> bool {
        (self.sent..self.stale).contains(&now)
    }

    /// Whether the entry may answer `request`. If not, that uses up one of its exact answers.
    #[inline]
    fn answers(&mut self, request: u64) -> bool {
        let answers = self.request == request || self.exact_answers_left == 0;
        self.exact_answers_left -= u8::from(!answers);
        answers
    }
}

impl Refusal {
    #[inline]
    fn store_time(&self, now: u64) -> u64 {
        self.store_now + now.saturating_sub(self.received) / 1000
    }

    /// Puts the reading at `index` of `reply`. The first one also gives the reply its time.
    #[inline]
    fn write_to(&self, reply: &mut StoreReply, index: usize, now: u64) {
        if reply.now == 0 {
            reply.now = self.store_time(now);
        }
        // Marked as shared, so that no throttle rests on it: one that was just lifted would start again.
        reply.readings[index] = Reading { shared: true, ..self.reading };
    }
}

/// A reply in which every counter is empty. A refusal shows only the rules that refuse, so the other
/// readings do not matter.
#[inline]
pub(super) fn blank_reply(charges: &[Charge<'_>]) -> StoreReply {
    let mut reply = StoreReply::default();
    for _ in charges {
        reply.readings.push(Reading::default());
    }
    reply
}

/// Stores `entry` in place of the one that `is_same`. A full table starts afresh.
fn replace(table: &mut HashTable<Entry>, entry: Entry, is_same: impl Fn(&Entry) -> bool) {
    if table.len() >= MOST_PER_TABLE {
        table.clear();
    }
    table.entry(entry.hash, is_same, |other| other.hash).insert(entry);
}
