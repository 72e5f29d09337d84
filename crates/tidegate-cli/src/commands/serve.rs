//! `tidegate serve`.

use anyhow::ensure;
use clap::Args;
use tidegate_server::config::warnings;
use tidegate_server::{RunningGate, StartOptions};

use super::policy_file::PolicyFile;
use crate::flag_policy::{DEFAULT_LISTEN, proxy_policy, quoted};
use crate::logging;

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
        let config = match self.upstream.as_ref().zip(self.limit.as_ref()) {
            Some((upstream, limit)) => {
                ensure!(
                    !file.is_named(),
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
        for warning in warnings(&config.policy, &config.server) {
            tracing::warn!("{warning}");
        }
        let options = StartOptions {
            policy_file: self.upstream.is_none().then(|| file.path()),
            lost_log_lines: logging::lost_lines,
        };
        let gate = RunningGate::start(config, options).await?;
        Ok(gate.until_stopped().await?)
    }
}
