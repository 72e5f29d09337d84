//! WebSockets: copying bytes between the client and the site.

use std::pin::pin;
use std::time::Duration;

use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tidegate::Slots;
use tokio::io::{AsyncWriteExt, copy};
use tokio::time::timeout;

/// How long one end of a WebSocket may stay after the other has gone.
const HALF_CLOSED_TIMEOUT: Duration = Duration::from_secs(5);

/// Copies bytes both ways between two upgraded connections. `_slots` are freed when it ends.
pub(super) async fn tunnel(client: OnUpgrade, site: OnUpgrade, _slots: Option<Slots>) {
    let Ok((client, site)) = tokio::try_join!(client, site) else { return };
    let (mut from_client, mut to_client) = tokio::io::split(TokioIo::new(client));
    let (mut from_site, mut to_site) = tokio::io::split(TokioIo::new(site));
    // Either end may vanish, and the other then sees its connection close.
    let mut up = pin!(async {
        drop((copy(&mut from_client, &mut to_site).await, to_site.shutdown().await))
    });
    let mut down = pin!(async {
        drop((copy(&mut from_site, &mut to_client).await, to_client.shutdown().await))
    });
    let _ = tokio::select! {
        () = &mut up => timeout(HALF_CLOSED_TIMEOUT, down).await,
        () = &mut down => timeout(HALF_CLOSED_TIMEOUT, up).await,
    };
}
