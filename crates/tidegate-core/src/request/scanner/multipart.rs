//! Fields in a multipart body, as any of PHP's and Rack's parsers might find them.

use memchr::memmem::{self, Finder};
use percent_encoding::percent_decode_str;

use super::found::{Found, MAX_VALUE_BYTES};
use super::prefix::Prefix;
use crate::request::body::{is_like_ascii, is_plain_transfer_encoding};

const MAX_BOUNDARIES: usize = 4;
/// How often the word "name" may stand in a part's headers, which bounds the work of reading them.
const MAX_NAMES: usize = 16;
/// RFC 2046 allows no longer boundary. Of one that is longer, this much is looked for.
const MAX_BOUNDARY: usize = 70;

/// Cuts a body at one boundary, and keeps the start of each part.
#[derive(Debug)]
pub(super) struct PartScanner {
    delimiter: Finder<'static>,
    /// The last bytes, which may be the start of a delimiter.
    undecided: Vec<u8>,
    part: Prefix<MAX_VALUE_BYTES>,
    is_in_part: bool,
}

impl PartScanner {
    /// A scanner for each value that follows the word "boundary" in a content type.
    pub(super) fn all(content_type: &str, found: &mut Found) -> Vec<Self> {
        let lower = content_type.to_ascii_lowercase();
        let mut boundaries: Vec<&str> = Vec::new();
        for (start, _) in lower.match_indices("boundary").take(MAX_BOUNDARIES + 1) {
            let value = content_type[start..].split_once('=').map(|(_, value)| value);
            let value = value.unwrap_or_default().trim_start_matches('"');
            boundaries.extend(value.split(['"', ';', ',']).next());
        }
        if boundaries.len() > MAX_BOUNDARIES {
            found.fail("the Content-Type has several boundaries");
        }
        boundaries.dedup();
        boundaries.into_iter().filter(|boundary| !boundary.is_empty()).map(Self::new).collect()
    }

    fn new(boundary: &str) -> Self {
        let boundary = &boundary.as_bytes()[..boundary.len().min(MAX_BOUNDARY)];
        Self {
            delimiter: Finder::new(&[b"--", boundary].concat()).into_owned(),
            undecided: Vec::new(),
            part: Prefix::default(),
            is_in_part: false,
        }
    }

    pub(super) fn scan(&mut self, bytes: &[u8], is_last: bool, found: &mut Found) {
        let mut text = std::mem::take(&mut self.undecided);
        text.extend_from_slice(bytes);
        let delimiter_length = self.delimiter.needle().len();
        let mut rest = &text[..];
        while let Some(end) = self.delimiter.find(rest) {
            self.part.push(&rest[..end]);
            self.end_part(found);
            rest = &rest[end + delimiter_length..];
        }
        let decided =
            if is_last { rest.len() } else { rest.len().saturating_sub(delimiter_length) };
        self.part.push(&rest[..decided]);
        self.undecided = rest[decided..].to_vec();
        if is_last {
            self.end_part(found);
        }
    }

    fn end_part(&mut self, found: &mut Found) {
        if self.is_in_part {
            let bytes = &self.part.bytes;
            let after =
                |blank_line: &[u8]| memmem::find(bytes, blank_line).map(|at| at + blank_line.len());
            // Rack's head ends only at CRLF twice, and PHP's at any blank line.
            let for_rack = after(b"\r\n\r\n");
            let for_php = after(b"\n\r\n").into_iter().chain(after(b"\n\n")).min();
            if self.part.is_cut && for_rack.is_none() {
                found.fail("a part's headers are too long");
            }
            self.report(for_php, found);
            if for_rack.is_some() && for_rack != for_php {
                self.report(for_rack, found);
            }
        }
        self.part.clear();
        self.is_in_part = true;
    }

    /// Reports the part as a field, given where its head ends.
    fn report(&self, head_length: Option<usize>, found: &mut Found) {
        let bytes = &self.part.bytes;
        let (head, content) = bytes.split_at(head_length.unwrap_or(bytes.len()));
        let head = String::from_utf8_lossy(head).to_ascii_lowercase();
        let value = || {
            if self.part.is_cut || is_encoded(&head) {
                // The content of a file is the value of no field.
                return head.contains("filename").then(String::new);
            }
            let content = content.strip_suffix(b"\n").unwrap_or(content);
            let content = content.strip_suffix(b"\r").unwrap_or(content);
            head_length.map(|_| String::from_utf8_lossy(content).into_owned())
        };
        // PHP joins a line that has no colon to the line before it.
        let joined = head.replace(['\r', '\n'], "");
        if joined.matches("name").count() > MAX_NAMES {
            return found.fail("a part has too many names");
        }
        // Rack names a part by its Content-ID if it has no other name.
        let ids = head.lines().filter_map(|line| Some(line.split_once("content-id:")?.1.into()));
        let mut names: Vec<String> = names_in(&head).chain(names_in(&joined)).chain(ids).collect();
        names.sort_unstable();
        names.dedup();

        for name in names {
            found.add(&name, value);
        }
    }
}

/// Returns whether a part's headers make a site decode its content.
fn is_encoded(head: &str) -> bool {
    head.lines().filter_map(|line| line.split_once(':')).any(|(name, value)| match name.trim() {
        "content-transfer-encoding" => !is_plain_transfer_encoding(value),
        "content-type" => !is_like_ascii(value),
        _ => false,
    })
}

/// Returns the value of each `name` parameter in a part's headers.
fn names_in(head: &str) -> impl Iterator<Item = String> {
    let parameters = head.match_indices("name").filter_map(|(start, word)| {
        let is_whole_word = !head[..start].ends_with(char::is_alphanumeric);
        let rest = head[start + word.len()..].trim_start().trim_start_matches('*');
        rest.strip_prefix('=').filter(|_| is_whole_word)
    });
    parameters.map(|value| {
        let value = value.trim_start_matches(|c: char| c == '=' || c.is_whitespace());
        let name = match value.chars().next() {
            Some(quote @ ('"' | '\'')) => value[1..].split(quote).next(),
            // An extended parameter starts with a character set and a language, as in utf-8''a.
            _ => value
                .split([';', ',', ' ', '\t', '\r', '\n'])
                .next()
                .and_then(|token| token.rsplit('\'').next()),
        };
        percent_decode_str(name.unwrap_or_default()).decode_utf8_lossy().replace('\\', "")
    })
}
