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
