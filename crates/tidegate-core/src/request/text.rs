//! Normalizes text for comparison, and escapes it for display.

use std::borrow::Cow;

use caseless::Caseless;
use unicode_normalization::UnicodeNormalization;

/// Folds text: trims it, and drops case, invisible characters and Unicode's compatibility forms
/// such as full-width letters. Sites and their databases ignore all these differences.
pub(crate) fn fold(text: &str) -> Cow<'_, str> {
    let is_blank = |c: char| c.is_whitespace() || c.is_control();
    let text = text.trim_matches(is_blank);
    if !text.is_ascii() {
        let visible = text.chars().filter(|c| !is_invisible(*c));
        let folded: String = visible.nfkd().default_case_fold().nfkc().collect();
        return folded.trim_matches(is_blank).to_owned().into();
    }
    if text.bytes().any(|byte| byte.is_ascii_uppercase()) {
        text.to_ascii_lowercase().into()
    } else {
        text.into()
    }
}

/// Returns whether `c` is a soft hyphen, a zero-width character, a direction mark or a variation
/// selector.
pub(crate) fn is_invisible(c: char) -> bool {
    matches!(c, '\u{ad}' | '\u{34f}' | '\u{61c}' | '\u{200b}'..='\u{200f}' | '\u{202a}'..='\u{202e}')
        || matches!(c, '\u{2060}'..='\u{206f}' | '\u{fe00}'..='\u{fe0f}' | '\u{feff}')
}

/// Escapes control and invisible characters, so that `text` is safe on a terminal and in a log.
pub fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for c in text.chars() {
        if c.is_control() || is_invisible(c) {
            shown.extend(c.escape_default())
        } else {
            shown.push(c)
        }
    }
    shown
}

/// Converts bytes to text. Invalid UTF-8 is escaped, not replaced, so different values stay
/// different.
pub fn lossless_text(bytes: &[u8]) -> Cow<'_, str> {
    let escaped = || {
        bytes
            .utf8_chunks()
            .map(|chunk| format!("{}{}", chunk.valid(), chunk.invalid().escape_ascii()))
            .collect()
    };
    str::from_utf8(bytes).map_or_else(|_| Cow::Owned(escaped()), Cow::Borrowed)
}

/// Whether a name or a line of a policy, in lower case, suggests that its value is a secret.
pub(crate) fn hints_at_secret(text: &str) -> bool {
    let words = [
        "token",
        "secret",
        "passw",
        "authorization",
        "hook",
        "bypass",
        "signature",
        "key",
        "cookie",
    ];
    let text = text.replace("token-bucket", "");
    words.iter().any(|word| text.contains(word))
}

/// Returns a host in lower case, without any user, port or trailing dot.
pub fn normal_host(text: &str) -> Cow<'_, str> {
    let text = text.trim();
    let text = text.rsplit_once('@').map_or(text, |(_user, host)| host);
    let end =
        if text.starts_with('[') { text.find(']').map(|end| end + 1) } else { text.find(':') };
    fold(text[..end.unwrap_or(text.len())].trim_end_matches('.'))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn folding_joins_spellings() {
        for spelling in
            [" STRAS\u{200b}SE@Example.org\t\0", "straße@example.org", "ｓtrasse@example.org\u{a0}"]
        {
            assert_eq!(fold(spelling), "strasse@example.org");
        }
        assert_eq!(fold("E\u{301}"), fold("\u{e9}"));
    }

    #[test]
    fn hosts_drop_case_port_and_dot() {
        assert_eq!(normal_host("Example.COM.:8080"), "example.com");
        assert_eq!(normal_host("[2001:DB8::1]:443"), "[2001:db8::1]");
    }
}
