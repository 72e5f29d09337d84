//! What can be wrong with the name or value of a record.

use crate::units::UnitError;

/// The greatest length of an attr's name, in bytes.
pub(super) const MAX_ATTR_NAME: usize = 64;
/// The greatest length of an attr's value, in bytes.
pub(super) const MAX_ATTR_VALUE: usize = 200;

/// Why some text cannot be part of an attr, an override, a signal or a threshold.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum RecordError {
    /// An attr's name or value is empty or too long. Keep to the lengths in the message.
    #[error(
        "an attr has a name of 1 to {MAX_ATTR_NAME} bytes, and a value of 1 to {MAX_ATTR_VALUE}"
    )]
    AttrLength,
    /// An override's amount has a period. Give the count alone.
    #[error("{0:?} has a period, but an override changes only the count")]
    AmountWithPeriod(String),
    /// An override's amount is no count or share. Write it as `500` or `50%`.
    #[error(transparent)]
    Amount(#[from] UnitError),
    /// A signal's name is empty, too long or has other characters than the message lists.
    #[error("a signal's name is 1 to 64 ASCII letters, digits and `_ - . :`")]
    SignalName,
    /// A signal's value is not a finite number. Write it as `0.9` or `90%`.
    #[error("{0:?} is not a number such as 0.9 or 90%")]
    MalformedNumber(String),
    /// A threshold lacks its comparison. Start it with `>`, `>=`, `<` or `<=`.
    #[error("{0:?} is not a threshold: write >, >=, < or <= and a number, such as \"> 0.9\"")]
    MalformedThreshold(String),
}
