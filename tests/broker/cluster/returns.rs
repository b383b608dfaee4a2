//! Nodes that come back: after a pause, or with a disk that is lost, damaged or has gone back in time.

use rustix::process::Signal;
use serde_json::json;

use super::nodes::{Nodes, number};
use crate::damage::{corrupt, records};
use crate::harness::commands::done;
use crate::harness::*;

#[test]
fn a_node_with_an_older_copy_of_its_folder_sets_that_aside_and_is_refilled() {
    let mut nodes = Nodes::start(3);
    nodes[0].client().queue("q");
    nodes[2].stop();
    let older = snapshot(&nodes[2].data_dir());
    nodes[2].begin();
    nodes.await_whole();
    Feed::to(&nodes[2], "q", 100).publish(0..50);
    nodes[2].stop();

    put_back(&nodes[2], &older);
    nodes[2].begin();
    nodes[2].logged("is an older copy");
    nodes.await_whole();
    assert!(nodes[2].data_dir().join("outdated/catalog.redb").exists());
    nodes[0].kill();
    nodes[2].expect_numbered("q", 0..50);
}

#[test]
fn a_leader_that_meets_damage_hands_over_and_gets_a_new_copy() {
    let mut nodes = Nodes::stopped_with(3, &["--memory-limit", "48MiB"]).started();
    nodes[0].client().queue("q");
    Feed::to(&nodes[0], "q", 4096).publish(0..4000);
    let leader = number(&nodes[0].api().get("queues/%2F/q")["leader"]);
    nodes[leader].stop();
    let segment = nodes[leader].files(".segment").remove(0);
    let all = records(&segment);
    let middle = all[all.len() / 2].1.start;
    corrupt(&segment, middle + 100..middle + 101);
    nodes[leader].begin();
    nodes.await_whole();

    nodes[leader].expect_numbered("q", 0..4000);
    nodes[leader].logged("is damaged at offset");
    until("the copy to be dropped", || !segment.exists());
    nodes.await_whole();
}

#[test]
fn a_survivor_founds_a_new_cluster_beside_nodes_that_have_lost_their_disks() {
    let mut nodes = Nodes::start(3);
    nodes[2].client().queue("q");
    Feed::to(&nodes[2], "q", 100).publish(0..50);
    for node in 0..2 {
        nodes[node].stop();
        std::fs::remove_dir_all(nodes[node].data_dir()).unwrap();
    }
    nodes[2].logged("cannot reach a majority");
    nodes[..2].iter_mut().for_each(Broker::begin);
    nodes[2].stop();
    done(leveret().args(["leave-cluster", "--yes", "--data-dir"]).arg(nodes[2].data_dir()));
    nodes[2].begin();
    nodes.await_whole();
    nodes[0].expect_numbered("q", 0..50);
}

#[test]
fn a_node_that_rejoins_by_itself_keeps_its_name_and_imports_nothing() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let definitions = json!({
        "vhosts": [{"name": "/"}, {"name": "old"}],
        "users": [{"name": "guest", "password": "guest", "tags": ["administrator"]}],
    });
    std::fs::write(&file, definitions.to_string()).unwrap();
    let flags = ["--load-definitions", file.path().to_str().unwrap()];
    let nodes = Nodes::stopped_with(3, &flags).started();
    let api = nodes[0].api();
    assert_eq!(api.status("DELETE", "vhosts/old"), 204);
    nodes[2].signal(Signal::STOP);
    nodes[0].logged("node \"n2\" is gone");
    nodes[2].signal(Signal::CONT);
    until("the second start", || nodes[2].log().matches("Server startup complete").count() == 2);
    assert_eq!(api.status("GET", "vhosts/old"), 404);
    let name = std::fs::read_to_string(format!("/proc/{}/comm", nodes[2].pid().as_raw_pid()));
    assert_eq!(name.unwrap(), "leveret\n");
}
