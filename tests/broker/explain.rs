//! Explaining a route, and the sample of unroutable keys.

use std::collections::BTreeSet;

use fastrand::Rng;
use serde_json::{Value, json};

use crate::harness::{Api, Broker, leveret, persistent, run, until};

fn binding(source: &str, destination: &str, key: &str, arguments: Value) -> Value {
    let kind = if destination.starts_with('x') { "exchange" } else { "queue" };
    json!({"source": source, "destination": destination, "destination_type": kind, "routing_key": key, "arguments": arguments})
}

fn exchange(name: &str, kind: &str, arguments: Value) -> Value {
    json!({"name": name, "type": kind, "durable": false, "arguments": arguments})
}

/// Exchanges' names begin with `x`. Queues are made for the bindings that name them.
pub fn define(api: &Api, vhost: &str, exchanges: Vec<Value>, bindings: Vec<Value>) {
    let queues = bindings.iter().filter(|it| it["destination_type"] == "queue");
    let queues: BTreeSet<_> = queues.map(|it| it["destination"].as_str().unwrap()).collect();
    let queues: Value = queues.iter().map(|name| json!({"name": name, "durable": false})).collect();
    let all = json!({"exchanges": exchanges, "queues": queues, "bindings": bindings});
    api.ok("POST", &format!("definitions/{vhost}"), all);
}

fn explain(api: &Api, exchange: &str, key: &str, headers: Value) -> Value {
    let request = json!({"routing_key": key, "headers": headers});
    api.ok("POST", &format!("exchanges/%2F/{exchange}/explain"), request)
}

pub fn column(list: &Value, field: &str) -> Value {
    list.as_array().unwrap().iter().map(|it| it[field].clone()).collect()
}

pub fn pick<T: Clone>(rng: &mut Rng, all: &[T]) -> T {
    rng.choice(all).unwrap().clone()
}

pub fn random_key(rng: &mut Rng, words: &[&str]) -> String {
    (0..rng.usize(..3)).map(|_| pick(rng, words)).collect::<Vec<_>>().join(".")
}

pub fn random_headers(rng: &mut Rng) -> Value {
    let values = [json!(1), json!("1"), json!(null)];
    (0..rng.usize(..3)).map(|_| (pick(rng, &["h", "i", "x-j"]), pick(rng, &values))).collect()
}

/// Five exchanges of any type, with cycles, alternates, delays and deduplication.
pub fn random_topology(rng: &mut Rng) -> (Vec<Value>, Vec<Value>) {
    let (mut exchanges, mut bindings) = (Vec::new(), Vec::new());
    for name in ["x0", "x1", "x2", "x3", "x4"] {
        let kind = pick(rng, &["direct", "fanout", "topic", "headers", "x-consistent-hash"]);
        let (mut declared, mut arguments) = (kind, json!({}));
        if rng.bool() {
            arguments["alternate-exchange"] = format!("x{}", rng.u8(..6)).into();
        }
        if rng.u8(..4) == 0 {
            (declared, arguments["x-delayed-type"]) = ("x-delayed-message", kind.into());
        }
        if rng.u8(..4) == 0 {
            arguments["x-message-deduplication"] = true.into();
            arguments["x-cache-size"] = 10.into();
        }
        exchanges.push(exchange(name, declared, arguments));
        for _ in 0..rng.usize(1..6) {
            let to = format!("{}{}", pick(rng, &["q", "q", "x"]), rng.u8(..5));
            let key = match kind {
                "x-consistent-hash" => rng.u8(1..4).to_string(),
                "topic" => random_key(rng, &["q0", "b", "*", "#"]),
                _ => random_key(rng, &["q0", "b"]),
            };
            let mut arguments = random_headers(rng);
            arguments["x-match"] = pick(rng, &["all", "any", "all-with-x", "any-with-x"]).into();
            if rng.u8(..4) == 0 {
                arguments["x-delay"] = pick(rng, &[1, -1]).into();
            }
            bindings.push(binding(name, &to, &key, arguments));
        }
    }
    (exchanges, bindings)
}

/// Each message's number, with a queue that has it.
type Arrivals = BTreeSet<(u32, String)>;

