//! The trait that each kind of listener implements.

use std::net::IpAddr;
use std::pin::Pin;

use parking_lot::Mutex;

use crate::body::Upload;
use crate::http_error::HttpError;
use crate::reply::Response;
use crate::socket::Upgraded;

pub(crate) type Request = http::Request<Upload>;

/// Serves a connection that has switched protocols.
pub(super) type UpgradeHandler =
    Box<dyn FnOnce(Upgraded) -> Pin<Box<dyn Future<Output = ()> + Send>> + Send>;

/// Answers the requests of one listener. `S` is what it remembers about each connection.
pub(crate) trait Handler<S = ()>: Send + Sync + 'static {
    fn handle(&self, request: Request, peer: &Peer<S>) -> impl Future<Output = Response> + Send;

    /// Answers a request for which the listener has no memory.
    fn turn_away(&self, _request: Request, _peer: &Peer<S>) -> Response {
        HttpError::busy().into_json()
    }

    /// Returns whether `peer` is a proxy that connects on behalf of other clients.
    fn is_trusted_proxy(&self, _peer: IpAddr) -> bool {
        false
    }
}

/// A value that is created when a connection opens, and dropped when it closes.
pub(crate) trait ConnectionState: Default + Send + Sync + 'static {}

impl<S: Default + Send + Sync + 'static> ConnectionState for S {}

/// The other end of one connection.
pub(crate) struct Peer<S = ()> {
    pub address: IpAddr,
    pub state: S,
    upgrade_handler: Mutex<Option<UpgradeHandler>>,
}

impl<S: ConnectionState> Peer<S> {
    pub(crate) fn new(address: IpAddr) -> Self {
        Self { address, state: S::default(), upgrade_handler: Mutex::default() }
    }

    /// Has `serve` take over the connection, once a `101 Switching Protocols` has been sent.
    pub(crate) fn after_upgrade<F>(&self, serve: impl FnOnce(Upgraded) -> F + Send + 'static)
    where
        F: Future<Output = ()> + Send + 'static,
    {
        *self.upgrade_handler.lock() = Some(Box::new(|upgraded| Box::pin(serve(upgraded))));
    }

    pub(super) fn take_upgrade_handler(&self) -> Option<UpgradeHandler> {
        self.upgrade_handler.lock().take()
    }
}
