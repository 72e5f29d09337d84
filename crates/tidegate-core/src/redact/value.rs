//! What a log shows in place of one value.

use std::borrow::Cow;

use crate::key::Normalize;
use crate::policy::Policy;
use crate::policy::matcher::MATCH_MARK;
use crate::policy::read_fields::ReadField;
use crate::records::Mask;
use crate::request::phone::phone;
use crate::request::text::fold;

/// What stands in place of a value that no rule reads.
pub(super) const HIDDEN: &str = "***";
/// What a secret that the policy lists is shown as, before its tag.
const LISTED_SECRET: &str = "listed-secret-";

/// Returns text that rules treat as they treat `value` in `field`.
pub(super) fn stand_in(field: &ReadField, value: &str, mask: &Mask) -> String {
    let folded = fold(value);
    match field.listed.get(value).or_else(|| field.listed.get(&*folded).filter(|tag| tag.is_none()))
    {
        Some(Some(tag)) => return format!("{LISTED_SECRET}{tag}"),
        Some(None) => return value.into(),
        None => {}
    }
    let normal = match field.normalize {
        Normalize::Exact => Cow::Borrowed(value),
        Normalize::Fold => folded,
        Normalize::Phone => phone(value).into(),
    };
    if normal.is_empty() {
        return String::new();
    }
    let pseudonym = mask.pseudonym(&normal);
    let pseudonym = match field.normalize {
        // It must be a national phone number itself.
        Normalize::Phone => (1_000_000_000 + pseudonym % 9_000_000_000).to_string(),
        // Only a value that was sent in its normal form can earn a reset.
        _ if normal != value => format!("X{pseudonym:016x}"),
        _ => format!("x{pseudonym:016x}"),
    };
    pseudonym + &matched_patterns(field, value)
}

/// Returns what follows a stand-in for `value`, to tell which of the patterns for `field` it matched.
pub(super) fn matched_patterns(field: &ReadField, value: &str) -> String {
    if field.patterns.is_empty() {
        return String::new();
    }
    let folded = fold(value);
    let matched = field.patterns.iter().filter(|(patterns, is_folded)| {
        patterns.is_match(value) || (*is_folded && patterns.is_match(&folded))
    });
    [MATCH_MARK].into_iter().chain(matched.map(|(patterns, _)| &*patterns.tag)).collect()
}

/// Puts back the secrets of `policy` that a redacted `text` has tags for. `is_encoded` says
/// that the text is a target or a form, in which values are percent-encoded.
pub fn restore_listed_secrets<'t>(
    policy: &Policy,
    text: &'t str,
    is_encoded: bool,
) -> Cow<'t, str> {
    let mut pieces = text.split(LISTED_SECRET);
    let mut restored = Cow::Borrowed(pieces.next().unwrap_or_default());
    for piece in pieces {
        let (tag, rest) = piece.split_at(piece.bytes().take_while(u8::is_ascii_hexdigit).count());
        let secret = policy.read_fields().listed_secrets.get(tag);
        let restored = restored.to_mut();
        match secret {
            Some(secret) if is_encoded => {
                restored.extend(form_urlencoded::byte_serialize(secret.as_bytes()))
            }
            Some(secret) => restored.push_str(secret),
            None => restored.extend([LISTED_SECRET, tag]),
        }
        restored.push_str(rest);
    }
    restored
}