/// Waits for the expected arrivals and for the end of all delays, and gives all that there were.
fn arrivals(api: &Api, vhost: &str, expected: &Arrivals) -> Arrivals {
    let mut found = Arrivals::new();
    until(&format!("all of {expected:?} in {vhost}"), || {
        let held = column(&api.get(&format!("exchanges/{vhost}")), "messages_delayed");
        for queue in column(&api.get(&format!("queues/{vhost}")), "name").as_array().unwrap() {
            let (queue, all) =
                (queue.as_str().unwrap(), json!({"count": 1000, "ackmode": "ack_requeue_false"}));
            let got = api.ok("POST", &format!("queues/{vhost}/{queue}/get"), all);
            let numbers = got.as_array().unwrap().iter().map(|it| it["payload"].as_str().unwrap());
            found.extend(numbers.map(|it| (it.parse().unwrap(), queue.into())));
        }
        held.as_array().unwrap().iter().all(|it| it.is_null() || it == 0)
            && found.is_superset(expected)
    });
    found
}

#[test]
fn an_explanation_names_exactly_the_queues_that_a_publish_reaches() {
    let broker = Broker::stopped().cores(2).started();
    let api = broker.api();
    let (mut routed, mut delayed, mut far) = (0, 0, 0);
    for seed in 0..30 {
        let (rng, vhost) = (&mut Rng::with_seed(seed), &format!("seed{seed}"));
        api.put(&format!("vhosts/{vhost}"), json!({}));
        let all = json!({"configure": ".*", "write": ".*", "read": ".*"});
        api.put(&format!("permissions/{vhost}/guest"), all);
        let (exchanges, bindings) = random_topology(rng);
        define(&api, vhost, exchanges, bindings);
        let mut expected = BTreeSet::new();
        for number in 0..25 {
            let first = pick(rng, &["x0", "x1", "x2", "x3", "x4", "amq.default"]);
            let (key, mut headers) = (random_key(rng, &["q0", "b"]), random_headers(rng));
            for name in ["CC", "BCC"] {
                if rng.u8(..4) == 0 {
                    headers[name] = json!([random_key(rng, &["q0", "q1", "b"])]);
                }
            }
            if rng.bool() {
                headers["x-delay"] = 1.into();
            }
            let path = format!("exchanges/{vhost}/{first}");
            let message = json!({"routing_key": key, "properties": {"headers": headers}, "payload": number.to_string()});
            let answer = api.ok("POST", &format!("{path}/explain"), message.clone());
            api.ok("POST", &format!("{path}/publish"), message);
            let queues = answer["queues"].as_array().unwrap();
            expected.extend(queues.iter().map(|it| (number, it.as_str().unwrap().to_owned())));

            let hops = answer["hops"].as_array().unwrap();
            let matched = hops.iter().flat_map(|hop| hop["matched"].as_array().unwrap());
            let ends = matched.filter(|it| it["destination_type"] == "queue");
            let ends: BTreeSet<_> = ends.map(|it| it["destination"].as_str().unwrap()).collect();
            assert_eq!(json!(ends), answer["queues"], "{answer}");
            let mut misses = hops.iter().flat_map(|hop| hop["near_misses"].as_array().unwrap());
            assert!(misses.all(|it| it["reason"] != ""), "{answer}");
            routed += usize::from(!queues.is_empty());
            delayed += usize::from(answer["delay_ms"] == 1);
            far += usize::from(hops.len() > 2);
        }
        assert_eq!(arrivals(&api, vhost, &expected), expected, "seed {seed}");
    }
    assert!(routed > 200 && delayed > 50 && far > 50, "{routed} {delayed} {far}");
}

