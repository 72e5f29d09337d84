//! Requests over time, in steps that widen as the log goes on.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::Serialize;
use tidegate_core::timestamp;

/// In seconds. Each is a multiple of the one before.
const WIDTHS: [u64; 12] =
    [1, 5, 15, 60, 300, 900, 3_600, 21_600, 86_400, 604_800, 6_048_000, 604_800_000];
const MOST_STEPS: u64 = 120;

#[derive(Default)]
pub(super) struct Timeline {
    /// Which of the widths.
    zoom: usize,
    /// Allowed and refused requests, by the start of their step.
    steps: BTreeMap<u64, [u64; 2]>,
    /// The times of the first and the last.
    pub span: Option<(u64, u64)>,
}

#[derive(Serialize)]
pub(crate) struct Step {
    pub start: Timestamp,
    pub allowed: u64,
    pub refused: u64,
}

impl Timeline {
    #[inline]
    pub(super) fn add(&mut self, time: u64, is_allowed: bool) {
        let (first, last) = self.span.get_or_insert((time, time));
        (*first, *last) = (time.min(*first), time.max(*last));
        let (length, width) = (*last - *first, self.width());
        match self
            .steps
            .last_entry()
            .filter(|step| (*step.key()..step.key() + width).contains(&time))
        {
            Some(mut step) => step.get_mut()[usize::from(!is_allowed)] += 1,
            None => self.add_to_any(time, is_allowed, length),
        }
    }

    /// In milliseconds.
    pub(super) fn width(&self) -> u64 {
        WIDTHS[self.zoom] * 1000
    }

    /// Those with no request too.
    pub(super) fn steps(&self) -> Vec<Step> {
        let (first, last) = self.span.unwrap_or_default();
        let starts = (first - first % self.width()..=last).step_by(self.width() as usize);
        let step = |start| {
            let [allowed, refused] = self.steps.get(&start).copied().unwrap_or_default();
            Step { start: timestamp(start), allowed, refused }
        };
        starts.map(step).collect()
    }

    fn add_to_any(&mut self, time: u64, is_allowed: bool, length: u64) {
        while length / self.width() >= MOST_STEPS && self.zoom + 1 < WIDTHS.len() {
            self.zoom += 1;
            for (start, [allowed, refused]) in std::mem::take(&mut self.steps) {
                let counts = self.step(start);
                *counts = [counts[0] + allowed, counts[1] + refused];
            }
        }
        self.step(time)[usize::from(!is_allowed)] += 1;
    }

    fn step(&mut self, time: u64) -> &mut [u64; 2] {
        self.steps.entry(time - time % self.width()).or_default()
    }
}
