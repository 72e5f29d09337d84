//! Works out which count applies to a key, from the rule's limit, its `when` tables and overrides.

use std::fmt;

use smallvec::SmallVec;

use super::rule::Rule;
use super::when::When;
use crate::context::DecisionContext;
use crate::key::Key;
use crate::records::{Amount, IndexedOverride, Tier};
use crate::request::facts::Facts;
use crate::time::timestamp;
use crate::units::Factor;

/// One thing that sets or scales the count in force.
#[derive(Clone, Copy)]
pub(crate) enum CountSource<'a> {
    Limit(u64),
    When(&'a When),
    RuleOverride(&'a IndexedOverride),
    KeyOverride(&'a IndexedOverride),
}

impl Rule {
    /// Returns the count in force for `key`. Calls `on_source` with each count source that applies,
    /// in order.
    #[inline(always)]
    pub(crate) fn count<'a>(
        &'a self,
        key: &Key,
        facts: &Facts<'_>,
        context: &DecisionContext<'a>,
        on_source: impl FnMut(CountSource<'a>),
    ) -> u64 {
        self.count_where(key, |when| when.is_met(facts, context), context, on_source)
    }

    /// Returns the count in force for `key`, given which of the rule's `when` tables are met. Calls
    /// `on_source` with each count source that applies, in order.
    #[inline(always)]
    pub(crate) fn count_where<'a>(
        &'a self,
        key: &Key,
        is_when_met: impl Fn(&When) -> bool,
        context: &DecisionContext<'a>,
        mut on_source: impl FnMut(CountSource<'a>),
    ) -> u64 {
        if self.whens.is_empty()
            && context.records.is_none_or(|records| records.overrides.is_empty())
        {
            on_source(CountSource::Limit(self.limit.count));
            return self.limit.count;
        }
        self.changed_count(key, is_when_met, context, on_source)
    }

    /// Returns the count for `key` where a `when` or an override may change it.
    #[inline(never)]
    fn changed_count<'a>(
        &'a self,
        key: &Key,
        is_when_met: impl Fn(&When) -> bool,
        context: &DecisionContext<'a>,
        mut on_source: impl FnMut(CountSource<'a>),
    ) -> u64 {
        let overrides =
            context.records.map(|records| &records.overrides).filter(|all| !all.is_empty());
        let of_key = overrides.map_or(&[][..], |all| all.of_key(self.key_id, key));
        let of_rule = overrides.map_or(&[][..], |all| all.of_rule(self.name_id));
        let is_active =
            |entry: &&IndexedOverride| entry.ends == u64::MAX || context.now() < entry.ends;
        // Finds the override that sets the count, and the one that scales it. A timed override
        // hides a lasting one, except that a timed 50% over a lasting 1,000 gives 500.
        let top = |entries: &'a [IndexedOverride]| {
            let of_tier = |tier| entries.iter().filter(is_active).find(|entry| entry.tier == tier);
            let ranked = || of_tier(Tier::Timed).into_iter().chain(of_tier(Tier::Lasting));
            let count = ranked().find(|entry| is_count(entry.amount));
            let share = ranked().next().filter(|entry| !is_count(entry.amount));
            (count, share)
        };
        let when = |counts| {
            self.whens
                .iter()
                .find(|when| is_count(when.amount) == counts && is_when_met(when))
                .map(CountSource::When)
        };

        let (key_count, key_share) = top(of_key);
        let mut sources = SmallVec::<CountSource<'a>, 4>::new();
        match key_count {
            Some(entry) => sources.push(CountSource::KeyOverride(entry)),
            None => {
                let (rule_count, rule_share) = top(of_rule);
                sources.push(
                    rule_count
                        .map(CountSource::RuleOverride)
                        .or_else(|| when(true))
                        .unwrap_or(CountSource::Limit(self.limit.count)),
                );
                sources.extend(
                    when(false).into_iter().chain(rule_share.map(CountSource::RuleOverride)),
                );
            }
        }
        sources.extend(key_share.map(CountSource::KeyOverride));

        let mut base = 0;
        let mut factor = Factor::ONE;
        for source in sources {
            match source.amount() {
                Amount::Count(count) => base = count,
                Amount::Share(share) => factor = factor.times(share),
            }
            on_source(source);
        }
        let mut count = factor.of(base).min(self.greatest_count);
        for throttle in of_key.iter().filter(is_active).filter(|entry| entry.tier == Tier::Throttle)
        {
            if let Amount::Count(lowered) = throttle.amount
                && lowered < count
            {
                count = lowered;
                on_source(CountSource::KeyOverride(throttle));
            }
        }
        count
    }
}

impl CountSource<'_> {
    fn amount(self) -> Amount {
        match self {
            Self::Limit(count) => Amount::Count(count),
            Self::When(when) => when.amount,
            Self::RuleOverride(entry) | Self::KeyOverride(entry) => entry.amount,
        }
    }
}

impl fmt::Display for CountSource<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} by ", self.amount())?;
        let (source, entry) = match self {
            Self::Limit(_) => return f.write_str("the rule's limit"),
            Self::When(when) => return write!(f, "the `when` that holds {when}"),
            Self::RuleOverride(entry) => ("an override for the rule", entry),
            Self::KeyOverride(entry) if entry.tier == Tier::Throttle => ("a throttle", entry),
            Self::KeyOverride(entry) => ("an override for the key", entry),
        };
        f.write_str(source)?;
        if entry.tier == Tier::Lasting {
            Ok(())
        } else {
            write!(f, " until {:.0}", timestamp(entry.ends))
        }
    }
}

fn is_count(amount: Amount) -> bool {
    matches!(amount, Amount::Count(_))
}
