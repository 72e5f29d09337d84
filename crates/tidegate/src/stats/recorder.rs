//! Counting decisions. Their numbers are exact; who sent them, and how long they took, is sampled
//! once they come fast.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::Instant;

use arc_swap::ArcSwap;
use parking_lot::Mutex;
use tidegate_core::decide::{Decision, Reason, RuleVerdict};
use tidegate_core::key::Subject;
use tidegate_core::policy::{Rule, RuleId};
use tidegate_core::records::Mask;
use tidegate_core::top_k::TopK;

use super::history::{Frame, add};

const STRIPES: usize = 16;
/// Each [`Reason`] of a verdict, and one more for malformed requests.
const REASONS: usize = Reason::ALL.len() + 1;
/// A thread looks closely at so many decisions in a tick, and then at one in `SAMPLE`.
const ALL_UP_TO: u32 = 100;
const SAMPLE: u64 = 64;
const CLIENTS_KEPT: usize = 256;
const CLIENTS_PER_SLICE: usize = 25;
/// The log takes so many refusals at once, and then one a second.
const LOG_BURST: u64 = 20;
const TICKS_PER_LOG_LINE: u64 = 4;

pub(crate) struct Recorder {
    stripes: [Stripe; STRIPES],
    tick: AtomicU64,
    log_room: AtomicU64,
    totals: Mutex<Totals>,
}

/// What a node has decided since it started.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Totals {
    /// By each of the [`reasons`](Self::reasons).
    pub decisions: BTreeMap<&'static str, u64>,
    /// For each rule: admitted, refused, shadow-refused, flagged, and skipped for want of a key.
    pub rules: BTreeMap<String, [u64; 5]>,
    /// How long decisions took, any `max_delay` included.
    pub latencies: Latencies,
}

/// A histogram, estimated from a sample under load.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Latencies {
    /// How many were within each of the [`BOUNDS`](Self::BOUNDS) but not the one before, and then beyond all.
    pub counts: [u64; 12],
    /// In nanoseconds.
    pub sum: u64,
}

/// The measurement of one decision, from its start until it is counted.
pub(crate) struct Measurement<'r> {
    recorder: &'r Recorder,
    stripe: usize,
    /// If it is in the sample: when it began, and how many it stands for.
    sampled: Option<(Instant, u64)>,
}

/// Threads have different ones, so the lock is seldom contested.
#[derive(Default)]
#[repr(align(128))]
struct Stripe(Mutex<Counts>);

struct Counts {
    /// In the order of [`Totals::reasons`].
    reasons: [u64; REASONS],
    shadow_refused: u64,
    /// By the rule's index.
    rules: Vec<RuleCounts>,
    /// The counts of rules whose index a reload has given to another rule.
    displaced: Vec<RuleCounts>,
    latencies: Latencies,
    busiest: TopK<Subject>,
    refused: TopK<Subject>,
}

#[derive(Default)]
struct RuleCounts {
    id: Option<RuleId>,
    name: String,
    counts: [u64; 5],
}

thread_local! {
    static STRIPE: usize = NEXT_STRIPE.fetch_add(1, Relaxed) % STRIPES;
    /// The tick, the decisions in it, and a random state.
    static PACE: Cell<(u64, u32, u64)> = const { Cell::new((0, 0, 0)) };
}
static NEXT_STRIPE: AtomicUsize = AtomicUsize::new(0);

impl Totals {
    /// The name of each [`Reason`], and `malformed` for requests that are turned away with an error.
    pub fn reasons() -> impl Iterator<Item = &'static str> {
        Reason::ALL.iter().copied().map(Reason::name).chain(["malformed"])
    }
}

impl Latencies {
    /// In microseconds.
    pub const BOUNDS: [u64; 11] =
        [10, 50, 250, 500, 1_000, 2_500, 10_000, 25_000, 100_000, 250_000, 1_000_000];
}

