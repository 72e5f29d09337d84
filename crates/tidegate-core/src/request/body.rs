//! Finds the values of `form` and `json` keys in a whole body.

use std::borrow::Cow;
use std::convert::Infallible;
use std::error::Error;
use std::fmt;

use bytes::Bytes;
use futures_util::{FutureExt, stream};
use http::HeaderMap;
use http::header::{CONTENT_DISPOSITION, CONTENT_TYPE};
use serde::de::{self, DeserializeSeed, IgnoredAny, MapAccess, SeqAccess, Visitor};

use super::error::RequestError;
use super::names::{is_field_at, is_named};
use super::text::lossless_text;

pub(super) type Fields<'a> = Vec<(Cow<'a, str>, Cow<'a, str>)>;

/// Returns the values at each of `paths`. The body is read both as a form and as JSON, since many
/// sites accept either.
pub(super) fn values_at(
    paths: &[Vec<String>],
    content_type: &str,
    body: &[u8],
) -> Result<Vec<Vec<String>>, RequestError> {
    let fields = form_fields(content_type, body)?;
    let mut values = json_values(content_type, body, paths)?;
    for (path, values) in paths.iter().zip(&mut values) {
        let named = fields.iter().filter(|(name, _)| is_field_at(name, path));
        values.extend(named.map(|(_, value)| value.to_string()));
    }
    Ok(values)
}

/// Returns the fields of a form. Any body that is not multipart is read as URL-encoded, since many
/// sites ignore its content type.
fn form_fields<'a>(content_type: &str, body: &'a [u8]) -> Result<Fields<'a>, RequestError> {
    if !content_type.trim_start().to_ascii_lowercase().starts_with("multipart/") {
        return Ok(form_urlencoded::parse(body).collect());
    }
    let malformed = |cause| RequestError::MalformedBody { format: "multipart form data", cause };
    // The whole body is at hand, so the parser never has to wait.
    let fields = multipart_fields(content_type, body).now_or_never();
    fields
        .ok_or_else(|| malformed("it ends early".into()))?
        .map_err(|error| malformed(error.to_string()))
}

/// Returns whether a part with this `Content-Transfer-Encoding` needs no decoding.
pub(super) fn is_plain_transfer_encoding(name: &str) -> bool {
    ["7bit", "8bit", "binary"].iter().any(|plain| name.trim().eq_ignore_ascii_case(plain))
}

/// Returns whether each character set in `content_type` spells ASCII as ASCII does. In others, such
/// as UTF-16, the names of fields would not be found.
pub(super) fn is_like_ascii(content_type: &str) -> bool {
    let lower = content_type.to_ascii_lowercase();
    let charsets = lower.split(';').filter_map(|part| part.trim().strip_prefix("charset"));
    charsets.map(|name| name.trim_start_matches(['=', ' ', '"'])).all(|name| {
        let families = [
            "utf-8", "utf8", "us-ascii", "ascii", "iso-8859", "latin", "windows-", "gb", "big5",
            "euc-", "shift",
        ];
        families.iter().any(|family| name.starts_with(family))
    })
}

/// Returns every string, number and boolean at each of `paths`, including those under repeated
/// names and within arrays.
fn json_values(
    content_type: &str,
    body: &[u8],
    paths: &[Vec<String>],
) -> Result<Vec<Vec<String>>, RequestError> {
    let body = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body).trim_ascii();
    // Some JSON parsers know UTF-16 and UTF-32 by their first bytes.
    let is_wide = |byte: &u8| matches!(byte, 0 | 0xfe | 0xff);
    let opening = body.iter().find(|byte| !is_wide(byte) && !byte.is_ascii_whitespace());
    if body.first().is_some_and(is_wide) && matches!(opening, Some(b'{' | b'[')) {
        return Err(RequestError::EncodedBody);
    }
    let is_json = matches!(body.first(), Some(b'{' | b'['))
        || (!body.is_empty() && content_type.to_ascii_lowercase().contains("json"));
    let mut found = vec![Vec::new(); paths.len()];
    if is_json {
        let paths: Vec<_> = paths.iter().map(Vec::as_slice).enumerate().collect();
        let mut parser = serde_json::Deserializer::from_slice(body);
        (Search { paths: &paths, found: &mut found }.deserialize(&mut parser))
            .and_then(|()| parser.end())
            .map_err(|error| RequestError::MalformedBody {
                format: "JSON",
                cause: error.to_string(),
            })?;
    }
    Ok(found)
}

