//! Rounds, cores, and the table.

use std::net::Ipv4Addr;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

pub(crate) const ROUND: Duration = Duration::from_secs(1);
pub(crate) const ROUNDS: usize = 7;
/// A case that needs no setting up between rounds has more and shorter ones.
pub(crate) const SHORT_ROUND: Duration = Duration::from_millis(300);
pub(crate) const SHORT_ROUNDS: usize = 21;

/// What is being measured has this core to itself.
pub(crate) const SUBJECT_CORE: usize = 0;
/// Redis, the load and the upstream share this one.
pub(crate) const OTHER_CORE: usize = 1;

#[derive(Clone, Default)]
pub(crate) struct Sample {
    pub per_second: f64,
    /// The cells of the table's further columns.
    pub details: Vec<f64>,
}

/// What a row shows in the column for targets.
#[derive(Clone, Copy)]
pub(crate) enum Target {
    /// The table has no such column.
    NoColumn,
    Unset,
    /// Tidegate's rate is to be at least so many times the baseline's.
    Ratio(f64),
}

impl Target {
    /// Returns the cell that says whether `ratio` meets the target.
    pub(crate) fn cell(self, ratio: f64) -> String {
        match self {
            Self::NoColumn => String::new(),
            Self::Unset => "  |".into(),
            Self::Ratio(least) if ratio >= least => format!(" {least} |"),
            Self::Ratio(least) => format!(" {least}: **missed** |"),
        }
    }
}

/// Starts a table that compares rates, with further columns for `details`.
pub(crate) fn heading(title: &str, details: &[&str]) {
    table(title, &[&["case", "Tidegate /s", "baseline /s", "ratio"], details].concat());
}

/// Starts a table with these `columns`.
pub(crate) fn table(title: &str, columns: &[&str]) {
    println!("\n### {title}\n\n| {} |\n|{}", columns.join(" | "), " --- |".repeat(columns.len()));
}

/// Starts a table whose rows have a target for their ratio, or may have.
pub(crate) fn heading_with_targets(title: &str, details: &[&str]) {
    heading(title, &[&["target"], details].concat());
}

/// Runs the two by turns, and prints the pair of rounds that has the median ratio.
pub(crate) fn compare(case: &str, ours: impl FnMut() -> Sample, theirs: impl FnMut() -> Sample) {
    compare_over(ROUNDS, case, Target::NoColumn, ours, theirs);
}

/// Like [`compare`], with so many `rounds`. It says whether the ratio meets its `target`.
pub(crate) fn compare_over(
    rounds: usize,
    case: &str,
    target: Target,
    mut ours: impl FnMut() -> Sample,
    mut theirs: impl FnMut() -> Sample,
) {
    // A shared machine's speed changes from second to second, so only neighbouring rounds are compared.
    let mut pairs: Vec<_> = (0..rounds).map(|_| (ours(), theirs())).collect();
    let ratio_of = |(ours, theirs): &(Sample, Sample)| ours.per_second / theirs.per_second;
    pairs.sort_by(|a, b| ratio_of(a).total_cmp(&ratio_of(b)));
    let (ours, theirs) = pairs.swap_remove(rounds / 2);
    let cell = |number: f64| format!("{number:.*}", if number < 50.0 { 2 } else { 0 });
    let details = ours
        .details
        .iter()
        .zip(&theirs.details)
        .map(|(ours, theirs)| format!(" {} / {} |", cell(*ours), cell(*theirs)));
    let ratio = ours.per_second / theirs.per_second;
    let target = target.cell(ratio);
    let details: String = details.collect();
    println!(
        "| {case} | {:.0} | {:.0} | {ratio:.2} |{target}{details}",
        ours.per_second, theirs.per_second
    );
}

/// Pins one thread, and those that it starts from now on.
pub(crate) fn pin(thread: u32, cores: impl ToString) {
    let status = Command::new("taskset")
        .args(["-cp", &cores.to_string(), &thread.to_string()])
        .stdout(Stdio::null())
        .status();
    assert!(status.expect("taskset is installed").success(), "the benchmark needs two cores");
}

pub(crate) fn pin_this_thread(cores: impl ToString) {
    let link = std::fs::read_link("/proc/thread-self").unwrap();
    pin(link.file_name().unwrap().to_str().unwrap().parse().unwrap(), cores);
}

pub(crate) fn unpin_this_thread() {
    pin_this_thread(format!("{SUBJECT_CORE},{OTHER_CORE}"));
}

/// The CPU time that the living threads of a process have had, in microseconds.
pub(crate) fn cpu_micros(process: u32) -> f64 {
    let threads = std::fs::read_dir(format!("/proc/{process}/task")).unwrap().flatten();
    let lines =
        threads.filter_map(|thread| std::fs::read_to_string(thread.path().join("schedstat")).ok());
    lines.map(|line| numbers(&line)[0] / 1e3).sum()
}

/// Names like those of users, and a walk over them that no cache predicts.
pub(crate) struct Keys(Vec<String>);

impl Keys {
    pub(crate) fn new(count: usize) -> Self {
        Self((0..count).map(Self::name).collect())
    }

    pub(crate) fn all(&self) -> &[String] {
        &self.0
    }

    #[inline]
    pub(crate) fn pick(&self, state: &mut u64) -> &String {
        &self.0[random(state, self.0.len() as u64) as usize]
    }

    /// Like [`pick`](Self::pick), but it writes the key anew and reads nothing from the list.
    #[inline]
    pub(crate) fn pick_anew(&self, state: &mut u64) -> String {
        Self::name(random(state, self.0.len() as u64) as usize)
    }

    fn name(index: usize) -> String {
        format!("user-{:08x}", index.wrapping_mul(2_654_435_761) as u32)
    }

    /// The key of rank `n` comes up in proportion to `1 / n`.
    pub(crate) fn pick_skewed(&self, state: &mut u64) -> &String {
        let share = random(state, 1 << 30) as f64 / f64::from(1 << 30);
        &self.0[(self.0.len() as f64).powf(share) as usize - 1]
    }
}

/// A state for [`random`] that no earlier round has started from.
pub(crate) fn new_seed() -> u64 {
    static SEEDS: AtomicU64 = AtomicU64::new(0);
    SEEDS.fetch_add(1, Relaxed)
}

/// A number below `choices`.
#[inline]
pub(crate) fn random(state: &mut u64, choices: u64) -> u64 {
    *state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
    ((*state >> 32) * choices) >> 32
}

/// The address of one of the `Keys`.
pub(crate) fn address_of(key: &str) -> Ipv4Addr {
    u32::from_str_radix(&key[5..], 16).unwrap().into()
}

/// p50 and p99, in microseconds.
pub(crate) fn percentiles(mut latencies: Vec<Duration>) -> [f64; 2] {
    latencies.sort_unstable();
    [50, 99].map(|percent| latencies[latencies.len() * percent / 100].as_secs_f64() * 1e6)
}

pub(crate) fn numbers(text: &str) -> Vec<f64> {
    text.split_whitespace().map(|number| number.parse().unwrap()).collect()
}

/// Runs it on this thread, and ends the tasks that it started.
pub(crate) fn block_on<T>(work: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(work)
}
