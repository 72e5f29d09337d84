//! Parses keys as operators write them.

use std::borrow::Cow;
use std::net::IpAddr;

use super::error::KeyError;
use super::masked::is_masked;
use super::spec::{KeySpec, Part};
use super::subject::Subject;
use super::value::Key;
use crate::request::cookie::cookie_value;
use crate::request::credentials::{first_token, tokens_in};
use crate::request::path::{NormalPath, Target};
use crate::request::text::fold;
use crate::request::{Range, Source, normal_host, parse_address};

impl KeySpec {
    /// Returns the key that an operator's `values` name. They may be:
    ///
    /// - one value for each part, in order;
    /// - parts as lists show them, such as `query.user=erin`;
    /// - parts under their bare names, such as `user=erin`;
    /// - a subject's plain handle.
    ///
    /// `address` stands in for a missing part, as it does in a request. So does a part
    /// `ip=ADDRESS`.
    pub fn key(
        &self,
        values: &[impl AsRef<str>],
        address: Option<IpAddr>,
    ) -> Result<Key, KeyError> {
        // The handle of a subject stands for its values, which a secret's key no longer has.
        if let [only] = values
            && let Some(subject) = Subject::from_handle(only.as_ref())
        {
            return subject.key_under(self, true).ok_or_else(|| KeyError::WrongSubject {
                key: self.to_string(),
                subject: subject.to_string(),
            });
        }
        let mut address = address;
        let mut by_part: Vec<Option<Cow<'_, str>>> = vec![None; self.0.len()];
        let mut unnamed = Vec::new();
        for value in values.iter().map(AsRef::as_ref) {
            let Some(named) = split_parts(value).ok().or_else(|| self.under_bare_name(value))
            else {
                unnamed.push(value);
                continue;
            };
            for (source, value) in named {
                match self.sources().position(|own| own.canonical() == source.canonical()) {
                    Some(index) if by_part[index].is_none() => by_part[index] = Some(value.into()),
                    Some(_) => return Err(KeyError::RepeatedPart(source.to_string())),
                    None if source == Source::Ip && !self.is_empty() => {
                        address = Some(one_client(&value, false)?)
                    }
                    None => {
                        return Err(KeyError::UnknownPart {
                            key: self.to_string(),
                            part: source.to_string(),
                        });
                    }
                }
            }
        }
        let mut unnamed = unnamed.into_iter().map(Cow::Borrowed);
        let by_part: Vec<_> =
            by_part.into_iter().map(|named| named.or_else(|| unnamed.next())).collect();
        if unnamed.next().is_some() {
            return Err(self.wrong_value_count());
        }
        self.key_of_parts(&by_part, address)
    }

    /// Reads `text` as one of this key's parts if it starts with that part's bare name, as
    /// `user=erin` and `X-Api-Key: k1` do.
    fn under_bare_name(&self, text: &str) -> Option<Vec<(Source, String)>> {
        let (name, rest) = text.split_at(text.find(['=', ':'])?);
        let name = fold(name);
        let (separator, value) = rest.split_at(1);
        let is_named = |source: &&Source| {
            let full_name = source.to_string();
            let (bare_name, is_header) = match source {
                Source::Bearer => ("authorization", true),
                Source::Header(header) => (header.as_str(), true),
                _ => (full_name.split_once('.').map_or("", |(_, bare_name)| bare_name), false),
            };
            // Values such as `user:42` are common, so a colon must look like that of a header.
            let is_header_line = is_header && (value.starts_with(' ') || name.contains('-'));
            !bare_name.is_empty()
                && (name == bare_name || name == full_name)
                && (separator == "=" || is_header_line)
        };
        let source = self.sources().find(is_named)?;
        Some(vec![(source.clone(), value.to_owned())])
    }

    /// Builds a key from `values`, which has one entry for each part.
    pub(crate) fn key_of_parts(
        &self,
        values: &[Option<impl AsRef<str>>],
        address: Option<IpAddr>,
    ) -> Result<Key, KeyError> {
        let mut key = Key::default();
        for (part, value) in self.0.iter().zip(values) {
            match (value.as_ref().map(|value| value.as_ref().trim()), address) {
                (None | Some(""), Some(address)) => {
                    key.push_address(address, part.source == Source::Subnet)
                }
                (Some(value), _) => part.push_written(value, &mut key)?,
                (None, None) => return Err(self.wrong_value_count()),
            }
        }
        Ok(key)
    }

    pub(super) fn wrong_value_count(&self) -> KeyError {
        KeyError::WrongValueCount { key: self.to_string(), parts: self.len() }
    }
}

impl Part {
    /// Returns `written` as it would be read from a request, before it is normalized.
    #[inline]
    pub(super) fn as_read<'v>(&self, written: &'v str) -> Cow<'v, str> {
        match self.source {
            Source::Attr(_) => written.into(),
            _ if written.is_empty() => written.into(),
            Source::Host => normal_host(written),
            Source::Path => NormalPath::new(Target::parse(written).path).path,
            Source::Bearer => tokens_in(written).next().unwrap_or(first_token(written)).into(),
            Source::Cookie(_) => cookie_value(written).into(),
            Source::Header(_) => written.trim_ascii().into(),
            _ => written.into(),
        }
    }

    /// Adds `written` to a key in the form that a request with that value would have.
    fn push_written(&self, written: &str, key: &mut Key) -> Result<(), KeyError> {
        if is_masked(written) {
            return Err(KeyError::MaskedValue);
        }
        if self.source.is_address() && !written.is_empty() {
            let is_subnet = self.source == Source::Subnet;
            key.push_address(one_client(written, is_subnet)?, is_subnet);
            return Ok(());
        }
        let as_read = self.as_read(written);
        let value = self.normal(&as_read);
        if value.is_empty() {
            return Err(KeyError::EmptyValue(self.source.to_string()));
        }
        key.push_text(&value, self.secret);
        Ok(())
    }
}

/// Parses an address, which may be written as a range no wider than one client or one subnet.
fn one_client(written: &str, is_subnet: bool) -> Result<IpAddr, KeyError> {
    if let Some(address) = parse_address(written) {
        return Ok(address);
    }
    let range: Range = written.parse()?;
    let (counted, unit) = if is_subnet {
        (Range::around(range.first(), 24, 48), "subnet")
    } else {
        (Range::around(range.first(), 32, 64), "address")
    };
    if range.prefix() < counted.prefix() {
        return Err(KeyError::RangeTooWide { range, unit, example: counted });
    }
    Ok(range.first())
}

/// Reads `SOURCE=VALUE`, or several joined by `&`. A `&` separates two parts only where the name of
/// a source follows it.
pub(crate) fn split_parts(text: &str) -> Result<Vec<(Source, String)>, KeyError> {
    let mut parts: Vec<(Source, String)> = Vec::new();
    for piece in text.split('&') {
        let part = piece.split_once('=').ok_or(KeyError::MalformedPart);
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
