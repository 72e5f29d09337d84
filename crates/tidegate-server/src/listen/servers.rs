//! Starts and stops all the listeners of a process.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tidegate::supervise::supervise;
use tokio::task::JoinHandle;
use tokio::time::sleep;
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::accept::accept;
use super::connection::Server;
use super::handler::{ConnectionState, Handler};
use super::listener::Listener;
use super::proxy_protocol::MissingHeader;
use crate::capacity::{Capacity, Limits, Timeouts};
use crate::log_throttle::LogThrottle;

/// How many times the connections are checked within their shortest timeout.
const CHECKS_PER_TIMEOUT: u32 = 8;
const MAX_CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// How often the connections are checked while the gate stops.
const STOPPING_CHECK_INTERVAL: Duration = Duration::from_millis(100);
const CLOSING_CHECK_INTERVAL: Duration = Duration::from_millis(5);
const MAX_CLOSING_TIME: Duration = Duration::from_millis(500);

/// All the listeners and connections of a process.
#[derive(Default)]
pub(crate) struct Servers {
    tasks: TaskTracker,
    stopping: CancellationToken,
    capacities: Mutex<Vec<Arc<Capacity>>>,
    missing_proxy_header: Arc<MissingHeader>,
}

/// How one listener serves its connections.
pub(crate) struct ServeOptions {
    /// The listener's table in the policy, such as `proxy`.
    pub name: &'static str,
    pub limits: Limits,
    pub timeouts: Timeouts,
    pub tls: Option<TlsAcceptor>,
    /// Whether trusted proxies begin each connection with a PROXY header.
    pub proxy_protocol: bool,
}

impl ServeOptions {
    /// Returns the options for plain HTTP with the default timeouts.
    pub(crate) fn plain(name: &'static str, limits: Limits) -> Self {
        Self { name, limits, timeouts: Timeouts::default(), tls: None, proxy_protocol: false }
    }
}

impl Servers {
    /// Starts to accept connections on `listener`, and passes their requests to `handler`.
    pub(crate) fn serve<S: ConnectionState>(
        &self,
        listener: Listener,
        options: ServeOptions,
        handler: impl Handler<S>,
    ) {
        let ServeOptions { name, limits, timeouts, tls, proxy_protocol } = options;
        let capacity = Arc::new(Capacity::new(name, limits));
        self.capacities.lock().push(capacity.clone());

        let state = (capacity.clone(), self.stopping.clone());
        tokio::spawn(supervise("timeouts", state, move |(capacity, stopping)| {
            enforce_timeouts(capacity, timeouts, stopping)
        }));

        let handler = Arc::new(handler);
        let server = Arc::new(Server {
            handler,
            capacity,
            tls,
            proxy_protocol,
            timeouts,
            missing_header: self.missing_proxy_header.clone(),
            untrusted_header_log: LogThrottle::default(),
        });
        let state = (Arc::new(listener), server, self.tasks.clone());
        let accepting = supervise("listener", state, |(listener, server, tasks)| {
            accept(listener, server, tasks)
        });
        self.tasks.spawn(self.stopping.clone().run_until_cancelled_owned(accepting));
    }

    /// Returns the capacity of each listener.
    pub(crate) fn capacities(&self) -> Vec<Arc<Capacity>> {
        self.capacities.lock().clone()
    }

    /// Returns a warning for each thing that has lately kept clients from being served.
    pub(crate) fn warnings(&self) -> Vec<String> {
        let shortages = self.capacities().into_iter().flat_map(|capacity| capacity.warnings());
        shortages.chain(self.missing_proxy_header.warning()).collect()
    }

    /// Runs work that must go on if its client hangs up. Stopping waits for it.
    pub(crate) fn spawn<T: Send + 'static>(
        &self,
        work: impl Future<Output = T> + Send + 'static,
    ) -> JoinHandle<T> {
        self.tasks.spawn(work)
    }

    /// Closes whatever is still open, and waits a moment for it to end, so that its slots are freed
    /// and its lines are logged.
    pub(crate) async fn close_all(&self) {
        let deadline = Instant::now() + MAX_CLOSING_TIME;
        while self.capacities().iter().filter(|capacity| capacity.close_all()).count() > 0
            && Instant::now() < deadline
        {
            sleep(CLOSING_CHECK_INTERVAL).await;
        }
    }

    /// Stops accepting, and waits for the requests in flight.
    pub(crate) async fn stop(&self) {
        self.stopping.cancel();
        self.tasks.close();
        self.tasks.wait().await;
    }
}

/// Checks all of a listener's connections from time to time, so that none needs a timer of its own.
async fn enforce_timeouts(
    capacity: Arc<Capacity>,
    timeouts: Timeouts,
    stopping: CancellationToken,
) {
    let interval = MAX_CHECK_INTERVAL.min(timeouts.client.min(timeouts.idle) / CHECKS_PER_TIMEOUT);
    while stopping.run_until_cancelled(sleep(interval)).await.is_some() {
        capacity.enforce_timeouts(timeouts, false);
    }
    loop {
        capacity.enforce_timeouts(timeouts, true);
        sleep(STOPPING_CHECK_INTERVAL).await;
    }
}
