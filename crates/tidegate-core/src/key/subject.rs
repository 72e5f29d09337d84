//! Whom a ban is on.

use std::fmt;
use std::net::IpAddr;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use serde::{Deserialize, Serialize};

use super::source::Source;
use super::spec::KeySpec;
use super::written::split_parts;
use super::{Key, Value};
use crate::policy::{Policy, digest};
use crate::request::{Range, parse_address};

const HANDLE: &str = "tidegate-subject:";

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

    /// Text that names exactly this subject in the stores. It holds the digest of a secret, so people
    /// are shown [`Mask::handle`](super::Mask::handle) instead.
    pub fn plain_handle(&self) -> String {
        match self {
            Self::Range(range) => format!("{HANDLE}{range}"),
            Self::Key(..) => format!(
                "{HANDLE}{}",
                URL_SAFE_NO_PAD.encode(serde_json::to_vec(self).expect("a subject has no maps"))
            ),
        }
    }

    /// The subject of a [`plain_handle`](Self::plain_handle).
    pub fn from_handle(handle: &str) -> Option<Self> {
        let coded = handle.strip_prefix(HANDLE)?;
        coded
            .parse()
            .ok()
            .map(Self::Range)
            .or_else(|| serde_json::from_slice(&URL_SAFE_NO_PAD.decode(coded).ok()?).ok())
    }

    /// A digest for each of its parts, which is the same in any subject that has the part.
    pub fn part_digests(&self) -> Vec<u64> {
        let of_range = |range: Range| digest(&[&range.to_string()]);
        let Self::Key(spec, key) = self else {
            return self.range().into_iter().map(of_range).collect();
        };
        let digests = spec.sources().zip(key.values()).map(|(source, value)| match value {
            Value::Address(range) => of_range(range),
            Value::Text(bytes) | Value::Digest { digest: bytes, .. } => {
                digest(&[&source.to_string(), &hex::encode(bytes)])
            }
        });
        digests.collect()
    }

    /// The key under which a rule with `spec` counts this subject, if it does. With `or_address`, an
    /// address stands in for the parts that are none.
    pub fn key_under(&self, spec: &KeySpec, or_address: bool) -> Option<Key> {
        match self {
            Self::Key(own, key) => own.is_spelt_like(spec).then(|| key.clone()),
            Self::Range(range) => {
                let is_counted =
                    !spec.0.is_empty() && (or_address || spec.sources().all(Source::is_address));
                let key = is_counted.then(|| spec.of_address(range.first()))?;
                Self::new(spec, &key)
                    .range()
                    .is_some_and(|counted| counted.prefix() <= range.prefix())
                    .then_some(key)
            }
        }
    }

    /// Whether all clients of a site or a path share it.
    pub fn is_everyone(&self) -> bool {
        matches!(self, Self::Key(spec, _) if spec.sources().all(|source| matches!(source, Source::Host | Source::Path)))
    }

    /// Whether one of its parts is kept as a digest.
    pub fn has_secret(&self) -> bool {
        self.parts().any(|(_, value)| matches!(value, Value::Digest { .. }))
    }

    /// The address of the one client that it is or has as a part, if there is one.
    pub(crate) fn address(&self) -> Option<IpAddr> {
        let in_parts = self.parts().filter_map(|(_, value)| {
            if let Value::Address(range) = value { Some(range) } else { None }
        });
        let is_one_client = |range: &Range| *range == Range::of_client(range.first());
        self.range().into_iter().chain(in_parts).find(is_one_client).map(Range::first)
    }

    /// Its parts that are text.
    pub(crate) fn text_parts(&self) -> impl Iterator<Item = (&Source, &str)> {
        self.parts().filter_map(|(source, value)| match value {
            Value::Text(bytes) => Some((source, str::from_utf8(bytes).ok()?)),
            _ => None,
        })
    }

    /// The subject as people read it. `tag` gives what to put after a secret, from its digest.
    pub(super) fn in_words(&self, tag: impl Fn(&[u8]) -> String) -> String {
        let part = |(source, value): (&Source, Value<'_>)| {
            let tag =
                if let Value::Digest { digest, .. } = value { tag(digest) } else { String::new() };
            // People know a token by its last letters. Those of a password would help to guess it.
            format!("{source}={}{tag}", value.in_words(source.is_secret()))
        };
        match self {
            Self::Range(range) => range.to_string(),
            Self::Key(spec, _) if spec.is_empty() => spec.to_string(),
            Self::Key(..) => self.parts().map(part).collect::<Vec<_>>().join("&"),
        }
    }

    fn parts(&self) -> impl Iterator<Item = (&Source, Value<'_>)> {
        let key = if let Self::Key(spec, key) = self { Some((spec, key)) } else { None };
        key.into_iter().flat_map(|(spec, key)| spec.sources().zip(key.values()))
    }

    /// Its range, if it is one.
    pub fn range(&self) -> Option<Range> {
        if let Self::Range(range) = self { Some(*range) } else { None }
    }
}

impl Policy {
    /// What `text` can mean: `203.0.113.7`, `203.0.113.0/24`, `query.user=alice`, or several such
    /// parts joined by `&`. Rules may spell one source in several ways; theirs come first.
    pub fn subjects(&self, text: &str) -> Result<Vec<Subject>, String> {
        let text = text.trim();
        if let Some(subject) = Subject::from_handle(text) {
            return Ok(vec![subject]);
        }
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
            Err(first_error.unwrap_or("`global` takes no value".into()))
        } else {
            Ok(subjects)
        }
    }
}

/// A lone IPv6 address is its /64, since that is how its client counts.
fn range(text: &str) -> Result<Range, String> {
    let range = parse_address(text).map(Range::of_client);
    range.or_else(|| text.parse().ok()).ok_or_else(|| {
        "a subject is an address, a range, or a key and its value, as in 203.0.113.7, \
         203.0.113.0/24 or query.user=alice"
            .into()
    })
}

/// It shows nothing that tells one secret from another: [`Mask::name`](super::Mask::name) does.
impl fmt::Display for Subject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.in_words(|_| String::new()))
    }
}
