//! Numbers and times as the reports write them.

use jiff::Timestamp;

/// Writes a number with thousands separators, such as `12,345`.
pub(crate) fn grouped(number: u64) -> String {
    indicatif::HumanCount(number).to_string()
}

/// Writes a number and a noun with a regular plural, such as `1 line` or `2,000 lines`.
pub fn counted(number: u64, noun: &str) -> String {
    format!("{} {noun}{}", grouped(number), if number == 1 { "" } else { "s" })
}

pub(crate) fn percent(part: u64, whole: u64) -> String {
    let share = part as f64 * 100.0 / whole.max(1) as f64;
    if share > 0.0 && share < 0.1 { "under 0.1%".into() } else { format!("{share:.1}%") }
}

pub(crate) fn time(time: Timestamp) -> String {
    time.strftime("%F %T").to_string()
}
