//! Text for the gate's log and warnings.

use tidegate::{Action, AuditEntry};

/// Describes an audit entry in one line, such as `alice lifted the ban on 192.0.2.1: a mistake`.
///
/// The line may quote what a client sent, so escape control characters before printing it.
pub fn describe_change(entry: &AuditEntry) -> String {
    let subject = &entry.subject;
    let rule = entry.rule.as_deref().unwrap_or_default();
    let detail = entry.detail.as_deref().unwrap_or_default();
    let what = match entry.action {
        Action::Ban => match entry.ban.as_ref().and_then(|ban| ban.ends) {
            Some(ends) => format!("banned {subject} until {ends:.0}"),
            None => format!("banned {subject} with no end"),
        },
        Action::Unban => format!("lifted the ban on {subject}"),
        Action::Reset => format!("reset {subject} under {rule}"),
        Action::LimitSet => format!("set {rule} for {subject}: {detail}"),
        Action::LimitUnset => format!("removed the override of {rule} for {subject}: {detail}"),
        Action::Throttle => format!("throttled {subject}: {detail}"),
        Action::AttrSet => format!("set attrs of {subject}: {detail}"),
        Action::AttrUnset => format!("removed {detail} from {subject}"),
        Action::SignalSet => format!("set the signal {subject} to {detail}"),
        Action::SignalUnset => format!("unset the signal {subject}"),
        _ => format!("ignored {subject}: {detail}"),
    };
    let who = entry.by.clone().unwrap_or_else(|| format!("rule {rule}"));
    match &entry.reason {
        Some(reason) => format!("{who} {what}: {reason}"),
        None => format!("{who} {what}"),
    }
}

/// Writes a number and a noun with a regular plural, such as `1 line` or `2,000 lines`.
pub(crate) fn counted(number: u64, noun: &str) -> String {
    let mut digits = number.to_string();
    for position in (1..=digits.len().saturating_sub(3)).rev().step_by(3) {
        digits.insert(position, ',');
    }
    format!("{digits} {noun}{}", if number == 1 { "" } else { "s" })
}

#[cfg(test)]
mod tests {
    use super::counted;

    #[test]
    fn counts_have_separators_and_plurals() {
        assert_eq!(counted(1, "line"), "1 line");
        assert_eq!(counted(999, "line"), "999 lines");
        assert_eq!(counted(1_000, "line"), "1,000 lines");
        assert_eq!(counted(123_456_789, "line"), "123,456,789 lines");
    }
}
