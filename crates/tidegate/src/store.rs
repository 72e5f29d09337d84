//! The one face that the two stores show the rest of the library.

use std::sync::{Arc, Weak};
use std::thread;
use std::time::Duration;

use tidegate_core::policy::StoreUrl;
use tidegate_core::{Charge, Outcome, Policy};

use crate::ledger::local::LocalLedger;
use crate::ledger::{AuditEntry, CHANGES_AT_ONCE, Change, Listener, Page, Replica, Trail};
use crate::memory::MemoryStore;
#[cfg(feature = "redis")]
use crate::redis::RedisStore;
use crate::state::{StateFolder, Write, Writer};
use crate::{Clock, Error, Health};

/// Clients can invent keys, and each ban takes memory on every node. Past this many, a rule still
/// refuses but starts no more.
const MOST_AUTOMATIC_BANS: usize = 200_000;
const UPKEEP_TICK: Duration = Duration::from_millis(250);

pub(crate) struct Store {
    /// With Redis, it decides when a call fails.
    pub memory: Arc<MemoryStore>,
    pub replica: Arc<Replica>,
    kind: Kind,
    clock: Clock,
}

enum Kind {
    Memory(Box<LocalLedger>),
    #[cfg(feature = "redis")]
    Redis(Box<RedisStore>),
}

impl Store {
    pub(crate) fn validate(url: &StoreUrl) -> Result<(), String> {
        match url {
            StoreUrl::Memory => Ok(()),
            #[cfg(feature = "redis")]
            StoreUrl::Redis(url) => RedisStore::validate(url),
            #[cfg(not(feature = "redis"))]
            StoreUrl::Redis(_) => Err("turn on the `redis` feature of the tidegate crate".into()),
        }
    }

    pub(crate) async fn open(
        policy: &Policy,
        clock: Clock,
        listener: Listener,
    ) -> Result<Self, String> {
        let settings = &policy.store;
        Self::validate(&settings.url)?;
        let mut memory = MemoryStore::new(settings.max_memory.0, clock.clone())?;
        let replica = Arc::new(Replica::default());
        let kind = match &settings.url {
            #[cfg(feature = "redis")]
            StoreUrl::Redis(url) => Kind::Redis(Box::new(
                RedisStore::open(url, settings, clock.clone(), replica.clone(), listener).await?,
            )),
            _ => {
                let folder = open_folder(policy)?;
                folder.iter().try_for_each(|folder| memory.restore(folder))?;
                Kind::Memory(Box::new(LocalLedger::open(folder, replica.clone(), listener)?))
            }
        };
        let store = Self { memory: Arc::new(memory), replica, kind, clock };
        let upkeep = Upkeep {
            memory: Arc::downgrade(&store.memory),
            replica: Arc::downgrade(&store.replica),
            writer: store.folder().map(|folder| folder.writer().clone()),
            now: store.time_source(),
        };
        let thread = thread::Builder::new().name("tidegate-upkeep".into());
        thread.spawn(move || upkeep.run()).map_err(|error| error.to_string())?;
        Ok(store)
    }

    /// The store's time, as near as the node knows it.
    pub(crate) fn now(&self) -> u64 {
        match &self.kind {
            Kind::Memory(_) => self.clock.now(),
            #[cfg(feature = "redis")]
            Kind::Redis(redis) => redis.time().now(),
        }
    }

    /// Whether counters are anywhere but in `memory`.
    #[inline]
    pub(crate) fn is_shared(&self) -> bool {
        !matches!(self.kind, Kind::Memory(_))
    }

