//! The trait that each kind of listener implements.

use std::net::IpAddr;

use hyper::body::Incoming;

use crate::reply::Response;

pub(crate) type Request = http::Request<Incoming>;

/// Answers the requests of one listener. `S` is what it remembers about each connection.
pub(crate) trait Handler<S = ()>: Send + Sync + 'static {
    fn handle(&self, request: Request, peer: &Peer<S>) -> impl Future<Output = Response> + Send;
}

/// A value that is created when a connection opens, and dropped when it closes.
pub(crate) trait ConnectionState: Default + Send + Sync + 'static {}

impl<S: Default + Send + Sync + 'static> ConnectionState for S {}

/// The other end of one connection.
pub(crate) struct Peer<S = ()> {
    pub address: IpAddr,
    pub state: S,
}

impl<S: ConnectionState> Peer<S> {
    pub(crate) fn new(address: IpAddr) -> Self {
        Self { address, state: S::default() }
    }
}
