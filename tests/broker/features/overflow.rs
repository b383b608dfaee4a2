//! Length limits, where messages come by way of a policy or an exchange that holds them.

use super::*;
use crate::harness::until;

fn with_limit(client: &Client, queue: &str, kind: &str, overflow: &str) {
    let limit = ("x-max-length", number(2));
    client.declare(queue, [("x-queue-type", word(kind)), limit, ("x-overflow", word(overflow))]);
}

impl Client {
    /// Publishes at once, and returns whether each was confirmed.
    fn offer(&self, exchange: &str, key: &str, bodies: &[&str]) -> Vec<bool> {
        let publish = |body: &&str| {
            let (properties, body) =
                (with_headers([("x-deduplication-header", word(body))]), body.as_bytes());
            wait(self.channel.basic_publish(
                exchange.into(),
                key.into(),
                Default::default(),
                body,
                properties,
            ))
        };
        let confirms: Vec<_> = bodies.iter().map(publish).collect();
        confirms.into_iter().map(|it| wait(it.unwrap()).unwrap().is_ack()).collect()
    }
}

#[test]
fn a_policys_overflow_beats_the_argument_of_a_quorum_queue_only() {
    let broker = Broker::start();
    let client = broker.client();
    broker.api().put(
        "policies/%2F/safe",
        json!({"pattern": "", "definition": {"overflow": "reject-publish"}}),
    );
    for (kind, kept) in [("quorum", ["a", "b"]), ("classic", ["b", "c"])] {
        with_limit(&client, kind, kind, "drop-head");
        assert_eq!(client.offer("", kind, &["a", "b", "c"]), [true, true, kind == "classic"]);
        assert_eq!(texts(&client.drain(kind)), kept);
    }
}

#[test]
fn a_quorum_queue_that_is_to_dead_letter_what_it_refuses_keeps_its_head() {
    let broker = Broker::start();
    let client = broker.client();
    with_limit(&client, "full", "quorum", "reject-publish-dlx");
    assert_eq!(client.offer("", "full", &["a", "b", "c"]), [true, true, false]);
    assert_eq!(texts(&client.drain("full")), ["a", "b"]);
}

#[test]
fn a_policy_raises_what_a_stream_retains() {
    let broker = Broker::start();
    let client = broker.client();
    broker
        .api()
        .put("policies/%2F/more", json!({"pattern": "", "definition": {"max-length-bytes": 1000}}));
    client.declare("log", [("x-queue-type", word("stream")), ("x-max-length-bytes", number(1))]);
    ["a", "b", "c"].iter().for_each(|body| client.send("log", body));
    assert_eq!(client.count("log"), Some(3));
}

#[test]
fn an_exchange_that_deduplicates_nacks_what_its_queue_refuses_and_takes_it_again() {
    let mut broker = Broker::start();
    let client = broker.client();
    client
        .try_exchange("once", "fanout", arguments([("x-message-deduplication", true.into())]))
        .unwrap();
    with_limit(&client, "full", "classic", "reject-publish");
    client.bind("full", "once", "");
    assert_eq!(
        client.offer("once", "", &["a", "b", "a", "c", "c"]),
        [true, true, true, false, false]
    );
    assert_eq!(texts(&client.drain("full")), ["a", "b"]);

    broker.stop();
    broker.restart(2);
    let client = broker.client();
    assert_eq!(client.offer("once", "", &["b", "c"]), [true, true]);
    assert_eq!(texts(&client.drain("full")), ["c"]);
}

#[test]
fn a_delayed_message_waits_for_room_in_its_queue() {
    let broker = Broker::start();
    let client = broker.client();
    client
        .try_exchange("late", "x-delayed-message", arguments([("x-delayed-type", word("fanout"))]))
        .unwrap();
    with_limit(&client, "full", "classic", "reject-publish");
    client.bind("full", "late", "");
    client.publish("late", "", with_headers([("x-delay", number(1))]), ["a", "b", "c", "d"]);
    client.await_count("full", 2);
    let mut bodies = client.read(client.consume("full", 1), 4, text);
    bodies.sort();
    assert_eq!(bodies, ["a", "b", "c", "d"]);
}

/// The deduplicating fanout "once", with a queue of its name and the queue "full", which is full.
fn with_one_full_queue(client: &Client) {
    client.exchange_into_queue(
        "once",
        "fanout",
        arguments([("x-message-deduplication", true.into())]),
    );
    with_limit(client, "full", "classic", "reject-publish");
    client.publish("", "full", persistent(), ["x", "y"]);
    client.bind("full", "once", "");
}

