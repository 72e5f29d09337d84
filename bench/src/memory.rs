//! The library in memory, beside `governor`'s keyed limiter.

use std::num::NonZeroU32;
use std::pin::pin;
use std::task::{Context, Poll, Waker};
use std::time::Instant;

use governor::{Quota, RateLimiter};
use tidegate::{Limiter, Request};

use crate::floors::BareCounter;
use crate::measure::{self, Keys, ROUND, ROUNDS, Sample, Target};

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

pub(crate) fn run() {
    measure::heading_with_targets("The library in memory, beside `governor`", &[]);
    for (call, algorithm, keys, threads, target) in [
        (Call::CheckKey, "token-bucket", 1_000, 1, Target::Ratio(0.8)),
        (Call::CheckKey, "token-bucket", 1_000_000, 1, Target::Ratio(1.15)),
        (Call::Check, "token-bucket", 1_000, 1, Target::Ratio(0.35)),
        (Call::Check, "token-bucket", 1_000_000, 1, Target::Ratio(0.9)),
        (Call::CheckWithBan, "token-bucket", 1_000, 1, Target::Ratio(0.35)),
        (Call::CheckWithBan, "token-bucket", 1_000_000, 1, Target::Ratio(0.9)),
        (Call::Check, "token-bucket", 1_000_000, 2, Target::Unset),
        (Call::CheckKey, "sliding-window", 1_000, 1, Target::Unset),
        (Call::CheckKey, "sliding-window", 1_000_000, 1, Target::Unset),
        (Call::Check, "sliding-window", 1_000_000, 1, Target::Unset),
        (Call::BareCounter, "", 1_000, 1, Target::Unset),
        (Call::BareCounter, "", 1_000_000, 1, Target::Unset),
    ] {
        let name = match call {
            Call::CheckKey => format!("`check_key`, `{algorithm}`"),
            Call::Check => format!("`check`, `{algorithm}`"),
            Call::CheckWithBan => format!("`check` with `ban`, `{algorithm}`"),
            Call::BareCounter => "a bare counter".into(),
        };
        let on_threads = if threads > 1 { format!(", {threads} threads") } else { String::new() };
        let case = format!("{name}, {keys} keys{on_threads}");
        let keys = Keys::new(keys);
        let ours = || {
            if call == Call::BareCounter {
                let counter = BareCounter::new();
                return round(&keys, threads, |key| counter.hit(key) > 0);
            }
            let ban = if call == Call::CheckWithBan { ", ban = '10m'" } else { "" };
            let limit = format!("algorithm = '{algorithm}', limit = '{PER_MINUTE}/1m'{ban}");
            let policy = format!("rule = [{{ name = 'r', key = 'attr.user', {limit} }}]");
            let limiter = at_once(Limiter::from_toml(&policy)).unwrap();
            if call == Call::CheckKey {
                let rule = limiter.rule("r").unwrap();
                return round(&keys, threads, |key| at_once(rule.check_key(key)).is_allowed());
            }
            round(&keys, threads, |key| {
                at_once(limiter.check(&Request::new().attr("user", key))).unwrap().is_allowed()
            })
        };
        let theirs = || {
            let limiter =
                RateLimiter::keyed(Quota::per_minute(NonZeroU32::new(PER_MINUTE).unwrap()));
            round(&keys, threads, |key| limiter.check_key(key).is_ok())
        };
        measure::compare_over(ROUNDS, &case, target, ours, theirs);
    }
}

pub(crate) fn round(
    keys: &Keys,
    threads: usize,
    allows: impl Fn(&String) -> bool + Sync,
) -> Sample {
    assert!(keys.all().iter().all(&allows));
    let work = |thread: usize| {
        measure::pin_this_thread(thread);
        let (started, mut state, mut decisions) = (Instant::now(), thread as u64, 0);
        while started.elapsed() < ROUND {
            assert!((0..1_000).all(|_| allows(keys.pick(&mut state))));
            decisions += 1_000;
        }
        f64::from(decisions) / started.elapsed().as_secs_f64()
    };
    let per_second = std::thread::scope(|scope| {
        let workers: Vec<_> =
            (0..threads).map(|thread| scope.spawn(move || work(thread))).collect();
        workers.into_iter().map(|worker| worker.join().unwrap()).sum()
    });
    Sample { per_second, details: Vec::new() }
}

#[inline]
pub(crate) fn at_once<T>(future: impl Future<Output = T>) -> T {
    match pin!(future).poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(value) => value,
        Poll::Pending => panic!("the memory store never waits"),
    }
}
