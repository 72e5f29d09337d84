//! The parts of a request and its response that a rule can depend on.

use std::fmt;

/// One thing that a rule reads from a request, its response or the fleet. Names are in lower case.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Need {
    /// The request's method.
    Method,
    /// The request's host.
    Host,
    /// The request's path and query.
    Target,
    /// The request's body.
    Body,
    /// The response's status.
    Status,
    /// How long the request took.
    Duration,
    /// The request header of this name.
    Header(String),
    /// The response header of this name.
    ResponseHeader(String),
    /// The attr of this name.
    Attr(String),
    /// The signal of this name.
    Signal(String),
}

impl fmt::Display for Need {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Method => f.write_str("the method"),
            Self::Host => f.write_str("the host"),
            Self::Target => f.write_str("the path"),
            Self::Body => f.write_str("the body"),
            Self::Status => f.write_str("the status"),
            Self::Duration => f.write_str("how long requests took"),
            Self::Header(name) => write!(f, "the header {name}"),
            Self::ResponseHeader(name) => write!(f, "the response header {name}"),
            Self::Attr(name) => write!(f, "attr.{name}"),
            Self::Signal(name) => write!(f, "the signal {name}"),
        }
    }
}
