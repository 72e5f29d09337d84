//! What a limiter does in the background, until its last clone is dropped.

use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};

use tokio::task::JoinSet;

use crate::engine::{ClockWatch, Engine};
use crate::fleet::start_fleet_tasks;
use crate::stats::{BEAT, measured_signals};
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
            let mut clock_watch = ClockWatch::default();
            for tick in ticks.by_ref() {
                tidy(&own_engine, tick);
                clock_watch.tidy(&own_engine, tick);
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
    store.memory.sweep(tick);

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
