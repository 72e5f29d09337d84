//! Subjects: the clients that a ban or an attr is on.

use std::fmt;
use std::net::IpAddr;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use serde::{Deserialize, Serialize};

use super::spec::KeySpec;
use super::value::{Key, Value};
use crate::digest::digest;
use crate::request::{Range, Source};

const HANDLE: &str = "tidegate-subject:";

/// Whom a record is on: an address, a range, or the value of any key.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Subject {
    /// Every client in the range.
    Range(Range),
    /// Every request that carries the key.
    Key(KeySpec, Key),
}

impl Subject {
    /// Returns the subject for a key. A key made only of addresses, which may stand in for missing
    /// parts, becomes the narrowest of them.
    pub fn new(spec: &KeySpec, key: &Key) -> Self {
        let mut narrowest: Option<Range> = None;
        for value in key.values() {
            let Value::Address(range) = value else { return Self::Key(spec.clone(), key.clone()) };
            narrowest =
                narrowest.filter(|narrowest| narrowest.prefix() > range.prefix()).or(Some(range));
        }
        narrowest.map_or_else(|| Self::Key(spec.clone(), key.clone()), Self::Range)
    }

    /// Returns the text that identifies this subject in the stores. It contains the digest of any
    /// secret, so show people [`Mask::handle`](crate::records::Mask::handle) instead.
    pub fn plain_handle(&self) -> String {
        match self {
            Self::Range(range) => format!("{HANDLE}{range}"),
            Self::Key(..) => format!(
                "{HANDLE}{}",
                URL_SAFE_NO_PAD.encode(serde_json::to_vec(self).expect("a subject has no maps"))
            ),
        }
    }

    /// Parses a [`plain_handle`](Self::plain_handle).
    pub fn from_handle(handle: &str) -> Option<Self> {
        let coded = handle.strip_prefix(HANDLE)?;
        coded
            .parse()
            .ok()
            .map(Self::Range)
            .or_else(|| serde_json::from_slice(&URL_SAFE_NO_PAD.decode(coded).ok()?).ok())
    }

    /// Returns a digest of each part of the subject. A part has the same digest in every subject.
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

    /// Returns the key under which a rule with `spec` counts this subject, if it counts it at all.
    /// With `or_address`, an address also stands in for parts of other kinds.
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

    /// Returns whether the subject covers all clients, or all clients of a host or a path.
    pub fn is_everyone(&self) -> bool {
        matches!(self, Self::Key(spec, _) if spec.sources().all(|source| matches!(source, Source::Host | Source::Path)))
    }

    /// Returns whether a part of the subject is kept as a digest.
    pub fn has_secret(&self) -> bool {
        self.parts().any(|(_, value)| matches!(value, Value::Digest { .. }))
    }

    /// Returns the address of the single client that the subject is, or has as a part.
    pub(crate) fn address(&self) -> Option<IpAddr> {
        let in_parts = self.parts().filter_map(|(_, value)| {
            if let Value::Address(range) = value { Some(range) } else { None }
        });
        let is_one_client = |range: &Range| *range == Range::of_client(range.first());
        self.range().into_iter().chain(in_parts).find(is_one_client).map(Range::first)
    }

    /// Returns the source and the value of each part that is kept as text.
    pub(crate) fn text_parts(&self) -> impl Iterator<Item = (&Source, &str)> {
        self.parts().filter_map(|(source, value)| match value {
            Value::Text(bytes) => Some((source, str::from_utf8(bytes).ok()?)),
            _ => None,
        })
    }

    /// Returns the subject for display. `tag` turns a secret's digest into the text to put after
    /// it.
    pub(crate) fn in_words(&self, tag: impl Fn(&[u8]) -> String) -> String {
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

    /// Returns the range of addresses, or `None` if the subject is a key.
    pub fn range(&self) -> Option<Range> {
        if let Self::Range(range) = self { Some(*range) } else { None }
    }
}

/// Different secrets can display alike. Use [`Mask::name`](crate::records::Mask::name) to tell them
/// apart.
impl fmt::Display for Subject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.in_words(|_| String::new()))
    }
}
