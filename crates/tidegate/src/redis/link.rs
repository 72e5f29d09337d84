//! The connection to Redis, and its replacement when it fails.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use redis::aio::MultiplexedConnection;
use redis::io::tcp::TcpSettings;
use redis::{AsyncConnectionConfig, Client, IntoConnectionInfo, RedisError};
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::{Shared, sweeper};

/// How long connecting, or any call that no request waits for, may take.
pub(super) const PATIENCE: Duration = Duration::from_secs(2);
pub(super) const RETRY_PAUSE: Duration = Duration::from_millis(250);

pub(super) struct Link {
    client: Client,
    state: watch::Sender<State>,
    /// The last call was refused for want of memory. The connection stays, to go on sweeping.
    full: AtomicBool,
}

/// One connection.
#[derive(Clone)]
pub(super) struct Session {
    pub connection: MultiplexedConnection,
    failure: Arc<Failure>,
}

#[derive(Default)]
struct Failure {
    cause: std::sync::OnceLock<String>,
    happened: Notify,
}

enum State {
    /// Decisions wait, since a new connection usually comes at once.
    Connecting,
    Up(Session),
    /// Decisions do not wait.
    Down(String),
}

impl Link {
    pub(super) fn new(url: &str) -> Result<Self, String> {
        let address = url.into_connection_info().map_err(|_| "store.url must be redis://[USER:PASSWORD@]HOST[:PORT][/DB], with the password percent-encoded")?;
        let address = address.set_tcp_settings(TcpSettings::default().set_nodelay(true));
        let client = Client::open(address).map_err(|error| error.to_string())?;
        Ok(Self { client, full: false.into(), state: watch::Sender::new(State::Connecting) })
    }

    /// The connection, unless Redis is down or none comes by `deadline`.
    pub(super) async fn session(&self, deadline: Instant) -> Option<Session> {
        let mut states = self.state.subscribe();
        let settled = states.wait_for(|state| match state {
            State::Connecting => false,
            State::Up(session) => session.failure.cause.get().is_none(),
            State::Down(_) => true,
        });
        match &*timeout_at(deadline, settled).await.ok()?.ok()? {
            State::Up(session) => Some(session.clone()),
            _ => None,
        }
    }

    pub(super) async fn connect(&self) -> Result<MultiplexedConnection, String> {
        // Every call here has a deadline of its own.
        let config =
            AsyncConnectionConfig::new().set_connection_timeout(None).set_response_timeout(None);
        self.client
            .get_multiplexed_async_connection_with_config(&config)
            .await
            .map_err(|error| explain(&error))
    }

    pub(super) fn outage(&self) -> Option<String> {
        match &*self.state.borrow() {
            State::Down(cause) => Some(cause.clone()),
            _ => None,
        }
    }

    pub(super) fn is_full(&self) -> bool {
        self.full.load(Relaxed)
    }

    pub(super) fn set_full(&self, store: &str, full: bool) {
        if self.is_full() != full && self.full.swap(full, Relaxed) != full && full {
            tracing::warn!("{store} is out of memory, so this node counts in its own");
        }
    }

    /// The connection, if it is up and nothing has failed on it.
    pub(super) fn healthy_session(&self) -> Option<Session> {
        match &*self.state.borrow() {
            State::Up(session) if session.failure.cause.get().is_none() => Some(session.clone()),
            _ => None,
        }
    }

    fn went_down(&self, store: &str, cause: String) {
        if self.outage().as_ref() != Some(&cause) {
            tracing::warn!("cannot use {store}, so this node counts in its own memory: {cause}");
            self.state.send_replace(State::Down(cause));
        }
    }
}

impl Session {
    /// Has the connection replaced.
    pub(super) fn fail(&self, cause: String) {
        if self.failure.cause.set(cause).is_ok() {
            self.failure.happened.notify_one();
        }
    }
}

/// Keeps a connection, and sweeps through it, until the task is aborted.
pub(super) async fn keep_connected(shared: Arc<Shared>) {
    let Shared { link, name, .. } = &*shared;
    let mut grace = PATIENCE;
    loop {
        let attempt = timeout(PATIENCE, join(&shared));
        tokio::pin!(attempt);
        let connected = match timeout(grace, &mut attempt).await {
            Ok(connected) => connected,
            Err(_) => {
                if link.outage().is_none() {
                    link.went_down(name, NO_ANSWER.into());
                }
                attempt.await
            }
        };
        grace = shared.timeout;
        let session = match connected.unwrap_or_else(|_| Err(NO_ANSWER.into())) {
            Ok(connection) => Session { connection, failure: Arc::default() },
            Err(cause) => {
                link.went_down(name, cause);
                sleep(RETRY_PAUSE).await;
                continue;
            }
        };
        if let State::Down(_) = link.state.send_replace(State::Up(session.clone())) {
            tracing::info!("counting in {name} again");
        }
        let began = Instant::now();
        let cause = tokio::select! {
            cause = sweeper::keep_sweeping(&shared, session.connection.clone()) => cause,
            () = session.failure.happened.notified() => session.failure.cause.get().cloned().unwrap_or_default(),
        };
        if began.elapsed() < RETRY_PAUSE {
            link.went_down(name, cause);
            sleep(RETRY_PAUSE).await;
        } else {
            tracing::warn!("replacing the connection to {name}: {cause}");
            link.state.send_replace(State::Connecting);
        }
    }
}

pub(super) const NO_ANSWER: &str = "it does not answer in time";

pub(super) fn explain(error: &RedisError) -> String {
    match error.code() {
        Some("MOVED" | "CROSSSLOT" | "CLUSTERDOWN") => {
            "it is a node of a Redis Cluster, and redis:// is for a single server".into()
        }
        _ => error.to_string(),
    }
}

async fn join(shared: &Shared) -> Result<MultiplexedConnection, String> {
    let mut connection = shared.link.connect().await?;
    sweeper::join_fleet(shared, &mut connection).await.map_err(|error| explain(&error))?;
    Ok(connection)
}
