//! Which count applies.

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

/// One thing that has a say in the count.
#[derive(Clone, Copy)]
pub(crate) enum CountSource<'a> {
    Limit(u64),
    When(&'a When),
    RuleOverride(&'a IndexedOverride),
    KeyOverride(&'a IndexedOverride),
}

impl Rule {
    /// The count in force for `key`. `heard` is told where it came from, step by step.
    #[inline]
    pub(crate) fn count<'a>(
        &'a self,
        key: &Key,
        facts: &Facts<'_>,
        context: &DecisionContext<'a>,
        heard: impl FnMut(CountSource<'a>),
    ) -> u64 {
        self.count_where(key, |when| when.holds(facts, context), context, heard)
    }

    /// The count in force for `key`, where `when_holds` tells which of the rule's `when`s hold.
    #[inline]
    pub(crate) fn count_where<'a>(
        &'a self,
        key: &Key,
        when_holds: impl Fn(&When) -> bool,
        context: &DecisionContext<'a>,
        mut heard: impl FnMut(CountSource<'a>),
    ) -> u64 {
        let overrides = context
            .records
            .map(|records| &records.overrides)
            .filter(|overrides| !overrides.is_empty());
        if self.whens.is_empty() && overrides.is_none() {
            heard(CountSource::Limit(self.limit.count));
            return self.limit.count;
        }
        let (of_key, of_rule) =
            overrides.map_or((&[][..], &[][..]), |all| (all.of_key(self, key), all.of_rule(self)));
        let holds = |layer: &&IndexedOverride| layer.ends == u64::MAX || context.now() < layer.ends;
        // A timed override hides a lasting one, except that a percentage is of the count below it.
        let top = |layers: &'a [IndexedOverride]| {
            let of_tier = |tier| layers.iter().filter(holds).find(|layer| layer.tier == tier);
            let ranked = || of_tier(Tier::Timed).into_iter().chain(of_tier(Tier::Lasting));
            (
                ranked().find(|layer| is_count(layer.amount)),
                ranked().next().filter(|layer| !is_count(layer.amount)),
            )
        };
        let when = |counts| {
            self.whens
                .iter()
                .find(|when| is_count(when.amount) == counts && when_holds(when))
                .map(CountSource::When)
        };

        let (key_count, key_share) = top(of_key);
        let mut says = SmallVec::<[CountSource<'a>; 4]>::new();
        match key_count {
            Some(layer) => says.push(CountSource::KeyOverride(layer)),
            None => {
                let (rule_count, rule_share) = top(of_rule);
                says.push(
                    rule_count
                        .map(CountSource::RuleOverride)
                        .or_else(|| when(true))
                        .unwrap_or(CountSource::Limit(self.limit.count)),
                );
                says.extend(
                    when(false).into_iter().chain(rule_share.map(CountSource::RuleOverride)),
                );
            }
        }
        says.extend(key_share.map(CountSource::KeyOverride));

        let (mut base, mut factor) = (0, Factor::ONE);
        for say in says {
            match say.amount() {
                Amount::Count(count) => base = count,
                Amount::Share(share) => factor = factor.times(share),
            }
            heard(say);
        }
        let mut count = factor.of(base).min(self.greatest_count);
        for throttle in of_key.iter().filter(holds).filter(|layer| layer.tier == Tier::Throttle) {
            if let Amount::Count(lowered) = throttle.amount
                && lowered < count
            {
                count = lowered;
                heard(CountSource::KeyOverride(throttle));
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
            Self::RuleOverride(layer) | Self::KeyOverride(layer) => layer.amount,
        }
    }
}

impl fmt::Display for CountSource<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} by ", self.amount())?;
        let (source, layer) = match self {
            Self::Limit(_) => return f.write_str("the rule's limit"),
            Self::When(when) => return write!(f, "the `when` that holds {when}"),
            Self::RuleOverride(layer) => ("an override for the rule", layer),
            Self::KeyOverride(layer) if layer.tier == Tier::Throttle => ("a throttle", layer),
            Self::KeyOverride(layer) => ("an override for the key", layer),
        };
        f.write_str(source)?;
        if layer.tier == Tier::Lasting {
            Ok(())
        } else {
            write!(f, " until {:.0}", timestamp(layer.ends))
        }
    }
}

fn is_count(amount: Amount) -> bool {
    matches!(amount, Amount::Count(_))
}
