//! The firehose, events and taps. The conformance suite has what a trace says.

use std::collections::BTreeMap;

use lapin::message::Delivery;
use serde_json::{Value, json};

use crate::harness::commands::ok;
use crate::harness::*;

const EVENTS: &str = "amq.rabbitmq.event";
const TRACE: &str = "amq.rabbitmq.trace";

fn header(delivery: &Delivery, name: &str) -> String {
    let value = delivery.properties.headers().as_ref().unwrap().inner().get(name);
    value.and_then(|it| it.as_long_string()).map_or(String::new(), ToString::to_string)
}

fn listener(broker: &Broker, queue: &str, exchange: &str, key: &str) -> Client {
    let client = broker.client();
    client.queue(queue);
    client.bind(queue, exchange, key);
    client
}

#[test]
fn tracing_lasts_over_a_restart_until_it_is_turned_off() {
    let mut broker = Broker::start();
    listener(&broker, "traces", TRACE, "publish.#").publish("amq.direct", "k", persistent(), ["0"]);
    broker.api().put("vhosts/%2F", json!({"tracing": true}));
    broker.stop();
    broker.restart(2);
    let (client, api) = (broker.client(), broker.api());
    api.put("vhosts/%2F", json!({"description": "still traced"}));
    client.publish("amq.direct", "k", persistent(), ["1", "2", "3"]);
    api.put("vhosts/%2F", json!({"tracing": false}));
    client.publish("amq.direct", "k", persistent(), ["4"]);
    assert_eq!(Vec::from_iter(client.drain("traces").iter().map(text)), ["1", "2", "3"]);
}

#[test]
fn the_trace_of_a_large_message_is_cut_and_says_so() {
    let broker = Broker::start();
    broker.api().put("vhosts/%2F", json!({"tracing": true}));
    let client = listener(&broker, "traces", TRACE, "publish.#");
    client.publish("amq.direct", "k", transient(), [vec![7; 1 << 20]]);
    client.await_count("traces", 1);
    let trace = client.get("traces").unwrap();
    let headers = trace.properties.headers().as_ref().unwrap().inner();
    assert!(trace.data.len() < 1 << 20 && headers["truncated"].as_bool() == Some(true));
    assert_eq!(headers["body_bytes"].as_long_long_int(), Some(1 << 20));
}

#[test]
fn text_that_is_cut_stays_text_and_a_route_that_is_cut_says_so() {
    let broker = Broker::stopped().cores(1).started();
    let (api, name) = (broker.api(), |number| format!("{number:0250}"));
    let definitions = json!({
        "queues": Vec::from_iter((0..150).map(|it| json!({"name": name(it), "durable": true}))),
        "bindings": Vec::from_iter((0..150).map(|it| {
            json!({"source": "amq.fanout", "destination": name(it), "destination_type": "queue", "routing_key": ""})
        })),
    });
    api.ok("POST", "definitions/%2F", definitions);
    api.put("vhosts/%2F", json!({"tracing": true}));
    let client = listener(&broker, "traces", TRACE, "publish.#");
    client.publish("amq.fanout", "", transient(), [format!("x{}", "é".repeat(1 << 18))]);
    client.await_count("traces", 1);
    let trace = client.get("traces").unwrap();
    let headers = trace.properties.headers().as_ref().unwrap().inner();
    assert!(trace.data.len() < 1 << 19 && str::from_utf8(&trace.data).is_ok());
    assert_eq!(headers["routed_queue_count"].as_long_long_int(), Some(150));
    let page = api.get(&format!("queues/%2F/{}/browse?truncate=4", name(0)));
    assert_eq!(page["items"][0]["payload"], "xé");
}

#[test]
fn a_flood_and_its_drain_are_traced_whole_and_within_memory_though_nobody_reads_that() {
    const COUNT: usize = 60_000;
    with_memory(128).withstands(|broker| {
        broker.api().put("vhosts/%2F", json!({"tracing": true}));
        let (mut raw, mut consumer) = (broker.raw(), broker.raw());
        for (queue, exchange, key) in [
            ("q", "amq.direct", "k"),
            ("published", TRACE, "publish.amq.direct"),
            ("delivered", TRACE, "deliver.q"),
        ] {
            raw.queue(queue, &Default::default());
            raw.bind(queue, exchange, key);
        }
        raw.flood("amq.direct", "k", COUNT);
        until("the publishes' traces", || raw.ready("published") == COUNT);
        consumer.consume("q", true);
        (0..COUNT).for_each(|_| _ = consumer.delivery());
        until("the deliveries' traces", || raw.ready("delivered") == COUNT);
        broker.end_phase("the flood");
    });
}

