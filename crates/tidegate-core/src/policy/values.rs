//! The kinds of value in a policy file, each checked as it is read.

use std::fmt;
use std::marker::PhantomData;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::str::FromStr;

use http::uri::{Authority, Scheme};
use http::{HeaderName, Uri};
use serde::de::value::{MapAccessDeserializer, SeqAccessDeserializer};
use serde::de::{self, Deserialize, Deserializer, IntoDeserializer, Visitor};

/// An address and port to listen on. A port alone is on 127.0.0.1.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Listen(pub SocketAddr);

/// The scheme, host and port of a site.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Upstream {
    /// `http` or `https`.
    pub scheme: Scheme,
    /// The host, and perhaps a port.
    pub authority: Authority,
}

/// Text that never prints.
#[derive(Clone, PartialEq, Eq)]
pub struct Secret(String);

/// A string; a whole number is taken as its text.
pub(super) struct Text(pub String);

/// A whole number up to the greatest count.
#[derive(Clone, Copy)]
pub(super) struct Count(pub u64);

/// Addresses, ranges and `@file`s of them.
#[derive(Clone, Debug, Default, serde::Deserialize)]
pub(super) struct AddressList(#[serde(deserialize_with = "one_or_many")] Vec<String>);

/// Reads a type from a string or a number, through its `FromStr`.
macro_rules! deserialize_from_str {
    ($($name:ty: $expected:literal),* $(,)?) => {$(
        impl<'de> serde::Deserialize<'de> for $name {
            fn deserialize<D: serde::Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
                input.deserialize_any($crate::policy::values::Parse($expected, std::marker::PhantomData))
            }
        }

        impl schemars::JsonSchema for $name {
            fn schema_name() -> std::borrow::Cow<'static, str> {
                stringify!($name).into()
            }

            fn inline_schema() -> bool {
                true
            }

            fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
                schemars::json_schema!({ "type": ["string", "integer"], "title": $expected })
            }
        }
    )*};
}
use super::Context;
use super::error::{At, ConfigError, nearest};
use crate::request::{AddressSet, Range};
use crate::units::{MAX_COUNT, Size, Span};
pub(super) use deserialize_from_str;

deserialize_from_str! {

    Span: "a length of time such as \"30s\"",
    Size: "a size such as \"256MiB\"",
    Listen: "an address such as \"127.0.0.1:8080\"",
    Upstream: "a URL such as \"http://127.0.0.1:3000\"",
    Secret: "a string",
    Text: "a string",
    Count: "a whole number",
    Range: "an address or a range",
}

impl Listen {
    /// Where this machine reaches the listener.
    pub fn reachable(self) -> SocketAddr {
        match self.0.ip() {
            IpAddr::V4(Ipv4Addr::UNSPECIFIED) => (Ipv4Addr::LOCALHOST, self.0.port()).into(),
            IpAddr::V6(Ipv6Addr::UNSPECIFIED) => (Ipv6Addr::LOCALHOST, self.0.port()).into(),
            _ => self.0,
        }
    }
}

impl FromStr for Listen {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let lower = text.trim().to_ascii_lowercase();
        let port = lower.strip_prefix("localhost:").unwrap_or(&lower).parse::<u16>();
        let address =
            port.map(|port| (Ipv4Addr::LOCALHOST, port).into()).or_else(|_| lower.parse());
        address.map(Self).map_err(|_| {
            format!(
                "{text:?} is not an address and a port: write \"127.0.0.1:8080\" for this machine \
                 alone, or \"0.0.0.0:8080\" for all"
            )
        })
    }
}

impl FromStr for Upstream {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let malformed = || "an upstream is an http or https URL, such as \"http://127.0.0.1:3000\"";
        let uri: Uri = text.trim().to_ascii_lowercase().parse().map_err(|_| malformed())?;
        let scheme = uri.scheme().filter(|scheme| [Scheme::HTTP, Scheme::HTTPS].contains(scheme));
        let (scheme, authority) = scheme.zip(uri.authority()).ok_or_else(malformed)?;
        if uri.path() != "/" || uri.query().is_some() || authority.as_str().contains('@') {
            return Err("an upstream is a scheme, a host and a port, with no path or user".into());
        }
        if authority.host().is_empty()
            || (authority.port().is_none() && authority.host() != authority)
        {
            return Err(format!(
                "the upstream {text:?} needs a host, and its port must be from 1 to 65535"
            ));
        }
        Ok(Self { scheme: scheme.clone(), authority: authority.clone() })
    }
}

impl fmt::Display for Upstream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}://{}", self.scheme, self.authority)
    }
}

impl Secret {
    /// The text itself.
    pub fn reveal(&self) -> &str {
        &self.0
    }
}

