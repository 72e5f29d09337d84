//! What a rule will do with a client's next request, as far as its keys alone can tell.

use crate::charge::Charge;
use crate::context::DecisionContext;
use crate::counter::Reading;
use crate::key::{Key, Subject};
use crate::policy::count::CountSource;
use crate::policy::matcher::Matcher;
use crate::policy::when::When;
use crate::policy::{Mode, Policy, Rule};
use crate::records::{Amount, Records};
use crate::request::facts::Facts;
use crate::request::{Request, Source};

/// The counts that can apply to one key under one rule.
#[derive(Debug)]
pub struct Forecast {
    /// The count for a request that carries nothing but the client's keys, or the one that its
    /// refused request had.
    pub count: u64,
    /// Where that count comes from, step by step.
    pub sources: Vec<String>,
    /// The lowest count that one of the client's requests can have.
    pub lowest: u64,
    /// The highest such count.
    pub highest: u64,
    /// What in a request decides between those counts, in words.
    pub deciding: String,
    /// Whether the rule matches the client's requests: all, none, or if `None` some of them.
    matches: Option<bool>,
    /// Whether an override or a throttle of this key changes the count.
    is_for_key: bool,
}

/// What a rule does with a client's next request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ExpectedVerdict {
    /// The rule lets the request pass.
    Passes,
    /// The rule refuses the request, if it matches it.
    Blocks,
    /// The rule refuses the request under some of the counts that can apply, and not under others.
    Depends,
    /// The rule refuses some requests whoever sends them, as a trap does, so it does not block this client.
    Closed,
}

impl Forecast {
    /// The counts that can apply to `key`, for a client that also has the keys in `client`.
    /// `refused_with` is the count that applied to the one request that is being asked about.
    pub fn new(
        policy: &Policy,
        rule: &Rule,
        key: &Key,
        client: &[Subject],
        refused_with: Option<u64>,
        context: &DecisionContext<'_>,
    ) -> Self {
        let own = Subject::new(&rule.key, key);
        let subjects = || client.iter().chain([&own]);
        let address = subjects().find_map(Subject::address);
        let request = address.map_or(Request::new(), |address| Request::new().ip(address));
        let attrs = known_attrs(subjects(), context.records);
        let mut facts = Facts::new(&request, &policy.clients);
        facts.attached.extend(attrs.iter().map(|(name, value)| (name.as_str(), value.as_str())));

        let undecided = |when: &&When| {
            when.is_met_now(context)
                && when.matcher.as_ref().is_some_and(|matcher| matcher.predict(&facts).is_none())
        };
        let open: Vec<&When> = rule.whens.iter().filter(undecided).collect();
        // Returns the count if, of the open `when`s, those that are assumed are met and no others.
        let count_if = |assumed: [Option<&When>; 2], on_source: &mut dyn FnMut(CountSource<'_>)| {
            let holds = |when: &When| match when
                .matcher
                .as_ref()
                .map_or(Some(true), |matcher| matcher.predict(&facts))
            {
                Some(matches) => matches && when.is_met_now(context),
                None => assumed.into_iter().flatten().any(|other| std::ptr::eq(other, when)),
            };
            rule.count_where(key, holds, context, on_source)
        };
        let (mut sources, mut is_for_key) = (Vec::new(), false);
        let usual = count_if([None; 2], &mut |source| {
            is_for_key |= matches!(source, CountSource::KeyOverride(_));
            sources.push(source.to_string());
        });
        // One `when` can set the count, and one can scale it.
        let choices = |sets_count: bool| {
            let whens = open
                .iter()
                .filter(move |when| matches!(when.amount, Amount::Count(_)) == sets_count);
            whens.copied().map(Some).chain([None])
        };
        let pairs =
            choices(true).flat_map(|setting| choices(false).map(move |scaling| [setting, scaling]));
        let mut counts: Vec<u64> = pairs.map(|assumed| count_if(assumed, &mut |_| {})).collect();
        let mut count = usual;
        if let Some(seen) = refused_with.filter(|seen| counts.contains(seen)) {
            (count, counts) = (seen, vec![seen]);
        }
        let lowest = counts.iter().copied().fold(count, u64::min);
        let highest = counts.iter().copied().fold(count, u64::max);
        let deciding = in_words(open.iter().flat_map(|when| &when.matcher));
        if count != usual {
            sources = vec![format!("{count} by the `when` that holds for its refused request")];
        } else if lowest != highest {
            sources.push(format!("from {lowest} to {highest}, depending on {deciding}"));
        }
        let matches = matches_client(policy, rule, &facts);
        Self { count, sources, lowest, highest, deciding, matches, is_for_key }
    }