#[test]
fn a_resent_id_reaches_only_the_queue_that_refused_it() {
    let broker = Broker::start();
    let client = broker.client();
    with_one_full_queue(&client);
    (0..3).for_each(|_| assert_eq!(client.offer("once", "", &["a"]), [false]));
    client.purge("full");
    (0..2).for_each(|_| assert_eq!(client.offer("once", "", &["a"]), [true]));
    assert_eq!(texts(&client.drain("once")), ["a"]);
    assert_eq!(texts(&client.drain("full")), ["a"]);
}

#[test]
fn a_dead_letter_that_one_queue_of_a_deduplicating_exchange_refuses_reaches_each_once() {
    let broker = Broker::start();
    let client = broker.client();
    with_one_full_queue(&client);
    client.declare("jobs", super::dead_letters::at_least_once("once"));
    client.publish("", "jobs", persistent(), ["a"]);
    client.await_count("once", 1);
    assert_eq!(client.read(client.consume("full", 0), 3, text), ["x", "y", "a"]);
    assert_eq!(texts(&client.drain("once")), ["a"]);
}

#[test]
fn a_dead_letter_for_a_queue_with_room_does_not_wait_among_those_that_its_exchange_refuses() {
    const STUCK: u64 = 3000;
    let broker = Broker::start();
    let client = broker.client();
    let deduplicates = arguments([("x-message-deduplication", true.into())]);
    client.try_exchange("once", "headers", deduplicates).unwrap();
    for queue in ["full", "other"] {
        with_limit(&client, queue, "classic", "reject-publish");
        client.publish("", queue, persistent(), ["x", "y"]);
        let binding = json!({"routing_key": "", "arguments": {"to": queue}});
        broker.api().ok("POST", &format!("bindings/%2F/e/once/q/{queue}"), binding);
    }
    client.declare("jobs", super::dead_letters::at_least_once("once"));
    for (queue, count) in [("full", STUCK), ("other", 1), ("full", STUCK)] {
        client.publish("", "jobs", with_headers([("to", word(queue))]), (0..count).map(|_| queue));
    }
    until("all to be dead", || {
        broker.api().get("queues/%2F/jobs")["messages_delayed"] == 2 * STUCK + 1
    });
    let (api, all) = (broker.api(), broker.api().get("queues/%2F"));
    assert_eq!(api.get("queues/%2F/jobs")["messages"], 2 * STUCK + 1);
    assert_eq!(api.get("queues/%2F/jobs")["message_bytes"], 2 * STUCK * 4 + 5);
    let sum: u64 = all.as_array().unwrap().iter().flat_map(|it| it["messages"].as_u64()).sum();
    assert_eq!(api.get("overview")["queue_totals"]["messages"], sum);
    assert_eq!(client.read(client.consume("other", 0), 3, text), ["x", "y", "other"]);
}

#[test]
fn a_restart_repeats_no_dead_letter_that_some_queues_of_a_transient_deduplicating_exchange_took() {
    let declare = |broker: &Broker| {
        let exchange = json!({"type": "fanout", "durable": false, "arguments": {"x-message-deduplication": true}});
        broker.api().put("exchanges/%2F/once", exchange);
        ["roomy", "full"].iter().for_each(|queue| broker.client().bind(queue, "once", ""));
    };
    let mut broker = Broker::start();
    let client = broker.client();
    client.queue("roomy");
    with_limit(&client, "full", "classic", "reject-publish");
    client.publish("", "full", persistent(), ["x", "y"]);
    declare(&broker);
    client.declare("jobs", super::dead_letters::at_least_once("once"));
    for id in ["a", "a", "b"] {
        client.publish("", "jobs", with_headers([("x-deduplication-header", word(id))]), [id]);
    }
    client.await_count("roomy", 2);

    broker.stop();
    broker.restart(2);
    declare(&broker);
    let client = broker.client();
    // Refused messages are offered again in turn, so either may be the first to find room.
    let mut bodies = client.read(client.consume("full", 0), 4, text);
    bodies[2..].sort();
    assert_eq!(bodies, ["x", "y", "a", "b"]);
    assert_eq!(texts(&client.drain("roomy")), ["a", "b"]);
}
