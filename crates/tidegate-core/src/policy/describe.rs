//! Rules in plain words.

use std::fmt;

use super::failure::ResponseMatcher;
use super::rule::{Mode, OnMissing, Rule, Throttle};
use crate::counter::Algorithm;
use crate::key::Source;
use crate::records::Amount;
use crate::records::ban::ScopeKind;
use crate::units::Span;

impl Rule {
    fn describe_failures(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(failures) = &self.failures else { return Ok(()) };

        write!(f, " Only failures count: responses where {}.", either(&failures.signs))?;
        if !failures.successes.is_empty() {
            write!(f, " A success is any other response where {}.", either(&failures.successes))?;
        }
        for (applies, words) in [
            (
                !failures.reserve,
                " They are counted afterwards, so parallel attempts can pass the count.",
            ),
            (failures.reset_on_success, " A success clears them."),
            (failures.last_chance, " One more attempt is tried, and refused only if it fails."),
        ] {
            f.write_str(if applies { words } else { "" })?;
        }
        Ok(())
    }

    fn describe_costs(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.true_cost {
            Some(header) => write!(
                f,
                " A request reserves {}, until a report or the response header {header} gives its true cost.",
                self.cost
            )?,
            None if self.cost != 1 => write!(f, " A request costs {}.", self.cost)?,
            None => {}
        }
        match self.refunds.is_empty() {
            true => Ok(()),
            false => write!(f, " The charge is given back where {}.", either(&self.refunds)),
        }
    }

    fn describe_changes(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for when in &self.whens {
            match when.amount {
                Amount::Count(count) => write!(f, " The count is {count} {when}.")?,
                Amount::Share(share) => write!(f, " The count is scaled to {share} {when}.")?,
            }
        }
        if let Some(delay) = self.delay {
            write!(
                f,
                " A request is held for up to {} until it fits.",
                Span::from_millis(delay.longest)
            )?;
        }
        if let Some(Throttle { rule, count, length }) = &self.throttle {
            write!(f, " Going over lowers the key's count under {rule} to {count} for {length}.")?;
        }
        f.write_str(match self.mode {
            Mode::Refuse => "",
            Mode::Flag => " A request over the limit passes, flagged.",
            Mode::Shadow => " It is a shadow: it counts and reports, but does nothing to anyone.",
        })
    }

    fn describe_ban(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(ban_policy) = self.ban_policy.as_ref().filter(|_| !self.counts_slots()) else {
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

    fn describe_algorithm(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (count, period) = (self.limit.count, self.limit.period);
        match &self.algorithm {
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
                    self.limit,
                    burst + count
                )
            }
        }
    }
}

/// The rule in plain words, without its name.
impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let parts = self.key.sources().map(describe_source).collect::<Vec<_>>();
        match parts.is_empty() {
            true => write!(f, "{} for all clients together", self.limit_in_words())?,
            false => write!(f, "{} for each {}", self.limit_in_words(), parts.join(" and "))?,
        }
        match self.matcher.as_ref().filter(|matcher| !matcher.is_empty()) {
            Some(matcher) => write!(f, ", on {matcher}")?,
            None => f.write_str(", on every request")?,
        }
        for exception in &self.exceptions {
            write!(f, ", except {exception}")?;
        }
        f.write_str(". ")?;
        match self.limit.count {
            0 => f.write_str("All are refused")?,
            _ => self.describe_algorithm(f)?,
        }
        write!(f, " ({}).", self.algorithm)?;
        self.describe_changes(f)?;
        self.describe_failures(f)?;
        self.describe_ban(f)?;
        self.describe_costs(f)?;
        if self.key.sources().all(Source::is_address) {
            return Ok(());
        }
        f.write_str(match self.on_missing {
            OnMissing::Ip => " A request without the key counts under its address.",
            OnMissing::Skip => " A request without the key is not counted.",
            OnMissing::Deny => " A request without the key is denied.",
        })
    }
}

fn either(signs: &[ResponseMatcher]) -> String {
    signs.iter().map(ToString::to_string).collect::<Vec<_>>().join(", or where ")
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
