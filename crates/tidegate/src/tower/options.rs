//! How a layer is set up, and how it reads a request by that.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use http::Uri;
use http::request::Parts;
use smallvec::SmallVec;
use tidegate_core::request::Request;

use crate::http::{BodyLimits, BodyMemory};
use crate::limiter::Limiter;
use crate::store::BoxFuture;

/// Reads something from the head of a request.
pub(super) type Reader<T> = Arc<dyn Fn(&Parts) -> T + Send + Sync>;
/// Is shown a request whose body has been read and parsed.
pub(super) type BodyObserver = Arc<dyn Fn(&Parts, &Request<'_>) + Send + Sync>;
/// Runs a future to its end, in a task of its own.
pub(super) type Spawner = Arc<dyn Fn(BoxFuture<'static, ()>) + Send + Sync>;

/// What the methods of [`TidegateLayer`](super::TidegateLayer) set.
#[derive(Clone)]
pub(super) struct Options {
    pub limiter: Limiter,
    pub peer: Option<Reader<Option<IpAddr>>>,
    pub attrs: Vec<(&'static str, Reader<Option<String>>)>,
    pub cost: Option<Reader<Option<u64>>>,
    pub body_limits: BodyLimits,
    pub body_memory: Reader<Box<dyn BodyMemory>>,
    pub on_body: Option<BodyObserver>,
    pub carries_grpc: bool,
    pub spawner: Option<Spawner>,
}

/// What the application says of a request, beyond its head.
pub(super) struct Supplied {
    peer: Option<IpAddr>,
    attrs: SmallVec<(&'static str, String), 2>,
    cost: Option<u64>,
}

impl Options {
    #[inline(always)]
    pub(super) fn supplied_for(&self, head: &Parts) -> Supplied {
        let mut attrs = SmallVec::new();
        for (name, read) in &self.attrs {
            attrs.extend(read(head).map(|value| (*name, value)));
        }
        Supplied {
            peer: self.peer_of(head),
            attrs,
            cost: self.cost.as_ref().and_then(|read| read(head)),
        }
    }

    #[inline(always)]
    pub(super) fn peer_of(&self, head: &Parts) -> Option<IpAddr> {
        if let Some(read) = &self.peer {
            return read(head);
        }
        #[cfg(feature = "axum")]
        if let Some(info) = head.extensions.get::<axum::extract::ConnectInfo<SocketAddr>>() {
            return Some(info.0.ip());
        }
        #[cfg(feature = "tonic")]
        if let Some(info) = head.extensions.get::<tonic::transport::server::TcpConnectInfo>() {
            return info.remote_addr().map(|peer| peer.ip());
        }
        head.extensions.get::<SocketAddr>().map(SocketAddr::ip)
    }
}

impl Supplied {
    /// The request as the engine sees it. Over HTTP/2 no header need announce a body, so
    /// `has_body` tells the rules that there is one.
    #[inline(always)]
    pub(super) fn request<'r>(&'r self, head: &'r Parts, has_body: bool) -> Request<'r> {
        let uri = sent_uri(head);
        let mut request = Request::new()
            .method(head.method.as_str())
            .headers(&head.headers)
            .path(uri.path_and_query().map_or("/", |target| target.as_str()))
            .streaming(has_body);
        for (name, value) in &self.attrs {
            request = request.attr(name, value);
        }
        if let Some(peer) = self.peer {
            request = request.ip(peer);
        }
        if let Some(host) = uri.host() {
            request = request.host(host);
        }
        if let Some(cost) = self.cost {
            request = request.cost(cost);
        }
        request
    }
}

/// A nested router of axum's sees only the end of the path.
#[inline(always)]
fn sent_uri(head: &Parts) -> &Uri {
    #[cfg(feature = "axum")]
    if let Some(original) = head.extensions.get::<axum::extract::OriginalUri>() {
        return &original.0;
    }
    &head.uri
}
