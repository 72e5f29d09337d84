//! The HTTP client with which the demo calls its own gate.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::anyhow;
use tidegate_core::policy;
use tidegate_server::Upstream;

const TIMEOUT: Duration = Duration::from_secs(5);

pub(super) fn connect(address: SocketAddr) -> anyhow::Result<Upstream> {
    let origin = format!("http://{address}")
        .parse::<policy::Upstream>()
        .map_err(|error| anyhow!("{error}"))?;
    Ok(Upstream::new(origin, None, TIMEOUT)?)
}
