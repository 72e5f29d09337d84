//! Taking the entries that other systems add to the inbox.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::client::Client;
use super::connector::LONG_TIMEOUT;
use super::connector::within;
use super::stream::StreamId;
use crate::error::Error;
use crate::store::fleet::InboxHandler;

/// How long one node has the inbox to itself. It stops taking entries long before.
const LEASE: Duration = Duration::from_secs(3);
/// For so many milliseconds, an entry for a rule that a node lacks is left to the others: during a
/// deploy their policies differ.
const LEFT_FOR_OTHERS: u64 = 600;
const INBOX_WAIT: Duration = Duration::from_secs(4);

/// An entry's id, and its fields and values in turn.
type Entry = (String, Vec<Vec<u8>>);

/// Runs until the task is aborted.
pub(super) async fn keep_reading_inbox(client: &Client, handler: &dyn InboxHandler) {
    let mut reported = None;
    loop {
        let Err(cause) = read_inbox(client, handler).await;
        if client.router.pause_after_failure().await && reported.as_ref() != Some(&cause) {
            tracing::warn!("cannot read {}, and will try again: {cause}", client.layout.inbox);
            reported = Some(cause);
        }
    }
}

/// An entry is deleted once it is carried out, and only the node with the lease takes any, so they
/// apply in order. If that node dies half way, another repeats the entry, to the same effect.
async fn read_inbox(
    client: &Client,
    handler: &dyn InboxHandler,
) -> Result<std::convert::Infallible, Error> {
    let failed = |failure| client.error(failure);
    let mut blocked = client.router.connect(&client.layout.inbox).await.map_err(failed)?;
    let (inbox, lease) = (&client.layout.inbox, &client.layout.inbox_lease);
    loop {
        let mut wait = redis::cmd("XREAD");
        wait.arg("COUNT")
            .arg(1)
            .arg("BLOCK")
            .arg(INBOX_WAIT.as_millis() as u64)
            .arg("STREAMS")
            .arg(inbox)
            .arg(0);
        if within::<redis::Value>(INBOX_WAIT + LONG_TIMEOUT, wait.query_async(&mut blocked))
            .await
            .map_err(failed)?
            == redis::Value::Nil
        {
            continue;
        }
        let began = Instant::now();
        if !client
            .query::<bool>(
                lease,
                redis::cmd("SET")
                    .arg(lease)
                    .arg(1)
                    .arg("NX")
                    .arg("PX")
                    .arg(LEASE.as_millis() as u64),
            )
            .await?
        {
            sleep(Duration::from_millis(20)).await;
            continue;
        }
        let entries: Vec<Entry> = client
            .query(inbox, redis::cmd("XRANGE").arg(inbox).arg("-").arg("+").arg("COUNT").arg(200))
            .await?;
        let mut leaves_it = false;
        for (id, fields) in entries.iter().take_while(|_| began.elapsed() < LEASE / 6) {
            let age = StreamId::parse(id).and_then(|id| client.now().checked_sub(id.time));
            leaves_it = handler.lacks_rule(fields) && age.is_some_and(|age| age < LEFT_FOR_OTHERS);
            if leaves_it {
                break;
            }
            handler.apply(id, fields).await?;
            client.query::<()>(inbox, redis::cmd("XDEL").arg(inbox).arg(id)).await?;
        }
        if began.elapsed() < LEASE / 2 {
            client.query::<()>(lease, redis::cmd("DEL").arg(lease)).await?;
        }
        if leaves_it {
            sleep(Duration::from_millis(100)).await;
        }
    }
}