#[test]
fn floods_of_changes_and_of_channels_are_told_whole() {
    const COUNT: usize = 2000;
    let flags = ["--event-exchange", "/", "--memory-limit", "256MiB"];
    let broker = Broker::stopped().cores(2).flags(&flags).started();
    let (mut listener, mut raw) = (broker.raw(), broker.raw().for_bulk());
    raw.queues(COUNT, Default::default()).unwrap();
    for queue in ["e0", "e1"] {
        listener.queue(queue, &Default::default());
        listener.bind(queue, EVENTS, "queue.policy.*");
        listener.bind(queue, EVENTS, "channel.*");
    }
    let definition = json!({"dead-letter-exchange": "x".repeat(255)});
    broker.api().put("policies/%2F/p", json!({"pattern": "^q", "definition": definition}));
    raw.open_channels(130..=COUNT as u16).unwrap();
    drop(raw);
    for queue in ["e0", "e1"] {
        until("all events", || listener.ready(queue) == COUNT + (COUNT - 129) + COUNT);
    }
}

#[test]
fn changes_go_on_while_their_events_pass_a_deduplicating_exchange() {
    const COUNT: usize = 1500;
    let flags = ["--event-exchange", "/", "--memory-limit", "128MiB"];
    let broker = Broker::stopped().cores(2).flags(&flags).started();
    let (api, mut raw, listeners) = (broker.api(), broker.raw(), ["e0", "e1", "e2", "e3"]);
    let arguments = json!({"x-message-deduplication": true});
    api.put("exchanges/%2F/x", json!({"type": "fanout", "durable": true, "arguments": arguments}));
    for queue in listeners {
        raw.queue(queue, &Default::default());
        raw.bind(queue, "x", "");
    }
    let binding = json!({"routing_key": "queue.created"});
    api.ok("POST", &format!("bindings/%2F/e/{EVENTS}/e/x"), binding);
    let queue = |number| json!({"name": format!("q{number}"), "vhost": "/", "durable": true});
    api.ok("POST", "definitions", json!({"queues": Vec::from_iter((0..COUNT).map(queue))}));
    until("all events", || listeners.iter().all(|queue| raw.ready(queue) == COUNT));
}

#[test]
fn a_stop_tells_of_the_connections_that_it_closes() {
    let mut broker = Broker::stopped().flags(&["--event-exchange", "/"]).started();
    let _client = listener(&broker, "events", EVENTS, "connection.closed");
    broker.stop();
    broker.restart(1);
    assert_eq!(broker.client().count("events"), Some(1));
}

#[test]
fn each_queue_hears_of_each_change_once_in_order_with_its_author() {
    let broker = Broker::stopped().flags(&["--event-exchange", "/"]).started();
    let ann = broker.api().add_user("ann", "administrator", "%2F");
    // Each is on another shard.
    let listeners = ["e0", "e1", "e2"].map(|queue| {
        let client = listener(&broker, queue, EVENTS, "exchange.*");
        for key in ["binding.deleted", "policy.*", "queue.deleted", "user.deleted"] {
            client.bind(queue, EVENTS, key);
        }
        (queue, client)
    });
    let client = broker.client_as("ann", "secret", "/").unwrap();
    client.exchange("x", "direct");
    client.bind("e0", "x", "k");
    broker.api().put("policies/%2F/p", json!({"pattern": "^q", "definition": {"max-length": 1}}));
    ann.ok("DELETE", "exchanges/%2F/x", Value::Null);
    client.queue("gone");
    client.delete("gone");
    broker.api().ok("DELETE", "users/ann", Value::Null);
    for (queue, client) in listeners {
        client.await_count(queue, 6);
        let told = |it: &Delivery| {
            let [name, user] = ["name", "user_who_performed_action"].map(|name| header(it, name));
            format!("{} {name} {user}", it.routing_key)
        };
        let expected = [
            "exchange.created x ann",
            "policy.set p guest",
            "binding.deleted  ann",
            "exchange.deleted x ann",
            "queue.deleted gone ann",
            "user.deleted ann guest",
        ];
        assert_eq!(Vec::from_iter(client.drain(queue).iter().map(told)), expected);
    }
}

#[test]
fn all_that_a_lost_connection_had_is_told_to_have_ended() {
    let broker = Broker::stopped().flags(&["--event-exchange", "audit"]).started();
    let api = broker.api();
    api.add_user("ann", "", "audit");
    assert_eq!(api.status("GET", &format!("exchanges/%2F/{EVENTS}")), 404);
    let client = broker.client_as("ann", "secret", "audit").unwrap();
    client.queue("events");
    let mut consumer = client.consume("events", 0);
    client.bind("events", EVENTS, "#");
    assert_eq!(client.take(&mut consumer, 1)[0].routing_key.as_str(), "binding.created");

    let mut raw = broker.raw();
    raw.queue("q", &Default::default());
    raw.consume("q", true);
    drop(raw);
    assert!(broker.client_as("ann", "wrong", "audit").is_err());
    let expected = [
        "channel.closed",
        "channel.created",
        "connection.closed",
        "connection.created",
        "consumer.created",
        "consumer.deleted",
        "queue.created",
        "user.authentication.failure",
        "user.authentication.success",
    ];
    let events = client.take(&mut consumer, expected.len());
    let events: BTreeMap<_, _> =
        events.into_iter().map(|it| (it.routing_key.to_string(), it)).collect();
    assert_eq!(Vec::from_iter(events.keys()), expected);
    assert_eq!(header(&events["consumer.deleted"], "queue"), "q");
    assert_eq!(header(&events["user.authentication.failure"], "name"), "ann");
}

