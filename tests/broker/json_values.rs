//! A value that goes through the API's JSON comes out the same, or is refused.

use lapin::types::AMQPValue;
use leveret::message::{Properties, TableBuf, Value};
use leveret::protocol::amqp091::codec::method::{ExchangeDeclare, QueueBind, QueueDeclare};
use serde_json::json;

use crate::harness::*;

/// Publishes to the queue `q`. The headers are text, so that no JSON library rounds them first.
fn publish(api: &Api, headers: &str) -> (u16, String) {
    let body =
        format!(r#"{{"routing_key": "q", "payload": "", "properties": {{"headers": {headers}}}}}"#);
    api.send("POST", "exchanges/%2F/amq.default/publish", body.as_bytes())
}

#[test]
fn number_in_a_header_keeps_its_digits_and_its_type() {
    let broker = Broker::start();
    let (client, api) = (broker.client(), broker.api());
    client.queue("q");
    let headers = r#"{"at":1798896510.8296065,"id":9223372036854775807,"one":1.0}"#;
    assert_eq!(publish(&api, headers).0, 200);
    let shown = api.send("GET", "queues/%2F/q/browse", b"").1;
    assert!(shown.contains(headers), "{shown}");
    let expected = arguments([
        ("at", AMQPValue::Double(1798896510.8296065)),
        ("id", AMQPValue::LongLongInt(i64::MAX)),
        ("one", AMQPValue::Double(1.0)),
    ]);
    assert_eq!(client.get("q").unwrap().properties.headers(), &Some(expected));
}

#[test]
fn header_that_would_be_altered_is_refused_and_nothing_is_published() {
    let broker = Broker::start();
    let (client, api) = (broker.client(), broker.api());
    client.queue("q");
    for (headers, reason) in [
        (r#"{"id": 12345678901234567890}"#, "the number 12345678901234567890 is beyond"),
        (r#"{"id": 98765432109876543210}"#, "the number 98765432109876543210 is beyond"),
        (r#"{"id": [1e-400]}"#, "the number 1e-400 is beyond"),
        (r#"{"id": 1, "id": 2}"#, "is given twice"),
    ] {
        let (status, answer) = publish(&api, headers);
        assert!(status == 400 && answer.contains(reason), "{headers}: {status} {answer}");
    }
    assert_eq!(client.count("q"), Some(0));
}

#[test]
fn name_or_binding_key_that_no_export_could_hold_is_refused() {
    let broker = Broker::start();
    broker.client().queue("q");
    let (before, bad) = (broker.api().get("definitions"), b"caf\xe9");
    let raw = || Raw::open(broker.address());
    let exchange = b"amq.direct";
    for outcome in [
        raw().attempt(QueueDeclare { queue: bad, durable: true, ..Default::default() }),
        raw().attempt(ExchangeDeclare { exchange: bad, kind: b"direct", ..Default::default() }),
        raw().attempt(QueueBind { queue: b"q", exchange, routing_key: bad, ..Default::default() }),
    ] {
        assert!(outcome.unwrap_err().1.contains("Malformed UTF-8"));
    }
    assert_eq!(broker.api().status("PUT", "queues/%2F/caf%E9"), 400);
    assert_eq!(broker.api().get("definitions"), before);
}

#[test]
fn imported_binding_matches_the_same_bytes_as_the_exported_one() {
    let (from, to) = (Broker::start(), Broker::start());
    let like_an_escape = "Not UTF-8, base64 is: /w==";
    let table =
        TableBuf::default().with(b"\xfe", Value::String(b"\xff")).with("text", like_an_escape);
    let mut raw = Raw::open(from.address());
    raw.queue("q", &TableBuf::default());
    raw.bind("q", "amq.direct", like_an_escape);
    let (exchange, arguments) = (b"amq.headers", table.as_table());
    raw.must(QueueBind { queue: b"q", exchange, arguments, ..Default::default() });
    to.api().ok("POST", "definitions", from.api().get("definitions"));

    let mut raw = Raw::open(to.address());
    let properties = Properties { headers: Some(arguments), ..Default::default() };
    raw.publish("amq.headers", "", properties, b"by headers");
    raw.publish("amq.direct", like_an_escape, Properties::default(), b"by key");
    assert_eq!(raw.ready("q"), 2);
}

#[test]
fn unroutable_key_that_is_not_text_is_shown_as_it_was_published() {
    let (broker, key) = (Broker::start(), "Not UTF-8, base64 is: /w==");
    let (api, exchange) = (broker.api(), "exchanges/%2F/amq.direct");
    api.ok("POST", &format!("{exchange}/publish"), json!({"routing_key": key, "payload": ""}));
    let shown = poll("the key", || api.get(&format!("{exchange}/unroutable")).get(0).cloned());
    assert_eq!(shown["routing_key"], key);
}
