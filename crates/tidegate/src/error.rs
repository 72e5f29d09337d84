//! What can go wrong.

use std::fmt;

use tidegate_core::config::PolicyError;
use tidegate_core::key::KeyError;
use tidegate_core::policy::UnknownRule;
use tidegate_core::records::RecordError;
use tidegate_core::request::RequestError;

/// Why a limiter does not open. A Redis that cannot be reached is no error: see
/// [`Health`](crate::Health).
#[derive(thiserror::Error)]
#[non_exhaustive]
pub enum OpenError {
    /// The policy does not load.
    #[error(transparent)]
    Policy(#[from] PolicyError),
    /// The store cannot be used as the policy describes it.
    #[error("cannot open the store {store}: {cause}")]
    Store {
        /// Its URL, without a password.
        store: String,
        /// What is wrong.
        cause: String,
    },
}

/// Why a report, or an operator's command, was not carried out.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An argument is wrong, as the message says. Nothing was changed.
    #[error("{0}")]
    Invalid(String),
    /// The request cannot be read. Nothing was changed.
    #[error(transparent)]
    Request(#[from] RequestError),
    /// There is no such rule, record or code.
    #[error("{0}")]
    NotFound(String),
    /// The ticket was reported before, or too long ago to be known. Do not send it again.
    #[error("this ticket is already settled, or has expired")]
    AlreadySettled,
    /// Redis gave no answer in time. It is safe to try again.
    #[error("Redis gives no answer in time; try again")]
    Unavailable,
    /// The store failed, as the message says. It is safe to try again.
    #[error("{0}")]
    Store(String),
}

/// `main` and `unwrap` print this form, so it is the readable one too.
impl fmt::Debug for OpenError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl From<UnknownRule> for Error {
    fn from(error: UnknownRule) -> Self {
        Self::NotFound(error.to_string())
    }
}

impl From<KeyError> for Error {
    fn from(error: KeyError) -> Self {
        Self::Invalid(error.to_string())
    }
}

impl From<RecordError> for Error {
    fn from(error: RecordError) -> Self {
        Self::Invalid(error.to_string())
    }
}
