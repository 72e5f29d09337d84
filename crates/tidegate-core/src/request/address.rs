//! Parses IP addresses, and finds the IPv4 address inside an IPv6 one.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

/// Returns the address under which a client is counted. That is the IPv4 address inside a NAT64,
/// 6to4 or Teredo address, and otherwise `address` itself.
#[inline]
pub fn counted_address(address: IpAddr) -> IpAddr {
    match address {
        IpAddr::V4(_) => address,
        IpAddr::V6(v6) => embedded_ipv4(v6).map_or(address, IpAddr::V4),
    }
}

/// Returns the IPv4 address that a translated or tunnelled IPv6 address stands for.
pub(super) fn embedded_ipv4(address: Ipv6Addr) -> Option<Ipv4Addr> {
    let bits = address.to_bits();
    // Nothing proves that a tunnel's private address is one of this network's.
    let public = |bits: u32| {
        let inner = Ipv4Addr::from_bits(bits);
        let is_shared = matches!(inner.octets(), [0, ..] | [100, 64..128, ..]);
        let is_local = inner.is_private() || inner.is_loopback() || inner.is_link_local();
        (!is_shared && !is_local).then_some(inner)
    };
    match address.segments() {
        // IPv4-mapped and IPv4-translated; then NAT64's well-known and local-use prefixes.
        [0, 0, 0, 0, 0, 0xffff, ..] | [0, 0, 0, 0, 0xffff, 0, ..] => Some((bits as u32).into()),
        [0x64, 0xff9b, 0, 0, 0, 0, ..] | [0x64, 0xff9b, 1, _, 0, 0, ..] => {
            Some((bits as u32).into())
        }
        // 6to4, which gives the owner of one IPv4 address 65,536 networks.
        [0x2002, ..] => public((bits >> 80) as u32),
        // Teredo, in which all the clients of one server share a network.
        [0x2001, 0, ..] => public(!(bits as u32)),
        _ => None,
    }
}

/// Reads an address as proxies write it: perhaps with a port, brackets, quotes or a zone.
pub fn parse_address(text: &str) -> Option<IpAddr> {
    if let Ok(plain) = text.parse::<Ipv4Addr>() {
        return Some(plain.into());
    }
    let text = text.trim().trim_matches('"');
    let is_port = |port: &str| port.parse::<u16>().is_ok() || port.starts_with('_');
    let bare = match text.strip_prefix('[') {
        Some(rest) => {
            let (address, after) = rest.split_once(']')?;
            (after.is_empty() || is_port(after.strip_prefix(':')?)).then_some(address)?
        }
        None => match text.split_once(':') {
            Some((address, port)) if address.contains('.') && is_port(port) => address,
            // A ninth group can only be a port.
            _ if text.matches(':').count() == 8 && !text.contains("::") => without_port(text)?,
            _ => text,
        },
    };
    let bare = bare.split_once('%').map_or(bare, |(address, _zone)| address);
    bare.parse::<IpAddr>().ok().map(|address| address.to_canonical())
}

pub(super) fn without_port(text: &str) -> Option<&str> {
    text.rsplit_once(':')
        .filter(|(_, port)| port.parse::<u16>().is_ok())
        .map(|(address, _)| address)
}
