//! `tidegate check`.

use std::process::ExitCode;

use clap::Args;
use serde_json::{Value, json};
use tidegate::{Limiter, PolicyError};
use tidegate_core::config::describe_rule;
use tidegate_core::policy::StoreUrl;
use tidegate_server::check_proxy_files;
use tidegate_server::config::{Config, notes, warnings};

use super::policy_file::PolicyFile;
use crate::output::print_line;

#[derive(Args)]
pub(super) struct Check {
    /// Report as JSON
    #[arg(long)]
    json: bool,
}

impl Check {
    pub(super) fn run(self, file: &PolicyFile) -> anyhow::Result<ExitCode> {
        let name = file.path().display();
        match (load(file), self.json) {
            (Ok((config, warnings)), false) => {
                print_line(format!("{name} is valid.\n{}", in_words(&config, &warnings)))?
            }
            (Ok((config, warnings)), true) => print_line(as_json(&config, &warnings))?,
            (Err(error), false) => return Err(error.into()),
            (Err(error), true) => {
                print_line(
                    json!({ "valid": false, "error": error.message(), "file": name.to_string(), "line": error.line() }),
                )?;
                return Ok(ExitCode::FAILURE);
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}

/// Loads the policy, and runs all the checks of `serve` that need no network. Also returns the warnings.
fn load(file: &PolicyFile) -> Result<(Config, Vec<String>), PolicyError> {
    let config = file.load()?;
    let invalid = |error: anyhow::Error| PolicyError::new(Some(file.path()), format!("{error:#}"));
    Limiter::builder(config.policy.clone()).validate().map_err(|error| invalid(error.into()))?;
    let mut warnings = warnings(&config.policy, &config.server);
    warnings.extend(check_proxy_files(&config.server).map_err(|error| invalid(error.into()))?);
    Ok((config, warnings))
}

fn in_words(config: &Config, warnings: &[String]) -> String {
    let Config { policy, server, .. } = config;
    let store = &policy.store;
    let mut lines = vec![String::new()];
    lines.push(match store.url {
        StoreUrl::Memory => format!("store: this node's memory, up to {}", store.max_memory),
        _ => {
            format!("store: {}, shared by the nodes with the prefix {:?}", store.url, store.prefix)
        }
    });
    if let Some(proxy) = &server.proxy {
        lines.push(format!("proxy: {}, for {}", proxy.listen.0, proxy.sites_in_words()));
        lines.push(format!("  with up to {} for connections and bodies", proxy.max_memory));
        if proxy.proxy_protocol {
            lines.push("  trusted proxies must send a PROXY header".into());
        }
        lines.extend(
            proxy.access_log.iter().map(|file| format!("  access log: {}", file.display())),
        );
    }
    if let Some(api) = &server.api {
        lines.push(format!("api: {}", api.listen.0));
    }
    if let Some(envoy) = &server.envoy {
        lines.push(format!("envoy: {}", envoy.listen.0));
    }
    if let Some(admin) = &server.admin {
        lines.push(format!("admin: {}", admin.listen.0));
    }
    if let Some(metrics) = &server.metrics {
        lines.push(format!("metrics: {}", metrics.listen.0));
    }
    for (name, list) in [
        ("never limited or banned", &policy.clients.allow),
        ("always refused", &policy.clients.deny),
    ] {
        if !list.is_empty() {
            lines.push(format!("{name}: {list}"));
        }
    }
    if !policy.clients.trusted_proxies.is_empty() {
        lines.push(format!(
            "clients: from {}, behind {}",
            policy.clients.header, policy.clients.trusted_proxies
        ));
    }
    lines.extend(policy.rules().iter().map(|rule| {
        format!("\nrule {}\n  {}", rule.name(), describe_rule(rule).replace(". ", ".\n  "))
    }));
    lines.extend(warnings.iter().map(|warning| format!("\nwarning: {warning}")));
    lines.extend(notes(policy, server).iter().map(|note| format!("\nnote: {note}")));
    lines.join("\n")
}

fn as_json(config: &Config, warnings: &[String]) -> Value {
    let Config { policy, server, .. } = config;
    let rules = policy.rules().iter().map(|rule| {
        json!({
            "name": rule.name(),
            "key": rule.key().to_string(),
            "denies": rule.denies(),
            "count": rule.limit().count,
            "period_ms": rule.limit().period.millis(),
            "algorithm": rule.algorithm().name(),
            "description": describe_rule(rule),
        })
    });
    json!({ "valid": true, "store": policy.store.url.to_string(), "rules": rules.collect::<Value>(), "warnings": warnings, "notes": notes(policy, server) })
}
