//! The reverse proxy: the library's tower layer, with forwarding behind it.

mod forward;
mod handler;
mod headers;
mod private_pool;
mod sites;
mod tunnel;

pub(crate) use handler::Proxy;
pub(crate) use sites::Sites;
