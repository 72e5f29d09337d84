//! Starting background tasks again when they panic.

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use futures_util::FutureExt;
use parking_lot::Mutex;

/// The pause before a task starts again, so that one which always panics does not spin.
const RESTART_PAUSE: Duration = Duration::from_millis(250);

/// How often each of this process's tasks has been started again.
static RESTARTS: Mutex<BTreeMap<&'static str, u64>> = Mutex::new(BTreeMap::new());

/// Runs `task` until it returns, and starts it again, with another clone of `state`, whenever it panics.
pub async fn supervise<S: Clone, F: Future<Output = ()>>(
    name: &'static str,
    state: S,
    task: impl Fn(S) -> F,
) {
    while AssertUnwindSafe(task(state.clone())).catch_unwind().await.is_err() {
        note_restart(name);
        tokio::time::sleep(RESTART_PAUSE).await;
    }
}

/// Runs `task` on this thread until it returns, and starts it again whenever it panics.
pub fn supervise_thread(name: &'static str, mut task: impl FnMut()) {
    while catch_unwind(AssertUnwindSafe(&mut task)).is_err() {
        note_restart(name);
        std::thread::sleep(RESTART_PAUSE);
    }
}

pub(crate) fn restarts() -> BTreeMap<&'static str, u64> {
    RESTARTS.lock().clone()
}

fn note_restart(name: &'static str) {
    *RESTARTS.lock().entry(name).or_default() += 1;
    // It may be the application's own logger that panics.
    let _ = catch_unwind(|| {
        tracing::error!("the background task {name:?} panicked, and is started again")
    });
}
