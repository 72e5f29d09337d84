//! The connection to one primary, and its replacement when it fails.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;
use redis::aio::MultiplexedConnection;
use tidegate_core::policy::{Server, Topology};
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::connector::{
    Connector, LONG_TIMEOUT, RETRY_PAUSE, info_and_setting, info_field, within,
};
use super::failure::RedisFailure;
use super::key_limits::KeyLimits;
use super::sentinel::Sentinels;
use super::time::StoreTime;
use crate::clock::Clock;
use crate::supervise::supervise;

/// How often a connection is tried, so that a dead one is found before a request needs it.
const PING: Duration = Duration::from_secs(1);
/// How often it is tried where Redis closes idle connections within seconds, or sentinels may move the primary.
const QUICK_PING: Duration = Duration::from_millis(300);
/// How long an error of the server's own is reported after it was last seen.
const TROUBLE_SHOWN: Duration = Duration::from_secs(3);

pub(super) struct Link {
    /// What to call it in messages.
    pub name: String,
    /// Each server has its own clock.
    pub time: StoreTime,
    connector: Arc<Connector>,
    target: Target,
    state: watch::Sender<State>,
    /// An error such as `OOM`. The connection is sound, and stays.
    trouble: Mutex<Option<(RedisFailure, Instant)>>,
    pub key_limits: KeyLimits,
    retired: Notify,
}

pub(super) enum Target {
    Fixed(Server),
    Elected(Sentinels),
}

/// One connection.
#[derive(Clone)]
pub(super) struct Session {
    pub connection: MultiplexedConnection,
    failure: Arc<(OnceLock<RedisFailure>, Notify)>,
}

enum State {
    /// Calls wait, since a new connection usually comes at once.
    Connecting,
    Up(Session),
    /// Calls do not wait.
    Down(RedisFailure),
}

impl Link {
    /// It keeps a connection until it is retired. Calls wait for a replacement for `grace`.
    pub(super) fn start(
        name: String,
        target: Target,
        connector: Arc<Connector>,
        clock: Clock,
        grace: Duration,
    ) -> Arc<Self> {
        let (state, time) = (watch::Sender::new(State::Connecting), StoreTime::new(&name, clock));
        let link = Arc::new(Self {
            name,
            time,
            connector,
            target,
            state,
            trouble: Mutex::default(),
            key_limits: KeyLimits::default(),
            retired: Notify::new(),
        });
        let kept = link.clone();
        tokio::spawn(async move {
            tokio::select! {
                () = supervise("Redis connection", &*kept, |link| link.keep_connected(grace)) => {}
                () = kept.retired.notified() => drop(kept.state.send_replace(State::Down(RedisFailure::Retired))),
            }
        });
        link
    }

    pub(super) fn retire(&self) {
        self.retired.notify_one();
    }

    /// The connection, if it is up and nothing has failed on it.
    pub(super) fn healthy_session(&self) -> Option<Session> {
        self.state.borrow().session().cloned()
    }

    /// The connection, unless the server is down or none comes by `deadline`.
    pub(super) async fn session(&self, deadline: Instant) -> Result<Session, RedisFailure> {
        let mut states = self.state.subscribe();
        let settled =
            states.wait_for(|state| state.session().is_some() || matches!(state, State::Down(_)));
        match timeout_at(deadline, settled).await.ok().and_then(Result::ok).as_deref() {
            Some(State::Up(session)) => Ok(session.clone()),
            Some(State::Down(cause)) => Err(cause.clone()),
            _ => Err(RedisFailure::Timeout),
        }
    }

    /// A connection of the caller's own.
    pub(super) async fn connect(&self) -> Result<MultiplexedConnection, RedisFailure> {
        self.connector.connect(&self.server().await?).await
    }

    pub(super) fn is_down(&self) -> bool {
        matches!(*self.state.borrow(), State::Down(_))
    }

    pub(super) fn outage(&self) -> Option<RedisFailure> {
        match &*self.state.borrow() {
            State::Down(cause) => Some(cause.clone()),
            _ => self
                .trouble
                .lock()
                .as_ref()
                .filter(|(_, seen)| seen.elapsed() < TROUBLE_SHOWN)
                .map(|(cause, _)| cause.clone()),
        }
    }

    /// The failure that says that a newer Tidegate has written there, if one has.
    pub(super) fn newer_format(&self) -> Option<RedisFailure> {
        match &*self.trouble.lock() {
            Some((cause @ RedisFailure::NewerFormat(_), seen))
                if seen.elapsed() < TROUBLE_SHOWN =>
            {
                Some(cause.clone())
            }
            _ => None,
        }
    }

    pub(super) fn note_trouble(&self, cause: &RedisFailure) {
        if self
            .trouble
            .lock()
            .replace((cause.clone(), Instant::now()))
            .is_none_or(|(_, seen)| seen.elapsed() >= TROUBLE_SHOWN)
        {
            tracing::warn!("{} refuses calls, so on_outage applies: {cause}", self.name);
        }
    }

