//! Tells a receiver of bans and unbans, off the request path.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use aws_lc_rs::hmac;
use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http::{Request, StatusCode, Uri};
use serde::Serialize;
use tidegate::{Action, AuditEntry, supervise};
use tidegate_core::policy::WebhookSettings;
use tokio::sync::{Mutex, OwnedSemaphorePermit, Semaphore, mpsc};
use tokio::time::{sleep, timeout};

use crate::admin::token;
use crate::occasional::Occasional;
use crate::reply::JSON;
use crate::upstream::Upstream;

const MOST_WAITING: u32 = 10_000;
/// Each subject keeps to one lane, so its ban and its unban arrive in order.
const LANES: usize = 8;
const PATIENCE: Duration = Duration::from_secs(5);
/// The pauses before each further try.
const RETRIES_MS: [u64; 5] = [250, 1_000, 4_000, 15_000, 60_000];

pub(crate) struct Webhook {
    lanes: Vec<mpsc::UnboundedSender<(Bytes, OwnedSemaphorePermit)>>,
    room: Arc<Semaphore>,
    hasher: RandomState,
    receiver: Arc<Receiver>,
}

struct Receiver {
    upstream: Upstream,
    url: Uri,
    key: hmac::Key,
    lost: AtomicU64,
    losses: Occasional,
}

#[derive(Serialize)]
struct Delivery<'e> {
    /// The same in every try, so that a receiver can drop repeats.
    id: String,
    #[serde(flatten)]
    entry: &'e AuditEntry,
}

impl Webhook {
    pub(crate) fn start(settings: &WebhookSettings) -> anyhow::Result<Self> {
        let (origin, url) = settings.target().map_err(anyhow::Error::msg)?;
        let receiver = Arc::new(Receiver {
            upstream: Upstream::new(origin, None, PATIENCE)?,
            url,
            key: hmac::Key::new(hmac::HMAC_SHA256, settings.secret.reveal().as_bytes()),
            lost: 0.into(),
            losses: Occasional::default(),
        });
        let lanes = (0..LANES).map(|_| {
            let (lane, waiting) = mpsc::unbounded_channel();
            let state = (receiver.clone(), Arc::new(Mutex::new(waiting)));
            tokio::spawn(supervise("webhook", state, |(receiver, waiting)| async move {
                let mut waiting = waiting.lock().await;
                while let Some((body, _room)) = waiting.recv().await {
                    receiver.deliver(body).await;
                }
            }));
            lane
        });
        Ok(Self {
            lanes: lanes.collect(),
            room: Arc::new(Semaphore::new(MOST_WAITING as usize)),
            hasher: RandomState::new(),
            receiver,
        })
    }

    pub(crate) fn send(&self, entry: &AuditEntry) {
        if !matches!(entry.action, Action::Ban | Action::Unban) {
            return;
        }
        let Ok(room) = self.room.clone().try_acquire_owned() else {
            return self.receiver.lose("too many are waiting");
        };
        let body = serde_json::to_vec(&Delivery { id: token::generate(), entry })
            .expect("an entry has only string keys");
        // A lane closes only as the process ends.
        let _ = self.lanes[self.hasher.hash_one(&entry.subject) as usize % LANES]
            .send((body.into(), room));
    }

    /// How many deliveries were given up.
    pub(crate) fn lost(&self) -> u64 {
        self.receiver.lost.load(Relaxed)
    }

    /// Gives the deliveries that are waiting a moment to go out.
    pub(crate) async fn finish(&self) {
        if timeout(PATIENCE, self.room.acquire_many(MOST_WAITING)).await.is_err() {
            tracing::warn!("stopping with webhooks not delivered");
        }
    }
}

impl Receiver {
    async fn deliver(&self, body: Bytes) {
        let mut pauses = RETRIES_MS.into_iter().map(Duration::from_millis);
        loop {
            let (cause, may_mend) = match self.post(&body).await {
                Ok(status) if status.is_success() => return,
                Ok(status) => (
                    format!("it answers {status}"),
                    status.is_server_error() || [408, 429].contains(&status.as_u16()),
                ),
                Err(error) => (error.to_string(), true),
            };
            match pauses.next().filter(|_| may_mend) {
                Some(pause) => sleep(pause).await,
                None => return self.lose(&cause),
            }
        }
    }

    async fn post(&self, body: &Bytes) -> anyhow::Result<StatusCode> {
        let time = jiff::Timestamp::now().as_second();
        let signature = hmac::sign(&self.key, &[format!("{time}.").as_bytes(), body].concat());
        let request = Request::post(&self.url)
            .header(CONTENT_TYPE, JSON)
            .header("tidegate-signature", format!("t={time},v1={}", hex::encode(signature)));
        Ok(self.upstream.ask(request.body(body.clone())?).await?.status())
    }

    fn lose(&self, cause: &str) {
        self.lost.fetch_add(1, Relaxed);
        if self.losses.is_due() {
            tracing::warn!("gave up a webhook: {cause}");
        }
    }
}
