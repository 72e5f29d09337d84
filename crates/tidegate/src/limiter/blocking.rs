//! Using a limiter in a program that has no async runtime.

use std::sync::LazyLock;
use std::thread;

use tidegate_core::decide::{Ticket, Verdict};
use tidegate_core::policy::{Ending, StoreUrl};
use tokio::runtime::{self, Handle};

use super::builder::Builder;
use super::handle::Limiter;
use crate::engine::poll_once;
use crate::error::{Error, OpenError};

/// The runtime for all that such a program waits for. Its one thread starts when it is first needed.
static RUNTIME: LazyLock<Handle> = LazyLock::new(|| {
    let runtime =
        runtime::Builder::new_current_thread().enable_all().build().expect("a runtime can be made");
    let handle = runtime.handle().clone();
    thread::Builder::new()
        .name("tidegate-io".into())
        .spawn(move || runtime.block_on(std::future::pending::<()>()))
        .expect("a thread can be started");
    handle
});

impl Builder {
    /// Like [`open`](Self::open), for a program with no async runtime. Redis is then served by a
    /// thread of the library's.
    ///
    /// ```
    /// # use tidegate::{Limiter, parse_policy};
    /// # fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// let policy = parse_policy("rule = [{ name = 'api', key = 'attr.user', limit = '100/1m' }]")?;
    /// let api = Limiter::builder(policy).open_blocking()?.rule("api")?;
    /// assert!(api.check_key_blocking("alice").is_allowed());
    /// # Ok(()) }
    /// ```
    ///
    /// # Panics
    ///
    /// In an async task, if the store is Redis.
    pub fn open_blocking(self) -> Result<Limiter, OpenError> {
        let can_wait = self.policy.store.url != StoreUrl::Memory;
        block_on(self.open(), can_wait)
    }
}

impl Limiter {
    /// Like [`report`](Self::report), for a program with no async runtime.
    ///
    /// # Panics
    ///
    /// In an async task.
    pub fn report_blocking<'r>(
        &self,
        ticket: &Ticket,
        report: impl Into<Ending<'r>>,
    ) -> Result<Option<Verdict>, Error> {
        block_on(self.report(ticket, report), true)
    }

    /// Like [`close`](Self::close), for a program with no async runtime.
    ///
    /// # Panics
    ///
    /// In an async task.
    pub fn close_blocking(&self) -> Result<(), Error> {
        block_on(self.close(), true)
    }
}

/// Runs `work` to its end on this thread. Only work that `can_wait` needs the runtime.
pub(super) fn block_on<T>(work: impl Future<Output = T>, can_wait: bool) -> T {
    if can_wait { RUNTIME.block_on(work) } else { poll_once(work) }
}
