//! The `[proxy]` table, and its sites.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;

use schemars::JsonSchema;
use serde::Deserialize;
use tidegate_core::config::{At, ConfigError, Document, List, one_or_many, parse_host};
use tidegate_core::policy::TlsSettings;
use tidegate_core::request::{Clients, glob_text, normal_host};
use tidegate_core::units::{Size, Span};

use super::address::{Listen, Upstream, loopback};

const MAX_KEY_BODY: Size = Size(64 << 20);
const MIN_MEMORY: Size = Size(4 << 20);

/// The `[proxy]` table.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a [proxy] table")]
#[non_exhaustive]
pub struct ProxySettings {
    /// Where it listens.
    #[serde(default = "loopback::<8080>")]
    pub listen: Listen,
    /// The site behind it, for any host that no `[[proxy.site]]` has.
    pub upstream: Option<Upstream>,
    /// Further sites, by host.
    #[serde(default, rename = "site", deserialize_with = "one_or_many")]
    #[schemars(with = "List<SiteSettings>")]
    pub sites: Vec<SiteSettings>,
    /// The listener's certificate, if it speaks TLS.
    pub tls: Option<TlsSettings>,
    /// A PEM file of authorities to trust for the upstream, in place of the system's.
    pub upstream_ca: Option<PathBuf>,
    /// Whether the upstream gets the client's `Host`, or else its own name.
    #[serde(default = "yes")]
    pub preserve_host: bool,
    /// How long a client may stall in sending a request or taking a response.
    #[serde(default = "seconds::<30>")]
    pub client_timeout: Span,
    /// How long a connection may rest between requests.
    #[serde(default = "seconds::<75>")]
    pub idle_timeout: Span,
    /// How long the upstream may stall.
    #[serde(default = "seconds::<60>")]
    pub upstream_timeout: Span,
    /// The largest body that is read for a `form` or `json` key.
    #[serde(default = "mebibytes::<1>")]
    pub max_key_body: Size,
    /// The memory for all connections, streams and bodies together.
    #[serde(default = "mebibytes::<256>")]
    pub max_memory: Size,
    /// Whether trusted proxies begin each connection with a PROXY header, of version 1 or 2.
    #[serde(default)]
    pub proxy_protocol: bool,
    /// The file that gets a line of JSON for each request, or `-` for standard output.
    pub access_log: Option<PathBuf>,
}

/// A `[[proxy.site]]` table.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a [[proxy.site]] table")]
#[non_exhaustive]
pub struct SiteSettings {
    /// Its hosts, in which `*` is any text.
    #[serde(rename = "host", deserialize_with = "one_or_many")]
    #[schemars(with = "List<String>")]
    pub hosts: Vec<String>,
    /// Where its requests go.
    pub upstream: Upstream,
    /// Its certificate, in place of the listener's.
    pub tls: Option<TlsSettings>,
    /// In place of the listener's `upstream_ca`.
    pub upstream_ca: Option<PathBuf>,
    /// In place of the listener's `preserve_host`.
    pub preserve_host: Option<bool>,
}

impl ProxySettings {
    /// Returns the index of the site for `host`: the one that names it exactly, or else the first
    /// whose pattern fits.
    pub fn site_of(&self, host: &str) -> Option<usize> {
        let host = normal_host(host);
        let first = |fits: &dyn Fn(&String) -> bool| {
            self.sites.iter().position(|site| site.hosts.iter().any(fits))
        };
        first(&|name| *name == host).or_else(|| first(&|pattern| glob_text(pattern, &host)))
    }

    /// Returns the upstreams and their hosts, for display.
    pub fn sites_in_words(&self) -> String {
        let sites =
            self.sites.iter().map(|site| format!("{} ({})", site.upstream, site.hosts.join(", ")));
        sites.chain(self.upstream.iter().map(Upstream::to_string)).collect::<Vec<_>>().join(" and ")
    }

