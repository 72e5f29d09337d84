//! The sites behind the proxy, and their certificates.

use std::fmt;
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
use crate::tls::{self, Certificates, Identity, TlsError};
use crate::upstream::{Connector, Pool, Upstream};

/// The sites that one proxy serves, selected by host.
pub(crate) struct Sites {
    pub(super) settings: ProxySettings,
    /// One site for each entry of `settings.sites`, in the same order.
    named: Vec<Arc<Site>>,
    /// The site for any host that has no entry of its own.
    fallback: Option<Arc<Site>>,
    identity: Option<Arc<Identity>>,
}

pub(super) struct Site {
    pub upstream: Upstream,
    pub preserves_host: bool,
    identity: Option<Arc<Identity>>,
}

impl Sites {
    /// Creates a client for each site, and loads the files that `settings` name into `certificates`.
    pub(crate) fn prepare(
        settings: &ProxySettings,
        certificates: &Certificates,
    ) -> Result<Self, TlsError> {
        let identity = |files: Option<&TlsSettings>| {
            let identity = files.map(Identity::load).transpose()?.map(Arc::new);
            Ok::<_, TlsError>(
                identity.inspect(|identity| certificates.add_identity(identity.clone())),
            )
        };
        let pool = Arc::new(Pool::default());
        let site = |origin: &config::Upstream,
                    authorities: Option<&PathBuf>,
                    preserves_host: Option<bool>,
                    identity| {
            let authorities = authorities.or(settings.upstream_ca.as_ref()).map(PathBuf::as_path);
            let connector = Arc::new(Connector::new(origin.clone(), authorities)?);
            if let Some(authorities) = &connector.authorities {
                certificates.add_authorities(authorities.clone());
            }
            let timeout = settings.upstream_timeout.duration();
            let upstream = Upstream { connector, pool: pool.clone(), timeout };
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
        let own = hello.server_name().and_then(|name| self.named(name)?.identity.as_ref());
        Some(own.or(self.identity.as_ref())?.certified_key())
    }
}

impl fmt::Debug for Sites {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sites").field("settings", &self.settings).finish_non_exhaustive()
    }
}
