//! The layer, and its settings.

use std::fmt;
use std::net::IpAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use http::request::Parts;
use tidegate_core::request::Request;
use tower_layer::Layer;

use super::budget::Budget;
use super::options::{Options, Reader};
use super::service::Tidegate;
use crate::http::{BodyLimits, BodyMemory};
use crate::limiter::Limiter;

const DEFAULT_BODY_MEMORY: usize = 256 << 20;

/// Puts a [`Limiter`] in front of a service.
#[derive(Clone)]
#[must_use]
pub struct TidegateLayer(Options);

impl TidegateLayer {
    /// The peer's address comes from axum's `ConnectInfo<SocketAddr>` (with the feature `axum`), from
    /// tonic's connection (with the feature `tonic`), or from a [`SocketAddr`](std::net::SocketAddr)
    /// extension. If a rule needs it and there is none, the request gets a 500 that says so.
    pub fn new(limiter: Limiter) -> Self {
        Self(Options {
            limiter,
            peer: None,
            attrs: Vec::new(),
            cost: None,
            body_limits: BodyLimits { size: 1 << 20, time: Duration::from_secs(30) },
            body_memory: shared_budget(DEFAULT_BODY_MEMORY),
            on_body: None,
            carries_grpc: true,
            spawner: None,
        })
    }

    /// Gives requests `attr.NAME`: the user or plan, say, that the application's own authentication
    /// has put among their extensions. That must run first, so its layer goes outside this one.
    pub fn attr(
        mut self,
        name: &'static str,
        read: impl Fn(&Parts) -> Option<String> + Send + Sync + 'static,
    ) -> Self {
        self.0.attrs.push((name, Arc::new(read)));
        self
    }

    /// Gives requests a cost of their own.
    pub fn cost(mut self, read: impl Fn(&Parts) -> Option<u64> + Send + Sync + 'static) -> Self {
        self.0.cost = Some(Arc::new(read));
        self
    }

    /// Reads the peer's address in another way. A request for which `read` gives none skips the
    /// rules that need one.
    pub fn peer(mut self, read: impl Fn(&Parts) -> Option<IpAddr> + Send + Sync + 'static) -> Self {
        self.0.peer = Some(Arc::new(read));
        self
    }

    /// Sets the largest body that is read for a `form` or `json` key. The default is 1 MiB.
    pub fn max_key_body(mut self, bytes: usize) -> Self {
        self.0.body_limits.size = bytes;
        self
    }

    /// Sets how long a body that is read for a key may take to arrive. The default is 30 seconds.
    pub fn body_timeout(mut self, timeout: Duration) -> Self {
        self.0.body_limits.time = timeout;
        self
    }

    /// Sets the memory for all the bodies that have been read for a key and not yet dropped, beyond
    /// the first 16 KiB of each. The default is 256 MiB. Past it, a request gets a 503.
    pub fn max_body_memory(mut self, bytes: usize) -> Self {
        self.0.body_memory = shared_budget(bytes);
        self
    }

    /// Takes the memory for those bodies from a budget of your own, in place of the layer's.
    pub fn body_memory<M: BodyMemory>(
        mut self,
        for_request: impl Fn(&Parts) -> M + Send + Sync + 'static,
    ) -> Self {
        self.0.body_memory = Arc::new(move |head| Box::new(for_request(head)));
        self
    }

    /// Shows `observe` each request whose body has been read for a rule, just before it is decided.
    pub fn on_body(
        mut self,
        observe: impl Fn(&Parts, &Request<'_>) + Send + Sync + 'static,
    ) -> Self {
        self.0.on_body = Some(Arc::new(observe));
        self
    }

    /// Treats gRPC requests as plain HTTP: they are refused with an HTTP status, and rules do not
    /// read `grpc-status`. It is for a service that cannot carry gRPC.
    pub fn without_grpc(mut self) -> Self {
        self.0.carries_grpc = false;
        self
    }

    /// Lets a request that has something to settle go on after its client has hung up, so that its
    /// response still settles it and its slots stay taken while the service works. `spawn` must run
    /// the future that it is given as a task.
    pub fn finish_after_hang_up(
        mut self,
        spawn: impl Fn(Pin<Box<dyn Future<Output = ()> + Send>>) + Send + Sync + 'static,
    ) -> Self {
        self.0.spawner = Some(Arc::new(spawn));
        self
    }
}

fn shared_budget(bytes: usize) -> Reader<Box<dyn BodyMemory>> {
    let budget = Budget::new(bytes);
    Arc::new(move |_| Box::new(budget.reservation()))
}

impl<S> Layer<S> for TidegateLayer {
    type Service = Tidegate<S>;

    fn layer(&self, inner: S) -> Tidegate<S> {
        Tidegate::new(inner, Arc::new(self.0.clone()))
    }
}

impl fmt::Debug for TidegateLayer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TidegateLayer").field("limiter", &self.0.limiter).finish_non_exhaustive()
    }
}
