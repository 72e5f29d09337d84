//! Reading a request's body whole, within limits on its size, its time, and the memory of all such bodies.

use std::error::Error;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::task::Poll;
use std::time::Duration;

use bytes::Bytes;
use http::StatusCode;
use http_body::{Body, Frame};
use http_body_util::BodyExt;
use tidegate_core::units::Size;
use tokio::runtime::Handle;
use tokio::time::timeout;

use super::rejection::Rejection;

/// The limits on a body that is read whole.
#[derive(Clone, Copy, Debug)]
pub struct BodyLimits {
    /// The largest size, in bytes. A larger body gets a 413.
    pub size: usize,
    /// How long the whole body may take to arrive. A slower one gets a 408.
    pub time: Duration,
}

/// One request's part of the memory that all bodies share. Dropping it gives that part back.
pub trait BodyMemory: Send + 'static {
    /// Takes `bytes` more. Returns false if there is no room, and the request then gets a 503.
    fn reserve(&mut self, bytes: usize) -> bool;
}

/// Reads the whole of `body`, within `limits`, and takes the `memory` for it.
pub async fn read_body<B>(
    body: B,
    limits: BodyLimits,
    memory: &mut dyn BodyMemory,
) -> Result<Bytes, Rejection>
where
    B: Body<Data = Bytes, Error: Into<Box<dyn Error + Send + Sync>>>,
{
    if body.size_hint().lower() > limits.size as u64 {
        return Err(too_large(limits.size));
    }
    let mut body = pin!(body);
    // Most bodies have come with their head, in one piece, and need no timer.
    let first = match poll_fn(|context| Poll::Ready(body.as_mut().poll_frame(context))).await {
        Poll::Ready(None) => return Ok(Bytes::new()),
        Poll::Ready(Some(frame)) => data_of(frame)?,
        Poll::Pending => Bytes::new(),
    };
    if body.is_end_stream() && first.len() <= limits.size {
        return if memory.reserve(first.len()) { Ok(first) } else { Err(Rejection::busy()) };
    }
    let reading = Box::pin(read_rest(first, body, limits.size, memory));
    // Another runtime has no timer to offer.
    if Handle::try_current().is_err() {
        return reading.await;
    }
    let too_slow =
        |_| Rejection::new(StatusCode::REQUEST_TIMEOUT, "the request body did not arrive in time");
    Box::pin(timeout(limits.time, reading)).await.map_err(too_slow)?
}

/// Reads what remains of `body`, and returns it after the `data` that has been read.
async fn read_rest<B>(
    mut data: Bytes,
    mut body: Pin<&mut B>,
    max_size: usize,
    memory: &mut dyn BodyMemory,
) -> Result<Bytes, Rejection>
where
    B: Body<Data = Bytes, Error: Into<Box<dyn Error + Send + Sync>>>,
{
    let mut whole = Vec::new();
    loop {
        let length = whole.len() + data.len();
        if length > max_size {
            return Err(too_large(max_size));
        }
        if length > whole.capacity() {
            // The buffer grows with what has arrived, since a client may announce more than it sends.
            let announced = body.size_hint().upper().and_then(|rest| usize::try_from(rest).ok());
            let largest =
                announced.map_or(max_size, |rest| length.saturating_add(rest).min(max_size));
            let capacity = (2 * whole.capacity()).clamp(length, largest);
            if !memory.reserve(capacity - whole.capacity()) {
                return Err(Rejection::busy());
            }
            whole.reserve_exact(capacity - whole.len());
        }
        whole.extend_from_slice(&data);
        // The data may keep a larger buffer alive, so it is dropped before the wait.
        drop(data);
        let Some(frame) = body.frame().await else { return Ok(whole.into()) };
        data = data_of(frame)?;
    }
}

/// Returns the data in `frame`. Trailers have none.
fn data_of(
    frame: Result<Frame<Bytes>, impl Into<Box<dyn Error + Send + Sync>>>,
) -> Result<Bytes, Rejection> {
    match frame {
        Ok(frame) => Ok(frame.into_data().unwrap_or_default()),
        Err(error) => {
            let message = format!("the request body is broken: {}", error.into());
            Err(Rejection::new(StatusCode::BAD_REQUEST, message))
        }
    }
}

fn too_large(size: usize) -> Rejection {
    let limit = Size(size);
    let message = format!("the request body is larger than {limit}");
    Rejection { size_limit: Some(limit), ..Rejection::new(StatusCode::PAYLOAD_TOO_LARGE, message) }
}