    /// Applies charges in the store that the policy names.
    pub(crate) async fn apply(&self, charges: &[Charge<'_>]) -> Result<Outcome, Error> {
        match &self.kind {
            _ if charges.is_empty() => Ok(Outcome::default()),
            Kind::Memory(_) => Ok(self.memory.apply(charges)),
            #[cfg(feature = "redis")]
            Kind::Redis(redis) => redis.apply(charges).await.ok_or(Error::Unavailable),
        }
    }

    /// The same, or in memory if that store fails.
    pub(crate) async fn apply_anywhere(&self, charges: &[Charge<'_>]) -> Outcome {
        self.apply(charges).await.unwrap_or_else(|_| self.memory.apply(charges))
    }

    /// Says which of the changes were made. When it returns, this node's copy has them.
    pub(crate) async fn commit(&self, changes: Vec<Change>) -> Result<Vec<bool>, Error> {
        let (mut made, mut changes) = (Vec::new(), changes.into_iter().peekable());
        while changes.peek().is_some() {
            let some = changes.by_ref().take(CHANGES_AT_ONCE).collect();
            made.extend(
                match &self.kind {
                    Kind::Memory(ledger) => ledger.commit(some).await,
                    #[cfg(feature = "redis")]
                    Kind::Redis(redis) => redis.commit(some).await,
                }
                .map_err(Error::Store)?,
            );
        }
        self.catch_up().await;
        Ok(made)
    }

    /// Makes a rule's change: on this node at once, and for the fleet if the store can be reached.
    pub(crate) async fn commit_at_once(&self, change: Change) {
        match &self.kind {
            // The folder's thread logs a failure.
            Kind::Memory(ledger) => drop(ledger.commit(vec![change]).await),
            #[cfg(feature = "redis")]
            Kind::Redis(redis) => redis.commit_at_once(change).await,
        }
    }

    /// Waits, if the store can be reached, until this node's copy has every change so far.
    pub(crate) async fn catch_up(&self) {
        #[cfg(feature = "redis")]
        if let Kind::Redis(redis) = &self.kind {
            redis.catch_up().await;
        }
    }

    pub(crate) async fn audit(
        &self,
        trail: Trail,
        after: Option<&str>,
        length: usize,
    ) -> Result<Page<AuditEntry>, Error> {
        match &self.kind {
            Kind::Memory(ledger) => {
                let after = after.map(str::parse).transpose().map_err(|_| Error::bad_place())?;
                Ok(ledger.audit(trail, after, length))
            }
            #[cfg(feature = "redis")]
            Kind::Redis(redis) => redis.audit(trail, after, length).await,
        }
    }

    pub(crate) fn save(&self) -> Result<(), String> {
        self.folder().map_or(Ok(()), |folder| self.memory.save(folder))
    }

    pub(crate) fn health(&self) -> Health {
        let outage = match &self.kind {
            Kind::Memory(_) => None,
            #[cfg(feature = "redis")]
            Kind::Redis(redis) => redis.outage(),
        };
        Health { outage, too_many_bans: self.has_too_many_bans(), ..self.memory.health() }
    }

    pub(crate) fn has_too_many_bans(&self) -> bool {
        self.replica.read().bans().automatic() >= MOST_AUTOMATIC_BANS
    }

    fn folder(&self) -> Option<&StateFolder> {
        match &self.kind {
            Kind::Memory(ledger) => ledger.folder(),
            #[cfg(feature = "redis")]
            Kind::Redis(_) => None,
        }
    }

    fn time_source(&self) -> Box<dyn Fn() -> u64 + Send> {
        #[cfg(feature = "redis")]
        if let Kind::Redis(redis) = &self.kind {
            let time = redis.time().clone();
            return Box::new(move || time.now());
        }
        let clock = self.clock.clone();
        Box::new(move || clock.now())
    }
}

/// A policy that can make no ban needs no set-up: without its default folder, it loses only counts.
fn open_folder(policy: &Policy) -> Result<Option<StateFolder>, String> {
    let can_ban = policy.admin.is_some() || policy.rules().iter().any(|rule| rule.bans());
    match policy.store.state_dir.as_deref().map(StateFolder::open).transpose() {
        Err(error) if policy.store.state_dir_is_default && !can_ban => {
            tracing::warn!("{error}; counts will not outlast this process");
            Ok(None)
        }
        opened => opened,
    }
}

/// Frees what has expired, until the store is dropped.
struct Upkeep {
    memory: Weak<MemoryStore>,
    replica: Weak<Replica>,
    writer: Option<Writer>,
    now: Box<dyn Fn() -> u64 + Send>,
}

impl Upkeep {
    fn run(self) {
        for tick in 0.. {
            thread::sleep(UPKEEP_TICK);
            let Some((memory, replica)) = self.memory.upgrade().zip(self.replica.upgrade()) else {
                return;
            };
            memory.sweep(tick);
            replica.prune((self.now)(), |expired| {
                let removals = || expired.iter().map(|id| Write::Record(*id, None)).collect();
                drop(self.writer.as_ref().map(|writer| writer.write(removals())));
            });
        }
    }
}
