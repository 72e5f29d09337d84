//! Recognizes the text that is shown in place of a secret.

/// How many hex digits the tag of a secret has.
pub(crate) const TAG_DIGITS: usize = 10;

/// How many hex digits version 0.1 showed of a secret's plain digest.
pub(crate) const PLAIN_DIGEST_DIGITS: usize = 8;

/// Returns whether `value` is the displayed form of a secret, and so not the secret itself.
pub(super) fn is_masked(value: &str) -> bool {
    value.starts_with('…')
        && (ends_in_digits(value, TAG_DIGITS) || ends_in_digits(value, PLAIN_DIGEST_DIGITS))
}

/// Returns whether `value` ends in `#` and `count` hex digits.
pub(crate) fn ends_in_digits(value: &str, count: usize) -> bool {
    value.rsplit_once('#').is_some_and(|(_, digits)| {
        digits.len() == count && digits.bytes().all(|digit| digit.is_ascii_hexdigit())
    })
}
