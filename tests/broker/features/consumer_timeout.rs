//! The time limit on an acknowledgement.

use leveret::message::{TableBuf, Value};
use leveret::protocol::amqp091::codec::method::{BasicConsume, BasicGet};

use super::*;
use crate::harness::Raw;

#[test]
fn overdue_delivery_closes_its_channel_and_is_requeued() {
    let broker = Broker::start();
    let client = broker.client();
    client.declare("strict", [("x-consumer-timeout", number(200))]);
    client.declare("lax", [("x-consumer-timeout", number(HOUR_MS))]);
    let by_queue = |raw: &mut Raw| raw.consume("strict", false);
    let by_get = |raw: &mut Raw| raw.send(1, BasicGet { queue: b"strict", ..Default::default() });
    let by_consumer = |raw: &mut Raw| {
        let limit = TableBuf::default().with("x-consumer-timeout", Value::I32(200));
        raw.send(
            1,
            BasicConsume { queue: b"lax", arguments: limit.as_table(), ..Default::default() },
        );
    };
    let requests: [fn(&mut Raw); 3] = [by_queue, by_get, by_consumer];
    for (queue, request) in ["strict", "strict", "lax"].into_iter().zip(requests) {
        client.send(queue, "x");
        let (mut slow, asked) = (broker.raw(), Instant::now());
        request(&mut slow);
        let (code, reason) = slow.close_reason();
        assert!(has_passed(asked, 200));
        assert!(
            code == 406 && reason.contains("acknowledgement on channel 1 timed out"),
            "{reason}"
        );
        client.await_count(queue, 1);
        assert_eq!(client.purge(queue), 1);
    }
}

#[test]
fn policy_reaches_a_delivery_that_is_already_held() {
    let broker = Broker::start();
    let client = broker.client();
    client.queue("jobs");
    client.send("jobs", "x");
    let mut slow = broker.raw();
    slow.consume("jobs", false);
    client.await_count("jobs", 0);
    let policy = serde_json::json!({"pattern": "jobs", "definition": {"consumer-timeout": 1}});
    broker.api().put("policies/%2F/strict", policy);
    assert_eq!(slow.close_reason().0, 406);
    client.await_count("jobs", 1);
}
