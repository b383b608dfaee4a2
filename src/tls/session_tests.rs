//! Two sessions joined by pipes in memory.

use std::collections::VecDeque;
use std::io::Read;

use rustls::{RootCertStore, SupportedProtocolVersion};

use super::*;
use crate::tls::provider;

/// One direction of a socket.
struct Pipe {
    bytes: VecDeque<u8>,
    capacity: usize,
}

impl Pipe {
    fn send(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let count = bytes.len().min(self.capacity - self.bytes.len());
        self.bytes.extend(&bytes[..count]);
        if count == 0 { Err(ErrorKind::WouldBlock.into()) } else { Ok(count) }
    }

    fn receive(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.bytes.make_contiguous();
        if self.bytes.is_empty() {
            Err(ErrorKind::WouldBlock.into())
        } else {
            self.bytes.read(buffer)
        }
    }
}

struct Pair {
    client: ClientSession,
    server: ServerSession,
    up: Pipe,
}

fn configs(version: &'static SupportedProtocolVersion) -> (ClientConfig, ServerConfig) {
    let made = rcgen::generate_simple_self_signed(["localhost".into()]).unwrap();
    let mut roots = RootCertStore::empty();
    roots.add(made.cert.der().clone()).unwrap();
    let client = ClientConfig::builder_with_provider(provider()).with_protocol_versions(&[version]);
    let client = client.unwrap().with_root_certificates(roots).with_no_client_auth();
    let server = ServerConfig::builder_with_provider(provider()).with_protocol_versions(&[version]);
    let key = made.signing_key.serialize_der().try_into().unwrap();
    let server =
        server.unwrap().with_no_client_auth().with_single_cert(vec![made.cert.into()], key);
    (client, server.unwrap())
}

fn pair(version: &'static SupportedProtocolVersion, capacity: usize) -> Pair {
    let (client, server) = configs(version);
    let mut client = ClientSession::connect(client.into(), "localhost").unwrap();
    let mut server = ServerSession::accept(server.into()).unwrap();
    let [mut up, mut down] = [(); 2].map(|()| Pipe { bytes: VecDeque::new(), capacity });
    while client.state().is_handshaking() || server.state().is_handshaking() {
        patiently(client.handshake(|it| down.receive(it), |it| up.send(it)));
        patiently(server.handshake(|it| up.receive(it), |it| down.send(it)));
    }
    Pair { client, server, up }
}

fn patiently<T: Default>(outcome: io::Result<T>) -> T {
    outcome.unwrap_or_else(|error| {
        assert_eq!(error.kind(), ErrorKind::WouldBlock, "{error}");
        T::default()
    })
}

#[test]
fn bytes_arrive_whole_however_the_socket_and_the_caller_cut_them() {
    let mut random = fastrand::Rng::with_seed(1);
    let text: Vec<u8> = std::iter::repeat_with(|| random.u8(..)).take(700 * KIB).collect();
    for (version, capacity) in rustls::ALL_VERSIONS.iter().flat_map(|v| [(v, 300), (v, 400 * KIB)])
    {
        let Pair { mut client, mut server, mut up } = pair(version, capacity);
        let (mut rest, mut received, mut buffer) = (&text[..], Vec::new(), vec![0; 256 * KIB]);
        while !rest.is_empty() {
            let offered = &rest[..rest.len().min(1 << random.u32(..20))];
            let slices: Vec<_> = offered.chunks(1 << random.u32(6..18)).map(IoSlice::new).collect();
            rest = &rest[patiently(client.write(&slices, |it| up.send(it)))..];
            let room = &mut buffer[..1 << random.u32(8..19)];
            let count = patiently(server.read(room, |it| up.receive(it)));
            received.extend_from_slice(&room[..count]);
            assert!(server.unread.len() <= RECORD_BYTES + RECEIVE_MIN_BYTES);
        }
        // The writer was told that all is taken, so it need not be called again.
        while let count @ 1.. = patiently(server.read(&mut buffer, |it| up.receive(it))) {
            received.extend_from_slice(&buffer[..count]);
        }
        assert!(received == text);
        assert_eq!(client.unsent.capacity() + server.unfinished.capacity(), 0);
    }
}

#[test]
fn little_is_kept_for_a_socket_that_fills_up() {
    let Pair { mut client, mut server, up } = pair(&rustls::version::TLS13, 100 * KIB);
    let (up, text) = (RefCell::new(up), Vec::from_iter((0..600 * KIB).map(|it| (it / 7) as u8)));
    let (mut rest, mut received, mut buffer) = (&text[..], Vec::new(), vec![0; 256 * KIB]);
    while received.len() < text.len() {
        let slices = Vec::from_iter(rest.chunks(30_000).map(IoSlice::new));
        let room_bytes = || (100 * KIB - up.borrow().bytes.len()) / 2;
        let send = |wire: &[u8]| up.borrow_mut().send(wire);
        rest = &rest[patiently(client.write_within(&slices, room_bytes, send))..];
        assert!(client.unsent.capacity() <= RECORD_BYTES + SEAL_BYTES);
        let count = patiently(server.read(&mut buffer, |it| up.borrow_mut().receive(it)));
        received.extend_from_slice(&buffer[..count]);
    }
    assert!(received == text);
}

#[test]
fn one_read_gathers_many_records_and_then_finds_the_end() {
    let Pair { mut client, mut server, mut up } = pair(&rustls::version::TLS13, 400 * KIB);
    client.write(&[IoSlice::new(&[7; 200 * KIB])], |it| up.send(it)).unwrap();
    client.close(|it| up.send(it));
    let mut read = || server.read(&mut vec![0; 256 * KIB], |it| up.receive(it)).unwrap();
    assert_eq!([read(), read()], [200 * KIB, 0]);
}

#[test]
fn altered_record_is_an_error_and_is_answered_with_an_alert() {
    let Pair { mut client, mut server, mut up } = pair(&rustls::version::TLS12, 400 * KIB);
    client.write(&[IoSlice::new(b"hello")], |it| up.send(it)).unwrap();
    *up.bytes.back_mut().unwrap() ^= 1;
    let error = server.read(&mut [0; 64], |it| up.receive(it)).unwrap_err();
    assert_eq!(error.to_string(), "TLS: cannot decrypt peer's message");
    server.close(|it| up.send(it));
    let error = client.read(&mut [0; 64], |it| up.receive(it)).unwrap_err();
    assert_eq!(error.to_string(), "TLS: received fatal alert: BadRecordMac");
}

#[test]
fn unfinished_handshake_message_can_end_in_any_way() {
    let start = b"\x16\x03\x01\0\x08\x01\0\xff\0abcd";
    let endless = b"\x16\x03\x01\0\x01x".repeat(TLS_UNFINISHED_MAX_BYTES);
    for (rest, cause) in [(&b""[..], "hung up"), (b"nonsense", "corrupt"), (&endless, "too long")] {
        let mut server = ServerSession::accept(configs(&rustls::version::TLS13).1.into()).unwrap();
        let mut input = Read::chain(&start[..], rest);
        let error = server.handshake(|it| input.read(it), |it| Ok(it.len())).unwrap_err();
        assert!(error.to_string().contains(cause), "{error}");
        server.close(|it| Ok(it.len()));
        assert!(server.write(&[IoSlice::new(b"late")], |it| Ok(it.len())).is_err());
    }
}
