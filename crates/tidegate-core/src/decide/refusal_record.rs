//! What is remembered of a refused request, so that its code can be looked up.

use std::hash::BuildHasher;
use std::net::IpAddr;

use super::plan::Plan;
use crate::charge::{Charge, CounterKind};
use crate::key::Subject;
use crate::policy::RuleId;
use crate::request::Range;

const MOST_SUBJECTS: usize = 16;
/// Clients choose their keys, and a note is kept for a day.
const MOST_BYTES: usize = 768;
const COUNT: &str = "count:";

/// What is known of one or more refused requests.
#[derive(Debug, Default)]
pub struct RefusalRecord {
    /// Their keys, each once.
    pub subjects: Vec<Subject>,
    /// The counts that applied to them under rules where that depends on the request.
    pub counts: Vec<(RuleId, u64)>,
}

impl Plan<'_> {
    /// A hash of the request's [`refusal_record`](Self::refusal_record), or `None` if all of that
    /// follows from an IPv4 address.
    #[inline]
    pub fn hash_of_refusal_record(&self, hasher: &impl BuildHasher) -> Option<u64> {
        let is_plain = |charge: &Charge<'_>| {
            charge.key.follows_from_address() && !charge.rule.counts_by_request()
        };
        if matches!(self.client, Some(IpAddr::V4(_)))
            && self.banned_keys().is_empty()
            && self.charges.iter().all(is_plain)
        {
            return None;
        }
        let add = |hash, charge: &Charge<'_>| {
            hasher.hash_one((hash, charge.rule.id.0, charge.key.as_bytes(), charge.terms.count))
        };
        Some(self.own_charges().fold(hasher.hash_one((self.client, self.banned_keys())), add))
    }

    /// Returns the client's address and other keys, and the text to store: those keys, and the
    /// counts that applied.
    pub fn refusal_record(&self) -> (Vec<Subject>, String) {
        let keyed = self
            .own_charges()
            .filter(|charge| !charge.key.as_bytes().is_empty())
            .map(|charge| Subject::new(&charge.rule.key, &charge.key));
        let others = keyed
            .chain(self.banned_keys().iter().cloned())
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
