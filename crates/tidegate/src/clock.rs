//! The time, real or set by hand.

use std::cell::Cell;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use tokio::sync::Notify;

use crate::steady_time::{Jumps, SteadyTime};

/// The time that a limiter goes by. The default is its store's: the system's, or Redis's.
///
/// A manual clock lets a test jump through time on either store. Its clones move together.
///
/// ```
/// # use std::time::{Duration, SystemTime};
/// # use tidegate::{Clock, Limiter, Request, parse_policy};
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// let policy = parse_policy("rule = [{ name = 'site', key = 'global', limit = '1/1h' }]")?;
/// let clock = Clock::manual(SystemTime::now());
/// let limiter = Limiter::builder(policy).clock(clock.clone()).open().await?;
///
/// assert!(limiter.check(&Request::new()).await?.is_allowed());
/// assert!(!limiter.check(&Request::new()).await?.is_allowed());
/// clock.advance(Duration::from_secs(3600));
/// assert!(limiter.check(&Request::new()).await?.is_allowed());
/// # Ok(()) }
/// ```
#[derive(Clone, Debug, Default)]
pub struct Clock(Option<Arc<Manual>>);

#[derive(Debug)]
struct Manual {
    now: AtomicU64,
    moved: Notify,
}

/// The processor's cycle counter, and how many of its ticks make a millisecond.
static CYCLES: LazyLock<(quanta::Clock, u64)> = LazyLock::new(|| {
    const TICKS: u64 = 1 << 30;
    let cycles = quanta::Clock::new();
    let ticks_per_millisecond = TICKS * 1_000_000 / cycles.delta_as_nanos(0, TICKS).max(1);
    (cycles, ticks_per_millisecond)
});

/// The system's time without its jumps.
static SYSTEM: LazyLock<SteadyTime> =
    LazyLock::new(|| SteadyTime::new("this machine's clock".into(), 0));

/// A millisecond of the system's time, and the ticks of the cycle counter during which it surely lasts.
#[derive(Clone, Copy)]
struct KnownMillisecond {
    time: u64,
    first_tick: u64,
    ticks: u64,
}

thread_local! {
    static LATEST: Cell<KnownMillisecond> = const { Cell::new(KnownMillisecond { time: 0, first_tick: 0, ticks: 0 }) };
}

impl Clock {
    /// A clock that stands at `start` until it is moved.
    pub fn manual(start: SystemTime) -> Self {
        Self(Some(Arc::new(Manual { now: millis(start).into(), moved: Notify::new() })))
    }

    /// Moves a manual clock forward. It does nothing to the default one.
    pub fn advance(&self, by: Duration) {
        if let Some(time) = &self.0 {
            time.now.fetch_add(by.as_millis() as u64, SeqCst);
            time.moved.notify_waiters();
        }
    }

    /// Moves a manual clock to any time. It does nothing to the default one.
    pub fn set(&self, to: SystemTime) {
        self.set_millis(millis(to));
    }

    #[inline]
    pub(crate) fn set_millis(&self, to: u64) {
        if let Some(time) = self.0.as_ref().filter(|time| time.now.load(SeqCst) != to) {
            time.now.store(to, SeqCst);
            time.moved.notify_waiters();
        }
    }

    #[inline]
    pub(crate) fn manual_now(&self) -> Option<u64> {
        self.0.as_ref().map(|time| time.now.load(SeqCst))
    }

    /// How the system's clock has jumped. A manual clock may move as it likes.
    pub(crate) fn jumps(&self) -> Jumps {
        if self.0.is_some() { Jumps::default() } else { SYSTEM.jumps() }
    }

    /// Waits until `time`, which is `left` away in real time.
    pub(crate) async fn sleep_until(&self, time: u64, left: u64) {
        match &self.0 {
            Some(manual) => loop {
                let moved = manual.moved.notified();
                if manual.now.load(SeqCst) >= time {
                    return;
                }
                moved.await;
            },
            None if left > 0 => tokio::time::sleep(Duration::from_millis(left)).await,
            None => {}
        }
    }

    #[inline(always)]
    pub(crate) fn now(&self) -> u64 {
        match self.manual_now() {
            Some(now) => now,
            None => system_now(),
        }
    }
}

/// The system's time. Asking the system would take half of a decision's time, so a thread asks once
/// in each millisecond, and the cycle counter tells it when that millisecond is over.
#[inline(always)]
fn system_now() -> u64 {
    let tick = CYCLES.0.raw();
    let latest = LATEST.get();
    if tick.wrapping_sub(latest.first_tick) < latest.ticks { latest.time } else { ask_system(tick) }
}

#[cold]
fn ask_system(first_tick: u64) -> u64 {
    let asked = Instant::now();
    let since = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
    let answered = Instant::now();
    let nanos_left = u64::from(1_000_000 - since.subsec_nanos() % 1_000_000);
    // The two clocks may run at slightly different rates, so the last hundredth is not trusted.
    let ticks = nanos_left * CYCLES.1 / 1_010_000;
    let shown = since.as_millis() as u64;
    SYSTEM.observe(shown, asked, answered);
    let time = if SYSTEM.is_in_step() { shown } else { SYSTEM.at(answered) };
    LATEST.set(KnownMillisecond { time, first_tick, ticks });
    time
}

#[inline]
fn millis(time: SystemTime) -> u64 {
    let since = time.duration_since(UNIX_EPOCH).unwrap_or_default();
    since.as_secs() * 1000 + u64::from(since.subsec_millis())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_default_clock_is_never_behind_or_ahead_of_the_system() {
        let clock = Clock::default();
        for _ in 0..200_000 {
            let before = millis(SystemTime::now());
            let now = clock.now();
            assert!((before..=millis(SystemTime::now())).contains(&now));
        }
    }
}
