//! Request and response bodies.

mod buffer;
mod source;
mod stream;

pub(crate) use buffer::{limits, read};
pub(crate) use source::Source;
pub(crate) use stream::{Body, BodyError, Progress};
