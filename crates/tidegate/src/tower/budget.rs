//! The memory that the bodies behind one layer share, unless its owner supplies another budget.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::http::BodyMemory;

/// The first bytes of a body take nothing from the budget, so that slow uploads cannot keep a login
/// out.
const UNBUDGETED_BYTES: usize = 16 << 10;

/// The memory for all the bodies that one layer has read.
#[derive(Clone)]
pub(super) struct Budget {
    max_bytes: usize,
    used: Arc<AtomicUsize>,
}

/// One body's part of a [`Budget`].
pub(super) struct Reservation {
    budget: Budget,
    bytes: usize,
}

impl Budget {
    pub(super) fn new(max_bytes: usize) -> Self {
        Self { max_bytes, used: Arc::default() }
    }

    pub(super) fn reservation(&self) -> Reservation {
        Reservation { budget: self.clone(), bytes: 0 }
    }
}

impl BodyMemory for Reservation {
    fn reserve(&mut self, bytes: usize) -> bool {
        let more = budgeted(self.bytes + bytes) - budgeted(self.bytes);
        let add =
            |used: usize| used.checked_add(more).filter(|used| *used <= self.budget.max_bytes);
        let fits = more == 0 || self.budget.used.try_update(Relaxed, Relaxed, add).is_ok();
        if fits {
            self.bytes += bytes;
        }
        fits
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.budget.used.fetch_sub(budgeted(self.bytes), Relaxed);
    }
}

fn budgeted(bytes: usize) -> usize {
    bytes.saturating_sub(UNBUDGETED_BYTES)
}
