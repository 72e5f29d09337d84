//! A timeout that counts only the time in which this node has been running.

use std::pin::pin;
use std::time::Duration;

use tokio::time::{Instant, timeout_at};

/// A timeout is waited out in so many steps. A pause of the node can use up one step at most.
const STEPS: u32 = 4;
/// A timer that fires up to this late is merely imprecise.
const PRECISION: Duration = Duration::from_millis(5);

/// Waits for `work` until `deadline`, which is about `timeout` away. If the node is paused meanwhile,
/// as under a CPU quota, the deadline moves back by the pause: Redis had no chance to be heard then.
pub(super) async fn timeout_excluding_pauses<T>(
    mut deadline: Instant,
    timeout: Duration,
    work: impl Future<Output = T>,
) -> Option<T> {
    let step = (timeout / STEPS).max(PRECISION);
    let mut work = pin!(work);
    let mut extra_step = Some(step);
    loop {
        let due = deadline.min(Instant::now() + step);
        if let Ok(result) = timeout_at(due, &mut work).await {
            return Some(result);
        }
        let pause = Some(due.elapsed()).filter(|late| *late > PRECISION);
        if due == deadline {
            // If the node was paused at the deadline, the reply may be waiting to be read. It gets one more step.
            let (Some(pause), Some(step)) = (pause, extra_step.take()) else { return None };
            deadline += pause + step;
        } else {
            deadline += pause.unwrap_or_default();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::future::pending;

    use tokio::time::{advance, sleep};

    use super::*;

    const TIMEOUT: Duration = Duration::from_millis(100);

    /// Returns when the wait gives up, if the node is paused for 150 ms from `pause_at`.
    async fn gives_up_after(pause_at: Option<u64>) -> u128 {
        let started = Instant::now();
        let waiting =
            tokio::spawn(timeout_excluding_pauses(started + TIMEOUT, TIMEOUT, pending::<()>()));
        if let Some(millis) = pause_at {
            sleep(Duration::from_millis(millis)).await;
            advance(Duration::from_millis(150)).await;
        }
        assert_eq!(waiting.await.unwrap(), None);
        started.elapsed().as_millis()
    }

    #[tokio::test(start_paused = true)]
    async fn a_pause_of_the_node_moves_the_deadline_back() {
        assert_eq!(gives_up_after(None).await, 100);
        assert_eq!(gives_up_after(Some(1)).await, 226);
        assert_eq!(gives_up_after(Some(99)).await, 274);
    }
}
