//! What looks like a mistake in an attr that an operator sets.

use std::collections::{BTreeSet, HashMap};

use super::Policy;
use super::error::nearest;
use super::needs::Need;
use super::rule::Rule;
use crate::key::{Source, Subject};
use crate::records::{Attr, Record, Records};

/// How many stored attrs are looked at, to learn which sources are in use.
const ATTRS_SAMPLED: usize = 1_000;

impl Policy {
    /// Says so if no rule reads `attr`, and no ban or other attr hangs on its value.
    pub fn unread_attr_note(&self, attr: &Attr, records: &Records) -> Option<String> {
        let sources = self.sources_read();
        let read: BTreeSet<&str> = sources
            .iter()
            .filter_map(|source| match source {
                Source::Attr(name) => Some(name.as_str()),
                _ => None,
            })
            .collect();
        let Attr { name, value, .. } = attr;
        let as_subjects = self.subjects(&format!("attr.{name}={value}")).unwrap_or_default();
        let has_records = |subject: &Subject| {
            !records.attrs().on(subject).is_empty()
                || !records.bans().subjects.on(subject).is_empty()
        };
        if read.contains(name.as_str()) || as_subjects.iter().any(has_records) {
            None
        } else if read.is_empty() {
            Some(format!("no rule reads the attr {name}, or any other"))
        } else {
            let advice = nearest(name, &Vec::from_iter(read));
            Some(format!("no rule reads the attr {name}; {advice}"))
        }
    }

    /// Says so if no rule reads a source of `subject`, and it is a letter or two away from one that
    /// a rule reads or that more subjects with attrs have.
    pub fn misspelt_source_note(&self, subject: &Subject, records: &Records) -> Option<String> {
        let mut uses: HashMap<&Source, usize> = HashMap::new();
        for (_, record) in records.group(Attr::GROUP, None).take(ATTRS_SAMPLED) {
            if let Record::Attr(attr) = record
                && attr.subject != *subject
            {
                for source in sources_of(&attr.subject) {
                    *uses.entry(source).or_default() += 1;
                }
            }
        }
        let read = self.sources_read();
        uses.extend(read.iter().map(|source| (source, usize::MAX)));
        sources_of(subject).find_map(|given| {
            let own_uses = uses.get(given).copied().unwrap_or(0);
            let (usual, _) = uses
                .iter()
                .filter(|(other, count)| **count > own_uses && are_nearly_alike(given, other))
                .max_by_key(|(other, count)| (**count, other.to_string()))?;
            Some(format!(
                "{given} is spelt nearly like {usual}, which is in use: is one of them misspelt?"
            ))
        })
    }

    /// The sources in the rules' keys, and the headers and attrs in their conditions.
    fn sources_read(&self) -> Vec<Source> {
        let in_keys = self.rules.iter().flat_map(|rule| rule.key.sources().cloned());
        let needed = self.rules.iter().flat_map(Rule::needs).filter_map(|need| match need {
            Need::Header(name) => Some(Source::Header(name)),
            Need::Attr(name) => Some(Source::Attr(name)),
            _ => None,
        });
        in_keys.chain(needed).collect()
    }
}

fn sources_of(subject: &Subject) -> impl Iterator<Item = &Source> {
    let spec = if let Subject::Key(spec, _) = subject { Some(spec) } else { None };
    spec.into_iter().flat_map(|spec| spec.sources())
}

/// Whether two sources differ by one letter, or by two if their names are long.
fn are_nearly_alike(one: &Source, other: &Source) -> bool {
    let (one, other) = (one.to_string(), other.to_string());
    let name_length = one.split_once('.').map_or(0, |(_, name)| name.chars().count());
    strsim::damerau_levenshtein(&one, &other) <= (name_length / 3).min(2)
}
