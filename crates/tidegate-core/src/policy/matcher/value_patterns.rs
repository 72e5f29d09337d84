//! The wildcards and regular expressions that a condition compares a field's values with.

use std::fmt;

use regex::RegexSet;

use crate::request::expression::{self, ExpressionError};

/// In the access log, this follows the stand-in for a value, and the tags of the patterns that the
/// value matched follow it.
pub(crate) const MATCH_MARK: &str = ".matches";
/// The letters of a tag. A tag has no digits, since it may follow a phone number.
const TAG_LETTERS: &[u8; 16] = b"ghijklmnopqrstuv";

/// One value of a condition, as a policy writes it.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum ValuePattern {
    Exact(String),
    /// The texts between its wildcards.
    Wildcards(Vec<String>),
    Regex(String),
}

/// All the wildcards and expressions of one condition, which are searched for at once.
#[derive(Clone, Debug)]
pub(crate) struct ValuePatterns {
    patterns: Vec<ValuePattern>,
    compiled: RegexSet,
    /// What the access log shows for a match.
    pub tag: String,
}

impl ValuePattern {
    /// Parses a value in which `*` is any text, and `\*` is a star.
    pub(crate) fn parse(written: &str) -> Self {
        let mut texts = Vec::new();
        let mut text = String::new();
        for piece in written.split_inclusive('*') {
            if let Some(start) = piece.strip_suffix("\\*") {
                text.extend([start, "*"]);
            } else if let Some(start) = piece.strip_suffix('*') {
                texts.push(std::mem::take(&mut text) + start);
            } else {
                text.push_str(piece);
            }
        }
        if texts.is_empty() {
            return Self::Exact(text);
        }
        texts.push(text);
        Self::Wildcards(texts)
    }

    fn as_regex(&self) -> String {
        match self {
            Self::Exact(text) => format!(r"\A{}\z", regex::escape(text)),
            Self::Regex(expression) => expression.clone(),
            // A wildcard at either end becomes the lack of an anchor, which is far quicker to search for.
            Self::Wildcards(texts) => {
                let anchor = |text: Option<&String>, anchor| {
                    if text.is_some_and(String::is_empty) { "" } else { anchor }
                };
                let escaped = texts.iter().filter(|text| !text.is_empty());
                let middle = escaped.map(|text| regex::escape(text)).collect::<Vec<_>>().join(".*");
                format!(
                    "(?is){}{middle}{}",
                    anchor(texts.first(), r"\A"),
                    anchor(texts.last(), r"\z")
                )
            }
        }
    }
}

impl ValuePatterns {
    /// Wildcards always ignore case, and `ignores_case` makes the expressions do so too.
    pub(crate) fn new(
        patterns: Vec<ValuePattern>,
        ignores_case: bool,
    ) -> Result<Self, ExpressionError> {
        let expressions: Vec<_> = patterns.iter().map(ValuePattern::as_regex).collect();
        let digest = blake3::hash(expressions.join("\n").as_bytes());
        let letters = digest.as_bytes()[..4].iter().map(|byte| TAG_LETTERS[usize::from(byte % 16)]);
        let tag = b"-".iter().copied().chain(letters).map(char::from).collect();
        Ok(Self {
            patterns,
            compiled: expression::compile_together(expressions, ignores_case)?,
            tag,
        })
    }

    pub(crate) fn is_match(&self, value: &str) -> bool {
        self.compiled.is_match(value)
    }

    /// Like [`is_match`](Self::is_match), for a value from the access log, which may be a stand-in.
    pub(super) fn is_match_in_log(&self, value: &str) -> bool {
        match value.rsplit_once(MATCH_MARK) {
            Some((_, tags)) => tags.contains(&self.tag),
            None => self.is_match(value),
        }
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &ValuePattern> {
        self.patterns.iter()
    }
}

impl PartialEq for ValuePatterns {
    fn eq(&self, other: &Self) -> bool {
        self.patterns == other.patterns
    }
}

impl fmt::Display for ValuePattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Exact(text) => write!(f, "{text:?}"),
            Self::Wildcards(texts) => {
                let escaped: Vec<_> = texts.iter().map(|text| text.replace('*', "\\*")).collect();
                write!(f, "like {:?}", escaped.join("*"))
            }
            Self::Regex(expression) => write!(f, "a match for the regex {expression}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fits(written: &str, value: &str) -> bool {
        ValuePatterns::new(vec![ValuePattern::parse(written)], false).unwrap().is_match(value)
    }

    #[test]
    fn a_wildcard_is_any_text_and_makes_its_value_ignore_case() {
        for (written, value) in [
            ("*bot*", "a GPTBot/1"),
            ("*", ""),
            ("a*b**c", "A\nbC"),
            ("é*", "É"),
            ("1+1*", "1+1=2"),
            (r"a\**", "a*b"),
        ] {
            assert!(fits(written, value), "{written}");
        }
        for (written, value) in [("bot*", "a bot"), ("*bot", "bots"), ("a*a", "a"), (r"a\**", "ab")]
        {
            assert!(!fits(written, value), "{written}");
        }
    }

    #[test]
    fn a_value_with_only_escaped_stars_is_exact() {
        assert_eq!(ValuePattern::parse(r"\*/\*\a"), ValuePattern::Exact(r"*/*\a".into()));
    }
}
