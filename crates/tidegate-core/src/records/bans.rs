//! The bans that a node knows, and which of them covers a request.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound::{Excluded, Unbounded};
use std::sync::Arc;

use super::RecordId;
use super::ban::{Ban, Scope};
use super::subjects::BySubject;
use crate::context::DecisionContext;
use crate::key::Subject;
use crate::policy::Policy;
use crate::request::RequestError;
use crate::request::facts::Facts;

/// Bans that hold, and those that have ended but still count as a strike.
#[derive(Debug, Default)]
pub struct Bans {
    /// By their subject.
    pub subjects: BySubject<Ban>,
    by_start: BTreeMap<(u64, RecordId), Arc<Ban>>,
    /// The ends of those that outlast their end.
    remembered: BTreeSet<(u64, RecordId)>,
}

impl Bans {
    /// The newest first, from just after the one that began at this time with this id.
    pub fn newest_first(&self, after: Option<(u64, RecordId)>) -> impl Iterator<Item = &Arc<Ban>> {
        self.by_start
            .range((Unbounded, after.map_or(Unbounded, Excluded)))
            .rev()
            .map(|(_, ban)| ban)
    }

    /// How many hold, or have ended with no strike to remember and are yet to be dropped.
    pub(super) fn count(&self, now: u64) -> usize {
        self.by_start.len() - self.remembered.iter().take_while(|(ends, _)| *ends <= now).count()
    }

    /// The longest ban that covers a request. The keys that it is banned under join `banned_keys`.
    #[inline]
    pub(crate) fn covering(
        &self,
        facts: &Facts<'_>,
        policy: &Policy,
        context: &DecisionContext<'_>,
        banned_keys: &mut Vec<Subject>,
    ) -> Result<Option<&Arc<Ban>>, RequestError> {
        let mut longest: Option<&Arc<Ban>> = None;
        let mut weigh = |ban| {
            if covers(ban, facts, policy) && longest.is_none_or(|longest| ban.end() > longest.end())
            {
                longest = Some(ban);
            }
        };
        if let Some(client) = facts.client {
            self.subjects.around(client, |ban| {
                // A trusted proxy may lie in a subnet that a rule has banned.
                if ban.rule().is_none() || !policy.clients.is_trusted(facts.client) {
                    weigh(ban);
                }
            });
        }
        self.subjects.carried(
            facts,
            |_| true,
            |ban| {
                banned_keys.push(ban.subject.clone());
                weigh(ban);
            },
        )?;
        Ok(longest.filter(|ban| ban.is_active_at(context.now())))
    }

    pub(super) fn insert(&mut self, id: RecordId, ban: &Arc<Ban>) {
        self.subjects.insert(&ban.subject, ban);
        self.by_start.insert((ban.started, id), ban.clone());
        self.remembered
            .extend(ban.ends.filter(|_| ban.expires() != ban.ends).map(|ends| (ends, id)));
    }

    pub(super) fn remove(&mut self, id: RecordId, ban: &Arc<Ban>) {
        self.subjects.remove(&ban.subject, ban);
        self.by_start.remove(&(ban.started, id));
        self.remembered.remove(&(ban.end(), id));
    }
}

fn covers(ban: &Arc<Ban>, facts: &Facts<'_>, policy: &Policy) -> bool {
    match &ban.scope {
        Scope::All => true,
        Scope::Rule => {
            ban.rule().and_then(|name| policy.rule(name)).is_some_and(|rule| rule.applies(facts))
        }
        Scope::Host(host) => Scope::host(facts.host()) == host,
    }
}
