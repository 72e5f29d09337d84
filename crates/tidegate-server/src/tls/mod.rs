//! TLS certificates and authorities, from PEM files that are followed as they change.

mod authorities;
mod error;
mod followed;
mod identity;
mod pem;

pub(crate) use authorities::Authorities;
pub use error::TlsError;
pub(crate) use followed::Certificates;
pub(crate) use identity::{Identity, acceptor};
