//! Keys: whose counter a request is charged to.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use smallvec::SmallVec;

use crate::policy::nearest;
use crate::request::facts::Facts;
use crate::request::text::{fold, phone};
use crate::request::{Range, RequestError};

/// How many different values of one key a request may carry.
pub(crate) const MAX_VALUES: usize = 8;
/// Longer values are kept as a digest.
const LONGEST_VALUE: usize = 200;

/// The value of a rule's key in one request: for each part a tag, a length and the bytes.
///
/// The Redis store keeps a digest of these bytes, so they are part of its stored format.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct Key(SmallVec<[u8; 32]>);

/// A rule's `key`, with its `normalize`.
#[derive(Clone, Debug, PartialEq)]
pub struct KeySpec {
    pub(crate) sources: Vec<Source>,
    pub(crate) normalize: Option<Normalize>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Source {
    Ip,
    Subnet,
    Global,
    Host,
    Path,
    Bearer,
    Header(String),
    Query(String),
    Cookie(String),
    Form(String),
    Json(Vec<String>),
    Attr(String),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Normalize {
    Exact,
    Fold,
    Phone,
}

/// The keys that one request has under one rule. Empty if a part is missing.
pub(crate) type Keys = SmallVec<[Key; 1]>;

#[derive(Clone, Copy)]
enum Tag {
    Address = 1,
    Text = 2,
    Digest = 3,
}

impl Key {
    /// The bytes that tell this key from every other of its rule.
    #[inline]
    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    #[inline]
    fn part(tag: Tag, bytes: &[u8]) -> Self {
        let mut key = Self::default();
        key.0.extend_from_slice(&[tag as u8, bytes.len() as u8]);
        key.0.extend_from_slice(bytes);
        key
    }

    #[inline]
    fn text(value: &str) -> Self {
        match value.len() > LONGEST_VALUE {
            true => Self::part(Tag::Digest, blake3::hash(value.as_bytes()).as_bytes()),
            false => Self::part(Tag::Text, value.as_bytes()),
        }
    }

    /// Only the bytes that the range fixes are kept, so their number tells its kind.
    #[inline]
    fn range(range: Range) -> Self {
        let length = usize::from(range.prefix() / 8);
        match range.first() {
            IpAddr::V4(address) => Self::part(Tag::Address, &address.octets()[..length]),
            IpAddr::V6(address) => Self::part(Tag::Address, &address.octets()[..length]),
        }
    }

    #[inline]
    fn client(address: IpAddr) -> Self {
        Self::range(Range::around(address, 32, 64))
    }
}

/// Keys may be secrets, so they never show.
impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Key(..)")
    }
}

impl KeySpec {
    /// The request's keys. With `or_address`, the client's address stands in for a missing part.
    #[inline]
    pub(crate) fn keys(&self, facts: &Facts<'_>, or_address: bool) -> Result<Keys, RequestError> {
        let part = |source| {
            let mut values = self.values(source, facts)?;
            if values.is_empty() && or_address {
                values.extend(facts.client.map(Key::client));
            }
            Ok(values)
        };
        let mut keys = part(&self.sources[0])?;
        for source in &self.sources[1..] {
            let values = part(source)?;
            if keys.len() * values.len() > MAX_VALUES {
                return Err(self.too_many_values());
            }
            let joined =
                |start: &Key, end: &Key| Key(start.0.iter().chain(&end.0).copied().collect());
            keys = keys
                .iter()
                .flat_map(|start| values.iter().map(move |end| joined(start, end)))
                .collect();
        }
        Ok(keys)
    }

    /// Whether a part is read from the body.
    pub fn reads_body(&self) -> bool {
        self.sources.iter().any(|source| matches!(source, Source::Form(_) | Source::Json(_)))
    }

    /// Whether a client can have a new counter by making up a value.
    pub(crate) fn can_be_invented(&self) -> bool {
        use Source::{Attr, Global, Host, Ip, Path, Subnet};
        !self
            .sources
            .iter()
            .all(|source| matches!(source, Ip | Subnet | Global | Host | Path | Attr(_)))
    }

    /// Whether the key is the client's address or subnet and nothing else.
    pub(crate) fn is_address(&self) -> bool {
        matches!(self.sources[..], [Source::Ip | Source::Subnet])
    }

