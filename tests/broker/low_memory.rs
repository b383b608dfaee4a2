//! What waits, and what is refused, under a limit that has room for one largest message.

use std::io::Write;
use std::thread;

use leveret::base::limits::{CODE_BYTES, KIB, MIB};
use leveret::message::{Properties, TableBuf, Value, frame};
use leveret::protocol::amqp091::codec::method::*;
use serde_json::json;

use crate::harness::*;

const LIMIT_BYTES: usize = 104 * MIB;
const LARGEST_BYTES: usize = 16 * MIB;

/// The code of a debug build is larger than the limit allows for, so only the rest is judged.
fn stays_under_the_limit(scenario: impl FnOnce(&Broker)) {
    stays_under_the_limit_with(Broker::stopped(), scenario);
}

fn stays_under_the_limit_with(broker: Broker, scenario: impl FnOnce(&Broker)) {
    let broker = broker.cores(2).flags(&["--memory-limit", "104MiB"]).started();
    scenario(&broker);
    let own_bytes = (broker.peak_bytes() - broker.code_bytes()) as usize;
    assert!(own_bytes + CODE_BYTES < LIMIT_BYTES, "it took {own_bytes} bytes");
}

fn with_queue(broker: &Broker, name: &str) -> Raw {
    let mut raw = broker.raw();
    raw.queue(name, &TableBuf::default());
    raw
}

fn stalled_consumer(broker: &Broker, queue: &str) -> Raw {
    let mut raw = broker.raw();
    socket2::SockRef::from(raw.socket()).set_recv_buffer_size(4 * KIB).unwrap();
    raw.consume(queue, false);
    raw
}

#[test]
fn largest_messages_of_many_publishers_are_dead_lettered_and_read_from_a_stream() {
    stays_under_the_limit(|broker| {
        let mut raw = broker.raw();
        raw.queue("log", &TableBuf::default().with("x-queue-type", "stream"));
        raw.bind("log", "amq.fanout", "");
        let dies = TableBuf::default().with("x-dead-letter-exchange", "amq.fanout");
        raw.queue("q", &dies.with("x-message-ttl", Value::I64(0)));
        raw.must(BasicQos { prefetch_count: 9, ..Default::default() });
        raw.consume("log", false);
        thread::scope(|scope| {
            for byte in 0..4 {
                scope.spawn(move || {
                    let mut raw = broker.raw();
                    raw.publish("", "q", Properties::default(), &vec![byte; LARGEST_BYTES]);
                    raw.ready("q");
                });
            }
            let mut bodies = [(); 4].map(|()| raw.delivery().body);
            bodies.sort();
            assert!((0..).zip(bodies).all(|(byte, body)| body == vec![byte; LARGEST_BYTES]));
        });
    });
}

#[test]
fn large_transactions_that_do_not_fit_together_commit_in_turn() {
    stays_under_the_limit(|broker| {
        let mut raw = with_queue(broker, "q");
        thread::scope(|scope| {
            for body_bytes in [4 * KIB, 100 * KIB, MIB, 4 * MIB, 4 * MIB, 12 * MIB] {
                scope.spawn(move || {
                    let (mut raw, body) = (broker.raw(), vec![0; body_bytes]);
                    raw.must(TxSelect {});
                    let frames = Raw::publish_frames("", "q", Properties::default(), &body);
                    raw.write(&frames.repeat(12 * MIB / body_bytes));
                    raw.must(TxCommit {});
                });
            }
        });
        assert_eq!(raw.ready("q"), 3072 + 122 + 12 + 3 + 3 + 1);
    });
}

#[test]
fn a_transaction_that_has_all_the_room_can_still_get_a_large_message() {
    stays_under_the_limit(|broker| {
        let (mut raw, body) = (with_queue(broker, "q"), vec![7; 6 * MIB]);
        raw.queue("copies", &TableBuf::default());
        (0..4).for_each(|_| raw.publish("", "q", Properties::default(), &body));
        assert_eq!(raw.ready("q"), 4);
        raw.must(TxSelect {});
        for _ in 0..2 {
            raw.send(1, BasicGet { queue: b"q", no_ack: true });
            let got = raw.delivery().body;
            raw.publish("", "copies", Properties::default(), &got);
        }
        raw.must(TxCommit {});
        assert_eq!(raw.ready("copies"), 2);
    });
}

