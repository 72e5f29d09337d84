//! Taking the entries that other systems add to the inbox.

use std::convert::Infallible;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::client::Client;
use super::connector::{LONG_TIMEOUT, within};
use super::stream::StreamId;
use crate::error::Error;
use crate::store::fleet::InboxHandler;

/// How long one node has the inbox to itself. It stops taking entries long before.
const LEASE: Duration = Duration::from_secs(3);
/// How long an entry for a rule that this node lacks is left to the other nodes. During a deploy
/// their policies differ.
const LEFT_FOR_OTHERS_MS: u64 = 600;
/// How long one read waits for an entry.
const INBOX_WAIT: Duration = Duration::from_secs(4);

/// An entry's id, and its fields and values in turn.
type Entry = (String, Vec<Vec<u8>>);

/// Reads the inbox, and connects again after a failure. It runs until the task is aborted.
pub(super) async fn keep_reading_inbox(client: &Client, handler: &dyn InboxHandler) {
    let mut last_logged = None;
    loop {
        let Err(cause) = read_inbox(client, handler).await;
        if client.router.pause_after_failure().await && last_logged.as_ref() != Some(&cause) {
            tracing::warn!("cannot read {}, and will try again: {cause}", client.layout.inbox);
            last_logged = Some(cause);
        }
    }
}

/// Carries out entries until a call fails. An entry is deleted once it is carried out, and only the
/// node with the lease takes any, so they apply in order. If that node dies half way, another
/// repeats the entry, to the same effect.
async fn read_inbox(client: &Client, handler: &dyn InboxHandler) -> Result<Infallible, Error> {
    let failed = |failure| client.error(failure);
    let mut connection = client.router.connect(&client.layout.inbox).await.map_err(failed)?;
    let inbox = &client.layout.inbox;
    let lease = &client.layout.inbox_lease;
    loop {
        let mut wait = redis::cmd("XREAD");
        wait.arg("COUNT")
            .arg(1)
            .arg("BLOCK")
            .arg(INBOX_WAIT.as_millis() as u64)
            .arg("STREAMS")
            .arg(inbox)
            .arg(0);
        let waiting = wait.query_async::<redis::Value>(&mut connection);
        if within(INBOX_WAIT + LONG_TIMEOUT, waiting).await.map_err(failed)? == redis::Value::Nil {
            continue;
        }
        let began = Instant::now();
        let mut take_lease = redis::cmd("SET");
        take_lease.arg(lease).arg(1).arg("NX").arg("PX").arg(LEASE.as_millis() as u64);
        let has_lease: bool = client.query(lease, &take_lease).await?;
        if !has_lease {
            sleep(Duration::from_millis(20)).await;
            continue;
        }
        let entries: Vec<Entry> = client
            .query(inbox, redis::cmd("XRANGE").arg(inbox).arg("-").arg("+").arg("COUNT").arg(200))
            .await?;
        let mut is_left_for_others = false;
        for (id, fields) in entries.iter().take_while(|_| began.elapsed() < LEASE / 6) {
            let age = StreamId::parse(id).and_then(|id| client.now().checked_sub(id.time));
            is_left_for_others =
                handler.lacks_rule(fields) && age.is_some_and(|age| age < LEFT_FOR_OTHERS_MS);
            if is_left_for_others {
                break;
            }
            handler.apply(id, fields).await?;
            client.query::<()>(inbox, redis::cmd("XDEL").arg(inbox).arg(id)).await?;
        }
        if began.elapsed() < LEASE / 2 {
            client.query::<()>(lease, redis::cmd("DEL").arg(lease)).await?;
        }
        if is_left_for_others {
            sleep(Duration::from_millis(100)).await;
        }
    }
}
