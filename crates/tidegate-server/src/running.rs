//! How a gate starts and stops.

use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;

use tidegate::{AuditEntry, Limiter};
use tidegate_core::request::printable;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::time::{sleep, timeout};

use crate::access_log::{self, AccessLog};
use crate::admin::Admin;
use crate::api::Api;
use crate::capacity::{ListenerLimits, Timeouts};
use crate::config::{Config, Listen, ServerSettings};
use crate::envoy::Envoy;
use crate::gate::Gate;
use crate::listen::{Listener, ServeOptions};
use crate::local::{LocalSite, SimulatedClients, SiteHandler};
use crate::log_throttle::LogThrottle;
use crate::metrics::Metrics;
use crate::proxy::{Proxy, Sites};
use crate::reload;
use crate::start_error::StartError;
use crate::tls::Certificates;
use crate::webhook::Webhook;
use crate::wording::describe_change;

/// How many bans and throttles by rules are logged in ten seconds. The audit trail has them all.
const MAX_BANS_LOGGED: u32 = 20;

/// What a gate needs from the program that runs it, apart from its policy.
#[derive(Clone, Copy, Debug)]
pub struct StartOptions<'a> {
    /// The file that the policy came from. The gate reloads it when it changes, and on SIGHUP.
    pub policy_file: Option<&'a Path>,
    /// Returns how many log lines could not be written, for the metrics and the warnings.
    pub lost_log_lines: fn() -> u64,
}

/// A gate whose store and listeners are open.
pub struct RunningGate {
    gate: Arc<Gate>,
    proxy: Option<SocketAddr>,
    admin: Option<SocketAddr>,
    terminate: Signal,
    interrupt: Signal,
}

#[derive(PartialEq)]
enum StopSignal {
    Terminate,
    Interrupt,
}

/// Checks the certificates, the keys and the access log that `server` names for the proxy, without
/// using the network. Returns a warning for each certificate that expires soon.
pub fn check_proxy_files(server: &ServerSettings) -> Result<Vec<String>, StartError> {
    let certificates = Certificates::default();
    if let Some(settings) = &server.proxy {
        Sites::prepare(settings, &certificates)?;
        settings.access_log.as_deref().map(access_log::check_folder).transpose()?;
    }
    Ok(certificates.warnings())
}

impl RunningGate {
    /// Opens the store and the listeners that `config` names, and starts to serve.
    ///
    /// This also takes over SIGTERM and SIGINT, ignores SIGUSR1, and raises the process's limit on open files.
    pub async fn start(config: Config, options: StartOptions<'_>) -> Result<Self, StartError> {
        let Config { mut policy, server } = config;
        if !server.has_listener() {
            return Err(StartError::NoListener);
        }
        let terminate = signal(SignalKind::terminate())?;
        let interrupt = signal(SignalKind::interrupt())?;
        // Scripts that rotate logs often send this, and by default it would end the process.
        drop(signal(SignalKind::user_defined1())?);
        let watched = match options.policy_file {
            Some(file) => Some((file, signal(SignalKind::hangup())?)),
            None => None,
        };
        if let Err(error) = rlimit::increase_nofile_limit(u64::MAX) {
            tracing::warn!("cannot raise the limit on open files: {error}");
        }
        let start_webhook = |settings| Webhook::start(settings, &policy.store);
        let webhook = server.webhook.as_ref().map(start_webhook).transpose()?.map(Arc::new);
        let log_file = server.proxy.as_ref().and_then(|proxy| proxy.access_log.as_deref());
        let access_log = log_file.map(AccessLog::start).transpose()?;
        // Operators can store bans and overrides through the admin API.
        policy.store.needs_state_dir |= server.admin.is_some();
        let limiter = Limiter::builder(policy)
            .on_change(audit_callback(webhook.clone()))
            .keep_traffic()
            .open()
            .await?;

        let gate =
            Arc::new(Gate::new(limiter, server, webhook, access_log, options.lost_log_lines));
        let mut running = Self { gate, proxy: None, admin: None, terminate, interrupt };
        if let Err(error) = running.listen(watched).await {
            // Opening the limiter left only the durable counters in the state folder. Put the others back.
            running.gate.limiter.close().await?;
            return Err(error);
        }
        tracing::info!("ready; the store is {}", running.gate.limiter.policy().store.url);
        Ok(running)
    }

    /// Returns the address at which this machine reaches the proxy, if the policy has one.
    pub fn proxy_address(&self) -> Option<SocketAddr> {
        self.proxy
    }

    /// Returns the address at which this machine reaches the admin API, if the policy has one.
    pub fn admin_address(&self) -> Option<SocketAddr> {
        self.admin
    }

    /// Serves `site` on `listener` until the gate stops. No rules apply on that listener.
    pub fn serve_site(&self, listener: Listener, site: impl LocalSite) {
        let limits = ListenerLimits::of_process(&self.gate.settings.load()).proxy;
        self.gate.servers.serve(listener, ServeOptions::plain("site", limits), SiteHandler(site));
    }

