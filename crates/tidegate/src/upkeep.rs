//! What a limiter does in the background, until its last clone is dropped.

use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};

use crate::engine::Engine;
use crate::heartbeat::{self, BEAT};
use crate::supervise::supervise_thread;

pub(crate) struct Background {
    /// Dropping the sender ends the thread.
    thread: Option<(mpsc::Sender<()>, JoinHandle<()>)>,
    #[cfg(feature = "redis")]
    _tasks: tokio::task::JoinSet<()>,
}

impl Background {
    /// A thread of its own, so that the memory store needs no runtime.
    pub(crate) fn start(engine: &Arc<Engine>) -> Result<Self, String> {
        let ((running, stop), for_thread) = (mpsc::channel(), engine.clone());
        let mut ticks = (0..).take_while(move |_| {
            stop.recv_timeout(BEAT / 2) == Err(mpsc::RecvTimeoutError::Timeout)
        });
        let thread = thread::Builder::new().name("tidegate-upkeep".into());
        let thread = thread
            .spawn(move || {
                supervise_thread("upkeep", || {
                    ticks.by_ref().for_each(|tick| tidy(&for_thread, tick))
                })
            })
            .map_err(|error| error.to_string())?;
        Ok(Self {
            thread: Some((running, thread)),
            #[cfg(feature = "redis")]
            _tasks: crate::redis::serve_fleet(engine),
        })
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

fn tidy(engine: &Engine, tick: usize) {
    let Engine { store, heartbeat, .. } = engine;
    engine.tend_traffic(tick);
    store.free_expired(tick);
    // Alone, a node is the whole fleet. Measures are not worth writing to disk.
    if !store.is_shared() && tick % 2 == 1 {
        let node = heartbeat.beat();
        if node.load.is_some() {
            store.replica.update(|records| {
                for change in heartbeat::measured_signals(&[node], records, store.now()) {
                    change.apply(records);
                }
            });
        }
    }
}
