//! Listeners and their connections, whatever they serve.

mod handler;
mod listener;
mod servers;
mod watchdog;

pub(crate) use handler::{Handler, Peer, Request};
pub use listener::{BindError, Listener};
pub(crate) use servers::{KEEPALIVE, Servers};
pub(crate) use watchdog::Timeouts;
