//! What the traffic has been: counted as it passes, and kept for a day.

pub(crate) mod history;
mod recorder;
pub(crate) mod references;
mod view;

use std::collections::VecDeque;

use parking_lot::Mutex;

use crate::engine::Engine;
use crate::state::{StateFolder, Write};
use history::{Frame, History};
pub(crate) use recorder::Recorder;
pub use recorder::{Latencies, Totals};
use references::References;
pub use view::{ClientCount, Period, Series, TrafficView};

/// Ticks of the upkeep between slices, and between writes to the state folder.
const TICKS_PER_SLICE: usize = 8;
const TICKS_PER_SAVE: usize = 40;
/// Slices wait for Redis for about half an hour.
const MOST_UNSENT: usize = 900;

pub(crate) struct Traffic {
    /// `None` if no figures are kept.
    pub recorder: Option<Recorder>,
    pub references: References,
    /// This node's own.
    history: Mutex<History>,
    /// Slices that Redis has yet to get, each with its time.
    pub unsent: Mutex<VecDeque<(u64, Frame)>>,
    /// Held while they are sent, so that a reader can wait for all that came before it.
    #[cfg(feature = "redis")]
    pub sending: tokio::sync::Mutex<()>,
}

impl Traffic {
    pub(crate) fn open(
        keeps_figures: bool,
        folder: Option<&StateFolder>,
        now: u64,
    ) -> Result<Self, String> {
        let (mut history, references) = (History::default(), References::default());
        if let Some(folder) = folder {
            folder.read_traffic(now, |name, json| {
                _ = history.restore(name, json).or_else(|| references.restore(name, json))
            })?;
        }
        Ok(Self {
            recorder: keeps_figures.then(Recorder::default),
            references,
            history: history.into(),
            unsent: Mutex::default(),
            #[cfg(feature = "redis")]
            sending: Default::default(),
        })
    }
}

impl Engine {
    pub(crate) fn tend_traffic(&self, tick: usize) {
        self.traffic.recorder.iter().for_each(Recorder::tick);
        if tick.is_multiple_of(TICKS_PER_SLICE) {
            self.close_slice();
        }
        if tick.is_multiple_of(TICKS_PER_SAVE) {
            self.save_traffic();
        }
    }

    /// Moves what has been counted since the last time into the history.
    pub(crate) fn close_slice(&self) {
        let mut history = self.traffic.history.lock();
        let Some(slice) = self.traffic.recorder.as_ref().and_then(Recorder::take_slice) else {
            return;
        };
        let now = self.store.now();
        history.add(now, &slice);
        if self.store.is_shared() {
            let mut unsent = self.traffic.unsent.lock();
            unsent.push_back((now, slice));
            if unsent.len() > MOST_UNSENT {
                unsent.pop_front();
            }
        }
    }

    /// What it returns ends when they are on disk. The folder's thread logs a failure.
    pub(crate) fn save_traffic(&self) -> Option<impl Future + use<>> {
        let now = self.store.now();
        self.traffic.references.forget(now);
        self.traffic.history.lock().forget(now);
        if self.store.is_shared() {
            return None;
        }
        let (frames, references) =
            (self.traffic.history.lock().take_changed(), self.traffic.references.take_new());
        let rows = frames.into_iter().chain(references.iter().map(references::Note::row));
        Some(
            self.store
                .folder()?
                .writer()
                .write(rows.map(|row| Write::Traffic { row, now }).collect()),
        )
    }
}
