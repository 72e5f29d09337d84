//! The time, real or set by hand.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use tokio::sync::Notify;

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

    #[inline]
    pub(crate) fn now(&self) -> u64 {
        self.manual_now().unwrap_or_else(|| millis(SystemTime::now()))
    }
}

#[inline]
fn millis(time: SystemTime) -> u64 {
    let since = time.duration_since(UNIX_EPOCH).unwrap_or_default();
    since.as_secs() * 1000 + u64::from(since.subsec_millis())
}
