//! Why one line of a log could not be parsed.

/// Why a line is not a request. The line is left out and reported, and reading goes on.
#[derive(Clone, Copy, Debug, thiserror::Error)]
pub(super) enum LineError {
    #[error("it is longer than 4 MiB")]
    TooLong,
    #[error("it has no time")]
    NoTime,
    #[error("it has no time in a known format")]
    UnreadableTime,
    #[error("it has no client address")]
    NoClient,
    #[error("it is not valid JSON")]
    InvalidJson,
    #[error("it is not from Caddy's access log")]
    NotAccessLog,
    #[error("its cost is not a whole number")]
    InvalidCost,
    #[error("it does not fit --log-format, or has an unquoted value with spaces")]
    FormatMismatch,
}