#[test]
fn a_consumer_that_keeps_a_large_message_from_another_is_closed_and_loses_nothing() {
    stays_under_the_limit_with(Broker::stopped().flags(&["--consumer-timeout", "3s"]), |broker| {
        let mut raw = with_queue(broker, "q");
        let body = vec![7; LARGEST_BYTES];
        (0..2).for_each(|_| raw.publish("", "q", Properties::default(), &body));
        assert_eq!(raw.ready("q"), 2);
        let mut stalled = stalled_consumer(broker, "q");
        assert!(matches!(stalled.method(), Method::BasicDeliver(_)));
        raw.consume("q", true);
        assert!((0..2).all(|_| raw.delivery().body == body));
        assert!(broker.log().contains("it has stopped reading"));
    });
}

#[test]
fn a_small_delayed_message_passes_a_large_one_whose_room_a_slow_reader_has() {
    for is_restarted in [false, true] {
        let mut broker = Broker::stopped().cores(2).flags(&["--memory-limit", "104MiB"]).started();
        let (client, large) = (broker.client(), vec![7; LARGEST_BYTES]);
        let delayed = json!({"x-delayed-type": "direct"});
        let later = json!({"type": "x-delayed-message", "durable": true, "arguments": delayed});
        broker.api().put("exchanges/%2f/later", later);
        for queue in ["slow", "large", "small"] {
            client.queue(queue);
            client.bind(queue, "later", queue);
        }
        let delay = TableBuf::default().with("x-delay", Value::I64(0x801));
        let delay = Properties { headers: Some(delay.as_table()), ..Default::default() };
        let mut raw = broker.raw();
        client.send("slow", large.clone());
        raw.publish("later", "large", delay, &large);
        raw.publish("later", "small", delay, b"small");
        raw.ready("small");
        if is_restarted {
            broker.stop();
            broker.restart(2);
        }
        let mut stalled = stalled_consumer(&broker, "slow");
        assert!(matches!(stalled.method(), Method::BasicDeliver(_)));
        broker.client().await_count("small", 1);
        assert!(!broker.log().contains("it has stopped reading"));
        drop(stalled);
        let mut raw = broker.raw();
        raw.consume("large", true);
        assert!(raw.delivery().body == large);
    }
}

#[test]
fn small_transactions_of_large_messages_are_open_side_by_side() {
    stays_under_the_limit(|broker| {
        let mut clients = [(); 4].map(|()| with_queue(broker, "q"));
        for raw in &mut clients {
            raw.must(TxSelect {});
            raw.publish("", "q", Properties::default(), &vec![7; 600 * KIB]);
            assert_eq!(raw.ready("q"), 0);
        }
        clients.iter_mut().for_each(|raw| raw.must(TxCommit {}));
        assert_eq!(clients[0].ready("q"), 4);
    });
}

#[test]
fn small_messages_that_are_interleaved_with_a_large_one_wait_for_room() {
    const CHANNELS: u16 = 100;
    let beginning = |channel, body_bytes| {
        let mut out = encoded(channel, BasicPublish { routing_key: b"q", ..Default::default() });
        frame::write_header(&mut out, channel, body_bytes, |out| Properties::default().encode(out));
        frame::write_body(&mut out, channel, &vec![0; body_bytes - 1], 128 * KIB);
        out
    };
    let mut frames = beginning(1, 600 * KIB);
    (2..=CHANNELS).for_each(|channel| frames.extend(beginning(channel, 128 * KIB)));
    (1..=CHANNELS).rev().for_each(|channel| frame::write_body(&mut frames, channel, &[0], KIB));
    stays_under_the_limit(|broker| {
        let mut clients = [(); 6].map(|()| with_queue(broker, "q"));
        for raw in &mut clients {
            (2..=CHANNELS).for_each(|channel| _ = raw.call(channel, ChannelOpen {}));
        }
        thread::scope(|scope| {
            for raw in &mut clients {
                scope.spawn(|| {
                    raw.write(&frames);
                    raw.ready("q");
                });
            }
        });
        assert_eq!(clients[0].ready("q"), 6 * usize::from(CHANNELS));
    });
}

