//! Posting one delivery to the webhook's receiver.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use aws_lc_rs::hmac;
use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http::{Request, StatusCode, Uri};
use tokio::time::sleep;

use crate::config::WebhookSettings;
use crate::log_throttle::LogThrottle;
use crate::reply::JSON;
use crate::tls::TlsError;
use crate::upstream::{FetchError, Upstream};

pub(super) const TIMEOUT: Duration = Duration::from_secs(5);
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
    /// A thread could not be started. The process may be at its limit of threads.
    #[error(transparent)]
    Thread(std::io::Error),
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

pub(super) struct Receiver {
    upstream: Upstream,
    url: Uri,
    key: hmac::Key,
    lost: AtomicU64,
    loss_log: LogThrottle,
    retry_log: LogThrottle,
}

impl Receiver {
    pub(super) fn new(settings: &WebhookSettings) -> Result<Self, WebhookError> {
        let (origin, url) =
            settings.target().map_err(|error| WebhookError::InvalidUrl(error.to_string()))?;
        Ok(Self {
            upstream: Upstream::new(origin, None, TIMEOUT)?,
            url,
            key: hmac::Key::new(hmac::HMAC_SHA256, settings.secret.reveal().as_bytes()),
            lost: 0.into(),
            loss_log: LogThrottle::default(),
            retry_log: LogThrottle::default(),
        })
    }

    /// Returns how many deliveries have been given up.
    pub(super) fn lost(&self) -> u64 {
        self.lost.load(Relaxed)
    }

    /// Posts `body` until the receiver takes it, or it is given up.
    pub(super) async fn deliver(&self, body: Bytes) {
        let mut pauses = RETRY_DELAYS_MS.into_iter().map(Duration::from_millis);
        while let Err(error) = self.post(&body).await {
            match pauses.next() {
                Some(pause) if error.is_worth_retrying() => {
                    if self.retry_log.should_log() {
                        tracing::warn!(
                            "a webhook was not delivered, and will be tried again: {error}"
                        );
                    }
                    sleep(pause).await;
                }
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

    pub(super) fn give_up(&self, cause: &str) {
        self.lost.fetch_add(1, Relaxed);
        if self.loss_log.should_log() {
            tracing::warn!("gave up a webhook: {cause}");
        }
    }
}
