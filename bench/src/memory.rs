//! The library in memory, beside `governor`'s keyed limiter.

use std::num::NonZeroU32;
use std::pin::pin;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use governor::{Quota, RateLimiter};
use tidegate::{Limiter, Request};

use crate::floors::BareCounter;
use crate::measure::{self, Keys, ROUND, SHORT_ROUND, SHORT_ROUNDS, Sample, Target};

const PER_MINUTE: u32 = 10_000_000;

/// How the limiter is asked.
#[derive(Clone, Copy, PartialEq)]
enum Call {
    CheckKey,
    Check,
    /// `check`, under a rule that has `ban`.
    CheckWithBan,
    /// Not Tidegate, but the [`BareCounter`] that shows the least that a decision can cost.
    BareCounter,
}

/// How many threads ask, and where their keys come from.
#[derive(Clone, Copy, PartialEq)]
enum Load {
    /// One thread takes them from a list. A long list does not fit the processor's cache.
    Listed,
    /// Two threads do so.
    TwoThreads,
    /// One thread writes each key just before it asks, as a server does that reads it from a request.
    JustWritten,
}

/// One row of the table.
struct Row<'r> {
    case: &'r str,
    target: Target,
    keys: &'r Keys,
    load: Load,
}

pub(crate) fn run() {
    measure::heading_with_targets("The library in memory, beside `governor`", &[]);
    let (bucket, window) = ("token-bucket", "sliding-window");
    for (call, algorithm, keys, load, target) in [
        (Call::CheckKey, bucket, 1_000, Load::Listed, Target::Ratio(0.8)),
        (Call::CheckKey, bucket, 1_000_000, Load::Listed, Target::Ratio(1.15)),
        (Call::Check, bucket, 1_000, Load::Listed, Target::Ratio(0.35)),
        (Call::Check, bucket, 1_000_000, Load::Listed, Target::Ratio(0.9)),
        (Call::CheckWithBan, bucket, 1_000, Load::Listed, Target::Ratio(0.35)),
        (Call::CheckWithBan, bucket, 1_000_000, Load::Listed, Target::Ratio(0.9)),
        (Call::Check, bucket, 1_000_000, Load::TwoThreads, Target::Unset),
        (Call::CheckKey, window, 1_000, Load::Listed, Target::Unset),
        (Call::CheckKey, window, 1_000_000, Load::Listed, Target::Unset),
        (Call::Check, window, 1_000_000, Load::Listed, Target::Unset),
        (Call::BareCounter, "", 1_000, Load::Listed, Target::Unset),
        (Call::BareCounter, "", 1_000_000, Load::Listed, Target::Unset),
        (Call::CheckKey, bucket, 1_000_000, Load::JustWritten, Target::Unset),
        (Call::Check, bucket, 1_000_000, Load::JustWritten, Target::Unset),
        (Call::BareCounter, "", 1_000_000, Load::JustWritten, Target::Unset),
    ] {
        let name = match call {
            Call::CheckKey => format!("`check_key`, `{algorithm}`"),
            Call::Check => format!("`check`, `{algorithm}`"),
            Call::CheckWithBan => format!("`check` with `ban`, `{algorithm}`"),
            Call::BareCounter => "a bare counter".into(),
        };
        let how = match load {
            Load::Listed => "",
            Load::TwoThreads => ", 2 threads",
            Load::JustWritten => ", each just written",
        };
        let case = format!("{name}, {keys} keys{how}");
        let keys = Keys::new(keys);
        let ban = if call == Call::CheckWithBan { ", ban = '10m'" } else { "" };
        let limit = format!("algorithm = '{algorithm}', limit = '{PER_MINUTE}/1m'{ban}");
        let policy = format!("rule = [{{ name = 'r', key = 'attr.user', {limit} }}]");
        let open = || at_once(Limiter::from_toml(&policy)).unwrap();
        let row = Row { case: &case, target, keys: &keys, load };
        match call {
            Call::BareCounter => {
                let counter = BareCounter::new();
                row.compare(|key| counter.hit(key.as_bytes()) > 0);
            }
            Call::CheckKey => {
                let rule = open().rule("r").unwrap();
                row.compare(|key| at_once(rule.check_key(key)).is_allowed());
            }
            Call::Check | Call::CheckWithBan => {
                let limiter = open();
                row.compare(|key| {
                    at_once(limiter.check(&Request::new().attr("user", key))).unwrap().is_allowed()
                });
            }
        }
    }
}

impl Row<'_> {
    /// Prints the row for a limiter that `allows` each key.
    fn compare(&self, allows: impl Fn(&String) -> bool + Sync) {
        let governor = RateLimiter::keyed(Quota::per_minute(NonZeroU32::new(PER_MINUTE).unwrap()));
        let governor_allows = |key: &String| governor.check_key(key).is_ok();
        // One after the other, so that neither has its memory scattered among the other's.
        assert!(self.keys.all().iter().all(&allows) && self.keys.all().iter().all(governor_allows));
        measure::compare_over(
            SHORT_ROUNDS,
            self.case,
            self.target,
            || ask(self.keys, self.load, SHORT_ROUND, &allows),
            || ask(self.keys, self.load, SHORT_ROUND, governor_allows),
        );
    }
}

/// Gives every key a counter, and then measures one round.
pub(crate) fn round(keys: &Keys, allows: impl Fn(&String) -> bool + Sync) -> Sample {
    assert!(keys.all().iter().all(&allows));
    ask(keys, Load::Listed, ROUND, allows)
}

fn ask(keys: &Keys, load: Load, time: Duration, allows: impl Fn(&String) -> bool + Sync) -> Sample {
    let work = |thread: usize| {
        measure::pin_this_thread(thread);
        let (started, mut state, mut decisions) = (Instant::now(), measure::new_seed(), 0);
        while started.elapsed() < time {
            for _ in 0..1_000 {
                let written;
                let key = if load == Load::JustWritten {
                    written = keys.pick_anew(&mut state);
                    &written
                } else {
                    keys.pick(&mut state)
                };
                assert!(allows(key));
            }
            decisions += 1_000;
        }
        f64::from(decisions) / started.elapsed().as_secs_f64()
    };
    let threads = if load == Load::TwoThreads { 2 } else { 1 };
    let per_second = std::thread::scope(|scope| {
        let workers: Vec<_> =
            (0..threads).map(|thread| scope.spawn(move || work(thread))).collect();
        workers.into_iter().map(|worker| worker.join().unwrap()).sum()
    });
    Sample { per_second, details: Vec::new() }
}

/// It is inlined as an `.await` is, however many callers it has.
#[inline(always)]
pub(crate) fn at_once<T>(future: impl Future<Output = T>) -> T {
    match pin!(future).poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(value) => value,
        Poll::Pending => panic!("the memory store never waits"),
    }
}
