//! Compares the names of fields and headers in each spelling that a framework may accept.

use std::borrow::Cow;

use http::{HeaderMap, HeaderName};

use super::text::{fold, lossless_text};

/// Whether a query or form field stands at the folded `path`.
///
/// Frameworks read `a[b]` and `a.b` as `b` within `a`, and `a[]` and `a[0]` as items of `a`. PHP
/// ends a name at a NUL, and reads `a.b`, `a b` and `a[b` as `a_b`.
pub(crate) fn is_field_at(name: &str, path: &[impl AsRef<str>]) -> bool {
    let name = name.split('\0').next().unwrap_or_default();
    let is_whole = match path {
        [whole] => is_named_in_php(name, whole.as_ref()),
        _ => spells(name.split('.'), path),
    };
    if is_whole || !name.contains(['[', ']']) {
        return is_whole;
    }
    // Parsers differ on text after a closing bracket: for Rack it is a further name, Express
    // skips it, and PHP reads no further.
    let without_text_between = name.split('[').map(|part| part.split(']').next().unwrap_or(part));
    let up_to_text = name.match_indices(']').find(|(at, _)| !name[at + 1..].starts_with('['));
    let up_to_text = up_to_text.map_or(name, |(at, _)| &name[..at]);
    spells(name.split(['[', ']']), path)
        || spells(without_text_between, path)
        || spells(up_to_text.split(['[', ']']), path)
}

/// Whether the `parts` of a field's name are those of `path`, apart from indexes and empty ones.
fn spells<'n>(parts: impl Iterator<Item = &'n str>, path: &[impl AsRef<str>]) -> bool {
    let mut parts = parts.filter(|part| !part.bytes().all(|byte| byte.is_ascii_digit()));
    path.iter()
        .all(|wanted| parts.next().is_some_and(|part| is_named_in_php(part, wanted.as_ref())))
        && parts.next().is_none()
}

/// Whether `name` is a spelling of the folded `wanted`, given that PHP reads some marks as `_`.
fn is_named_in_php(name: &str, wanted: &str) -> bool {
    const MARKS: [char; 3] = ['.', ' ', '['];
    is_named(name, wanted)
        || (wanted.contains(['_', '.', ' '])
            && is_named(&name.trim_start().replace(MARKS, "_"), &wanted.replace(MARKS, "_")))
}

/// Whether `name` is a spelling of the already folded `wanted`.
#[inline]
pub(crate) fn is_named(name: &str, wanted: &str) -> bool {
    name == wanted || fold(name) == wanted
}

/// Returns whether two lower-case header names are the same to a CGI, PHP or WSGI site, which reads
/// `-`, `_` and `.` alike.
#[inline]
pub fn is_header_named(name: &str, wanted: &str) -> bool {
    let dashed = |byte| if matches!(byte, b'_' | b'.') { b'-' } else { byte };
    name.len() == wanted.len() && name.bytes().map(dashed).eq(wanted.bytes().map(dashed))
}

/// The values of a header, under any spelling of its name.
pub(super) fn header_values<'h>(
    headers: Option<&'h HeaderMap>,
    name: &str,
) -> impl Iterator<Item = Cow<'h, str>> {
    let named = headers
        .into_iter()
        .flatten()
        .filter(move |(given, _)| is_header_named(given.as_str(), name));
    named.map(|(_, value)| lossless_text(value.as_bytes().trim_ascii()))
}

/// Parses the name of a header, as a policy writes it.
pub(crate) fn header_name(text: &str) -> Result<HeaderName, InvalidHeaderName> {
    text.trim().parse().map_err(|_| InvalidHeaderName(text.into()))
}

/// Some text cannot be a header's name. Leave out spaces, colons and letters that are not ASCII.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0:?} is not a header name")]
pub struct InvalidHeaderName(String);
