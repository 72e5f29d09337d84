//! The usage that a node has counted by itself, until the shared store has it too.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Bound::{Excluded, Unbounded};
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use hashbrown::HashMap;
use parking_lot::{Mutex, MutexGuard};
use tidegate_core::charge::{Charge, Op, SettledChange};
use tidegate_core::counter::{Counter, Terms};
use tidegate_core::key::Key;
use tokio::sync::Notify;

/// A rule may have one counter with unsent usage for so many bytes of `max_memory`. It takes about a
/// quarter of them.
const BYTES_PER_COUNTER: usize = 1_024;
/// A counter's hits are sent as at most this many amounts, since Redis may search a log for each.
const MOST_AMOUNTS: usize = 24;
/// How many steps are sent at once.
const STEPS_AT_ONCE: usize = 32;
/// How many steps a counter may have waiting. Further refunds are lost.
const MOST_STEPS: usize = 1_024;

/// The id of a counter's rule, and its key.
pub(super) type CounterName = (u64, Key);
/// An operation for the shared store, and its cost. Its time is on the node's clock.
pub(super) type Step = (Op, u64);

/// The counters that have usage which the shared store lacks.
pub(super) struct UnsentUsage {
    counters: Mutex<Counters>,
    len: AtomicUsize,
    lost_hits: AtomicU64,
    most_per_rule: usize,
    added: Notify,
}

/// [`UnsentUsage`] while it is locked.
pub(super) struct Locked<'u> {
    counters: MutexGuard<'u, Counters>,
    usage: &'u UnsentUsage,
}

#[derive(Default)]
struct Counters {
    by_name: BTreeMap<CounterName, Unsent>,
    count_by_rule: HashMap<u64, usize>,
    /// The counter whose turn it was last.
    last_turn: Option<CounterName>,
}

/// What the shared store lacks of one counter: first `steps`, then `hits`.
struct Unsent {
    /// Those of the whole limit.
    terms: Terms,
    steps: VecDeque<Step>,
    hits: Counter,
    /// When all of it has stopped counting.
    expires: u64,
    is_being_sent: bool,
}

impl UnsentUsage {
    pub(super) fn new(max_memory: usize) -> Self {
        Self {
            counters: Mutex::default(),
            len: 0.into(),
            lost_hits: 0.into(),
            most_per_rule: max_memory / BYTES_PER_COUNTER,
            added: Notify::new(),
        }
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.len.load(Relaxed)
    }

    pub(super) fn lost_hits(&self) -> u64 {
        self.lost_hits.load(Relaxed)
    }

    pub(super) fn lock(&self) -> Locked<'_> {
        Locked { counters: self.counters.lock(), usage: self }
    }

    pub(super) async fn wait_for_any(&self) {
        while self.len() == 0 {
            self.added.notified().await;
        }
    }
}

