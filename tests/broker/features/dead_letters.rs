//! Dead-lettering.

use std::collections::BTreeSet;

use lapin::options::BasicNackOptions;

use super::*;
use crate::harness::{poll, until};

fn at_least_once(exchange: &str) -> [(&str, AMQPValue); 5] {
    [
        ("x-queue-type", word("quorum")),
        ("x-overflow", word("reject-publish")),
        ("x-dead-letter-strategy", word("at-least-once")),
        ("x-dead-letter-exchange", word(exchange)),
        ("x-message-ttl", number(0)),
    ]
}

#[test]
fn crash_between_a_queue_and_its_target_loses_nothing() {
    const COUNT: usize = 3000;
    let mut broker = Broker::start();
    let client = broker.client();
    client.declare_mortal("jobs", []);
    client.publish("", "jobs", persistent(), (0..COUNT).map(|number| number.to_string()));
    let last = client.take(&mut client.consume("jobs", 0), COUNT).pop().unwrap();
    let all = BasicNackOptions { multiple: true, requeue: false };
    wait(client.channel.basic_nack(last.delivery_tag, all)).unwrap();
    until("the first dead letter", || client.count("dead") > Some(0));

    let client = broker.crash();
    let [mut source, mut target] = ["jobs", "dead"].map(|queue| {
        let count = client.count(queue).unwrap();
        BTreeSet::from_iter(client.read(client.consume(queue, 0), count, text))
    });
    source.append(&mut target);
    assert_eq!(source.len(), COUNT);
}

#[test]
fn history_and_blind_copies_outlast_a_crash() {
    let mut broker = Broker::start();
    let client = broker.client();
    client.declare(
        "first",
        [("x-message-ttl", number(0)), ("x-dead-letter-exchange", word("amq.direct"))],
    );
    client.declare("second", [("x-dead-letter-exchange", word("amq.topic"))]);
    client.queue("third");
    client.bind("second", "amq.direct", "blind");
    client.bind("third", "amq.topic", "blind");
    client.publish("", "first", headed([("BCC", words(&["blind"]))]), ["x"]);
    client.await_count("second", 1);
    client.sync("second");

    let client = broker.crash();
    client.reject(&client.get("second").unwrap(), false);
    let dead = poll("the dead letter", || client.get("third"));
    assert_eq!(header(&dead, "x-first-death-queue"), Some(word("first")));
    assert_eq!(header(&dead, "x-last-death-queue"), Some(word("second")));
    assert_eq!(header(&dead, "BCC"), None);
}

#[test]
fn at_least_once_waits_through_a_crash_for_its_target() {
    let mut broker = Broker::start();
    let client = broker.client();
    client.declare("jobs", at_least_once("later"));
    client.publish("", "jobs", persistent(), ["a", "b"]);

    let client = broker.crash();
    client.exchange_into_queue("later", "fanout", arguments([]));
    assert_eq!(client.read(client.consume("later", 0), 2, text), ["a", "b"]);
}

#[test]
fn rejected_message_is_not_ready_again_after_a_restart() {
    let mut broker = Broker::start();
    let client = broker.client();
    let [kind, overflow, strategy, exchange, _] = at_least_once("later");
    client.declare("jobs", [kind, overflow, strategy, exchange]);
    client.send("jobs", "dead");
    client.reject(&client.get("jobs").unwrap(), false);
    client.sync("jobs");

    broker.crash();
    broker.stop();
    broker.restart(2);
    let client = broker.client();
    assert_eq!(texts(&client.drain("jobs")), ["sync"]);
    client.exchange_into_queue("later", "fanout", arguments([]));
    let dead = poll("the dead letter", || client.get("later"));
    assert_eq!(text(&dead), "dead");
    assert_eq!(header(&dead, "x-last-death-reason"), Some(word("rejected")));
}

#[test]
fn at_least_once_offers_again_only_to_the_queue_that_refused() {
    let broker = Broker::start();
    let client = broker.client();
    client.exchange_into_queue("roomy", "fanout", arguments([]));
    client.declare("full", [("x-max-length", number(1)), ("x-overflow", word("reject-publish"))]);
    client.bind("full", "roomy", "");
    client.declare("jobs", at_least_once("roomy"));
    client.publish("", "jobs", persistent(), ["a", "b"]);
    client.await_count("full", 1);
    assert_eq!(client.read(client.consume("full", 0), 2, text), ["a", "b"]);
    client.publish("", "jobs", persistent(), ["c"]);
    assert_eq!(client.read(client.consume("roomy", 0), 3, text), ["a", "b", "c"]);
}

#[test]
fn backlog_larger_than_memory_is_dead_lettered_in_order() {
    with_little_memory(|client| {
        client.declare_mortal("jobs", []);
        client.send("jobs", "head");
        client.publish("", "jobs", persistent().with_expiration("0".into()), large(0..BACKLOG));
        assert_eq!(client.count("dead"), Some(0));
        assert_eq!(texts(&client.drain("jobs")), ["head"]);
        client.await_count("dead", BACKLOG);
        assert!(client.read_large("dead", BACKLOG).into_iter().eq(0..BACKLOG));
    });
}
