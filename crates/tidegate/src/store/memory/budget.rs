//! The memory that all shards may use together.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use parking_lot::Mutex;
use tidegate_core::units::Size;

const TICKS_PER_REPORT: usize = 240;

pub(super) struct Budget {
    cap: usize,
    used: AtomicUsize,
    evicted: AtomicU64,
    overflowed: AtomicU64,
    /// The pressure that was last logged, and the first tick for the next time.
    reported: Mutex<((u64, u64), usize)>,
}

impl Budget {
    pub(super) fn new(cap: usize) -> Self {
        Self {
            cap,
            used: 0.into(),
            evicted: 0.into(),
            overflowed: 0.into(),
            reported: Mutex::default(),
        }
    }

    pub(super) fn cap(&self) -> usize {
        self.cap
    }

    pub(super) fn used(&self) -> usize {
        self.used.load(Relaxed)
    }

    pub(super) fn has_room_for(&self, bytes: usize) -> bool {
        self.used() + bytes <= self.cap
    }

    pub(super) fn is_half_full(&self) -> bool {
        self.used() > self.cap / 2
    }

    /// Most charges change no size, and must not touch the shared total.
    #[inline(always)]
    pub(super) fn resized(&self, before: usize, after: usize) {
        if before != after {
            self.used.fetch_add(after.wrapping_sub(before), Relaxed);
        }
    }

    pub(super) fn note_evicted(&self, counters: usize) {
        self.evicted.fetch_add(counters as u64, Relaxed);
    }

    pub(super) fn note_overflowed(&self) {
        self.overflowed.fetch_add(1, Relaxed);
    }

    /// Logs any new pressure, about once a minute at most.
    pub(super) fn report(&self, tick: usize) {
        let (mut reported, (evicted, overflowed)) = (self.reported.lock(), self.pressure());
        let (before, due) = *reported;
        if (evicted, overflowed) != before && tick >= due {
            tracing::warn!(
                "the memory store is at its cap of {}: it dropped {} little-used counters early, and \
                 charged {} requests to shared counters; raise store.max_memory",
                Size(self.cap),
                evicted - before.0,
                overflowed - before.1,
            );
            *reported = ((evicted, overflowed), tick + TICKS_PER_REPORT);
        }
    }

    /// How many counters were evicted, and how many charges overflowed.
    pub(super) fn pressure(&self) -> (u64, u64) {
        (self.evicted.load(Relaxed), self.overflowed.load(Relaxed))
    }
}