impl Recorder {
    /// Starts to measure a decision.
    #[inline]
    pub(crate) fn start(&self) -> Measurement<'_> {
        let (tick, (last_tick, seen, state)) = (self.tick.load(Relaxed), PACE.get());
        let seen = if tick == last_tick { seen.saturating_add(1) } else { 0 };
        // At random, since clients that take turns would dodge a fixed stride.
        let state =
            state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        PACE.set((tick, seen, state));
        let weight =
            if seen < ALL_UP_TO { Some(1) } else { (state < u64::MAX / SAMPLE).then_some(SAMPLE) };
        Measurement {
            recorder: self,
            stripe: STRIPE.with(|stripe| *stripe),
            sampled: weight.map(|weight| (Instant::now(), weight)),
        }
    }

    /// Starts a new period of sampling. The background thread calls it four times a second.
    pub(crate) fn tick(&self) {
        if self.tick.fetch_add(1, Relaxed).is_multiple_of(TICKS_PER_LOG_LINE)
            && self.log_room.load(Relaxed) < LOG_BURST
        {
            self.log_room.fetch_add(1, Relaxed);
        }
    }

    pub(crate) fn totals(&self) -> Totals {
        self.totals.lock().clone()
    }

    /// What has been counted since the last slice, if anything.
    pub(super) fn take_slice(&self) -> Option<Frame> {
        let (mut totals, mut slice) = (self.totals.lock(), Frame::default());
        let busy = self.stripes.iter().filter(|stripe| stripe.0.lock().reasons != [0; REASONS]);
        for counts in busy.map(|stripe| std::mem::take(&mut *stripe.0.lock())) {
            for (reason, count) in Totals::reasons().zip(counts.reasons) {
                *totals.decisions.entry(reason).or_default() += count;
            }
            slice.count(
                "",
                [counts.reasons[0], counts.reasons[1..].iter().sum(), counts.shadow_refused],
            );
            for RuleCounts { name, counts, .. } in
                counts.rules.into_iter().chain(counts.displaced).filter(|rule| rule.id.is_some())
            {
                let [admitted, refused, shadow_refused, flagged, _] = counts;
                slice.count(&name, [admitted + flagged, refused, shadow_refused]);
                add(totals.rules.entry(name).or_default(), counts);
            }
            add(&mut totals.latencies.counts, counts.latencies.counts);
            totals.latencies.sum += counts.latencies.sum;
            for (ranks, top_k) in slice.clients.iter_mut().zip([counts.busiest, counts.refused]) {
                for (subject, count, ()) in top_k.top(CLIENTS_PER_SLICE, |_, ()| ()) {
                    *ranks.entry(subject.plain_handle()).or_default() += count;
                }
            }
        }
        slice.trim(CLIENTS_PER_SLICE);
        (!slice.counts.is_empty()).then_some(slice)
    }
}

impl Measurement<'_> {
    #[inline]
    pub(crate) fn count(&self, decision: Decision<'_, '_>, mask: &ArcSwap<Mask>) {
        let (verdict, mut counts) = (decision.verdict, self.recorder.stripes[self.stripe].0.lock());
        counts.reasons
            [if decision.is_malformed() { REASONS - 1 } else { verdict.reason() as usize }] += 1;
        let mut is_shadowed = false;
        decision.rule_verdicts(|rule, rule_verdict| {
            counts.of_rule(rule)[rule_verdict as usize] += 1;
            is_shadowed |= rule_verdict == RuleVerdict::ShadowRefused;
        });
        counts.shadow_refused += u64::from(is_shadowed);
        for rule in verdict.skipped().filter_map(|name| decision.policy.rule(name)) {
            counts.of_rule(rule)[4] += 1;
        }
        let Some((began, weight)) = self.sampled else { return };
        counts.look_closely(decision, began, weight);
        drop(counts);
        if !verdict.is_allowed()
            && self
                .recorder
                .log_room
                .try_update(Relaxed, Relaxed, |room| room.checked_sub(1))
                .is_ok()
        {
            let (client, reference) = (
                decision.refused().map(|subject| mask.load().name(&subject)),
                verdict.reference().map(|code| code.to_string()),
            );
            tracing::info!(target: "tidegate::refusals", reason = verdict.reason().name(), rule = verdict.rule(), client, reference, "refused a request");
        }
    }
}

impl Counts {
    #[inline]
    fn of_rule(&mut self, rule: &Rule) -> &mut [u64; 5] {
        if self.rules.get(rule.index()).is_none_or(|known| known.id != Some(rule.id())) {
            self.rules.resize_with(self.rules.len().max(rule.index() + 1), RuleCounts::default);
            let fresh =
                RuleCounts { id: Some(rule.id()), name: rule.name().into(), counts: [0; 5] };
            self.displaced.extend(
                Some(std::mem::replace(&mut self.rules[rule.index()], fresh))
                    .filter(|old| old.id.is_some()),
            );
        }
        &mut self.rules[rule.index()].counts
    }

    #[cold]
    fn look_closely(&mut self, decision: Decision<'_, '_>, began: Instant, weight: u64) {
        let nanos = began.elapsed().as_nanos() as u64;
        self.latencies.counts[Latencies::BOUNDS.partition_point(|bound| bound * 1000 < nanos)] +=
            weight;
        self.latencies.sum += nanos * weight;
        for sender in decision.senders() {
            self.busiest.add(sender, weight, || ());
        }
        if let Some(subject) =
            (!decision.verdict.is_allowed()).then(|| decision.refused()).flatten()
        {
            self.refused.add(subject, weight, || ());
        }
    }
}

impl Default for Recorder {
    fn default() -> Self {
        Self {
            stripes: Default::default(),
            tick: 1.into(),
            log_room: LOG_BURST.into(),
            totals: Mutex::default(),
        }
    }
}

impl Default for Counts {
    fn default() -> Self {
        let [busiest, refused] = [(); 2].map(|()| TopK::new(CLIENTS_KEPT));
        Self {
            reasons: [0; REASONS],
            shadow_refused: 0,
            rules: Vec::new(),
            displaced: Vec::new(),
            latencies: Latencies::default(),
            busiest,
            refused,
        }
    }
}
