//! The client with which the operator's commands call the admin API.

use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use bytes::Bytes;
use clap::Args;
use http::header::{AUTHORIZATION, CONTENT_TYPE};
use http::request::Builder;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tidegate::http::JSON;
use tidegate_core::policy::Secret;
use tidegate_core::request::printable;
use tidegate_server::Upstream;
use tidegate_server::admin::messages::ListQuery;
use tidegate_server::admin::{dashboard_link, token};
use tidegate_server::config::{self, Config};

use super::policy_file::PolicyFile;
use crate::output::print_reply;

#[derive(Args)]
#[command(next_help_heading = "Reaching the gate")]
pub(super) struct AdminFlags {
    /// The admin listener [default: the policy's]
    #[arg(long, global = true, value_name = "URL", env = "TIDEGATE_ADMIN_URL")]
    pub admin: Option<String>,
    /// Your token; the environment keeps it out of the process list [default: the policy's]
    #[arg(long, global = true, env = "TIDEGATE_ADMIN_TOKEN", hide_env_values = true)]
    token: Option<String>,
    /// Report as JSON
    #[arg(long, global = true)]
    pub json: bool,
}

/// The context of an error when no gate answered. Start the gate, or correct `--admin`.
#[derive(Debug)]
pub(super) struct Unreachable;

pub(super) struct AdminClient {
    gate: Upstream,
    token: Secret,
    json: bool,
}

impl AdminFlags {
    /// Creates the client. The policy file is read only if a flag is missing.
    pub(super) fn connect(self, file: &PolicyFile) -> anyhow::Result<AdminClient> {
        let settings = || {
            // A mistake in a rule must not lock the operator out of the running gate.
            let load_admin_tables =
                || Config::load_tables(file.path(), |table| ["admin", "store"].contains(&table));
            let config =
                file.load().or_else(|error| load_admin_tables().map_err(|_| error)).context(
                    "without both --admin and --token, the policy must say where the gate is",
                )?;
            let admin = config.server.admin.with_context(|| {
                format!(
                    "{} has no [admin] table: add one, and restart the gate",
                    file.path().display()
                )
            })?;
            anyhow::Ok((config.policy, admin))
        };
        let url = match self.admin {
            Some(url) if url.contains("://") => url,
            Some(address) => format!("http://{address}"),
            None => format!("http://{}", settings()?.1.listen.reachable()),
        };
        let token = match self.token {
            Some(token) => token.parse().map_err(|_| anyhow!("the token is empty"))?,
            None => match settings()? {
                (policy, admin) if admin.generates_token() => {
                    token::read(&policy).context("has the gate been started with this policy?")?
                }
                (_, admin) => admin
                    .token
                    .context("give your token, with --token or in TIDEGATE_ADMIN_TOKEN")?,
            },
        };
        let origin: config::Upstream = url
            .parse()
            .map_err(|_| anyhow!("--admin takes a URL such as http://127.0.0.1:8082"))?;
        Ok(AdminClient {
            gate: Upstream::new(origin, None, Duration::from_secs(60))?,
            token,
            json: self.json,
        })
    }
}

impl AdminClient {
    pub(super) async fn get<T: DeserializeOwned>(&self, path: &str) -> anyhow::Result<T> {
        self.call(http::Request::get(path), Bytes::new()).await
    }

    pub(super) async fn list<T: DeserializeOwned>(
        &self,
        path: &str,
        query: &ListQuery,
    ) -> anyhow::Result<T> {
        self.get(&format!("{path}?{}", serde_urlencoded::to_string(query)?)).await
    }

    pub(super) async fn post<T: DeserializeOwned>(
        &self,
        path: &str,
        body: &impl Serialize,
    ) -> anyhow::Result<T> {
        self.call(
            http::Request::post(path).header(CONTENT_TYPE, JSON),
            serde_json::to_vec(body)?.into(),
        )
        .await
    }

    pub(super) fn dashboard_link(&self) -> String {
        dashboard_link(&self.gate.origin().to_string(), self.token.reveal())
    }

    pub(super) fn print_reply<T: Serialize>(
        &self,
        reply: &T,
        lines: impl FnOnce(&T) -> Vec<String>,
    ) -> anyhow::Result<()> {
        print_reply(reply, self.json, lines)
    }

    async fn call<T: DeserializeOwned>(&self, request: Builder, body: Bytes) -> anyhow::Result<T> {
        let request =
            request.header(AUTHORIZATION, format!("Bearer {}", self.token.reveal())).body(body)?;
        let (status, body) = self.gate.fetch(request).await.context(Unreachable)?;
        let not_admin =
            || format!("this does not answer like Tidegate's admin listener ({status})");
        if !status.is_success() {
            let reply: Value = serde_json::from_slice(&body).unwrap_or_default();
            bail!(reply["error"].as_str().map_or_else(not_admin, printable));
        }
        serde_json::from_slice(&body).with_context(not_admin)
    }
}

impl std::fmt::Display for Unreachable {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("the gate does not seem to be running")
    }
}
