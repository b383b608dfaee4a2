//! Limits, quotas and policies that hold for a cluster as a whole.

use serde_json::json;

use super::nodes::{Nodes, name, number};
use crate::harness::*;
use crate::storage_quota::{BODY_BYTES, LIMIT, LIMIT_BYTES, publish_until_blocked};

#[test]
fn limits_and_quotas_count_over_all_nodes_and_a_policy_can_ask_for_one_copy() {
    let nodes = Nodes::start(3);
    let api = nodes[0].api();
    api.add_user("few", "", "%2F");
    api.put("user-limits/few/max-connections", json!({"value": 1}));
    let connect = |node: usize| nodes[node].client_as("few", "secret", "%2f");
    let first = connect(0).unwrap();
    until("the other node to refuse", || connect(1).map(Client::close).is_err());
    first.close();
    until("the place to be free", || connect(1).is_ok());

    api.put("policies/%2F/lone", json!({"pattern": "^lone", "definition": {"replicas": 1}}));
    let client = nodes[1].client();
    ["lone", "q"].into_iter().for_each(|queue| client.queue(queue));
    let lone = api.get("queues/%2F/lone");
    assert_eq!((&lone["node"], lone.get("members")), (&json!(name(1)), None));

    api.put(LIMIT, json!({"value": LIMIT_BYTES}));
    let leader = number(&api.get("queues/%2F/q")["leader"]);
    publish_until_blocked(&mut Feed::to(&nodes[(leader + 1) % 3], "q", BODY_BYTES));
}

#[test]
fn a_change_with_more_events_than_a_window_holds_is_applied_and_told_whole() {
    const COUNT: usize = 1500;
    let nodes = Nodes::stopped_with(3, &["--event-exchange", "/"]).started();
    let (api, client) = (nodes[0].api(), nodes[1].client());
    client.queue("events");
    client.bind("events", "amq.rabbitmq.event", "queue.policy.*");
    let queues = (0..COUNT).map(|it| json!({"name": format!("q{it}"), "durable": true}));
    api.ok("POST", "definitions/%2F", json!({"queues": Vec::from_iter(queues)}));
    let definition = json!({"dead-letter-exchange": "x".repeat(255)});
    api.put("policies/%2F/p", json!({"pattern": "^q", "definition": definition}));
    client.await_count("events", COUNT as u32);
    assert!(nodes.iter().all(|node| !node.log().contains("is gone")));
}
