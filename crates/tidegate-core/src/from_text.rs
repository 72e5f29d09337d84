//! Deserializes a type through its `FromStr`, from a string or a whole number.

use std::fmt;
use std::marker::PhantomData;
use std::str::FromStr;

use serde::de::{self, Deserializer, Visitor};

/// Implements `Deserialize` and `JsonSchema` for types that have `FromStr`.
///
/// Each type is followed by a description of its text, which errors and the schema show. The calling
/// crate must depend on `serde` and `schemars`.
#[macro_export]
macro_rules! deserialize_from_str {
    ($($name:ty: $expected:literal),* $(,)?) => {$(
        impl<'de> serde::Deserialize<'de> for $name {
            fn deserialize<D: serde::Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
                $crate::from_text::deserialize(input, $expected)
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
pub use deserialize_from_str;

/// Reads a string or a whole number, and parses it as a `T`. `expected` describes the text, for the
/// error about a value of any other type.
pub fn deserialize<'de, D: Deserializer<'de>, T: FromStr<Err: fmt::Display>>(
    input: D,
    expected: &'static str,
) -> Result<T, D::Error> {
    input.deserialize_any(TextVisitor { expected, parsed: PhantomData })
}

struct TextVisitor<T> {
    expected: &'static str,
    parsed: PhantomData<T>,
}

impl<T: FromStr<Err: fmt::Display>> Visitor<'_> for TextVisitor<T> {
    type Value = T;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.expected)
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<T, E> {
        text.parse().map_err(E::custom)
    }

    fn visit_i64<E: de::Error>(self, number: i64) -> Result<T, E> {
        self.visit_str(&number.to_string())
    }
}
