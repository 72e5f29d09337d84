//! The kinds of value in a policy file, each checked as it is read.

use std::fmt;
use std::marker::PhantomData;
use std::str::FromStr;

use serde::de::value::{MapAccessDeserializer, SeqAccessDeserializer};
use serde::de::{self, Deserialize, Deserializer, IntoDeserializer, Visitor};

use super::value_error::ValueError;
use crate::from_text::deserialize_from_str;
use crate::policy::Secret;
use crate::request::normal_host;
use crate::suggestion::name_advice;
use crate::units::{MAX_COUNT, Size, Span};

/// A string; a whole number is taken as its text.
pub(super) struct Text(pub String);

/// A whole number up to the greatest count.
#[derive(Clone, Copy)]
pub(super) struct Count(pub u64);

deserialize_from_str! {
    Span: "a length of time such as \"30s\"",
    Size: "a size such as \"256MiB\"",
    Secret: "a string",
    Text: "a string",
    Count: "a whole number",
}

impl FromStr for Text {
    type Err = std::convert::Infallible;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        Ok(Self(text.into()))
    }
}

impl FromStr for Count {
    type Err = ValueError;

    fn from_str(text: &str) -> Result<Self, ValueError> {
        let count = text.trim().parse().ok().filter(|count| *count <= MAX_COUNT);
        count.map(Self).ok_or_else(|| ValueError::WholeNumber(text.into()))
    }
}

/// Picks one of `choices` by its name, in any case and with `_` or a space for `-`. `expected` says
/// what a choice is, such as "a role", for the error.
pub fn choose<T: Copy>(
    expected: &'static str,
    text: &str,
    choices: &[(&str, T)],
) -> Result<T, ValueError> {
    let given = text.trim().to_lowercase().replace(['_', ' '], "-");
    let chosen = choices.iter().find(|(name, _)| *name == given).map(|(_, choice)| *choice);
    chosen.ok_or_else(|| {
        let names: Vec<&str> = choices.iter().map(|(name, _)| *name).collect();
        ValueError::UnknownChoice {
            text: text.into(),
            expected,
            advice: name_advice(&given, &names),
        }
    })
}

/// Deserializes a list, or a single value as a list of one.
pub fn one_or_many<'de, D: Deserializer<'de>, T: Deserialize<'de>>(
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

    fn visit_bool<E: de::Error>(self, flag: bool) -> Result<Vec<T>, E> {
        T::deserialize(flag.into_deserializer()).map(|one| vec![one])
    }
}

/// One value or several. An empty list could mean all or none, so it is an error.
pub struct List<T>(pub Vec<T>);

pub(super) const EMPTY_LIST: &str = "this list is empty: fill it, or leave it out";

impl<'de, T: Deserialize<'de>> Deserialize<'de> for List<T> {
    fn deserialize<D: serde::Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let items = one_or_many(input)?;
        if items.is_empty() { Err(de::Error::custom(EMPTY_LIST)) } else { Ok(Self(items)) }
    }
}

/// Checks a host or a pattern such as `*.example.com`, and returns it normalized.
pub fn parse_host(text: &str) -> Result<String, ValueError> {
    let allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.*:[]".contains(&byte);
    if !text.is_empty() && text.bytes().all(allowed) {
        Ok(normal_host(text).into())
    } else {
        Err(ValueError::Host(text.into()))
    }
}
