//! A running gate: its limiter, its listeners, and how it stops.

use std::net::{IpAddr, SocketAddr};
use std::path::Path;
use std::sync::atomic::AtomicU64;

use std::sync::{Arc, OnceLock};

use anyhow::{Context, ensure};
use http::HeaderMap;
use parking_lot::Mutex;
use tidegate::{AuditEntry, Health, Limiter, Policy, Verdict};
use tidegate_core::policy::Listen;
use tidegate_core::request::printable;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

use crate::admin::Admin;
use crate::api::Api;
use crate::commands::wording::deed;
use crate::envoy::Envoy;
use crate::metrics::Metrics;
use crate::occasional::Occasional;
use crate::proxy::{Proxy, Sites};
use crate::reload;
use crate::reply::Fault;
use crate::server::{Listener, Servers, Timeouts};
use crate::webhook::Webhook;

/// Of the bans and throttles that rules start, so many are logged in ten seconds. The audit trail has all.
const BANS_LOGGED: u32 = 20;

/// What every listener shares.
pub(crate) struct Gate {
    pub limiter: Limiter,
    pub started: Instant,
    pub servers: Servers,
    /// Why the policy file is not wholly in force.
    pub reload_trouble: Mutex<Option<String>>,
    /// How many changed policy files have loaded, and how many have not.
    pub reloads: [AtomicU64; 2],
    shadow_reports: Occasional,
    rejections: Occasional,
    webhook: Option<Arc<Webhook>>,
    pub draining: CancellationToken,
    ignored_forwarding: OnceLock<String>,
}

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
        let policy = limiter.policy();
        let servers = Servers::default();
        let gate = Arc::new(Self {
            limiter,
            started: Instant::now(),
            reload_trouble: Mutex::default(),
            reloads: Default::default(),
            shadow_reports: Occasional::default(),
            rejections: Occasional::default(),
            servers: servers.clone(),
            webhook,
            draining: CancellationToken::new(),
            ignored_forwarding: OnceLock::new(),
        });
        let (mut proxy_address, mut admin_address) = (None, None);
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
            proxy_address = Some(Listen(listener.address).reachable());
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
            admin_address = Some(Listen(listener.address).reachable());
            servers.serve(listener, None, Timeouts::default(), admin);
        }
        if let Some(settings) = &policy.metrics {
            let listener = Listener::bind(settings.listen).context("[metrics]")?;
            tracing::info!("metrics listening on http://{}", listener.address);
            servers.serve(listener, None, Timeouts::default(), Metrics(gate.clone()));
        }
        watched.map_or(Ok(()), |(file, hangup)| reload::watch(gate.clone(), file, hangup))?;
        tracing::info!("ready; the store is {}", policy.store.url);
        Ok(Running { gate, proxy: proxy_address, admin: admin_address, terminate, interrupt })
    }

    pub(crate) fn is_draining(&self) -> bool {
        self.draining.is_cancelled()
    }

    /// What the operator should know of, from the traffic so far.
    pub(crate) fn warnings(&self, health: &Health) -> Vec<String> {
        let Health { evicted, overflowed, .. } = health;
        let lost = self.webhook.as_ref().map_or(0, |webhook| webhook.lost());
        let warnings = [
            self.reload_trouble.lock().clone(),
            self.ignored_forwarding.get().cloned(),
            (evicted + overflowed > 0).then(|| format!("the memory store has been at its cap ({evicted} counters evicted, {overflowed} charges shared): raise store.max_memory")),
            health.too_many_bans.then(|| "a rule has started as many bans as it may; it still refuses".into()),
            (lost > 0).then(|| format!("{lost} webhooks could not be delivered")),
        ];
        warnings.into_iter().flatten().collect()
    }

    pub(crate) fn notice_shadows(&self, verdict: &Verdict) {
        if let Some(rule) = verdict.shadow_refused().next().filter(|_| self.shadow_reports.is_due())
        {
            tracing::info!(target: "tidegate::refusals", rule, "a shadow rule would have refused a request");
        }
    }

    /// The proxy may show its operator nothing but a refusal.
    pub(crate) fn notice_rejected_proxy(&self, peer: IpAddr, fault: &Fault) {
        if self.rejections.is_due() {
            tracing::warn!("turned away a call from {peer}: {}", fault.cause);
        }
    }

    /// Behind a load balancer that is not trusted, all clients look like one. Says so, once.
    pub(crate) fn notice_untrusted(&self, policy: &Policy, peer: IpAddr, headers: &HeaderMap) {
        let clients = &policy.clients;
        let is_local = match peer {
            IpAddr::V4(peer) => peer.is_private() || peer.is_loopback(),
            IpAddr::V6(peer) => peer.is_unique_local() || peer.is_loopback(),
        };
        if self.ignored_forwarding.get().is_some()
            || !(is_local || clients.trusted_proxies.is_empty())
        {
            return;
        }
        let names = [clients.header.as_str(), "x-forwarded-for", "x-real-ip", "forwarded"];
        if let Some(name) = names.into_iter().find(|name| headers.contains_key(*name)) {
            self.ignored_forwarding.get_or_init(|| {
                let warning = format!(
                    "forwarded headers are being ignored: {peer} sent {name}, and is not a trusted proxy. \
                     If it is your load balancer, all its clients share one count: set \
                     trusted_proxies = [\"{peer}\"] under [clients], or pass --trusted-proxies {peer}"
                );
                tracing::warn!("{warning}");
                warning
            });
        }
    }
}

impl Running {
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
        gate.limiter.close().await?;
        if let Some(webhook) = &gate.webhook {
            webhook.finish().await;
        }
        tracing::info!("stopped");
        Ok(())
    }

    /// True for SIGTERM.
    async fn next_signal(&mut self) -> bool {
        tokio::select! {
            _ = self.terminate.recv() => true,
            _ = self.interrupt.recv() => false,
        }
    }
}
