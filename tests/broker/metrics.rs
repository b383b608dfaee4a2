//! Prometheus metrics and statistics.

use serde_json::json;

use crate::harness::{Broker, persistent, until};

#[test]
fn metrics_count_what_clients_did_and_outlive_them() {
    let broker = Broker::start();
    let (client, metrics, name) = (broker.client(), broker.anonymous("metrics"), "a\"b\\c");
    client.queue(name);
    client.publish("", name, persistent(), ["1", "2", "3"]);
    client.publish("amq.direct", "nowhere", persistent(), ["4"]);
    client.ack(&client.get(name).unwrap());
    client.close();
    let shown =
        metrics.send("GET", "/metrics", b"").1 + &metrics.send("GET", "/metrics/per-object", b"").1;
    for (series, value) in [
        (r#"rabbitmq_global_messages_received_total{protocol="amqp091"}"#, 4.0),
        (r#"rabbitmq_global_messages_confirmed_total{protocol="amqp091"}"#, 4.0),
        (r#"rabbitmq_global_messages_unroutable_dropped_total{protocol="amqp091"}"#, 1.0),
        (r#"rabbitmq_global_messages_acknowledged_total{protocol="amqp091"}"#, 1.0),
        ("rabbitmq_connections_closed_total", 1.0),
        ("rabbitmq_queue_messages_ready", 2.0),
        (r#"rabbitmq_queue_messages_ready{vhost="/",queue="a\"b\\c"}"#, 2.0),
    ] {
        let found = shown
            .lines()
            .find_map(|line| line.strip_prefix(series)?.strip_prefix(' ')?.parse().ok());
        assert_eq!(found, Some(value), "{series} in {shown}");
    }
}

#[test]
fn totals_cover_more_queues_than_a_slice_and_forget_deleted_ones() {
    let broker = Broker::stopped().cores(1).started();
    let (api, client) = (broker.api(), broker.client());
    let queues = (0..600).map(|it| json!({"name": format!("q{it}"), "durable": false}));
    let bindings = (0..600).map(|it| json!({"source": "amq.fanout", "destination": format!("q{it}"), "destination_type": "queue"}));
    api.ok(
        "POST",
        "definitions/%2F",
        json!({"queues": queues.collect::<Vec<_>>(), "bindings": bindings.collect::<Vec<_>>()}),
    );
    client.publish("amq.fanout", "", persistent(), ["x"]);
    assert_eq!(api.get("overview")["queue_totals"]["messages"], 600);
    client.delete("q0");
    assert_eq!(api.get("overview")["queue_totals"]["messages"], 599);
    until("a rate", || {
        client.send("q7", "x");
        let busiest = api.get(
            "queues?page=1&page_size=1&sort=message_stats.publish_details.rate&sort_reverse=true",
        );
        busiest["items"][0]["name"] == "q7"
    });
}

#[test]
fn one_connection_channel_or_queue_is_current_whatever_was_listed_before() {
    let broker = Broker::start();
    let (api, first) = (broker.api(), broker.client());
    first.queue("q");
    let _consumer = first.consume("q", 1);
    let name = api.get("connections")[0]["name"].as_str().unwrap().to_owned();
    let name = name.replace(' ', "%20").replace('>', "%3E");
    let prefetches = || {
        let consumers = api.get("queues/%2F/q")["consumer_details"].take();
        let consumers = consumers.as_array().unwrap().iter();
        let mut all: Vec<_> = consumers.map(|it| it["prefetch_count"].as_u64().unwrap()).collect();
        all.sort();
        all
    };
    assert_eq!(prefetches(), [1]);

    first.publish("amq.direct", "nowhere", persistent(), ["1"]);
    assert_eq!(api.get(&format!("channels/{name}%20(1)"))["message_stats"]["publish"], 1);
    let second = broker.client();
    let _consumer = second.consume("q", 2);
    assert_eq!(prefetches(), [1, 2]);

    // As many consumers as before, but one is elsewhere.
    first.close();
    let third = broker.client();
    let _consumer = third.consume("q", 3);
    assert_eq!(prefetches(), [2, 3]);
    assert_eq!(api.status("GET", &format!("/api/connections/{name}")), 404);
    assert_eq!(api.status("GET", "/api/connections/nonsense"), 404);
}

#[test]
fn metrics_stay_with_this_machine_unless_they_are_placed() {
    let status = |broker: &Broker| {
        let page = broker.anonymous("metrics").header("Host", "rebound.invalid");
        page.status("GET", "/metrics/per-object")
    };
    let broker = Broker::stopped().flags(&["--http", "0.0.0.0:0"]).started();
    assert!(broker.anonymous("metrics").address.ip().is_loopback());
    assert_eq!(status(&broker), 403);
    assert_eq!(status(&Broker::stopped().flags(&["--metrics", "127.0.0.1:0"]).started()), 200);
}
