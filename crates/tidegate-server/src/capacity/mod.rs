//! Shares a listener's sockets and memory fairly among its clients.
//!
//! Each connection, and each HTTP/2 stream, is an [`Occupant`] of its listener's [`Capacity`]. It
//! records what it holds, and whether it is waiting for its client. While there is room, that is
//! all. When a resource runs short, a survey of the occupants chooses which of them to close.

mod exchange;
mod ledger;
mod limits;
mod memory_claim;
mod occupant;
mod socket_claim;
mod socket_queue;
mod survey;
mod usage;

pub(crate) use exchange::{Exchange, HTTP2_WINDOW};
pub(crate) use ledger::{Capacity, Load};
pub(crate) use limits::{Limits, ListenerLimits};
pub(crate) use occupant::Occupant;
pub(crate) use socket_claim::SocketPermit;
pub(crate) use usage::Timeouts;
