//! A site and simulated clients that run in the gate's own process, as in `tidegate demo`.

use bytes::Bytes;
use tidegate_core::units::Size;

use crate::body::{self, Upload};
use crate::capacity::Timeouts;
use crate::http_error::HttpError;
use crate::listen::{Handler, Peer, Request};
use crate::proxy::Proxy;
use crate::reply::{Body, Response};

/// A small website for [`RunningGate::serve_site`](crate::RunningGate::serve_site).
pub trait LocalSite: Send + Sync + 'static {
    /// Returns the response to `request`.
    fn respond(
        &self,
        request: http::Request<RequestBody>,
    ) -> impl Future<Output = http::Response<Bytes>> + Send;
}

/// The unread body of a request to a [`LocalSite`].
pub struct RequestBody(Upload);

impl RequestBody {
    /// Buffers the body. Fails if it is larger than `max_size`, broken or too slow.
    pub async fn read(self, max_size: Size) -> Result<Bytes, HttpError> {
        body::read(self.0, max_size, Timeouts::default().client).await
    }
}

pub(crate) struct SiteHandler<S>(pub S);

impl<S: LocalSite> Handler for SiteHandler<S> {
    async fn handle(&self, request: Request, _peer: &Peer) -> Response {
        self.0.respond(request.map(RequestBody)).await.map(Body::Whole)
    }
}

/// The proxy, for requests that name their own client address in a header.
pub(crate) struct SimulatedClients {
    pub proxy: Proxy,
    pub header: &'static str,
}

impl Handler for SimulatedClients {
    async fn handle(&self, request: Request, peer: &Peer) -> Response {
        let header = request.headers().get(self.header);
        let client = header.and_then(|address| address.to_str().ok()?.parse().ok());
        self.proxy.handle(request, &Peer::new(client.unwrap_or(peer.address))).await
    }
}
