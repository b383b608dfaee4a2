//! The PROXY protocol's header, in versions 1 and 2, by which a load balancer names its client.

use std::net::SocketAddr;

use anyhow::{Result, bail, ensure};
use ppp::{PartialResult, v1, v2};

use crate::base::limits::PROXY_HEADER_MAX_BYTES;

/// The byte that follows the signature in a proxy's own connection: version 2, and command 0.
const V2_LOCAL: u8 = 0x20;
const V2_FIXED_BYTES: usize = 16;

#[derive(Debug, PartialEq)]
pub struct Header {
    pub bytes: usize,
    /// The client's address and the one that it called. A proxy's own health check has neither.
    pub ends: Option<(SocketAddr, SocketAddr)>,
}

/// The header that `input` begins with, or `None` if all of `input` is only a part of one.
pub fn parse(input: &[u8]) -> Result<Option<Header>> {
    let begins = |prefix: &[u8]| prefix.iter().zip(input).all(|(a, b)| a == b);
    let header = if begins(v2::PROTOCOL_PREFIX) {
        binary(input)?
    } else if begins(v1::PROTOCOL_PREFIX.as_bytes()) {
        text(input)?
    } else {
        bail!("it sent no PROXY header, and proxy-protocol is on");
    };
    ensure!(
        header.is_some() || input.len() < PROXY_HEADER_MAX_BYTES,
        "its PROXY header is longer than {PROXY_HEADER_MAX_BYTES} bytes"
    );
    Ok(header)
}

macro_rules! ends {
    ($ip:ident) => {
        Some((
            ($ip.source_address, $ip.source_port).into(),
            ($ip.destination_address, $ip.destination_port).into(),
        ))
    };
}

fn text(input: &[u8]) -> Result<Option<Header>> {
    // The parser takes a line that is cut inside an address for a wrong one.
    let Some(end) = input.iter().position(|&byte| byte == b'\n') else { return Ok(None) };
    let header = match v1::Header::try_from(&input[..=end]) {
        Ok(header) => header,
        Err(error) => bail!("its PROXY header is invalid: {error}"),
    };
    let ends = match header.addresses {
        v1::Addresses::Tcp4(ip) => ends!(ip),
        v1::Addresses::Tcp6(ip) => ends!(ip),
        v1::Addresses::Unknown => None,
    };
    Ok(Some(Header { bytes: end + 1, ends }))
}

fn binary(input: &[u8]) -> Result<Option<Header>> {
    // The family of a LOCAL header is to be ignored, and the parser would ask for its addresses.
    if let Some(&[V2_LOCAL, _family, high, low, ..]) = input.strip_prefix(v2::PROTOCOL_PREFIX) {
        let bytes = V2_FIXED_BYTES + usize::from(u16::from_be_bytes([high, low]));
        return Ok((bytes <= input.len()).then_some(Header { bytes, ends: None }));
    }
    let header = match v2::Header::try_from(input) {
        Ok(header) => header,
        Err(error) if error.is_incomplete() => return Ok(None),
        Err(error) => bail!("its PROXY header is invalid: {error}"),
    };
    let ends = match (header.command, header.addresses) {
        (v2::Command::Proxy, v2::Addresses::IPv4(ip)) => ends!(ip),
        (v2::Command::Proxy, v2::Addresses::IPv6(ip)) => ends!(ip),
        _ => None,
    };
    Ok(Some(Header { bytes: header.len(), ends }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn header_is_awaited_wherever_it_is_cut_and_leaves_what_follows() {
        let ends = |client: &str, called: &str| client.parse().ok().zip(called.parse().ok());
        let v4 = ends("192.0.2.7:4000", "192.0.2.1:5672");
        let v2 = |rest: &[u8]| [v2::PROTOCOL_PREFIX, rest].concat();
        let addresses = b"\x11\0\x10\xc0\0\x02\x07\xc0\0\x02\x01\x0f\xa0\x16\x28\x04\0\x01\0";
        for (header, ends) in [
            (b"PROXY TCP4 192.0.2.7 192.0.2.1 4000 5672\r\n".to_vec(), v4),
            (b"PROXY TCP6 2001:db8::7 ::1 1 2\r\n".to_vec(), ends("[2001:db8::7]:1", "[::1]:2")),
            (b"PROXY UNKNOWN\r\n".to_vec(), None),
            (v2(&[b"\x21", &addresses[..]].concat()), v4),
            (v2(&[b"\x20", &addresses[..]].concat()), None),
            (v2(b"\x20\x11\0\0"), None),
        ] {
            (0..header.len()).for_each(|cut| assert_eq!(parse(&header[..cut]).unwrap(), None));
            let found = parse(&[&header[..], b"AMQP\0\0\x09\x01"].concat()).unwrap();
            assert_eq!(found, Some(Header { bytes: header.len(), ends }));
        }
    }

    #[test]
    fn anything_else_is_refused_with_its_cause() {
        let endless = [&b"PROXY "[..], &[b'x'; PROXY_HEADER_MAX_BYTES]].concat();
        for (input, cause) in [
            (&b"AMQP"[..], "no PROXY header"),
            (b"PROXY TCP4 192.0.2 192.0.2.1 1 2\r\n", "invalid"),
            (b"PROXY TCP4\n", "invalid"),
            (&endless, "longer than"),
        ] {
            assert!(parse(input).unwrap_err().to_string().contains(cause));
        }
    }
}
