//! Opening a connection to one server.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::path::Path;
use std::time::Duration;

use redis::aio::MultiplexedConnection;
use redis::io::AsyncDNSResolver;
use redis::io::tcp::TcpSettings;
use redis::{
    AsyncConnectionConfig, Client, ClientTlsConfig, ConnectionAddr, IntoConnectionInfo,
    RedisConnectionInfo, RedisError, RedisFuture, TlsCertificates,
};
use tidegate_core::policy::{RedisUrl, Secret, Server, StoreSettings, TlsSettings, Topology};
use tokio::time::timeout;

use super::failure::RedisFailure;
use crate::store::error::StoreError;

/// How long connecting, or any call that no request waits for, may take.
pub(super) const LONG_TIMEOUT: Duration = Duration::from_secs(2);
/// How long a call that no request waits for may take if another server can be asked instead.
pub(super) const SHORT_TIMEOUT: Duration = Duration::from_millis(500);
/// How long to wait after a failure before trying again.
pub(super) const RETRY_PAUSE: Duration = Duration::from_millis(250);

/// Opens connections with the store's credentials and certificates.
pub(super) struct Connector {
    pub url: RedisUrl,
    /// What all of the store's keys start with.
    pub prefix: String,
    certificates: TlsCertificates,
    sentinel_login: RedisConnectionInfo,
}

/// Resolves every name to one address.
struct FixedAddress(IpAddr);

impl Connector {
    pub(super) fn new(url: &RedisUrl, settings: &StoreSettings) -> Result<Self, StoreError> {
        let read = |file: &Path| {
            std::fs::read(file)
                .map_err(|error| StoreError::TlsFile { path: file.into(), cause: error.into() })
        };
        let identity = |tls: &TlsSettings| {
            Ok::<_, StoreError>(ClientTlsConfig {
                client_cert: read(&tls.cert)?,
                client_key: read(&tls.key)?,
            })
        };
        let certificates = TlsCertificates {
            root_cert: settings.ca.as_deref().map(read).transpose()?,
            client_tls: settings.tls.as_ref().map(identity).transpose()?,
        };
        if url.tls {
            // An application may have chosen its own provider already.
            let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
        }
        let sentinel_login =
            login(settings.sentinel_user.as_deref(), settings.sentinel_password.as_ref());
        let connector = Self {
            url: url.clone(),
            prefix: settings.prefix.clone(),
            certificates,
            sentinel_login,
        };
        connector
            .client(&url.servers[0], RedisConnectionInfo::default())
            .map_err(StoreError::Tls)?;
        Ok(connector)
    }

    pub(super) async fn connect(
        &self,
        server: &Server,
    ) -> Result<MultiplexedConnection, RedisFailure> {
        let url = &self.url;
        let login = login(url.user.as_deref(), url.password.as_ref()).set_db(url.database.into());
        let as_announced = self.open(server, None, login.clone()).await;
        // A cluster may announce its nodes by address, while their certificate has only its name.
        if let (Err(RedisFailure::Other(_)), Server::Tcp(host, port)) = (&as_announced, server)
            && let Ok(address) = host.parse()
        {
            for name in self.certified_names() {
                let named = Server::Tcp(name.into(), *port);
                if let Ok(connection) = self.open(&named, Some(address), login.clone()).await {
                    return Ok(connection);
                }
            }
        }
        as_announced
    }

    pub(super) async fn connect_to_sentinel(
        &self,
        server: &Server,
    ) -> Result<MultiplexedConnection, RedisFailure> {
        self.open(server, None, self.sentinel_login.clone()).await
    }

    /// The host names in the URL of a cluster that uses TLS. A node may prove any of them.
    fn certified_names(&self) -> impl Iterator<Item = &str> {
        let servers = self
            .url
            .servers
            .iter()
            .filter(|_| self.url.tls && self.url.topology == Topology::Cluster);
        servers.filter_map(|server| match server {
            Server::Tcp(host, _) if host.parse::<IpAddr>().is_err() => Some(host.as_str()),
            _ => None,
        })
    }

    /// Connects to `server`, which is at `address` if that is given.
    async fn open(
        &self,
        server: &Server,
        address: Option<IpAddr>,
        login: RedisConnectionInfo,
    ) -> Result<MultiplexedConnection, RedisFailure> {
        // Every call has a deadline of its own.
        let mut config =
            AsyncConnectionConfig::new().set_connection_timeout(None).set_response_timeout(None);
        if let Some(address) = address {
            config = config.set_dns_resolver(FixedAddress(address));
        }
        within(LONG_TIMEOUT, async {
            self.client(server, login)?.get_multiplexed_async_connection_with_config(&config).await
        })
        .await
    }

    fn client(&self, server: &Server, login: RedisConnectionInfo) -> Result<Client, RedisError> {
        let address = match server.clone() {
            Server::Unix(path) => ConnectionAddr::Unix(path),
            Server::Tcp(host, port) if self.url.tls => {
                ConnectionAddr::TcpTls { host, port, insecure: false, tls_params: None }
            }
            Server::Tcp(host, port) => ConnectionAddr::Tcp(host, port),
        };
        let info = address
            .into_connection_info()?
            .set_redis_settings(login)
            .set_tcp_settings(TcpSettings::default().set_nodelay(true));
        if self.url.tls {
            Client::build_with_tls(info, self.certificates.clone())
        } else {
            Client::open(info)
        }
    }
}

impl AsyncDNSResolver for FixedAddress {
    fn resolve<'a, 'b: 'a>(
        &'a self,
        _: &'b str,
        port: u16,
    ) -> RedisFuture<'a, Box<dyn Iterator<Item = SocketAddr> + Send + 'a>> {
        Box::pin(async move { Ok(Box::new(std::iter::once(SocketAddr::new(self.0, port))) as _) })
    }
}

/// Fails if `work` does, or if it takes longer than `time_limit`.
pub(super) async fn within<T>(
    time_limit: Duration,
    work: impl Future<Output = Result<T, impl Into<RedisFailure>>>,
) -> Result<T, RedisFailure> {
    timeout(time_limit, work).await.map_err(|_| RedisFailure::Timeout)?.map_err(Into::into)
}

/// Returns the reply to `INFO`, and the value of one setting. Hosted services and ACLs may
/// forbid either, and it is then empty.
pub(super) async fn info_and_setting(
    connection: &mut MultiplexedConnection,
    setting: &str,
    time_limit: Duration,
) -> (String, String) {
    let info = within(time_limit, redis::cmd("INFO").query_async(connection)).await;
    let mut ask = redis::cmd("CONFIG");
    let config = ask.arg("GET").arg(setting).query_async::<HashMap<String, String>>(connection);
    let value = within(time_limit, config).await.ok().and_then(|mut config| config.remove(setting));
    (info.unwrap_or_default(), value.unwrap_or_default())
}

/// Returns the value of a field in the reply to `INFO`.
pub(super) fn info_field<'i>(info: &'i str, name: &str) -> &'i str {
    info.lines()
        .find_map(|line| line.strip_prefix(name)?.strip_prefix(':'))
        .unwrap_or_default()
        .trim()
}

fn login(user: Option<&str>, password: Option<&Secret>) -> RedisConnectionInfo {
    let mut login = RedisConnectionInfo::default().set_skip_set_lib_name();
    if let Some(user) = user {
        login = login.set_username(user);
    }
    if let Some(password) = password {
        login = login.set_password(password.reveal());
    }
    login
}
