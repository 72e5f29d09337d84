//! Requests over time, in steps that widen as the log goes on.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::Serialize;
use tidegate_core::time::timestamp;

/// The possible widths of a step. Each is a multiple of the one before, so that steps can merge.
const STEP_SECONDS: [u64; 12] =
    [1, 5, 15, 60, 300, 900, 3_600, 21_600, 86_400, 604_800, 6_048_000, 604_800_000];
const MAX_STEPS: u64 = 120;

#[derive(Default)]
pub(super) struct Timeline {
    /// The position of the current step width in `STEP_SECONDS`.
    width_index: usize,
    /// Allowed and refused requests, by the start of their step.
    steps: BTreeMap<u64, Counts>,
    /// The times of the first and the last request.
    pub span: Option<(u64, u64)>,
}

#[derive(Clone, Copy, Default)]
struct Counts {
    allowed: u64,
    refused: u64,
}

impl Counts {
    #[inline]
    fn add(&mut self, is_allowed: bool) {
        self.allowed += u64::from(is_allowed);
        self.refused += u64::from(!is_allowed);
    }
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
        *first = time.min(*first);
        *last = time.max(*last);
        let length = *last - *first;
        let width = self.width();
        match self
            .steps
            .last_entry()
            .filter(|step| (*step.key()..step.key() + width).contains(&time))
        {
            Some(mut step) => step.get_mut().add(is_allowed),
            None => self.add_to_other_step(time, is_allowed, length),
        }
    }

    /// Returns the current width of a step, in milliseconds.
    pub(super) fn width(&self) -> u64 {
        STEP_SECONDS[self.width_index] * 1000
    }

    /// Returns every step from the first request to the last, including empty ones.
    pub(super) fn steps(&self) -> Vec<Step> {
        let (first, last) = self.span.unwrap_or_default();
        let starts = (first - first % self.width()..=last).step_by(self.width() as usize);
        let step = |start| {
            let Counts { allowed, refused } = self.steps.get(&start).copied().unwrap_or_default();
            Step { start: timestamp(start), allowed, refused }
        };
        starts.map(step).collect()
    }

    /// Counts a request outside the latest step. It first widens the steps if there would be too
    /// many.
    fn add_to_other_step(&mut self, time: u64, is_allowed: bool, length: u64) {
        while length / self.width() >= MAX_STEPS && self.width_index + 1 < STEP_SECONDS.len() {
            self.width_index += 1;
            for (start, Counts { allowed, refused }) in std::mem::take(&mut self.steps) {
                let counts = self.step(start);
                counts.allowed += allowed;
                counts.refused += refused;
            }
        }
        self.step(time).add(is_allowed);
    }

    fn step(&mut self, time: u64) -> &mut Counts {
        self.steps.entry(time - time % self.width()).or_default()
    }
}
