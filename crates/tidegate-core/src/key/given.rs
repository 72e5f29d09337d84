//! Keys that a program gives, as one value for each part.

use std::net::IpAddr;

use super::error::KeyError;
use super::spec::{KeySpec, Part};
use super::value::Key;
use crate::request::facts::NamedRule;
use crate::request::{Source, parse_address};

impl KeySpec {
    /// Checks that `values` are what a request could have: one for each part, none of them empty, and
    /// an address for each `ip` or `subnet`. A `global` key takes any values, and ignores them.
    pub fn validate_given(&self, values: &[&str]) -> Result<(), KeyError> {
        if !self.is_empty() && values.len() != self.len() {
            return Err(self.wrong_value_count());
        }
        for (part, value) in self.0.iter().zip(values) {
            let source = || part.source.to_string();
            if value.is_empty() {
                return Err(KeyError::EmptyValue(source()));
            }
            if part.source.is_address() {
                part.given_address(value).ok_or_else(|| KeyError::NotAnAddress((*value).into()))?;
            } else if part.normal(&part.as_read(value)).is_empty() {
                return Err(KeyError::EmptyOnceNormalized(source()));
            }
        }
        Ok(())
    }

    /// Writes the key with these `values` into `key` in the most common case: one short attr that is
    /// used as it is. If it returns false, the caller needs [`of_given`](Self::of_given).
    #[inline(always)]
    pub(crate) fn write_simple(&self, values: &[&str], key: &mut Key) -> bool {
        let ([part], [value]) = (&self.0[..], values) else { return false };
        matches!(part.source, Source::Attr(_)) && part.is_verbatim() && key.set_short_text(value)
    }

    /// Returns the key with these `values`, and whether each part has one.
    ///
    /// Values that no request could have must not earn a fresh allowance. So text that is not an
    /// address counts as an empty value of an `ip` part, and surplus values are left out. The
    /// client's `address` stands in for an empty value, as it does in a request.
    pub(crate) fn of_given(&self, values: &[&str], address: Option<IpAddr>) -> (Key, bool) {
        let mut key = Key::default();
        let mut is_whole = values.len() >= self.len();
        for (part, value) in self.0.iter().zip(values) {
            let is_subnet = part.source == Source::Subnet;
            if let Some(address) = part.given_address(value) {
                key.push_address(address, is_subnet);
                continue;
            }
            let as_read = part.as_read(if part.source.is_address() { "" } else { value });
            let value = part.normal(&as_read);
            is_whole &= !value.is_empty();
            match address.filter(|_| value.is_empty()) {
                Some(address) => key.push_address(address, is_subnet),
                None => key.push_text(&value, part.secret),
            }
        }
        (key, is_whole)
    }

    /// The client's address, if it is among `values`.
    #[inline]
    pub(crate) fn given_address(&self, values: &[&str]) -> Option<IpAddr> {
        self.0.iter().zip(values).find_map(|(part, value)| part.given_address(value))
    }
}

impl Part {
    /// The value that the caller of a `named` rule has given for this part's source, if any.
    pub(super) fn given_value<'r>(&self, named: &NamedRule<'r>) -> Option<&'r str> {
        let path = self.source.field_path();
        let is_same = |source: &Source| {
            *source == self.source || (path.is_some() && source.field_path() == path)
        };
        named.values.iter().find(|(source, _)| is_same(source)).map(|(_, value)| *value)
    }

    #[inline]
    fn given_address(&self, value: &str) -> Option<IpAddr> {
        if self.source.is_address() { parse_address(value.trim()) } else { None }
    }
}