    /// Whether the rule can match any request of the client's.
    pub fn can_match(&self) -> bool {
        self.matches != Some(false)
    }

    /// What the rule does next, given looks at the key's counter under the lowest and the highest count.
    pub fn expected_verdict(
        &self,
        lowest: (&Charge<'_>, &Reading),
        highest: (&Charge<'_>, &Reading),
        now: u64,
    ) -> ExpectedVerdict {
        let rule = lowest.0.rule;
        let refuses = |(look, reading): (&Charge<'_>, &Reading)| {
            let is_delayed =
                |fits_at: u64| rule.delay.is_some_and(|delay| fits_at <= now + delay.longest);
            !look.terms.fits(reading.used, rule.cost)
                && !look.terms.fits_at(reading, rule.cost).is_some_and(is_delayed)
        };
        let never_fits = rule.cost > highest.0.terms.capacity;
        if rule.mode != Mode::Refuse || !self.can_match() || !refuses(lowest) {
            ExpectedVerdict::Passes
        } else if never_fits && self.matches.is_none() && !self.is_for_key {
            ExpectedVerdict::Closed
        } else if refuses(highest) {
            ExpectedVerdict::Blocks
        } else {
            ExpectedVerdict::Depends
        }
    }
}

/// Whether `rule` matches the requests of a client of which only `facts` are known. `None` if it
/// matches some of them.
fn matches_client(policy: &Policy, rule: &Rule, facts: &Facts<'_>) -> Option<bool> {
    let is_exempt = facts.client.is_some_and(|client| policy.clients.allows(client))
        || rule.exceptions.iter().any(|exception| exception.predict(facts) == Some(true));
    if is_exempt {
        return Some(false);
    }
    rule.matcher.as_ref().map_or(Some(true), |matcher| matcher.predict(facts))
}

/// The attrs that requests with these keys have: those in the keys, and those that operators have
/// attached. As in a request, the first value of each name stands.
pub fn known_attrs<'s>(
    subjects: impl Iterator<Item = &'s Subject> + Clone,
    records: Option<&Records>,
) -> Vec<(String, String)> {
    let mut attrs: Vec<(String, String)> = Vec::new();
    let mut add = |name: &str, value: &str| {
        if attrs.iter().all(|(known, _)| known != name) {
            attrs.push((name.into(), value.into()));
        }
    };
    for (source, value) in subjects.clone().flat_map(Subject::text_parts) {
        if let Source::Attr(name) = source {
            add(name, value);
        }
    }
    let Some(records) = records else { return attrs };
    for attr in subjects
        .clone()
        .filter(|subject| subject.range().is_none())
        .flat_map(|subject| records.attrs().on(subject))
    {
        add(&attr.name, &attr.value);
    }
    // The rest follow from those attrs and from the address, exactly as they do for a request.
    let address = subjects.clone().find_map(Subject::address);
    let request = address.map_or(Request::new(), |address| Request::new().ip(address));
    let mut facts = Facts::new(&request, &Default::default());
    facts.attached.extend(attrs.iter().map(|(name, value)| (name.as_str(), value.as_str())));
    // This fails only for a key with hundreds of values, and here each has one.
    let _ = records.attrs().attach(&mut facts);
    facts.attached.iter().map(|(name, value)| ((*name).into(), (*value).into())).collect()
}

/// What the matchers read, such as `attr.plan and the path`.
fn in_words<'m>(matchers: impl Iterator<Item = &'m Matcher>) -> String {
    let mut parts = std::collections::BTreeSet::new();
    for matcher in matchers {
        parts.extend(matcher.needs().map(|need| need.to_string()));
        parts.extend(matcher.addresses.as_ref().map(|_| "the address".to_owned()));
    }
    parts.into_iter().collect::<Vec<_>>().join(" and ")
}
