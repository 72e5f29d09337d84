//! What the traffic has been: counted as it passes, and kept for a day.

use std::collections::VecDeque;

use parking_lot::Mutex;

use super::history::{Frame, FrameId, History, TrafficRow};
use super::recorder::Recorder;
use super::references::{Note, References};

/// Slices wait for a shared store for about half an hour.
const MOST_UNSENT: usize = 900;

/// One node's figures on the traffic. They move from the recorder to the history in slices of a few seconds.
pub(crate) struct Traffic {
    /// `None` if no figures are kept.
    pub recorder: Option<Recorder>,
    pub references: References,
    /// Slices that a shared store has yet to get, each with its time.
    pub unsent: Mutex<VecDeque<(u64, Frame)>>,
    /// Locked while slices are sent, so that a reader can wait for all that came before it.
    #[cfg(feature = "redis")]
    pub sending: tokio::sync::Mutex<()>,
    history: Mutex<History>,
    /// Whether slices go to a shared store.
    is_shared: bool,
}

impl Traffic {
    pub(crate) fn new(keeps_figures: bool, is_shared: bool) -> Self {
        Self {
            recorder: keeps_figures.then(Recorder::default),
            references: References::default(),
            unsent: Mutex::default(),
            #[cfg(feature = "redis")]
            sending: tokio::sync::Mutex::default(),
            history: Mutex::default(),
            is_shared,
        }
    }

    /// Takes back a row of the state folder. A row that is not understood is ignored.
    pub(crate) fn restore(&self, name: &str, text: &str) {
        if self.history.lock().restore(name, text).is_none() {
            self.references.restore(name, text);
        }
    }

    /// Moves what has been counted since the last slice into the history.
    pub(crate) fn close_slice(&self, now: u64) {
        let mut history = self.history.lock();
        let Some(slice) = self.recorder.as_ref().and_then(Recorder::take_slice) else { return };
        history.add(now, &slice);
        if self.is_shared {
            let mut unsent = self.unsent.lock();
            unsent.push_back((now, slice));
            if unsent.len() > MOST_UNSENT {
                unsent.pop_front();
            }
        }
    }

    /// This node's own frames with these `ids`.
    pub(crate) fn frames(&self, ids: &[FrameId]) -> Vec<Frame> {
        ids.iter().map(|id| self.history.lock().get(*id)).collect()
    }

    pub(crate) fn forget_expired(&self, now: u64) {
        self.references.forget(now);
        self.history.lock().forget(now);
    }

    /// The frames and notes that have changed since the last call, as rows for the state folder.
    pub(crate) fn take_changed_rows(&self) -> Vec<TrafficRow> {
        let mut rows = self.history.lock().take_changed();
        rows.extend(self.references.take_new().iter().map(Note::row));
        rows
    }
}
