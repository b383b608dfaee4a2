//! The management API: sizes, counts and slow requests.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::thread;
use std::time::{Duration, Instant};

use leveret::base::limits::*;
use leveret::base::settings::Settings;
use leveret::message::{Properties, TableBuf};
use serde_json::json;

use super::{sleep_most_of, timed_out};
use crate::harness::*;

const LOGIN: &str = "Host: localhost\r\nAuthorization: Basic Z3Vlc3Q6Z3Vlc3Q=\r\n";

/// A connection that is kept from one request to the next.
struct Line(BufReader<TcpStream>);

impl Line {
    fn open(broker: &Broker) -> Self {
        let socket = TcpStream::connect(broker.api().address).unwrap();
        socket.set_read_timeout(Some(2 * TIMEOUT)).unwrap();
        Self(BufReader::new(socket))
    }

    /// A broker that has refused the request may have stopped reading.
    fn send(&mut self, text: &str) -> &mut Self {
        _ = self.0.get_ref().write_all(text.as_bytes());
        self
    }

    /// Reads an answer. `None` if the broker hangs up instead.
    fn status(&mut self) -> Option<u16> {
        let lines = self.0.by_ref().lines().map_while(Result::ok);
        let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
        let length = head.iter().find_map(|it| it.strip_prefix("content-length: ")?.parse().ok());
        self.0.read_exact(&mut vec![0; length.unwrap_or(0)]).ok()?;
        head.first()?[9..12].parse().ok()
    }

    fn ask(&mut self) -> Option<u16> {
        self.send(&format!("GET /api/whoami HTTP/1.1\r\n{LOGIN}\r\n")).status()
    }
}

#[test]
fn head_and_names_have_only_so_many_bytes() {
    capped().withstands(|broker| {
        let padded = |bytes: usize| {
            let head =
                format!("GET /api/whoami HTTP/1.1\r\n{LOGIN}X: {}\r\n\r\n", "x".repeat(bytes));
            Line::open(broker).send(&head).status()
        };
        assert_eq!(padded(HTTP_HEAD_MAX_BYTES - 200), Some(200));
        assert!(matches!(padded(HTTP_HEAD_MAX_BYTES), Some(431) | None));
        let named =
            |bytes| broker.api().status("PUT", &format!("queues/%2F/{}", "q".repeat(bytes)));
        assert_eq!([255, 256].map(named), [201, 400]);
    });
}

