//! What the listeners of a gate share, and what it tells its operator.

use std::net::IpAddr;
use std::sync::atomic::AtomicU64;

use std::sync::{Arc, OnceLock};

use http::HeaderMap;
use parking_lot::Mutex;
use tidegate::{Health, Limiter, Policy, Verdict};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use crate::occasional::Occasional;
use crate::replay::counted;
use crate::reply::Fault;
use crate::server::Servers;
use crate::webhook::Webhook;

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
    pub webhook: Option<Arc<Webhook>>,
    pub draining: CancellationToken,
    /// The first public and the first private peer whose forwarded headers were ignored.
    ignored_forwarding: [OnceLock<(IpAddr, String)>; 2],
}

impl Gate {
    pub(crate) fn new(limiter: Limiter, webhook: Option<Arc<Webhook>>) -> Self {
        Self {
            limiter,
            started: Instant::now(),
            servers: Servers::default(),
            reload_trouble: Mutex::default(),
            reloads: Default::default(),
            shadow_reports: Occasional::default(),
            rejections: Occasional::default(),
            webhook,
            draining: CancellationToken::new(),
            ignored_forwarding: Default::default(),
        }
    }

    pub(crate) fn is_draining(&self) -> bool {
        self.draining.is_cancelled()
    }

    /// What the operator should know of, from the traffic so far.
    pub(crate) fn warnings(&self, health: &Health) -> Vec<String> {
        let Health { evicted, overflowed, .. } = health;
        let lost = self.webhook.as_ref().map_or(0, |webhook| webhook.lost());
        let policy = self.limiter.policy();
        let ignored = self
            .ignored_forwarding
            .iter()
            .filter_map(OnceLock::get)
            .rfind(|(peer, _)| !policy.clients.trusted_proxies.contains(*peer));
        let lost_lines = crate::logging::lost_lines();
        let restarts = health.task_restarts.iter().map(|(task, count)| format!("the background task {task:?} has panicked and been started again, {}: the log says why", counted(*count, "time")));
        let warnings = [
health.unreadable_address.as_ref().map(|entry| format!(
    "a trusted proxy gave \"{entry}\" as the client, which is no address, so such clients all count as that proxy: \
     check what the proxy writes in {}", policy.clients.header)),
(lost_lines > 0).then(|| format!("{} of the log could not be written: its disk is full, its pipe is closed, or nothing reads that pipe", counted(lost_lines, "line"))),
            self.reload_trouble.lock().clone(),
            ignored.map(|(_, warning)| warning.clone()),
            (evicted + overflowed > 0).then(|| format!("the memory store has been at its cap ({evicted} counters evicted, {overflowed} charges shared): raise store.max_memory")),
            health.too_many_bans.then(|| "a rule has started as many bans as it may; it still refuses".into()),
            (lost > 0).then(|| format!("{lost} webhooks could not be delivered")),
        ];
        warnings.into_iter().flatten().chain(restarts).collect()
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
        let noticed = &self.ignored_forwarding[usize::from(is_local)];
        if noticed.get().is_some() || !(is_local || clients.trusted_proxies.is_empty()) {
            return;
        }
        let names = [clients.header.as_str(), "x-forwarded-for", "x-real-ip", "forwarded"];
        if let Some(name) = names.into_iter().find(|name| headers.contains_key(*name)) {
            noticed.get_or_init(|| {
    // Any client can send the header, and must not get its own address advised.
    let remedy = match is_local {
        true => format!("set trusted_proxies = [\"{peer}\"] under [clients], or pass --trusted-proxies {peer}"),
        false => "put the ranges that its provider publishes in trusted_proxies, under [clients]".into(),
    };
    let warning = format!(
        "forwarded headers are being ignored: {peer} sent {name}, and is not a trusted proxy. \
                     If it is your load balancer, all its clients share one count: {remedy}"
    );
    tracing::warn!("{warning}");
    (peer, warning)
});
        }
    }
}
