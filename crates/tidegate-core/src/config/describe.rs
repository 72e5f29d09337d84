//! Rules in plain words.

use std::fmt;

use crate::counter::Algorithm;
use crate::policy::failure::ResponseMatcher;
use crate::policy::{Mode, OnMissing, Rule, ScopeKind, Throttle};
use crate::records::Amount;
use crate::request::Source;
use crate::units::Span;

/// Returns what `rule` does, in plain English and without its name.
pub fn describe_rule(rule: &Rule) -> String {
    fmt::from_fn(|f| describe(rule, f)).to_string()
}

fn describe(rule: &Rule, f: &mut fmt::Formatter<'_>) -> fmt::Result {
    let parts = rule.key.sources().map(describe_source).collect::<Vec<_>>();
    if rule.denies {
        f.write_str("A 403 for every client")?;
    } else if parts.is_empty() {
        write!(f, "{} for all clients together", rule.limit_in_words())?;
    } else {
        write!(f, "{} for each {}", rule.limit_in_words(), parts.join(" and "))?;
    }
    match rule.matcher.as_ref().filter(|matcher| !matcher.is_empty()) {
        Some(matcher) => write!(f, ", on {matcher}")?,
        None => f.write_str(", on every request")?,
    }
    for exception in &rule.exceptions {
        write!(f, ", except {exception}")?;
    }
    if rule.denies {
        let shadow = " It is a shadow: it reports, but does nothing to anyone.";
        return write!(f, ".{}", if rule.is_shadow() { shadow } else { "" });
    }
    f.write_str(". ")?;
    match rule.limit.count {
        0 => f.write_str("All are refused")?,
        _ => describe_algorithm(rule, f)?,
    }
    write!(f, " ({}).", rule.algorithm)?;
    describe_changes(rule, f)?;
    describe_failures(rule, f)?;
    describe_ban(rule, f)?;
    describe_costs(rule, f)?;
    if rule.key.sources().all(Source::is_address) {
        return Ok(());
    }
    f.write_str(match rule.on_missing {
        OnMissing::Ip => " A request without the key counts under its address.",
        OnMissing::Skip => " A request without the key is not counted.",
        OnMissing::Deny => " A request without the key is denied.",
    })
}

fn describe_failures(rule: &Rule, f: &mut fmt::Formatter<'_>) -> fmt::Result {
    let Some(failures) = &rule.failures else { return Ok(()) };
    write!(f, " Only failures count: responses where {}.", any_of(&failures.failure_responses))?;
    if !failures.success_responses.is_empty() {
        let successes = any_of(&failures.success_responses);
        write!(f, " A success is any other response where {successes}.")?;
    }
    if !failures.reserve {
        f.write_str(" They are counted afterwards, so parallel attempts can pass the count.")?;
    }
    if failures.reset_on_success {
        f.write_str(" A success clears them.")?;
    }
    if failures.last_chance {
        f.write_str(" One more attempt is tried, and refused only if it fails.")?;
    }
    Ok(())
}

fn describe_costs(rule: &Rule, f: &mut fmt::Formatter<'_>) -> fmt::Result {
    match &rule.true_cost {
        Some(header) => write!(
            f,
            " A request reserves {}, until a report or the response header {header} gives its true cost.",
            rule.cost
        )?,
        None if rule.cost != 1 => write!(f, " A request costs {}.", rule.cost)?,
        None => {}
    }
    if rule.refunds.is_empty() {
        Ok(())
    } else {
        write!(f, " The charge is given back where {}.", any_of(&rule.refunds))
    }
}

fn describe_changes(rule: &Rule, f: &mut fmt::Formatter<'_>) -> fmt::Result {
    for when in &rule.whens {
        match when.amount {
            Amount::Count(count) => write!(f, " The count is {count} {when}.")?,
            Amount::Share(share) => write!(f, " The count is scaled to {share} {when}.")?,
        }
    }
    if let Some(delay) = rule.delay {
        write!(
            f,
            " A request is held for up to {} until it fits.",
            Span::from_millis(delay.longest)
        )?;
    }
    if let Some(Throttle { rule: lowered, count, length }) = &rule.throttle {
        write!(f, " Going over lowers the key's count under {lowered} to {count} for {length}.")?;
    }
    f.write_str(match rule.mode {
        Mode::Refuse => "",
        Mode::Flag => " A request over the limit passes, flagged.",
        Mode::Shadow => " It is a shadow: it counts and reports, but does nothing to anyone.",
    })
}

fn describe_ban(rule: &Rule, f: &mut fmt::Formatter<'_>) -> fmt::Result {
    let Some(ban_policy) = rule.ban_policy.as_ref().filter(|_| !rule.counts_slots()) else {
        return Ok(());
    };
    let from = match ban_policy.scope {
        ScopeKind::All => "every path",
        ScopeKind::Rule => "this rule's requests",
        ScopeKind::Host => "that host",
    };
    let lengths = ban_policy
        .lengths
        .iter()
        .map(|length| length.map_or("for good".into(), |length| format!("for {length}")));
    write!(
        f,
        " A refusal bans the key from {from} {}",
        lengths.collect::<Vec<_>>().join(", then ")
    )?;
    if ban_policy.lengths.len() > 1 {
        write!(f, ", starting over after {} without a ban", ban_policy.forget)?;
    }
    f.write_str(".")
}

fn describe_algorithm(rule: &Rule, f: &mut fmt::Formatter<'_>) -> fmt::Result {
    let count = rule.limit.count;
    let period = rule.limit.period;
    match &rule.algorithm {
        Algorithm::SlidingWindow { buckets } if count > *buckets => {
            let slice = Span::from_millis(period.millis().div_ceil(*buckets));
            write!(f, "Never more in any {period}; a hit may count up to {slice} longer")
        }
        Algorithm::SlidingWindow { .. } | Algorithm::SlidingLog => {
            write!(f, "Never more in any {period}, exactly")
        }
        Algorithm::Concurrency => {
            write!(f, "A slot is freed when its response ends, or else after {period}")
        }
        Algorithm::FixedWindow => {
            write!(
                f,
                "A window opens at the first hit; up to {} can pass around its edge",
                2 * count - 1
            )
        }
        Algorithm::CalendarWindow(zone) => {
            write!(
                f,
                "Windows follow the calendar in {zone}; up to {} can pass around an edge",
                2 * count
            )
        }
        Algorithm::TokenBucket { burst } => {
            write!(
                f,
                "A steady {} and {burst} at once, so at most {} can pass in {period}",
                rule.limit,
                burst + count
            )
        }
    }
}

fn any_of(matchers: &[ResponseMatcher]) -> String {
    matchers.iter().map(ToString::to_string).collect::<Vec<_>>().join(", or where ")
}

fn describe_source(source: &Source) -> String {
    match source {
        Source::Ip => "client address".into(),
        Source::Subnet => "client subnet".into(),
        Source::Bearer => "bearer token".into(),
        Source::Host | Source::Path => source.to_string(),
        _ => format!("value of {source}"),
    }
}
