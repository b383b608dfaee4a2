//! Backlogs go to disk, come back in order, and give the disk back.

use leveret::protocol::amqp091::codec::method::BasicAck;

use crate::harness::{Broker, Client, Feed, number_of, until};

const BODY_BYTES: usize = 8192;
/// More than the memory limit.
const COUNT: u64 = 5000;

fn with_backlog(is_persistent: bool) -> Broker {
    let broker = Broker::stopped().cores(2).flags(&["--memory-limit", "35MiB"]).started();
    broker.client().queue("jobs");
    Feed::to(&broker, "jobs", BODY_BYTES).persistent(is_persistent).publish(0..COUNT);
    assert!(broker.stored_bytes() > COUNT * BODY_BYTES as u64 / 2);
    broker
}

#[track_caller]
fn await_room(broker: &Broker) {
    until("the disk to be given back", || broker.stored_bytes() < 2 << 20);
}

#[test]
pub fn backlog_comes_back_in_order_and_acks_free_the_disk() {
    for is_persistent in [true, false] {
        let broker = with_backlog(is_persistent);
        broker.expect_numbered("jobs", 0..COUNT);
        await_room(&broker);
    }
}

#[test]
fn purge_and_delete_free_the_disk() {
    for remove in [Client::purge, Client::delete] {
        let broker = with_backlog(true);
        assert_eq!(u64::from(remove(&broker.client(), "jobs")), COUNT);
        await_room(&broker);
    }
}

#[test]
fn disk_is_freed_after_a_crash_that_follows_a_purge_or_a_delete() {
    for remove in [Client::purge, Client::delete] {
        let mut broker = with_backlog(true);
        remove(&broker.client(), "jobs");
        broker.kill();
        broker.restart(3);
        await_room(&broker);
        assert_eq!(broker.client().count("jobs").unwrap_or(0), 0);
    }
}

#[test]
fn backlog_survives_a_crash_and_then_frees_the_disk() {
    let mut broker = with_backlog(true);
    broker.kill();
    broker.restart(1);
    broker.expect_numbered("jobs", 0..COUNT);
    await_room(&broker);
}

#[test]
fn transient_backlog_is_dropped_at_the_start() {
    let mut broker = with_backlog(false);
    broker.kill();
    broker.restart(2);
    assert!(broker.files(".segment").is_empty());
    assert_eq!(broker.client().count("jobs"), Some(0));
}

#[test]
fn unacked_messages_scattered_through_a_backlog_pin_nothing() {
    let mut broker = with_backlog(true);
    let mut raw = broker.raw();
    raw.consume("jobs", false);
    for _ in 0..COUNT {
        let delivered = raw.delivery();
        if !number_of(&delivered.body).is_multiple_of(200) {
            raw.send(1, BasicAck { delivery_tag: delivered.tag, multiple: false });
        }
    }
    await_room(&broker);
    broker.stop();
    broker.restart(3);
    broker.expect_numbered("jobs", (0..COUNT).step_by(200));
}

#[test]
fn old_messages_scattered_through_other_traffic_pin_nothing() {
    let mut broker = Broker::stopped().cores(1).flags(&["--memory-limit", "32MiB"]).started();
    ["busy", "forgotten"].iter().for_each(|queue| broker.client().queue(queue));
    let [mut busy, mut forgotten] =
        ["busy", "forgotten"].map(|it| Feed::to(&broker, it, BODY_BYTES));
    for round in 0..25 {
        forgotten.publish(round..round + 1);
        busy.publish(0..200);
        broker.expect_numbered("busy", 0..200);
    }
    await_room(&broker);
    broker.kill();
    broker.restart(2);
    broker.expect_numbered("forgotten", 0..25);
}