impl FromStr for Secret {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim();
        if text.is_empty() { Err("this must not be empty") } else { Ok(Self(text.into())) }
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret(..)")
    }
}

impl FromStr for Text {
    type Err = std::convert::Infallible;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        Ok(Self(text.into()))
    }
}

impl FromStr for Count {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let count = text.trim().parse().ok().filter(|count| *count <= MAX_COUNT);
        count.map(Self).ok_or_else(|| format!("{text} is not a whole number from 0 to {MAX_COUNT}"))
    }
}

impl AddressList {
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn resolve(&self, context: &Context<'_>) -> Result<AddressSet, ConfigError> {
        let mut ranges = Vec::new();
        for (index, entry) in self.0.iter().enumerate() {
            match entry.trim().strip_prefix('@') {
                Some(file) => ranges.extend(ranges_in(file, context).at(index)?),
                None => ranges.push(entry.parse().at(index)?),
            }
        }
        Ok(ranges.into_iter().collect())
    }
}

/// Ranges are parted by lines, commas or spaces; `#` and `;` start a comment.
fn ranges_in(file: &str, context: &Context<'_>) -> Result<Vec<Range>, String> {
    let mut ranges = Vec::new();
    let text = context.read(file)?.replace("\r\n", "\n");
    for (index, line) in text.split(['\n', '\r']).enumerate() {
        let entries = line.split(['#', ';']).next().unwrap_or_default();
        let entries = entries.split(|c: char| c.is_whitespace() || c == ',' || c == '"');
        for entry in entries.filter(|entry| !entry.is_empty()) {
            ranges.push(entry.parse().map_err(|error| format!("{file}:{}: {error}", index + 1))?);
        }
    }
    Ok(ranges)
}

pub(crate) fn header_name(text: &str) -> Result<HeaderName, String> {
    text.trim().parse().map_err(|_| format!("{text:?} is not a header name"))
}

/// Picks one of `choices` by its name, in any case and with `_` or a space for `-`.
pub(super) fn choose<T: Copy>(what: &str, text: &str, choices: &[(&str, T)]) -> Result<T, String> {
    let given = text.trim().to_lowercase().replace(['_', ' '], "-");
    let chosen = choices.iter().find(|(name, _)| *name == given).map(|(_, choice)| *choice);
    chosen.ok_or_else(|| {
        let names: Vec<&str> = choices.iter().map(|(name, _)| *name).collect();
        format!("{text:?} is not {what}; {}", nearest(&given, &names))
    })
}

pub(super) struct Parse<T>(pub &'static str, pub PhantomData<T>);

impl<T: FromStr<Err: fmt::Display>> Visitor<'_> for Parse<T> {
    type Value = T;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0)
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<T, E> {
        text.parse().map_err(E::custom)
    }

    fn visit_i64<E: de::Error>(self, number: i64) -> Result<T, E> {
        self.visit_str(&number.to_string())
    }
}

/// Reads a list, or one value as a list of one.
pub(super) fn one_or_many<'de, D: Deserializer<'de>, T: Deserialize<'de>>(
    input: D,
) -> Result<Vec<T>, D::Error> {
    input.deserialize_any(OneOrMany(PhantomData))
}

struct OneOrMany<T>(PhantomData<T>);

impl<'de, T: Deserialize<'de>> Visitor<'de> for OneOrMany<T> {
    type Value = Vec<T>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("one value or a list")
    }

    fn visit_seq<A: de::SeqAccess<'de>>(self, items: A) -> Result<Vec<T>, A::Error> {
        Vec::deserialize(SeqAccessDeserializer::new(items))
    }

    fn visit_map<A: de::MapAccess<'de>>(self, table: A) -> Result<Vec<T>, A::Error> {
        T::deserialize(MapAccessDeserializer::new(table)).map(|one| vec![one])
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Vec<T>, E> {
        T::deserialize(text.into_deserializer()).map(|one| vec![one])
    }

    fn visit_i64<E: de::Error>(self, number: i64) -> Result<Vec<T>, E> {
        T::deserialize(number.into_deserializer()).map(|one| vec![one])
    }

    fn visit_bool<E: de::Error>(self, truth: bool) -> Result<Vec<T>, E> {
        T::deserialize(truth.into_deserializer()).map(|one| vec![one])
    }
}

/// One value or several. An empty list might mean all or none, so it is refused.
pub(super) struct List<T>(pub Vec<T>);

pub(super) const EMPTY_LIST: &str = "this list is empty: fill it, or leave it out";

impl<'de, T: Deserialize<'de>> Deserialize<'de> for List<T> {
    fn deserialize<D: serde::Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let items = one_or_many(input)?;
        if items.is_empty() { Err(de::Error::custom(EMPTY_LIST)) } else { Ok(Self(items)) }
    }
}
