//! Large jobs, beside a quiet client on the same shard.

use std::thread;

use leveret::message::TableBuf;
use leveret::protocol::amqp091::codec::method::*;
use serde_json::json;

use crate::harness::*;

const MANY: usize = 100_000;
const BACKLOG: usize = 10_000_000;

fn with_ample_memory() -> Broker {
    with_memory(8192)
}

fn delete(raw: &mut Raw, queue: &str) {
    raw.must(QueueDelete { queue: queue.as_bytes(), ..Default::default() });
}

fn queue_and_key(index: usize) -> (String, String) {
    (format!("q{index}"), format!("orders.{index}.*"))
}

fn expect_totals(broker: &Broker, queues: usize) {
    let api = broker.api();
    until("the queues to go", || api.get("overview")["object_totals"]["queues"] == queues + 1);
}

#[test]
#[ignore = "scripts/endurance neighbours"]
fn deleting_a_queue_with_100_000_bindings() {
    with_ample_memory().withstands(|broker| {
        let mut raw = broker.raw().for_bulk();
        for exchange in ["amq.direct", "amq.topic", "amq.fanout"] {
            raw.queue("q", &TableBuf::default());
            raw.bindings(MANY, exchange, |index| ("q".into(), queue_and_key(index).1)).unwrap();
            broker.end_phase("binding");
            delete(&mut raw, "q");
            broker.end_phase(exchange);
        }
    });
}

#[test]
#[ignore = "scripts/endurance neighbours"]
fn deleting_an_exchange_with_100_000_bindings() {
    with_ample_memory().withstands(|broker| {
        let mut raw = broker.raw().for_bulk();
        raw.queues(MANY, QueueDeclare::default()).unwrap();
        for kind in ["direct", "topic", "fanout", "headers", "x-consistent-hash"] {
            raw.exchange("x", kind);
            let weighted = |index| (queue_and_key(index).0, "1".into());
            let ends = if kind.starts_with("x-") { weighted } else { queue_and_key };
            raw.bindings(MANY, "x", ends).unwrap();
            raw.must(ExchangeDelete { exchange: b"x", ..Default::default() });
            broker.end_phase(kind);
        }
    });
}

#[test]
#[ignore = "scripts/endurance neighbours"]
fn losing_a_connection_with_100_000_exclusive_or_auto_delete_queues() {
    with_ample_memory().withstands(|broker| {
        for exclusive in [true, false] {
            let mut raw = broker.raw().for_bulk();
            let model = QueueDeclare { exclusive, auto_delete: true, ..Default::default() };
            raw.queues(MANY, model).unwrap();
            raw.bindings(MANY, "amq.fanout", queue_and_key).unwrap();
            let consume = |index, channel| {
                let queue = queue_and_key(index).0;
                encoded(channel, BasicConsume { queue: queue.as_bytes(), ..Default::default() })
            };
            raw.bulk(MANY, consume).unwrap();
            expect_totals(broker, MANY);
            broker.end_phase("defining");
            drop(raw);
            expect_totals(broker, 0);
            broker.end_phase(if exclusive { "exclusive" } else { "auto-delete" });
        }
    });
}

#[test]
#[ignore = "scripts/endurance neighbours"]
fn importing_a_vhost_of_100_000_queues_then_a_policy_over_them_then_deleting_it() {
    let (queues, bindings): (Vec<_>, Vec<_>) = (0..MANY)
        .map(|index| {
            let (name, key) = queue_and_key(index);
            let binding = json!({"vhost": "big", "source": "amq.topic", "destination": name,
                "destination_type": "queue", "routing_key": key});
            (json!({"vhost": "big", "name": name, "durable": true}), binding)
        })
        .unzip();
    let all = json!({"vhosts": [{"name": "big"}], "queues": queues, "bindings": bindings});
    let all = all.to_string();
    with_ample_memory().withstands(|broker| {
        let api = broker.api();
        assert!(api.send("POST", "definitions", all.as_bytes()).0 < 300);
        expect_totals(broker, MANY);
        broker.end_phase("import");
        api.put("policies/big/p", json!({"pattern": "^q", "definition": {"message-ttl": 1000}}));
        assert_eq!(api.get("queues/big/q99999")["policy"], "p");
        broker.end_phase("policy");
        assert_eq!(api.status("DELETE", "vhosts/big"), 204);
        expect_totals(broker, 0);
        broker.end_phase("deletion");
    });
}

