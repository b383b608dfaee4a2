//! What a commit may leave behind when it does not succeed. The simulator crashes it.

use leveret::message::{Properties, TableBuf, Value};
use leveret::protocol::amqp091::codec::method::*;

use crate::harness::*;

/// Takes the one message of "in", and has its ack and a publish to "out" ready to commit.
fn relay(broker: &Broker, out: &TableBuf) -> Raw {
    let mut raw = broker.raw();
    raw.queue("in", &TableBuf::default());
    raw.queue("out", out);
    raw.publish("", "in", Properties::default(), b"job");
    raw.must(TxSelect {});
    raw.send(1, BasicGet { queue: b"in", no_ack: false });
    let delivery_tag = raw.delivery().tag;
    raw.publish("", "out", Properties::default(), b"result");
    raw.send(1, BasicAck { delivery_tag, multiple: false });
    raw
}

#[test]
fn a_commit_whose_publish_is_refused_acknowledges_nothing() {
    let broker = Broker::start();
    let full = TableBuf::default()
        .with("x-max-length", Value::I64(0))
        .with("x-overflow", "reject-publish");
    let (code, text) = relay(&broker, &full).attempt(TxCommit {}).unwrap_err();
    assert!(code == 406 && text.contains("partial tx completion"), "{code} {text}");
    broker.client().await_count("in", 1);
}

#[test]
fn a_commit_is_refused_if_one_of_a_messages_queues_has_been_deleted() {
    let broker = Broker::start();
    let mut raw = relay(&broker, &TableBuf::default());
    raw.queue("other", &TableBuf::default());
    ["out", "other"].into_iter().for_each(|queue| raw.bind(queue, "amq.fanout", ""));
    raw.publish("amq.fanout", "", Properties::default(), b"copy");
    raw.must(QueueDelete { queue: b"other", ..Default::default() });
    assert_eq!(raw.attempt(TxCommit {}).unwrap_err().0, 506);
    broker.client().await_count("in", 1);
    assert_eq!(broker.client().count("out"), Some(0));
}

#[test]
fn a_commit_to_a_queue_that_has_been_deleted_is_refused() {
    let broker = Broker::start();
    let mut raw = relay(&broker, &TableBuf::default());
    raw.must(QueueDelete { queue: b"out", ..Default::default() });
    assert_eq!(raw.attempt(TxCommit {}).unwrap_err().0, 506);
    broker.client().await_count("in", 1);
}
