//! Reads a client's body whole, within its listener's memory.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use tidegate::http::{BodyLimits, BodyMemory, read_body};
use tidegate_core::units::Size;

use super::upload::Upload;
use crate::capacity::Exchange;
use crate::http_error::HttpError;

/// Takes the memory for a body from its listener's budget, until the request ends.
pub(crate) struct ExchangeMemory(pub Arc<Exchange>);

impl BodyMemory for ExchangeMemory {
    fn reserve(&mut self, bytes: usize) -> bool {
        self.0.try_reserve_memory(bytes)
    }
}

/// Buffers a body. Fails if it is larger than `max_size`, or takes longer than `timeout`.
pub(crate) async fn read(
    upload: Upload,
    max_size: Size,
    timeout: Duration,
) -> Result<Bytes, HttpError> {
    let mut memory = ExchangeMemory(upload.exchange.clone());
    Ok(read_body(upload, BodyLimits { size: max_size.0, time: timeout }, &mut memory).await?)
}
