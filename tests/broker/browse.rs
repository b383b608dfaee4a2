//! Looking at messages without consuming them.

use lapin::options::{BasicRejectOptions, QueueDeclareOptions};
use lapin::types::AMQPValue;
use serde_json::{Value, json};

use crate::harness::*;

fn column(page: &Value, field: &str) -> Value {
    page["items"].as_array().unwrap().iter().map(|item| item[field].clone()).collect()
}

#[test]
fn a_page_shows_every_standing_and_changes_nothing() {
    let broker = Broker::start();
    let (client, api) = (broker.client(), broker.api());
    let retry = [
        ("x-delayed-retry-type", AMQPValue::LongString("all".into())),
        ("x-delayed-retry-min", 3_600_000.into()),
    ];
    client.queue_with("q", QueueDeclareOptions::durable(), arguments(retry));
    client.publish("", "q", persistent(), ["retried", "held", "next", "last"]);
    let retried = client.get("q").unwrap().delivery_tag;
    wait(client.channel.basic_reject(retried, BasicRejectOptions { requeue: true })).unwrap();
    client.get("q").unwrap();

    let all = api.get("queues/%2F/q/browse");
    assert_eq!(column(&all, "payload"), json!(["retried", "held", "next", "last"]));
    assert_eq!(column(&all, "state"), json!(["delayed", "unacked", "ready", "ready"]));
    for (query, total, payloads) in [
        ("state=ready&offset=1", 2, json!(["last"])),
        ("state=unacked", 1, json!(["held"])),
        ("state=delayed&truncate=5", 1, json!(["retri"])),
        ("offset=18446744073709551615", 4, json!([])),
    ] {
        let page = api.get(&format!("queues/%2F/q/browse?{query}"));
        assert_eq!(
            (&page["total"], column(&page, "payload")),
            (&json!(total), payloads),
            "{query}"
        );
    }
    let left: Vec<_> = client.drain("q").iter().map(|it| (text(it), it.redelivered)).collect();
    assert_eq!(left, [("next".into(), false), ("last".into(), false)]);
    for query in ["count=1001", "offset=-1", "state=lost"] {
        assert_eq!(api.status("GET", &format!("queues/%2F/q/browse?{query}")), 400, "{query}");
    }
}

#[test]
fn any_page_of_a_spilled_mix_of_persistent_and_transient_is_in_order() {
    let broker = Broker::stopped().flags(&["--memory-limit", "35MiB"]).started();
    let (client, api) = (broker.client(), broker.api());
    client.queue("q");
    let (mut rng, mut count) = (fastrand::Rng::with_seed(1), 0);
    while count < 600 {
        let (properties, more) =
            (if rng.bool() { persistent() } else { transient() }, rng.u32(1..9));
        client.publish(
            "",
            "q",
            properties,
            (count..count + more).map(|n| format!("{n:03}{:20000}", "")),
        );
        count += more;
    }
    until("a spill", || !broker.files("segment").is_empty());
    for offset in (0..count).step_by(37) {
        let page = api.get(&format!("queues/%2F/q/browse?offset={offset}&count=12&truncate=3"));
        let expected: Value = (offset..count.min(offset + 12)).map(|n| format!("{n:03}")).collect();
        assert_eq!(column(&page, "payload"), expected);
    }
}

#[test]
fn a_delayed_exchange_shows_what_it_holds() {
    let broker = Broker::start();
    let api = broker.api();
    let kind = json!({"type": "x-delayed-message", "arguments": {"x-delayed-type": "direct"}});
    api.put("exchanges/%2F/later", kind);
    let properties = persistent().with_headers(arguments([("x-delay", 3_600_000.into())]));
    broker.client().publish("later", "key", properties, ["waiting"]);
    let url = format!("http://{}", broker.logged("listening for HTTP on "));
    let shown = run(leveret().args(["browse", "later", "--exchange", "--url", &url])).output;
    assert!(shown.contains("delayed") && shown.contains("waiting"), "{shown}");
}

#[test]
fn it_takes_the_right_to_read_and_a_queue_that_is_not_exclusive() {
    let broker = Broker::start();
    let (client, api) = (broker.client(), broker.api());
    client.queue("secret");
    client.queue_with("open", QueueDeclareOptions::exclusive(), arguments([]));
    let user = api.add_user("clerk", "management", "%2F");
    api.put("permissions/%2F/clerk", json!({"configure": ".*", "write": ".*", "read": "^open$"}));
    assert_eq!(user.status("GET", "queues/%2F/secret/browse"), 401);
    assert_eq!(user.status("GET", "queues/%2F/open/browse"), 400);
}
