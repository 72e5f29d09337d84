//! Simulated visitors, a scraper and a password guesser. They go through the gate's real proxy, on
//! a separate listener where each request names its own client address.

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use http::Method;
use tidegate_server::config::Listen;
use tidegate_server::{Listener, RunningGate, Upstream};
use tokio::time::sleep;

use super::client;

const ADDRESS_HEADER: &str = "tidegate-player";
const SCRAPER: Ipv4Addr = Ipv4Addr::new(203, 0, 113, 66);
const GUESSER: Ipv4Addr = Ipv4Addr::new(203, 0, 113, 99);

/// One kind of simulated client.
#[derive(Clone, Copy)]
enum Player {
    Shoppers,
    Searchers,
    Scraper,
    PasswordGuesser,
}

pub(super) fn start(gate: &RunningGate) -> anyhow::Result<()> {
    let listener = Listener::bind(Listen((Ipv4Addr::LOCALHOST, 0).into()))?;
    let client = Arc::new(client::connect(listener.address())?);
    gate.serve_simulated_clients(listener, ADDRESS_HEADER)?;
    for player in [Player::Shoppers, Player::Searchers, Player::Scraper, Player::PasswordGuesser] {
        gate.spawn_until_draining(player.play(client.clone()));
    }
    Ok(())
}

impl Player {
    async fn play(self, client: Arc<Upstream>) {
        while let Ok(random) = getrandom::u32() {
            let (method, target, body) = match self {
                Self::Shoppers | Self::Scraper => {
                    (Method::GET, format!("/shop/{}", random % 977), "")
                }
                Self::Searchers => (Method::GET, "/shop/search".into(), ""),
                Self::PasswordGuesser => (Method::POST, "/login".into(), "password=guess"),
            };
            let request = http::Request::builder()
                .method(method)
                .uri(target)
                .header(ADDRESS_HEADER, self.address(random).to_string())
                .body(body.into())
                .expect("the target and the header are valid");
            // Refusals are expected, and the proxy logs any failure.
            let _ = client.fetch(request).await;
            let pause_ms = (random >> 16) % (2 * self.mean_pause_ms());
            sleep(Duration::from_millis(pause_ms.into())).await;
        }
    }

    fn address(self, random: u32) -> Ipv4Addr {
        match self {
            Self::Shoppers => Ipv4Addr::new(198, 51, 100, (random % 80) as u8 + 1),
            Self::Searchers => Ipv4Addr::new(198, 51, 100, (random % 3) as u8 + 1),
            Self::Scraper => SCRAPER,
            Self::PasswordGuesser => GUESSER,
        }
    }

    fn mean_pause_ms(self) -> u32 {
        match self {
            Self::Shoppers => 60,
            Self::Searchers => 400,
            Self::Scraper => 70,
            Self::PasswordGuesser => 500,
        }
    }
}
