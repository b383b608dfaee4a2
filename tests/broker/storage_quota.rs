//! A vhost's `max-stored-bytes`. The vhost with the quota is `/`.

use std::io::Write;
use std::time::Duration;

use leveret::message::{Properties, TableBuf, Value};
use leveret::protocol::amqp091::codec::method::*;
use serde_json::json;

use crate::harness::commands::*;
use crate::harness::*;

pub const LIMIT_BYTES: u64 = 1_000_000;
pub const BODY_BYTES: usize = 10_000;
const COPIES: u64 = 20;
pub const LIMIT: &str = "vhost-limits/%2f/max-stored-bytes";

fn limited(queues: &[&str]) -> Broker {
    let broker = Broker::start();
    broker.api().put(LIMIT, json!({"value": LIMIT_BYTES}));
    queues.iter().for_each(|queue| broker.client().queue(queue));
    broker
}

fn stored_bytes(broker: &Broker) -> u64 {
    broker.api().get("vhosts/%2f")["stored_bytes"].as_u64().unwrap()
}

fn is_blocked(broker: &Broker) -> bool {
    broker.api().get("vhosts/%2f")["blocked"] == true
}

/// Publishes one message at a time. Returns how many it has sent.
pub fn publish_until_blocked(feed: &mut Feed) -> u64 {
    for number in 0..2 * LIMIT_BYTES / BODY_BYTES as u64 {
        feed.send(number..number + 1).unwrap();
        while feed.unconfirmed() > 0 {
            if feed.read_confirm().unwrap() {
                return number + 1;
            }
        }
    }
    panic!("the publisher is never blocked");
}

/// Each core answers the API only after what other cores had told it by the last answer.
fn await_every_core(broker: &Broker) {
    assert!((0..3).all(|_| is_blocked(broker)));
    broker.logged("has reached its max-stored-bytes");
}

fn await_unblocked(raw: &mut Raw) {
    while !matches!(raw.method(), Method::ConnectionUnblocked(_)) {}
}

#[track_caller]
fn expect_blocked(raw: &mut Raw, queue: &str) {
    raw.publish("", queue, Properties::default(), b"waits");
    let Method::ConnectionBlocked(ConnectionBlocked { reason }) = raw.method() else { panic!() };
    assert_eq!(reason, b"the vhost has reached its max-stored-bytes of 1000000");
}

#[test]
fn a_full_vhost_blocks_its_own_publishers_until_consumers_have_freed_a_tenth() {
    let broker = limited(&["jobs"]);
    let (api, mut feed) = (broker.api(), Feed::to(&broker, "jobs", BODY_BYTES));
    assert!((99..=101).contains(&publish_until_blocked(&mut feed)));
    let mut others = [(); 3].map(|()| broker.raw());
    await_every_core(&broker);
    others.iter_mut().for_each(|raw| expect_blocked(raw, "jobs"));
    let message = json!({"routing_key": "jobs", "payload": "x"}).to_string();
    let (status, said) = api.send("POST", "exchanges/%2f/amq.default/publish", message.as_bytes());
    assert!(status == 503 && said.contains("max-stored-bytes of 1000000"), "{status} {said}");

    api.put("vhosts/other", json!({}));
    let neighbour = broker.client_as("guest", "guest", "other").unwrap();
    neighbour.queue("jobs");
    neighbour.send("jobs", vec![0; 2 * LIMIT_BYTES as usize]);
    api.get("health/checks/alarms");

    let consumer = broker.client();
    (0..5).for_each(|_| consumer.ack(&consumer.get("jobs").unwrap()));
    until("the acks to count", || stored_bytes(&broker) < LIMIT_BYTES);
    assert!(is_blocked(&broker));
    (0..10).for_each(|_| consumer.ack(&consumer.get("jobs").unwrap()));
    await_unblocked(&mut feed.raw);
    others.iter_mut().for_each(await_unblocked);
}

#[test]
fn a_purge_a_delete_a_higher_limit_and_no_limit_each_unblock() {
    let cures: [fn(&Broker); 4] = [
        |broker| _ = broker.client().purge("jobs"),
        |broker| _ = broker.client().delete("jobs"),
        |broker| broker.api().put(LIMIT, json!({"value": stored_bytes(broker) + 1_000_000})),
        |broker| _ = broker.api().ok("DELETE", LIMIT, json!({})),
    ];
    for cure in cures {
        let broker = limited(&["jobs"]);
        let mut feed = Feed::to(&broker, "jobs", BODY_BYTES);
        publish_until_blocked(&mut feed);
        cure(&broker);
        await_unblocked(&mut feed.raw);
    }
}

