//! A [tower](https://docs.rs/tower) layer for axum, hyper and tonic.
//!
//! ```no_run
//! use std::net::SocketAddr;
//!
//! use axum::{Router, routing::get};
//! use tidegate::{Limiter, tower::TidegateLayer};
//!
//! # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let limiter = Limiter::from_file("tidegate.toml").await?;
//! let app = Router::new().route("/", get(async || "hello")).layer(TidegateLayer::new(limiter));
//!
//! let listener = tokio::net::TcpListener::bind("127.0.0.1:3000").await?;
//! axum::serve(listener, app.into_make_service_with_connect_info::<SocketAddr>()).await?;
//! # Ok(()) }
//! ```
//!
//! A refusal is a response, never an error. An allowed request has its [`Verdict`](crate::Verdict)
//! among its extensions.

mod body;
mod service;
mod watch;

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use http::request::Parts;
use tower_layer::Layer;

use crate::Limiter;
pub use body::Body;
pub use service::{ResponseFuture, Tidegate};
#[doc(hidden)]
pub use watch::{BodyWatch, LateDecisions, Stop};

type Reader<T> = Arc<dyn Fn(&Parts) -> T + Send + Sync>;

/// Puts a [`Limiter`] in front of a service.
#[derive(Clone)]
#[must_use]
pub struct TidegateLayer {
    limiter: Limiter,
    peer: Option<Reader<Option<IpAddr>>>,
    attrs: Vec<(&'static str, Reader<Option<String>>)>,
    cost: Option<Reader<Option<u64>>>,
    max_key_body: usize,
}

impl TidegateLayer {
    /// The peer's address comes from axum's `ConnectInfo<SocketAddr>` (with the feature `axum`), from
    /// tonic's connection (with the feature `tonic`), or from a [`SocketAddr`] extension. If a rule
    /// needs it and there is none, the request gets a 500 that says so.
    pub fn new(limiter: Limiter) -> Self {
        Self { limiter, peer: None, attrs: Vec::new(), cost: None, max_key_body: 1 << 20 }
    }

    /// Gives requests `attr.NAME`: the user or plan, say, that the application's own authentication
    /// has put among their extensions. That must run first, so its layer goes outside this one.
    pub fn attr(
        mut self,
        name: &'static str,
        read: impl Fn(&Parts) -> Option<String> + Send + Sync + 'static,
    ) -> Self {
        self.attrs.push((name, Arc::new(read)));
        self
    }

    /// Gives requests a cost of their own.
    pub fn cost(self, read: impl Fn(&Parts) -> Option<u64> + Send + Sync + 'static) -> Self {
        Self { cost: Some(Arc::new(read)), ..self }
    }

    /// Reads the peer's address in another way. A request for which it gives none skips the rules
    /// that need one.
    pub fn peer(self, read: impl Fn(&Parts) -> Option<IpAddr> + Send + Sync + 'static) -> Self {
        Self { peer: Some(Arc::new(read)), ..self }
    }

    /// The largest body that is read for a `form` or `json` key. The default is 1 MiB.
    pub fn max_key_body(self, bytes: usize) -> Self {
        Self { max_key_body: bytes, ..self }
    }

    fn peer_of(&self, head: &Parts) -> Option<IpAddr> {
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

impl<S> Layer<S> for TidegateLayer {
    type Service = Tidegate<S>;

    fn layer(&self, inner: S) -> Tidegate<S> {
        Tidegate::new(inner, Arc::new(self.clone()))
    }
}

impl fmt::Debug for TidegateLayer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TidegateLayer").field("limiter", &self.limiter).finish_non_exhaustive()
    }
}
