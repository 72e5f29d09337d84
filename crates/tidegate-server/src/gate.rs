//! What the listeners of a gate share, and what it tells its operator.

use std::net::IpAddr;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, OnceLock};

use arc_swap::ArcSwap;
use http::HeaderMap;
use parking_lot::Mutex;
use tidegate::{Health, Limiter, Policy, Verdict};
use tidegate_core::wording::counted;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use crate::access_log::AccessLog;
use crate::config::ServerSettings;
use crate::http_error::HttpError;
use crate::listen::Servers;
use crate::log_throttle::LogThrottle;
use crate::tls::Certificates;
use crate::webhook::Webhook;

/// The state that all the listeners of one gate share.
pub(crate) struct Gate {
    pub limiter: Limiter,
    /// The server's tables of the policy file, as last reloaded.
    pub settings: ArcSwap<ServerSettings>,
    pub started: Instant,
    pub servers: Servers,
    pub certificates: Certificates,
    /// Why some or all of the policy file has not been applied.
    pub reload_problem: Mutex<Option<String>>,
    pub successful_reloads: AtomicU64,
    pub failed_reloads: AtomicU64,
    pub webhook: Option<Arc<Webhook>>,
    pub access_log: Option<Arc<AccessLog>>,
    /// Cancelled when the gate starts to shut down.
    pub draining: CancellationToken,
    /// Returns how many log lines could not be written.
    pub lost_log_lines: fn() -> u64,
    shadow_refusal_log: LogThrottle,
    rejected_proxy_log: LogThrottle,
    untrusted_public_peer: OnceLock<UntrustedPeer>,
    untrusted_private_peer: OnceLock<UntrustedPeer>,
}

/// The first peer whose forwarding headers were ignored because it is not a trusted proxy.
struct UntrustedPeer {
    address: IpAddr,
    warning: String,
}

impl Gate {
    pub(crate) fn new(
        limiter: Limiter,
        settings: ServerSettings,
        webhook: Option<Arc<Webhook>>,
        access_log: Option<Arc<AccessLog>>,
        lost_log_lines: fn() -> u64,
    ) -> Self {
        Self {
            limiter,
            settings: ArcSwap::from_pointee(settings),
            started: Instant::now(),
            servers: Servers::default(),
            certificates: Certificates::default(),
            reload_problem: Mutex::default(),
            successful_reloads: AtomicU64::new(0),
            failed_reloads: AtomicU64::new(0),
            webhook,
            access_log,
            draining: CancellationToken::new(),
            lost_log_lines,
            shadow_refusal_log: LogThrottle::default(),
            rejected_proxy_log: LogThrottle::default(),
            untrusted_public_peer: OnceLock::new(),
            untrusted_private_peer: OnceLock::new(),
        }
    }

    pub(crate) fn is_draining(&self) -> bool {
        self.draining.is_cancelled()
    }

