//! Writes the members of a JSON object, in ASCII alone, so that no text of a client's can act on a
//! terminal or pass for another line.

use std::io::Write;
use std::net::IpAddr;

use crate::address_text::push_address;

/// Members of a JSON object, each with the comma that goes before it.
#[derive(Default)]
pub(super) struct JsonMembers(pub Vec<u8>);

impl JsonMembers {
    pub(super) fn text(&mut self, name: &str, value: &str) {
        self.name(name);
        self.string(value);
    }

    /// Adds a member whose `value` is JSON already.
    pub(super) fn json(&mut self, name: &str, value: &str) {
        self.name(name);
        self.0.extend_from_slice(value.as_bytes());
    }

    pub(super) fn address(&mut self, name: &str, address: IpAddr) {
        self.name(name);
        self.0.push(b'"');
        push_address(&mut self.0, address);
        self.0.push(b'"');
    }

    pub(super) fn number(&mut self, name: &str, value: u64) {
        self.json(name, itoa::Buffer::new().format(value));
    }

    /// Adds a list of strings, unless it is empty.
    pub(super) fn list<'v>(&mut self, name: &str, values: impl Iterator<Item = &'v str>) {
        let mut values = values.peekable();
        if values.peek().is_some() {
            self.name(name);
            self.array(values);
        }
    }

    /// Adds an object of headers. One that is repeated has a list of its values.
    pub(super) fn headers(&mut self, name: &str, headers: &mut [(&str, impl AsRef<str>)]) {
        self.name(name);
        self.0.push(b'{');
        headers.sort_by_key(|(name, _)| *name);
        for (index, repeats) in headers.chunk_by(|first, second| first.0 == second.0).enumerate() {
            if index > 0 {
                self.0.push(b',');
            }
            // A header's name is a token, which needs no escaping.
            for piece in ["\"", repeats[0].0, "\":"] {
                self.0.extend_from_slice(piece.as_bytes());
            }
            match repeats {
                [(_, only)] => self.string(only.as_ref()),
                _ => self.array(repeats.iter().map(|(_, value)| value.as_ref())),
            }
        }
        self.0.push(b'}');
    }

    fn array<'v>(&mut self, values: impl Iterator<Item = &'v str>) {
        self.0.push(b'[');
        for (index, value) in values.enumerate() {
            if index > 0 {
                self.0.push(b',');
            }
            self.string(value);
        }
        self.0.push(b']');
    }

    #[inline]
    fn name(&mut self, name: &str) {
        self.0.extend_from_slice(b",\"");
        self.0.extend_from_slice(name.as_bytes());
        self.0.extend_from_slice(b"\":");
    }

    fn string(&mut self, text: &str) {
        self.0.push(b'"');
        if is_all_plain(text.as_bytes()) {
            self.0.extend_from_slice(text.as_bytes());
        } else {
            for unit in text.encode_utf16() {
                match u8::try_from(unit) {
                    Ok(byte) if is_plain(byte) => self.0.push(byte),
                    Ok(byte @ (b'"' | b'\\')) => self.0.extend_from_slice(&[b'\\', byte]),
                    _ => write!(self.0, "\\u{unit:04x}").expect("a vector grows"),
                }
            }
        }
        self.0.push(b'"');
    }
}

/// Returns whether `byte` is printable ASCII that needs no escape.
fn is_plain(byte: u8) -> bool {
    (b' '..=b'~').contains(&byte) & (byte != b'"') & (byte != b'\\')
}

fn is_all_plain(bytes: &[u8]) -> bool {
    // With no early exit, the compiler tests a whole block at once.
    let is_plain_block =
        |block: &[u8; 16]| block.iter().fold(0, |any, byte| any | u8::from(!is_plain(*byte))) == 0;
    match bytes.last_chunk() {
        Some(last) => bytes.as_chunks().0.iter().all(is_plain_block) && is_plain_block(last),
        None => bytes.iter().all(|byte| is_plain(*byte)),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn any_text_comes_back_from_a_line_of_printable_ascii() {
        let text = "a\"b\\c\n\u{1b}[2J\u{7f}\u{9b}\u{202e}登录😀";
        let mut members = JsonMembers::default();
        members.text("text", text);
        members.headers("headers", &mut [("b", "1"), ("a", text), ("b", "2")]);
        assert!(members.0.iter().all(|byte| matches!(byte, b' '..=b'~')));
        let parsed: Value =
            serde_json::from_slice(&[b"{", &members.0[1..], b"}"].concat()).unwrap();
        assert_eq!(parsed, json!({ "text": text, "headers": { "a": text, "b": ["1", "2"] } }));
    }
}
