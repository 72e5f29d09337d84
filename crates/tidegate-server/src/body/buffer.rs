//! Reading a body whole, within caps on its size, its time, and the memory of all such bodies.

use std::future::poll_fn;
use std::pin::Pin;
use std::task::Poll;
use std::time::Duration;

use bytes::Bytes;
use http::StatusCode;
use http_body_util::BodyExt;
use hyper::body::{Body as _, Frame, Incoming};
use tidegate_core::policy::ProxySettings;
use tidegate_core::units::Size;
use tokio::sync::Semaphore;
use tokio::time::timeout;

use super::stream::{Body, BodyError};
use crate::http_error::Fault;

/// A body this small needs no room, so that slow uploads cannot keep a login out.
const SMALL: usize = 16 << 10;
/// A permit for each further byte of the bodies that are still arriving.
static ROOM: Semaphore = Semaphore::const_new(ProxySettings::ALL_BODIES.0);

type Next = Option<Result<Frame<Bytes>, hyper::Error>>;

/// Reads a whole body of at most `cap`, within `patience`.
pub(crate) async fn read(
    mut source: Incoming,
    cap: Size,
    patience: Duration,
) -> Result<Bytes, Fault> {
    if source.size_hint().lower() > cap.0 as u64 {
        return Err(too_large(cap));
    }
    // Most bodies have come with their head, in one piece, and need no timer.
    let first =
        match poll_fn(|context| Poll::Ready(Pin::new(&mut source).poll_frame(context))).await {
            Poll::Ready(Some(Ok(frame)))
                if source.is_end_stream()
                    && frame.data_ref().is_some_and(|data| data.len() <= cap.0) =>
            {
                return Ok(frame.into_data().unwrap_or_default());
            }
            Poll::Ready(first) => first,
            Poll::Pending => Some(Ok(Frame::data(Bytes::new()))),
        };
    let gathered = Box::pin(timeout(patience, gather(first, source, cap))).await;
    gathered.map_err(|_| BodyError::Stalled.as_request_fault())?
}

async fn gather(mut next: Next, mut source: Incoming, cap: Size) -> Result<Bytes, Fault> {
    let (mut whole, mut room) = (Vec::new(), ROOM.try_acquire_many(0).expect("it is never closed"));
    while let Some(frame) = next {
        let frame = frame.map_err(|error| BodyError::Broken(error.into()).as_request_fault())?;
        let data = frame.into_data().unwrap_or_default();
        let length = whole.len() + data.len();
        if length > cap.0 {
            return Err(too_large(cap));
        }
        let Ok(more) =
            ROOM.try_acquire_many((length.saturating_sub(SMALL) - room.num_permits()) as u32)
        else {
            Body::stream(source, None).discard();
            let cause = "too many large request bodies are arriving at once; try again";
            return Err(Fault::new(StatusCode::SERVICE_UNAVAILABLE, cause));
        };
        room.merge(more);
        whole.extend_from_slice(&data);
        drop(data);
        next = source.frame().await;
    }
    Ok(whole.into())
}

fn too_large(cap: Size) -> Fault {
    Fault::new(StatusCode::PAYLOAD_TOO_LARGE, format!("the request body is larger than {cap}"))
}
