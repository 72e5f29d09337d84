//! The certificate authorities that may vouch for a server.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use arc_swap::ArcSwap;
use rustls::{ClientConfig, RootCertStore};

use super::error::TlsError;
use super::pem;

/// The certificate authorities in a PEM file, or else the system's.
#[derive(Debug)]
pub(crate) struct Authorities {
    pub(super) file: Option<PathBuf>,
    config: ArcSwap<ClientConfig>,
}

impl Authorities {
    pub(crate) fn load(file: Option<&Path>) -> Result<Self, TlsError> {
        Ok(Self {
            file: file.map(PathBuf::from),
            config: ArcSwap::from_pointee(client_config(file)?),
        })
    }

    /// Returns the settings of a client that trusts these authorities.
    pub(crate) fn client_config(&self) -> Arc<ClientConfig> {
        self.config.load_full()
    }

    /// Reads the authorities again. If that fails, the earlier ones stay.
    pub(super) fn reload(&self) -> Result<(), TlsError> {
        self.config.store(Arc::new(client_config(self.file.as_deref())?));
        Ok(())
    }
}

fn client_config(file: Option<&Path>) -> Result<ClientConfig, TlsError> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(match file {
        Some(file) => pem::certificates(file)?,
        None => rustls_native_certs::load_native_certs().certs,
    });
    if roots.is_empty() {
        return Err(TlsError::NoAuthority);
    }
    let config = ClientConfig::builder_with_provider(pem::provider());
    Ok(config
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots)
        .with_no_client_auth())
}
