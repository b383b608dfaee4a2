//! `x-message-deduplication` on queues and exchanges, after LavinMQ's documentation.

use super::*;
use crate::harness::until;

const ON: (&str, AMQPValue) = ("x-message-deduplication", AMQPValue::Boolean(true));
const ID: &str = "x-deduplication-header";

/// Runs `scenario` with the queue "once" deduplicating, and then with the exchange before it.
fn on_both<const N: usize>(entries: [(&str, AMQPValue); N], scenario: impl Fn(&mut Broker)) {
    let (given, none) = (arguments(entries), arguments([]));
    for (on_queue, on_exchange) in [(&given, &none), (&none, &given)] {
        let mut broker = Broker::start();
        let client = broker.client();
        client.try_exchange("once", "fanout", on_exchange.clone()).unwrap();
        client.queue_with("once", QueueDeclareOptions::durable(), on_queue.clone());
        client.bind("once", "once", "");
        scenario(&mut broker);
    }
}

/// Each id is its message's body too.
fn send(client: &Client, ids: &[&str]) {
    ids.iter().for_each(|id| client.publish("once", "", with_headers([(ID, word(id))]), [id]));
}

/// The bodies of all that has got through.
fn passed(client: &Client) -> Vec<String> {
    client.publish("once", "", persistent(), ["end"]);
    let mut bodies = Vec::new();
    until("the last message", || {
        bodies.extend(texts(&client.drain("once")));
        bodies.pop_if(|last| last == "end").is_some()
    });
    bodies
}

#[test]
fn duplicate_is_confirmed_and_dropped_even_after_the_first_was_consumed() {
    on_both([ON], |broker| {
        let client = broker.client();
        send(&client, &["a", "b", "a"]);
        client.publish(
            "once",
            "",
            with_headers([(ID, word("c"))]),
            ["c", "c again", "c once more"],
        );
        client.publish("once", "", persistent(), ["no id", "no id"]);
        assert_eq!(passed(&client), ["a", "b", "c", "no id", "no id"]);
        send(&broker.client(), &["b", "d"]);
        assert_eq!(passed(&client), ["d"]);
    });
}

#[test]
fn id_can_be_in_another_header() {
    on_both([ON, (ID, word("order"))], |broker| {
        let client = broker.client();
        send(&client, &["a", "a"]);
        client.publish("once", "", with_headers([("order", number(7))]), ["long"]);
        client.publish("once", "", with_headers([("order", AMQPValue::ShortInt(7))]), ["short"]);
        assert_eq!(passed(&client), ["a", "a", "long"]);
    });
}

#[test]
fn full_cache_forgets_its_oldest_id() {
    on_both([ON, ("x-cache-size", number(2))], |broker| {
        let client = broker.client();
        send(&client, &["a", "b", "a", "c", "b", "a"]);
        assert_eq!(passed(&client), ["a", "b", "c", "a"]);
    });
}

#[test]
fn id_is_forgotten_after_its_own_ttl_or_the_default() {
    on_both([ON, ("x-cache-ttl", number(20))], |broker| {
        let client = broker.client();
        let lasting = with_headers([(ID, word("lasting")), ("x-cache-ttl", number(HOUR_MS))]);
        for _ in 0..2 {
            client.publish("once", "", lasting.clone(), ["lasting"]);
            send(&client, &["brief"]);
            let sent = Instant::now();
            until("the TTL to pass", || has_passed(sent, 25));
        }
        assert_eq!(passed(&client), ["lasting", "brief", "brief"]);
    });
}

#[test]
fn ids_are_remembered_through_a_stop_and_a_crash() {
    on_both([ON], |broker| {
        let client = broker.client();
        send(&client, &["a"]);
        client.await_count("once", 1);
        broker.stop();
        broker.restart(2);
        send(&broker.client(), &["a", "b"]);
        broker.crash();
        // The crash may repeat a message between an exchange and its queue, so that is let out
        // first.
        let mut bodies = passed(&broker.client());
        bodies.dedup();
        assert_eq!(bodies, ["a", "b"]);
        let client = broker.client();
        send(&client, &["a", "b", "c"]);
        assert_eq!(passed(&client), ["c"]);
    });
}

