//! Message TTL.

use super::*;
use crate::harness::until;

#[test]
fn ttl_runs_on_while_the_broker_is_down() {
    let mut broker = Broker::start();
    let client = broker.client();
    client.declare_with_dead_letters("by queue", [("x-message-ttl", number(1000))]);
    client.declare_with_dead_letters("by message", [("x-message-ttl", number(HOUR_MS))]);
    client.send("by queue", "stale");
    client.publish("", "by message", persistent().with_expiration("1000".into()), ["brief"]);
    client.send("by message", "lasting");
    let sent = Instant::now();
    broker.kill();
    until("the TTL to pass", || has_passed(sent, 1100));
    broker.restart(2);

    let client = broker.client();
    assert!(client.get("by queue").is_none());
    assert_eq!(texts(&client.drain("by message")), ["lasting"]);
    let mut dead = std::collections::BTreeSet::new();
    until("both dead letters", || {
        dead.extend(texts(&client.drain("dead")));
        dead.len() == 2
    });
    assert!(dead.iter().eq(["brief", "stale"]));
}

#[test]
fn backlog_larger_than_memory_expires_from_disk() {
    with_little_memory(|client| {
        // The lasting head keeps the rest from expiring until all of it has been spilled.
        client.queue("mixed");
        client.send("mixed", "head");
        client.publish("", "mixed", persistent().with_expiration("1".into()), large(0..BACKLOG));
        let sent = Instant::now();
        client.send("mixed", "tail");
        assert_eq!(client.count("mixed"), Some(BACKLOG + 2));
        until("the TTL to pass", || has_passed(sent, 3));
        assert_eq!(texts(&client.drain("mixed")), ["head", "tail"]);
    });
}

#[test]
fn a_message_keeps_the_ttl_that_its_queue_had_when_it_came() {
    let mut broker = Broker::start();
    let (client, api) = (broker.client(), broker.api());
    let set_ttl = |ms: i64| {
        api.put("policies/%2F/ttl", json!({"pattern": "^jobs$", "definition": {"message-ttl": ms}}))
    };
    client.declare_with_dead_letters("jobs", []);
    client.send("jobs", "no ttl");
    set_ttl(HOUR_MS);
    client.send("jobs", "an hour");
    set_ttl(1);
    client.send("jobs", "a moment");
    let sent = Instant::now();
    until("the TTL to pass", || has_passed(sent, 3));
    assert_eq!(client.count("jobs"), Some(3));

    // The second start reads the first one's checkpoint.
    broker.crash().sync("dead");
    let client = broker.crash();
    assert_eq!(texts(&client.drain("jobs")), ["no ttl", "an hour"]);
    client.await_count("dead", 2);
}
