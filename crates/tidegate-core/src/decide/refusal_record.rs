//! What is remembered of a refused request, so that its code can be looked up.

use std::hash::BuildHasher;
use std::net::IpAddr;

use super::plan::Plan;
use crate::charge::{Charge, CounterKind};
use crate::key::Subject;
use crate::policy::{Rule, RuleId};
use crate::request::Range;

const MOST_SUBJECTS: usize = 16;
/// Clients choose their keys, and a note is kept for a day.
const MOST_BYTES: usize = 768;
const COUNT: &str = "count:";

/// Those of one or more requests.
#[derive(Debug, Default)]
pub struct RefusalRecord {
    /// Their keys, each once.
    pub subjects: Vec<Subject>,
    /// The counts that applied to them under rules where that depends on the request.
    pub counts: Vec<(RuleId, u64)>,
}

impl Plan<'_> {
    /// The client's address, if it has one.
    pub fn client(&self) -> Option<IpAddr> {
        self.client
    }

    /// A hash of its particulars, unless all of them follow from an IPv4 address.
    #[inline]
    pub fn hash_of_particulars(&self, hasher: &impl BuildHasher) -> Option<u64> {
        let is_plain = |charge: &Charge<'_>| {
            charge.key.follows_from_address() && !charge.rule.counts_by_request()
        };
        if matches!(self.client, Some(IpAddr::V4(_)))
            && self.carried.is_empty()
            && self.charges.iter().all(is_plain)
        {
            return None;
        }
        let add = |hash, charge: &Charge<'_>| {
            hasher.hash_one((hash, charge.rule.id.0, charge.key.as_bytes(), charge.terms.count))
        };
        Some(self.own_charges().fold(hasher.hash_one((self.client, &self.carried)), add))
    }

    /// The client's address and other keys; and those with its counts, as words to store.
    pub fn particulars(&self) -> (Vec<Subject>, String) {
        let keyed = self
            .own_charges()
            .filter(|charge| !charge.key.as_bytes().is_empty())
            .map(|charge| Subject::new(&charge.rule.key, &charge.key));
        let others = keyed
            .chain(self.carried.iter().cloned())
            .filter(|subject| subject.range().is_none() || self.client.is_none());
        let mut subjects: Vec<Subject> =
            self.client.iter().map(|client| Subject::Range(Range::of_client(*client))).collect();
        let mut words: Vec<String> = subjects.iter().map(Subject::plain_handle).collect();
        for subject in others {
            if subjects.len() == MOST_SUBJECTS
                || words.iter().map(String::len).sum::<usize>() >= MOST_BYTES
            {
                break;
            }
            if !subjects.contains(&subject) {
                words.push(subject.plain_handle());
                subjects.push(subject);
            }
        }
        let counts =
            self.own_charges().filter(|charge| charge.rule.counts_by_request()).take(MOST_SUBJECTS);
        words.extend(
            counts.map(|charge| format!("{COUNT}{}:{}", charge.rule.id.0, charge.terms.count)),
        );
        (subjects, words.join(" "))
    }

    fn own_charges(&self) -> impl Iterator<Item = &Charge<'_>> {
        self.charges.iter().filter(|charge| charge.kind == CounterKind::Usage)
    }
}

impl RefusalRecord {
    /// Adds the stored words of a request.
    pub fn read(&mut self, words: &str) {
        for word in words.split(' ') {
            let count = || {
                word.strip_prefix(COUNT)?
                    .split_once(':')
                    .and_then(|(rule, count)| rule.parse().ok().map(RuleId).zip(count.parse().ok()))
            };
            self.counts.extend(count());
            self.subjects.extend(
                Subject::from_handle(word).filter(|subject| !self.subjects.contains(subject)),
            );
        }
    }
}

impl Rule {
    /// Whether its count can depend on more of a request than its key.
    #[inline]
    pub fn counts_by_request(&self) -> bool {
        self.whens.iter().any(|when| when.matcher.is_some())
    }
}
