//! Listeners and their connections, whatever they serve.

mod accept;
mod client_socket;
mod connection;
mod handler;
mod http1;
mod http2;
mod http2_input;
mod listener;
mod proxy_protocol;
mod request;
mod response_body;
mod servers;

pub(crate) use handler::{Handler, Peer, Request};
pub use listener::{BindError, Listener};
pub(crate) use servers::{ServeOptions, Servers};
