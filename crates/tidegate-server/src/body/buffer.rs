//! The limits on the bodies that the gate buffers.

use std::time::Duration;

use bytes::Bytes;
use hyper::body::Incoming;
use tidegate::http::{BodyLimits, read_body};
use tidegate_core::units::Size;
use tokio::sync::Semaphore;

use super::source::Source;
use crate::config::ProxySettings;
use crate::http_error::HttpError;

/// The memory for all the bodies that are still arriving, with one permit for each byte.
static MEMORY_BUDGET: Semaphore = Semaphore::const_new(ProxySettings::ALL_BODIES.0);

/// Returns the limits for a body of at most `max_size` that must arrive within `timeout`.
pub(crate) fn limits(max_size: Size, timeout: Duration) -> BodyLimits {
    BodyLimits { size: max_size.0, time: Some(timeout), budget: Some(&MEMORY_BUDGET) }
}

/// Buffers a body. Fails if it is larger than `max_size`, or takes longer than `timeout`.
pub(crate) async fn read(
    source: Incoming,
    max_size: Size,
    timeout: Duration,
) -> Result<Bytes, HttpError> {
    Ok(read_body(Source::upload(source, true), limits(max_size, timeout)).await?)
}
