//! Many slow clients at once.

use futures_util::future::join_all;
use tokio::io::AsyncWriteExt;

use crate::client::{connect, send, until};
use crate::gate::Gate;
use crate::site::Site;

#[tokio::test(flavor = "multi_thread")]
async fn unfinished_bodies_share_a_cap_that_small_ones_never_meet() {
    let site = Site::start().await;
    let rule = "[[rule]]\nname = 'r'\nkey = 'form.user'\nlimit = '1000000/1m'";
    let gate = Gate::before(site.address, rule);
    let post = async |length: usize| {
        let headers = [("content-type", "application/x-www-form-urlencoded")];
        send(gate.proxy(), "POST /", &headers, &format!("user=a&b={}", "c".repeat(length)))
            .await
            .status
    };
    let unfinished = format!(
        "POST / HTTP/1.1\r\nHost: a\r\nContent-Length: 1040000\r\n\r\n{}",
        "c".repeat(1_039_999)
    );
    let mut slow = Vec::new();
    for _ in 0..80 {
        let mut stream = connect(gate.proxy()).await;
        // The gate may have turned it away already.
        let _ = stream.write_all(unfinished.as_bytes()).await;
        slow.push(stream);
    }
    until("large bodies are turned away", async || post(1_040_000).await == 503).await;
    assert_eq!(join_all((0..20).map(|_| post(10_000))).await, [200; 20]);

    drop(slow);
    until("there is room again", async || post(1_040_000).await == 200).await;
}
