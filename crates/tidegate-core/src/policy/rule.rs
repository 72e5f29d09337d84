//! A rule, as the engine uses it.

use http::{HeaderName, StatusCode};
use smol_str::SmolStr;

use super::failure::{FailurePolicy, ResponseMatcher};
use super::matcher::{Matcher, Place};
use super::settings::OnOutage;
use super::when::When;
use crate::charge::{Charge, CounterKind, Op};
use crate::counter::{Algorithm, MAX_FILL, Shape, Terms};
use crate::key::{Key, KeySpec, Source};
use crate::records::ban::BanPolicy;
use crate::request::facts::Facts;
use crate::units::{DAY, Limit, MAX_COUNT, Span};

/// One limit, on some requests, counted by one key.
#[derive(Clone, Debug)]
pub struct Rule {
    pub(crate) name: SmolStr,
    pub(crate) index: usize,
    pub(crate) id: RuleId,
    /// What overrides for the whole rule belong to.
    pub(crate) name_id: u64,
    /// What overrides for its keys belong to.
    pub(crate) key_id: u64,
    pub(crate) mode: Mode,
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
    pub(crate) terms: Terms,
    pub(crate) cost: u64,
    pub(crate) failures: Option<FailurePolicy>,
    /// Responses for which the charge is given back.
    pub(crate) refunds: Vec<ResponseMatcher>,
    /// If its cost is an estimate, the response header that has the true one.
    pub(crate) true_cost: Option<HeaderName>,
    pub(crate) ban_policy: Option<BanPolicy>,
    pub(crate) pages: RefusalPages,
}

/// A digest of a rule's name, key and algorithm. Usage belongs to it, so it is part of the
/// stored formats.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RuleId(pub u64);

/// A rule's own answers to a refused request.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct RefusalPages {
    /// For a browser.
    pub html: Option<String>,
    /// For any other client.
    pub json: Option<String>,
}

/// What a rule does with a request that does not fit.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Mode {
    Refuse,
    Flag,
    Shadow,
}

/// A rule's `throttle`.
#[derive(Clone, Debug)]
pub(crate) struct Throttle {
    pub rule: String,
    pub count: u64,
    pub length: Span,
}

/// A rule's `max_delay` and `max_queue`.
#[derive(Clone, Copy, Debug)]
pub struct Delay {
    /// How long a request may be held, in milliseconds.
    pub longest: u64,
    /// How many one node holds at a time.
    pub queue: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum OnMissing {
    Ip,
    Skip,
    Deny,
}

impl Rule {
    /// The name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its place among the policy's rules.
    #[inline]
    pub fn index(&self) -> usize {
        self.index
    }

    /// What its usage belongs to.
    #[inline]
    pub fn id(&self) -> RuleId {
        self.id
    }

    /// What it counts by.
    pub fn key(&self) -> &KeySpec {
        &self.key
    }

    /// Its count and period.
    pub fn limit(&self) -> Limit {
        self.limit
    }

    /// How it counts.
    pub fn algorithm(&self) -> &Algorithm {
        &self.algorithm
    }

    /// Its own refusal pages.
    pub fn pages(&self) -> &RefusalPages {
        &self.pages
    }

    /// Whether it only counts and reports, and does nothing to anyone.
    pub fn is_shadow(&self) -> bool {
        self.mode == Mode::Shadow
    }

    /// Whether it counts failures only.
    pub fn counts_failures(&self) -> bool {
        self.failures.is_some()
    }

    /// Whether it is a quota: a count of requests or costs over a day or more.
    pub fn is_quota(&self) -> bool {
        self.failures.is_none() && !self.counts_slots() && self.limit.period.millis() >= DAY
    }

    /// Whether a request without its key counts under its address.
    pub fn falls_back_to_address(&self) -> bool {
        self.on_missing == OnMissing::Ip
    }

    /// Whether it counts requests in flight.
    #[inline]
    pub fn counts_slots(&self) -> bool {
        matches!(self.algorithm, Algorithm::Concurrency)
    }

    /// Whether what it has charged may yet be given back.
    #[inline]
    pub fn is_provisional(&self) -> bool {
        self.counts_slots() || self.true_cost.is_some() || !self.refunds.is_empty()
    }