#[test]
fn id_of_a_transient_message_is_forgotten_with_it() {
    on_both([ON], |broker| {
        let client = broker.client();
        client.publish("once", "", with_headers([(ID, word("a"))]).with_delivery_mode(1), ["lost"]);
        send(&client, &["b"]);
        client.await_count("once", 2);
        broker.stop();
        broker.restart(2);
        send(&broker.client(), &["a", "b"]);
        assert_eq!(passed(&broker.client()), ["b", "a"]);
    });
}

#[test]
fn refused_message_may_be_sent_again() {
    let broker = Broker::start();
    let client = broker.client();
    client
        .declare("once", [ON, ("x-max-length", number(1)), ("x-overflow", word("reject-publish"))]);
    client.send("once", "filler");
    let (options, properties) = (Default::default(), with_headers([(ID, word("a"))]));
    let publish =
        client.channel.basic_publish("".into(), "once".into(), options, b"a", properties.clone());
    assert!(wait(wait(publish).unwrap()).unwrap().is_nack());
    client.purge("once");
    client.publish("", "once", properties, ["a"]);
    assert_eq!(texts(&client.drain("once")), ["a"]);
}

#[test]
fn cycle_of_deduplicating_exchanges_gives_one_copy() {
    let broker = Broker::start();
    let client = broker.client();
    client.exchange_into_queue("once", "fanout", arguments([ON]));
    client.try_exchange("other", "fanout", arguments([ON])).unwrap();
    for (to, from) in [("once", "other"), ("other", "once")] {
        let (options, none) = (Default::default(), arguments([]));
        wait(client.channel.exchange_bind(to.into(), from.into(), "".into(), options, none))
            .unwrap();
    }
    client.publish("once", "", persistent(), ["no id"]);
    assert_eq!(passed(&client), ["no id"]);
    assert_eq!(passed(&client), [""; 0]);
}

#[test]
fn automatic_cycle_through_a_deduplicating_exchange_ends() {
    let broker = Broker::start();
    let client = broker.client();
    client.exchange_into_queue("once", "fanout", arguments([ON]));
    let dies = [("x-dead-letter-exchange", word("once")), ("x-max-length", number(1))];
    client.declare("short", dies);
    client.bind("short", "once", "");
    // If the dead letter came back, it would push out the next, and so on without end.
    client.publish("", "short", persistent(), ["a", "b"]);
    client.await_count("once", 1);
    assert_eq!(texts(&client.drain("short")), ["b"]);
    assert_eq!(passed(&client), ["a"]);
}

#[test]
fn dead_letter_from_a_queue_with_the_name_of_the_exchange_can_be_a_duplicate() {
    let broker = Broker::start();
    let client = broker.client();
    client.try_exchange("jobs", "fanout", arguments([ON])).unwrap();
    client.queue("dead");
    client.bind("dead", "jobs", "");
    client.declare("jobs", super::dead_letters::at_least_once("jobs"));
    client.publish("", "jobs", with_headers([(ID, word("a"))]), ["a", "a again"]);
    client.publish("", "jobs", persistent(), ["end"]);
    assert_eq!(client.read(client.consume("dead", 0), 2, text), ["a", "end"]);
}

#[test]
fn dead_letters_that_one_queue_of_the_exchange_refuses_outlast_a_stop() {
    for durable in [true, false] {
        let mut broker = Broker::start();
        let declare_exchange = |client: &Client| {
            let options = ExchangeDeclareOptions { durable, ..Default::default() };
            let (kind, entries) = (ExchangeKind::Fanout, [ON, ("x-cache-size", number(1))]);
            wait(client.channel.exchange_declare("once".into(), kind, options, arguments(entries)))
                .unwrap();
            ["full", "once"].iter().for_each(|queue| client.bind(queue, "once", ""));
        };
        let client = broker.client();
        client.queue("once");
        client
            .declare("full", [("x-max-length", number(1)), ("x-overflow", word("reject-publish"))]);
        client.send("full", "filler");
        declare_exchange(&client);
        client.declare("jobs", super::dead_letters::at_least_once("once"));
        for id in ["a", "b", "c"] {
            client.publish("", "jobs", with_headers([(ID, word(id))]).with_delivery_mode(1), [id]);
        }
        client.await_count("once", 3);
        broker.stop();
        broker.restart(2);

        let client = broker.client();
        declare_exchange(&client);
        let (mut consumer, mut missing) = (client.consume("full", 0), vec!["a", "b", "c"]);
        while !missing.is_empty() {
            let body = text(&client.next(&mut consumer));
            missing.retain(|id| *id != body);
        }
    }
}
