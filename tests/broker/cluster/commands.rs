//! The commands for a cluster.

use std::collections::BTreeSet;

use lapin::options::QueueDeclareOptions;
use lapin::types::AMQPValue;
use serde_json::json;

use super::nodes::{Nodes, name};
use crate::harness::commands::{command, done, failed, ok};
use crate::harness::*;

#[test]
fn a_node_is_drained_and_then_removed_with_the_queues_that_only_it_has() {
    let mut nodes = Nodes::start(4);
    let (api, client) = (nodes[0].api(), nodes[0].client());
    let one_copy = arguments([("x-quorum-initial-group-size", AMQPValue::LongInt(1))]);
    nodes[3].client().queue_with("lone", QueueDeclareOptions::durable(), one_copy);
    let queues = ["a", "b", "c", "d", "e"];
    queues.into_iter().for_each(|queue| client.queue(queue));
    queues.into_iter().for_each(|queue| client.send(queue, queue));
    let led = || api.get("cluster")["nodes"][3]["groups_led"].as_u64().unwrap();

    assert!(ok(&nodes[0], "cluster drain n3").contains("rabbit@n3 leads nothing"));
    assert_eq!((led(), &api.get("nodes")[3]["being_drained"]), (0, &json!(true)));
    assert!(ok(&nodes[1], "cluster status").contains("drained"));
    ok(&nodes[0], "cluster rebalance");
    assert!(led() > 0);

    assert!(failed(&mut command(&nodes[0], "cluster remove n9")).contains("has no node \"n9\""));
    let asked = failed(&mut command(&nodes[0], "cluster remove n3"));
    assert!(asked.contains("lone") && asked.contains("add --yes"), "{asked}");
    assert_eq!(api.status("DELETE", "cluster/nodes/rabbit@n3"), 400);
    assert!(ok(&nodes[0], "cluster remove n3 --yes").contains("rabbit@n3 is removed"));
    assert_eq!(api.status("GET", "queues/%2F/lone"), 404);
    for queue in queues {
        let online = || api.get(&format!("queues/%2F/{queue}"))["online"].take();
        until("three copies", || online() == json!([name(0), name(1), name(2)]));
        assert_eq!(text(&client.get(queue).unwrap()), queue);
    }

    nodes[2].stop();
    let before = snapshot(&nodes[2].data_dir());
    let mut repair = leveret();
    repair.args(["check", "--repair", "--data-dir"]).arg(nodes[2].data_dir());
    assert!(failed(&mut repair).contains("empty the folder"));
    assert!(before == snapshot(&nodes[2].data_dir()));
}

#[test]
fn the_backup_of_any_node_restores_as_a_single_broker_with_all_that_was_confirmed() {
    const HOPS: usize = 20;
    let nodes = Nodes::start(3);
    let (client, queues) = (nodes[0].client(), ["a", "b", "c", "d"]);
    let one_copy = arguments([("x-quorum-initial-group-size", AMQPValue::LongInt(1))]);
    client.queue_with("lone", QueueDeclareOptions::durable(), one_copy);
    for queue in queues {
        client.queue(queue);
        client.publish("", queue, persistent(), [queue; 50]);
    }
    // These messages go from queue to queue, and so from group to group, during the backup.
    let word = |text: &str| AMQPValue::LongString(text.into());
    client.queue("hop-0");
    for hop in 1..=HOPS {
        let onward = arguments([
            ("x-message-ttl", AMQPValue::LongInt(10)),
            ("x-dead-letter-exchange", word("")),
            ("x-dead-letter-routing-key", word(&format!("hop-{}", hop - 1))),
        ]);
        client.queue_with(&format!("hop-{hop}"), QueueDeclareOptions::durable(), onward);
    }
    let refusal = failed(&mut command(&nodes[1], "backup node.tar"));
    assert!(
        refusal.contains("no copy of some durable queues (1), such as queue 'lone'"),
        "{refusal}"
    );
    Feed::to(&nodes[0], &format!("hop-{HOPS}"), 100).publish(0..20);
    ok(&nodes[1], "backup node.tar --partial");

    let single = Broker::stopped();
    let report = done(command(&nodes[1], "restore node.tar --data-dir").arg(single.data_dir()));
    assert!(report.contains("no copy of \"lone\""), "{report}");
    let single = single.started();
    let client = single.client();
    for queue in queues {
        assert_eq!(Vec::from_iter(client.drain(queue).iter().map(text)), [queue; 50]);
    }
    let mut arrived = BTreeSet::new();
    until("every dead letter", || {
        arrived.extend(client.drain("hop-0").iter().map(|it| number_of(&it.data)));
        arrived.len() == 20
    });
}
