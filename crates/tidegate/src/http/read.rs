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
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::timeout;

use super::rejection::Rejection;

/// The first bytes of a body take nothing from the budget, so that slow uploads cannot keep a login
/// out.
const UNBUDGETED_BYTES: usize = 16 << 10;

/// The limits on a body that is read whole.
#[derive(Clone, Copy, Debug)]
pub struct BodyLimits {
    /// The largest size, in bytes. A larger body gets a 413.
    pub size: usize,
    /// How long the whole body may take to arrive. A slower one gets a 408.
    pub time: Option<Duration>,
    /// A permit for each byte that the bodies which are still arriving may take together, beyond
    /// the first 16 KiB of each. When none is left, a body gets a 503.
    pub budget: Option<&'static Semaphore>,
}

/// Reads the whole of `body`, within `limits`.
pub async fn read_body<B>(body: B, limits: BodyLimits) -> Result<Bytes, Rejection>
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
        return Ok(first);
    }
    let reading = Box::pin(read_rest(first, body, limits));
    let Some(time) = limits.time else { return reading.await };
    let too_slow =
        |_| Rejection::new(StatusCode::REQUEST_TIMEOUT, "the request body did not arrive in time");
    Box::pin(timeout(time, reading)).await.map_err(too_slow)?
}

/// Reads what remains of `body`, and returns it after the `data` that has been read.
async fn read_rest<B>(
    mut data: Bytes,
    mut body: Pin<&mut B>,
    limits: BodyLimits,
) -> Result<Bytes, Rejection>
where
    B: Body<Data = Bytes, Error: Into<Box<dyn Error + Send + Sync>>>,
{
    let mut whole = Vec::new();
    let mut permits = None;
    loop {
        let length = whole.len() + data.len();
        if length > limits.size {
            return Err(too_large(limits.size));
        }
        if let Some(budget) = limits.budget {
            take_permits(budget, length.saturating_sub(UNBUDGETED_BYTES), &mut permits)?;
        }
        whole.extend_from_slice(&data);
        // The data may keep a larger buffer alive, so it is dropped before the wait.
        drop(data);
        let Some(frame) = body.frame().await else { return Ok(whole.into()) };
        data = data_of(frame)?;
    }
}

/// Adds permits of `budget` to those that are `taken`, until they are as many as `wanted`.
fn take_permits<'b>(
    budget: &'b Semaphore,
    wanted: usize,
    taken: &mut Option<SemaphorePermit<'b>>,
) -> Result<(), Rejection> {
    let more = wanted - taken.as_ref().map_or(0, SemaphorePermit::num_permits);
    let Some(more) = u32::try_from(more).ok().and_then(|more| budget.try_acquire_many(more).ok())
    else {
        let message = "too many large request bodies are arriving at once; try again";
        return Err(Rejection::new(StatusCode::SERVICE_UNAVAILABLE, message));
    };
    match taken {
        Some(taken) => taken.merge(more),
        None => *taken = Some(more),
    }
    Ok(())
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
    Rejection::new(
        StatusCode::PAYLOAD_TOO_LARGE,
        format!("the request body is larger than {}", Size(size)),
    )
}
