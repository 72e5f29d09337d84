//! Finds a few named fields in a body of any size, as it arrives, in bounded memory.
//!
//! Frameworks take `_method` from a body, and merge its fields with the query's. Such a body may be
//! a large upload that no rule is about, so it can be neither buffered whole nor rejected for not
//! parsing. The scanner therefore accepts any bytes, and errs towards finding a field. A body that
//! could hide `_method` names any method. One that could hide another field is an error.

mod found;
mod inflate;
mod json;
mod multipart;
mod prefix;
mod urlencoded;

use http::HeaderMap;
use http::header::{CONTENT_ENCODING, CONTENT_TYPE};

use super::body::is_like_ascii;
use super::error::RequestError;
use super::names::header_values;
pub use found::Field;
use found::Found;
pub(crate) use found::WantedField;
use inflate::Inflater;
use json::JsonScanner;
use multipart::PartScanner;
use urlencoded::PairScanner;

/// Looks for a few named fields in one body, chunk by chunk.
#[derive(Debug)]
pub struct FieldScanner {
    /// The scanners for the bytes as sent, which PHP and Rack read whatever `Content-Encoding`
    /// says.
    sent: Formats,
    /// The decoder and the scanners for a compressed body.
    inflated: Option<Box<(Inflater, Formats)>>,
    found: Found,
}

/// A scanner for each format that a framework may take the body for.
#[derive(Debug)]
struct Formats {
    pairs: Option<PairScanner>,
    /// One for each boundary that a parser might take from the content type.
    parts: Vec<PartScanner>,
    json: Option<JsonScanner>,
}

impl FieldScanner {
    /// Creates a scanner for a request's body. Returns `None` if no `wanted` field can be in it.
    pub(crate) fn for_body(
        headers: Option<&HeaderMap>,
        body: &[u8],
        wanted: &[WantedField],
    ) -> Option<Self> {
        let joined = |name: &str| header_values(headers, name).collect::<Vec<_>>().join(", ");
        let mut content_type = joined(CONTENT_TYPE.as_str());
        // A program that describes a request may leave its headers out.
        if content_type.is_empty() && body.starts_with(b"{") {
            content_type = "application/x-www-form-urlencoded, application/json".into();
        }
        Self::new(&content_type, &joined(CONTENT_ENCODING.as_str()), wanted)
    }

    /// Returns `None` if nothing is wanted, or no framework finds fields in a body of this type.
    pub(crate) fn new(content_type: &str, encoding: &str, wanted: &[WantedField]) -> Option<Self> {
        if wanted.is_empty() {
            return None;
        }
        let mut found = Found::new(wanted);
        let sent = Formats::new(content_type, &mut found)?;
        let inflated = Inflater::new(encoding).and_then(|inflater| {
            Some(Box::new((inflater, Formats::new(content_type, &mut found)?)))
        });
        // Express decodes these. No mainstream framework decodes any other encoding.
        if !is_like_ascii(content_type) || encoding.eq_ignore_ascii_case("br") {
            found.fail("the body is in Brotli, or in a character set such as UTF-16");
        }
        Some(Self { sent, inflated, found })
    }

    /// Scans the next bytes of the body. `is_last` says that the body ends with them.
    pub fn scan(&mut self, bytes: &[u8], is_last: bool) -> Result<(), RequestError> {
        let found = &mut self.found;
        found.chunk += 1;
        self.sent.scan(bytes, is_last, found);
        if let Some((inflater, formats)) = self.inflated.as_deref_mut() {
            let inflated = inflater.inflate(bytes, |plain| formats.scan(plain, false, found));
            formats.scan(&[], is_last, found);
            if inflated.is_err() {
                found.fail("the body inflates to over 100 times its size");
                self.inflated = None;
            }
        }
        found.error.take().map_or(Ok(()), Err)
    }

    /// Returns the wanted fields found so far, each once, in the order of the body.
    pub fn fields(&self) -> &[Field] {
        &self.found.fields
    }
}

impl Formats {
    /// Returns `None` if no framework finds fields in a body of this type.
    fn new(content_type: &str, found: &mut Found) -> Option<Self> {
        let lower = content_type.to_ascii_lowercase();
        let is_multipart = lower.contains("multipart/");
        // Rack reads a body with no type, or multipart with no boundary, as URL-encoded.
        let has_pairs = lower.is_empty()
            || lower.contains("form-urlencoded")
            || (is_multipart && !lower.contains("boundary="));
        let has_json = lower.contains("json");
        (has_pairs || has_json || is_multipart).then(|| Self {
            pairs: has_pairs.then(PairScanner::default),
            parts: if is_multipart { PartScanner::all(content_type, found) } else { Vec::new() },
            json: has_json.then(JsonScanner::default),
        })
    }