#[test]
fn each_kind_of_body_has_its_size() {
    let settings = Settings { message_max_bytes: 3 * MIB, ..capped_settings() };
    capped().flags(&["--max-message-size", "3MiB"]).withstands(|broker| {
        let publish =
            r#"{"properties":{},"routing_key":"","payload":"","payload_encoding":"string"}"#;
        for (method, path, json, max_bytes) in [
            ("PUT", "queues/%2F/q", "{}", HTTP_BODY_MAX_BYTES),
            ("POST", "exchanges/%2F/amq.direct/publish", publish, 4 * MIB + HTTP_BODY_MAX_BYTES),
            ("POST", "definitions", r#"{"queues":[]}"#, settings.import_max_bytes()),
        ] {
            let body = json.to_owned() + &" ".repeat(max_bytes - json.len());
            let (status, answer) = broker.api().send(method, path, body.as_bytes());
            assert!(status < 300, "{path}: {answer}");
            let longer = broker.api().header("Content-Length", &(max_bytes + 1).to_string());
            assert_eq!(longer.status(method, path), 413, "{path}");
        }
        let chunk = " ".repeat(HTTP_BODY_MAX_BYTES + 1);
        let head =
            format!("PUT /api/queues/%2F/q HTTP/1.1\r\n{LOGIN}Transfer-Encoding: chunked\r\n");
        let request = format!("{head}\r\n{:x}\r\n{chunk}", chunk.len());
        assert_eq!(Line::open(broker).send(&request).status(), Some(413));
    });
}

#[test]
fn pages_have_only_so_many_rows() {
    capped().withstands(|broker| {
        broker.raw().queue("q", &TableBuf::default());
        for (path, max) in [
            ("queues?page=1&page_size=", PAGE_SIZE_MAX),
            ("queues/%2F/q/browse?count=", BROWSE_COUNT_MAX),
        ] {
            let status = |count| broker.api().status("GET", &format!("{path}{count}"));
            assert_eq!([max, max + 1].map(status), [200, 400], "{path}");
        }
    });
}

#[test]
#[ignore = "scripts/endurance limits"]
fn many_large_publishes_and_gets_at_once_take_turns() {
    capped().withstands(|broker| {
        let (api, mut raw) = (broker.api(), broker.raw());
        raw.queue("q", &TableBuf::default());
        let together = |path: &str, body: serde_json::Value, check: fn(String)| {
            let body = body.to_string();
            let post = || match api.send("POST", path, body.as_bytes()) {
                (200, answer) => check(answer),
                refusal => panic!("{refusal:?}"),
            };
            thread::scope(|scope| (0..24).for_each(|_| _ = scope.spawn(post)));
        };
        (0..64).for_each(|_| raw.publish("", "q", Properties::default(), &vec![b'x'; MIB]));
        assert_eq!(raw.ready("q"), 64);
        let get = json!({"count": 64, "ackmode": "ack_requeue_true", "encoding": "auto"});
        together("queues/%2F/q/get", get, |answer| assert!(answer.len() < HTTP_GET_MAX_BYTES + 2 * MIB));
        let payload = "x".repeat(16 * MIB);
        let publish =
            json!({"properties": {}, "routing_key": "q", "payload": payload, "payload_encoding": "string"});
        together("exchanges/%2F/amq.default/publish", publish, drop);
        until("all to be there", || raw.ready("q") == 64 + 24);
    });
}

#[test]
fn silent_connections_give_way_to_one_that_asks() {
    let broker = with_memory(40).started();
    // They would take more than half of the memory that is idle.
    let mut silent: Vec<_> =
        (0..12 * MIB / HTTP_CONNECTION_BYTES).map(|_| Line::open(&broker)).collect();
    assert_eq!(Line::open(&broker).ask(), Some(200));
    assert_eq!(silent[0].ask(), None);
}

/// Declares queues whose list has many times the memory that HTTP may take.
fn declare_for_a_long_list(broker: &Broker) -> usize {
    let note = "\u{1}".repeat(1000);
    let queue =
        |number| json!({"name": format!("q{number}"), "vhost": "/", "arguments": {"note": note}});
    for first in (0..1000).step_by(100) {
        let file = json!({"queues": (first..first + 100).map(queue).collect::<Vec<_>>()});
        assert_eq!(broker.api().send("POST", "definitions", file.to_string().as_bytes()).0, 204);
    }
    1000
}

#[test]
fn long_list_is_served_whole_under_a_small_limit_while_others_do_not_read_theirs() {
    let broker = with_memory(64).started();
    let count = declare_for_a_long_list(&broker);
    let deaf = |_| {
        let mut line = Line::open(&broker);
        line.send(&format!("GET /api/queues HTTP/1.1\r\n{LOGIN}\r\n"));
        line
    };
    let _deaf: Vec<_> = (0..HTTP_CONNECTIONS_MIN + 4).map(deaf).collect();
    assert_eq!(broker.api().status("GET", "health/checks/alarms"), 200);
    let list = broker.api().get("queues");
    assert_eq!(list.as_array().unwrap().len(), count);
    assert_eq!(list[count - 1]["arguments"]["note"].as_str().unwrap().len(), 1000);
}

#[test]
fn get_whose_client_does_not_read_gives_way_and_loses_no_message() {
    let broker = with_memory(64).started();
    let mut raw = broker.raw();
    raw.queue("q", &TableBuf::default());
    (0..4).for_each(|_| raw.publish("", "q", Properties::default(), &vec![b'x'; MIB]));
    assert_eq!(raw.ready("q"), 4);
    let get = json!({"count": 4, "ackmode": "ack_requeue_false", "encoding": "auto"}).to_string();
    let mut deaf = Line::open(&broker);
    let head = format!("POST /api/queues/%2F/q/get HTTP/1.1\r\n{LOGIN}");
    deaf.send(&format!("{head}Content-Length: {}\r\n\r\n{get}", get.len()));
    deaf.0.fill_buf().unwrap();
    assert_eq!(broker.api().status("GET", "queues"), 200);
    until("them to be back", || raw.ready("q") == 4);
    assert_eq!(deaf.status(), None);

    let (status, answer) = broker.api().send("POST", "queues/%2F/q/get", get.as_bytes());
    let messages: Vec<serde_json::Value> = serde_json::from_str(&answer).unwrap();
    assert_eq!((status, messages.len(), raw.ready("q")), (200, 4, 0));
}

#[test]
fn json_that_would_take_more_memory_than_there_is_is_refused() {
    let broker = with_memory(40).started();
    let nested = json!({"arguments": {"a": vec![json!({"": 0}); HTTP_BODY_MAX_BYTES / 8]}});
    let (status, answer) = broker.api().send("PUT", "queues/%2F/q", nested.to_string().as_bytes());
    assert!(status == 503 && answer.contains("memory-limit"), "{answer}");
    let many = format!("queues?{}", "a&".repeat(HTTP_PARAMETERS_MAX));
    assert_eq!(broker.api().status("GET", &many), 400);
}

/// Sends the last part of a request late, or a byte of it every second without ever ending.
fn send_slowly(
    broker: &Broker,
    beginning: &str,
    end: &str,
    limit_ms: u64,
    statuses: [Option<u16>; 2],
) {
    let (start, [mut late, mut endless]) = (Instant::now(), [(); 2].map(|()| Line::open(broker)));
    late.send(beginning);
    endless.send(beginning);
    while start.elapsed() < Duration::from_millis(limit_ms - 2000) {
        thread::sleep(Duration::from_secs(1));
        endless.send(" ");
    }
    assert_eq!([late.send(end).status(), endless.status()], statuses);
    timed_out(start, limit_ms);
}

#[test]
#[ignore = "scripts/endurance limits"]
fn slow_head_and_slow_body_are_cut_off_at_their_times() {
    capped().withstands(|broker| {
        let head = format!("GET /api/whoami HTTP/1.1\r\n{LOGIN}X: x");
        send_slowly(broker, &head, "\r\n\r\n", HTTP_HEAD_MS, [Some(200), None]);
        let head = format!("PUT /api/queues/%2F/q HTTP/1.1\r\n{LOGIN}Content-Length: 100\r\n\r\n");
        send_slowly(
            broker,
            &head,
            &format!("{:100}", "{}"),
            HTTP_REQUEST_MS,
            [Some(201), Some(408)],
        );
    });
}

#[test]
#[ignore = "scripts/endurance limits"]
fn old_connection_takes_no_more_requests_and_one_that_never_reads_is_cut() {
    capped().withstands(|broker| {
        let mut raw = broker.raw();
        raw.queue("q", &TableBuf::default());
        (0..24).for_each(|_| raw.publish("", "q", Properties::default(), &vec![b'x'; MIB]));
        assert_eq!(raw.ready("q"), 24);
        let (start, [mut busy, mut deaf]) = (Instant::now(), [(); 2].map(|()| Line::open(broker)));
        let get =
            json!({"count": 24, "ackmode": "ack_requeue_true", "encoding": "auto"}).to_string();
        let head = format!("POST /api/queues/%2F/q/get HTTP/1.1\r\n{LOGIN}");
        deaf.send(&format!("{head}Content-Length: {}\r\n\r\n{get}", get.len()));
        while busy.ask().is_some() {
            thread::sleep(Duration::from_secs(1));
        }
        timed_out(start, HTTP_CONNECTION_MS);
        sleep_most_of(HTTP_CONNECTION_MS - 1000);
        let before = broker.descriptors();
        until("the connection to be cut", || broker.descriptors() < before);
        timed_out(start, 2 * HTTP_CONNECTION_MS);
    });
}
