//! A rule's `key`, and how it is read from a request.

use std::borrow::Cow;
use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::value::Key;
use crate::request::facts::Facts;
use crate::request::phone::phone;
use crate::request::text::fold;
use crate::request::{RequestError, Source};

/// What a rule counts by: the parts of its `key`. The key `global` has no parts.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct KeySpec(pub(crate) Arc<[Part]>);

/// One part of a key: where it is read from, and how its value is kept.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Part {
    pub source: Source,
    pub normalize: Normalize,
    pub secret: bool,
}

/// How the spellings of a value are reduced to one. Each way joins more of them than the one before.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Normalize {
    Exact,
    Fold,
    Phone,
}

/// The keys that one request has under one rule. Empty if a part is missing.
pub(crate) type Keys = SmallVec<Key, 1>;

impl KeySpec {
    /// Creates the key for a rule's `key`, `normalize` and `secret`.
    pub(crate) fn new(sources: Vec<Source>, normalize: Option<Normalize>, secret: bool) -> Self {
        let has_typed = sources.iter().any(Source::is_typed);
        let parts = sources.into_iter().filter(|source| *source != Source::Global).map(|source| {
            let usual = if source.is_typed() { Normalize::Fold } else { Normalize::Exact };
            // A phone number is typed, and a tenant beside it is not one.
            let applies = |way: &Normalize| {
                source.is_text() && (*way != Normalize::Phone || source.is_typed() == has_typed)
            };
            Part {
                normalize: normalize.filter(applies).unwrap_or(usual),
                secret: source.is_secret() || (secret && !source.is_address()),
                source,
            }
        });
        Self(parts.collect())
    }

    /// Returns how many parts the key has.
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Returns whether the key has no parts, and so is `global`.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether a part is read from the body.
    pub(crate) fn reads_body(&self) -> bool {
        self.sources().any(Source::is_in_body)
    }

    /// Whether a field in the body can give a part a value.
    pub(crate) fn may_read_body(&self) -> bool {
        self.sources()
            .any(|source| source.is_typed() || matches!(source, Source::Bearer | Source::Path))
    }

    /// Returns whether the request already spells each folded part in its folded form. If it does
    /// not, the site may take it for another account than the one that it is counted under.
    pub(crate) fn is_sent_in_normal_form(&self, facts: &Facts<'_>) -> bool {
        let is_folded = |value: &str| fold(value) == value;
        let mut folded_parts = self.0.iter().filter(|part| part.normalize == Normalize::Fold);
        folded_parts.all(|part| match (&part.source, part.source.body_path()) {
            (_, Some(path)) => facts.body_key(path).is_ok_and(|mut values| values.all(is_folded)),
            (Source::Query(name), _) => facts.merged_query(name).all(is_folded),
            // The policy asked for folding here, so it knows that the site folds too.
            _ => true,
        })
    }

    /// Returns the key in which the client's address stands in for every part.
    pub(crate) fn of_address(&self, address: IpAddr) -> Key {
        let mut key = Key::default();
        for part in self.0.iter() {
            key.push_address(address, part.source == Source::Subnet);
        }
        key
    }

    pub(crate) fn sources(&self) -> impl Iterator<Item = &Source> {
        self.0.iter().map(|part| &part.source)
    }

    /// Replaces `keys` with the request's keys, and fails if there are more than `most`. With
    /// `or_address`, the client's address stands in for a missing part.
    pub(crate) fn read(
        &self,
        facts: &Facts<'_>,
        or_address: bool,
        most: usize,
        keys: &mut Keys,
    ) -> Result<(), RequestError> {
        keys.clear();
        let Some((first, others)) = self.0.split_first() else {
            keys.push(Key::default());
            return Ok(());
        };
        first.read(facts, or_address, most, keys)?;
        for part in others {
            let mut ends = Keys::new();
            part.read(facts, or_address, most, &mut ends)?;
            let joined =
                |start: &Key, end: &Key| Key(start.0.iter().chain(&end.0).copied().collect());
            let pairs =
                keys.iter().flat_map(|start| ends.iter().map(move |end| joined(start, end)));
            *keys = pairs.take(most + 1).collect();
        }
        if keys.len() > most {
            Err(RequestError::TooManyValues { key: self.to_string() })
        } else {
            Ok(())
        }
    }

