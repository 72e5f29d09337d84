//! One spelling for each name and value.

use std::borrow::Cow;

use caseless::Caseless;
use percent_encoding::percent_decode;
use unicode_normalization::UnicodeNormalization;

/// Trims, and drops case, invisible characters and Unicode's compatibility forms (such as
/// full-width letters). Sites and their databases overlook all of these.
pub(crate) fn fold(text: &str) -> Cow<'_, str> {
    let is_blank = |c: char| c.is_whitespace() || c.is_control();
    let text = text.trim_matches(is_blank);
    if !text.is_ascii() {
        let visible = text.chars().filter(|c| !is_invisible(*c));
        let folded: String = visible.nfkd().default_case_fold().nfkc().collect();
        return folded.trim_matches(is_blank).to_owned().into();
    }
    match text.bytes().any(|byte| byte.is_ascii_uppercase()) {
        true => text.to_ascii_lowercase().into(),
        false => text.into(),
    }
}

/// Soft hyphens, zero-width characters, marks of direction and variation selectors.
pub(crate) fn is_invisible(c: char) -> bool {
    matches!(c, '\u{ad}' | '\u{34f}' | '\u{61c}' | '\u{200b}'..='\u{200f}' | '\u{202a}'..='\u{202e}')
        || matches!(c, '\u{2060}'..='\u{206f}' | '\u{fe00}'..='\u{fe0f}' | '\u{feff}')
}

/// Text that is safe on a terminal and in a log: control and invisible characters are escaped.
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

/// Bytes that are not UTF-8 are escaped, not replaced, so that different values stay different.
pub fn lossless_text(bytes: &[u8]) -> Cow<'_, str> {
    let escaped = || {
        bytes
            .utf8_chunks()
            .map(|chunk| format!("{}{}", chunk.valid(), chunk.invalid().escape_ascii()))
            .collect()
    };
    str::from_utf8(bytes).map_or_else(|_| Cow::Owned(escaped()), Cow::Borrowed)
}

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

/// Whether `name` is a spelling of the already folded `wanted`.
#[inline]
pub(crate) fn is_named(name: &str, wanted: &str) -> bool {
    name == wanted || fold(name) == wanted
}

/// Whether two header names in lower case are the same to a CGI, PHP or WSGI site, which reads
/// `-`, `_` and `.` alike.
#[inline]
pub fn is_header_named(name: &str, wanted: &str) -> bool {
    let dashed = |byte| if matches!(byte, b'_' | b'.') { b'-' } else { byte };
    name.len() == wanted.len() && name.bytes().map(dashed).eq(wanted.bytes().map(dashed))
}

/// A cookie's value as sites read it: unquoted and decoded.
pub(crate) fn cookie_value(sent: &str) -> String {
    let sent = sent.trim();
    let unescaped =
        if sent.starts_with('"') { without_escapes(sent.trim_matches('"')) } else { sent.into() };
    let decoded = lossless_text(&Cow::from(percent_decode(&unescaped))).into_owned();
    // Express reads what follows `j:` as JSON.
    decoded.strip_prefix("j:").and_then(|json| serde_json::from_str(json).ok()).unwrap_or(decoded)
}

/// Within a quoted cookie, Python reads `\141` and `\a` as `a`.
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

/// The national number: digits alone, with no country code, trunk prefix or extension.
pub(crate) fn phone(text: &str) -> String {
    /// A number with more digits than this is taken to start with a country code.
    const LONGEST_NATIONAL: usize = 10;
    let text = fold(text);
    let start = text.find(|c: char| c.is_ascii_digit()).unwrap_or(text.len());
    let number = text[start..].split(|c: char| c.is_alphabetic() || ";,#".contains(c)).next();
    let digits: String = number.unwrap_or_default().chars().filter(char::is_ascii_digit).collect();
    let mut international = text[..start].contains('+') || digits.starts_with("00");
    let mut digits = digits.trim_start_matches('0');
    while international || digits.len() > LONGEST_NATIONAL {
        digits = digits.get(country_code_length(digits)..).unwrap_or("").trim_start_matches('0');
        international = false;
    }
    digits.to_owned()
}

