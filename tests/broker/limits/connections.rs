//! Handshakes, connections, channels and consumers, and clients that do not read.

use std::io::{ErrorKind, Write};
use std::net::SocketAddr;
use std::os::unix::process::CommandExt;
use std::time::{Duration, Instant};

use leveret::base::limits::*;
use leveret::message::{Properties, TableBuf, Value, frame};
use leveret::protocol::amqp091::codec::PROTOCOL_HEADER;
use leveret::protocol::amqp091::codec::method::*;
use rustix::process::{Resource, Rlimit, setrlimit};

use super::{refused, sleep_most_of, timed_out};
use crate::harness::*;

/// The connection, if the broker answers its greeting.
fn greeted(address: SocketAddr, before: &[u8]) -> Option<Raw> {
    let mut raw = Raw::connect(address);
    raw.socket().write_all(&[before, PROTOCOL_HEADER].concat()).ok()?;
    raw.try_method().is_some().then_some(raw)
}

fn tls_address(broker: &Broker) -> SocketAddr {
    broker.logged("listening for AMQPS on ").parse().unwrap()
}

#[test]
fn frame_before_the_login_is_small() {
    capped().withstands(|broker| {
        let password = |bytes: usize| "x".repeat(bytes);
        let code = |bytes| match Raw::connect(broker.address()).log_in("guest", &password(bytes)) {
            Method::ConnectionClose(close) => close.reply_code,
            other => panic!("{other:?}"),
        };
        assert_eq!(code(HANDSHAKE_FRAME_MAX_BYTES - 200), 403);
        assert_eq!(code(HANDSHAKE_FRAME_MAX_BYTES), 501);
    });
}

#[test]
fn proxy_header_has_only_so_many_bytes() {
    capped().flags(&["--proxy-protocol", "--remote-guest"]).withstands(|broker| {
        let header = |bytes: usize| {
            let mut header = b"\r\n\r\n\0\r\nQUIT\n\x20\0".to_vec();
            header.extend((bytes as u16 - 16).to_be_bytes());
            header.resize(bytes, 0);
            header
        };
        assert!(greeted(broker.address(), &header(PROXY_HEADER_MAX_BYTES)).is_some());
        assert!(greeted(broker.address(), &header(PROXY_HEADER_MAX_BYTES + 1)).is_none());
        broker.logged("PROXY header is longer");
    });
}

#[test]
fn message_of_a_tls_handshake_has_only_so_many_bytes() {
    capped().with_tls().withstands(|broker| {
        let greets = |hello_bytes: usize| {
            let mut config =
                leveret::tls::client_config(Some(&broker.path("ca.pem")), None).unwrap();
            config.alpn_protocols = vec![vec![b'x'; 255]; hello_bytes / 256];
            greeted(tunnel(tls_address(broker), b"", Some(config)), b"").is_some()
        };
        assert!(greets(TLS_UNFINISHED_MAX_BYTES - KIB));
        // Records of 1 KiB, which begin a hello of 60 KiB.
        let mut records = [b"\x16\x03\x01\x04\x00", &[0; KIB][..]].concat().repeat(33);
        records[5..9].copy_from_slice(b"\x01\x00\xf0\x00");
        let mut raw = Raw::connect(tls_address(broker));
        raw.write(&records);
        broker.logged("a handshake message is too long");
    });
}

#[test]
#[ignore = "scripts/endurance limits"]
fn hundreds_of_half_open_handshakes_end_at_their_time() {
    capped().with_tls().withstands(|broker| {
        let (plain, before) = (broker.address(), broker.descriptors());
        let mut nearly_a_frame = [PROTOCOL_HEADER, &frame::head(1, 0, 16_000)[..]].concat();
        nearly_a_frame.resize(16_000, 0);
        let beginnings = [
            (plain, &b""[..]),
            (plain, b"AMQ"),
            (plain, &nearly_a_frame),
            (tls_address(broker), b""),
            (tls_address(broker), b"\x16\x03\x01\x3f\xff\x01"),
        ];
        let (start, mut slow) = (Instant::now(), Raw::connect(plain));
        let open = |&(address, bytes): &(_, &[u8])| {
            let mut raw = Raw::connect(address);
            raw.write(bytes);
            raw
        };
        let mut sockets: Vec<_> = beginnings.iter().cycle().take(900).map(open).collect();
        sleep_most_of(HANDSHAKE_TIMEOUT_MS);
        assert!(matches!(slow.log_in("guest", "guest"), Method::ConnectionTune(_)));
        assert!(broker.descriptors() > before + sockets.len());
        // What it has done since buys it no time.
        assert!(slow.frame().is_none());
        timed_out(start, HANDSHAKE_TIMEOUT_MS);
        until("the sockets to be closed", || broker.descriptors() <= before);
        timed_out(start, HANDSHAKE_TIMEOUT_MS);
        sockets.clear();
    });
}