    /// Returns whether both keys have the same sources, normalized in the same way.
    pub(crate) fn is_spelt_like(&self, other: &Self) -> bool {
        let spelling = |part: &'_ Part| (part.source.clone(), part.normalize);
        self.0.iter().map(spelling).eq(other.0.iter().map(spelling))
    }

    /// Returns whether a client can get a fresh counter by making up a value.
    pub(crate) fn can_be_invented(&self) -> bool {
        self.sources().any(|source| source.is_typed() || source.is_secret())
    }

    /// Returns whether the key is the client's address or subnet and nothing else.
    pub fn is_address(&self) -> bool {
        matches!(&self.0[..], [part] if part.source.is_address())
    }

    /// Reads the request's key into `key` in the two most common cases: an address, and one short attr
    /// that is used as it is. If it returns false, the caller must [`read`](Self::read) the keys.
    #[inline(always)]
    pub(crate) fn read_simple(&self, facts: &Facts<'_>, key: &mut Key) -> bool {
        let [part] = &self.0[..] else { return false };
        match (&part.source, facts.client) {
            (Source::Ip | Source::Subnet, Some(client)) => {
                key.set_address(client, matches!(part.source, Source::Subnet));
                true
            }
            (Source::Attr(name), _) if part.is_verbatim() => {
                facts.only_attr(name).is_some_and(|value| key.set_short_text(value))
            }
            _ => false,
        }
    }
}

impl Part {
    /// Returns whether the part's values are stored as they are read.
    #[inline(always)]
    pub(super) fn is_verbatim(&self) -> bool {
        self.normalize == Normalize::Exact && !self.secret
    }

    /// Adds this part's values to `keys`, and stops at one more than `most`.
    #[inline]
    fn read(
        &self,
        facts: &Facts<'_>,
        or_address: bool,
        most: usize,
        keys: &mut Keys,
    ) -> Result<(), RequestError> {
        match &self.source {
            Source::Ip | Source::Subnet | Source::Global => {}
            _ if let Some(value) = facts.named.and_then(|named| self.given_value(named)) => {
                self.collect([self.as_read(value)], most, keys);
            }
            Source::Host => self.collect(facts.host(), most, keys),
            Source::Path => self.collect(facts.path_keys(), most, keys),
            Source::Bearer => self.collect(facts.bearer(), most, keys),
            Source::Header(name) => self.collect(facts.header(name), most, keys),
            Source::Cookie(name) => self.collect(facts.cookie(name), most, keys),
            Source::Attr(name) => self.collect(facts.attr(name), most, keys),
            Source::Query(name) => self.collect(facts.query_key(name)?, most, keys),
            Source::Form(name) => {
                self.collect(facts.body_key(std::slice::from_ref(name))?, most, keys)
            }
            Source::Json(path) => self.collect(facts.body_key(path)?, most, keys),
        }
        if let Some(client) =
            facts.client.filter(|_| keys.is_empty() && (or_address || self.source.is_address()))
        {
            keys.push(Key::default());
            keys[0].push_address(client, self.source == Source::Subnet);
        }
        Ok(())
    }

    /// Adds a key for each different value that is not empty, and stops at one more than `most`.
    #[inline]
    fn collect(
        &self,
        values: impl IntoIterator<Item = impl AsRef<str>>,
        most: usize,
        keys: &mut Keys,
    ) {
        for value in values {
            let value = self.normal(value.as_ref());
            if value.is_empty() {
                continue;
            }
            // The key is written where it will stay: moving it would cost as much as making it.
            keys.push(Key::default());
            let (key, earlier) = keys.split_last_mut().expect("one was just added");
            key.push_text(&value, self.secret);
            if earlier.contains(key) {
                keys.pop();
            } else if keys.len() > most {
                return;
            }
        }
    }

    #[inline]
    pub(super) fn normal<'v>(&self, value: &'v str) -> Cow<'v, str> {
        match self.normalize {
            Normalize::Exact => value.into(),
            Normalize::Fold => fold(value),
            Normalize::Phone => phone(value).into(),
        }
    }
}

impl fmt::Display for KeySpec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sources: Vec<String> = self.sources().map(Source::to_string).collect();
        f.write_str(&if sources.is_empty() { "global".into() } else { sources.join(" + ") })
    }
}
