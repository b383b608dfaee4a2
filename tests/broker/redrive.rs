//! Sending dead letters back.

use std::collections::BTreeSet;

use lapin::options::{BasicRejectOptions, QueueDeclareOptions};
use lapin::types::AMQPValue;
use serde_json::{Value, json};

use crate::harness::*;

const REDRIVE: &str = "queues/%2F/dead/redrive";

/// Declares a queue whose dead letters go to `dead`.
fn queue_with_dead_letters(client: &Client, name: &str, more: (&str, AMQPValue)) {
    let word = |text: &str| AMQPValue::LongString(text.into());
    let all =
        [("x-dead-letter-exchange", word("")), ("x-dead-letter-routing-key", word("dead")), more];
    client.queue("dead");
    client.queue_with(name, QueueDeclareOptions::durable(), arguments(all));
}

/// Publishes a message through `amq.direct` and rejects it.
fn publish_and_reject(client: &Client, queue: &str, body: &str) {
    let before = client.count("dead").unwrap();
    let headers = arguments([("x-deduplication-header", AMQPValue::LongString(body.into()))]);
    client.bind(queue, "amq.direct", queue);
    client.publish("amq.direct", queue, persistent().with_headers(headers), [body]);
    let tag = client.get(queue).unwrap().delivery_tag;
    wait(client.channel.basic_reject(tag, BasicRejectOptions { requeue: false })).unwrap();
    client.await_count("dead", before + 1);
}

fn redrive(api: &Api, request: Value) -> Value {
    api.ok("POST", REDRIVE, request);
    poll("the redrive's end", || Some(api.get(REDRIVE)).filter(|it| it["state"] != "running"))
}

fn bodies(client: &Client, queue: &str) -> Vec<String> {
    client.drain(queue).iter().map(text).collect()
}

#[test]
fn each_goes_back_to_where_it_died_with_its_old_address() {
    let broker = Broker::start();
    let (client, api) = (broker.client(), broker.api());
    queue_with_dead_letters(&client, "a", ("x-message-deduplication", true.into()));
    queue_with_dead_letters(&client, "b", ("x-max-length", 10.into()));
    [("a", "1"), ("b", "2"), ("a", "3")]
        .iter()
        .for_each(|(queue, body)| publish_and_reject(&client, queue, body));
    client.send("dead", "never died");

    let dry = redrive(&api, json!({"dry_run": true}));
    let targets = json!([{"queue": "a", "count": 2, "exists": true}, {"queue": "b", "count": 1, "exists": true}]);
    assert_eq!((&dry["targets"], client.count("dead")), (&targets, Some(4)));
    assert_eq!(redrive(&api, json!({}))["moved"], 3);
    let back = client.get("b").unwrap();
    assert_eq!((back.exchange.as_str(), back.routing_key.as_str()), ("amq.direct", "b"));
    assert_eq!(bodies(&client, "a"), ["1", "3"]);
    assert_eq!(bodies(&client, "dead"), ["never died"]);
}

#[test]
fn what_is_filtered_out_or_not_taken_keeps_its_place() {
    let broker = Broker::start();
    let (client, api) = (broker.client(), broker.api());
    ["gone", "kept"]
        .iter()
        .for_each(|name| queue_with_dead_letters(&client, name, ("x-max-length", 10.into())));
    (0..6).for_each(|n| publish_and_reject(&client, ["gone", "kept"][n % 2], &n.to_string()));
    client.delete("gone");

    assert_eq!(redrive(&api, json!({"reason": "expired"}))["matched"], 0);
    assert_eq!(redrive(&api, json!({"queue": "gone"}))["failed"], 3);
    assert_eq!(redrive(&api, json!({"headers": {"x-deduplication-header": "5"}}))["moved"], 1);
    let url = format!("http://{}", broker.logged("listening for HTTP on "));
    let command = ["redrive", "dead", "--routing-key", "kept", "--count", "1", "--url", &url];
    assert!(run(leveret().args(command)).status.success());
    assert_eq!(api.send("POST", REDRIVE, br#"{"qeue": "kept"}"#).0, 400);
    assert_eq!(bodies(&client, "kept"), ["5", "1"]);
    let left: Vec<_> = client.drain("dead").iter().map(|it| (text(it), it.redelivered)).collect();
    assert_eq!(left, ["0", "2", "3", "4"].map(|body| (body.to_owned(), false)));
}

#[test]
fn queue_that_dead_letters_what_it_refuses_makes_no_second_copy() {
    let broker = Broker::start();
    let (client, api) = (broker.client(), broker.api());
    queue_with_dead_letters(
        &client,
        "work",
        ("x-overflow", AMQPValue::LongString("reject-publish-dlx".into())),
    );
    publish_and_reject(&client, "work", "once");
    api.put("policies/%2F/full", json!({"pattern": "work", "definition": {"max-length": 0}}));
    assert_eq!(redrive(&api, json!({}))["failed"], 1);
    client.send("dead", "end");
    assert_eq!(bodies(&client, "dead"), ["once", "end"]);
}

#[test]
fn redrive_needs_the_right_to_publish() {
    let broker = Broker::start();
    broker.client().queue("dead");
    let user = broker.api().add_user("clerk", "management", "%2F");
    broker
        .api()
        .put("permissions/%2F/clerk", json!({"configure": ".*", "write": "", "read": ".*"}));
    assert_eq!(user.status("POST", REDRIVE), 401);
}

#[test]
fn kill_9_during_a_redrive_loses_nothing() {
    const COUNT: u64 = 10_000;
    let mut broker = Broker::stopped().flags(&["--memory-limit", "38MiB"]).started();
    let client = broker.client();
    queue_with_dead_letters(&client, "work", ("x-message-ttl", 0.into()));
    Feed::to(&broker, "work", 2000).publish(0..COUNT);
    client.await_count("dead", COUNT as u32);
    client.delete("work");
    client.queue("work");
    for cores in [2, 4, 1] {
        let api = broker.api();
        api.ok("POST", REDRIVE, json!({"wait_ms": 0}));
        until("progress", || {
            let progress = api.get(REDRIVE);
            progress["moved"] != 0 || progress["state"] == "done"
        });
        broker.kill();
        broker.restart(cores);
    }
    let found = ["work", "dead"].into_iter().flat_map(|queue| broker.drain_numbered(queue));
    assert_eq!(found.map(|(number, _)| number).collect::<BTreeSet<_>>(), (0..COUNT).collect());
}

#[test]
fn what_does_not_fit_stays_and_the_dry_run_says_so() {
    let broker = Broker::start();
    let (client, api) = (broker.client(), broker.api());
    queue_with_dead_letters(&client, "work", ("x-max-length", 3.into()));
    ["1", "2", "3"].iter().for_each(|body| publish_and_reject(&client, "work", body));
    client.publish("", "work", persistent(), ["live", "too"]);

    assert_eq!(redrive(&api, json!({"dry_run": true}))["failed"], 2);
    let done = redrive(&api, json!({}));
    assert_eq!((&done["moved"], &done["failed"]), (&json!(1), &json!(2)));
    assert_eq!(bodies(&client, "work"), ["live", "too", "1"]);
    assert_eq!(bodies(&client, "dead"), ["2", "3"]);
}
