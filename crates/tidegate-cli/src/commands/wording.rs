//! The admin API's replies, in words.

use jiff::Timestamp;
use tidegate::{Action, AuditEntry, BanEntry, Page, Usage};

use crate::admin::messages::Status;
use crate::reply::wait_in_words;

pub(super) fn page<T>(
    page: &Page<T>,
    if_empty: &str,
    lines: impl Fn(&T) -> Vec<String>,
) -> Vec<String> {
    let more = page.next.iter().map(|next| format!("There are more: add --after {next}"));
    let lines: Vec<String> = page.items.iter().flat_map(lines).chain(more).collect();
    if lines.is_empty() { vec![if_empty.into()] } else { lines }
}

pub(super) fn ban(ban: &BanEntry) -> Vec<String> {
    let left = |ends: Timestamp| {
        wait_in_words((ends.as_second() - Timestamp::now().as_second()).max(1) as u64)
    };
    let until = ban
        .ends
        .map_or("with no end".into(), |ends| format!("until {} ({} left)", time(ends), left(ends)));
    let scope = match ban.scope.as_str() {
        "all" => String::new(),
        "rule" => " from its rule's requests".into(),
        host => format!(" from the {host}"),
    };
    let cause = match (&ban.rule, ban.strike) {
        (Some(rule), Some(strike @ 2..)) => format!("rule {rule}, strike {strike}"),
        (Some(rule), _) => format!("rule {rule}"),
        (None, _) => ban.by.clone().unwrap_or_default(),
    };
    let mut lines = vec![
        format!("{} is banned{scope} {until}", ban.subject),
        format!(
            "  since {}, by {cause}{} [{}]",
            time(ban.started),
            because(ban.reason.as_ref()),
            ban.id
        ),
    ];
    if !ban.failures.is_empty() {
        lines.push(format!(
            "  after failures at {}",
            ban.failures.iter().copied().map(time).collect::<Vec<_>>().join(", ")
        ));
    }
    lines
}

pub(super) fn lifted(ban: &BanEntry) -> Vec<String> {
    let count = ban
        .rule
        .as_ref()
        .map_or(String::new(), |rule| format!(", and cleared its count under {rule}"));
    vec![format!("Lifted the ban on {}{count}.", ban.subject)]
}

pub(super) fn usage(usage: &Usage) -> Vec<String> {
    let Usage { rule, subject, limit, used, remaining, .. } = usage;
    let mut line =
        format!("{subject} has used {used} of {limit} under {rule}, and has {remaining} left");
    if usage.in_flight > 0 {
        line += &format!(" ({} in flight)", usage.in_flight);
    }
    if *used > 0 {
        line += &format!("; more comes in {}", wait_in_words(usage.reset_after_ms.div_ceil(1000)));
    }
    [line + "."].into_iter().chain(usage.bans.iter().flat_map(ban)).collect()
}

pub(super) fn status(status: &Status) -> Vec<String> {
    let Status { version, store, rules, bans, memory_keys, .. } = status;
    let state = if status.ready { "ready" } else { "draining" };
    let mut lines = vec![
        format!("tidegate {version}: {state}, up for {}", wait_in_words(status.uptime_s)),
        status.outage.as_ref().map_or(format!("store: {store}"), |cause| {
            format!("store: {store} cannot be used, so this node counts in its own memory: {cause}")
        }),
        format!("rules: {rules}"),
        format!("bans: {bans}"),
        format!("in memory: {memory_keys} counters, {} KiB", status.memory_bytes.div_ceil(1024)),
    ];
    lines.extend(status.warnings.iter().map(|warning| format!("warning: {warning}")));
    lines
}

pub(super) fn change(entry: &AuditEntry) -> String {
    format!("{}  {}", time(entry.time), deed(entry))
}

pub(crate) fn deed(entry: &AuditEntry) -> String {
    let AuditEntry { subject, .. } = entry;
    let rule = entry.rule.as_deref().unwrap_or_default();
    let what = match entry.action {
        Action::Ban => match entry.ban.as_ref().and_then(|ban| ban.ends) {
            Some(ends) => format!("banned {subject} until {}", time(ends)),
            None => format!("banned {subject} with no end"),
        },
        Action::Unban => format!("lifted the ban on {subject}"),
        _ => format!("reset {subject} under {rule}"),
    };
    format!(
        "{} {what}{}",
        entry.by.clone().unwrap_or_else(|| format!("rule {rule}")),
        because(entry.reason.as_ref())
    )
}

fn because(reason: Option<&String>) -> String {
    reason.map_or(String::new(), |reason| format!(": {reason}"))
}

fn time(time: Timestamp) -> String {
    format!("{time:.0}")
}