/// Reads a tap until it has shown so many bodies.
fn tapped(api: &Api, tap: &str, count: usize) -> Vec<Value> {
    let mut bodies = Vec::new();
    until("the tap's messages", || {
        let passed = api.get(tap);
        bodies.extend(passed["items"].as_array().unwrap().iter().map(|it| it["payload"].clone()));
        bodies.len() >= count
    });
    bodies
}

fn open_tap(api: &Api, path: &str, terms: Value) -> String {
    format!("{path}/tap/{}", api.ok("POST", &format!("{path}/tap"), terms)["id"])
}

#[test]
fn a_tap_shows_what_passes_and_takes_nothing() {
    let broker = Broker::start();
    let (client, api) = (listener(&broker, "q", "amq.fanout", ""), broker.api());
    api.ok("POST", "bindings/%2F/e/amq.direct/e/amq.fanout", json!({"routing_key": "k"}));
    let [first, second, queue] =
        ["exchanges/%2F/amq.direct", "exchanges/%2F/amq.fanout", "queues/%2F/q"]
            .map(|path| open_tap(&api, path, json!({"truncate": 4})));
    client.publish("amq.direct", "nowhere", persistent(), ["lost"]);
    client.publish("amq.direct", "k", persistent(), ["routed", "too"]);
    client.send("q", "sent");
    assert_eq!(tapped(&api, &first, 3), ["lost", "rout", "too"]);
    assert_eq!(tapped(&api, &second, 2), ["rout", "too"]);
    assert_eq!(tapped(&api, &queue, 3), ["rout", "too", "sent"]);
    assert_eq!(Vec::from_iter(client.drain("q").iter().map(text)), ["routed", "too", "sent"]);
}

#[test]
fn a_tap_needs_the_right_to_read_and_is_its_users_own() {
    let broker = Broker::start();
    let (_client, api) = (listener(&broker, "q", "amq.topic", "#"), broker.api());
    let ann = api.add_user("ann", "management", "%2F");
    let (theirs, own) =
        (open_tap(&api, "queues/%2F/q", json!({})), open_tap(&ann, "queues/%2F/q", json!({})));
    assert_eq!(ann.status("GET", &theirs), 404);
    api.put("permissions/%2F/ann", json!({"configure": "", "write": "", "read": "^amq"}));
    assert_eq!(ann.status("GET", &own), 401);
    api.put(
        "topic-permissions/%2F/ann",
        json!({"exchange": "amq.topic", "write": "", "read": "^a"}),
    );
    let status = |api: &Api, path, terms: Value| {
        api.send("POST", &format!("{path}/tap"), terms.to_string().as_bytes()).0
    };
    assert_eq!(status(&ann, "exchanges/%2F/amq.topic", json!({})), 401);
    assert_eq!(status(&api, "exchanges/%2F/amq.default", json!({})), 400);
    for terms in [json!({"rate": 0}), json!({"rate": 1001}), json!({"truncate": 1 << 20})] {
        assert_eq!(status(&api, "queues/%2F/q", terms), 400);
    }
}

#[test]
fn taps_are_few_and_those_that_were_left_give_way_only_to_their_user() {
    let broker = Broker::stopped().cores(1).started();
    let (_client, api) = (listener(&broker, "q", "amq.topic", "#"), broker.api());
    let ann = api.add_user("ann", "management", "%2F");
    let status = |api: &Api| api.send("POST", "queues/%2F/q/tap", b"{}").0;
    let taps = [(); 16].map(|()| open_tap(&api, "queues/%2F/q", json!({})));
    // Nothing passes, so this takes a second.
    api.get(&taps[15]);
    assert_eq!([status(&ann), status(&api)], [429, 200]);
    assert_eq!(api.status("GET", &taps[0]), 404);
}

#[test]
fn the_command_prints_a_line_for_each_message() {
    let broker = Broker::start();
    let load = broker.load("--queue q --rate 100");
    until("its queue", || broker.api().status("GET", "queues/%2F/q") == 200);
    let lines = ok(&broker, "tap q --count 3 --json");
    let messages = lines.lines().flat_map(serde_json::from_str::<Value>);
    assert_eq!(messages.filter(|it| it["payload_bytes"].is_u64()).count(), 3);
    assert_eq!(ok(&broker, "tap q --count 2").matches(" B  [").count(), 2);
    load.finish();
}
