//! A compiled rule.

use http::{HeaderName, StatusCode};
use smol_str::SmolStr;

use super::ban::BanPolicy;
use super::failure::{FailurePolicy, ResponseMatcher};
use super::label::Label;
use super::matcher::{Matcher, Place};
use super::needs::Need;
use super::store::OnOutage;
use super::when::When;
use crate::counter::{Algorithm, MAX_FILL, Shape, Terms};
use crate::digest::digest;
use crate::key::{Key, KeySpec};
use crate::records::{Amount, Override};
use crate::request::Source;
use crate::request::facts::Facts;
use crate::units::{DAY, Limit, MAX_COUNT, Span};

/// One limit, on some requests, counted by one key.
#[derive(Clone, Debug)]
pub struct Rule {
    pub(crate) name: SmolStr,
    pub(crate) label: &'static Label,
    pub(crate) index: usize,
    pub(crate) id: RuleId,
    /// The id under which overrides for the whole rule are indexed.
    pub(crate) name_id: u64,
    /// The id under which overrides for single keys are indexed.
    pub(crate) key_id: u64,
    pub(crate) mode: Mode,
    /// Whether it has `action = "deny"`. Its count is then 0, and it has no counters.
    pub(crate) denies: bool,
    pub(crate) on_outage: OnOutage,
    pub(crate) whens: Vec<When>,
    pub(crate) greatest_count: u64,
    pub(crate) throttle: Option<Throttle>,
    pub(crate) delay: Option<Delay>,
    pub(crate) matcher: Option<Matcher>,
    pub(crate) exceptions: Vec<Matcher>,
    pub(crate) key: KeySpec,
    pub(crate) on_missing: OnMissing,
    pub(crate) limit: Limit,
    pub(crate) algorithm: Algorithm,
    /// The counter's terms when the rule's own count is in force.
    pub(crate) terms: Terms,
    pub(crate) cost: u64,
    pub(crate) failures: Option<FailurePolicy>,
    /// Responses for which the charge is given back.
    pub(crate) refunds: Vec<ResponseMatcher>,
    /// The response header that gives the true cost, if `cost` is only an estimate.
    pub(crate) true_cost: Option<HeaderName>,
    pub(crate) ban_policy: Option<BanPolicy>,
    pub(crate) pages: RefusalPages,
    /// Whether the rule refuses, has no `when` or `except`, and awaits no outcome. It is worked out
    /// once, when the rule joins its policy.
    pub(crate) only_counts: bool,
}

/// A digest of a rule's name, key and algorithm. Counters are stored under it, so it is part of the
/// stored formats.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RuleId(pub u64);

/// The response bodies that a rule uses for its refusals, in place of the built-in ones.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct RefusalPages {
    /// The body for a browser.
    pub html: Option<String>,
    /// The body for any other client.
    pub json: Option<String>,
}

/// What a rule does with a request that is over its limit.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Mode {
    Refuse,
    Flag,
    Shadow,
}

/// A rule's `throttle`: a key that goes over the limit gets `count` under `rule`, for `length`.
#[derive(Clone, Debug)]
pub(crate) struct Throttle {
    pub rule: String,
    pub count: u64,
    pub length: Span,
}

/// How a rule delays requests that are over its limit: its `max_delay` and `max_queue`.
#[derive(Clone, Copy, Debug)]
pub struct Delay {
    /// The longest that a request may be delayed, in milliseconds.
    pub longest: u64,
    /// How many requests one node may delay at a time.
    pub queue: usize,
}

/// What a rule does with a request that lacks its key.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum OnMissing {
    Ip,
    Skip,
    Deny,
}

impl Rule {
    /// Returns the rule's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Returns the rule's position in its policy, from 0.
    #[inline]
    pub fn index(&self) -> usize {
        self.index
    }

    /// Returns the id under which the rule's counters are stored.
    #[inline]
    pub fn id(&self) -> RuleId {
        self.id
    }

    /// Returns what the rule counts by.
    pub fn key(&self) -> &KeySpec {
        &self.key
    }

    /// Returns the count and the period that the policy gives the rule.
    pub fn limit(&self) -> Limit {
        self.limit
    }

    /// Returns the algorithm with which the rule counts.
    pub fn algorithm(&self) -> &Algorithm {
        &self.algorithm
    }

    /// Returns the rule's own refusal pages.
    pub fn pages(&self) -> &RefusalPages {
        &self.pages
    }

    /// Returns whether the rule only counts and reports, and never refuses or bans.
    pub fn is_shadow(&self) -> bool {
        self.mode == Mode::Shadow
    }

    /// Returns whether the rule denies all the requests that it matches, and counts none.
    pub fn denies(&self) -> bool {
        self.denies
    }

    /// Returns whether the rule counts only failed attempts.
    pub fn counts_failures(&self) -> bool {
        self.failures.is_some()
    }