#[test]
#[ignore = "scripts/endurance limits"]
fn oldest_of_too_many_handshakes_is_dropped_for_a_new_client() {
    capped().flags(&["--proxy-protocol", "--remote-guest"]).withstands(|broker| {
        let (address, header) = (broker.address(), b"PROXY UNKNOWN\r\n");
        let mut sockets: Vec<_> =
            (1..PENDING_HANDSHAKES_MAX).map(|_| Raw::connect(address)).collect();
        assert!(greeted(address, header).is_some() && !broker.log().contains("the slowest of"));
        sockets.push(Raw::connect(address));
        assert!(greeted(address, header).is_some());
        assert!(sockets[0].frame().is_none());
        broker.logged("the slowest of");
        sockets[1].write(header);
        assert!(matches!(sockets[1].log_in("guest", "guest"), Method::ConnectionTune(_)));
    });
}

/// Connects until it is turned away, which must be at about `expected`, and then makes room.
fn fill_up(broker: &Broker, expected: usize, complaint: &str) {
    let (address, mut feed) = (broker.address(), Feed::to(broker, "q", 64 * KIB));
    broker.raw().queue("q", &TableBuf::default());
    let mut sockets: Vec<_> = (0..2 * expected).map_while(|_| greeted(address, b"")).collect();
    assert!(sockets.len().abs_diff(expected) < 40, "{} were let in", sockets.len());
    broker.logged(complaint);
    // The store still has descriptors for its journals and segments.
    feed.publish(0..1000);
    sockets.truncate(expected / 2);
    until("room for clients", || broker.descriptors() < expected);
    broker.expect_numbered("q", 0..1000);
}

#[test]
fn running_out_of_descriptors_refuses_only_new_clients() {
    let mut broker = capped();
    let (mut command, limit) =
        (broker.command(), Rlimit { current: Some(300), maximum: Some(300) });
    // SAFETY: the closure makes one system call, and allocates nothing.
    unsafe { command.pre_exec(move || Ok(setrlimit(Resource::Nofile, limit)?)) };
    broker.launch(command).unwrap();
    broker.withstands(|broker| fill_up(broker, 240, "open files is nearly reached"));
}

#[test]
#[ignore = "scripts/endurance limits"]
fn memory_limit_bounds_connections() {
    let expected = capped_settings().connections_max();
    capped().withstands(|broker| fill_up(broker, expected, "has room for only"));
}

#[test]
fn channels_are_bounded_on_a_connection_and_on_a_core() {
    capped().withstands(|broker| {
        let mut raw = broker.raw();
        raw.open_channels(2..=2047).unwrap();
        refused(raw.open_channels(2048..=2048), 530, "channel_max");
        // Thirteen mebibytes hold six such connections. Each flush counts what has been opened.
        let mut hogs: Vec<_> = (0..9).map(|_| broker.raw()).collect();
        let fill = |raw: &mut Raw| {
            raw.open_channels(2..=1023).and_then(|()| raw.open_channels(1024..=2047))
        };
        let outcomes: Vec<_> = hogs.iter_mut().map(fill).collect();
        assert!(outcomes[..6].iter().all(Result::is_ok));
        refused(outcomes.into_iter().collect(), 530, "no room for another channel");
        broker.raw().open_channels(2..=10).unwrap();
    });
}

