//! How a gate starts and stops.

use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, ensure};
use tidegate::{AuditEntry, Limiter, Policy};
use tidegate_core::policy::Listen;
use tidegate_core::request::printable;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::time::{sleep, timeout};

use crate::admin::Admin;
use crate::api::Api;
use crate::commands::wording::deed;
use crate::envoy::Envoy;
use crate::gate::Gate;
use crate::metrics::Metrics;
use crate::occasional::Occasional;
use crate::proxy::{Proxy, Sites};
use crate::reload;
use crate::server::{Listener, Timeouts};
use crate::webhook::Webhook;

/// Of the bans and throttles that rules start, so many are logged in ten seconds. The audit trail has all.
const BANS_LOGGED: u32 = 20;

pub(crate) struct Running {
    pub gate: Arc<Gate>,
    /// Where this machine reaches those listeners.
    pub proxy: Option<SocketAddr>,
    pub admin: Option<SocketAddr>,
    terminate: Signal,
    interrupt: Signal,
}

impl Gate {
    /// Opens the store and the listeners that the policy names, and follows its `file`.
    pub(crate) async fn start(policy: Policy, file: Option<&Path>) -> anyhow::Result<Running> {
        ensure!(
            policy.has_listener(),
            "the policy names no listener: add a [proxy] table with an `upstream`, or an [api] table"
        );
        let (terminate, interrupt) =
            (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
        let watched = file
            .map(|file| signal(SignalKind::hangup()).map(|hangup| (file, hangup)))
            .transpose()?;
        if let Err(error) = rlimit::increase_nofile_limit(u64::MAX) {
            tracing::warn!("cannot raise the limit on open files: {error}");
        }
        let webhook = policy
            .webhook
            .as_ref()
            .map(Webhook::start)
            .transpose()
            .context("[webhook]")?
            .map(Arc::new);
        let told = webhook.clone();
        let by_rules = Occasional::allowing(BANS_LOGGED);
        let announce = move |entry: &AuditEntry| {
            match entry.by {
                Some(_) => tracing::info!("{}", printable(&deed(entry))),
                None if by_rules.is_due() => {
                    tracing::info!(target: "tidegate::bans", "{}", printable(&deed(entry)))
                }
                None => {}
            }
            told.iter().for_each(|webhook| webhook.send(entry));
        };
        let limiter = Limiter::builder(policy).on_change(announce).keep_traffic().open().await?;

        let gate = Arc::new(Self::new(limiter, webhook));
        let mut running = Running { gate, proxy: None, admin: None, terminate, interrupt };
        if let Err(error) = running.listen(watched).await {
            // Opening took the saved counters out of the state folder.
            running.gate.limiter.close().await?;
            return Err(error);
        }
        tracing::info!("ready; the store is {}", running.gate.limiter.policy().store.url);
        Ok(running)
    }
}

impl Running {
    async fn listen(&mut self, watched: Option<(&Path, Signal)>) -> anyhow::Result<()> {
        let gate = &self.gate;
        let (policy, servers) = (gate.limiter.policy(), &gate.servers);
        if let Some(settings) = &policy.proxy {
            let sites = Arc::new(Sites::prepare(settings)?);
            let tls = sites.acceptor()?;
            let scheme = if tls.is_some() { "https" } else { "http" };
            let listener = Listener::bind(settings.listen).context("[proxy]")?;
            tracing::info!(
                "proxy listening on {scheme}://{}, for {}",
                listener.address,
                settings.sites_in_words()
            );
            self.proxy = Some(Listen(listener.address).reachable());
            let timeouts = Timeouts {
                client: settings.client_timeout.duration(),
                idle: settings.idle_timeout.duration(),
            };
            servers.serve(listener, tls, timeouts, Proxy { gate: gate.clone(), sites });
        }
        if let Some(settings) = &policy.api {
            let listener = Listener::bind(settings.listen).context("[api]")?;
            tracing::info!("api listening on http://{}", listener.address);
            let api = Api::new(gate.clone(), listener.address);
            servers.serve(listener, None, Timeouts::default(), api);
        }
        if let Some(settings) = &policy.envoy {
            let listener = Listener::bind(settings.listen).context("[envoy]")?;
            tracing::info!("envoy listening on http://{}", listener.address);
            servers.serve(listener, None, Timeouts::default(), Envoy::new(gate.clone()).await);
        }
        if let Some(settings) = &policy.admin {
            let listener = Listener::bind(settings.listen).context("[admin]")?;
            let admin = Admin::new(gate.clone(), &policy, settings, listener.address)?;
            tracing::info!("admin listening on http://{}", listener.address);
            self.admin = Some(Listen(listener.address).reachable());
            servers.serve(listener, None, Timeouts::default(), admin);
        }
        if let Some(settings) = &policy.metrics {
            let listener = Listener::bind(settings.listen).context("[metrics]")?;
            tracing::info!("metrics listening on http://{}", listener.address);
            servers.serve(listener, None, Timeouts::default(), Metrics(gate.clone()));
        }
        Ok(watched.map_or(Ok(()), |(file, hangup)| reload::watch(gate.clone(), file, hangup))?)
    }

    /// Serves until SIGTERM or Ctrl-C. Each further signal skips a step of stopping.
    pub(crate) async fn until_stopped(mut self) -> anyhow::Result<()> {
        let terminated = self.next_signal().await;
        let shutdown = self.gate.limiter.policy().shutdown.clone();
        self.gate.draining.cancel();
        if terminated {
            tracing::info!("draining for {}, so that load balancers stop sending", shutdown.drain);
            tokio::select! {
                () = sleep(shutdown.drain.duration()) => {}
                _ = self.next_signal() => {}
            }
        }
        let gate = self.gate.clone();
        tokio::select! {
            finished = timeout(shutdown.grace.duration(), gate.servers.stop()) => if finished.is_err() {
                tracing::warn!("cutting the requests that are still open after {}", shutdown.grace);
            },
            _ = self.next_signal() => {}
        }
        let closed = gate.limiter.close().await;
        if let Some(webhook) = &gate.webhook {
            webhook.finish().await;
        }
        tracing::info!("stopped");
        Ok(closed?)
    }

    /// True for SIGTERM.
    async fn next_signal(&mut self) -> bool {
        tokio::select! {
            _ = self.terminate.recv() => true,
            _ = self.interrupt.recv() => false,
        }
    }
}