    /// Returns whether the rule is a quota: it counts requests or costs over a day or more.
    pub fn is_quota(&self) -> bool {
        self.failures.is_none() && !self.counts_slots() && self.limit.period.millis() >= DAY
    }

    /// Returns whether a request that lacks the rule's key is counted under its address.
    pub fn falls_back_to_address(&self) -> bool {
        self.on_missing == OnMissing::Ip
    }

    /// Returns whether the rule counts requests in flight.
    #[inline]
    pub fn counts_slots(&self) -> bool {
        matches!(self.algorithm, Algorithm::Concurrency)
    }

    /// Returns whether the rule may give a charge back, or change it, when the request ends.
    #[inline]
    pub fn is_provisional(&self) -> bool {
        self.counts_slots() || self.true_cost.is_some() || !self.refunds.is_empty()
    }

    /// Returns whether the rule must learn how each request that it admits has ended.
    #[inline]
    pub(crate) fn awaits_outcome(&self) -> bool {
        self.counts_failures() || self.is_provisional()
    }

    /// Returns the rule's limit in words, such as `100 per minute` or `10 at once`.
    pub fn limit_in_words(&self) -> String {
        self.count_in_words(self.limit.count)
    }

    /// Returns the rule's limit in words, with `count` in place of its own count.
    pub fn count_in_words(&self, count: u64) -> String {
        if self.denies {
            "all denied".into()
        } else if self.counts_slots() {
            format!("{count} at once")
        } else {
            Limit { count, ..self.limit }.to_string()
        }
    }

    /// Returns whether a refusal by the rule can start a ban.
    #[inline]
    pub fn bans(&self) -> bool {
        self.ban_policy.is_some() && self.mode == Mode::Refuse && !self.counts_slots()
    }

    /// Returns how long the rule's throttles last, in milliseconds, if it starts any.
    pub fn throttle_length(&self) -> Option<u64> {
        self.throttle.as_ref().map(|throttle| throttle.length.millis())
    }

    /// Returns how the rule delays requests that are over its limit, or `None` if it does not.
    pub fn delay(&self) -> Option<Delay> {
        self.delay
    }

    /// Returns what happens to the rule's requests when Redis does not answer.
    pub fn on_outage(&self) -> OnOutage {
        self.on_outage
    }

    /// Returns the greatest count that an override or a `when` can give the rule.
    pub fn greatest_count(&self) -> u64 {
        self.greatest_count
    }

    /// Returns the counter's terms with `count` in force. A token bucket's burst scales with its
    /// count.
    pub(crate) fn terms_for(&self, count: u64) -> Terms {
        let count = count.min(self.greatest_count);
        let spare = if self.failures.as_ref().is_some_and(|failures| failures.last_chance) {
            self.cost
        } else {
            0
        };
        let Algorithm::TokenBucket { burst } = self.algorithm else {
            return self.algorithm.terms(count, spare, self.terms.period);
        };
        let scaled = (u128::from(burst) * u128::from(count))
            .checked_div(self.limit.count.into())
            .unwrap_or(count.into());
        let burst = scaled.clamp(1, (MAX_COUNT - spare).max(1).into()) as u64;
        let mut terms = Algorithm::TokenBucket { burst }.terms(count, spare, self.terms.period);
        if let Shape::Tokens { fill } = &mut terms.shape {
            *fill = MAX_FILL.min(*fill);
        }
        terms
    }

    /// Creates an override of this rule for one `key`, or for all keys. `by` names the operator.
    pub fn new_override(
        &self,
        key: Option<Key>,
        amount: Amount,
        ends: Option<u64>,
        by: &str,
    ) -> Override {
        Override::new(&self.name, &self.key, key, amount, ends, by)
    }

    /// Returns whether the rule's cost is an estimate, which `true_cost` corrects afterwards.
    pub fn has_true_cost(&self) -> bool {
        self.true_cost.is_some()
    }

    /// Returns whether some responses make the rule give its charge back.
    pub fn has_refunds(&self) -> bool {
        !self.refunds.is_empty()
    }

    /// Returns whether a part of the rule's key is a `form` or `json` field.
    pub fn has_key_in_body(&self) -> bool {
        self.key.reads_body()
    }

    /// Returns whether the rule depends on a query field, the method or a WordPress route, each of
    /// which some frameworks also take from the body.
    pub fn depends_on_body_fields(&self) -> bool {
        let depends = |matcher: &Matcher| {
            matcher.query_names().next().is_some()
                || matcher.depends_on_method_field(matcher.strictness)
                || matcher.names_rest_path()
        };
        self.key.sources().any(|source| matches!(source, Source::Query(_)))
            || self.matchers().any(depends)
    }

    /// Returns whether the rule's `match` has a condition on an attr.
    pub fn matches_on_attr(&self) -> bool {
        self.matcher
            .as_ref()
            .is_some_and(|matcher| matcher.fields.iter().any(|field| field.place == Place::Attr))
    }