#[test]
#[ignore = "scripts/endurance neighbours"]
fn tables_growing_to_a_million_queues_and_bindings() {
    with_ample_memory().withstands(|broker| {
        let mut raw = broker.raw().for_bulk();
        raw.queues(10 * MANY, QueueDeclare::default()).unwrap();
        broker.end_phase("queues");
        for exchange in ["amq.direct", "amq.topic"] {
            raw.bindings(10 * MANY, exchange, queue_and_key).unwrap();
            broker.end_phase(exchange);
        }
    });
}

#[test]
#[ignore = "scripts/endurance neighbours"]
fn purging_deleting_expiring_and_dead_lettering_ten_million_messages() {
    with_ample_memory().withstands(|broker| {
        let (mut raw, api) = (broker.raw(), broker.api());
        let fill = |raw: &mut Raw, arguments: &TableBuf| {
            raw.queue("q", arguments);
            raw.flood("", "q", BACKLOG);
            assert_eq!(raw.ready("q"), BACKLOG);
            broker.end_phase("filling");
        };
        fill(&mut raw, &TableBuf::default());
        raw.must(QueuePurge { queue: b"q", no_wait: false });
        broker.end_phase("purge");
        fill(&mut raw, &TableBuf::default());
        delete(&mut raw, "q");
        broker.end_phase("delete");
        raw.queue("dead", &TableBuf::default());
        raw.bind("dead", "amq.fanout", "");
        let dead_lettering = TableBuf::default().with("x-dead-letter-exchange", "amq.fanout");
        for (what, arguments, dead) in
            [("expiry", TableBuf::default(), 0), ("dead letters", dead_lettering, BACKLOG)]
        {
            fill(&mut raw, &arguments);
            api.put("policies/%2F/p", json!({"pattern": "^q$", "definition": {"message-ttl": 1}}));
            until("them to go", || raw.ready("q") == 0 && raw.ready("dead") == dead);
            broker.end_phase(what);
            assert_eq!(api.status("DELETE", "policies/%2F/p"), 204);
            delete(&mut raw, "q");
        }
    });
}

/// With two consumers each holds every other message, so each message is a range of its own.
#[test]
#[ignore = "scripts/endurance neighbours"]
fn settling_and_requeueing_a_million_unacknowledged_messages() {
    const HELD: usize = 1_000_000;
    let nack = encoded(1, BasicNack { delivery_tag: 0, multiple: true, requeue: true });
    let ack = encoded(1, BasicAck { delivery_tag: 0, multiple: true });
    with_memory(32 << 10).withstands(|broker| {
        let mut feed = broker.raw();
        for (what, request, back) in
            [("close", vec![], HELD), ("nack", nack, HELD), ("ack", ack, 0)]
        {
            feed.queue("q", &TableBuf::default());
            let mut consumers = [(); 2].map(|()| broker.raw());
            for raw in &mut consumers {
                raw.must(BasicConsume { queue: b"q", consumer_tag: b"c", ..Default::default() });
            }
            let held: Vec<_> = thread::scope(|scope| {
                let takers = consumers.each_mut().map(|raw| {
                    scope.spawn(|| (0..).take_while(|_| !raw.delivery().body.is_empty()).count())
                });
                // Small portions, so that neither runs out of window and misses its turn.
                for _ in 0..2 * HELD / 1000 {
                    feed.flood("", "q", 1000);
                    while feed.ready("q") > 0 {}
                }
                while !takers.iter().all(|taker| taker.is_finished()) {
                    feed.publish("", "q", Default::default(), b"");
                    thread::sleep(std::time::Duration::from_millis(20));
                }
                takers.map(|taker| taker.join().unwrap()).into()
            });
            assert!(held[0].abs_diff(HELD) < HELD / 10, "{held:?}");
            for raw in &mut consumers {
                raw.send(1, BasicCancel { consumer_tag: b"c", no_wait: false });
                while !matches!(raw.method(), Method::BasicCancelOk(_)) {}
            }
            broker.end_phase("delivering");
            consumers[0].write(&request);
            consumers[0].must(ChannelClose::default());
            assert!(feed.ready("q").abs_diff(back) < HELD / 10);
            broker.end_phase(what);
            consumers[1].must(ChannelClose::default());
            delete(&mut feed, "q");
        }
    });
}

#[test]
#[ignore = "scripts/endurance neighbours"]
fn committing_a_million_messages() {
    with_ample_memory().withstands(|broker| {
        let mut raw = broker.raw();
        raw.queue("q", &TableBuf::default());
        raw.must(TxSelect {});
        raw.flood("", "q", 1_000_000);
        raw.must(TxCommit {});
        assert_eq!(raw.ready("q"), 1_000_000);
    });
}
