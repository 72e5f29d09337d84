//! Opens sockets to one server.

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use http::uri::{Authority, Scheme};
use http::{HeaderValue, Uri};
use hyper_util::client::legacy::connect::HttpConnector;
use rustls::ClientConfig;
use rustls::pki_types::ServerName;
use tokio::net::{TcpStream, UnixStream};
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use tower_service::Service;

use crate::batched_socket::BatchedSocket;
use crate::config;
use crate::socket::{Duplex, KEEPALIVE};
use crate::tls::{Authorities, TlsError};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// How often to try a Unix socket whose backlog is full. Over TCP the kernel does this.
const BACKLOG_RETRY: Duration = Duration::from_millis(10);

/// Opens sockets to one server.
#[derive(Debug)]
pub(crate) struct Connector {
    pub origin: config::Upstream,
    /// Who may sign the server's certificate, if it speaks TLS.
    pub authorities: Option<Arc<Authorities>>,
    /// The server's own name, as a `Host` header.
    pub(super) host: HeaderValue,
}

/// A socket to a server, with or without TLS.
pub(super) trait Socket: Duplex {
    /// Returns the TCP socket underneath, if there is one.
    fn tcp(&self) -> Option<&TcpStream>;

    /// Drops the last bytes written that are known not to have been sent, and returns how many.
    fn discard_unsent(&mut self) -> usize {
        0
    }
}

impl Connector {
    /// For HTTPS it trusts the certificate authorities in the PEM file `authorities`, or else the
    /// system's.
    pub(crate) fn new(
        origin: config::Upstream,
        authorities: Option<&Path>,
    ) -> Result<Self, TlsError> {
        let (is_secure, host) = match &origin {
            config::Upstream::Url { scheme, authority } => {
                (*scheme == Scheme::HTTPS, authority.as_str())
            }
            config::Upstream::Unix(_) => (false, "localhost"),
        };
        let host = HeaderValue::from_str(host).expect("a host is printable");
        let authorities = is_secure.then(|| Authorities::load(authorities)).transpose()?;
        Ok(Self { origin, authorities: authorities.map(Arc::new), host })
    }

    pub(super) async fn connect(&self) -> io::Result<Box<dyn Socket>> {
        let connecting = async {
            match &self.origin {
                config::Upstream::Url { scheme, authority } => {
                    let tls = self.authorities.as_ref().map(|trusted| trusted.client_config());
                    connect_tcp(scheme, authority, tls).await
                }
                config::Upstream::Unix(path) => connect_unix(path).await,
            }
        };
        timeout(CONNECT_TIMEOUT, connecting).await?
    }
}

async fn connect_tcp(
    scheme: &Scheme,
    authority: &Authority,
    tls: Option<Arc<ClientConfig>>,
) -> io::Result<Box<dyn Socket>> {
    let mut connector = HttpConnector::new();
    connector.enforce_http(false);
    connector.set_nodelay(true);
    connector.set_keepalive(Some(KEEPALIVE));
    // The connector divides this among the name's addresses.
    connector.set_connect_timeout(Some(CONNECT_TIMEOUT));
    let url =
        Uri::builder().scheme(scheme.clone()).authority(authority.clone()).path_and_query("/");
    let url = url.build().expect("a scheme, an authority and a path make a URL");
    let socket = connector.call(url).await.map_err(io::Error::other)?.into_inner();
    let Some(tls) = tls else { return Ok(Box::new(BatchedSocket::new(socket))) };
    let name = authority.host().trim_matches(['[', ']']).to_owned();
    let name = ServerName::try_from(name).map_err(io::Error::other)?;
    Ok(Box::new(TlsConnector::from(tls).connect(name, socket).await?))
}

async fn connect_unix(path: &Path) -> io::Result<Box<dyn Socket>> {
    loop {
        match UnixStream::connect(path).await {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => sleep(BACKLOG_RETRY).await,
            connected => return Ok(Box::new(connected?)),
        }
    }
}

impl Socket for BatchedSocket {
    fn tcp(&self) -> Option<&TcpStream> {
        Some(Self::tcp(self))
    }

    fn discard_unsent(&mut self) -> usize {
        Self::discard_unsent(self)
    }
}

impl Socket for TlsStream<TcpStream> {
    fn tcp(&self) -> Option<&TcpStream> {
        Some(self.get_ref().0)
    }
}

impl Socket for UnixStream {
    fn tcp(&self) -> Option<&TcpStream> {
        None
    }
}