    pub(super) fn checked(
        mut self,
        document: &Document<'_>,
        clients: &Clients,
    ) -> Result<Self, ConfigError> {
        for (name, timeout) in [
            ("client_timeout", self.client_timeout),
            ("idle_timeout", self.idle_timeout),
            ("upstream_timeout", self.upstream_timeout),
        ] {
            if timeout.millis() == 0 {
                return Err(format!("{name} must be longer than 0")).at(name);
            }
        }
        if self.max_key_body.0 > MAX_KEY_BODY.0 {
            return Err(format!("max_key_body may be at most {MAX_KEY_BODY}")).at("max_key_body");
        }
        if self.max_memory.0 < MIN_MEMORY.0 {
            return Err(format!("max_memory must be at least {MIN_MEMORY}")).at("max_memory");
        }
        if self.max_memory.0 / 4 < self.max_key_body.0 {
            let message = format!(
                "max_memory must be at least four times max_key_body, which is {}",
                self.max_key_body
            );
            return Err(message).at("max_memory");
        }
        if self.proxy_protocol && clients.trusted_proxies.is_empty() {
            return Err("only a trusted proxy may send a PROXY header: put your load balancer in \
                 trusted_proxies, under [clients]")
            .at("proxy_protocol");
        }
        if let Some(file) = self.access_log.as_mut().filter(|file| file.as_os_str() != "-") {
            check_log_name(&file.to_string_lossy()).at("access_log")?;
            *file = document.resolve_path(&file);
        }
        match &mut self.upstream {
            Some(upstream) => check_upstream(upstream, self.listen.0, document)?,
            None if self.sites.is_empty() => {
                return Err("this table needs `upstream`, or a [[proxy.site]]".into());
            }
            None => {}
        }
        document.resolve_tls_paths(&mut self.tls, &mut self.upstream_ca);
        let speaks_tls = self.sites.iter().any(|site| site.tls.is_some());
        let mut named = Vec::new();
        for (index, site) in self.sites.iter_mut().enumerate() {
            if speaks_tls && site.tls.is_none() && self.tls.is_none() {
                return Err("another site has `tls`, so this one needs it too, or [proxy] does")
                    .at(index)
                    .at("site");
            }
            site.check(&mut named, self.listen.0, document).at(index).at("site")?;
        }
        Ok(self)
    }
}

impl SiteSettings {
    fn check(
        &mut self,
        named: &mut Vec<String>,
        own: SocketAddr,
        document: &Document<'_>,
    ) -> Result<(), ConfigError> {
        if self.hosts.is_empty() {
            return Err("a site needs a host").at("host");
        }
        for name in &mut self.hosts {
            *name = parse_host(name.trim()).at("host")?;
            if named.contains(name) {
                return Err(format!("{name} is given twice")).at("host");
            }
            named.push(name.clone());
        }
        document.resolve_tls_paths(&mut self.tls, &mut self.upstream_ca);
        check_upstream(&mut self.upstream, own, document)
    }
}

/// Fails if the access log's `name` is surely not meant for a log file.
fn check_log_name(name: &str) -> Result<(), &'static str> {
    let name = name.trim().to_ascii_lowercase();
    if ["", "off", "false", "none"].contains(&name.as_str()) {
        Err("for no access log, leave this key out")
    } else if name.starts_with("syslog:") || ["on", "true", "stdout"].contains(&name.as_str()) {
        Err("give a file, or \"-\" for standard output")
    } else if name.ends_with(".toml") || name.ends_with(".pem") {
        Err(
            "this looks like a policy or a certificate, which the log would damage: give another file",
        )
    } else {
        Ok(())
    }
}

/// Resolves the path of a socket. Fails if `upstream` is the proxy's `own` address, since requests
/// would loop.
fn check_upstream(
    upstream: &mut Upstream,
    own: SocketAddr,
    document: &Document<'_>,
) -> Result<(), ConfigError> {
    let site = match upstream {
        Upstream::Url { authority, .. } => authority,
        Upstream::Unix(path) => {
            *path = document.resolve_path(&path);
            let address = std::os::unix::net::SocketAddr::from_pathname(&path);
            let problem = |_| {
                format!("{} cannot be a socket: its path may have about 100 bytes", path.display())
            };
            return address.map(drop).map_err(problem).at("upstream");
        }
    };
    let is_here = ["localhost", "127.0.0.1"].contains(&site.host())
        && (own.ip().is_unspecified() || own.ip() == Ipv4Addr::LOCALHOST);
    if site.port_u16() == Some(own.port()) && (is_here || *site == *own.to_string()) {
        Err("the upstream is the gate's own address: give `listen` another port").at("upstream")
    } else {
        Ok(())
    }
}

fn seconds<const SECONDS: u64>() -> Span {
    Span::from_secs(SECONDS)
}

fn yes() -> bool {
    true
}

fn mebibytes<const COUNT: usize>() -> Size {
    Size(COUNT << 20)
}
