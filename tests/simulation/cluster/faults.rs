//! The faults that are injected into a cluster.

use std::sync::Arc;

use leveret::command::cluster::NodeEdit;
use leveret::command::{Responder, ToCatalog};
use leveret::store::FileKind;

use super::{Cluster, Node};
use crate::disk::Disk;
use crate::plan::Weather;
use crate::sim::{BrokerEvent, Event, MS, SECOND, trace};

/// Injects one fault, and schedules the next.
pub fn inject(cluster: &mut Cluster) {
    let (sim, count) = (cluster.sim.clone(), cluster.nodes.len());
    if sim.is_fault_free.get() {
        return;
    }
    sim.schedule(sim.now() + sim.log_uniform(800 * MS), Event::Fault);
    let (any, other) = (sim.index(0..count), sim.index(0..count));
    let victim = match sim.plan.weather.expect("it is a cluster") {
        Weather::Calm => None,
        Weather::OneVictim(victim) => Some(victim),
        Weather::Storm => Some(any),
    };
    let is_storm = sim.plan.weather == Some(Weather::Storm);
    let pause = sim.pick(&[
        sim.log_uniform(SECOND),
        sim.number(1..=3 * SECOND),
        sim.number(1..=15 * SECOND),
    ]);
    match (sim.number(0..=35), victim) {
        (0..3, Some(victim)) => cluster.end(victim, true, pause),
        (3..5, Some(victim)) => cluster.end(victim, false, pause + SECOND),
        (5 | 6, Some(victim)) if cluster.nodes[victim].paused_until <= sim.now() => {
            cluster.nodes[victim].enter(&mut cluster.network, Node::begin_stop)
        }
        (7 | 8, Some(victim)) if cluster.nodes[victim].paused_until <= sim.now() => {
            trace!(sim, "node {victim} pauses for {pause}");
            cluster.nodes[victim].paused_until = sim.now() + pause;
        }
        (9 | 10, Some(victim)) => (0..count).for_each(|other| cut(cluster, victim, other, pause)),
        (11, Some(victim)) if may_spoil(cluster, victim) => {
            cluster.end(victim, true, sim.log_uniform(2 * SECOND));
            cluster.nodes[victim].wipe();
            cluster.has_spoilt_disk = true;
        }
        (27..30, Some(victim)) if !is_storm && may_spoil(cluster, victim) => {
            damage(cluster, victim)
        }
        (30..33, Some(victim)) if !is_storm => go_back_in_time(cluster, victim),
        (12 | 13, Some(victim)) => cluster.nodes[victim]
            .enter(&mut cluster.network, |it| it.stall_something(sim.now() + pause / 4)),
        (14 | 15, _) if is_storm => cut(cluster, any, other, pause),
        (16, _) if is_storm => {
            let sides = Vec::from_iter((0..count).map(|_| sim.percent(50)));
            let pairs = (0..count).flat_map(|one| (0..one).map(move |other| (one, other)));
            pairs
                .filter(|&(one, other)| sides[one] != sides[other])
                .for_each(|(one, other)| cut(cluster, one, other, pause));
        }
        (17, _) if is_storm => {
            (0..count).for_each(|index| cluster.end(index, false, SECOND + sim.log_uniform(SECOND)))
        }
        (18, _) if count < 7 && sim.percent(30) => {
            trace!(sim, "node {count} is added");
            cluster.nodes.push(Node::new(&sim, count, Disk::new(sim.clone())));
        }
        (19, Some(victim))
            if cluster.removed.is_none()
                && sim.plan.nodes > 3
                && !sim.plan.queues.iter().any(|it| it.has_one_copy) =>
        {
            cluster.removed = Some(victim);
            edit_nodes(cluster, NodeEdit::Remove(format!("n{victim}")));
        }
        (20, _) => edit_nodes(
            cluster,
            sim.pick(&[NodeEdit::Drain(format!("n{any}")), NodeEdit::Rebalance]),
        ),
        (25 | 26, _) if sim.plan.fills_disk => {
            let free_bytes =
                sim.percent(70).then(|| sim.log_uniform(2 * sim.plan.disk_floor_bytes) - 1);
            trace!(sim, "node {any} has {free_bytes:?} bytes free");
            sim.history.borrow_mut().disk_has_failed = true;
            cluster.nodes[any].disk.leave_free(free_bytes);
        }
        (33, _) if cluster.nodes[any].serves() => {
            cluster.nodes[any].enter(&mut cluster.network, Node::pause_for_backup)
        }
        (21..25, _) => {
            for (own, machine) in [(any, other), (other, any)] {
                let Some(id) = cluster.nodes[own].id() else { continue };
                cluster
                    .network
                    .reset(id, machine)
                    .into_iter()
                    .for_each(|event| cluster.tell(id, event));
            }
        }
        _ => cluster.nodes[any].enter(&mut cluster.network, |it| {
            it.stall_something(sim.now() + sim.log_uniform(150 * MS))
        }),
    }
    cluster.observe_links();
}

/// It may be refused, or lost with the node that takes it.
fn edit_nodes(cluster: &Cluster, edit: NodeEdit) {
    trace!(cluster.sim, "the operator asks for {edit:?}");
    let command = ToCatalog::EditNodes(edit, Responder(Arc::new(drop)));
    cluster.sim.process.set(None);
    cluster.sim.soon(Event::Broker(BrokerEvent::ToCatalog(vec![command])));
}

fn cut(cluster: &mut Cluster, one: usize, other: usize, pause: u64) {
    trace!(cluster.sim, "nodes {one} and {other} are cut apart for {pause}");
    let until = cluster.cuts.entry((one.min(other), one.max(other))).or_default();
    *until = (cluster.sim.now() + pause).max(*until);
}

/// Only one disk is spoilt in a run, and none that has the only copy of anything.
fn may_spoil(cluster: &Cluster, victim: usize) -> bool {
    let plan = &cluster.sim.plan;
    !cluster.has_spoilt_disk
        && plan.nodes > 2
        && victim < plan.nodes
        && !plan.queues.iter().any(|it| it.has_one_copy)
}

fn damage(cluster: &mut Cluster, victim: usize) {
    let node = &mut cluster.nodes[victim];
    if let Some(place) = node.disk.flip_bit_in(FileKind::Segment) {
        trace!(cluster.sim, "node {victim} has a flipped bit at {place:?}");
        (node.is_spoilt, cluster.has_spoilt_disk) = (true, true);
    }
}

/// Takes a snapshot of the disk, or puts that back once the first nodes have heard of a later one.
pub fn go_back_in_time(cluster: &mut Cluster, victim: usize) {
    let (sim, process) = (cluster.sim.clone(), cluster.nodes[victim].id());
    let Some(process) = process.filter(|_| may_spoil(cluster, victim)) else { return };
    let mut heard = cluster.nodes[..sim.plan.nodes].iter().map(|it| it.generation_of(process));
    match cluster.snapshot.take() {
        None => {
            let mut disk = cluster.nodes[victim].disk.clone();
            disk.lose_power();
            // The next may be on the disk already.
            cluster.snapshot = heard.nth(victim).flatten().map(|it| (disk, it + 1));
        }
        Some((disk, generation)) if heard.all(|it| it > Some(generation)) => {
            trace!(sim, "node {victim} gets an earlier state of its disk");
            cluster.end(victim, true, sim.log_uniform(2 * SECOND));
            let node = &mut cluster.nodes[victim];
            (node.disk, node.is_spoilt, cluster.has_spoilt_disk) = (disk, true, true);
        }
        snapshot => cluster.snapshot = snapshot,
    }
}
