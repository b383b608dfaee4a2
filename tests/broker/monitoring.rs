//! What monitoring and provisioning tools ask of the API.

use serde_json::{Value, json};

use crate::harness::{Broker, persistent, poll};

#[test]
fn the_history_has_a_queues_past_depths_and_counts() {
    let broker = Broker::start();
    let (api, client) = (broker.api(), broker.client());
    client.queue("q");
    client.queue("idle");
    let ranges = "lengths_age=60&lengths_incr=5&msg_rates_age=60&msg_rates_incr=5";
    let samples = |details: &Value| -> Vec<_> {
        details["samples"].as_array().into_iter().flatten().map(|it| it["sample"].clone()).collect()
    };
    poll("the first round", || {
        samples(&api.get(&format!("overview?{ranges}"))["queue_totals"]["messages_details"]).pop()
    });
    client.publish("", "q", persistent(), ["1", "2", "3"]);
    let queue = poll("a later round", || {
        Some(api.get(&format!("queues/%2F/q?{ranges}")))
            .filter(|it| samples(&it["messages_details"])[0] == 3)
    });
    let overview = api.get(&format!("overview?{ranges}"));
    for details in [
        &queue["messages_ready_details"],
        &queue["message_stats"]["publish_details"],
        &overview["queue_totals"]["messages_details"],
        &overview["message_stats"]["publish_details"],
        &api.get(&format!("queues?{ranges}&name=q"))[0]["messages_details"],
        &api.get(&format!("exchanges/%2F/amq.default?{ranges}"))["message_stats"]["publish_in_details"],
    ] {
        let samples = samples(details);
        assert_eq!((&samples[0], samples.last()), (&json!(3), Some(&json!(0))), "{details}");
        assert!(details["avg_rate"].as_f64() > Some(0.0), "{details}");
    }
    assert_eq!(samples(&api.get(&format!("vhosts/%2F?{ranges}"))["messages_details"])[0], 3);
    assert_eq!(api.status("GET", "queues?lengths_age=501&lengths_incr=1"), 400);
    poll("a queue to be idle", || api.get("queues/%2F/idle").get("idle_since").map(drop));
}

#[test]
fn the_head_timestamp_follows_the_oldest_message() {
    let broker = Broker::start();
    let (api, client) = (broker.api(), broker.client());
    client.queue("q");
    for stamp in [10, 20] {
        client.publish("", "q", persistent().with_timestamp(stamp), ["x"]);
    }
    for (stamp, in_memory) in [(10, 2), (20, 1)] {
        let queue = api.get("queues/%2F/q");
        assert_eq!(
            (&queue["head_message_timestamp"], &queue["messages_ram"]),
            (&json!(stamp), &json!(in_memory))
        );
        api.ok("POST", "queues/%2F/q/get", json!({"count": 1, "ackmode": "ack_requeue_false"}));
    }
    assert_eq!(api.get("queues/%2F/q").get("head_message_timestamp"), None);
}

#[test]
fn a_binding_with_arguments_goes_by_the_key_that_rabbitmq_gave_it() {
    let broker = Broker::start();
    let (api, ends) = (broker.api(), "bindings/%2F/e/amq.fanout/q/q");
    api.put("queues/%2F/q", json!({}));
    api.ok("POST", ends, json!({"routing_key": "a b/", "arguments": {"a": "b"}}));
    assert_eq!(api.get(ends)[0]["properties_key"], "a+b%2F~KCO9yA");
    assert_eq!(api.status("DELETE", &format!("{ends}/a+b%2F~KCO9yA")), 204);
    assert_eq!(api.get(ends), json!([]));
}

#[test]
fn a_user_who_may_only_read_passes_the_aliveness_test() {
    let broker = Broker::start();
    let watcher = broker.api().add_user("watcher", "monitoring", "%2F");
    broker
        .api()
        .put("permissions/%2F/watcher", json!({"configure": "^$", "write": "^$", "read": ".*"}));
    assert_eq!(watcher.get("aliveness-test/%2F")["status"], "ok");
}

#[test]
fn the_dashboard_and_the_alert_rules_read_only_metrics_that_exist() {
    let broker = Broker::stopped().with_tls().started();
    broker.api().put("vhost-limits/%2F/max-stored-bytes", json!({"value": 1 << 30}));
    let client = broker.client();
    client.queue("q");
    client.send("q", "x");
    client.get("q").unwrap();
    let metrics = broker.anonymous("metrics");
    let shown =
        ["/metrics", "/metrics/per-object"].map(|it| metrics.send("GET", it, b"").1).concat();
    let words = |text: &'static str| text.split(|it: char| !it.is_alphanumeric() && it != '_');
    let files = [
        include_str!("../../monitoring/alerts.yml"),
        include_str!("../../monitoring/dashboard.json"),
    ];
    for name in files.into_iter().flat_map(words) {
        if ["rabbitmq_", "leveret_", "process_"].iter().any(|it| name.starts_with(it)) {
            assert!(
                [' ', '{'].iter().any(|end| shown.contains(&format!("\n{name}{end}"))),
                "{name}"
            );
        }
    }
}

#[test]
fn the_counts_of_logins_are_reset_for_the_api_but_not_for_the_metrics() {
    let broker = Broker::stopped().cores(1).flags(&["--node", "mq1"]).started();
    let (api, path) = (broker.api(), "auth/attempts/rabbit@mq1");
    let _clients = [broker.client(), broker.client()];
    assert_eq!(api.status("DELETE", path), 204);
    let _later = broker.client();
    assert_eq!(api.get(path)[0]["auth_attempts_succeeded"], 1);
    let metrics = broker.anonymous("metrics").whole_answer("GET", "/metrics", b"");
    assert!(metrics.contains("rabbitmq_auth_attempts_succeeded_total{protocol=\"amqp091\"} 3"));
}
