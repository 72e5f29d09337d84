//! Buffers a body, with limits on its size, its duration, and the total memory of such bodies.

use std::future::poll_fn;
use std::pin::Pin;
use std::task::Poll;
use std::time::Duration;

use bytes::Bytes;
use http::StatusCode;
use http_body_util::BodyExt;
use hyper::body::{Body as _, Frame, Incoming};
use tidegate_core::units::Size;
use tokio::sync::Semaphore;

use super::stream::{Body, BodyError};
use crate::config::ProxySettings;
use crate::http_error::HttpError;

/// The first bytes of each body do not count against the budget, so that slow uploads cannot block
/// a small request such as a login.
const UNMETERED_BYTES: usize = 16 << 10;
/// The memory for all the bodies that are still arriving, with one permit for each byte.
static MEMORY_BUDGET: Semaphore = Semaphore::const_new(ProxySettings::ALL_BODIES.0);

type NextFrame = Option<Result<Frame<Bytes>, hyper::Error>>;

/// Buffers a body. Fails if it is larger than `max_size`, or takes longer than `timeout`.
pub(crate) async fn read(
    mut source: Incoming,
    max_size: Size,
    timeout: Duration,
) -> Result<Bytes, HttpError> {
    if source.size_hint().lower() > max_size.0 as u64 {
        return Err(too_large(max_size));
    }
    // Most bodies have come with their head, in one piece, and need no timer.
    let first =
        match poll_fn(|context| Poll::Ready(Pin::new(&mut source).poll_frame(context))).await {
            Poll::Ready(Some(Ok(frame)))
                if source.is_end_stream()
                    && frame.data_ref().is_some_and(|data| data.len() <= max_size.0) =>
            {
                return Ok(frame.into_data().unwrap_or_default());
            }
            Poll::Ready(first) => first,
            Poll::Pending => Some(Ok(Frame::data(Bytes::new()))),
        };
    let result = Box::pin(tokio::time::timeout(timeout, read_rest(first, source, max_size))).await;
    result.map_err(|_| BodyError::Stalled.to_http_error())?
}

async fn read_rest(
    mut next: NextFrame,
    mut source: Incoming,
    max_size: Size,
) -> Result<Bytes, HttpError> {
    let mut buffer = Vec::new();
    let mut reserved = MEMORY_BUDGET.try_acquire_many(0).expect("it is never closed");
    while let Some(frame) = next {
        let frame = frame.map_err(|error| BodyError::Broken(error.into()).to_http_error())?;
        let data = frame.into_data().unwrap_or_default();
        let length = buffer.len() + data.len();
        if length > max_size.0 {
            return Err(too_large(max_size));
        }
        let Ok(more) = MEMORY_BUDGET.try_acquire_many(
            (length.saturating_sub(UNMETERED_BYTES) - reserved.num_permits()) as u32,
        ) else {
            Body::stream(source, None).discard();
            let message = "too many large request bodies are arriving at once; try again";
            return Err(HttpError::new(StatusCode::SERVICE_UNAVAILABLE, message));
        };
        reserved.merge(more);
        buffer.extend_from_slice(&data);
        drop(data);
        next = source.frame().await;
    }
    Ok(buffer.into())
}

fn too_large(max_size: Size) -> HttpError {
    HttpError::new(
        StatusCode::PAYLOAD_TOO_LARGE,
        format!("the request body is larger than {max_size}"),
    )
}
