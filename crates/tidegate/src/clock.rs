//! The time, real or set by hand.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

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
pub struct Clock(Option<Arc<AtomicU64>>);

impl Clock {
    /// A clock that stands at `start` until it is moved.
    pub fn manual(start: SystemTime) -> Self {
        Self(Some(Arc::new(millis(start).into())))
    }

    /// Moves a manual clock forward. It does nothing to the default one.
    pub fn advance(&self, by: Duration) {
        if let Some(time) = &self.0 {
            time.fetch_add(by.as_millis() as u64, Relaxed);
        }
    }

    /// Moves a manual clock to any time. It does nothing to the default one.
    pub fn set(&self, to: SystemTime) {
        if let Some(time) = &self.0 {
            time.store(millis(to), Relaxed);
        }
    }

    #[inline]
    pub(crate) fn manual_now(&self) -> Option<u64> {
        self.0.as_ref().map(|time| time.load(Relaxed))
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
