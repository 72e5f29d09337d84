//! Finds a few named fields in a body of any size, as it arrives, in bounded memory.
//!
//! Frameworks take `_method` from a body, and merge its fields with the query's. Such a body may be
//! a large upload that no rule is about, so it can be neither held whole nor turned away for not
//! parsing. The scanner therefore accepts any bytes, and errs towards finding a field. A body that
//! could hide `_method` names any method. One that could hide another field is an error.

mod inflate;
mod json;
mod multipart;
mod urlencoded;

use super::RequestError;
use super::body::is_like_ascii;
use super::facts::{ANY_METHOD, METHOD_FIELD};
use super::text::is_field_at;
use inflate::Inflater;
use json::JsonScanner;
use multipart::PartScanner;
use urlencoded::PairScanner;

/// How long the values of one wanted field may be, together.
const MAX_VALUE: usize = 64 << 10;
/// How many different values one wanted field may have.
const MAX_VALUES: usize = 256;
/// How many chunks of a body may bring new values of one field. After each, the request is decided again.
const MAX_CHUNKS: usize = 8;
/// How long the values of `_method` may be, together.
const MAX_METHODS: usize = 64;

/// Looks for fields in one body.
#[derive(Debug)]
pub struct FieldScanner {
    /// For the bytes as they are sent. PHP and Rack read those, whatever `Content-Encoding` says.
    sent: Formats,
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

/// A field to look for.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct WantedField {
    /// Its folded name.
    pub name: String,
    /// Whether a refusing rule depends on it, so that a body which may hide it is an error.
    pub is_required: bool,
}

/// A field that was found.
#[derive(Clone, Debug, PartialEq)]
pub struct Field {
    /// The folded name under which it was wanted.
    pub(crate) name: String,
    pub(crate) value: String,
}

/// What the scanners of the formats report to.
#[derive(Debug)]
struct Found {
    wanted: Vec<(WantedField, Tally)>,
    fields: Vec<Field>,
    /// The number of the chunk that is being scanned, from 1.
    chunk: usize,
    error: Option<RequestError>,
}

/// How much has been kept of one wanted field.
#[derive(Clone, Copy, Debug, Default)]
struct Tally {
    values: usize,
    bytes: usize,
    chunks: usize,
    last_chunk: usize,
}

/// The start of some text, up to `MAX` bytes.
#[derive(Debug, Default)]
struct Prefix<const MAX: usize> {
    bytes: Vec<u8>,
    is_cut: bool,
}

impl FieldScanner {
    /// Returns `None` if nothing is wanted, or no framework finds fields in a body of this type.
    pub(crate) fn new(content_type: &str, encoding: &str, wanted: &[WantedField]) -> Option<Self> {
        if wanted.is_empty() {
            return None;
        }
        let wanted = wanted.iter().map(|field| (field.clone(), Tally::default())).collect();
        let mut found = Found { wanted, fields: Vec::new(), chunk: 0, error: None };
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

    /// The wanted fields so far, each once, in the order of the body.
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

impl Found {
    /// Keeps a field if it is wanted. Its `value` is `None` if that is too long or cannot be told.
    fn add(&mut self, name: &str, value: impl Fn() -> Option<String>) {
        for index in 0..self.wanted.len() {
            if is_field_at(name, &[&self.wanted[index].0.name])
                && !value().is_some_and(|value| self.keep(index, value))
            {
                self.lose(
                    index,
                    "it is too long, too often repeated, or encoded in an unusual way",
                );
            }
        }
    }

    /// Keeps a value of the wanted field at `index`. Returns false if there is no room for it.
    fn keep(&mut self, index: usize, value: String) -> bool {
        let (wanted, kept) = &mut self.wanted[index];
        let field = Field { name: wanted.name.clone(), value };
        if self.fields.contains(&field) {
            return true;
        }
        let tally = Tally {
            values: kept.values + 1,
            bytes: kept.bytes + field.value.len(),
            chunks: kept.chunks + usize::from(kept.last_chunk != self.chunk),
            last_chunk: self.chunk,
        };
        let max_bytes = if wanted.name == METHOD_FIELD { MAX_METHODS } else { MAX_VALUE };
        let fits =
            tally.values <= MAX_VALUES && tally.bytes <= max_bytes && tally.chunks <= MAX_CHUNKS;
        if fits {
            *kept = tally;
            self.fields.push(field);
        }
        fits
    }

    /// Notes that the wanted field at `index` may have a value that has not been kept.
    fn lose(&mut self, index: usize, cause: &'static str) {
        let WantedField { name, is_required } = &self.wanted[index].0;
        if name == METHOD_FIELD {
            let any = Field { name: name.clone(), value: ANY_METHOD.into() };
            if !self.fields.contains(&any) {
                self.fields.push(any);
            }
        } else if *is_required {
            self.error = Some(RequestError::HiddenField { field: name.clone(), cause });
        }
    }

    /// Notes that the body could hide any field.
    fn fail(&mut self, cause: &'static str) {
        for index in 0..self.wanted.len() {
            self.lose(index, cause);
        }
    }
}

impl<const MAX: usize> Prefix<MAX> {
    fn push(&mut self, more: &[u8]) {
        let room = MAX - self.bytes.len();
        self.is_cut |= more.len() > room;
        self.bytes.extend_from_slice(&more[..more.len().min(room)]);
    }

    fn whole(&self) -> Option<&[u8]> {
        (!self.is_cut).then_some(&self.bytes)
    }

    fn clear(&mut self) {
        self.bytes.clear();
        self.is_cut = false;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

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
        let blanks = " ".repeat(2 * MAX_VALUE);
        let decoys: String = (0..=MAX_VALUES).map(|number| format!("_method={number}&")).collect();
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