    #[inline]
    fn values(&self, source: &Source, facts: &Facts<'_>) -> Result<Keys, RequestError> {
        use Normalize::{Exact, Fold};
        let subnet = |client| Key::range(Range::around(client, 24, 48));
        match source {
            Source::Ip => Ok(facts.client.map(Key::client).into_iter().collect()),
            Source::Subnet => Ok(facts.client.map(subnet).into_iter().collect()),
            Source::Global => Ok([Key::default()].into()),
            Source::Host => Ok(facts
                .host()
                .filter(|host| !host.is_empty())
                .map(Key::text)
                .into_iter()
                .collect()),
            Source::Path => {
                Ok(facts.path().map(|normal| Key::text(&normal.path)).into_iter().collect())
            }
            Source::Bearer => self.distinct(facts.bearer(), Exact),
            Source::Header(name) => self.distinct(facts.header(name), Exact),
            Source::Cookie(name) => self.distinct(facts.cookie(name), Exact),
            Source::Attr(name) => self.distinct(facts.attr(name), Exact),
            Source::Query(name) => self.distinct(facts.query(name), Fold),
            Source::Form(name) => self.distinct(facts.in_body(std::slice::from_ref(name))?, Fold),
            Source::Json(path) => self.distinct(facts.in_body(path)?, Fold),
        }
    }

    #[inline]
    fn distinct(
        &self,
        values: impl IntoIterator<Item = impl AsRef<str>>,
        usual: Normalize,
    ) -> Result<Keys, RequestError> {
        let mut keys = Keys::new();
        for value in values {
            let value = match self.normalize.unwrap_or(usual) {
                Normalize::Exact => value.as_ref().into(),
                Normalize::Fold => fold(value.as_ref()),
                Normalize::Phone => phone(value.as_ref()).into(),
            };
            let key = Key::text(&value);
            if !value.is_empty() && !keys.contains(&key) {
                if keys.len() == MAX_VALUES {
                    return Err(self.too_many_values());
                }
                keys.push(key);
            }
        }
        Ok(keys)
    }

    fn too_many_values(&self) -> RequestError {
        RequestError::TooManyValues { key: self.to_string() }
    }
}

impl fmt::Display for KeySpec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sources: Vec<String> = self.sources.iter().map(Source::to_string).collect();
        f.write_str(&sources.join(" + "))
    }
}

impl FromStr for Source {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        const KINDS: [&str; 12] = [
            "ip",
            "subnet",
            "global",
            "host",
            "path",
            "bearer",
            "header.NAME",
            "query.NAME",
            "cookie.NAME",
            "form.NAME",
            "json.NAME",
            "attr.NAME",
        ];
        let folded = fold(text);
        let (kind, name) = folded.split_once('.').unwrap_or((&folded, ""));
        let (kind, name) = (kind.trim(), name.trim().to_owned());
        Ok(match (kind, name.is_empty()) {
            ("ip", true) => Self::Ip,
            ("subnet", true) => Self::Subnet,
            ("global", true) => Self::Global,
            ("host", true) => Self::Host,
            ("path", true) => Self::Path,
            ("bearer", true) => Self::Bearer,
            ("header", false) => Self::Header(crate::policy::header_name(&name)?.to_string()),
            ("query", false) => Self::Query(name),
            ("cookie", false) => Self::Cookie(name),
            ("form", false) => Self::Form(name),
            ("attr", false) => Self::Attr(name),
            ("json", false) if !name.split('.').any(str::is_empty) => {
                Self::Json(name.split('.').map(String::from).collect())
            }
            _ => {
                let shape = if name.is_empty() { kind.to_owned() } else { format!("{kind}.NAME") };
                return Err(format!("{text:?} is not a key; {}", nearest(&shape, &KINDS)));
            }
        })
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ip => f.write_str("ip"),
            Self::Subnet => f.write_str("subnet"),
            Self::Global => f.write_str("global"),
            Self::Host => f.write_str("host"),
            Self::Path => f.write_str("path"),
            Self::Bearer => f.write_str("bearer"),
            Self::Header(name) => write!(f, "header.{name}"),
            Self::Query(name) => write!(f, "query.{name}"),
            Self::Cookie(name) => write!(f, "cookie.{name}"),
            Self::Form(name) => write!(f, "form.{name}"),
            Self::Json(path) => write!(f, "json.{}", path.join(".")),
            Self::Attr(name) => write!(f, "attr.{name}"),
        }
    }
}
