//! Decodes a cookie's value as frameworks do.

use std::borrow::Cow;

use percent_encoding::percent_decode;

use super::text::lossless_text;

/// Returns a cookie's value as sites read it: unquoted and decoded.
pub(crate) fn cookie_value(sent: &str) -> String {
    let sent = sent.trim();
    let unescaped =
        if sent.starts_with('"') { without_escapes(sent.trim_matches('"')) } else { sent.into() };
    let decoded = lossless_text(&Cow::from(percent_decode(&unescaped))).into_owned();
    // Express reads what follows `j:` as JSON.
    decoded.strip_prefix("j:").and_then(|json| serde_json::from_str(json).ok()).unwrap_or(decoded)
}

/// Undoes the backslash escapes in a quoted cookie. Python reads both `\141` and `\a` as `a`.
fn without_escapes(quoted: &str) -> Vec<u8> {
    let mut rest = quoted.as_bytes();
    let mut bytes = Vec::with_capacity(rest.len());
    loop {
        let (byte, length) = match *rest {
            [b'\\', high @ b'0'..=b'3', middle @ b'0'..=b'7', low @ b'0'..=b'7', ..] => {
                ((high - b'0') << 6 | (middle - b'0') << 3 | (low - b'0'), 4)
            }
            [b'\\', escaped, ..] => (escaped, 2),
            [byte, ..] => (byte, 1),
            [] => return bytes,
        };
        bytes.push(byte);
        rest = &rest[length..];
    }
}
