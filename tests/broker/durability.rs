//! What a restart keeps, in which order, and with which flags.

use lapin::ExchangeKind;
use lapin::options::{ExchangeDeclareOptions, QueueDeclareOptions};
use leveret::base::limits::DELIVERY_LOOKAHEAD_MIN;

use crate::harness::*;

const STOP_AND_KILL: [fn(&mut Broker); 2] = [Broker::stop, Broker::kill];

fn contents(broker: &Broker, queue: &str) -> Vec<(String, bool)> {
    let client = broker.client();
    let taken = client.drain(queue).iter().map(|it| (text(it), it.redelivered)).collect();
    client.close();
    taken
}

#[test]
fn durable_things_survive_and_the_others_do_not() {
    for end in STOP_AND_KILL {
        let mut broker = Broker::start();
        let client = broker.client();
        let declare = |client: &Client, passive| {
            let options = ExchangeDeclareOptions { passive, ..Default::default() };
            let (name, kind) = ("fleeting".into(), ExchangeKind::Fanout);
            wait(client.channel.exchange_declare(name, kind, options, arguments([])))
        };
        declare(&client, false).unwrap();
        client.exchange("events", "topic");
        client.queue("durable");
        client.queue("deleted");
        client.queue_with("transient", QueueDeclareOptions::default(), arguments([]));
        let exclusive = QueueDeclareOptions { exclusive: true, ..QueueDeclareOptions::durable() };
        client.queue_with("exclusive", exclusive, arguments([]));
        for queue in ["durable", "deleted", "transient", "exclusive"] {
            client.bind(queue, "events", "orders.*");
        }
        client.publish("events", "orders.new", persistent(), ["persistent"]);
        client.publish("events", "orders.new", transient(), ["transient"]);
        assert_eq!(client.delete("deleted"), 2);
        end(&mut broker);

        broker.restart(2);
        let client = broker.client();
        for queue in ["deleted", "transient", "exclusive"] {
            assert_eq!(client.count(queue), None, "{queue}");
        }
        client.queue("deleted");
        client.publish("events", "orders.old", persistent(), ["routed"]);
        let bodies: Vec<_> = client.drain("durable").iter().map(text).collect();
        assert_eq!(bodies, ["persistent", "routed"]);
        assert_eq!(client.count("deleted"), Some(0));
        assert!(declare(&client, true).unwrap_err().to_string().contains("NOT_FOUND"));
    }
}

/// Of a to e, b is acked, a and c are unacked, and the others were never delivered.
fn half_consumed() -> (Broker, Client) {
    let broker = Broker::start();
    let client = broker.client();
    client.queue("jobs");
    client.publish("", "jobs", persistent(), ["a", "b", "c", "d", "e"]);
    client.ack(&[(); 3].map(|()| client.get("jobs").unwrap())[1]);
    // Its confirm shows that the ack before it has been synced too.
    client.send("jobs", "f");
    (broker, client)
}

#[test]
fn clean_stop_flags_exactly_what_was_unacked() {
    let (mut broker, _client) = half_consumed();
    for cores in [1, 4, 2] {
        broker.stop();
        broker.restart(cores);
    }
    let expected = [("a", true), ("c", true), ("d", false), ("e", false), ("f", false)];
    assert_eq!(contents(&broker, "jobs"), expected.map(|(body, flag)| (body.into(), flag)));
    broker.stop();
    broker.restart(3);
    assert_eq!(contents(&broker, "jobs"), []);
}

#[test]
fn crash_flags_all_that_may_have_been_delivered_and_a_clean_stop_keeps_the_flags() {
    let (mut broker, _client) = half_consumed();
    broker.kill();
    broker.restart(4);
    broker.client().send("jobs", "g");
    broker.stop();
    broker.restart(1);
    let expected = ["a", "c", "d", "e", "f", "g"].map(|body| (body.into(), body != "g"));
    assert_eq!(contents(&broker, "jobs"), expected);
}

#[test]
fn crash_flags_only_the_head_of_a_backlog_and_nothing_of_one_that_had_no_consumer() {
    let mut broker = Broker::start();
    let client = broker.client();
    for queue in ["begun", "untouched"] {
        client.queue(queue);
        Feed::to(&broker, queue, 100).publish(0..5000);
    }
    (0..10).for_each(|_| _ = client.get("begun").unwrap());
    broker.kill();
    broker.restart(2);
    let flagged = |queue| broker.drain_numbered(queue).into_iter().filter(|it| it.1).map(|it| it.0);
    assert!(flagged("begun").eq(0..1 + DELIVERY_LOOKAHEAD_MIN));
    assert_eq!(flagged("untouched").count(), 0);
}

#[test]
pub fn queues_stay_in_order_while_the_cores_change() {
    let mut broker = Broker::start();
    let queues = ["a", "b", "c", "d", "e"];
    let client = broker.client();
    for queue in queues {
        client.queue(queue);
        client.bind(queue, "amq.fanout", "");
    }
    for (round, cores) in (0..).zip([1, 4, 2, 3, 1]) {
        Feed::through(&broker, "amq.fanout", 500).publish(round * 300..(round + 1) * 300);
        STOP_AND_KILL[round as usize % 2](&mut broker);
        broker.restart(cores);
    }
    queues.iter().for_each(|queue| broker.expect_numbered(queue, 0..1500));
}

#[test]
fn purged_messages_stay_away_after_a_crash() {
    let (mut broker, client) = half_consumed();
    assert_eq!(client.purge("jobs"), 3);
    broker.kill();
    broker.restart(2);
    assert_eq!(contents(&broker, "jobs"), [("a".into(), true), ("c".into(), true)]);
}
