//! Sends a command to the server that has its key.
//!
//! A command goes again only after an error that Redis gives before it runs anything. A timeout or
//! a broken connection does not say whether it ran, and is reported as `Unanswered`.

use std::sync::Arc;
use std::time::Duration;

use redis::aio::MultiplexedConnection;
use redis::{Cmd, FromRedisValue, RedisResult, Value};
use tidegate_core::policy::Topology;
use tokio::time::{Instant, sleep};

use super::cluster::Cluster;
use super::connector::{
    Connector, LONG_TIMEOUT, RETRY_PAUSE, SHORT_TIMEOUT, info_and_setting, info_field,
};
use super::failure::RedisFailure;
use super::layout::slot_of;
use super::link::{Link, Target};
use super::scripts::Lua;
use super::sentinel::Sentinels;
use super::timeout::timeout_excluding_pauses;
use crate::clock::Clock;
use crate::steady_time::Jumps;

const MOST_TRIES: usize = 200;
const TRY_AGAIN_PAUSE: Duration = Duration::from_millis(10);

pub(super) struct Router {
    servers: Servers,
    timeout: Duration,
}

enum Servers {
    One(Arc<Link>),
    Cluster(Box<Cluster>),
}

impl Router {
    pub(super) async fn open(
        name: String,
        connector: Connector,
        clock: Clock,
        timeout: Duration,
    ) -> Self {
        let connector = Arc::new(connector);
        let one = |target| {
            Servers::One(Link::start(name, target, connector.clone(), clock.clone(), timeout))
        };
        let servers = match &connector.url.topology {
            Topology::Single => one(Target::Fixed(connector.url.servers[0].clone())),
            Topology::Sentinel(name) => one(Target::Elected(Sentinels::new(name))),
            Topology::Cluster => {
                Servers::Cluster(Box::new(Cluster::new(connector.clone(), clock.clone(), timeout)))
            }
        };
        let router = Self { servers, timeout };
        if let Some(cluster) = router.cluster() {
            cluster.refresh().await;
        }
        for link in router.links() {
            // A server that is down is tried again in the background.
            let _ = link.session(Instant::now() + LONG_TIMEOUT).await;
        }
        router
    }

    pub(super) fn cluster(&self) -> Option<&Cluster> {
        if let Servers::Cluster(cluster) = &self.servers { Some(cluster) } else { None }
    }

    /// Whether a call may have the counters of only one shard.
    #[inline]
    pub(super) fn needs_a_call_for_each_shard(&self) -> bool {
        match &self.servers {
            Servers::One(link) => link.key_limits.need_a_call_for_each_shard(),
            Servers::Cluster(_) => true,
        }
    }

    /// The keys that were lately found to hold the wrong type of value.
    pub(super) fn unusable_keys(&self) -> Vec<String> {
        self.links().iter().flat_map(|link| link.key_limits.unusable()).collect()
    }

    /// How the servers' clocks have jumped.
    pub(super) fn clock_jumps(&self) -> Jumps {
        self.links().iter().fold(Jumps::default(), |all, link| all.and(link.time.jumps()))
    }

    pub(super) fn link(&self, key: &str) -> Result<Arc<Link>, RedisFailure> {
        match &self.servers {
            Servers::One(link) => Ok(link.clone()),
            Servers::Cluster(cluster) => cluster.owner(slot_of(key)),
        }
    }

    /// A connection of the caller's own, for commands that block.
    pub(super) async fn connect(&self, key: &str) -> Result<MultiplexedConnection, RedisFailure> {
        self.link(key)?.connect().await
    }

    /// Waits after such a connection has failed, perhaps because its key has moved. Returns whether
    /// the failure is news: an outage is logged by its link.
    pub(super) async fn pause_after_failure(&self) -> bool {
        if let Some(cluster) = self.cluster() {
            cluster.doubt();
        }
        let was_up = self.outage().is_none();
        sleep(RETRY_PAUSE).await;
        was_up && self.outage().is_none()
    }

    pub(super) fn outage(&self) -> Option<String> {
        let Some(cluster) = self.cluster() else {
            return self.links()[0].outage().map(|cause| cause.to_string());
        };
        let causes: Vec<String> = cluster
            .links()
            .iter()
            .filter_map(|link| Some(format!("{}: {}", link.name, link.outage()?)))
            .collect();
        (!causes.is_empty())
            .then(|| causes.join("; "))
            .or_else(|| cluster.owner(0).err().map(|cause| cause.to_string()))
    }

