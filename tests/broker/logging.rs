//! What the log says, and what it can never be made to say.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use leveret::protocol::amqp091::codec::PROTOCOL_HEADER;
use leveret::protocol::amqp091::codec::method::*;
use rustix::process::{Pid, Signal, kill_process};

use crate::harness::*;

#[test]
fn every_abnormal_close_names_the_client_and_the_cause() {
    let broker = Broker::start();
    let greeted = || {
        let mut raw = Raw::connect(broker.address());
        raw.write(PROTOCOL_HEADER);
        raw.method();
        raw
    };
    let fresh = || Raw::connect(broker.address());
    let mut failed = broker.raw();
    failed.call(
        0,
        ConnectionClose { reply_code: 541, reply_text: b"oops", class_id: 0, method_id: 0 },
    );
    for (mut raw, bytes, cause) in [
        (fresh(), &b"GET / HTTP/1.1\r\n"[..], "HTTP"),
        (fresh(), b"\x16\x03\x01\x02\0\x01\0\x01", "TLS"),
        (fresh(), b"AMQP\0\x01\0\0", "AMQP 1.0"),
        (greeted(), b"", "closed the socket"),
        (broker.raw(), b"", "closed the socket"),
        (broker.raw(), b"\x09\0\0\0\0\0\0\xce", "FRAME_ERROR"),
        (failed, b"", "541"),
    ] {
        raw.write(bytes);
        let client = raw.socket().local_addr().unwrap();
        _ = raw.socket().shutdown(std::net::Shutdown::Write);
        let line = broker.logged(&format!("from {client}"));
        assert!(line.contains(cause), "{line}");
    }
}

#[test]
fn ordinary_close_and_health_check_are_no_warning() {
    let mut broker = Broker::stopped().cores(1).started();
    drop(Raw::connect(broker.address()));
    let mut raw = broker.raw();
    raw.call(0, ConnectionClose { reply_code: 200, ..Default::default() });
    drop(raw);
    broker.client().close();
    broker.stop();
    assert!(!broker.log().contains("WARN"));
}

#[test]
fn client_cannot_forge_a_line_and_no_password_is_logged() {
    const FORGED: &str = "x\n2030-01-01T00:00:00Z ERROR forged\x1b[2J";
    for format in ["text", "json"] {
        let mut broker = Broker::stopped().flags(&["--log-format", format, "--log-level", "debug"]);
        broker = broker.env("RABBITMQ_DEFAULT_PASS", "right-secret").started();
        let address = broker.logged("listening for AMQP on ");
        let address = address.split('"').next().unwrap().parse().unwrap();
        Raw::connect(address).log_in(FORGED, "wrong-secret");
        let client = Client::connect(&format!("amqp://guest:right-secret@{address}/%2f")).unwrap();
        let reserved = format!("amq.{FORGED}").as_str().into();
        assert!(
            wait(client.channel.queue_declare(reserved, Default::default(), arguments([])))
                .is_err()
        );
        broker.stop();
        let log = broker.log();
        assert!(
            log.matches("forged").count() >= 2 && !log.contains("secret") && !log.contains('\x1b')
        );
        for line in log.lines() {
            assert!(!line.starts_with("2030"));
            let object = serde_json::from_str::<serde_json::Value>(line).unwrap_or_default();
            assert_eq!(
                object["message"].is_string() && object["level"].is_string(),
                format == "json"
            );
        }
    }
}

#[test]
fn stderr_that_nobody_reads_stalls_nothing() {
    struct Running(std::process::Child);
    impl Drop for Running {
        fn drop(&mut self) {
            _ = self.0.kill().and_then(|()| self.0.wait());
        }
    }
    let broker = Broker::stopped();
    let mut running = Running(broker.command().stderr(Stdio::piped()).spawn().unwrap());
    let mut lines = BufReader::new(running.0.stderr.take().unwrap()).lines().map(Result::unwrap);
    let address = lines.find_map(|line| line.split_once("for AMQP on ")?.1.parse().ok()).unwrap();
    let (mut raw, reserved) = (Raw::open(address), [&b"amq."[..], &[1; 250]].concat());
    // Each is a line of about a kilobyte, and together they overflow the pipe and the backlog.
    for _ in 0..4000 {
        raw.call(1, QueueDeclare { queue: &reserved, ..Default::default() });
        raw.send(1, ChannelCloseOk {});
        raw.call(1, ChannelOpen {});
    }
    // A stop ends the log, so that a missing line fails the test rather than hang it.
    kill_process(Pid::from_child(&running.0), Signal::TERM).unwrap();
    assert!(lines.any(|line| line.contains("lines of this log were dropped")));
}
