//! What it costs to save a million active quotas to the state folder.

use std::time::{Duration, Instant};

use tidegate::Limiter;

use crate::measure::{self, Keys, OTHER_CORE, SUBJECT_CORE};
use crate::memory::at_once;

const LENGTH: Duration = Duration::from_secs(30);
/// The two limiters take turns this long, so that a change in the machine's speed meets both.
const TURN: Duration = Duration::from_millis(5);
/// The time is read after so many decisions.
const GROUP: u32 = 100;

#[derive(Default)]
struct Tally {
    decisions: u32,
    time: Duration,
    slowest_group: Duration,
}

pub(crate) fn run() {
    println!("\n### A million active quotas, with a state folder and without\n");
    println!(
        "| case | with /s | without /s | ratio | target | slowest {GROUP} decisions, ms | background CPU | file MiB |\n|{}",
        " --- |".repeat(8)
    );
    let keys = Keys::new(1_000_000);
    for algorithm in ["calendar-window", "sliding-window"] {
        let folder = tempfile::tempdir().unwrap();
        let rule = format!(
            "rule = [{{ name = 'r', key = 'attr.user', algorithm = '{algorithm}', limit = '1000000/1mo' }}]"
        );
        // The threads that a limiter starts go to the other core.
        measure::pin_this_thread(OTHER_CORE);
        let rules = [format!("{rule}\nstore.state_dir = '{}'", folder.path().display()), rule]
            .map(|policy| at_once(Limiter::from_toml(&policy)).unwrap().rule("r").unwrap());
        measure::pin_this_thread(SUBJECT_CORE);
        // With `&String` this would share its code with the rows beside `governor`, and stop that being inlined there.
        for rule in &rules {
            assert!(
                keys.all().iter().all(|key| at_once(rule.check_key(key.as_str())).is_allowed())
            );
        }

        let mut tallies = [Tally::default(), Tally::default()];
        let (started, mut state) = (Instant::now(), measure::new_seed());
        let cpu_before = measure::cpu_micros(std::process::id());
        while started.elapsed() < LENGTH {
            for (rule, tally) in rules.iter().zip(&mut tallies) {
                tally.take_turn(|| {
                    assert!(at_once(rule.check_key(keys.pick(&mut state).as_str())).is_allowed())
                });
            }
        }
        let cores = (measure::cpu_micros(std::process::id()) - cpu_before)
            / started.elapsed().as_micros() as f64;
        let file = std::fs::metadata(folder.path().join("tidegate.redb")).unwrap().len();
        let [with, without] =
            tallies.each_ref().map(|tally| f64::from(tally.decisions) / tally.time.as_secs_f64());
        let [slowest_with, slowest_without] =
            tallies.map(|tally| tally.slowest_group.as_secs_f64() * 1e3);
        println!(
            "| `check_key`, `{algorithm}` | {with:.0} | {without:.0} | {:.3} | 0.95{} | {slowest_with:.1} / {slowest_without:.1} | {:.0}% | {} |",
            with / without,
            if with / without < 0.95 { ": **missed**" } else { "" },
            (cores - 1.0) * 100.0,
            file >> 20
        );
    }
}

impl Tally {
    fn take_turn(&mut self, mut decide: impl FnMut()) {
        let started = Instant::now();
        let mut last = started;
        while last < started + TURN {
            (0..GROUP).for_each(|_| decide());
            let now = Instant::now();
            self.slowest_group = self.slowest_group.max(now - last);
            (self.decisions, last) = (self.decisions + GROUP, now);
        }
        self.time += last - started;
    }
}
