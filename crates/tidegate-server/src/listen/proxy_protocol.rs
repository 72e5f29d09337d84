//! HAProxy's PROXY protocol, in which a load balancer names its client before the first request.

use std::net::IpAddr;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use ppp::{PartialResult, v1, v2};

use super::client_socket::ClientSocket;
use crate::log_throttle::LogThrottle;

/// The length of the longest version 1 header.
const MAX_TEXT_LENGTH: usize = 107;
const WARNING_LIFETIME: Duration = Duration::from_mins(10);

/// Tells the operator of a trusted proxy that sends no valid header.
#[derive(Default)]
pub(super) struct MissingHeader {
    /// The last such proxy, and when it connected.
    latest: Mutex<Option<(IpAddr, Instant)>>,
    log: LogThrottle,
}

#[derive(Debug, PartialEq)]
pub(super) enum HeaderError {
    /// The connection ended before the header did, as that of a health check may.
    Closed,
    Invalid,
}

#[derive(Debug, PartialEq)]
struct Header {
    length: usize,
    /// It is `None` for a connection of the load balancer's own, and for a client with no IP address.
    client: Option<IpAddr>,
}

impl MissingHeader {
    /// Records that a connection from `proxy` has begun with no valid header.
    pub(super) fn note(&self, proxy: IpAddr) {
        *self.latest.lock() = Some((proxy, Instant::now()));
        if self.log.should_log()
            && let Some(warning) = self.warning()
        {
            tracing::warn!("{warning}");
        }
    }

    /// Returns a warning if that has happened lately.
    pub(super) fn warning(&self) -> Option<String> {
        let (proxy, _) =
            self.latest.lock().filter(|(_, time)| time.elapsed() < WARNING_LIFETIME)?;
        Some(format!(
            "closed a connection from the trusted proxy {proxy}, which began with no valid PROXY \
             header: have it send one, or turn off proxy.proxy_protocol"
        ))
    }
}

/// Reads a header of version 1 or 2 from `socket`, and returns the client that it names.
pub(super) async fn read_client(socket: &mut ClientSocket) -> Result<Option<IpAddr>, HeaderError> {
    loop {
        socket.read_ahead().await.map_err(|_| HeaderError::Closed)?;
        if let Some(Header { length, client }) = parse(socket.unread())? {
            socket.skip(length);
            return Ok(client.map(|client| client.to_canonical()));
        }
    }
}

/// Returns whether `bytes` begin with a whole and valid header.
pub(super) fn is_header(bytes: &[u8]) -> bool {
    matches!(parse(bytes), Ok(Some(_)))
}

/// Parses the header at the start of `bytes`. Returns `None` if more of it is needed.
fn parse(bytes: &[u8]) -> Result<Option<Header>, HeaderError> {
    if bytes.starts_with(b"P") {
        if !bytes.contains(&b'\n') && bytes.len() < MAX_TEXT_LENGTH {
            return Ok(None);
        }
        let header = v1::Header::try_from(bytes).map_err(|_| HeaderError::Invalid)?;
        let client = match header.addresses {
            v1::Addresses::Tcp4(addresses) => Some(addresses.source_address.into()),
            v1::Addresses::Tcp6(addresses) => Some(addresses.source_address.into()),
            v1::Addresses::Unknown => None,
        };
        return Ok(Some(Header { length: header.header.len(), client }));
    }
    let header = v2::Header::try_from(bytes);
    if header.is_incomplete() {
        return Ok(None);
    }
    let header = header.map_err(|_| HeaderError::Invalid)?;
    let client = match (header.command, header.addresses) {
        (v2::Command::Proxy, v2::Addresses::IPv4(addresses)) => {
            Some(addresses.source_address.into())
        }
        (v2::Command::Proxy, v2::Addresses::IPv6(addresses)) => {
            Some(addresses.source_address.into())
        }
        _ => None,
    };
    Ok(Some(Header { length: header.len(), client }))
}

#[cfg(test)]
mod tests {
    use super::*;

    const SIGNATURE: &[u8] = b"\r\n\r\n\0\r\nQUIT\n";

    #[test]
    fn a_header_is_read_however_it_is_split() {
        let addresses = [192, 0, 2, 1, 10, 0, 0, 1, 0, 1, 0, 80];
        for (header, client) in [
            (b"PROXY TCP4 192.0.2.1 10.0.0.1 1 80\r\n".to_vec(), Some("192.0.2.1")),
            (b"PROXY TCP6 2001:db8::1 ::1 1 80\r\n".to_vec(), Some("2001:db8::1")),
            (b"PROXY UNKNOWN\r\n".to_vec(), None),
            ([SIGNATURE, &[0x21, 0x11, 0, 12], &addresses].concat(), Some("192.0.2.1")),
            (
                [SIGNATURE, &[0x21, 0x11, 0, 16], &addresses, &[4, 0, 1, 0]].concat(),
                Some("192.0.2.1"),
            ),
            ([SIGNATURE, &[0x20, 0x11, 0, 12], &addresses].concat(), None),
            ([SIGNATURE, &[0x20, 0, 0, 0]].concat(), None),
        ] {
            for length in 1..header.len() {
                assert_eq!(parse(&header[..length]), Ok(None), "{length} of {header:?}");
            }
            let client = client.map(|client| client.parse().unwrap());
            let expected = Header { length: header.len(), client };
            assert_eq!(parse(&[&header[..], b"GET / HTTP/1.1\r\n"].concat()), Ok(Some(expected)));
        }
    }

    #[test]
    fn anything_else_is_invalid() {
        let long = [b'P'; MAX_TEXT_LENGTH];
        for start in [
            &b"GET / HTTP"[..],
            b"POST / HTTP/1.1\r\n",
            b"PROXY TCP4 a b 1 2\r\n",
            b"\x16\x03",
            &long,
        ] {
            assert_eq!(parse(start), Err(HeaderError::Invalid), "{start:?}");
        }
    }
}
