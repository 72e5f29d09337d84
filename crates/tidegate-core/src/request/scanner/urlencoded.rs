//! Fields in a URL-encoded body.

use super::found::{Found, MAX_VALUE_BYTES};
use super::prefix::Prefix;

const MAX_NAME: usize = 4 << 10;

/// Splits a body at `&` and `=`, and keeps the start of the field that is being read.
#[derive(Debug, Default)]
pub(super) struct PairScanner {
    name: Prefix<MAX_NAME>,
    value: Prefix<MAX_VALUE_BYTES>,
    is_in_value: bool,
}

impl PairScanner {
    pub(super) fn scan(&mut self, mut bytes: &[u8], is_last: bool, found: &mut Found) {
        while let Some(end) = memchr::memchr(b'&', bytes) {
            self.push(&bytes[..end]);
            self.end_field(found);
            bytes = &bytes[end + 1..];
        }
        self.push(bytes);
        if is_last {
            self.end_field(found);
        }
    }

    fn push(&mut self, mut bytes: &[u8]) {
        if !self.is_in_value {
            let Some(end) = memchr::memchr(b'=', bytes) else { return self.name.push(bytes) };
            self.name.push(&bytes[..end]);
            self.is_in_value = true;
            bytes = &bytes[end + 1..];
        }
        self.value.push(bytes);
    }

    fn end_field(&mut self, found: &mut Found) {
        if self.is_in_value {
            // PHP skips the spaces that a name starts with, and Rack the brackets.
            let is_padding = |text: String| text.trim_start_matches([' ', '[', ']']).len() < 3;
            if self.name.is_cut && is_padding(decode(&self.name.bytes[..MAX_NAME / 2])) {
                found.fail("a field's name is padded");
            }
            found.add(&decode(&self.name.bytes), || self.value.whole().map(decode));
        }
        self.name.clear();
        self.value.clear();
        self.is_in_value = false;
    }
}

fn decode(encoded: &[u8]) -> String {
    let spaced: Vec<u8> =
        encoded.iter().map(|byte| if *byte == b'+' { b' ' } else { *byte }).collect();
    percent_encoding::percent_decode(&spaced).decode_utf8_lossy().into_owned()
}
