//! Writing a small data folder that has every kind of definition and of record.

use std::fs;
use std::ops::Range;

use lapin::BasicProperties;
use lapin::options::{BasicRejectOptions, QueueDeclareOptions};
use lapin::types::AMQPValue;
use serde_json::Value;

use crate::harness::*;

/// With 32 MiB, each gets the least memory that a shard can have, so that little makes a segment.
const CORES: u16 = 8;
/// More queues than shards, so that two of them share a journal's copy of a message.
pub const COPIES: Range<u16> = 0..CORES + 1;

/// So many that each shard has a wide fanout.
pub const WIDE: Range<u16> = 0..20 * CORES;

pub fn definitions() -> Value {
    serde_json::from_str(include_str!("definitions.json")).unwrap()
}

pub fn numbered(numbers: impl Iterator<Item = u32>) -> Vec<String> {
    numbers.map(|number| format!("{number:.<1000}")).collect()
}

fn with_header(name: &str, value: AMQPValue) -> BasicProperties {
    persistent().with_headers(arguments([(name, value)]))
}

pub fn with_id(id: &str) -> BasicProperties {
    with_header("x-deduplication-header", AMQPValue::LongString(id.into()))
}

/// All but the expiration.
pub fn every_property() -> BasicProperties {
    with_header("table", AMQPValue::FieldTable(arguments([("flag", true.into())])))
        .with_content_type("text/plain".into())
        .with_content_encoding("utf-8".into())
        .with_priority(4)
        .with_correlation_id("correlation".into())
        .with_reply_to("replies".into())
        .with_message_id("id".into())
        .with_timestamp(1)
        .with_type("type".into())
        .with_user_id("guest".into())
        .with_app_id("app".into())
        .with_cluster_id("cluster".into())
}

/// A stopped broker.
pub fn write() -> Broker {
    let mut broker = Broker::stopped().cores(CORES).flags(&["--memory-limit", "50MiB"]).started();
    broker.api().ok("POST", "definitions", definitions());
    fill(&broker.client());
    broker.stop();

    // This start's checkpoint moves the backlog to a segment, and copies the rest forward.
    broker.restart(CORES);
    until("the old journals to go", || broker.files(".journal").len() == usize::from(CORES));
    let journals = broker.files(".journal");
    let link = |index: usize| broker.path(&index.to_string());
    let links: Vec<_> = (0..journals.len()).map(link).collect();
    journals.iter().zip(&links).for_each(|(journal, link)| fs::hard_link(journal, link).unwrap());
    let client = broker.client();
    work(&client);
    // One journal grows until it is sealed. A power loss can bring a retired one back like this.
    client.publish("", "churn", persistent(), numbered(0..200));
    client.purge("churn");
    let retired = poll("a checkpoint", || journals.iter().position(|it| !it.exists()));
    broker.stop();
    fs::rename(&links[retired], &journals[retired]).unwrap();
    fs::remove_file(broker.data_dir().join("reserve")).unwrap();
    broker
}

fn fill(client: &Client) {
    client.publish("", "backlog", persistent(), numbered(0..100));
    client.publish("", "backlog", transient(), ["dropped at the next start"]);
    client.send("priority", "low");
    client.publish("", "priority", every_property(), ["high"]);
    client.publish("", "quorum", transient(), ["rejected", "fresh"]);
    client.publish("", "stream", transient(), ["a", "b", "c"]);
    client.publish("", "once", with_id("seen"), ["first"]);
    let mut entries = arguments([("x-message-deduplication", true.into())]);
    entries.insert("x-cache-size".into(), 2000.into());
    client.queue_with("many", QueueDeclareOptions::durable(), entries);
    (0..1025).for_each(|id| client.publish("", "many", with_id(&id.to_string()), [""]));
    client.purge("many");
    client.publish("", "timed", persistent().with_expiration("3600000".into()), ["timed"]);
    client.publish("later", "", with_header("x-delay", 3_600_000.into()), ["delayed"]);
    for queue in COPIES.map(|index| format!("copy-{index}")) {
        client.queue(&queue);
        client.bind(&queue, "fanout", "");
    }
    for queue in COPIES.map(|index| format!("shared-{index}")) {
        client.queue(&queue);
        client.bind(&queue, "amq.fanout", "");
    }
    client.publish("amq.fanout", "", persistent(), ["shared"]);
    client.exchange("wide", "fanout");
    for queue in WIDE.map(|index| format!("wide-{index}")) {
        client.queue(&queue);
        client.bind(&queue, "wide", "");
    }
    client.publish("wide", "", persistent(), ["listed"]);
}

/// Declares a queue whose dead letters one target takes, and another refuses.
fn split_dead_letter(client: &Client) {
    let word = |text: &str| AMQPValue::LongString(text.into());
    let refusing = ("x-overflow", word("reject-publish"));
    let source = [
        ("x-queue-type", word("quorum")),
        ("x-dead-letter-strategy", word("at-least-once")),
        ("x-dead-letter-exchange", word("split")),
        refusing.clone(),
    ];
    client.queue_with("partly", QueueDeclareOptions::durable(), arguments(source));
    client.queue_with(
        "refuser",
        QueueDeclareOptions::durable(),
        arguments([refusing, ("x-max-length", 1.into())]),
    );
    client.send("refuser", "in the way");
    client.queue("taker");
    client.exchange("split", "fanout");
    ["taker", "refuser"].iter().for_each(|queue| client.bind(queue, "split", ""));
}

fn work(client: &Client) {
    let reject = |queue, requeue| {
        let tag = client.get(queue).unwrap().delivery_tag;
        wait(client.channel.basic_reject(tag, BasicRejectOptions { requeue })).unwrap();
    };
    let taken = [(); 3].map(|()| client.get("backlog").unwrap());
    client.ack(&taken[0]);
    client.ack(&taken[2]);
    reject("quorum", true);
    client.send("mortal", "mortal");
    reject("mortal", false);
    client.await_count("dead", 1);
    client.send("waiting", "waiting");
    reject("waiting", false);
    split_dead_letter(client);
    client.send("partly", "partly");
    reject("partly", false);
    client.await_count("taker", 1);
    client.drain("once");
    let hidden = AMQPValue::FieldArray(vec![AMQPValue::LongString("hidden".into())].into());
    client.publish("fanout", "", with_header("BCC", hidden), ["copied"]);
    client.publish("wide", "", persistent(), ["journalled"]);
    client.queue("deleted");
    client.send("deleted", "gone");
    client.delete("deleted");
}