#[test]
fn a_near_miss_says_what_to_change() {
    let broker = Broker::start();
    let api = broker.api();
    #[rustfmt::skip]
    let cases = [
        ("direct", "orders", json!({}), "Orders", json!({}),
         r#"the key is "Orders", the binding wants "orders" (only the case differs)"#),
        ("direct", "orders", json!({}), "orders ", json!({}),
         r#"the key is "orders ", the binding wants "orders" (only white space differs)"#),
        ("direct", "a.*", json!({}), "a.b", json!({}),
         r#"the key is "a.b", the binding wants "a.*"; `*` and `#` are wildcards only in a topic exchange"#),
        ("topic", "a.eu.#", json!({}), "a.EU.b.c", json!({}),
         r#"word 2 is "EU", the binding wants "eu" (only the case differs)"#),
        ("topic", "a.eu.new", json!({}), "a.new", json!({}), r#"the key lacks the word "eu" after "a""#),
        ("topic", "a.*", json!({}), "a", json!({}), r#"the key lacks a word for `*` after "a""#),
        ("topic", "*.new", json!({}), "a.b.new", json!({}), r#"word 2, "b", is one too many"#),
        ("topic", "ord*", json!({}), "orders", json!({}),
         r#"word 1 is "orders", the binding wants "ord*" (`*` and `#` are wildcards only as whole words)"#),
        ("headers", "", json!({"count": 5, "a": 1}), "", json!({"count": "5", "a": 1}),
         r#"header `count` is the string "5", the binding wants the integer 5"#),
        ("headers", "", json!({"user-id": 5}), "", json!({"User_Id": 5}),
         "header `user-id` is missing, the message has `User_Id`"),
        ("headers", "", json!({"x-match": "any", "x-a": 1}), "", json!({"x-a": 1}),
         "the binding wants any of its headers, and names none; `x-` headers count only with x-match=any-with-x"),
    ];
    for (index, (kind, bound, arguments, key, headers, reason)) in cases.into_iter().enumerate() {
        let name = &format!("x{index}");
        let bindings = vec![binding(name, "q", bound, arguments)];
        define(&api, "%2F", vec![exchange(name, kind, json!({}))], bindings);
        let answer = explain(&api, name, key, headers);
        assert_eq!(column(&answer["hops"][0]["near_misses"], "reason"), json!([reason]));
        assert_eq!(answer["queues"], json!([]));
    }
}

fn closest_of(count: usize) {
    let broker = Broker::start();
    let api = broker.api();
    for kind in ["direct", "topic", "headers"] {
        let source = &format!("amq.{kind}");
        let bindings = (0..count).map(|it| {
            let arguments = json!({"kind": "order", "shop": format!("shop-{it}")});
            binding(source, &format!("q{}", it % 10), &format!("order.shop-{it}.new"), arguments)
        });
        define(&api, "%2F", vec![], bindings.collect());
        for _ in 0..2 {
            let began = std::time::Instant::now();
            let headers = json!({"kind": "order", "shop": "Shop-777"});
            let hop = &explain(&api, source, "order.Shop-777.new", headers)["hops"][0];
            println!("{count} {kind} bindings: {:?}", began.elapsed());
            assert_eq!(hop["bindings"], count);
            assert_eq!(hop["near_misses"].as_array().unwrap().len(), 10);
            assert_eq!(hop["near_misses"][0]["routing_key"], "order.shop-777.new", "{kind}");
        }
    }
}

#[test]
fn the_closest_of_many_bindings_comes_first() {
    closest_of(1000);
}

#[test]
#[ignore = "it prints timings, which mean something only in a release build"]
fn the_closest_of_100_000_bindings_comes_first() {
    closest_of(100_000);
}

#[test]
fn hops_show_the_way_and_follow_later_changes() {
    let broker = Broker::start();
    let api = broker.api();
    let exchanges = vec![
        exchange("x1", "topic", json!({})),
        exchange("x2", "direct", json!({"alternate-exchange": "x3"})),
        exchange("x3", "x-delayed-message", json!({"x-delayed-type": "fanout"})),
    ];
    let ends = [("x1", "x2", "a.*"), ("x1", "x2", "b.*"), ("x3", "late", "")];
    define(&api, "%2F", exchanges, ends.map(|it| binding(it.0, it.1, it.2, json!({}))).into());
    let answer = explain(&api, "x1", "a.b", json!({"x-delay": 9000}));
    assert_eq!((&answer["queues"], &answer["delay_ms"]), (&json!(["late"]), &json!(9000)));
    assert_eq!(column(&answer["hops"], "via"), json!(["publish", "binding", "alternate"]));
    assert_eq!(column(&answer["hops"], "from"), json!([null, "x1", "x2"]));
    assert_eq!(column(&answer["hops"][0]["matched"], "routing_key"), json!(["a.*"]));
    assert_eq!(column(&answer["hops"][0]["near_misses"], "routing_key"), json!(["b.*"]));

    let url = format!("http://{}", api.address);
    let shown = run(leveret().args(["explain", "x1", "a.b", "-H", "x-delay=9000", "--url", &url]));
    let expected = r#"x1 (topic): 1 of 2 bindings match
  match  exchange x2  "a.*"
  miss   exchange x2  "b.*"
         word 1 is "a", the binding wants "b"
x2 (direct, bound to x1): 0 of 0 bindings match
x3 (x-delayed-message, the alternate of x2): 1 of 1 bindings match
  match  queue late  ""
A delayed exchange holds it for 9s.
It reaches: late
"#;
    assert_eq!(shown.output, expected);

    define(&api, "%2F", vec![], vec![binding("x2", "soon", "a.b", json!({}))]);
    assert_eq!(explain(&api, "x1", "a.b", json!({}))["queues"], json!(["soon"]));
    api.ok("DELETE", "queues/%2F/soon", json!({}));
    assert_eq!(explain(&api, "x1", "a.b", json!({}))["queues"], json!(["late"]));
    assert_eq!(api.get("queues/%2F/late")["messages"], 0);
}

#[test]
fn what_a_publish_would_be_refused_is_not_explained() {
    let broker = Broker::start();
    let (guest, user) = (broker.api(), broker.api().add_user("u", "management", "%2F"));
    guest.put("exchanges/%2F/inner", json!({"type": "fanout", "internal": true}));
    guest.put("permissions/%2F/u", json!({"configure": "", "write": "topic|inner", "read": ""}));
    let topics = json!({"exchange": "amq.topic", "write": "^own", "read": ""});
    guest.put("topic-permissions/%2F/u", topics);
    for (exchange, request, status) in [
        ("amq.topic", json!({"routing_key": "own"}), 200),
        ("amq.topic", json!({"routing_key": "other"}), 401),
        ("amq.topic", json!({"routing_key": "own", "headers": {"BCC": ["other"]}}), 401),
        ("amq.topic", json!({"routing_key": "own", "headers": {"CC": "own"}}), 400),
        ("amq.topic", json!({"routing_key": "own".repeat(100)}), 400),
        ("amq.direct", json!({}), 401),
        ("inner", json!({}), 401),
        ("absent", json!({}), 404),
    ] {
        let path = format!("exchanges/%2F/{exchange}/explain");
        let answer = user.send("POST", &path, request.to_string().as_bytes());
        assert_eq!(answer.0, status, "{exchange} {request}: {}", answer.1);
    }
    let client = broker.client();
    ["own", "other"].iter().for_each(|key| client.publish("amq.topic", key, persistent(), [""]));
    let seen = user.get("exchanges/%2F/amq.topic/unroutable");
    assert_eq!(column(&seen, "routing_key"), json!(["own"]));
    let headers = [seen, guest.get("exchanges/%2F/amq.topic/unroutable")];
    assert_eq!(headers.map(|mut it| it[0]["headers"].take()), [Value::Null, json!({})]);
    let as_broker = json!({"allow_internal": true});
    assert_eq!(user.ok("POST", "exchanges/%2F/inner/explain", as_broker)["queues"], json!([]));
    assert_eq!(user.status("GET", "exchanges/%2F/amq.direct/unroutable"), 401);
}

#[test]
fn an_exchange_remembers_its_latest_unroutable_keys() {
    let broker = Broker::start();
    let (api, client) = (broker.api(), broker.client());
    let sample = || api.get("exchanges/%2F/x/unroutable");
    client.exchange("x", "direct");
    client.queue("q");
    client.bind("q", "x", "routed");
    for key in ["a", "b", "routed", "a"] {
        client.publish("x", key, persistent(), ["1", "2"]);
    }
    assert_eq!(column(&sample(), "routing_key"), json!(["a", "b"]));
    client.publish("x", "b", persistent(), ["3"]);
    assert_eq!(column(&sample(), "count"), json!([3, 4]));
    (0..100).for_each(|it| client.publish("x", &it.to_string(), persistent(), [""]));
    let latest: Value = (84..100).rev().map(|it| it.to_string()).collect();
    assert_eq!(column(&sample(), "routing_key"), latest);

    let arguments = json!({"x-message-ttl": 0, "x-dead-letter-exchange": "x"});
    api.put("queues/%2F/dying", json!({"arguments": arguments}));
    client.send("dying", "");
    until("the dead letter's key", || sample()[0]["routing_key"] == "dying");
    api.ok("DELETE", "exchanges/%2F/x", json!({}));
    client.exchange("x", "direct");
    assert_eq!(sample(), json!([]));
}