#[test]
fn properties_transient_messages_streams_and_delayed_messages_count_on_every_core() {
    let broker = limited(&["a", "b", "c"]);
    let (api, mut raw) = (broker.api(), broker.raw());
    api.put("queues/%2f/log", json!({"durable": true, "arguments": {"x-queue-type": "stream"}}));
    let delayed = json!({"type": "x-delayed-message", "arguments": {"x-delayed-type": "fanout"}});
    api.put("exchanges/%2f/later", delayed);
    let headers = TableBuf::default()
        .with("x-delay", Value::I64(3_600_000))
        .with("padding", &*"x".repeat(BODY_BYTES));
    let properties = Properties { headers: Some(headers.as_table()), ..Default::default() };
    for (count, (exchange, key)) in
        (1..).zip([("", "a"), ("", "b"), ("", "c"), ("", "log"), ("later", "")])
    {
        raw.publish(exchange, key, properties, b"");
        until("it to count", || stored_bytes(&broker) / BODY_BYTES as u64 == count);
    }
    for queue in ["a", "b", "c", "log"] {
        broker.client().delete(queue);
    }
    api.ok("DELETE", "exchanges/%2f/later", json!({}));
    until("nothing to count", || stored_bytes(&broker) == 0);
}

#[test]
fn a_new_limit_counts_what_is_there_and_holds_from_the_first_moment_of_a_start() {
    let mut broker = Broker::start();
    for queue in ["a", "b", "c"] {
        broker.client().queue(queue);
        Feed::to(&broker, queue, BODY_BYTES).publish(0..40);
    }
    broker.api().put(LIMIT, json!({"value": LIMIT_BYTES}));
    for cores in [4, 1, 2] {
        expect_blocked(&mut broker.raw(), "a");
        assert_eq!(broker.client().count("a"), Some(40));
        broker.kill();
        broker.restart(cores);
    }
}

#[test]
fn a_flood_overshoots_by_no_more_than_its_publishers_had_on_the_way() {
    const QUEUES: [&str; 3] = ["a", "b", "c"];
    let mut broker = limited(&QUEUES);
    let floods = QUEUES.map(|queue| {
        let (mut raw, body) = (broker.raw(), [0; BODY_BYTES]);
        let frames = Raw::publish_frames("", queue, Properties::default(), &body).repeat(100);
        let mut socket = raw.socket().try_clone().unwrap();
        let flood = std::thread::spawn(move || (0..100).all(|_| socket.write_all(&frames).is_ok()));
        (move || matches!(raw.method(), Method::ConnectionBlocked(_)), flood)
    });
    let floods = floods.map(|(mut is_blocked, flood)| is_blocked().then_some(flood).unwrap());
    let bytes = stored_bytes(&broker);
    assert!((LIMIT_BYTES..LIMIT_BYTES + 3 * (3 << 20)).contains(&bytes), "{bytes}");
    broker.kill();
    assert!(floods.into_iter().all(|flood| !flood.join().unwrap()));
}

