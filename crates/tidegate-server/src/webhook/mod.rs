//! Posts bans and unbans to the webhook's receiver, in the background.

mod outbox;
mod queues;
mod receiver;

pub(crate) use queues::Webhook;
pub use receiver::WebhookError;