impl Locked<'_> {
    pub(super) fn has_usage_of(&self, charge: &Charge<'_>) -> bool {
        self.counters.by_name.contains_key(&name_of(charge))
    }

    /// Notes the `change` that `charge` has made in the node's memory. `terms` are those of the whole limit.
    pub(super) fn note(
        &mut self,
        charge: &Charge<'_>,
        terms: &Terms,
        change: SettledChange,
        now: u64,
    ) {
        let Counters { by_name, count_by_rule, .. } = &mut *self.counters;
        let name = name_of(charge);
        if !by_name.contains_key(&name) {
            let count = count_by_rule.entry(name.0).or_default();
            if *count >= self.usage.most_per_rule {
                self.usage
                    .lost_hits
                    .fetch_add(matches!(change, SettledChange::Add(_)).into(), Relaxed);
                return;
            }
            *count += 1;
            self.usage.len.fetch_add(1, Relaxed);
            self.usage.added.notify_one();
        }
        let unsent = by_name.entry(name).or_insert_with(|| Unsent {
            terms: *terms,
            steps: VecDeque::new(),
            hits: Counter::default(),
            expires: 0,
            is_being_sent: false,
        });
        unsent.note(change, charge.cost, now);
    }

    /// Returns up to `most` counters whose turn it is to be sent, and marks them so. It drops the
    /// expired ones that it passes.
    pub(super) fn next_to_send(&mut self, most: usize, now: u64) -> Vec<CounterName> {
        let Counters { by_name, last_turn, .. } = &mut *self.counters;
        let (mut turns, mut expired) = (Vec::new(), Vec::new());
        let rest = by_name.range_mut((last_turn.take().map_or(Unbounded, Excluded), Unbounded));
        for (name, unsent) in rest.filter(|(_, unsent)| !unsent.is_being_sent) {
            unsent.is_being_sent = true;
            if now < unsent.expires { &mut turns } else { &mut expired }.push(name.clone());
            if turns.len() == most || expired.len() == 16 * most {
                *last_turn = Some(name.clone());
                break;
            }
        }
        for name in &expired {
            self.remove(name);
        }
        turns
    }

    /// Takes the next steps of a counter that is being sent. Returns them and the count in force.
    pub(super) fn take_steps(&mut self, name: &CounterName, now: u64) -> (Vec<Step>, u64) {
        let unsent = self.being_sent(name);
        if unsent.steps.is_empty() {
            let hits = std::mem::take(&mut unsent.hits).into_hits(&unsent.terms, now);
            let groups = hits.chunks(hits.len().div_ceil(MOST_AMOUNTS).max(1));
            unsent.steps.extend(groups.map(|group| {
                (Op::Backdate(group[0].0), group.iter().map(|(_, amount)| amount).sum())
            }));
        }
        let count = unsent.steps.len().min(STEPS_AT_ONCE);
        (unsent.steps.drain(..count).collect(), unsent.terms.count)
    }

    /// Ends a counter's turn, in which `steps` were not applied.
    pub(super) fn put_back(&mut self, name: &CounterName, steps: Vec<Step>) {
        let unsent = self.being_sent(name);
        unsent.is_being_sent = false;
        steps.into_iter().rev().for_each(|step| unsent.steps.push_front(step));
    }

    /// Whether the shared store has all the usage of a counter that is being sent.
    pub(super) fn is_all_sent(&mut self, name: &CounterName) -> bool {
        let unsent = self.being_sent(name);
        unsent.steps.is_empty() && unsent.hits.expires() == 0
    }

    pub(super) fn remove(&mut self, name: &CounterName) {
        self.counters.by_name.remove(name);
        *self.counters.count_by_rule.entry(name.0).or_insert(1) -= 1;
        self.usage.len.fetch_sub(1, Relaxed);
    }

    fn being_sent(&mut self, name: &CounterName) -> &mut Unsent {
        self.counters.by_name.get_mut(name).expect("a counter stays while it is being sent")
    }
}

impl Unsent {
    fn note(&mut self, change: SettledChange, cost: u64, now: u64) {
        let terms = self.terms;
        let reading = self.hits.read(&terms, 0, now);
        match change {
            SettledChange::Add(at) => self.hits.backdate(&terms, cost, at, now, &reading),
            SettledChange::TakeBack(at) => {
                self.hits.take_back(&terms, cost, at, &reading);
                let taken = reading.used.saturating_sub(self.hits.read(&terms, 0, now).used);
                // The rest has been sent already, or has stopped counting.
                if taken < cost && now < at + terms.life() {
                    self.push_refund(Op::TakeBack(at), cost - taken);
                }
            }
            SettledChange::Clear => {
                (self.steps, self.hits) = ([(Op::Clear, 0)].into(), Counter::default());
            }
        }
        self.expires = self.hits.expires().max(now + terms.life());
    }

    fn push_refund(&mut self, op: Op, cost: u64) {
        if let Some((_, earlier)) = self.steps.back_mut().filter(|(last, _)| *last == op) {
            *earlier += cost;
        } else if self.steps.len() < MOST_STEPS {
            self.steps.push_back((op, cost));
        }
    }
}

fn name_of(charge: &Charge<'_>) -> CounterName {
    (charge.rule.id().0, charge.key.clone())
}
