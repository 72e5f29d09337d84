//! The deliveries that are waiting.

use std::hash::{BuildHasher, RandomState};
use std::path::PathBuf;
use std::sync::mpsc::RecvTimeoutError;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use tidegate::supervise::{supervise, supervise_thread};
use tidegate::{Action, AuditEntry};
use tidegate_core::policy::StoreSettings;
use tokio::sync::{Mutex, OwnedSemaphorePermit, Semaphore, mpsc};
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::outbox::{Outbox, SavedDelivery};
use super::receiver::{Receiver, TIMEOUT, WebhookError};
use crate::config::WebhookSettings;
use crate::random::random_token;

const MAX_PENDING: u32 = 10_000;
/// Each subject always uses the same queue, so that its ban and its unban arrive in order.
const QUEUES: usize = 8;
/// How often the deliveries that the disk has not taken are offered to it again.
const SAVE_RETRY_PAUSE: Duration = Duration::from_secs(1);

/// The queues of deliveries to the webhook's receiver.
pub(crate) struct Webhook {
    /// A thread takes the deliveries from here, saves them in the outbox, and passes them on.
    unsaved: std::sync::mpsc::Sender<Waiting>,
    capacity: Arc<Semaphore>,
    receiver: Arc<Receiver>,
}

struct Waiting {
    subject: String,
    body: Bytes,
    /// Its file in the outbox, if it has one.
    file: Arc<OnceLock<PathBuf>>,
    _place: OwnedSemaphorePermit,
}

#[derive(Serialize)]
struct Delivery<'e> {
    /// An id that stays the same in every retry, so that a receiver can drop duplicates.
    id: String,
    #[serde(flatten)]
    entry: &'e AuditEntry,
}

/// The part of a saved [`Delivery`] that picks its queue.
#[derive(Deserialize)]
struct Addressed {
    subject: String,
}

impl Webhook {
    /// Starts with the deliveries that were left in the state folder of `store`. Without one, none outlasts the process.
    pub(crate) fn start(
        settings: &WebhookSettings,
        store: &StoreSettings,
    ) -> Result<Self, WebhookError> {
        let (unsaved, arriving) = std::sync::mpsc::channel();
        let webhook = Self {
            unsaved,
            capacity: Arc::new(Semaphore::new(MAX_PENDING as usize)),
            receiver: Arc::new(Receiver::new(settings)?),
        };
        let (mut outbox, left) = open_outbox(store).unzip();
        for SavedDelivery { file, body } in left.into_iter().flatten() {
            match serde_json::from_slice(&body) {
                Ok(Addressed { subject }) => webhook.queue(subject, body, Some(file)),
                Err(error) => {
                    webhook.receiver.give_up(&format!("{} is damaged: {error}", file.display()));
                    drop(std::fs::remove_file(file));
                }
            }
        }
        let queues: Vec<_> = (0..QUEUES).map(|_| start_queue(webhook.receiver.clone())).collect();
        let hasher = RandomState::new();
        let save_and_pass_on = move || loop {
            let arrived = match arriving.recv_timeout(SAVE_RETRY_PAUSE) {
                Err(RecvTimeoutError::Disconnected) => return,
                arrived => arrived.ok(),
            };
            if let Some(outbox) = &mut outbox {
                if let Some(waiting) =
                    arrived.as_ref().filter(|waiting| waiting.file.get().is_none())
                {
                    outbox.add(waiting.body.clone(), &waiting.file);
                }
                outbox.save();
            }
            if let Some(waiting) = arrived {
                // A queue closes only as the process ends.
                let _ = queues[hasher.hash_one(&waiting.subject) as usize % QUEUES].send(waiting);
            }
        };
        std::thread::Builder::new()
            .name("tidegate-outbox".into())
            .spawn(move || supervise_thread("webhook outbox", save_and_pass_on))
            .map_err(WebhookError::Thread)?;
        Ok(webhook)
    }

    /// Queues `entry` for delivery if it is a ban or an unban.
    pub(crate) fn send(&self, entry: &AuditEntry) {
        if matches!(entry.action, Action::Ban | Action::Unban) {
            let body = serde_json::to_vec(&Delivery { id: random_token(), entry })
                .expect("an entry has only string keys");
            self.queue(entry.subject.clone(), body.into(), None);
        }
    }

    /// Returns how many deliveries have been given up.
    pub(crate) fn lost(&self) -> u64 {
        self.receiver.lost()
    }

    /// Waits up to five seconds for the queued deliveries.
    pub(crate) async fn finish(&self) {
        if timeout(TIMEOUT, self.capacity.acquire_many(MAX_PENDING)).await.is_err() {
            tracing::warn!(
                "stopping with webhooks not delivered; those in the state folder go after the next start"
            );
        }
    }

    fn queue(&self, subject: String, body: Bytes, file: Option<PathBuf>) {
        match self.capacity.clone().try_acquire_owned() {
            // The thread ends only with the process.
            Ok(place) => {
                let file = Arc::new(file.map_or_else(OnceLock::new, OnceLock::from));
                drop(self.unsaved.send(Waiting { subject, body, file, _place: place }));
            }
            // One that has a file stays in it until the next start.
            Err(_) if file.is_some() => {}
            Err(_) => self.receiver.give_up("too many are waiting"),
        }
    }
}

fn open_outbox(store: &StoreSettings) -> Option<(Outbox, Vec<SavedDelivery>)> {
    let state_folder = store.state_dir.as_ref()?;
    let log = |error: &std::io::Error| {
        let folder = state_folder.display();
        tracing::warn!(
            "cannot keep webhooks in {folder}, so a restart loses those that are waiting: {error}"
        );
    };
    Outbox::open(state_folder, store).inspect_err(log).ok()
}

/// Starts a task that makes deliveries one after another.
fn start_queue(receiver: Arc<Receiver>) -> mpsc::UnboundedSender<Waiting> {
    let (queue, waiting) = mpsc::unbounded_channel::<Waiting>();
    let state = (receiver, Arc::new(Mutex::new(waiting)));
    tokio::spawn(supervise("webhook", state, |(receiver, waiting)| async move {
        let mut waiting = waiting.lock().await;
        while let Some(Waiting { body, file, _place, .. }) = waiting.recv().await {
            receiver.deliver(body).await;
            if let Some(file) = file.get().cloned() {
                // If the file stays, the receiver gets a duplicate after the next start.
                drop(spawn_blocking(|| std::fs::remove_file(file)).await);
            }
        }
    }));
    queue
}
