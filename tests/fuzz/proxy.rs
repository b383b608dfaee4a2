//! The `proxy` target: the PROXY protocol's header.
//!
//! A header must be awaited wherever it is cut, must not depend on what follows it, and must
//! name the addresses that stand in it. No input is awaited beyond the limit.

use std::net::{IpAddr, SocketAddr};

use leveret::base::limits::PROXY_HEADER_MAX_BYTES;
use leveret::runtime::proxy_header::{Header, parse};

const BINARY_PREFIX: &[u8] = b"\r\n\r\n\0\r\nQUIT\n";

pub fn run(input: &[u8]) {
    // The listener never buffers more.
    let input = &input[..input.len().min(PROXY_HEADER_MAX_BYTES)];
    match parse(input) {
        Ok(Some(header)) => examine(&header, &input[..header.bytes]),
        Ok(None) => assert!(input.len() < PROXY_HEADER_MAX_BYTES),
        Err(_) => assert!(parse(&[input, b"\r\n"].concat()).is_err(), "a refusal is final"),
    }
}

fn examine(header: &Header, bytes: &[u8]) {
    for cut in (0..bytes.len()).filter(|cut| *cut < 256 || bytes.len() - cut < 4) {
        assert_eq!(parse(&bytes[..cut]).unwrap(), None, "cut at {cut}");
    }
    for rest in [&b""[..], b"AMQP\0\0\x09\x01"] {
        assert_eq!(parse(&[bytes, rest].concat()).unwrap().as_ref(), Some(header));
    }
    match (bytes.strip_prefix(BINARY_PREFIX), header.ends) {
        (Some([command, _, high, low, rest @ ..]), ends) => {
            assert_eq!(rest.len(), usize::from(u16::from_be_bytes([*high, *low])));
            assert!(ends.is_none_or(|ends| *command == 0x21 && rest.starts_with(&packed(ends))));
        }
        (_, Some((client, called))) => {
            // The parser lets a space stand for the carriage return.
            let words: Vec<_> = str::from_utf8(bytes).unwrap().split([' ', '\r']).collect();
            assert_eq!(words[6..], ["\n"]);
            let end = |at: usize| (words[at].parse().unwrap(), words[at + 2].parse().unwrap());
            assert_eq!([end(2), end(3)], [client, called].map(|it| (it.ip(), it.port())));
        }
        (_, None) => assert!(bytes.starts_with(b"PROXY UNKNOWN")),
    }
}

/// The addresses as version 2 has them.
fn packed((client, called): (SocketAddr, SocketAddr)) -> Vec<u8> {
    let octets = |end: SocketAddr| match end.ip() {
        IpAddr::V4(ip) => ip.octets().to_vec(),
        IpAddr::V6(ip) => ip.octets().to_vec(),
    };
    let ports = [client, called].map(|end| end.port().to_be_bytes()).concat();
    [octets(client), octets(called), ports].concat()
}

pub fn seeds() -> Vec<Vec<u8>> {
    let binary = |command: u8, family: u8, rest: &[u8]| {
        [BINARY_PREFIX, &[command, family], &(rest.len() as u16).to_be_bytes(), rest].concat()
    };
    let ends =
        |client: &str, called: &str| packed((client.parse().unwrap(), called.parse().unwrap()));
    let (v4, v6) = (ends("192.0.2.7:4000", "192.0.2.1:5672"), ends("[2001:db8::7]:1", "[::1]:2"));
    vec![
        b"PROXY TCP4 192.0.2.7 192.0.2.1 4000 5672\r\nAMQP".into(),
        b"PROXY TCP6 2001:db8::7 ::ffff:192.0.2.1 1 65535\r\n".into(),
        b"PROXY TCP4 192.0.2.7 192.0.2.1 4000 0 \n".into(),
        b"PROXY UNKNOWN anything at all\r\n".into(),
        binary(0x21, 0x11, &[&v4[..], b"\x04\0\x01\0"].concat()),
        binary(0x21, 0x21, &v6),
        binary(0x21, 0x31, &[b'/'; 216]),
        binary(0x20, 0, &[]),
    ]
}
