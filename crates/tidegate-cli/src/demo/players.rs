//! Made-up visitors, a scraper and a password guesser. They go through the gate's own proxy, by a
//! door of their own that lets each name its address.

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow};
use tidegate_core::policy::Listen;
use tokio::time::sleep;

use crate::gate::Gate;
use crate::proxy::{Proxy, Sites};
use crate::reply::Response;
use crate::server::{Handler, Listener, Peer, Request, Timeouts};
use crate::upstream::Upstream;

const PLAYER: &str = "tidegate-player";
const SCRAPER: Ipv4Addr = Ipv4Addr::new(203, 0, 113, 66);
const GUESSER: Ipv4Addr = Ipv4Addr::new(203, 0, 113, 99);

struct Door(Proxy);

impl Handler for Door {
    async fn handle(&self, request: Request, peer: &Peer) -> Response {
        let named =
            request.headers().get(PLAYER).and_then(|address| address.to_str().ok()?.parse().ok());
        self.0.handle(request, &Peer::new(named.unwrap_or(peer.address))).await
    }
}

pub(super) fn start(gate: &Arc<Gate>) -> anyhow::Result<()> {
    let sites = Arc::new(Sites::prepare(
        gate.limiter.policy().proxy.as_ref().context("the demo has a proxy")?,
    )?);
    let door = Listener::bind(Listen((Ipv4Addr::LOCALHOST, 0).into()))?;
    let origin =
        format!("http://{}", door.address).parse().map_err(|error: String| anyhow!(error))?;
    let client = Arc::new(Upstream::new(origin, None, Duration::from_secs(5))?);
    gate.servers.serve(door, None, Timeouts::default(), Door(Proxy { gate: gate.clone(), sites }));

    type Move = fn(u32) -> (Ipv4Addr, &'static str, String);
    // Each with its mean pause in milliseconds.
    let players: [(u32, Move); 4] = [
        (60, |dice| {
            (
                Ipv4Addr::new(198, 51, 100, (dice % 80) as u8 + 1),
                "GET",
                format!("/shop/{}", dice % 977),
            )
        }),
        (400, |dice| {
            (Ipv4Addr::new(198, 51, 100, (dice % 3) as u8 + 1), "GET", "/shop/search".into())
        }),
        (70, |dice| (SCRAPER, "GET", format!("/shop/{}", dice % 977))),
        (500, |_| (GUESSER, "POST", "/login".into())),
    ];
    for (pause, next) in players {
        let client = client.clone();
        tokio::spawn(gate.draining.clone().run_until_cancelled_owned(async move {
            while let Ok(dice) = getrandom::u32() {
                let (address, method, target) = next(dice);
                let request = http::Request::builder()
                    .method(method)
                    .uri(target)
                    .header(PLAYER, address.to_string());
                let body = if method == "POST" { "password=guess" } else { "" };
                // A refusal is the point, and a failure is logged by the proxy.
                let _ = client.fetch(request.body(body.into()).expect("it is plain")).await;
                sleep(Duration::from_millis(((dice >> 16) % (2 * pause)).into())).await;
            }
        }));
    }
    Ok(())
}