    fn scan(&mut self, bytes: &[u8], is_last: bool, found: &mut Found) {
        if let Some(pairs) = &mut self.pairs {
            pairs.scan(bytes, is_last, found);
        }
        for parts in &mut self.parts {
            parts.scan(bytes, is_last, found);
        }
        if let Some(json) = &mut self.json {
            json.scan(bytes, found);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::request::conventions::ANY_METHOD;

    use super::found::{MAX_CHUNKS, MAX_FIELD_VALUES, MAX_VALUE_BYTES};

    const FORM: &str = "application/x-www-form-urlencoded";
    const MULTIPART: &str = "multipart/form-data; boundary=--WebKitFormBoundaryX; charset=utf-8";

    fn methods(content_type: &str, body: &str) -> Result<Vec<String>, RequestError> {
        values("_method", content_type, body)
    }

    /// The values of a field, which must not depend on how the body is cut into chunks.
    fn values(name: &str, content_type: &str, body: &str) -> Result<Vec<String>, RequestError> {
        let in_chunks_of = |length: usize| {
            let wanted = [WantedField { name: name.into(), is_required: true }];
            let mut scanner = FieldScanner::new(content_type, "", &wanted).unwrap();
            body.as_bytes().chunks(length).try_for_each(|chunk| scanner.scan(chunk, false))?;
            scanner.scan(&[], true)?;
            Ok(scanner.fields().iter().map(|field| field.value.clone()).collect())
        };
        let whole = in_chunks_of(body.len());
        for length in [1, 7, 4_096] {
            assert_eq!(in_chunks_of(length), whole, "in chunks of {length}");
        }
        whole
    }

    fn multipart(parts: &[&str]) -> String {
        let parts = parts.iter().map(|part| format!("----WebKitFormBoundaryX\r\n{part}\r\n"));
        parts.collect::<String>() + "----WebKitFormBoundaryX--\r\n"
    }

    #[test]
    fn a_field_is_found_in_any_format_and_after_any_amount_of_other_content() {
        let padding = "x".repeat(100_000);
        let file = format!("Content-Disposition: form-data; name=f; filename=a\r\n\r\n{padding}");
        for (content_type, body) in [
            (FORM, format!("a={padding}&{padding}&+%2Emethod%00x=PU%54")),
            ("", "%5B_method%5D=PUT&b".into()),
            ("application/json", r#"{"_method": [{"a": 1}, ["PUT"]]}"#.into()),
            ("application/json", "/* { */ {/*/ \" **/ \"_\\method\": // }\n \"\\PUT\"}".into()),
            (
                "application/json",
                format!(r#"{{"a": ["{padding}\"", {{}}], "\u005fmethod" : "PUT"}}"#),
            ),
            (
                MULTIPART,
                multipart(&[&file, "Content-Disposition: form-data; name=\"_method\"\r\n\r\nPUT"]),
            ),
            (MULTIPART, multipart(&["content-disposition: form-data; name='_me\r\nthod'\n\nPUT"])),
            (
                MULTIPART,
                multipart(&["A: b\n\nContent-Disposition: a; name=_method\r\nC: d\r\n\r\nPUT"]),
            ),
            (MULTIPART, multipart(&["Content-ID: _method\r\n\r\nPUT"])),
        ] {
            assert_eq!(methods(content_type, &body).unwrap(), ["PUT"], "{:.200}", body);
        }
    }

    #[test]
    fn a_compressed_body_is_scanned_unless_it_inflates_too_far() {
        let scan = |padding: usize| {
            let mut encoder =
                flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::default());
            std::io::Write::write_all(
                &mut encoder,
                ("x".repeat(padding) + "&_method=PUT").as_bytes(),
            )
            .unwrap();
            let wanted = [WantedField { name: "_method".into(), is_required: true }];
            let mut scanner = FieldScanner::new(FORM, "gzip", &wanted).unwrap();
            scanner.scan(&encoder.finish().unwrap(), true).unwrap();
            scanner.fields()[0].value.clone()
        };
        assert_eq!([scan(200_000), scan(20_000_000)], ["PUT", ANY_METHOD]);
    }

    #[test]
    fn text_that_only_mentions_the_field_is_no_field() {
        let page = "Content-Disposition: form-data; name=f; filename=_method\r\n\r\n\
                    <input name=\"_method\">\r\n\r\nPUT";
        for (content_type, body) in [
            (FORM, "payment_method=PUT&text=_method%3DPUT".into()),
            ("application/json", r#"{"a": {"_method": "PUT"}, "b": ["_method", "PUT"]} {"#.into()),
            (MULTIPART, multipart(&[page])),
        ] {
            assert_eq!(methods(content_type, &body), Ok(Vec::new()), "{body}");
        }
    }

    #[test]
    fn padding_that_could_hide_a_field_is_an_error_or_names_any_method() {
        let blanks = " ".repeat(2 * MAX_VALUE_BYTES);
        let decoys: String =
            (0..=MAX_FIELD_VALUES).map(|number| format!("_method={number}&")).collect();
        for (content_type, body) in [
            (FORM, format!("{blanks}_method=PUT")),
            (FORM, format!("_method={blanks}PUT")),
            (FORM, format!("_method={blanks:.40000}A&_method={blanks:.40000}B")),
            (FORM, decoys),
            ("application/json", format!(r#"{{"_method": "{blanks}PUT"}}"#)),
            (
                MULTIPART,
                multipart(&[&format!("Content-Disposition:{blanks}name=_method\r\n\r\nPUT")]),
            ),
            (MULTIPART, multipart(&["Content-Disposition: a; name=_method", "\r\nPUT"])),
        ] {
            assert!(
                values("phone", content_type, &body.replace("_method", "phone")).is_err(),
                "{:.100}",
                body
            );
            let wanted = [WantedField { name: "_method".into(), is_required: true }];
            let mut scanner = FieldScanner::new(content_type, "", &wanted).unwrap();
            scanner.scan(body.as_bytes(), true).unwrap();
            assert_eq!(scanner.fields().last().unwrap().value, ANY_METHOD, "{:.100}", body);
        }
    }

    #[test]
    fn only_a_few_chunks_may_bring_new_values_of_a_field() {
        let wanted = [WantedField { name: "id".into(), is_required: true }];
        let mut scanner = FieldScanner::new(FORM, "", &wanted).unwrap();
        for chunk in 0..MAX_CHUNKS {
            scanner.scan(format!("id={chunk}a&id={chunk}b&").as_bytes(), false).unwrap();
        }
        scanner.scan(b"id=0a&", false).unwrap();
        assert!(scanner.scan(b"id=new&", false).is_err());
    }
}
