//! Nodes whose disks are damaged, or have gone back in time.

use super::nodes::{Nodes, number};
use crate::damage::{corrupt, records};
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