/// The lengths of ITU-T E.164 country codes, by their first two digits.
fn country_code_length(digits: &str) -> usize {
    match digits.get(..2).and_then(|first| first.parse::<u8>().ok()).unwrap_or(0) {
        // No country has 89: that is Russia's trunk prefix, before a mobile number.
        10..=19 | 70..=79 | 89 => 1,
        20 | 27 | 30..=34 | 36 | 39..=41 | 43..=49 | 51..=58 | 60..=66 => 2,
        81 | 82 | 84 | 86 | 90..=95 | 98 => 2,
        _ => 3,
    }
}

/// A host without case, port, user or trailing dot.
pub(crate) fn host(text: &str) -> Cow<'_, str> {
    let text = text.trim();
    let text = text.rsplit_once('@').map_or(text, |(_user, host)| host);
    let end =
        if text.starts_with('[') { text.find(']').map(|end| end + 1) } else { text.find(':') };
    fold(text[..end.unwrap_or(text.len())].trim_end_matches('.'))
}

/// Whether `items` fit `pattern`, in which each wildcard stands for any run of items.
///
/// Only the latest wildcard is ever retried, so the time is at most the product of the lengths.
pub(crate) fn glob<P, T>(
    pattern: &[P],
    mut items: impl Iterator<Item = T> + Clone,
    is_wildcard: impl Fn(&P) -> bool,
    fits: impl Fn(&P, T) -> bool,
) -> bool {
    let (mut at, mut retry) = (0, None);
    loop {
        if pattern.get(at).is_some_and(&is_wildcard) {
            at += 1;
            if at == pattern.len() {
                return true;
            }
            retry = Some((at, items.clone()));
            continue;
        }
        let Some(item) = items.next() else { return at == pattern.len() };
        if pattern.get(at).is_some_and(|part| fits(part, item)) {
            at += 1;
            continue;
        }
        let Some((after_wildcard, rest)) = &mut retry else { return false };
        rest.next();
        (at, items) = (*after_wildcard, rest.clone());
    }
}

/// Whether `text` fits `pattern`, in which `*` stands for any run of characters.
pub(crate) fn glob_text(pattern: &str, text: &str) -> bool {
    glob(pattern.as_bytes(), text.bytes(), |part| *part == b'*', |part, byte| *part == byte)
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
    fn spellings_of_a_phone_number_agree() {
        let numbers: [&[&str]; 7] = [
            &["+7 912 345 6789", "8 912 345 6789"],
            &[
                "13800138000",
                "+86 138 0013 8000",
                "0086-138-0013-8000",
                "8613800138000",
                "１３８00138000",
            ],
            &["(415) 555-2671", "+1 415 555 2671", "1-415-555-2671", "tel:+14155552671;ext=7"],
            &["020 7946 0958", "+44 (0)20 7946 0958", "442079460958", "011 44 20 7946 0958"],
            &["06 12 34 56 78", "+33 6 12 34 56 78", "33612345678"],
            &["9123 4567", "+65 9123 4567"],
            &["13900138000", " 86 139 0013 8000"],
        ];
        let mut seen = Vec::new();
        for spellings in numbers {
            let first = phone(spellings[0]);
            for spelling in spellings {
                assert_eq!(phone(spelling), first, "{spelling}");
            }
            assert!(!seen.contains(&first));
            seen.push(first);
        }
        assert_eq!(phone("none"), "");
    }

    #[test]
    fn hosts_drop_case_port_and_dot() {
        assert_eq!(host("Example.COM.:8080"), "example.com");
        assert_eq!(host("[2001:DB8::1]:443"), "[2001:db8::1]");
    }

    #[test]
    fn wildcards_backtrack() {
        assert!(glob_text("*.php", "a.php.php"));
        assert!(glob_text("a*b*c", "abbc"));
        assert!(!glob_text("a*b*c", "abcb"));
        assert!(!glob_text("*a*a*a*a*a*a*b", &"a".repeat(10_000)));
    }
}
