//! The sites behind the proxy, and their certificates.

use std::path::PathBuf;
use std::sync::Arc;

use http::header::HOST;
use http::{HeaderMap, StatusCode};
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use tidegate_core::policy::TlsSettings;
use tokio_rustls::TlsAcceptor;

use crate::config;
use crate::config::ProxySettings;
use crate::http_error::HttpError;
use crate::tls::{self, TlsError};
use crate::upstream::Upstream;

/// The sites that one proxy serves, selected by host.
#[derive(Debug)]
pub(crate) struct Sites {
    pub(super) settings: ProxySettings,
    /// One site for each entry of `settings.sites`, in the same order.
    named: Vec<Arc<Site>>,
    /// The site for any host that has no entry of its own.
    fallback: Option<Arc<Site>>,
    identity: Option<Arc<CertifiedKey>>,
}

#[derive(Debug)]
pub(super) struct Site {
    pub upstream: Upstream,
    pub preserves_host: bool,
    identity: Option<Arc<CertifiedKey>>,
}

impl Sites {
    /// Loads the certificates that `settings` name, and creates a client for each site.
    pub(crate) fn prepare(settings: &ProxySettings) -> Result<Self, TlsError> {
        let identity = |files: Option<&TlsSettings>| files.map(tls::identity).transpose();
        let site = |origin: &config::Upstream,
                    authorities: Option<&PathBuf>,
                    preserves_host: Option<bool>,
                    identity| {
            let authorities = authorities.or(settings.upstream_ca.as_ref()).map(PathBuf::as_path);
            let upstream =
                Upstream::new(origin.clone(), authorities, settings.upstream_timeout.duration())?;
            Ok::<_, TlsError>(Arc::new(Site {
                upstream,
                preserves_host: preserves_host.unwrap_or(settings.preserve_host),
                identity,
            }))
        };
        let named = settings.sites.iter().map(|own| {
            site(
                &own.upstream,
                own.upstream_ca.as_ref(),
                own.preserve_host,
                identity(own.tls.as_ref())?,
            )
        });
        Ok(Self {
            named: named.collect::<Result<_, _>>()?,
            fallback: settings
                .upstream
                .as_ref()
                .map(|origin| site(origin, None, None, None))
                .transpose()?,
            identity: identity(settings.tls.as_ref())?,
            settings: settings.clone(),
        })
    }

    pub(super) fn uses_tls(&self) -> bool {
        self.identity.is_some() || self.named.first().is_some_and(|site| site.identity.is_some())
    }

    pub(crate) fn acceptor(self: &Arc<Self>) -> Result<Option<TlsAcceptor>, TlsError> {
        self.uses_tls().then(|| tls::acceptor(self.clone())).transpose()
    }

    /// Returns the site that the `Host` header selects.
    pub(super) fn for_request(&self, headers: &HeaderMap) -> Result<&Arc<Site>, HttpError> {
        let named = || self.named(headers.get(HOST)?.to_str().ok()?);
        let site = if self.named.is_empty() { None } else { named() };
        site.or(self.fallback.as_ref()).ok_or_else(|| {
            HttpError::new(StatusCode::MISDIRECTED_REQUEST, "there is no site with this host here")
        })
    }

    fn named(&self, host: &str) -> Option<&Arc<Site>> {
        self.settings.site_of(host).map(|index| &self.named[index])
    }
}

impl ResolvesServerCert for Sites {
    fn resolve(&self, hello: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        let own = hello.server_name().and_then(|name| self.named(name)?.identity.clone());
        own.or_else(|| self.identity.clone())
    }
}
