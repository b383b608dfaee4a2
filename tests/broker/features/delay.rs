//! `x-delayed-message` exchanges, after the README and source of RabbitMQ's plugin.

use super::*;
use crate::harness::{poll, transient, until};

const DELAYED: &str = "x-delayed-message";

/// Declares the exchange "later", which routes the key "later" to the queue "later".
fn declare(client: &Client, kind: &str) {
    client.exchange_into_queue("later", DELAYED, arguments([("x-delayed-type", word(kind))]));
}

fn send(client: &Client, body: &str, delay: AMQPValue) {
    client.publish("later", "later", with_headers([("x-delay", delay)]), [body]);
}

#[test]
fn message_waits_its_delay_and_comes_with_it_negated() {
    let broker = Broker::start();
    let client = broker.client();
    declare(&client, "direct");
    let mut consumer = client.consume("later", 0);
    send(&client, "never", number(HOUR_MS));
    for delay in [AMQPValue::ShortInt(171), word("171"), AMQPValue::Double(171.9)] {
        let sent = Instant::now();
        send(&client, "soon", delay);
        let delivery = client.next(&mut consumer);
        assert!(has_passed(sent, 170));
        assert_eq!((text(&delivery), delivery.exchange.as_str()), ("soon".into(), "later"));
        assert_eq!(header(&delivery, "x-delay"), Some(number(-171)));
    }
}

#[test]
fn messages_come_in_the_order_in_which_they_are_due() {
    const COUNT: usize = 100;
    let broker = Broker::start();
    let client = broker.client();
    declare(&client, "direct");
    let mut random = fastrand::Rng::with_seed(7);
    // A delay starts at some moment between the publish and its confirm.
    let due: [Range<Instant>; COUNT] = std::array::from_fn(|index| {
        let (delay_ms, sent) = (random.u64(1..1500), Instant::now());
        send(&client, &index.to_string(), number(delay_ms as i64));
        sent + Duration::from_millis(delay_ms)..Instant::now() + Duration::from_millis(delay_ms + 1)
    });
    let order: Vec<usize> =
        client.read(client.consume("later", 0), COUNT as u32, |it| text(it).parse().unwrap());
    for (place, &index) in order.iter().enumerate() {
        assert!(order[..place].iter().all(|&earlier| due[earlier].start <= due[index].end));
    }
}

#[test]
fn message_without_a_positive_delay_is_routed_at_once() {
    let broker = Broker::start();
    let client = broker.client();
    declare(&client, "direct");
    client.publish("later", "later", persistent(), ["none"]);
    send(&client, "zero", number(0));
    send(&client, "negative", number(-HOUR_MS));
    send(&client, "no number", AMQPValue::Boolean(true));
    assert_eq!(texts(&client.drain("later")), ["none", "zero", "negative", "no number"]);
}

#[test]
fn delayed_type_is_required_and_routes_every_key() {
    let broker = Broker::start();
    let client = broker.client();
    let typed = |kind| arguments([("x-delayed-type", word(kind))]);
    declare(&client, "topic");
    for (name, entries) in [
        ("new", arguments([])),
        ("new", typed(DELAYED)),
        ("new", typed("nope")),
        ("later", typed("fanout")),
    ] {
        let refusal = client.try_exchange(name, DELAYED, entries).unwrap_err().to_string();
        assert!(
            refusal.contains("PRECONDITION_FAILED") && refusal.contains("x-delayed-type"),
            "{refusal}"
        );
    }
    for queue in ["to", "cc", "bcc"] {
        client.queue(queue);
        client.bind(queue, "later", &format!("{queue}.*"));
    }
    let headers = [("x-delay", number(1)), ("CC", words(&["cc.1"])), ("BCC", words(&["bcc.1"]))];
    client.publish("later", "to.1", with_headers(headers), ["x"]);
    for queue in ["to", "cc", "bcc"] {
        assert_eq!(header(&poll(queue, || client.get(queue)), "BCC"), None);
    }
    assert_eq!(client.count("later"), Some(0));
}

#[test]
fn delayed_type_on_another_kind_of_exchange_delays_nothing() {
    let broker = Broker::start();
    let client = broker.client();
    let entries = [("x-delayed-type", word("direct")), ("x-message-deduplication", true.into())];
    client.exchange_into_queue("later", "direct", arguments(entries));
    send(&client, "x", number(HOUR_MS));
    client.await_count("later", 1);
}

#[test]
fn delayed_messages_survive_a_crash_even_if_transient() {
    let mut broker = Broker::start();
    let client = broker.client();
    declare(&client, "direct");
    let sent = Instant::now();
    let delayed = arguments([("x-delay", number(1234))]);
    client.publish("later", "later", transient().with_headers(delayed), ["transient"]);
    send(&client, "persistent", number(1234));
    send(&client, "never", number(HOUR_MS));
    // On a machine too slow to be killed in time, the transient one is rightly lost in its queue.
    broker.kill();
    let was_waiting = !has_passed(sent, 1234);
    broker.restart(2);

    let client = broker.client();
    let mut consumer = client.consume("later", 0);
    if was_waiting {
        assert_eq!(text(&client.next(&mut consumer)), "transient");
    }
    until("the persistent one", || text(&client.next(&mut consumer)) == "persistent");
    assert!(has_passed(sent, 1233));
}

#[test]
fn backlog_larger_than_memory_waits_and_hops_on_disk() {
    with_little_memory(|client| {
        declare(client, "direct");
        send(client, "never", number(HOUR_MS));
        let sent = Instant::now();
        client.publish(
            "later",
            "later",
            with_headers([("x-delay", number(0x810))]),
            large(0..BACKLOG),
        );
        let mut consumer = client.consume("later", 64);
        assert_eq!(filling(&client.next(&mut consumer)), 0);
        assert!(has_passed(sent, 0x80f));
        assert!(client.read(consumer, BACKLOG - 1, filling).into_iter().eq(1..BACKLOG));
        assert_eq!(client.count("later"), Some(0));
    });
}