    /// Returns what the rule must know in order to tell which requests to count, and for whom.
    pub fn essential_needs(&self) -> Vec<Need> {
        let keyed = self.key.sources().filter_map(|source| match source {
            Source::Ip | Source::Subnet | Source::Global => None,
            Source::Host => Some(Need::Host),
            Source::Path | Source::Query(_) => Some(Need::Target),
            Source::Bearer => Some(Need::Header("authorization".into())),
            Source::Cookie(_) => Some(Need::Header("cookie".into())),
            Source::Header(name) => Some(Need::Header(name.clone())),
            Source::Form(_) | Source::Json(_) => Some(Need::Body),
            Source::Attr(name) => Some(Need::Attr(name.clone())),
        });
        let judged = self
            .failures
            .iter()
            .flat_map(|failures| &failures.failure_responses)
            .flat_map(|matcher| matcher.needs());
        sorted(
            keyed
                .chain(self.matcher.iter().flat_map(Matcher::needs))
                .chain(judged)
                .chain(self.counts_slots().then_some(Need::Duration)),
        )
    }

    /// Returns everything that the rule reads: its [essential needs](Self::essential_needs), and
    /// what affects only its exceptions, its count or its costs.
    pub fn needs(&self) -> Vec<Need> {
        let signals = self
            .whens
            .iter()
            .flat_map(|when| &when.signals)
            .map(|(name, _)| Need::Signal(name.to_string()));
        let costs = self.true_cost.iter().map(|name| Need::ResponseHeader(name.to_string()));
        let success_responses =
            self.failures.iter().flat_map(|failures| &failures.success_responses);
        let others = self
            .matchers()
            .flat_map(Matcher::needs)
            .chain(success_responses.flat_map(|matcher| matcher.needs()))
            .chain(signals)
            .chain(costs)
            .chain(self.refunds.iter().flat_map(|matcher| matcher.needs()));
        sorted(self.essential_needs().into_iter().chain(others))
    }

    /// Returns the names of the attrs in the rule's key and its `match`.
    pub(crate) fn attrs(&self) -> impl Iterator<Item = &str> {
        let keyed = self
            .key
            .sources()
            .filter_map(|source| if let Source::Attr(name) = source { Some(name) } else { None });
        let fields = self.matcher.iter().flat_map(|matcher| &matcher.fields);
        keyed
            .chain(fields.filter(|field| field.place == Place::Attr).map(|field| &field.name))
            .map(String::as_str)
    }

    /// Returns the matchers of the rule's `match`, `except` and `when` tables.
    pub(crate) fn matchers(&self) -> impl Iterator<Item = &Matcher> {
        let in_whens = self.whens.iter().flat_map(|when| &when.matcher);
        self.matcher.iter().chain(&self.exceptions).chain(in_whens)
    }

    /// Returns whether a response can earn a request a reset or a refund. Both need the request to
    /// be spelt exactly as the rule is.
    pub(crate) fn can_reset_or_refund(&self) -> bool {
        self.resets_on_success() || !self.refunds.is_empty()
    }

    pub(crate) fn resets_on_success(&self) -> bool {
        self.failures.as_ref().is_some_and(|failures| failures.reset_on_success)
    }

    /// Returns whether the rule is written for a login form, so that any body is a try at a
    /// password.
    pub(crate) fn is_for_a_form(&self) -> bool {
        self.key.reads_body() || self.matcher.as_ref().is_some_and(Matcher::names_endpoints)
    }

    /// Returns whether a 401, with which a site asks for credentials, can be one of the rule's
    /// failures.
    pub(crate) fn counts_challenges(&self) -> bool {
        self.failures.as_ref().is_some_and(|failures| failures.may_count(StatusCode::UNAUTHORIZED))
    }

    /// Returns whether a request meets the rule's `match`, and none of its exceptions.
    #[inline(always)]
    pub(crate) fn applies(&self, facts: &Facts<'_>) -> bool {
        self.matcher.as_ref().is_none_or(|matcher| matcher.is_met(facts))
            && !self.exceptions.iter().any(|exception| exception.is_met(facts))
    }
}

impl RuleId {
    pub(crate) fn new(name: &str, key: &KeySpec, algorithm: &Algorithm) -> Self {
        Self(digest(&[&name.to_ascii_lowercase(), &key.to_string(), algorithm.name()]))
    }
}

impl RefusalPages {
    /// The placeholder in a page for the seconds until a retry will pass.
    pub const RETRY_AFTER: &str = "{{retry_after}}";
    /// The placeholder in a page for the refusal's reference code.
    pub const REFERENCE: &str = "{{reference}}";
}

fn sorted(needs: impl Iterator<Item = Need>) -> Vec<Need> {
    needs.collect::<std::collections::BTreeSet<_>>().into_iter().collect()
}
