//! Streams: offsets, filters and retention.

use super::*;
use crate::harness::{transient, until};

fn stream() -> (&'static str, AMQPValue) {
    ("x-queue-type", word("stream"))
}

fn from(client: &Client, offset: AMQPValue) -> Consumer {
    client.consume_with("log", 64, arguments([("x-stream-offset", offset)]))
}

fn offset(delivery: &Delivery) -> i64 {
    header(delivery, "x-stream-offset").unwrap().as_long_long_int().unwrap()
}

#[test]
fn messages_and_their_offsets_survive_a_crash() {
    let mut broker = Broker::start();
    let client = broker.client();
    client.declare("log", [stream()]);
    client.publish("", "log", transient(), ["0", "1", "2"]);
    assert_eq!(client.read(from(&client, word("first")), 3, text), ["0", "1", "2"]);

    let client = broker.crash();
    let readers = [(word("first"), 0), (word("1h"), 0), (number(2), 2), (word("next"), 3)];
    let readers = readers.map(|(start, first)| (from(&client, start), first));
    client.send("log", "3");
    for (reader, first) in readers {
        let read = client.read(reader, 4 - first, |it| (offset(it), text(it)));
        assert!(read.into_iter().eq((first..4).map(|it| (it.into(), it.to_string()))));
    }
}

#[test]
fn stream_larger_than_memory_is_read_from_anywhere() {
    with_little_memory(|client| {
        client.declare("log", [stream()]);
        client.publish("", "log", persistent(), large(0..BACKLOG));
        for first in [700, 0] {
            let reader = from(client, number(first.into()));
            let read = client.read(reader, BACKLOG - first, |it| (offset(it), filling(it)));
            assert!(read.into_iter().eq((first..BACKLOG).map(|it| (it.into(), it))));
        }
    });
}

#[test]
fn filter_passes_only_its_values_and_uses_no_credit_on_others() {
    let broker = Broker::start();
    let client = broker.client();
    client.declare("log", [stream()]);
    for value in ["red", "green", "", "blue", "red"] {
        let valued = with_headers([("x-stream-filter-value", word(value))]);
        client.publish("", "log", if value.is_empty() { persistent() } else { valued }, [value]);
    }
    for (filter, unfiltered, offsets) in [
        (word("red"), false, &[0, 4][..]),
        (words(&["blue", "red"]), false, &[0, 3, 4]),
        (word("red"), true, &[0, 2, 4]),
    ] {
        let entries = arguments([
            ("x-stream-offset", word("first")),
            ("x-stream-filter", filter),
            ("x-stream-match-unfiltered", unfiltered.into()),
        ]);
        let reader = client.consume_with("log", 1, entries);
        assert_eq!(client.read(reader, offsets.len() as u32, offset), offsets);
    }
}

#[test]
fn retention_by_size_keeps_the_newest_through_a_crash() {
    const KEPT: u32 = 16;
    let mut broker = Broker::start();
    let client = broker.client();
    client.declare(
        "log",
        [stream(), ("x-max-length-bytes", number(KEPT as i64 * LARGE_BYTES as i64))],
    );
    client.publish("", "log", persistent(), large(0..200));
    let check = |client: Client| {
        let count = client.count("log").unwrap();
        assert!((KEPT..2 * KEPT).contains(&count), "{count}");
        // An offset that is gone stands for the oldest that is not.
        let read = client.read(from(&client, number(0)), count, |it| (offset(it), filling(it)));
        assert!(read.into_iter().eq((200 - count..200).map(|it| (it.into(), it))));
    };
    check(client);
    check(broker.crash());
}

#[test]
fn retention_by_age_drops_all_but_the_last_batch() {
    let broker = Broker::start();
    let client = broker.client();
    client.declare("log", [stream(), ("x-max-age", word("1s"))]);
    let sent = Instant::now();
    ["a", "b", "c"].iter().for_each(|body| client.send("log", body));
    until("the first to go", || client.count("log") < Some(3));
    assert!(has_passed(sent, 999));
    client.await_count("log", 1);
    assert_eq!(client.read(from(&client, word("first")), 1, offset), [2]);
}