async fn multipart_fields(
    content_type: &str,
    body: &[u8],
) -> Result<Fields<'static>, Box<dyn Error>> {
    let boundary = multer::parse_boundary(content_type)?;
    if String::from_utf8_lossy(body).split(&format!("--{boundary}")).any(repeats_a_header) {
        return Err("a part has a header twice".into());
    }
    let body = stream::iter([Ok::<_, Infallible>(Bytes::copy_from_slice(body))]);
    let mut parts = multer::Multipart::new(body, boundary);
    let mut fields = Fields::new();
    while let Some(part) = parts.next_field().await? {
        // A site may find a name that this parser cannot, and with it a key.
        let name = part.name().ok_or("a part has no name")?;
        // PHP also takes single quotes round a name, and Rack drops backslashes from it.
        let name = name.replace(['\'', '\\'], "");
        let mut encodings = part.headers().get_all("content-transfer-encoding").iter();
        if !encodings.all(|name| is_plain_transfer_encoding(&lossless_text(name.as_bytes()))) {
            return Err("a part has a Content-Transfer-Encoding".into());
        }
        if !has_one_name(part.headers()) {
            return Err("a part has more than one name".into());
        }
        let types = part.headers().get_all(CONTENT_TYPE);
        if part.file_name().is_none()
            && !types.iter().all(|value| is_like_ascii(&lossless_text(value.as_bytes())))
        {
            return Err("a field is in a character set such as UTF-16".into());
        }
        // Not by the part's own character set, which a site may ignore.
        let value = String::from_utf8_lossy(&part.bytes().await?).into_owned();
        fields.push((name.into(), value.into()));
    }
    Ok(fields)
}

/// Returns whether a multipart part has a header twice. Our parser would use the last, while a site
/// may use the first.
fn repeats_a_header(part: &str) -> bool {
    let mut names = hashbrown::HashSet::new();
    let lines = part.lines().skip(1).take_while(|line| !line.is_empty());
    !lines
        .filter_map(|line| line.split_once(':'))
        .all(|(name, _)| names.insert(name.trim().to_ascii_lowercase()))
}

/// Returns whether a part's `Content-Disposition` has exactly one `name`. Parsers disagree on which
/// of several counts, and on whether one within quotes does.
fn has_one_name(headers: &HeaderMap) -> bool {
    let line = headers.get(CONTENT_DISPOSITION).map_or(&[][..], |line| line.as_bytes());
    let text = lossless_text(line).to_ascii_lowercase();
    let names = text.match_indices("name").filter(|(at, name)| {
        !text[..*at].ends_with(char::is_alphanumeric)
            && text[at + name.len()..].trim_start().starts_with(['=', '*'])
    });
    names.count() == 1
}

/// Formats a JSON number that has a fraction. PHP keeps 14 digits, so `555.000000000001` is `555`.
pub(super) fn float_text(number: f64) -> String {
    format!("{number:.13e}").parse::<f64>().unwrap_or(number).to_string()
}

/// Collects values from one JSON value and all that is within it.
struct Search<'s> {
    /// What is left of each path that leads here, and where in `found` its values go.
    paths: &'s [(usize, &'s [String])],
    found: &'s mut [Vec<String>],
}

impl Search<'_> {
    fn scalar<E>(self, value: impl ToString) -> Result<(), E> {
        for (index, _) in self.paths.iter().filter(|(_, rest)| rest.is_empty()) {
            self.found[*index].push(value.to_string());
        }
        Ok(())
    }
}

impl<'de> DeserializeSeed<'de> for Search<'_> {
    type Value = ();

    fn deserialize<D: de::Deserializer<'de>>(self, parser: D) -> Result<(), D::Error> {
        parser.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Search<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("JSON")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<(), A::Error> {
        while let Some(name) = map.next_key::<smol_str::SmolStr>()? {
            let leading_on = self.paths.iter().filter_map(|(index, path)| {
                let (wanted, rest) = path.split_first()?;
                is_named(&name, wanted).then_some((*index, rest))
            });
            let paths: Vec<_> = leading_on.collect();
            if paths.is_empty() {
                map.next_value::<IgnoredAny>()?;
            } else {
                map.next_value_seed(Search { paths: &paths, found: self.found })?;
            }
        }
        Ok(())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        while items.next_element_seed(Search { paths: self.paths, found: self.found })?.is_some() {}
        Ok(())
    }

    fn visit_str<E>(self, value: &str) -> Result<(), E> {
        self.scalar(value)
    }

    fn visit_u64<E>(self, value: u64) -> Result<(), E> {
        self.scalar(value)
    }

    fn visit_i64<E>(self, value: i64) -> Result<(), E> {
        self.scalar(value)
    }

    fn visit_f64<E>(self, value: f64) -> Result<(), E> {
        self.scalar(float_text(value))
    }

    fn visit_bool<E>(self, value: bool) -> Result<(), E> {
        self.scalar(value)
    }

    fn visit_unit<E>(self) -> Result<(), E> {
        Ok(())
    }
}
