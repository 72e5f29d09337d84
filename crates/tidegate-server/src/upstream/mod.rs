//! An HTTP/1.1 client with a pool of connections, for the site or any other server.

mod client;
mod connection;
mod connector;
mod download;
mod failure;
mod pool;
mod stream;

pub use client::Upstream;
pub(crate) use connector::Connector;
pub(crate) use download::Download;
pub(crate) use failure::Failure;
pub use failure::FetchError;
pub(crate) use pool::Pool;
