//! Why a replay or a suggestion failed.

use std::io;

use tidegate::{OpenError, PolicyError};

/// Why a replay or a suggestion failed. Print the chain of sources too, since they give the details.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The custom nginx format cannot be used. The source says what to correct.
    #[error("--log-format")]
    LogFormat(#[from] LogFormatError),
    /// There are more logs than can be open at once. Join some, or replay them in parts.
    #[error("give at most 10,000 logs at once")]
    TooManyLogs,
    /// The log with this name cannot be opened. Check its path and permissions.
    #[error("cannot read {0}")]
    Open(String, #[source] io::Error),
    /// Reading failed in the middle of a log. Check whether it is a truncated gzip file.
    #[error("cannot read {file} after line {line}")]
    Read {
        /// The log's name.
        file: String,
        /// The last line that was read.
        line: u64,
        /// The failure to read.
        source: io::Error,
    },
    /// The logs with these names are all empty. Give a log that has requests.
    #[error("there are no lines in {}", .0.join(" or "))]
    Empty(Vec<String>),
    /// No line is in a known format.
    #[error(
        "no line is a request ({lines} read). A log is UTF-8 text, plain or gzip; for an nginx format of your own, give --log-format.\n{first_problem}"
    )]
    /// No line is in a known format. For a custom nginx format, set `Logs::log_format`.
    NoRequests {
        /// How many lines were read.
        lines: u64,
        /// Where the first line is, and why it could not be parsed.
        first_problem: String,
    },
    /// The lines that wait to be sorted fit neither in memory nor in a temporary file. Point
    /// `TMPDIR` at a disk with free space, or lower `Logs::late_allowance`.
    #[error("cannot keep lines in a temporary file: set TMPDIR, or lower --late-allowance")]
    Spill(#[source] io::Error),
    /// A piped log cannot be copied to a temporary file. Set `TMPDIR`, or give the log as a file.
    #[error("cannot keep a piped log in a temporary file")]
    CopyPipe(#[source] io::Error),
    /// No policy can be suggested, because the logs do not say who sent each request. Add the
    /// client's address to the log format.
    #[error("no request in the log has a client address")]
    NoClients,
    /// The suggested policy does not load, which is a bug.
    #[error(transparent)]
    SuggestedPolicy(#[from] PolicyError),
    /// No limiter can be built from the policy. `tidegate check` says what to correct.
    #[error(transparent)]
    Limiter(#[from] OpenError),
    /// The caller's callback failed to write a verdict.
    #[error(transparent)]
    Output(io::Error),
}

/// Why an nginx `log_format` cannot be used.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum LogFormatError {
    /// This file, which was given as `@FILE`, cannot be read. Check its path and permissions.
    #[error("cannot read {0}")]
    Read(String, #[source] io::Error),
    /// The text has more than one `log_format` directive. Give only the one that wrote the log.
    #[error("there are several log_format directives: give only the one that wrote the log")]
    SeveralDirectives,
    /// The format has no variable for the time. Check that a shell has not expanded the variables.
    #[error("it needs $time_local, $time_iso8601 or $msec; in a shell, put it in single quotes")]
    NoTime,
    /// The format has no variable for the client's address. Log `$remote_addr`.
    #[error("it needs $remote_addr or $http_x_forwarded_for")]
    NoClient,
    /// These two variables have no separator between them. Add one to nginx's format.
    #[error("nothing parts ${0} from ${1}")]
    NoSeparator(String, String),
}
