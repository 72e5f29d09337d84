//! Why a server gave no usable response.

use std::error::Error;
use std::io;

use crate::body::BodyError;

/// A server gave no usable response. Check that the server in the message is running and reachable.
#[derive(Debug, thiserror::Error)]
#[error("no answer from {origin}: {failure}")]
pub struct FetchError {
    pub(super) origin: String,
    pub(super) failure: Failure,
}

/// Why a request got no usable response.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Failure {
    #[error("{}", root_cause(.0))]
    Unreachable(io::Error),
    #[error("it does not answer in time")]
    TimedOut,
    #[error("{}", root_cause(.0))]
    Broken(hyper::Error),
    #[error("its body is broken, slow or too large")]
    BadBody,
}

/// The server had closed a connection before the request came, and a new one could not be opened.
#[derive(Debug, thiserror::Error)]
#[error("cannot connect again")]
pub(super) struct ReconnectError(#[source] pub io::Error);

impl Failure {
    /// Returns whether the server may have read the request.
    pub(crate) fn may_have_been_read(&self) -> bool {
        let is_reconnect =
            |error: &io::Error| error.get_ref().is_some_and(|cause| cause.is::<ReconnectError>());
        !matches!(self, Self::Unreachable(_)) && !self.causes_of_type().any(is_reconnect)
    }

    pub(crate) fn is_timeout(&self) -> bool {
        let is_timeout = |error: &io::Error| error.kind() == io::ErrorKind::TimedOut;
        matches!(self, Self::TimedOut) || self.causes_of_type().any(is_timeout)
    }

    /// Returns the fault in the client's body, if that is why the request failed.
    pub(crate) fn body_error(&self) -> Option<&BodyError> {
        self.causes_of_type().next()
    }

    fn causes_of_type<E: Error + 'static>(&self) -> impl Iterator<Item = &E> {
        let first: Option<&(dyn Error + 'static)> = match self {
            Self::TimedOut | Self::BadBody => None,
            Self::Unreachable(error) => Some(error),
            Self::Broken(error) => Some(error),
        };
        let causes = std::iter::successors(first, |cause| (*cause).source());
        causes.filter_map(|cause| cause.downcast_ref())
    }
}

fn root_cause<'e>(error: &'e (dyn Error + 'static)) -> &'e (dyn Error + 'static) {
    error.source().map_or(error, root_cause)
}