#[test]
fn consumers_are_bounded_by_their_memory() {
    capped().withstands(|broker| {
        let large = TableBuf::default().with("note", Value::Bytes(&[0; 100 * KIB]));
        for (arguments, least) in [(TableBuf::default(), 25_000), (large, 65)] {
            let mut raw = broker.raw().for_bulk();
            raw.queue("q", &TableBuf::default());
            let consume =
                BasicConsume { queue: b"q", arguments: arguments.as_table(), ..Default::default() };
            let (granted, refusal) = raw.bulk(100_000, |_, on| encoded(on, consume)).unwrap_err();
            refused(Err(refusal), 530, "no room for another consumer");
            assert!(granted > least, "{granted}");
            broker.raw().consume("q", true);
        }
    });
}

#[test]
#[ignore = "scripts/endurance limits"]
fn channel_has_only_so_many_consumers() {
    with_memory(512).withstands(|broker| {
        let mut raw = broker.raw();
        raw.queue("q", &TableBuf::default());
        let consume = BasicConsume { queue: b"q", ..Default::default() };
        let quietly = encoded(1, BasicConsume { no_wait: true, ..consume });
        raw.write(&quietly.repeat(CHANNEL_CONSUMERS_MAX - 1));
        raw.must(consume);
        broker.end_phase("consuming");
        let qos = |prefetch_count| {
            encoded(1, BasicQos { prefetch_size: 0, prefetch_count, global: true })
        };
        raw.write(&[qos(1), qos(0)].concat().repeat(50));
        (0..100).for_each(|_| raw.outcome().unwrap());
        broker.end_phase("changing their prefetch");
        refused(raw.attempt(consume), 530, "consumers per channel");
    });
}

/// Each client writes `request` over and over, and reads nothing, until all have been stopped.
fn never_read(broker: &Broker, clients: usize, request: &[u8]) -> Vec<Raw> {
    let requests = request.repeat(64 * KIB / request.len() + 1);
    let mut sockets: Vec<_> = (0..clients).map(|_| (broker.raw(), 0)).collect();
    for (raw, _) in &sockets {
        raw.socket().set_nonblocking(true).unwrap();
        socket2::SockRef::from(raw.socket()).set_send_buffer_size(256 * KIB).unwrap();
    }
    let mut progress = Instant::now();
    while progress.elapsed() < Duration::from_secs(1) {
        for (raw, sent_bytes) in &mut sockets {
            match raw.socket().write(&requests[*sent_bytes % requests.len()..]) {
                Ok(bytes) => (*sent_bytes, progress) = (*sent_bytes + bytes, Instant::now()),
                Err(error) => assert_eq!(error.kind(), ErrorKind::WouldBlock),
            }
            assert!(*sent_bytes < 1 << 30, "the broker goes on reading");
        }
        std::thread::sleep(Duration::from_millis(1));
    }
    sockets.into_iter().map(|(raw, _)| raw).collect()
}

fn unroutable(body_bytes: usize) -> Vec<u8> {
    let mut frames = encoded(1, BasicPublish { mandatory: true, ..Default::default() });
    frame::write_header(&mut frames, 1, body_bytes, |out| Properties::default().encode(out));
    frame::write_body(&mut frames, 1, &vec![0; body_bytes], 128 * KIB);
    frames
}

#[test]
#[ignore = "scripts/endurance limits"]
fn client_that_never_reads_is_stopped_and_goes_on_when_it_does() {
    capped().withstands(|broker| {
        broker.raw().queue("q", &TableBuf::default());
        let confirmed = [
            encoded(1, ConfirmSelect::default()),
            Raw::publish_frames("", "q", Properties::default(), b""),
        ];
        let get = encoded(1, BasicGet { queue: b"q", no_ack: false });
        for request in [encoded(1, BasicQos::default()), unroutable(1000), confirmed.concat(), get]
        {
            let mut raw = never_read(broker, 1, &request).remove(0);
            raw.socket().set_nonblocking(false).unwrap();
            (0..2000).for_each(|_| raw.outcome().unwrap());
        }
    });
}

#[test]
#[ignore = "scripts/endurance limits"]
fn hundreds_of_clients_that_never_read_share_a_budget() {
    with_memory(128).withstands(|broker| drop(never_read(broker, 400, &unroutable(1000))));
}
