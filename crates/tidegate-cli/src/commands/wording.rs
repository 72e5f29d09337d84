//! Formats the admin API's replies as text.

use std::collections::BTreeSet;

use jiff::Timestamp;
use tidegate::http::wait_in_words;
use tidegate::{
    AttrEffect, AuditEntry, BanEntry, Findings, Forgiveness, LimitEntry, OverrideEffect, Page,
    SignalEntry, Usage,
};
use tidegate_server::admin::messages::Status;
use tidegate_server::describe_change;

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
            "  since {}, by {cause}{} (id {})",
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
    lines.extend(note(ban));
    lines
}

pub(super) fn lifted(ban: &BanEntry) -> Vec<String> {
    let count = ban
        .rule
        .as_ref()
        .map_or(String::new(), |rule| format!(", and cleared its count under {rule}"));
    [format!("Lifted the ban on {}{count}.", ban.subject)].into_iter().chain(note(ban)).collect()
}

pub(super) fn limit(limit: &LimitEntry) -> String {
    let LimitEntry { id, rule, count, by, .. } = limit;
    let subject = limit.subject.as_deref().unwrap_or("all keys");
    let kind = if limit.throttle { "throttled by rule" } else { "by" };
    format!("{rule}: {count} for {subject}{}, {kind} {by} (id {id})", until(limit.ends))
}

pub(super) fn effect(effect: &OverrideEffect) -> Vec<String> {
    let OverrideEffect { rule, limit_in_words, sources, .. } = effect;
    let subject = effect.subject.as_deref().unwrap_or("Each key");
    let mut lines = vec![format!(
        "{subject} now gets {limit_in_words} under {rule}: {}.",
        sources.join(", then ")
    )];
    if let Some(note) = &effect.note {
        lines.push(format!("  note: {note}"));
    }
    lines
}

/// Names the subject if there is only one, and gives each note once.
pub(super) fn attr_effects(effects: &[AttrEffect]) -> Vec<String> {
    let mut lines = Vec::new();
    if let [AttrEffect { subject, attrs, .. }] = effects {
        let pairs: Vec<String> =
            attrs.iter().map(|(name, value)| format!("{name}={value}")).collect();
        lines.extend(
            (!pairs.is_empty()).then(|| format!("{subject} now has {}.", pairs.join(", "))),
        );
    }
    let notes: BTreeSet<&String> = effects.iter().flat_map(|effect| &effect.notes).collect();
    lines.extend(notes.into_iter().map(|note| format!("  note: {note}")));
    lines
}

pub(super) fn signal(signal: &SignalEntry) -> Vec<String> {
    let unused = if signal.tested { "" } else { " (no `when` tests it)" };
    vec![format!("{} is {}{}{unused}", signal.name, signal.value, until(signal.ends))]
}

pub(super) fn usage(usage: &Usage) -> Vec<String> {
    let Usage { rule, subject, limit, used, remaining, .. } = usage;
    let mut line =
        format!("{subject} has used {used} of {limit} under {rule}, and has {remaining} left");
    if usage.refuses_everyone {
        line = format!("{rule} refuses every request that it matches, whoever sends it");
    }
    if let Some(denial) = &usage.denial {
        line = format!("{rule} is a rule that denies. {}", denial.trim_end_matches('.'));
    }
    if let Some(deciding) = &usage.depends_on {
        let highest = usage.highest_limit.map(|highest| format!(" of up to {highest}"));
        line = format!(
            "{subject} has used {used}{} under {rule}; its limit depends on {deciding}, \
             and requests with a high enough limit still pass",
            highest.unwrap_or_default()
        );
    }
    if usage.in_flight > 0 {
        line += &format!(" ({} in flight)", usage.in_flight);
    }
    if *used > 0 && usage.depends_on.is_none() {
        line += &format!("; more comes in {}", wait_in_words(usage.reset_after_ms.div_ceil(1000)));
    }
    [line + "."].into_iter().chain(usage.bans.iter().flat_map(ban)).collect()
}

pub(super) fn findings(findings: &Findings) -> Vec<String> {
    let keys: Vec<&str> = findings.keys.iter().map(|key| key.subject.as_str()).collect();
    let verdict = match &findings.depends_on {
        _ if findings.blocked => "This client is blocked".into(),
        Some(deciding) => format!("Whether this client is blocked depends on {deciding}"),
        None => "This client is not blocked".into(),
    };
    let mut lines = vec![format!("{verdict}: {}", keys.join(", "))];
    lines.extend(findings.denied.then(|| "It is on the policy's deny list.".into()));
    lines.extend(findings.bans.iter().flat_map(ban));
    let mut blocking_first: Vec<&Usage> = findings.usage.iter().collect();
    blocking_first
        .sort_by_key(|usage| (!usage.blocks, usage.depends_on.is_none(), usage.used == 0));
    for counted in blocking_first {
        lines.extend(
            usage(counted)
                .into_iter()
                .map(|line| if counted.blocks { format!("BLOCKS: {line}") } else { line }),
        );
        if counted.denial.is_none() {
            lines.push(format!("  count: {}", counted.sources.join(", then ")));
        }
    }
    lines.extend(findings.overrides.iter().map(|change| format!("override: {}", limit(change))));
    lines.extend(findings.attrs.iter().map(|attr| format!("attr: {}={}", attr.name, attr.value)));
    let related = findings.related.iter().filter(|key| key.blocked);
    lines.extend(related.map(|key| format!("It was refused together with {}, which is blocked. If that is the same client: tidegate forgive {}", key.subject, key.handle)));
    lines
}

