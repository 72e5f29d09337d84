//! Numbers and times as the reports write them.

use jiff::Timestamp;
pub(crate) use tidegate_core::wording::{counted, grouped};

pub(crate) fn percent(part: u64, whole: u64) -> String {
    let share = part as f64 * 100.0 / whole.max(1) as f64;
    if share > 0.0 && share < 0.1 { "under 0.1%".into() } else { format!("{share:.1}%") }
}

pub(crate) fn time(time: Timestamp) -> String {
    time.strftime("%F %T").to_string()
}
