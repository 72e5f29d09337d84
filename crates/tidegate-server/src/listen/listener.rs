//! A listening TCP socket.

use std::io;
use std::net::SocketAddr;

use socket2::{SockRef, TcpKeepalive};
use tokio::net::{TcpListener, TcpSocket};

use crate::config::Listen;
use crate::socket::KEEPALIVE;

const BACKLOG: u32 = 4096;
/// How much of a response the kernel takes ahead of the client. By default that is megabytes, which
/// would hide a client that reads nothing, and cost memory outside the budget.
#[cfg(target_os = "linux")]
const MAX_UNSENT_BYTES: u32 = 256 << 10;

/// A TCP socket that is bound and listening.
pub struct Listener {
    pub(super) socket: TcpListener,
    pub(crate) address: SocketAddr,
}

/// An address is in use, or is not an address of this machine. Free it, or choose another.
#[derive(Debug, thiserror::Error)]
#[error("cannot listen on {address}")]
pub struct BindError {
    address: SocketAddr,
    source: io::Error,
}

impl Listener {
    /// Starts to listen on an address. Port 0 picks a free port.
    pub fn bind(Listen(address): Listen) -> Result<Self, BindError> {
        Self::open(address).map_err(|source| BindError { address, source })
    }

    /// Returns the address that the socket is bound to.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    fn open(address: SocketAddr) -> io::Result<Self> {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        // Accepted sockets inherit these.
        socket.set_nodelay(true)?;
        SockRef::from(&socket).set_tcp_keepalive(&TcpKeepalive::new().with_time(KEEPALIVE))?;
        #[cfg(target_os = "linux")]
        SockRef::from(&socket).set_tcp_notsent_lowat(MAX_UNSENT_BYTES)?;
        socket.bind(address)?;
        let socket = socket.listen(BACKLOG)?;
        Ok(Self { address: socket.local_addr()?, socket })
    }
}
