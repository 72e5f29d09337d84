//! Saving what a node knows of its fleet, and starting from that when Redis is down.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep};

use super::client::Client;
use super::saved_copy::{Contents, PendingWrite, SavedCopy};
use crate::store::records::Change;

/// The least time between two saves.
const SHORTEST_PAUSE: Duration = Duration::from_secs(1);
/// A pause is at least this many times as long as the save before it, so that many records cost little.
const PAUSE_PER_SAVE: u32 = 20;

/// Saves the copy whenever it has changed. It runs until the task is aborted.
pub(super) async fn keep_saving(client: Arc<Client>) {
    let mut pause = SHORTEST_PAUSE;
    loop {
        sleep(pause).await;
        let started = Instant::now();
        save(&client).await;
        pause = SHORTEST_PAUSE.max(started.elapsed() * PAUSE_PER_SAVE);
    }
}

/// Saves the copy if it has changed.
pub(super) async fn save(client: &Arc<Client>) {
    if !client.saved_copy.as_ref().is_some_and(SavedCopy::has_changed) {
        return;
    }
    let client = client.clone();
    let write = move || client.saved_copy.iter().for_each(|file| file.write(|| contents(&client)));
    // It fails only as the runtime stops.
    let _ = spawn_blocking(write).await;
}

/// Takes on the writes that were saved because Redis had yet to get them.
pub(super) async fn restore_pending_writes(client: &Arc<Client>) {
    let writes = read(client).await.into_iter().flat_map(|saved| saved.pending_writes);
    let changes = writes.map(|write| Change::put(write.record, write.yields_after, write.entry));
    client.pending_writes.lock().extend(changes);
}

/// Gives a node that has had nothing from Redis what it last saved. Returns whether there was anything.
pub(super) async fn restore(client: &Arc<Client>) -> bool {
    let Some(saved) = read(client).await else { return false };
    tracing::info!(
        "starting without {}, with the {} records and the fleet size of {} that were saved",
        client.name,
        saved.records.len(),
        saved.fleet_size
    );
    client.fleet_size.store(saved.fleet_size.max(1), Relaxed);
    client.replica.update(|records| {
        saved.records.into_iter().for_each(|record| records.set(record.id(), Some(record)));
    });
    true
}

async fn read(client: &Arc<Client>) -> Option<Contents> {
    let client = client.clone();
    spawn_blocking(move || client.saved_copy.as_ref()?.read()).await.ok()?
}

fn contents(client: &Client) -> Contents {
    let pending_write = |Change { edit, entry }: &Change| {
        let edit = edit.as_ref()?;
        let record = edit.record.clone()?;
        Some(PendingWrite { record, yields_after: edit.yields_after, entry: entry.clone() })
    };
    let pending_writes = client.pending_writes.lock().iter().filter_map(pending_write).collect();
    let records = client.replica.copy_of(&[]);
    Contents { fleet_size: client.fleet_size.load(Relaxed), records, pending_writes }
}
