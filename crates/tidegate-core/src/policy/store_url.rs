//! The store's URL.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use percent_encoding::percent_decode_str;

use super::values::Secret;
use super::values::deserialize_from_str;

/// Where usage is counted. It prints without its user and password.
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
    /// What the servers are.
    pub topology: Topology,
    /// The server, the sentinels, or some nodes of the cluster. There is at least one.
    pub servers: Vec<Server>,
    /// Whether they speak TLS.
    pub tls: bool,
    /// The ACL user.
    pub user: Option<String>,
    /// The password.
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

const FORMS: &str = "a store is \"memory\", redis://[USER:PASSWORD@]HOST[:PORT][/DB], \
                     redis+cluster://HOST:PORT,..., redis+sentinel://HOST:PORT,.../NAME[/DB] or \
                     redis+unix:///PATH; rediss in place of redis is TLS";

deserialize_from_str!(StoreUrl: "\"memory\" or a URL such as \"redis://127.0.0.1:6379\"");

impl FromStr for StoreUrl {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if text.trim().eq_ignore_ascii_case("memory") {
            return Ok(Self::Memory);
        }
        RedisUrl::parse(text.trim()).map(Self::Redis).ok_or(FORMS)
    }
}

impl RedisUrl {
    fn parse(text: &str) -> Option<Self> {
        let (scheme, rest) = text.split_once("://")?;
        let scheme = scheme.to_ascii_lowercase().replace("valkey", "redis");
        let (base, kind) = if scheme == "unix" {
            ("redis", "unix")
        } else {
            scheme.split_once('+').unwrap_or((&scheme, ""))
        };
        let tls = ["redis", "rediss"].iter().position(|known| *known == base)? == 1;
        // The last `@` ends the password, so that one with odd characters works as it is typed.
        let (login, place) = rest.rsplit_once('@').unwrap_or(("", rest));
        let (user, password) = login.split_once(':').unwrap_or(("", login));
        let decode = |text| {
            Some(percent_decode_str(text).decode_utf8().unwrap_or(text.into()))
                .filter(|text| !text.is_empty())
        };
        let (user, password) =
            (decode(user).map(String::from), decode(password).and_then(|text| text.parse().ok()));
        let mut url = Self {
            topology: Topology::Single,
            servers: Vec::new(),
            tls,
            user,
            password,
            database: 0,
        };
        if place.contains(['?', '#']) {
            return None;
        } else if kind == "unix" {
            url.servers.push(Server::Unix(place.into()));
            return (place.starts_with('/') && !tls).then_some(url);
        }
        let mut path = place.trim_end_matches('/').split('/');
        let usual_port = if kind == "sentinel" { 26_379 } else { 6_379 };
        url.servers = path
            .next()?
            .split(',')
            .map(|server| Server::parse(server.trim(), usual_port))
            .collect::<Option<_>>()?;
        url.topology = match kind {
            "" if url.servers.len() == 1 => Topology::Single,
            "cluster" => Topology::Cluster,
            "sentinel" => Topology::Sentinel(path.next().and_then(decode)?.into()),
            _ => return None,
        };
        url.database = path.next().map_or(Ok(0), str::parse).ok()?;
        (path.next().is_none() && (url.topology != Topology::Cluster || url.database == 0))
            .then_some(url)
    }
}

impl Server {
    fn parse(text: &str, usual_port: u16) -> Option<Self> {
        let (host, port) = match text.rsplit_once(':').filter(|_| !text.ends_with(']')) {
            Some((host, port)) => (host, port.parse().ok()?),
            None => (text, usual_port),
        };
        let host = host.trim_start_matches('[').trim_end_matches(']');
        (!host.is_empty() && !host.contains(char::is_whitespace))
            .then(|| Self::Tcp(host.into(), port))
    }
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_form_is_read_and_prints_without_its_password() {
        for (written, shown, password) in [
            ("REDIS://db", "redis://db:6379", None),
            ("valkeys://app:p%40ss@[::1]:6380/2", "rediss://[::1]:6380/2", Some("p@ss")),
            (
                "redis+cluster://:a/b@c#d@one:1, two:2/",
                "redis+cluster://one:1,two:2",
                Some("a/b@c#d"),
            ),
            (
                "rediss+sentinel://one,two:2/main/3",
                "rediss+sentinel://one:26379,two:2/main/3",
                None,
            ),
            ("unix://:pw@/run/redis.sock", "redis+unix:///run/redis.sock", Some("pw")),
        ] {
            let url: StoreUrl = written.parse().unwrap();
            let StoreUrl::Redis(redis) = &url else { panic!("{written}") };
            assert_eq!(
                (url.to_string().as_str(), redis.password.as_ref().map(Secret::reveal)),
                (shown, password)
            );
        }
        for wrong in [
            "db:6379",
            "redis://",
            "redis://a,b",
            "redis://a:x",
            "redis://a/x",
            "redis+sentinel://a",
            "redis+cluster://a/1",
            "redis://a?password=x",
            "http://a",
        ] {
            assert!(wrong.parse::<StoreUrl>().is_err(), "{wrong}");
        }
    }
}
