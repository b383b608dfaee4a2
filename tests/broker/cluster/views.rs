//! The API and the metrics of a cluster.

use lapin::options::{BasicRejectOptions, QueueDeclareOptions};
use lapin::types::AMQPValue;
use rustix::process::Signal;
use serde_json::{Value, json};

use super::nodes::{Nodes, name, number};
use crate::harness::*;

const CRITICAL: &str = "health/checks/node-is-quorum-critical";
const COMPLETE: &str = "health/checks/reached-target-cluster-size";
const LEADERS: &str = "health/checks/quorum-queues-without-elected-leaders/all-vhosts";

fn column(list: Value, field: &str) -> Value {
    list.as_array().unwrap().iter().map(|it| it[field].clone()).collect()
}

fn metric(broker: &Broker, name: &str) -> f64 {
    let (_, page) = broker.anonymous("metrics").send("GET", "/metrics", b"");
    let value = page.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' '));
    value.unwrap().parse().unwrap()
}

#[test]
fn every_node_shows_the_queues_and_clients_of_all_and_has_only_its_own_metrics() {
    let nodes = Nodes::start(3);
    let clients = Vec::from_iter(nodes.iter().map(Broker::client));
    let single = arguments([("x-single-active-consumer", AMQPValue::Boolean(true))]);
    clients[0].queue_with("jobs", QueueDeclareOptions::durable(), single);
    let exclusive = QueueDeclareOptions { exclusive: true, ..Default::default() };
    clients[1].queue_with("own", exclusive, arguments([]));
    for client in &clients {
        ["jobs", "own"].into_iter().for_each(|queue| client.send(queue, "one"));
        client.publish("amq.direct", "nowhere", transient(), ["lost"]);
    }
    let mut consumers = [2, 1].map(|node| clients[node].consume("jobs", 1));
    clients[2].take(&mut consumers[0], 1);

    let all = json!([name(0), name(1), name(2)]);
    for api in nodes.iter().map(Broker::api) {
        let jobs = poll("the figures", || {
            Some(api.get("queues/%2F/jobs")).filter(|it| it["consumers"] == 2)
        });
        assert_eq!([&jobs["messages_ready"], &jobs["messages_unacknowledged"]], [2, 1]);
        assert_eq!(
            [&jobs["members"], &jobs["online"], &jobs["leader"]],
            [&all, &all, &jobs["node"]]
        );
        let consumers = jobs["consumer_details"].as_array().unwrap();
        let active = consumers.iter().filter(|it| it["active"] == true);
        assert_eq!(
            (
                consumers.len(),
                Vec::from_iter(active.map(|it| number(&it["channel_details"]["node"])))
            ),
            (2, vec![2])
        );
        let own = api.get("queues/%2F/own");
        assert_eq!(
            [&own["node"], &own["messages"], &own["members"]],
            [&json!(name(1)), &json!(3), &Value::Null]
        );

        let overview = api.get("overview");
        assert_eq!(overview["object_totals"]["connections"], 3);
        assert_eq!(
            [&overview["queue_totals"]["messages"], &overview["message_stats"]["publish"]],
            [6, 9]
        );
        assert_eq!(overview["cluster_name"], name(0));
        assert_eq!(api.get("exchanges/%2F/amq.direct")["message_stats"]["publish_in"], 3);
        assert_eq!(api.get("exchanges/%2F/amq.direct/unroutable")[0]["count"], 3);
        assert_eq!(column(api.get("channels?sort=node"), "node"), all);
        assert_eq!(column(api.get("nodes"), "processors"), json!([2, 1, 1]));
        assert!(api.get("nodes/rabbit@n2/memory")["memory"]["total"]["rss"].is_u64());
    }
    let sum = |name| nodes.iter().map(|it| metric(it, name)).sum::<f64>();
    assert_eq!(
        ["rabbitmq_queues", "rabbitmq_queue_messages", "rabbitmq_connections"].map(sum),
        [2.0, 6.0, 3.0]
    );

    let api = nodes[0].api();
    let last = api.get("connections?sort=node")[2]["name"].as_str().unwrap().replace(' ', "%20");
    assert_eq!(api.status("DELETE", &format!("connections/{}", last.replace('>', "%3E"))), 204);
    until("the connection to close", || !clients[2].connection.status().connected());
    assert!(clients[1].connection.status().connected());
}