    /// Keys that cannot be used, and settings of the servers that put limits or latency at risk.
    pub(super) async fn warnings(&self) -> Vec<String> {
        let unusable = self.unusable_keys().into_iter();
        let mut warnings: Vec<String> =
            unusable.map(|key| format!("in Redis, {}", RedisFailure::WrongType(key))).collect();
        for link in self.links() {
            let Some(mut connection) = link.healthy_session().map(|session| session.connection)
            else {
                continue;
            };
            // What a server will not tell cannot be warned of.
            let (info, lazy) =
                info_and_setting(&mut connection, "lazyfree-lazy-expire", SHORT_TIMEOUT).await;
            let policy = info_field(&info, "maxmemory_policy");
            if !["", "noeviction"].contains(&policy) {
                let evicted = info_field(&info, "evicted_keys");
                let lost = if policy.starts_with("volatile") {
                    "counts"
                } else {
                    "counts and the audit trail"
                };
                warnings.push(format!("{} has maxmemory-policy {policy}, and has evicted {evicted} keys; eviction forgets {lost}: set noeviction", link.name));
            }
            if lazy == "no" {
                warnings.push(format!("{} has lazyfree-lazy-expire no, so a large hash that expires would stall it: set yes", link.name));
            }
        }
        warnings
    }

    /// Runs what `command` makes for the server and the deadline that apply, and says where it ran.
    pub(super) async fn run<T: FromRedisValue>(
        &self,
        key: &str,
        script: Option<&Lua>,
        mut deadline: Instant,
        command: impl Fn(&Link, Instant) -> Cmd,
    ) -> Result<(T, Arc<Link>), RedisFailure> {
        let (mut link, mut asking) = (self.link(key)?, false);
        // If the call has waited, it was for this node and not for a healthy Redis. Deciding it in
        // memory would admit too many, just when the load is highest.
        if link.healthy_session().is_some() {
            deadline = deadline.max(Instant::now() + self.timeout / 2);
        }
        for _ in 0..MOST_TRIES {
            let mut session = match link.healthy_session() {
                Some(session) => session,
                None => link.session(deadline).await?,
            };
            let is_fair_trial =
                deadline.saturating_duration_since(Instant::now()) >= self.timeout / 4;
            let Some(reply) = timeout_excluding_pauses(
                deadline,
                self.timeout,
                send(&mut session.connection, command(&link, deadline), asking, script),
            )
            .await
            else {
                if is_fair_trial {
                    session.fail(&RedisFailure::Timeout);
                }
                return Err(RedisFailure::Unanswered(RedisFailure::Timeout.into()));
            };
            let error = match reply {
                Ok(value) => {
                    return redis::from_redis_value(value)
                        .map(|value| (value, link))
                        .map_err(|error| RedisFailure::Other(error.to_string()));
                }
                Err(error) => error,
            };
            let cause = RedisFailure::from(error.clone());
            if let RedisFailure::WrongType(key) = &cause {
                // That is no outage, since all other keys work.
                if link.key_limits.note_unusable(key) {
                    tracing::warn!("in {}, {cause}", link.name);
                }
                return Err(cause);
            }
            match (error.code(), self.cluster().zip(error.redirect_node())) {
                (code, Some((cluster, (address, slot)))) => {
                    asking = code == Some("ASK");
                    link =
                        cluster.follow(&link, address, (!asking).then_some(slot)).ok_or(cause)?;
                }
                // Some of the command's keys have moved, and the rest will soon.
                (Some("TRYAGAIN"), _) if Instant::now() + TRY_AGAIN_PAUSE < deadline => {
                    sleep(TRY_AGAIN_PAUSE).await;
                    (link, asking) = (self.link(key)?, false);
                }
                (None, _) => {
                    session.fail(&cause);
                    return Err(RedisFailure::Unanswered(cause.into()));
                }
                (Some("READONLY" | "NOAUTH"), _) => {
                    session.fail(&cause);
                    return Err(cause);
                }
                (Some(code), _) => {
                    if code == "CROSSSLOT" {
                        link.key_limits.note_sharded();
                    }
                    link.note_trouble(&cause);
                    return Err(cause);
                }
            }
        }
        Err(RedisFailure::EndlessRedirects)
    }

    fn links(&self) -> Vec<Arc<Link>> {
        match &self.servers {
            Servers::One(link) => vec![link.clone()],
            Servers::Cluster(cluster) => cluster.links(),
        }
    }
}

impl Drop for Router {
    fn drop(&mut self) {
        self.links().iter().for_each(|link| link.retire());
    }
}

/// Loads the script if the server lacks it.
async fn send(
    connection: &mut MultiplexedConnection,
    command: Cmd,
    asking: bool,
    script: Option<&Lua>,
) -> RedisResult<Value> {
    match (send_once(connection, &command, asking).await, script) {
        (Err(error), Some(script)) if error.code() == Some("NOSCRIPT") => {
            send_once(connection, &script.load(), false).await?;
            send_once(connection, &command, asking).await
        }
        (reply, _) => reply,
    }
}

async fn send_once(
    connection: &mut MultiplexedConnection,
    command: &Cmd,
    asking: bool,
) -> RedisResult<Value> {
    if !asking {
        return connection.send_packed_command(command).await?.extract_error();
    }
    let mut pair = redis::pipe();
    let replies = connection
        .send_packed_commands(pair.cmd("ASKING").add_command(command.clone()), 0, 2)
        .await?;
    replies.into_iter().nth(1).unwrap_or(Value::Nil).extract_error()
}
