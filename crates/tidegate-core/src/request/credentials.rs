//! Tokens and passwords in a request.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use memchr::memmem;
use percent_encoding::percent_decode;

/// The start of NTLM's first message, which has no password, and of its last, which proves one.
const NTLM_NEGOTIATE: &[u8] = b"NTLMSSP\0\x01";
const NTLM_AUTHENTICATE: &[u8] = b"NTLMSSP\0\x03";
/// The first byte of the token that opens a Negotiate round.
const GSS_INITIAL_TOKEN: u8 = 0x60;

/// The names that login forms give their secret field, or the last word of such a name.
const PASSWORD_WORDS: [&str; 7] = ["pass", "pw", "pwd", "pin", "otp", "totp", "secret"];
/// Parts of such names that are in few other words.
const PASSWORD_PARTS: [&str; 4] = ["passw", "passphrase", "passcode", "credential"];

/// Returns every token that a mainstream framework may find in an `Authorization` header's value.
///
/// Laravel takes what follows the last `Bearer `, wherever that stands. Rails and Django REST
/// framework also know the scheme `Token`.
pub(crate) fn tokens_in(value: &str) -> impl Iterator<Item = &str> {
    let scheme_ends = value.match_indices([' ', '\t']).map(|(end, _)| end).filter(|end| {
        let before = &value.as_bytes()[..*end];
        let last_letters = &before[end.saturating_sub("bearer".len())..];
        last_letters.eq_ignore_ascii_case(b"bearer") || before.eq_ignore_ascii_case(b"token")
    });
    scheme_ends.map(|end| first_token(&value[end..]))
}

/// Returns the token at the start of `text`, without the parts that Rails and Laravel ignore.
pub(crate) fn first_token(text: &str) -> &str {
    let is_separator = |c: char| c.is_ascii_whitespace() || matches!(c, ',' | ';');
    let text = text.trim_start_matches(is_separator);
    let text = text.strip_prefix("token=").unwrap_or(text);
    let token = text.split(is_separator).next().unwrap_or_default().trim_matches('"');
    // Laravel Sanctum's tokens are `ID|SECRET`, and it reads the id as a number.
    match token.split_once('|') {
        Some((id, _)) if id.parse::<u64>().is_ok() => token.trim_start_matches(['+', '0']),
        _ => token,
    }
}

/// Returns whether an `Authorization` header's value has no password in it: it is a scheme alone,
/// or the opening step of an NTLM or Negotiate handshake.
pub(crate) fn only_opens_handshake(value: &str) -> bool {
    let mut words = value.split_ascii_whitespace();
    let scheme = words.next().unwrap_or_default().to_ascii_lowercase();
    match (scheme.as_str(), words.next(), words.next()) {
        ("" | "bearer" | "negotiate" | "ntlm", None, _) => true,
        ("ntlm" | "negotiate", Some(token), None) => STANDARD.decode(token).is_ok_and(|token| {
            let has = |message| memmem::find(&token, message).is_some();
            let opens = token.first() == Some(&GSS_INITIAL_TOKEN) || has(NTLM_NEGOTIATE);
            opens && !has(NTLM_AUTHENTICATE)
        }),
        _ => false,
    }
}

/// Returns whether a form, JSON or a query may have a field for a password.
pub(crate) fn may_name_a_password(text: &[u8]) -> bool {
    let text = percent_decode(text).decode_utf8_lossy().to_ascii_lowercase();
    // JSON's escapes and UTF-16 could spell any name.
    let hides_letters = ["\\u004", "\\u005", "\\u006", "\\u007", "\0"];
    let mut words = text.split(|c: char| !c.is_ascii_alphabetic());
    PASSWORD_PARTS.iter().chain(&hides_letters).any(|part| text.contains(part))
        || words.any(|word| PASSWORD_WORDS.contains(&word))
}
