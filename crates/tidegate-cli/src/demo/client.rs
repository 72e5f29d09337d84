//! The HTTP client with which the demo calls its own gate.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::anyhow;
use tidegate_server::Upstream;
use tidegate_server::config;

const TIMEOUT: Duration = Duration::from_secs(5);

pub(super) fn connect(address: SocketAddr) -> anyhow::Result<Upstream> {
    let origin = format!("http://{address}")
        .parse::<config::Upstream>()
        .map_err(|error| anyhow!("{error}"))?;
    Ok(Upstream::new(origin, None, TIMEOUT)?)
}
