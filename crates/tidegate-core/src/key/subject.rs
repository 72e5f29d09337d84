//! Whom a ban is on.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::{Key, KeySpec, Source, Value};
use crate::policy::Policy;
use crate::request::{Range, parse_address};

/// An address, a range, or the value of any key.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Subject {
    /// Every client in the range.
    Range(Range),
    /// Every request that carries the key.
    Key(KeySpec, Key),
}

impl Subject {
    /// A key that is only addresses, perhaps standing in for missing parts, is the narrowest.
    pub fn new(spec: &KeySpec, key: &Key) -> Self {
        let mut narrowest: Option<Range> = None;
        for value in key.values() {
            let Value::Address(range) = value else { return Self::Key(spec.clone(), key.clone()) };
            narrowest =
                narrowest.filter(|narrowest| narrowest.prefix() > range.prefix()).or(Some(range));
        }
        narrowest.map_or_else(|| Self::Key(spec.clone(), key.clone()), Self::Range)
    }
}

impl Policy {
    /// What `text` can mean: `203.0.113.7`, `203.0.113.0/24`, `query.user=alice`, or several such
    /// parts joined by `&`. Rules may spell one source in several ways; theirs come first.
    pub fn subjects(&self, text: &str) -> Result<Vec<Subject>, String> {
        let text = text.trim();
        let parts = match text.contains('=') {
            true => split_parts(text)?,
            false if text.eq_ignore_ascii_case("global") => Vec::new(),
            false => return Ok(vec![Subject::Range(range(text)?)]),
        };
        if let [(Source::Ip, value)] = &parts[..] {
            return Ok(vec![Subject::Range(range(value)?)]);
        }
        let mut plain =
            KeySpec::new(parts.iter().map(|(source, _)| source.clone()).collect(), None, false);
        self.keep_secrets(&mut plain);
        let mut subjects = Vec::new();
        let mut first_error = None;
        for spec in self.rules().iter().map(|rule| rule.key()).chain([&plain]) {
            let value =
                |source| parts.iter().find(|(given, _)| given == source).map(|(_, value)| value);
            let values: Option<Vec<_>> = spec.sources().map(value).collect();
            let Some(values) = values.filter(|values| values.len() == parts.len()) else {
                continue;
            };
            match spec.key(&values, None).map(|key| Subject::new(spec, &key)) {
                Ok(subject) if !subjects.contains(&subject) => subjects.push(subject),
                Ok(_) => {}
                Err(error) => first_error = first_error.or(Some(error)),
            }
        }
        if subjects.is_empty() {
            Err(first_error.unwrap_or("`global` takes no value".into()))
        } else {
            Ok(subjects)
        }
    }
}

/// A lone IPv6 address is its /64, since that is how its client counts.
fn range(text: &str) -> Result<Range, String> {
    let range = parse_address(text).map(|address| Range::around(address, 32, 64));
    range.or_else(|| text.parse().ok()).ok_or_else(|| {
        "a subject is an address, a range, or a key and its value, as in 203.0.113.7, \
         203.0.113.0/24 or query.user=alice"
            .into()
    })
}

/// A `&` parts two values only where the name of a key follows it.
fn split_parts(text: &str) -> Result<Vec<(Source, String)>, String> {
    let mut parts: Vec<(Source, String)> = Vec::new();
    for piece in text.split('&') {
        let part =
            piece.split_once('=').ok_or_else(|| "a part of a subject is KEY=VALUE".to_owned());
        match (
            part.and_then(|(source, value)| Ok((source.parse()?, value.to_owned()))),
            parts.last_mut(),
        ) {
            (Ok(part), _) => parts.push(part),
            (Err(_), Some((_, value))) => value.extend(["&", piece]),
            (Err(error), None) => return Err(error),
        }
    }
    Ok(parts)
}

impl fmt::Display for Subject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Range(range) => range.fmt(f),
            Self::Key(spec, _) if spec.0.is_empty() => spec.fmt(f),
            Self::Key(spec, key) => {
                let parts = spec
                    .sources()
                    .zip(key.values())
                    .map(|(source, value)| format!("{source}={value}"));
                f.write_str(&parts.collect::<Vec<_>>().join("&"))
            }
        }
    }
}
