//! The store's URL.

use std::fmt;
use std::path::PathBuf;

use super::secret::Secret;

/// Where usage is counted. It is displayed without its user and password.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum StoreUrl {
    /// In the process's own memory.
    #[default]
    Memory,
    /// In Redis or Valkey.
    Redis(RedisUrl),
}

/// How to reach Redis.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RedisUrl {
    /// Whether the servers are one Redis, sentinels or a cluster.
    pub topology: Topology,
    /// The server, the sentinels, or some nodes of the cluster. There is at least one.
    pub servers: Vec<Server>,
    /// Whether to connect with TLS.
    pub tls: bool,
    /// The ACL user.
    pub user: Option<String>,
    /// The password of the ACL user, or of the default user.
    pub password: Option<Secret>,
    /// The database's number.
    pub database: u16,
}

/// A kind of Redis deployment.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Topology {
    /// One server.
    Single,
    /// The primary that sentinels know by this name.
    Sentinel(String),
    /// Redis Cluster.
    Cluster,
}

/// Where one server listens.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Server {
    /// A host and a port.
    Tcp(String, u16),
    /// A Unix socket.
    Unix(PathBuf),
}

impl fmt::Display for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp(host, port) if host.contains(':') => write!(f, "[{host}]:{port}"),
            Self::Tcp(host, port) => write!(f, "{host}:{port}"),
            Self::Unix(path) => path.display().fmt(f),
        }
    }
}

impl fmt::Display for StoreUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self::Redis(url) = self else { return f.write_str("memory") };
        let (kind, name) = match (&url.topology, &url.servers[0]) {
            (Topology::Sentinel(name), _) => ("+sentinel", format!("/{name}")),
            (Topology::Cluster, _) => ("+cluster", String::new()),
            (Topology::Single, Server::Unix(_)) => ("+unix", String::new()),
            (Topology::Single, Server::Tcp(..)) => ("", String::new()),
        };
        let servers: Vec<String> = url.servers.iter().map(Server::to_string).collect();
        write!(f, "redis{}{kind}://{}{name}", if url.tls { "s" } else { "" }, servers.join(","))?;
        if url.database == 0 { Ok(()) } else { write!(f, "/{}", url.database) }
    }
}
