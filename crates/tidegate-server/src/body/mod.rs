//! The bodies of clients' requests, and of the requests that the gate sends.

mod buffer;
mod error;
mod outgoing;
mod upload;

pub(crate) use buffer::{ExchangeMemory, read};
pub(crate) use error::BodyError;
pub(crate) use outgoing::{OutgoingBody, Progress};
pub(crate) use upload::Upload;
