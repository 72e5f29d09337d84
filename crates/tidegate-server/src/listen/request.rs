//! Takes one request to its listener's handler, over either version of HTTP.

use std::convert::Infallible;
use std::sync::Arc;

use http::Method;
use http::header::CONTENT_LENGTH;
use hyper::body::{Body as _, Incoming};

use super::handler::{Handler, Peer, Request};
use super::response_body::ResponseBody;
use crate::body::Upload;
use crate::capacity::{Exchange, Occupant};
use crate::reply::{Body, Response};

/// About how much memory a request takes apart from its head, with its connection to the site.
const REQUEST_MEMORY: usize = 32 << 10;
/// What a header takes in a `HeaderMap`, beyond its text.
const HEADER_MEMORY: usize = 128;
/// The memory of a request that has been turned away, until its answer is sent.
const REFUSAL_MEMORY: usize = 6 << 10;
/// An HTTP/2 body up to this size is counted by itself, and not as filling its connection's window.
const SMALL_UPLOAD: u64 = 16 << 10;

/// A request that has begun.
pub(super) struct OpenRequest {
    pub exchange: Arc<Exchange>,
    is_head: bool,
    /// The request, or its answer if it has been turned away.
    admitted: Result<Request, Box<Response>>,
}

impl OpenRequest {
    /// Begins a request on `connection`. If there is no memory for it, it is answered and dropped.
    pub(super) fn begin<S>(
        request: http::Request<Incoming>,
        connection: &Arc<Occupant>,
        handler: &impl Handler<S>,
        peer: &Peer<S>,
    ) -> Self {
        let memory = REQUEST_MEMORY + head_memory(&request);
        let (exchange, fits) = if request.version() == http::Version::HTTP_2 {
            let small_body =
                request.body().size_hint().exact().filter(|length| *length <= SMALL_UPLOAD);
            let (exchange, fits) =
                Exchange::on_new_stream(connection, memory + small_body.unwrap_or(0) as usize);
            let needs_window = small_body.is_none() && !request.body().is_end_stream();
            let fits = fits && (!needs_window || exchange.try_reserve_window());
            (exchange, fits)
        } else {
            Exchange::on_connection(connection, memory)
        };
        let exchange = Arc::new(exchange);
        let is_head = request.method() == Method::HEAD;
        let request = Upload::wrap(request, exchange.clone());
        if fits {
            return Self { exchange, is_head, admitted: Ok(request) };
        }
        exchange.count_refusal(REFUSAL_MEMORY);
        Self { exchange, is_head, admitted: Err(Box::new(handler.turn_away(request, peer))) }
    }

    pub(super) async fn respond<S>(
        self,
        handler: &impl Handler<S>,
        peer: &Peer<S>,
    ) -> Result<http::Response<ResponseBody>, Infallible> {
        let mut response = match self.admitted {
            Ok(request) => handler.handle(request, peer).await,
            Err(refusal) => *refusal,
        };
        // Over HTTP/2, hyper would send the body.
        if self.is_head
            && let Some(length @ 1..) = response.body().size_hint().exact()
        {
            *response.body_mut() = Body::empty();
            response.headers_mut().insert(CONTENT_LENGTH, length.into());
        }
        Ok(response.map(|body| ResponseBody::new(body, self.exchange)))
    }
}

fn head_memory<B>(request: &http::Request<B>) -> usize {
    let target = request.uri().path_and_query().map_or(0, |target| target.as_str().len());
    let headers = request.headers().iter();
    let text =
        target + headers.map(|(name, value)| name.as_str().len() + value.len()).sum::<usize>();
    // The text is there once as it came, and once as it goes to the site.
    2 * text + request.headers().len() * HEADER_MEMORY
}
