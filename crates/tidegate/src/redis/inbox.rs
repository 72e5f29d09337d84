//! Taking the entries that other systems add to the inbox.

use std::sync::Arc;
use std::time::Duration;

use redis::aio::MultiplexedConnection;
use tokio::time::{Instant, sleep};

use super::Shared;
use super::dial::{PATIENCE, within};
use crate::engine::Engine;

/// How long one node has the inbox to itself. It stops taking entries long before.
const LEASE: Duration = Duration::from_secs(3);
/// For so many milliseconds, an entry for a rule that a node lacks is left to the others: during a
/// deploy their policies differ.
const LEFT_FOR_OTHERS: u64 = 600;
const INBOX_WAIT: Duration = Duration::from_secs(4);

/// An entry's id, and its fields and values in turn.
type Entry = (String, Vec<Vec<u8>>);

pub(super) async fn keep_inbox(engine: Arc<Engine>, shared: Arc<Shared>) {
    let mut reported = None;
    loop {
        let Err(cause) = match shared.router.connect(&shared.layout.inbox).await {
            Ok(connection) => read_inbox(&engine, &shared, connection).await,
            Err(cause) => Err(cause),
        };
        if shared.router.pause_after_failure().await && reported.as_ref() != Some(&cause) {
            tracing::warn!("cannot read {}, and will try again: {cause}", shared.layout.inbox);
            reported = Some(cause);
        }
    }
}

/// An entry is deleted once it is carried out, and only the holder of the lease takes any, so they
/// apply in order. If that node dies half way, another repeats the entry, to the same effect.
async fn read_inbox(
    engine: &Engine,
    shared: &Shared,
    mut blocked: MultiplexedConnection,
) -> Result<std::convert::Infallible, String> {
    let (inbox, lease) = (&shared.layout.inbox, &shared.layout.inbox_lease);
    loop {
        let mut wait = redis::cmd("XREAD");
        wait.arg("COUNT")
            .arg(1)
            .arg("BLOCK")
            .arg(INBOX_WAIT.as_millis() as u64)
            .arg("STREAMS")
            .arg(inbox)
            .arg(0);
        if within::<redis::Value>(INBOX_WAIT + PATIENCE, wait.query_async(&mut blocked)).await?
            == redis::Value::Nil
        {
            continue;
        }
        let began = Instant::now();
        if !shared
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
        let entries: Vec<Entry> = shared
            .query(inbox, redis::cmd("XRANGE").arg(inbox).arg("-").arg("+").arg("COUNT").arg(200))
            .await?;
        let mut leaves_it = false;
        for (id, fields) in entries.iter().take_while(|_| began.elapsed() < LEASE / 6) {
            let age =
                id.split('-').next().and_then(|time| shared.now().checked_sub(time.parse().ok()?));
            leaves_it = engine.lacks_rule(fields) && age.is_some_and(|age| age < LEFT_FOR_OTHERS);
            if leaves_it {
                break;
            }
            engine.obey(id, fields).await.map_err(|error| error.to_string())?;
            shared.query::<()>(inbox, redis::cmd("XDEL").arg(inbox).arg(id)).await?;
        }
        if began.elapsed() < LEASE / 2 {
            shared.query::<()>(lease, redis::cmd("DEL").arg(lease)).await?;
        }
        if leaves_it {
            sleep(Duration::from_millis(100)).await;
        }
    }
}
