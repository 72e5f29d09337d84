//! Request and response bodies.

mod buffer;
mod stream;

pub(crate) use buffer::read;
pub(crate) use stream::{Body, BodyError};