#[test]
fn dead_letters_and_a_transaction_that_has_begun_go_on_in_a_blocked_vhost() {
    let broker = limited(&["dead"]);
    let arguments = json!({"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "dead"});
    broker.api().put("queues/%2f/jobs", json!({"durable": true, "arguments": arguments}));
    let mut raw = broker.raw();
    raw.must(TxSelect {});
    raw.publish("", "dead", Properties::default(), b"first");
    raw.must(BasicQos::default());
    let mut feed = Feed::to(&broker, "jobs", BODY_BYTES);
    publish_until_blocked(&mut feed);
    await_every_core(&broker);
    raw.publish("", "dead", Properties::default(), b"second");
    raw.send(1, TxCommit {});
    while !matches!(raw.method(), Method::TxCommitOk(_)) {}
    let mut consumer = broker.raw();
    consumer.send(1, BasicGet { queue: b"jobs", no_ack: false });
    let delivery_tag = consumer.delivery().tag;
    consumer.send(1, BasicReject { delivery_tag, requeue: false });
    broker.client().await_count("dead", 3);
    assert!(is_blocked(&broker));
}

/// Makes "copies" a fanout to [`COPIES`] queues, which are named by their numbers.
fn fan_out(broker: &Broker, exchange: serde_json::Value) {
    broker.api().put("exchanges/%2f/copies", exchange);
    let client = broker.client();
    for queue in (0..COPIES).map(|it| it.to_string()) {
        client.queue(&queue);
        client.bind(&queue, "copies", "");
    }
}

fn delayed_fanout() -> serde_json::Value {
    json!({"type": "x-delayed-message", "arguments": {"x-delayed-type": "fanout"}})
}

fn publish_delayed(raw: &mut Raw, delay_ms: i64) {
    let headers = TableBuf::default().with("x-delay", Value::I64(delay_ms));
    let properties = Properties { headers: Some(headers.as_table()), ..Default::default() };
    raw.publish("copies", "", properties, &[0; BODY_BYTES]);
}

#[test]
fn a_delayed_message_counts_for_each_of_its_queues_while_it_waits() {
    let broker = limited(&[]);
    fan_out(&broker, delayed_fanout());
    let mut raw = broker.raw();
    for count in 1..=LIMIT_BYTES / COPIES / BODY_BYTES as u64 {
        publish_delayed(&mut raw, 3_600_000);
        until("it to count", || stored_bytes(&broker) / COPIES / BODY_BYTES as u64 == count);
    }
    await_every_core(&broker);
    expect_blocked(&mut raw, "0");
}

#[test]
fn delayed_messages_that_overfill_a_vhost_all_reach_the_one_queue_that_is_consumed() {
    let broker = limited(&[]);
    fan_out(&broker, delayed_fanout());
    let (mut raw, mut consumer) = (broker.raw(), broker.raw());
    consumer.consume("0", true);
    raw.must(TxSelect {});
    (0..1000).for_each(|_| publish_delayed(&mut raw, 100));
    raw.send(1, TxCommit {});
    (0..1000).for_each(|_| _ = consumer.delivery());
}

#[test]
fn dead_letters_that_fan_out_wait_for_consumers_in_an_overfull_vhost() {
    const COUNT: u32 = 1000;
    let broker = Broker::stopped().cores(2).flags(&["--memory-limit", "64MiB"]).started();
    let (api, client) = (broker.api(), broker.client());
    fan_out(&broker, json!({"type": "fanout"}));
    client.queue("jobs");
    Feed::to(&broker, "jobs", BODY_BYTES).publish(0..COUNT.into());
    api.put(LIMIT, json!({"value": LIMIT_BYTES}));
    let dying = json!({"max-length": 0, "dead-letter-exchange": "copies"});
    api.put("policies/%2f/dying", json!({"pattern": "^jobs$", "definition": dying}));
    until("some to arrive", || client.count("0") > Some(0));
    // The delete is answered only when the dead letters have all arrived, or stand still.
    client.delete("jobs");
    assert!(client.count("0") < Some(COUNT / 10));

    (1..COPIES).for_each(|queue| _ = client.delete(&queue.to_string()));
    let mut consumer = broker.raw();
    consumer.consume("0", true);
    (0..COUNT).for_each(|_| _ = consumer.delivery());
}

#[test]
fn a_blocked_publisher_that_dies_is_let_go() {
    let broker = Broker::start();
    broker.api().put(LIMIT, json!({"value": 0}));
    let mut raw = broker.raw();
    raw.publish("", "nowhere", Properties::default(), b"");
    assert!(matches!(raw.method(), Method::ConnectionBlocked(_)));
    assert_eq!(broker.api().get("connections")[0]["state"], "blocked");
    socket2::SockRef::from(raw.socket()).set_linger(Some(Duration::ZERO)).unwrap();
    drop(raw);
    until("it to go", || broker.api().get("connections") == json!([]));
}

#[test]
fn the_quota_is_in_the_command_line_the_definitions_and_the_metrics() {
    let broker = Broker::stopped().flags(&["--metrics", "127.0.0.1:0"]).started();
    ok(&broker, "vhosts set-limit / max-stored-bytes 1MB");
    ok(&broker, "vhosts set-limit / max-queues 7");
    assert!(
        failed(&mut command(&broker, "vhosts set-limit / max-queues 1MB")).contains("whole number")
    );
    assert!(ok(&broker, "vhosts limits").contains("max-queues=7 max-stored-bytes=1000000"));
    broker.client().queue("jobs");
    let mut feed = Feed::to(&broker, "jobs", BODY_BYTES);
    publish_until_blocked(&mut feed);
    let is_full = |text: &str| {
        (LIMIT_BYTES..2 * LIMIT_BYTES).contains(&(text.parse::<f64>().unwrap() as u64))
    };
    let list = ok(&broker, "vhosts list");
    let cells: Vec<_> = list.split_whitespace().rev().collect();
    assert!(cells[0] == "1000000" && is_full(cells[1]), "{list}");
    let metrics = |path| broker.anonymous("metrics").send("GET", path, b"").1;
    assert!(metrics("/metrics").contains("\nleveret_vhosts_blocked 1\n"));
    let each = metrics("/metrics/per-object");
    let sample =
        each.lines().find_map(|it| it.strip_prefix("leveret_vhost_stored_bytes{vhost=\"/\"} "));
    assert!(is_full(sample.unwrap()));

    let copy = Broker::start();
    copy.api().ok("POST", "definitions", broker.api().get("definitions"));
    assert_eq!(copy.api().get("vhosts/%2f")["max_stored_bytes"], LIMIT_BYTES);
    ok(&copy, "vhosts clear-limit / max-stored-bytes");
    assert_eq!(copy.api().get("vhost-limits")[0]["value"], json!({"max-queues": 7}));
}
