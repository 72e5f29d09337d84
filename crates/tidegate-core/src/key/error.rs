//! What can be wrong with a key or a subject that a person has written.

use crate::request::{InvalidHeaderName, InvalidRange, Range};

/// Why some text does not name a source, a key or a subject.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum KeyError {
    /// A source is misspelt. Use the one that `advice` names.
    #[error("{text:?} is not a key; {advice}")]
    UnknownSource {
        /// The text that was given.
        text: String,
        /// The nearest source, or all of them.
        advice: String,
    },
    /// A `header.NAME` source has an impossible name. Correct the name.
    #[error(transparent)]
    HeaderName(#[from] InvalidHeaderName),
    /// The value of an `ip` or `subnet` part is no address. Give an address.
    #[error(transparent)]
    Address(#[from] InvalidRange),
    /// A program has given other text for an `ip` or `subnet` part. Give the client's address.
    #[error("{0:?} is not an IP address")]
    NotAnAddress(String),
    /// A subject has no known form. Give an address, a range or `SOURCE=VALUE`.
    #[error(
        "a subject is an address, a range, or a key and its value, as in 203.0.113.7, \
         203.0.113.0/24 or query.user=alice"
    )]
    MalformedSubject,
    /// A part of a subject has no `=`. Write it as `SOURCE=VALUE`.
    #[error("a part of a subject is KEY=VALUE")]
    MalformedPart,
    /// This source has two values. Give it once.
    #[error("{0} is given twice")]
    RepeatedPart(String),
    /// A source is not in the rule's key. Name only the key's own parts.
    #[error("the key is {key}, which has no part {part}")]
    UnknownPart {
        /// The rule's key.
        key: String,
        /// The source that was given.
        part: String,
    },
    /// There are too few or too many values. Give one for each part of the key.
    #[error("the key is {key}: give one value for each part, {parts} in all")]
    WrongValueCount {
        /// The rule's key.
        key: String,
        /// How many parts the key has.
        parts: usize,
    },
    /// A handle is for another kind of key. Use it with a rule that counts by that key.
    #[error("the key is {key}, which {subject} does not have")]
    WrongSubject {
        /// The rule's key.
        key: String,
        /// The handle's subject, in words.
        subject: String,
    },
    /// This source has an empty value. Give the value that requests send.
    #[error("the value of {0} is empty")]
    EmptyValue(String),
    /// The rule's `normalize` leaves nothing of this source's value, as of a phone number with no digits.
    #[error("the value of {0} is empty once it is normalized")]
    EmptyOnceNormalized(String),
    /// `global` was given a value. Write `global` alone.
    #[error("`global` takes no value")]
    GlobalWithValue,
    /// A value is the masked form of a secret. Give the secret, its id or its handle.
    #[error(
        "that is only the hint of a value: give the value itself; or, in place of the whole \
         key, the id that a list shows beside it or the handle that --json shows"
    )]
    MaskedValue,
    /// A range spans several counters. Name one address or subnet in it.
    #[error(
        "{range} is a range, but each {unit} in it has a count of its own: name one, such as \
         {example}, or give the rule a `when` with match.ip = \"{range}\""
    )]
    RangeTooWide {
        /// The range that was given.
        range: Range,
        /// What the rule counts by: `address` or `subnet`.
        unit: &'static str,
        /// The first address or subnet in the range.
        example: Range,
    },
    /// A secret's handle cannot be decrypted. Copy it again, from this fleet.
    #[error("this handle is damaged, or is from another fleet")]
    DamagedHandle,
}