    /// Returns warnings for the operator about what has gone wrong since the gate started.
    pub(crate) fn warnings(&self, health: &Health) -> Vec<String> {
        let policy = self.limiter.policy();
        let mut warnings = Vec::new();
        if let Some(entry) = &health.unreadable_address {
            warnings.push(format!(
                "a trusted proxy gave \"{entry}\" as the client, which is no address, so such \
                 clients all count as that proxy: check what the proxy writes in {}",
                policy.clients.header
            ));
        }
        let lost_lines = (self.lost_log_lines)();
        if lost_lines > 0 {
            warnings.push(format!(
                "{} of the log could not be written: its disk is full, its pipe is closed, or \
                 nothing reads that pipe",
                counted(lost_lines, "line")
            ));
        }
        warnings.extend(self.reload_problem.lock().clone());
        warnings.extend(self.access_log.iter().flat_map(|log| log.warnings()));
        warnings.extend(self.certificates.warnings());
        warnings.extend(self.servers.warnings());
        let still_untrusted = [&self.untrusted_private_peer, &self.untrusted_public_peer]
            .into_iter()
            .filter_map(OnceLock::get)
            .find(|peer| !policy.clients.trusted_proxies.contains(peer.address));
        if let Some(peer) = still_untrusted {
            warnings.push(peer.warning.clone());
        }
        let Health { evicted, overflowed, .. } = health;
        if evicted + overflowed > 0 {
            warnings.push(format!(
                "the memory store has been at its cap ({evicted} counters evicted, {overflowed} \
                 charges shared): raise store.max_memory"
            ));
        }
        if health.lost_shards > 0 {
            warnings.push(format!(
                "Redis has lost a shard's counters {} since this node started, and their clients \
                 started afresh: the log says when",
                counted(health.lost_shards, "time")
            ));
        }
        if health.lost_local_hits > 0 {
            warnings.push(format!(
                "{} from an outage could not be kept for Redis: raise store.max_memory",
                counted(health.lost_local_hits, "hit")
            ));
        }
        warnings.extend(health.disk_trouble.iter().chain(&health.damaged_state).cloned());
        if health.clock_jumps > 0 {
            warnings.push(format!(
                "a clock has jumped {} since this node started: the log says which, and how far",
                counted(health.clock_jumps, "time")
            ));
        }
        if health.too_many_bans {
            warnings.push("a rule has started as many bans as it may; it still refuses".into());
        }
        let lost_webhooks = self.webhook.as_ref().map_or(0, |webhook| webhook.lost());
        if lost_webhooks > 0 {
            warnings.push(format!("{lost_webhooks} webhooks could not be delivered"));
        }
        for (task, count) in &health.task_restarts {
            warnings.push(format!(
                "the background task {task:?} has panicked and been started again, {}: the log \
                 says why",
                counted(*count, "time")
            ));
        }
        warnings
    }

    /// Logs that a shadow rule would have refused this request, if one would have.
    pub(crate) fn log_shadow_refusal(&self, verdict: &Verdict) {
        if let Some(rule) = verdict.shadow_refused().next()
            && self.shadow_refusal_log.should_log()
        {
            tracing::info!(target: "tidegate::refusals", rule, "a shadow rule would have refused a request");
        }
    }

    /// Logs why a front proxy's call was rejected, since that proxy may not show the reason.
    pub(crate) fn log_rejected_proxy(&self, peer: IpAddr, error: &HttpError) {
        if self.rejected_proxy_log.should_log() {
            tracing::warn!("turned away a call from {peer}: {}", error.message);
        }
    }

    /// Warns once if an untrusted `peer` sends forwarding headers. It may be a load balancer that
    /// is missing from `trusted_proxies`, in which case all its clients share one counter.
    pub(crate) fn warn_of_untrusted_peer(
        &self,
        policy: &Policy,
        peer: IpAddr,
        headers: &HeaderMap,
    ) {
        let clients = &policy.clients;
        let is_private = match peer {
            IpAddr::V4(peer) => peer.is_private() || peer.is_loopback(),
            IpAddr::V6(peer) => peer.is_unique_local() || peer.is_loopback(),
        };
        let first =
            if is_private { &self.untrusted_private_peer } else { &self.untrusted_public_peer };
        if first.get().is_some() || !(is_private || clients.trusted_proxies.is_empty()) {
            return;
        }
        let names = [clients.header.as_str(), "x-forwarded-for", "x-real-ip", "forwarded"];
        let Some(name) = names.into_iter().find(|name| headers.contains_key(*name)) else { return };
        first.get_or_init(|| {
            // Any client can send the header, so never advise trusting a public address.
            let remedy = if is_private {
                format!(
                    "set trusted_proxies = [\"{peer}\"] under [clients], or pass \
                     --trusted-proxies {peer}"
                )
            } else {
                "put the ranges that its provider publishes in trusted_proxies, under [clients]"
                    .into()
            };
            let warning = format!(
                "forwarded headers are being ignored: {peer} sent {name}, and is not a trusted \
                 proxy. If it is your load balancer, all its clients share one count: {remedy}"
            );
            tracing::warn!("{warning}");
            UntrustedPeer { address: peer, warning }
        });
    }
}
