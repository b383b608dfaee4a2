//! `leveret move`, from one broker to another.

use lapin::message::Delivery;
use lapin::options::QueueDeclareOptions;
use lapin::types::{AMQPValue, FieldArray};
use serde_json::{Value, json};

use crate::harness::*;

fn moved(from: &Broker, to: &Broker, queues: Value) -> Exit {
    let file = from.path("definitions.json");
    std::fs::write(&file, json!({"queues": queues}).to_string()).unwrap();
    run(leveret().arg("move").arg(file).args(["--from", &from.url(), "--to", &to.url()]))
}

fn numbers(range: std::ops::Range<u32>) -> Vec<String> {
    range.map(|number| number.to_string()).collect()
}

fn texts(deliveries: &[Delivery]) -> Vec<String> {
    deliveries.iter().map(text).collect()
}

fn word(text: &str) -> AMQPValue {
    AMQPValue::LongString(text.into())
}

#[test]
fn messages_arrive_once_and_in_order_with_their_keys_and_properties() {
    let (old, new) = (Broker::start(), Broker::stopped().flags(&["--frame-max", "8192"]).started());
    let (source, target) = (old.client(), new.client());
    for queue in ["q", "other"] {
        source.queue(queue);
        target.queue(queue);
    }
    source.bind("q", "amq.topic", "#");
    let copy = AMQPValue::FieldArray(FieldArray::from(vec![word("other")]));
    let properties =
        persistent().with_message_id("id".into()).with_headers(arguments([("CC", copy)]));
    let bodies = [numbers(0..1200), vec![String::new(), "large".repeat(100_000)]].concat();
    source.publish("amq.topic", "order.new", properties.clone(), &bodies);

    let exit = moved(&old, &new, json!([{"name": "q", "vhost": "/"}, {"name": "other"}]));
    assert!(exit.status.success(), "{exit:?}");
    assert_eq!(exit.output, "queue \"q\" in vhost \"/\": 1202 moved\nqueue \"other\": 0 moved\n");
    assert_eq!((source.count("q"), target.count("other")), (Some(0), Some(0)));
    let arrived = target.take(&mut target.consume("q", 0), bodies.len());
    assert!(texts(&arrived) == bodies);
    assert_eq!(target.count("q"), Some(0));
    assert_eq!(arrived[0].routing_key.as_str(), "order.new");
    assert_eq!(arrived[0].properties, properties);
    let passive = lapin::options::ExchangeDeclareOptions { passive: true, ..Default::default() };
    let (name, kind) = (arrived[0].exchange.clone(), lapin::ExchangeKind::Fanout);
    assert!(wait(target.channel.exchange_declare(name, kind, passive, arguments([]))).is_err());
}

#[test]
fn what_the_target_refuses_stays_at_the_source() {
    let (old, new) = (Broker::start(), Broker::start());
    let (source, target) = (old.client(), new.client());
    let limit = [("x-max-length", 600.into()), ("x-overflow", word("reject-publish"))];
    target.queue_with("full", QueueDeclareOptions::durable(), arguments(limit));
    for queue in ["missing", "full"] {
        source.queue(queue);
        source.publish("", queue, persistent(), numbers(0..700));
    }

    let exit = moved(&old, &new, json!([{"name": "missing"}, {"name": "full"}]));
    assert_eq!(exit.status.code(), Some(1));
    for words in ["no queue 'missing'", "600 moved", "is it full?", "2 of 2 queues"] {
        assert!(exit.output.contains(words), "{exit:?}");
    }
    assert_eq!(source.count("missing"), Some(700));
    assert_eq!(texts(&target.drain("full")), numbers(0..600));
    assert_eq!(texts(&source.drain("full")), numbers(600..700));
}

#[test]
fn stream_is_copied_only_once() {
    let (old, new) = (Broker::start(), Broker::start());
    let (source, target) = (old.client(), new.client());
    for client in [&source, &target] {
        let kind = arguments([("x-queue-type", word("stream"))]);
        client.queue_with("log", QueueDeclareOptions::durable(), kind);
    }
    source.publish("", "log", persistent(), numbers(0..1100));
    let queues = json!([{"name": "log", "arguments": {"x-queue-type": "stream"}}]);
    assert!(moved(&old, &new, queues.clone()).status.success());
    assert!(moved(&old, &new, queues).output.contains("not empty"));
    assert_eq!((source.count("log"), target.count("log")), (Some(1100), Some(1100)));
}

#[test]
fn queue_that_cannot_be_moved_safely_is_left_alone() {
    let (old, new) = (Broker::start(), Broker::start());
    let source = old.client();
    let auto_delete = QueueDeclareOptions { auto_delete: true, ..QueueDeclareOptions::durable() };
    source.queue_with("q", auto_delete, arguments([]));
    source.send("q", "kept");
    let refusal = |to, queue| moved(&old, to, json!([queue])).output;

    assert!(refusal(&new, json!({"name": "q", "auto_delete": true})).contains("auto-delete"));
    assert!(refusal(&old, json!({"name": "q"})).contains("the same queue"));
    assert_eq!(source.count("q"), Some(1));
    let _consumer = source.consume("q", 0);
    assert!(refusal(&new, json!({"name": "q"})).contains("has consumers"));
}
