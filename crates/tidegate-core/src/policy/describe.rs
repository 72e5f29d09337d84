//! Rules in plain words, and what about a valid policy may still surprise.

use std::fmt;

use super::rule::Throttle;
use super::{Mode, Need, OnMissing, Policy, Rule};
use crate::algorithm::Algorithm;
use crate::ban::ScopeKind;
use crate::failure::Sign;
use crate::key::Source;
use crate::live::Amount;
use crate::units::Span;

const USUAL_METHODS: [&str; 8] =
    ["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS", "QUERY"];

impl Policy {
    /// What is valid but probably not meant, each with its remedy.
    pub fn warnings(&self) -> Vec<String> {
        let mut warnings = Vec::new();
        if self.rules.is_empty() {
            warnings.push("there is no [[rule]], so every request passes".to_owned());
        }
        let on_address: Vec<&Rule> = self
            .rules
            .iter()
            .filter(|rule| rule.key.is_address() && rule.mode == Mode::Refuse)
            .collect();
        for rule in &self.rules {
            let mut warn =
                |warning: String| warnings.push(format!("rule {:?} {warning}", rule.name));
            if rule.key.can_be_invented() && !on_address.iter().any(|other| other.covers(rule)) {
                warn(format!(
                    "counts by {}, which a client can invent, and no rule on the client's address \
                     stands behind it: add one with key = \"ip\" for the same requests",
                    rule.key
                ));
            }
            if rule.lets_strangers_lock_out() {
                warn(
                    match rule
                        .key
                        .sources()
                        .all(|source| matches!(source, Source::Host | Source::Path))
                    {
                        true => format!(
                            "counts by {}, so one stranger can lock everyone out: add \"ip\" to its key",
                            rule.key
                        ),
                        false => format!(
                            "lets a stranger lock an account's owner out, by sending their {}: add \"ip\" to its \
                         key, or keep its count high and its ban short",
                            rule.key
                        ),
                    },
                );
            }
            if rule.failures.as_ref().is_some_and(|failures| failures.reset_on_success)
                && rule.key.is_address()
            {
                warn("resets an address on success, so a guesser who signs in to an account of their own \
                      between guesses is never stopped: add the account to its key".into());
            }
            if rule.limit.count > 0 && rule.cost > rule.terms.capacity {
                warn(format!(
                    "costs {} but admits at most {}, so it refuses every request",
                    rule.cost, rule.terms.capacity
                ));
            }
            for matcher in rule.matcher.iter().chain(&rule.exceptions) {
                if matcher.addresses.as_ref().is_some_and(|addresses| addresses.is_empty()) {
                    warn("names a file with no address in it".into());
                }
                for method in matcher
                    .methods
                    .iter()
                    .filter(|method| !USUAL_METHODS.contains(&method.as_str()))
                {
                    warn(format!("names the unusual method {method}: is it misspelt?"));
                }
            }
            if self.proxy.is_some()
                && self.admin.is_none()
                && rule.needs().iter().any(|need| matches!(need, Need::Attr(_)))
            {
                warn("reads an attr, which the proxy has only from `tidegate attr`: add an [admin] table".into());
            }
            let first_ban = rule.sentence.as_ref().and_then(|sentence| sentence.lengths[0]);
            if first_ban.is_some_and(|length| length.millis() < rule.terms.period)
                && rule.limit.count > 0
            {
                warn("has a ban shorter than its period: a client that tries again as soon as the ban ends is banned again".into());
            }
            if rule.counts_slots() && (rule.sentence.is_some() || rule.throttle.is_some()) {
                warn("counts requests in flight, which earn no ban or throttle: put those in another rule".into());
            }
        }
        warnings
    }
}

impl Rule {
    /// Whether this rule surely applies wherever `other` does.
    fn covers(&self, other: &Rule) -> bool {
        let matches = match (&self.matcher, &other.matcher) {
            (Some(ours), Some(theirs)) => ours.covers(theirs),
            (ours, _) => ours.as_ref().is_none_or(|ours| ours.is_empty()),
        };
        let overlaps = |exception| {
            other.matcher.as_ref().is_none_or(|theirs| theirs.may_share_paths(exception))
        };
        matches
            && self.exceptions.iter().all(|exception| {
                !overlaps(exception)
                    || other.exceptions.iter().any(|theirs| theirs.covers(exception))
            })
    }

    /// Tokens and cookies are a stranger's only if stolen, and an attr only where it is a guess.
    fn lets_strangers_lock_out(&self) -> bool {
        let fails = self.failures.is_some();
        let is_open = |source: &Source| {
            source.is_typed()
                || matches!(source, Source::Host | Source::Path)
                || (fails && matches!(source, Source::Attr(_) | Source::Header(_)))
        };
        (fails || self.bans()) && self.mode == Mode::Refuse && self.key.sources().all(is_open)
    }

    fn describe_failures(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(failures) = &self.failures else { return Ok(()) };

        write!(f, " Only failures count: responses where {}.", either(&failures.signs))?;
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
        let Some(sentence) = self.sentence.as_ref().filter(|_| !self.counts_slots()) else {
            return Ok(());
        };
        let from = match sentence.scope {
            ScopeKind::All => "every path",
            ScopeKind::Rule => "this rule's requests",
            ScopeKind::Host => "that host",
        };
        let lengths = sentence
            .lengths
            .iter()
            .map(|length| length.map_or("for good".into(), |length| format!("for {length}")));
        write!(
            f,
            " A refusal bans the key from {from} {}",
            lengths.collect::<Vec<_>>().join(", then ")
        )?;
        if sentence.lengths.len() > 1 {
            write!(f, ", starting over after {} without a ban", sentence.forget)?;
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

fn either(signs: &[Sign]) -> String {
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