#[test]
fn a_large_message_is_held_once_for_subscribers_with_the_smallest_frames() {
    stays_under_the_limit(|broker| {
        let mut subscribers = Vec::from_iter((0..150).map(|number| {
            let (mut raw, queue) = (Raw::connect(broker.address()), format!("q{number}"));
            socket2::SockRef::from(raw.socket()).set_recv_buffer_size(64 * KIB).unwrap();
            raw.log_in("guest", "guest");
            raw.send(0, ConnectionTuneOk { channel_max: 1, frame_max: 4096, heartbeat: 0 });
            raw.call(0, ConnectionOpen { vhost: b"/" });
            raw.call(1, ChannelOpen {});
            raw.queue(&queue, &TableBuf::default());
            raw.bind(&queue, "amq.fanout", "");
            raw.consume(&queue, false);
            raw
        }));
        let body = Vec::from_iter((0..=250).cycle().take(LARGEST_BYTES));
        let mut publisher = broker.raw();
        publisher.publish("amq.fanout", "", Properties::default(), &body);
        assert!(subscribers.iter_mut().all(|raw| matches!(raw.method(), Method::BasicDeliver(_))));
        assert!(subscribers[0].body() == Some(body));
    });
}

#[test]
fn a_browse_or_a_get_of_more_large_messages_than_fit_is_answered() {
    stays_under_the_limit(|broker| {
        let mut raw = with_queue(broker, "q");
        (0..3).for_each(|_| raw.publish("", "q", Properties::default(), &vec![b'a'; 9 * MIB]));
        assert_eq!(raw.ready("q"), 3);
        let api = broker.api();
        let page = api.get("queues/%2F/q/browse?truncate=100000");
        let fetch = json!({"count": 3, "ackmode": "ack_requeue_true", "truncate": 100_000});
        for shown in [&page["items"], &api.ok("POST", "queues/%2F/q/get", fetch)] {
            assert_eq!(shown[0]["payload_bytes"], 9 * MIB);
        }
    });
}

#[test]
#[ignore = "scripts/endurance memory"]
fn hundreds_of_stalled_consumers_of_small_messages_do_not_starve_one_that_reads() {
    stays_under_the_limit(|broker| {
        let mut raw = with_queue(broker, "unread");
        Feed::to(broker, "unread", 100 * KIB).publish(0..4000);
        let _stalled = Vec::from_iter((0..100).map(|_| stalled_consumer(broker, "unread")));
        raw.queue("read", &TableBuf::default());
        Feed::to(broker, "read", KIB).publish(0..10_000);
        broker.expect_numbered("read", 0..10_000);
    });
}

#[test]
fn gets_that_are_never_acknowledged_close_their_channel_and_lose_nothing() {
    const COUNT: usize = 10_000;
    stays_under_the_limit(|broker| {
        let mut raw = with_queue(broker, "q");
        raw.flood("", "q", COUNT);
        let mut socket = raw.socket().try_clone().unwrap();
        let gets = encoded(1, BasicGet { queue: b"q", no_ack: false }).repeat(COUNT);
        thread::scope(|scope| {
            scope.spawn(move || socket.write_all(&gets).unwrap());
            let (code, text) = raw.close_reason();
            assert!(code == 406 && text.contains("acknowledge some"), "{code} {text}");
        });
        broker.client().await_count("q", COUNT as u32);
    });
}

#[test]
fn a_limit_too_small_for_the_settings_is_refused_with_the_cure() {
    let flags = ["--memory-limit", "64MiB", "--max-message-size", "64MiB"];
    let refusal = Broker::stopped().cores(2).flags(&flags).refusal();
    assert!(
        refusal.contains("at least 344MiB; raise it, or lower --max-message-size"),
        "{refusal}"
    );
}

#[test]
fn a_limit_too_small_for_a_stored_message_is_refused_until_that_has_been_consumed() {
    let mut broker = Broker::stopped().cores(1).started();
    let (mut raw, body) = (with_queue(&broker, "q"), vec![7; 3 * MIB]);
    let persistent = Properties { delivery_mode: Some(2), ..Default::default() };
    raw.publish("", "q", persistent, &body);
    assert_eq!(raw.ready("q"), 1);
    broker.stop();
    let mut broker = broker.flags(&["--memory-limit", "32MiB"]);
    let refusal = broker.refusal();
    assert!(refusal.contains("start with --max-message-size 3MiB"), "{refusal}");
    broker.flags = ["--memory-limit", "36MiB", "--max-message-size", "3MiB"].map(Into::into).into();
    broker.restart(1);
    let mut raw = broker.raw();
    raw.consume("q", true);
    assert!(raw.delivery().body == body);
    broker.stop();
    broker.flags = ["--memory-limit", "32MiB"].map(Into::into).into();
    broker.restart(1);
}