    /// Serves the proxy on `listener` too, where each request names its own client address in
    /// `header`. Anyone who can reach the listener can pose as any client, so keep it on loopback.
    pub fn serve_simulated_clients(
        &self,
        listener: Listener,
        header: &'static str,
    ) -> Result<(), StartError> {
        let server = self.gate.settings.load();
        let settings = server.proxy.as_ref().ok_or(StartError::NoProxy)?;
        let sites = Arc::new(Sites::prepare(settings, &self.gate.certificates)?);
        let proxy = Proxy::new(self.gate.clone(), sites);
        let options = ServeOptions::plain("simulated", ListenerLimits::of_process(&server).proxy);
        self.gate.servers.serve(listener, options, SimulatedClients { proxy, header });
        Ok(())
    }

    /// Runs `task` in the background, and cancels it when the gate starts to shut down.
    pub fn spawn_until_draining(&self, task: impl Future<Output = ()> + Send + 'static) {
        tokio::spawn(self.gate.draining.clone().run_until_cancelled_owned(task));
    }

    /// Opens each listener of the policy, and starts to watch the policy file.
    async fn listen(&mut self, watched: Option<(&Path, Signal)>) -> Result<(), StartError> {
        let gate = &self.gate;
        let policy = gate.limiter.policy();
        let server = gate.settings.load_full();
        let servers = &gate.servers;
        let limits = ListenerLimits::of_process(&server);
        if let Some(settings) = &server.proxy {
            let sites = Arc::new(Sites::prepare(settings, &gate.certificates)?);
            for warning in gate.certificates.warnings() {
                tracing::warn!("{warning}");
            }
            let tls = sites.acceptor()?;
            let scheme = if tls.is_some() { "https" } else { "http" };
            let listener = bind("proxy", settings.listen)?;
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
            let proxy_protocol = settings.proxy_protocol;
            let options =
                ServeOptions { name: "proxy", limits: limits.proxy, timeouts, tls, proxy_protocol };
            servers.serve(listener, options, Proxy::new(gate.clone(), sites));
        }
        if let Some(settings) = &server.api {
            let listener = bind("api", settings.listen)?;
            tracing::info!("api listening on http://{}", listener.address);
            let api = Api::new(gate.clone(), listener.address);
            servers.serve(listener, ServeOptions::plain("api", limits.decisions), api);
        }
        if let Some(settings) = &server.envoy {
            let listener = bind("envoy", settings.listen)?;
            tracing::info!("envoy listening on http://{}", listener.address);
            servers.serve(
                listener,
                ServeOptions::plain("envoy", limits.decisions),
                Envoy::new(gate.clone()).await,
            );
        }
        if let Some(settings) = &server.admin {
            let listener = bind("admin", settings.listen)?;
            let admin = Admin::new(gate.clone(), &policy, settings, listener.address)?;
            tracing::info!("admin listening on http://{}", listener.address);
            self.admin = Some(Listen(listener.address).reachable());
            servers.serve(listener, ServeOptions::plain("admin", limits.operators), admin);
        }
        if let Some(settings) = &server.metrics {
            let listener = bind("metrics", settings.listen)?;
            tracing::info!("metrics listening on http://{}", listener.address);
            servers.serve(
                listener,
                ServeOptions::plain("metrics", limits.operators),
                Metrics(gate.clone()),
            );
        }
        if let Some((file, hangup)) = watched {
            reload::watch(gate.clone(), file, hangup)?;
        }
        Ok(())
    }

    /// Serves until SIGTERM or Ctrl-C, then drains, finishes open requests and closes the store.
    /// Each further signal skips one of the waits.
    pub async fn until_stopped(mut self) -> Result<(), tidegate::Error> {
        let terminated = self.next_signal().await == StopSignal::Terminate;
        let shutdown = self.gate.settings.load().shutdown.clone();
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
        gate.servers.close_all().await;
        let closed = gate.limiter.close().await;
        if let Some(webhook) = &gate.webhook {
            webhook.finish().await;
        }
        if let Some(access_log) = &gate.access_log {
            access_log.flush();
        }
        tracing::info!("stopped");
        closed
    }

    async fn next_signal(&mut self) -> StopSignal {
        tokio::select! {
            _ = self.terminate.recv() => StopSignal::Terminate,
            _ = self.interrupt.recv() => StopSignal::Interrupt,
        }
    }
}

fn bind(table: &'static str, address: Listen) -> Result<Listener, StartError> {
    Listener::bind(address).map_err(|source| StartError::Bind { table, source })
}

/// Returns the callback that logs each audit entry and passes it to the webhook.
fn audit_callback(webhook: Option<Arc<Webhook>>) -> impl Fn(&AuditEntry) + Send + Sync {
    let rule_log = LogThrottle::new(MAX_BANS_LOGGED);
    move |entry| {
        if entry.by.is_some() {
            tracing::info!("{}", printable(&describe_change(entry)));
        } else if rule_log.should_log() {
            tracing::info!(target: "tidegate::bans", "{}", printable(&describe_change(entry)));
        }
        if let Some(webhook) = &webhook {
            webhook.send(entry);
        }
    }
}
