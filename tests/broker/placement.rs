//! Connections that move to the core of the queue that they use.

use leveret::message::Properties;
use serde_json::json;

use crate::harness::{Broker, persistent, poll, text, until};

/// A metric's value on each core.
fn by_core(broker: &Broker, name: &str) -> Vec<u64> {
    let page = broker.anonymous("metrics").send("GET", "/metrics", b"").1;
    let lines = page.lines().filter(|line| line.starts_with(name));
    lines.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap() as u64).collect()
}

/// The commands between cores for 100 messages, once their two clients have been at work a while.
fn commands_between_cores(broker: &Broker) -> u64 {
    let (publisher, consumer) = (broker.client(), broker.client());
    publisher.queue("q");
    let mut deliveries = consumer.consume("q", 1);
    let mut exchange = || {
        for number in 0..100 {
            publisher.send("q", number.to_string());
            let delivery = &consumer.take(&mut deliveries, 1)[0];
            assert_eq!(text(delivery), number.to_string());
            consumer.ack(delivery);
        }
        by_core(broker, "leveret_core_handoff_letters_total").iter().sum::<u64>()
    };
    let before = exchange();
    exchange() - before
}

#[test]
fn publisher_and_consumer_join_their_queue_unless_they_are_fixed() {
    assert_eq!(commands_between_cores(&Broker::stopped().cores(3).started()), 0);
    let fixed = Broker::stopped().cores(3).flags(&["--fixed-connections"]).started();
    assert!(commands_between_cores(&fixed) >= 100);
}

#[test]
fn publishers_that_move_in_full_flow_keep_their_order_and_their_counts() {
    let broker = Broker::stopped().cores(3).started();
    let reader = broker.client();
    reader.queue("q");
    let mut publishers = [broker.raw(), broker.raw()];
    for number in 0..2000 {
        // No two in a row are alike, and some are still being put together at the move.
        let id = number.to_string();
        let properties = Properties { message_id: Some(id.as_bytes()), ..Default::default() };
        let padding = " ".repeat(if number < 40 { 200_000 } else { 0 });
        for (index, publisher) in publishers.iter_mut().enumerate() {
            publisher.publish("", "q", properties, format!("{index} {id}{padding}").as_bytes());
        }
    }
    let bodies = reader.take(&mut reader.consume("q", 0), 4000);
    for prefix in ["0 ", "1 "] {
        let number = |it| text(it).strip_prefix(prefix).map(|it| it.trim().parse::<i32>().unwrap());
        assert!(bodies.iter().filter_map(number).eq(0..2000));
    }
    assert_eq!(by_core(&broker, "leveret_core_connections").iter().max(), Some(&3));
    let overview = broker.api().get("overview");
    assert_eq!(overview["message_stats"]["publish"], 4000);
    assert_eq!(overview["churn_rates"]["connection_closed"], 0);
}

#[test]
fn one_queue_draws_only_a_few_of_its_many_consumers() {
    let broker = Broker::stopped().cores(2).started();
    let clients: Vec<_> = (0..20).map(|_| broker.client()).collect();
    clients[0].queue("q");
    let _consumers: Vec<_> = clients.iter().map(|client| client.consume("q", 1)).collect();
    let mut connections = by_core(&broker, "leveret_core_connections");
    connections.sort();
    assert_eq!(connections, [6, 14]);
}

#[test]
fn connection_that_has_moved_counts_once_against_a_limit_and_frees_its_quota() {
    let broker = Broker::stopped().cores(2).started();
    let api = broker.api();
    api.add_user("u", "", "%2F");
    api.put("user-limits/u/max-connections", json!({"value": 2}));
    let connect = || broker.client_as("u", "secret", "%2f");
    for _ in 0..3 {
        let pair = [(); 2].map(|()| poll("the quota to be free", || connect().ok()));
        pair[0].queue("q");
        for client in &pair {
            client.publish("", "q", persistent(), ["m"]);
            client.ack(&client.get("q").unwrap());
        }
        until("both on one core", || by_core(&broker, "leveret_core_connections").contains(&2));
        assert!(connect().is_err());
        pair.into_iter().for_each(|client| client.close());
    }
}
