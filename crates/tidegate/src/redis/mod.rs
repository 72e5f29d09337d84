//! The Redis store: counters that a fleet shares.

mod call;
mod dispatcher;
mod fleet;
mod follower;
mod layout;
mod ledger;
mod link;
mod refusals;
mod scripts;
mod sweeper;
#[cfg(test)]
mod tests;
mod time;

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::AtomicU16;
use std::time::Duration;

use parking_lot::Mutex;
use smallvec::SmallVec;
use tidegate_core::policy::{Secret, StoreSettings};
use tidegate_core::{Charge, Outcome};
use tokio::runtime::Handle;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::task::JoinSet;
use tokio::time::Instant;

use crate::Clock;
use crate::ledger::{Change, Listener, Replica};
use call::Item;
use dispatcher::Job;
pub(crate) use fleet::serve_fleet;
use layout::{Layout, Place};
use ledger::StreamId;
use link::Link;
use refusals::Refusals;
use time::StoreTime;

pub(crate) struct RedisStore {
    shared: Arc<Shared>,
    jobs: mpsc::UnboundedSender<Job>,
    refusals: Refusals,
    runtime: Handle,
    /// Dropping them ends them.
    _tasks: JoinSet<()>,
}

/// What the store's tasks share.
struct Shared {
    /// The URL without its password.
    name: String,
    link: Link,
    layout: Layout,
    shards: AtomicU16,
    time: StoreTime,
    timeout: Duration,
    replica: Arc<Replica>,
    /// The last change that the copy has; `None` until the first snapshot is read or has failed.
    followed: watch::Sender<Option<StreamId>>,
    listener: Listener,
    /// Changes that hold on this node, and that Redis has yet to get.
    owed: Mutex<VecDeque<Change>>,
}

impl RedisStore {
    pub(crate) fn validate(url: &Secret) -> Result<(), String> {
        Link::new(url.reveal()).map(drop)
    }

    pub(crate) async fn open(
        url: &Secret,
        settings: &StoreSettings,
        clock: Clock,
        replica: Arc<Replica>,
        listener: Listener,
    ) -> Result<Self, String> {
        let runtime = Handle::try_current().map_err(|_| "it needs a Tokio runtime")?;
        let shared = Arc::new(Shared {
            name: settings.url.to_string(),
            link: Link::new(url.reveal())?,
            layout: Layout::new(&settings.prefix),
            shards: settings.shards.into(),
            time: StoreTime::new(clock),
            replica,
            followed: watch::Sender::new(None),
            listener,
            owed: Mutex::default(),
            timeout: settings.timeout.duration(),
        });
        let (jobs, waiting) = mpsc::unbounded_channel();
        let mut tasks = JoinSet::new();
        tasks.spawn(link::keep_connected(shared.clone()));
        tasks.spawn(dispatcher::dispatch(shared.clone(), waiting));
        tasks.spawn(follower::keep_following(shared.clone()));
        shared.link.session(Instant::now() + 2 * link::PATIENCE).await;
        shared
            .followed
            .subscribe()
            .wait_for(Option::is_some)
            .await
            .map_err(|error| error.to_string())?;
        Ok(Self { shared, jobs, refusals: Refusals::default(), runtime, _tasks: tasks })
    }

    /// `None` if Redis gives no answer in time.
    pub(crate) async fn apply(&self, charges: &[Charge<'_>]) -> Option<Outcome> {
        let Shared { layout, time, .. } = &*self.shared;
        let places: SmallVec<[Place; 3]> =
            charges.iter().map(|charge| layout.place(charge)).collect();
        let started = Instant::now();
        let sent = time.local(started);
        if let Some(outcome) = self.refusals.recall(charges, &places, sent) {
            return Some(outcome);
        }
        let outcome = self.ask(charges, &places, started).await?;
        if !outcome.admits(charges) {
            self.refusals.remember(charges, &places, &outcome, sent, time.local(Instant::now()));
        }
        Some(outcome)
    }

    pub(crate) fn time(&self) -> &StoreTime {
        &self.shared.time
    }

    pub(crate) fn outage(&self) -> Option<String> {
        self.shared
            .link
            .outage()
            .or_else(|| self.shared.link.is_full().then(|| "it is out of memory".into()))
    }

    async fn ask(
        &self,
        charges: &[Charge<'_>],
        places: &[Place],
        started: Instant,
    ) -> Option<Outcome> {
        let items = charges.iter().zip(places);
        let items = items.map(|(charge, place)| Item::new(charge, *place));
        let (reply, outcome) = oneshot::channel();
        self.jobs
            .send(Job { items: items.collect(), deadline: started + self.shared.timeout, reply })
            .ok()?;
        outcome.await.ok()
    }
}