    /// Its limit in words, such as `100 per minute` or `10 at once`.
    pub fn limit_in_words(&self) -> String {
        self.count_in_words(self.limit.count)
    }

    /// Its limit in words, with another count in force.
    pub fn count_in_words(&self, count: u64) -> String {
        if self.counts_slots() {
            format!("{count} at once")
        } else {
            Limit { count, ..self.limit }.to_string()
        }
    }

    /// Whether a refusal by it can start a ban.
    #[inline]
    pub fn bans(&self) -> bool {
        self.ban_policy.is_some() && self.mode == Mode::Refuse && !self.counts_slots()
    }

    /// How it holds requests that do not fit yet, if it does.
    pub fn delay(&self) -> Option<Delay> {
        self.delay
    }

    /// What becomes of its decisions when Redis does not make them.
    pub fn on_outage(&self) -> OnOutage {
        self.on_outage
    }

    /// The greatest count that may be put in force.
    pub fn greatest_count(&self) -> u64 {
        self.greatest_count
    }

    /// An operation on one of its counters, with `count` in force.
    #[inline]
    pub fn charge(&self, kind: CounterKind, key: Key, op: Op, cost: u64, count: u64) -> Charge<'_> {
        let terms =
            if count == self.limit.count { self.terms.clone() } else { self.terms_for(count) };
        Charge {
            in_memory: false,
            rule: self,
            kind,
            key,
            op,
            cost,
            terms: if kind == CounterKind::Usage { terms } else { terms.beside() },
        }
    }

    /// A token bucket's rate and burst scale together.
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

    /// The attrs in its key and its `match`.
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

    /// The tables of conditions in its `match`, its `except` and its `when`.
    pub(crate) fn matchers(&self) -> impl Iterator<Item = &Matcher> {
        let in_whens = self.whens.iter().flat_map(|when| &when.matcher);
        self.matcher.iter().chain(&self.exceptions).chain(in_whens)
    }

    /// Whether a response can earn a request a reset or a refund, which need the strict spelling.
    pub(crate) fn lets_off(&self) -> bool {
        self.resets_on_success() || !self.refunds.is_empty()
    }

    pub(crate) fn resets_on_success(&self) -> bool {
        self.failures.as_ref().is_some_and(|failures| failures.reset_on_success)
    }

    /// Whether it is written for a form, so that any body is a try at a password.
    pub(crate) fn is_for_a_form(&self) -> bool {
        self.key.reads_body() || self.matcher.as_ref().is_some_and(Matcher::names_endpoints)
    }

    /// Whether a 401, with which a site asks for credentials, can be one of its failures.
    pub(crate) fn counts_challenges(&self) -> bool {
        self.failures.as_ref().is_some_and(|failures| failures.may_count(StatusCode::UNAUTHORIZED))
    }

    #[inline]
    pub(crate) fn applies(&self, facts: &Facts<'_>) -> bool {
        self.matcher.as_ref().is_none_or(|matcher| matcher.holds(facts))
            && !self.exceptions.iter().any(|exception| exception.holds(facts))
    }
}

impl RuleId {
    pub(super) fn new(name: &str, key: &KeySpec, algorithm: &Algorithm) -> Self {
        Self(digest(&[&name.to_ascii_lowercase(), &key.to_string(), algorithm.name()]))
    }
}

pub(crate) fn digest(parts: &[&str]) -> u64 {
    let digest = blake3::hash(parts.join("\n").as_bytes());
    u64::from_le_bytes(*digest.as_bytes().first_chunk().expect("a digest has 32 bytes"))
}

impl RefusalPages {
    /// What a page writes for the seconds until a retry passes.
    pub const RETRY_AFTER: &str = "{{retry_after}}";
    /// And for the refusal's code.
    pub const REFERENCE: &str = "{{reference}}";
}

/// What the overrides of a rule are filed under: those for all, or those for values of its `key`.
pub(crate) fn override_id(name: &str, key: Option<&str>) -> u64 {
    let name = name.to_ascii_lowercase();
    key.map_or_else(|| digest(&[&name]), |key| digest(&[&name, key]))
}
