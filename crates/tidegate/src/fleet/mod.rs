//! A node's duties to its fleet: its heartbeat, its traffic figures, and its turns at the inbox.

mod heartbeat;
mod inbox;

use std::sync::Arc;

use tokio::task::JoinSet;
use tokio::time::sleep;

use crate::engine::Engine;
use crate::stats::BEAT;
use crate::supervise::supervise;
use heartbeat::keep_beating;
pub(crate) use heartbeat::other_nodes;
use inbox::Inbox;

/// Starts the tasks of a node whose store is shared. Dropping the set ends them.
pub(crate) fn start_fleet_tasks(engine: &Arc<Engine>) -> JoinSet<()> {
    let mut tasks = JoinSet::new();
    let Some(fleet) = &engine.store.fleet else { return tasks };
    let state = || (engine.clone(), fleet.clone());
    tasks.spawn(supervise("heartbeat", state(), |(engine, fleet)| async move {
        keep_beating(&engine, &*fleet).await;
    }));
    tasks.spawn(supervise("inbox", state(), |(engine, fleet)| async move {
        fleet.read_inbox(Arc::new(Inbox(engine))).await;
    }));
    tasks.spawn(supervise("local usage", engine.clone(), |engine| async move {
        engine.keep_sending_local_usage().await;
    }));
    tasks.spawn(supervise("traffic", state(), |(engine, fleet)| async move {
        loop {
            sleep(BEAT).await;
            fleet.send_traffic(&engine.traffic).await;
        }
    }));
    tasks
}
