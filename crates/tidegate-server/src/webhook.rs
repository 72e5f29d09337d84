//! Posts bans and unbans to the webhook's receiver, in the background.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use aws_lc_rs::hmac;
use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http::{Request, StatusCode, Uri};
use serde::Serialize;
use tidegate::supervise::supervise;
use tidegate::{Action, AuditEntry};
use tokio::sync::{Mutex, OwnedSemaphorePermit, Semaphore, mpsc};
use tokio::time::{sleep, timeout};

use crate::config::WebhookSettings;
use crate::log_throttle::LogThrottle;
use crate::random::random_token;
use crate::reply::JSON;
use crate::tls::TlsError;
use crate::upstream::{FetchError, Upstream};

const MAX_PENDING: u32 = 10_000;
/// Each subject always uses the same queue, so that its ban and its unban arrive in order.
const QUEUES: usize = 8;
const TIMEOUT: Duration = Duration::from_secs(5);
/// How long to wait before each retry.
const RETRY_DELAYS_MS: [u64; 5] = [250, 1_000, 4_000, 15_000, 60_000];

/// Why the `[webhook]` table cannot be used.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum WebhookError {
    /// The receiver's URL is not valid. Correct `webhook.url` as the text says.
    #[error("{0}")]
    InvalidUrl(String),
    /// The receiver uses HTTPS, and TLS cannot be set up. Install the system's root certificates.
    #[error(transparent)]
    Tls(#[from] TlsError),
}

/// Why one try at a delivery failed.
#[derive(Debug, thiserror::Error)]
enum DeliveryError {
    #[error("it answers {0}")]
    Rejected(StatusCode),
    #[error(transparent)]
    NoResponse(#[from] FetchError),
    #[error(transparent)]
    InvalidRequest(#[from] http::Error),
}

impl DeliveryError {
    fn is_worth_retrying(&self) -> bool {
        match self {
            Self::Rejected(StatusCode::REQUEST_TIMEOUT | StatusCode::TOO_MANY_REQUESTS) => true,
            Self::Rejected(status) => status.is_server_error(),
            Self::NoResponse(_) | Self::InvalidRequest(_) => true,
        }
    }
}

/// The queues of deliveries to the webhook's receiver.
pub(crate) struct Webhook {
    queues: Vec<mpsc::UnboundedSender<(Bytes, OwnedSemaphorePermit)>>,
    capacity: Arc<Semaphore>,
    hasher: RandomState,
    receiver: Arc<Receiver>,
}

struct Receiver {
    upstream: Upstream,
    url: Uri,
    key: hmac::Key,
    lost: AtomicU64,
    loss_log: LogThrottle,
}

#[derive(Serialize)]
struct Delivery<'e> {
    /// An id that stays the same in every retry, so that a receiver can drop duplicates.
    id: String,
    #[serde(flatten)]
    entry: &'e AuditEntry,
}

impl Webhook {
    pub(crate) fn start(settings: &WebhookSettings) -> Result<Self, WebhookError> {
        let (origin, url) =
            settings.target().map_err(|error| WebhookError::InvalidUrl(error.to_string()))?;
        let receiver = Arc::new(Receiver {
            upstream: Upstream::new(origin, None, TIMEOUT)?,
            url,
            key: hmac::Key::new(hmac::HMAC_SHA256, settings.secret.reveal().as_bytes()),
            lost: 0.into(),
            loss_log: LogThrottle::default(),
        });
        let queues = (0..QUEUES).map(|_| {
            let (queue, waiting) = mpsc::unbounded_channel();
            let state = (receiver.clone(), Arc::new(Mutex::new(waiting)));
            tokio::spawn(supervise("webhook", state, |(receiver, waiting)| async move {
                let mut waiting = waiting.lock().await;
                while let Some((body, _permit)) = waiting.recv().await {
                    receiver.deliver(body).await;
                }
            }));
            queue
        });
        Ok(Self {
            queues: queues.collect(),
            capacity: Arc::new(Semaphore::new(MAX_PENDING as usize)),
            hasher: RandomState::new(),
            receiver,
        })
    }

    /// Queues `entry` for delivery if it is a ban or an unban.
    pub(crate) fn send(&self, entry: &AuditEntry) {
        if !matches!(entry.action, Action::Ban | Action::Unban) {
            return;
        }
        let Ok(permit) = self.capacity.clone().try_acquire_owned() else {
            return self.receiver.give_up("too many are waiting");
        };
        let body = serde_json::to_vec(&Delivery { id: random_token(), entry })
            .expect("an entry has only string keys");
        // A queue closes only as the process ends.
        let _ = self.queues[self.hasher.hash_one(&entry.subject) as usize % QUEUES]
            .send((body.into(), permit));
    }

    /// Returns how many deliveries have been given up.
    pub(crate) fn lost(&self) -> u64 {
        self.receiver.lost.load(Relaxed)
    }

    /// Waits up to five seconds for the queued deliveries.
    pub(crate) async fn finish(&self) {
        if timeout(TIMEOUT, self.capacity.acquire_many(MAX_PENDING)).await.is_err() {
            tracing::warn!("stopping with webhooks not delivered");
        }
    }
}

impl Receiver {
    async fn deliver(&self, body: Bytes) {
        let mut pauses = RETRY_DELAYS_MS.into_iter().map(Duration::from_millis);
        while let Err(error) = self.post(&body).await {
            match pauses.next() {
                Some(pause) if error.is_worth_retrying() => sleep(pause).await,
                _ => return self.give_up(&error.to_string()),
            }
        }
    }

    async fn post(&self, body: &Bytes) -> Result<(), DeliveryError> {
        let time = jiff::Timestamp::now().as_second();
        let signature = hmac::sign(&self.key, &[format!("{time}.").as_bytes(), body].concat());
        let request = Request::post(&self.url)
            .header(CONTENT_TYPE, JSON)
            .header("tidegate-signature", format!("t={time},v1={}", hex::encode(signature)));
        let status = self.upstream.request(request.body(body.clone())?).await?.status();
        if status.is_success() { Ok(()) } else { Err(DeliveryError::Rejected(status)) }
    }

    fn give_up(&self, cause: &str) {
        self.lost.fetch_add(1, Relaxed);
        if self.loss_log.should_log() {
            tracing::warn!("gave up a webhook: {cause}");
        }
    }
}
