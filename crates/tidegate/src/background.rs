//! What a limiter does in the background, until its last clone is dropped.

use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};

use futures_util::FutureExt;
use tokio::task::JoinSet;

use crate::engine::Engine;
use crate::fleet::start_fleet_tasks;
use crate::stats::{BEAT, measured_signals};
use crate::steady_time::SetBack;
use crate::store::StoreError;
use crate::supervise::supervise_thread;

/// How many ticks there are between slices of the traffic, and between writes of it to the state folder.
const TICKS_PER_SLICE: usize = 8;
const TICKS_PER_SAVE: usize = 40;

/// How many ticks there are between writes of the counters that have changed. With the write itself, a crash
/// loses under five seconds.
const TICKS_PER_COUNTER_SAVE: usize = 12;

/// A limiter's thread and tasks. Dropping it ends them.
pub(crate) struct Background {
    /// Dropping the sender ends the thread.
    thread: Option<(mpsc::Sender<()>, JoinHandle<()>)>,
    _fleet_tasks: JoinSet<()>,
}

impl Background {
    /// Tidying runs on a thread of its own, so that the memory store needs no runtime.
    pub(crate) fn start(engine: &Arc<Engine>) -> Result<Self, StoreError> {
        let (running, stop) = mpsc::channel();
        let mut ticks = (0..).take_while(move |_| {
            stop.recv_timeout(BEAT / 2) == Err(mpsc::RecvTimeoutError::Timeout)
        });
        let own_engine = engine.clone();
        let keep_tidying = move || {
            let mut mended = None;
            for tick in ticks.by_ref() {
                tidy(&own_engine, tick);
                mend_penalties(&own_engine, &mut mended);
            }
        };
        let thread = thread::Builder::new()
            .name("tidegate-tidy".into())
            .spawn(move || supervise_thread("maintenance", keep_tidying))
            .map_err(|error| StoreError::Thread(error.into()))?;
        Ok(Self { thread: Some((running, thread)), _fleet_tasks: start_fleet_tasks(engine) })
    }
}

/// Waits for the thread, so that the state folder is free once the limiter is gone.
impl Drop for Background {
    fn drop(&mut self) {
        if let Some((running, thread)) = self.thread.take() {
            drop(running);
            // A panic there has been printed already.
            let _ = thread.join();
        }
    }
}

/// Moves back the bans and throttles that began in the future: at the start, and whenever a clock has been
/// set back. `mended` is `None` until the first time, and then has the latest jump that was dealt with.
fn mend_penalties(engine: &Arc<Engine>, mended: &mut Option<Option<SetBack>>) {
    let store = &engine.store;
    let set_back = store.clock_jumps().set_back;
    // During an outage the node may know only its own clock.
    if *mended == Some(set_back)
        || store.clock.manual_now().is_some()
        || store.status().outage.is_some()
    {
        return;
    }
    *mended = Some(set_back);
    let changes = engine.penalties_moved_back(set_back.map_or(0, |set_back| set_back.by));
    if changes.is_empty() {
        return;
    }
    let own_engine = engine.clone();
    // A failure is logged by the store. In memory, the first poll makes the changes.
    let commit = async move { drop(own_engine.store.commit(changes).await) };
    match &store.fleet {
        Some(fleet) => drop(fleet.runtime().spawn(commit)),
        None => drop(commit.now_or_never()),
    }
}

/// Does the work of one tick. There are four in a second.
fn tidy(engine: &Engine, tick: usize) {
    let Engine { store, heartbeat, traffic, .. } = engine;
    if let Some(recorder) = &traffic.recorder {
        recorder.tick();
    }
    if tick.is_multiple_of(TICKS_PER_SLICE) {
        traffic.close_slice(store.now());
    }
    if tick.is_multiple_of(TICKS_PER_SAVE) {
        store.save_traffic(traffic);
    }
    if tick % TICKS_PER_COUNTER_SAVE == TICKS_PER_COUNTER_SAVE - 1 {
        store.save_counters();
    }
    store.free_expired(tick);

    // Alone, a node is the whole fleet. Its measured signals are not worth writing to disk.
    if !store.is_shared() && tick % 2 == 1 {
        let node = heartbeat.beat();
        if node.load.is_some() {
            store.replica.update(|records| {
                for signal in measured_signals(&[node], records, store.now()) {
                    records.set(signal.id(), Some(signal));
                }
            });
        }
    }
}