    async fn keep_connected(&self, usual_grace: Duration) {
        let mut grace = LONG_TIMEOUT;
        loop {
            let attempt = self.handshake();
            tokio::pin!(attempt);
            let connected =
                match timeout(std::mem::replace(&mut grace, usual_grace), &mut attempt).await {
                    Ok(connected) => connected,
                    Err(_) => {
                        if !self.is_down() {
                            self.went_down(RedisFailure::Timeout);
                        }
                        attempt.await
                    }
                };
            let began = Instant::now();
            let cause = match connected {
                Ok((connection, server, ping)) => {
                    self.serve(Session { connection, failure: Arc::default() }, &server, ping).await
                }
                Err(cause) => cause,
            };
            if began.elapsed() >= RETRY_PAUSE {
                tracing::warn!("replacing the connection to {}: {cause}", self.name);
                self.state.send_replace(State::Connecting);
                continue;
            }
            self.went_down(cause);
            if let Target::Elected(sentinels) = &self.target {
                sentinels.ask_another(&self.connector).await;
            }
            sleep(RETRY_PAUSE).await;
        }
    }

    /// Connects, checks what the server is, and learns its time and how often to ping it.
    async fn handshake(&self) -> Result<(MultiplexedConnection, Server, Duration), RedisFailure> {
        let server = self.server().await?;
        let mut connection = self.connector.connect(&server).await?;
        self.ping(&mut connection).await?;
        // If the server will not say, the first real call tells.
        let (info, idle) = info_and_setting(&mut connection, "timeout", LONG_TIMEOUT).await;
        match (
            info_field(&info, "cluster_enabled"),
            info_field(&info, "role"),
            &self.connector.url.topology,
        ) {
            (_, _, Topology::Cluster) => {}
            ("1", ..) => {
                return Err(RedisFailure::IsClusterNode);
            }
            (_, "slave", _) => return Err(RedisFailure::IsReplica(server)),
            _ => {}
        }
        self.key_limits.note_new_connection();
        self.probe(&mut connection).await?;
        let closes_soon = idle.parse().is_ok_and(|seconds: u64| (1..=3).contains(&seconds));
        Ok((
            connection,
            server,
            if closes_soon || matches!(self.target, Target::Elected(_)) {
                QUICK_PING
            } else {
                PING
            },
        ))
    }

    /// A cluster's calls keep to one shard in any case.
    async fn probe(&self, connection: &mut MultiplexedConnection) -> Result<(), RedisFailure> {
        if self.connector.url.topology == Topology::Cluster {
            return Ok(());
        }
        self.key_limits.probe(connection, &self.connector.prefix).await
    }

    /// Offers the session to calls until it fails, and returns why.
    async fn serve(&self, session: Session, server: &Server, every: Duration) -> RedisFailure {
        if let State::Down(_) = self.state.send_replace(State::Up(session.clone())) {
            tracing::info!("counting in {} again", self.name);
        }
        let mut connection = session.connection.clone();
        let watch = async {
            loop {
                sleep(every).await;
                if let Err(cause) = self.ping(&mut connection).await {
                    return cause;
                }
                if let Err(cause) = self.probe(&mut connection).await {
                    return cause;
                }
                self.key_limits.forget_mended();
                // Without sentinels to ask, the primary is still the primary.
                if let Some(elected) = self.server().await.ok().filter(|elected| elected != server)
                {
                    return RedisFailure::PrimaryMoved(elected);
                }
            }
        };
        tokio::select! {
            cause = watch => cause,
            () = session.failure.1.notified() => session.failure.0.get().cloned().unwrap_or(RedisFailure::Timeout),
        }
    }

    async fn ping(&self, connection: &mut MultiplexedConnection) -> Result<(), RedisFailure> {
        let asked = Instant::now();
        let (seconds, micros): (u64, u64) =
            within(LONG_TIMEOUT, redis::cmd("TIME").query_async(connection)).await?;
        self.time.observe(seconds * 1000 + micros / 1000, asked);
        Ok(())
    }

    async fn server(&self) -> Result<Server, RedisFailure> {
        match &self.target {
            Target::Fixed(server) => Ok(server.clone()),
            Target::Elected(sentinels) => sentinels.primary(&self.connector).await,
        }
    }

    /// Logs each new cause once. Sentinels are asked in turn, so theirs would never repeat.
    fn went_down(&self, cause: RedisFailure) {
        let earlier = self.state.send_replace(State::Down(cause.clone()));
        if !matches!(&earlier, State::Down(earlier) if *earlier == cause || matches!(cause, RedisFailure::AtSentinel(..)))
        {
            tracing::warn!("cannot use {}, so on_outage applies: {cause}", self.name);
        }
    }
}

impl State {
    fn session(&self) -> Option<&Session> {
        if let Self::Up(session) = self {
            Some(session).filter(|session| session.failure.0.get().is_none())
        } else {
            None
        }
    }
}

impl Session {
    /// Asks for the connection to be replaced.
    pub(super) fn fail(&self, cause: &RedisFailure) {
        if self.failure.0.set(cause.clone()).is_ok() {
            self.failure.1.notify_one();
        }
    }
}
