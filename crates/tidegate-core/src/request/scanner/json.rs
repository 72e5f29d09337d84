//! The members of a JSON body's outermost object.

use serde_json::Value;

use super::found::{Found, MAX_VALUE_BYTES};
use super::prefix::Prefix;
use crate::request::body::float_text;

const MAX_NAME: usize = 4 << 10;

/// Finds where each member starts and ends. `serde_json` then reads those that are wanted.
#[derive(Debug, Default)]
pub(super) struct JsonScanner {
    /// How many objects are open. Arrays are not counted, so their items are values of their
    /// member.
    depth: usize,
    /// How many arrays are open directly within the member.
    arrays: usize,
    /// Whether the body has turned out to be no JSON object.
    has_no_members: bool,
    is_in_string: bool,
    is_escaped: bool,
    /// Ruby reads JSON that has comments.
    comment: Option<Comment>,
    name: Prefix<MAX_NAME>,
    /// The member's value, or the latest item of its array, unless that is an object.
    value: Prefix<MAX_VALUE_BYTES>,
    is_in_value: bool,
}

/// Where in a comment the scanner is.
#[derive(Clone, Copy, Debug)]
enum Comment {
    AfterSlash,
    InLine,
    InBlock,
    AfterStarInBlock,
}

impl Comment {
    /// Returns `None` if the comment ends with `byte`.
    fn after(self, byte: u8) -> Option<Self> {
        match (self, byte) {
            (Self::InLine, b'\n') | (Self::AfterStarInBlock, b'/') => None,
            (Self::AfterSlash, b'/') | (Self::InLine, _) => Some(Self::InLine),
            (Self::InBlock | Self::AfterStarInBlock, b'*') => Some(Self::AfterStarInBlock),
            _ => Some(Self::InBlock),
        }
    }
}

impl JsonScanner {
    pub(super) fn scan(&mut self, mut bytes: &[u8], found: &mut Found) {
        while !bytes.is_empty() && !self.has_no_members {
            let taken = if self.is_in_string {
                self.take_from_string(bytes)
            } else if let Some(comment) = self.comment {
                self.comment = comment.after(bytes[0]);
                1
            } else {
                self.take_byte(bytes[0], found);
                1
            };
            bytes = &bytes[taken..];
        }
    }

    /// Consumes bytes within a string, and returns how many it consumed.
    fn take_from_string(&mut self, bytes: &[u8]) -> usize {
        let length = if std::mem::take(&mut self.is_escaped) {
            1
        } else if let Some(at) = memchr::memchr2(b'"', b'\\', bytes) {
            self.is_escaped = bytes[at] == b'\\';
            self.is_in_string = self.is_escaped;
            at + 1
        } else {
            bytes.len()
        };
        self.push(&bytes[..length]);
        length
    }

    fn take_byte(&mut self, byte: u8, found: &mut Found) {
        let is_in_member = self.depth == 1;
        if is_in_member && matches!(byte, b',' | b']' | b'}') {
            self.end_value(found);
        }
        match byte {
            b'{' => self.depth += 1,
            b'}' => self.depth = self.depth.saturating_sub(1),
            b'[' if is_in_member => self.arrays += 1,
            b']' if is_in_member => self.arrays = self.arrays.saturating_sub(1),
            b'/' => self.comment = Some(Comment::AfterSlash),
            b':' if is_in_member => self.is_in_value = true,
            b',' if is_in_member && self.arrays == 0 => {
                self.name.clear();
                self.is_in_value = false;
            }
            b',' | b' ' | b'\t' | b'\r' | b'\n' => {}
            // A byte order mark may come first.
            _ if self.depth == 0 => self.has_no_members = byte.is_ascii(),
            _ => {
                self.is_in_string = byte == b'"';
                self.push(&[byte]);
            }
        }
    }

    fn push(&mut self, bytes: &[u8]) {
        match (self.depth, self.is_in_value) {
            (1, false) => self.name.push(bytes),
            (1, true) => self.value.push(bytes),
            _ => {}
        }
    }

    fn end_value(&mut self, found: &mut Found) {
        if !self.value.bytes.is_empty()
            && let Some(name) = self.name.whole().and_then(text)
        {
            found.add(&name, || self.value.whole().and_then(text));
        }
        self.value.clear();
    }
}

/// The text of a string, a number or a boolean, or `None` if it is not valid.
fn text(json: &[u8]) -> Option<String> {
    Some(match serde_json::from_slice(&without_unknown_escapes(json)).ok()? {
        Value::String(text) => text,
        Value::Null => String::new(),
        Value::Number(number) if number.is_f64() => float_text(number.as_f64()?),
        other => other.to_string(),
    })
}

/// Drops the backslash of each unknown escape, since Ruby reads "\phone" as "phone".
fn without_unknown_escapes(json: &[u8]) -> Vec<u8> {
    let mut kept = Vec::with_capacity(json.len());
    let mut bytes = json.iter().copied();
    while let Some(byte) = bytes.next() {
        match (byte == b'\\').then(|| bytes.next()).flatten() {
            Some(escaped) if br#""\/bfnrtu"#.contains(&escaped) => kept.extend([byte, escaped]),
            escaped => kept.push(escaped.unwrap_or(byte)),
        }
    }
    kept
}
