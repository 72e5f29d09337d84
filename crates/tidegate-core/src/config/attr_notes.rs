//! Notes on what looks like a mistake in an attr that an operator sets.

use std::collections::{BTreeSet, HashMap};

use crate::key::Subject;
use crate::policy::{Need, Policy, Rule};
use crate::records::{Attr, Record, Records};
use crate::request::Source;
use crate::suggestion::name_advice;

/// How many stored attrs are looked at, to learn which sources are in use.
const ATTRS_SAMPLED: usize = 1_000;

/// Returns a note if `attr` has no effect: no rule reads it, and no ban or other attr is on its
/// value.
pub fn unread_attr_note(policy: &Policy, attr: &Attr, records: &Records) -> Option<String> {
    let sources = sources_read(policy);
    let read: BTreeSet<&str> = sources
        .iter()
        .filter_map(|source| match source {
            Source::Attr(name) => Some(name.as_str()),
            _ => None,
        })
        .collect();
    let Attr { name, value, .. } = attr;
    let as_subjects = policy.subjects(&format!("attr.{name}={value}")).unwrap_or_default();
    let has_records = |subject: &Subject| {
        !records.attrs().on(subject).is_empty() || !records.bans().subjects.on(subject).is_empty()
    };
    if read.contains(name.as_str()) || as_subjects.iter().any(has_records) {
        None
    } else if read.is_empty() {
        Some(format!("no rule reads the attr {name}, or any other"))
    } else {
        let advice = name_advice(name, &Vec::from_iter(read));
        Some(format!("no rule reads the attr {name}; {advice}"))
    }
}

/// Returns a note if a source of `subject` looks misspelt: it is a letter or two away from one that
/// a rule reads, or that more attrs are on.
pub fn misspelt_source_note(
    policy: &Policy,
    subject: &Subject,
    records: &Records,
) -> Option<String> {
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
    let read = sources_read(policy);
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
fn sources_read(policy: &Policy) -> Vec<Source> {
    let in_keys = policy.rules.iter().flat_map(|rule| rule.key.sources().cloned());
    let needed = policy.rules.iter().flat_map(Rule::needs).filter_map(|need| match need {
        Need::Header(name) => Some(Source::Header(name)),
        Need::Attr(name) => Some(Source::Attr(name)),
        _ => None,
    });
    in_keys.chain(needed).collect()
}

fn sources_of(subject: &Subject) -> impl Iterator<Item = &Source> {
    let spec = if let Subject::Key(spec, _) = subject { Some(spec) } else { None };
    spec.into_iter().flat_map(|spec| spec.sources())
}

/// Whether two sources differ by one letter, or by two if their names are long.
fn are_nearly_alike(one: &Source, other: &Source) -> bool {
    let one = one.to_string();
    let other = other.to_string();
    let name_length = one.split_once('.').map_or(0, |(_, name)| name.chars().count());
    strsim::damerau_levenshtein(&one, &other) <= (name_length / 3).min(2)
}
