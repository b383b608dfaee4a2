//! Prometheus metrics and statistics.

use lapin::options::QueueDeclareOptions;
use serde_json::json;

use crate::harness::{Broker, arguments, persistent, until};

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
    for (series, expected) in [
        (r#"rabbitmq_global_messages_received_total{protocol="amqp091"}"#, 4.0),
        (r#"rabbitmq_global_messages_confirmed_total{protocol="amqp091"}"#, 4.0),
        (r#"rabbitmq_global_messages_unroutable_dropped_total{protocol="amqp091"}"#, 1.0),
        (r#"rabbitmq_global_messages_acknowledged_total{protocol="amqp091"}"#, 1.0),
        ("rabbitmq_connections_closed_total", 1.0),
        ("rabbitmq_queue_messages_ready", 2.0),
        (r#"rabbitmq_queue_messages_ready{vhost="/",queue="a\"b\\c"}"#, 2.0),
    ] {
        assert_eq!(value(&shown, series), Some(expected), "{series} in {shown}");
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

fn value(shown: &str, series: &str) -> Option<f64> {
    shown.lines().find_map(|line| line.strip_prefix(series)?.strip_prefix(' ')?.parse().ok())
}

#[test]
fn what_rabbitmqs_alerts_read_is_counted() {
    let broker = Broker::start();
    let (client, metrics) = (broker.client(), broker.anonymous("metrics"));
    let durable = QueueDeclareOptions { durable: true, ..Default::default() };
    client.queue_with("short", durable, arguments([("x-max-length", 2.into())]));
    client.publish("", "short", persistent().with_timestamp(7), ["1", "2", "3", "4", "5"]);
    client.publish("amq.direct", "nowhere", persistent(), ["6"]);
    client.take(&mut client.consume("short", 1), 1);
    assert!(broker.client_as("guest", "wrong", "%2F").is_err());

    let (sums, each) =
        (metrics.send("GET", "/metrics", b"").1, metrics.send("GET", "/metrics/per-object", b"").1);
    for (series, expected) in [
        ("rabbitmq_channel_messages_unroutable_dropped_total", 1.0),
        ("rabbitmq_channel_messages_unacked", 1.0),
        ("rabbitmq_alarms_memory_used_watermark", 0.0),
        ("rabbitmq_queue_messages_published_total", 5.0),
        (r#"rabbitmq_auth_attempts_failed_total{protocol="amqp091"}"#, 1.0),
        (
            r#"rabbitmq_global_messages_dead_lettered_maxlen_total{queue_type="rabbit_classic_queue",dead_letter_strategy="disabled"}"#,
            3.0,
        ),
    ] {
        assert_eq!(value(&sums, series), Some(expected), "{series} in {sums}");
    }
    for (series, expected) in [
        (r#"rabbitmq_queue_messages_delivered_ack_total{vhost="/",queue="short"}"#, 1.0),
        (r#"rabbitmq_queue_messages_delivered_total{vhost="/",queue="short"}"#, 0.0),
        (r#"rabbitmq_queue_head_message_timestamp{vhost="/",queue="short"}"#, 7.0),
        (
            r#"rabbitmq_exchange_messages_unroutable_dropped_total{vhost="/",exchange="amq.direct"}"#,
            1.0,
        ),
    ] {
        assert_eq!(value(&each, series), Some(expected), "{series} in {each}");
    }
    assert!(value(&sums, "rabbitmq_connection_outgoing_bytes_total") > Some(0.0));
    assert!(each.contains("rabbitmq_channel_messages_published_total{channel="));
    let bounds = sums.lines().filter(|it| it.starts_with("rabbitmq_message_size_bytes_bucket"));
    assert_eq!(bounds.count(), 9, "eight bounds and infinity");
}

#[test]
fn a_detailed_scrape_has_only_the_families_and_vhosts_that_it_names() {
    let broker = Broker::start();
    let api = broker.api();
    for path in ["vhosts/other", "queues/other/q", "queues/%2F/q"] {
        api.put(path, json!({}));
    }
    let path =
        "/metrics/detailed?family=queue_coarse_metrics&family=queue_consumer_count&vhost=other";
    let shown = broker.anonymous("metrics").send("GET", path, b"").1;
    let samples = shown.lines().filter(|it| !it.starts_with('#') && !it.contains("_info{"));
    let expected = ["messages", "messages_ready", "messages_unacked", "consumers"]
        .map(|name| format!(r#"rabbitmq_detailed_queue_{name}{{vhost="other",queue="q"}} 0.0"#));
    assert_eq!(samples.collect::<Vec<_>>(), expected);
}