#[test]
fn dead_letters_are_tapped_browsed_and_sent_back_through_every_node() {
    let nodes = Nodes::start(3);
    let (client, word) = (nodes[0].client(), |text: &str| AMQPValue::LongString(text.into()));
    let dead = [("x-dead-letter-exchange", word("")), ("x-dead-letter-routing-key", word("dead"))];
    client.queue("dead");
    client.queue_with("work", QueueDeclareOptions::durable(), arguments(dead));
    client.send("work", "again");
    for api in nodes.iter().map(Broker::api) {
        let tap = format!(
            "queues/%2F/dead/tap/{}",
            api.ok("POST", "queues/%2F/dead/tap", json!({}))["id"]
        );
        let tag = client.get("work").unwrap().delivery_tag;
        wait(client.channel.basic_reject(tag, BasicRejectOptions { requeue: false })).unwrap();
        client.await_count("dead", 1);
        assert_eq!(column(api.get(&tap)["items"].take(), "payload"), json!(["again"]));
        assert_eq!(api.get("queues/%2F/dead/browse")["items"][0]["payload"], "again");
        api.ok("POST", "queues/%2F/dead/redrive", json!({}));
        let done = poll("the redrive", || {
            Some(api.get("queues/%2F/dead/redrive")).filter(|it| it["state"] == "done")
        });
        assert_eq!(done["targets"], json!([{"queue": "work", "count": 1, "exists": true}]));
        client.await_count("work", 1);
    }
}

#[test]
fn a_frozen_node_is_shown_as_down_and_its_figures_are_not_shown() {
    let nodes = Nodes::start(3);
    let client = nodes[0].client();
    client.queue("safe");
    let one_copy = arguments([
        ("x-queue-type", AMQPValue::LongString("quorum".into())),
        ("x-quorum-initial-group-size", AMQPValue::LongInt(1)),
    ]);
    let frozen = number(&nodes[0].api().get("queues/%2F/safe")["leader"]);
    let (api, watcher) = (nodes[(frozen + 1) % 3].api(), &nodes[(frozen + 1) % 3]);
    nodes[frozen].client().queue_with("lone", QueueDeclareOptions::durable(), one_copy);
    ["safe", "lone"].into_iter().for_each(|queue| client.send(queue, "one"));
    assert_eq!(column(api.get("queues"), "messages"), json!([1, 1]));
    assert_eq!([CRITICAL, COMPLETE, LEADERS].map(|it| api.status("GET", it)), [200; 3]);

    nodes[frozen].signal(Signal::STOP);
    let safe = poll("another leader", || {
        Some(api.get("queues/%2F/safe"))
            .filter(|it| it["node"] != name(frozen) && it["messages"] == 1)
    });
    assert_eq!([&safe["members"], &safe["online"]].map(|it| it.as_array().unwrap().len()), [3, 2]);
    let lone = api.get("queues/%2F/lone");
    assert_eq!(
        [&lone["state"], &lone["node"], &lone["messages"]],
        [&json!("down"), &json!(name(frozen)), &Value::Null]
    );
    assert_eq!(api.get("overview")["queue_totals"]["messages"], 1);
    let down = api.get("nodes")[frozen].take();
    assert_eq!([&down["running"], &down["mem_used"]], [&json!(false), &Value::Null]);
    assert_eq!(api.get("queues/quorum/%2F/safe/status")[frozen]["Raft State"], "noproc");
    assert_eq!(
        [CRITICAL, COMPLETE, LEADERS, "queues/%2F/lone/browse"].map(|it| api.status("GET", it)),
        [503; 4]
    );
    let gauges = ["nodes_running", "queues_without_leader", "queues_lacking_copy"];
    assert_eq!(gauges.map(|it| metric(watcher, &format!("leveret_cluster_{it}"))), [2.0, 1.0, 1.0]);
    let page = watcher.anonymous("metrics").send("GET", "/metrics", b"").1;
    let links = page.lines().filter(|it| it.starts_with("erlang_vm_dist_node_state{peer="));
    let mut states = Vec::from_iter(links.flat_map(|it| it.split(' ').next_back()));
    states.sort();
    assert_eq!(states, ["1.0", "3.0"]);

    nodes[frozen].signal(Signal::CONT);
    until("the node to rejoin", || column(api.get("queues"), "messages") == json!([1, 1]));
    until("its copies to catch up", || api.status("GET", CRITICAL) == 200);
}

#[test]
fn a_node_without_a_majority_is_alive_and_not_ready() {
    let mut nodes = Nodes::stopped(2);
    nodes[0].begin();
    let api = nodes.anonymous(0);
    let probes = || ["/health/live", "/health/ready"].map(|it| api.status("GET", it));
    assert_eq!((probes(), api.status("GET", "overview")), ([200, 503], 503));
    nodes[1].begin();
    until("it to be ready", || probes() == [200, 200]);
    nodes[1].logged("Server startup complete");
    nodes[1].kill();
    nodes[0].logged("starts again");
    until("it to start again", || nodes[0].log().matches("listening for the cluster").count() > 1);
    assert_eq!(probes(), [200, 503]);
    let page = nodes[0].anonymous("metrics").send("GET", "/metrics", b"").1;
    let names = r#"rabbitmq_node="rabbit@n0",rabbitmq_cluster="rabbit@n0""#;
    assert!(page.contains(names) && page.contains("leveret_starting 1"), "{page}");
}
