//! Parses the store's URL.

use std::str::FromStr;

use percent_encoding::percent_decode_str;

use super::value_error::ValueError;
use crate::from_text::deserialize_from_str;
use crate::policy::{RedisUrl, Server, StoreUrl, Topology};

deserialize_from_str!(StoreUrl: "\"memory\" or a URL such as \"redis://127.0.0.1:6379\"");

impl FromStr for StoreUrl {
    type Err = ValueError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if text.trim().eq_ignore_ascii_case("memory") {
            return Ok(Self::Memory);
        }
        redis_url(text.trim()).map(Self::Redis).ok_or(ValueError::StoreUrl)
    }
}

fn redis_url(text: &str) -> Option<RedisUrl> {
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
    let user = decode(user).map(String::from);
    let password = decode(password).and_then(|text| text.parse().ok());
    let mut url = RedisUrl {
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
        .map(|text| server(text.trim(), usual_port))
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

fn server(text: &str, usual_port: u16) -> Option<Server> {
    let (host, port) = match text.rsplit_once(':').filter(|_| !text.ends_with(']')) {
        Some((host, port)) => (host, port.parse().ok()?),
        None => (text, usual_port),
    };
    let host = host.trim_start_matches('[').trim_end_matches(']');
    (!host.is_empty() && !host.contains(char::is_whitespace))
        .then(|| Server::Tcp(host.into(), port))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::Secret;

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
