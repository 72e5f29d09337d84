//! Why a request would be decided as it would.

use std::collections::BTreeMap;
use std::net::IpAddr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use crate::charge::{Charge, CounterKind, Op, StoreReply};
use crate::context::DecisionContext;
use crate::key::Subject;
use crate::policy::{OnMissing, Policy, Rule};
use crate::records::Mask;
use crate::request::facts::Facts;
use crate::request::{Listing, MAX_VALUES, Request, RequestError, counted_address};

/// How a policy sees a request.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Analysis {
    /// The client's address.
    pub client: Option<IpAddr>,
    /// `allow` or `deny`, if the client is on that list, which then decides alone.
    pub list: Option<String>,
    /// The attributes that operators have attached to it.
    pub attrs: BTreeMap<String, String>,
    /// Every rule, in the order of the file.
    pub rules: Vec<RuleAnalysis>,
}

/// How one rule sees a request.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct RuleAnalysis {
    /// Its name.
    pub rule: String,
    /// Why it does not count the request, if it does not.
    pub why_not: Option<String>,
    /// Whether the rule has `action = "deny"`, and so has no counters.
    #[serde(default)]
    pub denies: bool,
    /// The counters that the request meets.
    pub keys: Vec<KeyAnalysis>,
}

/// One counter that a request meets.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct KeyAnalysis {
    /// The key.
    pub subject: String,
    /// The count in force.
    pub limit: u64,
    /// Where that came from, step by step.
    pub sources: Vec<String>,
    /// How much counts now.
    pub used: u64,
    /// How much more may be used now.
    pub remaining: u64,
}

impl RuleAnalysis {
    /// Analyses `rule`, and adds a look at each of its counters to `looks`.
    fn new<'p>(
        rule: &'p Rule,
        facts: &Facts<'_>,
        context: &DecisionContext<'_>,
        mask: &Mask,
        looks: &mut Vec<Charge<'p>>,
    ) -> Self {
        let mut keys = SmallVec::new();
        let unmet = rule
            .matcher
            .as_ref()
            .and_then(|matcher| matcher.first_unmet(facts).map(|unmet| (matcher, unmet)));
        let why_not = if let Some((matcher, unmet)) = unmet {
            Some(format!("{unmet} does not match: it is for {matcher}"))
        } else if let Some(exception) =
            rule.exceptions.iter().find(|exception| exception.is_met(facts))
        {
            Some(format!("it makes an exception of {exception}"))
        } else if rule.denies {
            None
        } else if let Err(error) =
            rule.key.read(facts, rule.on_missing == OnMissing::Ip, MAX_VALUES, &mut keys)
        {
            keys.clear();
            Some(error.to_string())
        } else {
            let effect =
                if rule.on_missing == OnMissing::Deny { "denies it" } else { "is skipped" };
            keys.is_empty()
                .then(|| format!("the request has no {}, so the rule {effect}", rule.key))
        };

        let keys = keys.into_iter().map(|key| {
            let subject = mask.name(&Subject::new(&rule.key, &key));
            let mut sources = Vec::new();
            let limit = rule.count(&key, facts, context, |source| sources.push(source.to_string()));
            looks.push(Charge::new(rule, CounterKind::Usage, key, Op::Look, 0, limit));
            KeyAnalysis { subject, limit, sources, used: 0, remaining: 0 }
        });
        Self { rule: rule.name.to_string(), why_not, denies: rule.denies, keys: keys.collect() }
    }
}

impl Analysis {
    /// Returns the analysis of `request` without its usage, and the looks that will
    /// [`fill`](Self::fill) that in.
    pub fn new<'p>(
        policy: &'p Policy,
        request: &Request<'_>,
        context: &DecisionContext<'_>,
        mask: &Mask,
    ) -> Result<(Self, Vec<Charge<'p>>), RequestError> {
        let mut facts = Facts::new(request, &policy.clients);
        if let Some(records) = context.records {
            records.attrs().attach(&mut facts)?;
        }
        let list = match policy.clients.listing(facts.client) {
            Listing::Allowed => Some("allow".into()),
            Listing::Denied => Some("deny".into()),
            Listing::Neither => None,
        };
        let attrs =
            facts.attached.iter().map(|(name, value)| ((*name).into(), (*value).into())).collect();
        let mut looks = Vec::new();
        let analyse = |rule| RuleAnalysis::new(rule, &facts, context, mask, &mut looks);
        let rules = policy.rules.iter().map(analyse).collect();
        Ok((Self { client: facts.client.map(counted_address), list, attrs, rules }, looks))
    }
    /// Fills in the usage from the store's `reply` to the `looks`.
    pub fn fill(&mut self, looks: &[Charge<'_>], reply: &StoreReply) {
        let keys = self.rules.iter_mut().flat_map(|rule| &mut rule.keys);
        for ((key, look), reading) in keys.zip(looks).zip(&reply.readings) {
            (key.used, key.remaining) =
                (reading.used, look.terms.capacity.saturating_sub(reading.used));
        }
    }
}