pub(super) fn forgiveness(
    Forgiveness { bans, cleared, throttles, now, .. }: &Forgiveness,
) -> Vec<String> {
    let mut lines: Vec<String> =
        bans.iter().map(|ban| format!("Lifted the ban on {}.", ban.subject)).collect();
    lines.extend(cleared.iter().map(|usage| {
        format!("Cleared {} for {} under {}.", usage.used, usage.subject, usage.rule)
    }));
    lines.extend(throttles.iter().map(|throttle| format!("Removed {}", limit(throttle))));
    let is_kept_quota = |usage: &&Usage| {
        usage.is_quota && usage.used > 0 && (usage.blocks || usage.depends_on.is_some())
    };
    let is_own = |usage: &&Usage| now.keys.iter().any(|key| key.handle == usage.handle);
    let quotas: Vec<&Usage> = now.usage.iter().filter(is_kept_quota).collect();
    if lines.is_empty() && quotas.is_empty() {
        lines.push("There was nothing of its own to lift.".into());
    }
    for quota in &quotas {
        let remedy = if is_own(quota) {
            "add --quotas".into()
        } else {
            format!("run `tidegate reset` on {}", quota.subject)
        };
        let rule = &quota.rule;
        lines.push(if quota.refusal_bans {
            format!(
                "Left the quota under {rule} used up, so the client will be BANNED AGAIN by its next \
                 request over that quota. To prevent that and give the quota back, {remedy}."
            )
        } else {
            format!("Left the quota under {rule} as it is. To give it back, {remedy}.")
        });
    }
    if now.blocked && quotas.is_empty() {
        lines.push("What is left concerns others too, or was set by an operator.".into());
    }
    let is_clear =
        !now.blocked && now.depends_on.is_none() && !now.related.iter().any(|key| key.blocked);
    lines
        .into_iter()
        .chain(findings(now).into_iter().take(if is_clear { 1 } else { usize::MAX }))
        .collect()
}

pub(super) fn status(status: &Status) -> Vec<String> {
    let Status { version, store, rules, bans, memory_keys, .. } = status;
    let state = if status.ready { "ready" } else { "draining" };
    let mut lines = vec![
        format!("tidegate {version}: {state}, up for {}", wait_in_words(status.uptime_s)),
        status.outage.as_ref().map_or(format!("store: {store}"), |cause| {
            format!(
                "store: {store} cannot be used, so on_outage applies, for a fleet of {}: {cause}",
                status.fleet_size
            )
        }),
        format!("rules: {rules}"),
        format!("bans: {bans}"),
        format!("in memory: {memory_keys} counters, {} KiB", status.memory_bytes.div_ceil(1024)),
    ];
    if status.delayed > 0 {
        lines.push(format!("held by max_delay: {}", status.delayed));
    }
    lines.extend(
        status
            .shadow_refused
            .iter()
            .map(|(rule, count)| format!("shadow rule {rule}: would have refused {count}")),
    );
    lines.extend(status.signals.iter().flat_map(signal).map(|signal| format!("signal: {signal}")));
    lines.extend(status.nodes.iter().enumerate().map(|(index, node)| {
        let differs = if node.policy == status.nodes[0].policy { "" } else { " DIFFERS" };
        format!(
            "node: {}, version {}, policy {}{}",
            node.name,
            node.version,
            node.policy,
            if index == 0 { " (this one)" } else { differs }
        )
    }));
    lines.extend(status.warnings.iter().map(|warning| format!("warning: {warning}")));
    lines.extend(status.notes.iter().map(|note| format!("note: {note}")));
    lines
}

pub(super) fn change(entry: &AuditEntry) -> String {
    format!("{}  {}", time(entry.time), describe_change(entry))
}

fn note(ban: &BanEntry) -> Option<String> {
    ban.note.as_ref().map(|note| format!("  note: {note}"))
}

fn until(ends: Option<Timestamp>) -> String {
    ends.map_or(String::new(), |ends| format!(" until {}", time(ends)))
}

fn because(reason: Option<&String>) -> String {
    reason.map_or(String::new(), |reason| format!(": {reason}"))
}

fn time(time: Timestamp) -> String {
    format!("{time:.0}")
}
