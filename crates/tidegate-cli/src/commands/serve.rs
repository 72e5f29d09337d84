//! `tidegate serve`.

use anyhow::{anyhow, ensure};
use clap::Args;
use tidegate::Policy;

use super::PolicyFile;
use crate::gate::Gate;

pub(crate) const DEFAULT_LISTEN: &str = "127.0.0.1:8080";

#[derive(Args)]
#[command(next_help_heading = "Without a file")]
pub(super) struct Serve {
    /// The site to stand in front of, such as http://127.0.0.1:3000
    #[arg(long, value_name = "URL", requires = "limit")]
    upstream: Option<String>,
    /// What each client address may send, such as 100/1m
    #[arg(long, requires = "upstream")]
    limit: Option<String>,
    /// Where to listen
    #[arg(long, value_name = "ADDR", requires = "upstream", default_value = DEFAULT_LISTEN)]
    listen: String,
    /// Where to count: memory, or a URL such as redis://127.0.0.1:6379
    #[arg(long, value_name = "URL", requires = "upstream", default_value = "memory")]
    store: String,
    /// With Redis: starts every key; gates with the same prefix share their counts
    #[arg(long, value_name = "NAME", requires = "upstream")]
    prefix: Option<String>,
    /// Load balancers whose X-Forwarded-For is believed
    #[arg(long, value_name = "RANGE,...", requires = "upstream", value_delimiter = ',')]
    trusted_proxies: Vec<String>,
}

impl Serve {
    pub(super) async fn run(self, file: &PolicyFile) -> anyhow::Result<()> {
        let policy = match self.upstream.as_ref().zip(self.limit.as_ref()) {
            Some((upstream, limit)) => {
                ensure!(
                    file.0.is_none(),
                    "give either -c or --upstream and --limit: flags do not override a file"
                );
                let trusted: Vec<String> =
                    self.trusted_proxies.iter().map(|range| quoted(range)).collect();
                let rest = format!(
                    "clients.trusted_proxies = [{}]\nrule = [{{ name = 'per-address', limit = {} }}]",
                    trusted.join(","),
                    quoted(limit)
                );
                proxy_policy(
                    &self.listen,
                    upstream,
                    &self.store,
                    self.prefix.as_deref().unwrap_or(""),
                    &rest,
                )?
            }
            None => file.load()?,
        };
        for warning in policy.warnings() {
            tracing::warn!("{warning}");
        }
        Gate::start(policy, self.upstream.is_none().then(|| file.path()))
            .await?
            .until_stopped()
            .await
    }
}

/// A policy from flags, through the same loader and checks as a file.
pub(crate) fn proxy_policy(
    listen: &str,
    upstream: &str,
    store: &str,
    prefix: &str,
    rest: &str,
) -> anyhow::Result<Policy> {
    let [listen, upstream, store, prefix] = [listen, upstream, store, prefix].map(quoted);
    let text = format!(
        "proxy = {{ listen = {listen}, upstream = {upstream} }}\nstore = {{ url = {store}, prefix = {prefix} }}\n{rest}"
    );
    tidegate::parse_policy(&text)
        .map_err(|error| anyhow!(error.message().replace("`prefix`", "--prefix")))
}

/// A JSON string is a TOML string too. The shell has expanded any variables already.
fn quoted(text: &str) -> String {
    serde_json::Value::from(text.replace("${", "$${")).to_string()
}
