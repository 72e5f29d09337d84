//! What can be wrong with a single value in a policy file.

use std::io;
use std::path::PathBuf;

use crate::request::{InvalidHeaderName, InvalidRange};
use crate::units::{MAX_COUNT, Span, UnitError};

/// Why a value in a policy file cannot be used. A variant with one text has the value as written.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ValueError {
    /// A table has two keys that differ only in case. Remove one.
    #[error("`{0}` is given twice, in different case")]
    RepeatedKey(String),
    /// A `${` is never closed. Close it, or write `$${` for those characters.
    #[error("`${{` has no `}}`; write `$${{` for the characters themselves")]
    UnclosedVariable,
    /// This environment variable is not set. Set it, or write the value in the file.
    #[error("the environment variable {0} is not set")]
    UnsetVariable(String),
    /// This environment variable is empty, and is part of a pattern. Give it a value.
    #[error("the environment variable {0} is empty, so this pattern would match too much")]
    EmptyVariable(String),
    /// A file named with `@` cannot be read. Its path starts from the policy file's folder.
    #[error("cannot read {}: {cause}", path.display())]
    UnreadableFile {
        /// The file.
        path: PathBuf,
        /// The error from reading it.
        cause: io::Error,
    },
    /// A file of addresses has another kind of text in it. Correct it, or put `#` before it.
    #[error("{file}:{line}: {cause}")]
    RangeInFile {
        /// The file, as the policy names it.
        file: String,
        /// The line, from 1.
        line: usize,
        /// What is wrong with the entry.
        cause: InvalidRange,
    },
    /// A word is not one of the choices for its key. Use the one that `advice` names.
    #[error("{text:?} is not {expected}; {advice}")]
    UnknownChoice {
        /// The text that was given.
        text: String,
        /// What it should have been, such as `an algorithm`.
        expected: &'static str,
        /// The nearest choice, or all of them.
        advice: String,
    },
    /// A count or a length of time is malformed. The message shows its form.
    #[error(transparent)]
    Unit(#[from] UnitError),
    /// A number is negative, fractional or too large. Give a whole number in range.
    #[error("{0} is not a whole number from 0 to {MAX_COUNT}")]
    WholeNumber(String),
    /// A `when` has a higher count than this, the most that its rule can count. Lower it.
    #[error("this rule counts to at most {0}")]
    CountTooLarge(u64),
    /// A `when` has another period than this, its rule's. Give the count alone.
    #[error("only the count can change, and the period stays {0}")]
    ChangedPeriod(Span),
    /// A ban or another record would last no time. Give a length, or `forever`.
    #[error("this must be longer than 0; for no end, write \"forever\"")]
    ZeroLifetime,
    /// A rule's name is empty, too long or has other characters than the message lists.
    #[error(
        "a rule's name is 1 to 64 bytes of letters in any language, digits, spaces and `- _ . \
         : /`"
    )]
    RuleName,
    /// The store's URL is malformed. Use one of the forms in the message.
    #[error(
        "a store is \"memory\", redis://[USER:PASSWORD@]HOST[:PORT][/DB], \
         redis+cluster://HOST:PORT,..., redis+sentinel://HOST:PORT,.../NAME[/DB] or \
         redis+unix:///PATH; rediss in place of redis is TLS"
    )]
    StoreUrl,
    /// A method has other characters than letters and `-`. Write several as a list.
    #[error("{0:?} is not a method; for several, write [\"GET\", \"POST\"]")]
    Method(String),
    /// A host is empty or has odd characters. Write it in ASCII, with no scheme or path.
    #[error(
        "{0:?} is not a host: write \"example.com\" or \"*.example.com\", in its xn-- form if \
         it is not ASCII"
    )]
    Host(String),
    /// A header has an impossible name. Correct the name.
    #[error(transparent)]
    HeaderName(#[from] InvalidHeaderName),
    /// A list of a field's values has `true` or `false` in it. Quote it, or give it alone.
    #[error("true and false mean present and absent, and cannot be in a list")]
    BooleanInList,
    /// A status is malformed or not from 100 to 599. Write `401`, `4xx` or `400-403`.
    #[error("{0} is not a status: write 401, \"4xx\" or \"400-403\"")]
    Status(String),
    /// A time zone is unknown. Use its IANA name.
    #[error("{0:?} is not a time zone: write an IANA name such as \"Asia/Shanghai\"")]
    TimeZone(String),
    /// A `between` is not two different times of day. Write it as `22:00-06:00`.
    #[error("{0:?} is not a span of the day: write two different times, such as \"22:00-06:00\"")]
    TimesOfDay(String),
    /// A day of the week is unknown. Write at least three letters of its English name.
    #[error("{0:?} is not a day: write \"mon\", \"mon-fri\", \"weekdays\" or \"weekend\"")]
    Day(String),
    /// A date is malformed. Write it as `2030-11-11`, perhaps with a time and an offset.
    #[error(
        "{0:?} is not a date: write \"2030-11-11\", \"2030-11-11 20:00\" or \
         \"2030-11-11T20:00+08:00\""
    )]
    Date(String),
}
