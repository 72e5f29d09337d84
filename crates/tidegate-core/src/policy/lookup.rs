//! Finds the subjects and records that a policy connects with a text, a rule or a request.

use std::sync::Arc;

use smol_str::SmolStr;

use super::compiled::Policy;
use super::rule::Rule;
use crate::context::DecisionContext;
use crate::key::written::split_parts;
use crate::key::{Key, KeyError, KeySpec, Subject};
use crate::records::{Amount, Ban, Bans, Override, RecordId, Scope, Tier};
use crate::request::facts::Facts;
use crate::request::{Listing, Range, Request, RequestError, Source, parse_address};

impl Policy {
    /// Returns the subjects that `text` can mean. It may be `203.0.113.7`, `203.0.113.0/24`,
    /// `query.user=alice`, or several such parts joined by `&`.
    ///
    /// There can be several, since rules may normalize one source in different ways. The subjects
    /// that rules count by come first.
    pub fn subjects(&self, text: &str) -> Result<Vec<Subject>, KeyError> {
        let text = text.trim();
        if let Some(subject) = Subject::from_handle(text) {
            return Ok(vec![subject]);
        }
        let parts = if text.contains('=') {
            split_parts(text)?
        } else if text.eq_ignore_ascii_case("global") {
            Vec::new()
        } else {
            return Ok(vec![Subject::Range(client_range(text)?)]);
        };
        if let [(Source::Ip, value)] = &parts[..] {
            return Ok(vec![Subject::Range(client_range(value)?)]);
        }
        let mut plain =
            KeySpec::new(parts.iter().map(|(source, _)| source.clone()).collect(), None, false);
        self.keep_secrets(&mut plain);
        let mut subjects = Vec::new();
        let mut first_error = None;
        for spec in self.rules().iter().map(|rule| rule.key()).chain([&plain]) {
            let value =
                |source| parts.iter().find(|(given, _)| given == source).map(|(_, value)| value);
            let values: Vec<_> = spec.sources().map(value).collect();
            if values.len() != parts.len() || values.contains(&None) {
                continue;
            }
            match spec.key_of_parts(&values, None).map(|key| Subject::new(spec, &key)) {
                Ok(subject) if !subjects.contains(&subject) => subjects.push(subject),
                Ok(_) => {}
                Err(error) => first_error = first_error.or(Some(error)),
            }
        }
        if subjects.is_empty() {
            Err(first_error.unwrap_or(KeyError::GlobalWithValue))
        } else {
            Ok(subjects)
        }
    }

    /// Returns the id of every override and throttle that `rule` could have for `key`. Without a
    /// key, returns those for the whole rule.
    pub fn override_ids(&self, rule: &Rule, key: Option<Key>) -> Vec<RecordId> {
        let template = rule.new_override(key, Amount::Count(0), None, "");
        let by_operators = [Tier::Timed, Tier::Lasting].map(|tier| (tier, SmolStr::default()));
        let throttling = self.rules.iter().filter(|other| other.throttle.is_some());
        let by_rules = throttling.map(|other| (Tier::Throttle, other.name.clone()));
        by_operators
            .into_iter()
            .chain(by_rules)
            .map(|(tier, by)| Override { tier, by, ..template.clone() }.id())
            .collect()
    }

    /// Returns whether a ban or the deny list covers `request`.
    pub fn blocks(&self, request: &Request<'_>, context: &DecisionContext<'_>) -> bool {
        let mut facts = Facts::new(request, &self.clients);
        match (self.clients.listing(facts.client), context.records) {
            (Listing::Neither, Some(records)) => {
                records.attrs().attach(&mut facts).is_ok()
                    && self
                        .covering_ban(records.bans(), &facts, None, context, &mut Vec::new())
                        .is_ok_and(|ban| ban.is_some())
            }
            (listing, _) => listing == Listing::Denied,
        }
    }

    /// Returns the active ban that covers a request and ends last. Adds to `banned_keys` each key
    /// of the request that has a ban. `given_key` is the key that the caller of a named rule has given.
    #[inline]
    pub(crate) fn covering_ban<'b>(
        &self,
        bans: &'b Bans,
        facts: &Facts<'_>,
        given_key: Option<&Key>,
        context: &DecisionContext<'_>,
        banned_keys: &mut Vec<Subject>,
    ) -> Result<Option<&'b Arc<Ban>>, RequestError> {
        let mut longest: Option<&Arc<Ban>> = None;
        let mut consider = |ban: &'b Arc<Ban>| {
            if self.is_in_scope(ban, facts)
                && longest.is_none_or(|longest| ban.end() > longest.end())
            {
                longest = Some(ban);
            }
        };
        if let Some(client) = facts.client {
            bans.subjects.for_each_containing(client, |ban| {
                // A trusted proxy may lie in a subnet that a rule has banned.
                if ban.rule().is_none() || !self.clients.is_trusted(facts.client) {
                    consider(ban);
                }
            });
        }
        bans.subjects.for_each_carried(
            facts,
            |_| true,
            |ban| {
                banned_keys.push(ban.subject.clone());
                consider(ban);
            },
        )?;
        // A given key may be one that no request could have. It can earn a ban all the same, which
        // `for_each_carried` does not find.
        if let Some((named, key)) = facts.named.zip(given_key)
            && !bans.subjects.is_empty()
        {
            let subject = Subject::new(&self.rules[named.index].key, key);
            let is_new = matches!(subject, Subject::Key(..)) && !banned_keys.contains(&subject);
            for ban in bans.subjects.on(&subject).iter().filter(|_| is_new) {
                banned_keys.push(ban.subject.clone());
                consider(ban);
            }
        }
        Ok(longest.filter(|ban| ban.is_active_at(context.now())))
    }

    /// Returns whether a request from the subject of `ban` is one that the ban's scope covers.
    fn is_in_scope(&self, ban: &Ban, facts: &Facts<'_>) -> bool {
        match &ban.scope {
            Scope::All => true,
            Scope::Rule => {
                let covers = |rule: &Rule| {
                    facts
                        .named
                        .map_or_else(|| rule.applies(facts), |named| named.index == rule.index)
                };
                ban.rule().and_then(|name| self.rule(name)).is_some_and(covers)
            }
            Scope::Host(host) => Scope::host(facts.host()) == host,
        }
    }
}

/// Parses an address or a range. A single IPv6 address becomes its /64, which counts as one client.
fn client_range(text: &str) -> Result<Range, KeyError> {
    let range = parse_address(text).map(Range::of_client);
    range.or_else(|| text.parse().ok()).ok_or(KeyError::MalformedSubject)
}
