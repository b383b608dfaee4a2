//! What messages allocate on their way through the shards.

use allocation_counter::measure;
use leveret::protocol::amqp091::codec::Encode;
use leveret::protocol::amqp091::codec::method::{BasicAck, BasicConsume, ConfirmSelect};

use crate::rig::{Rig, publishes};

/// How many allocations it takes, once warm, to publish, confirm, deliver and acknowledge one
/// read of `count` messages.
fn allocations(shards: u16, count: usize) -> u64 {
    let mut rig = Rig::new(shards);
    let consumer = rig.subscriber(usize::from(shards - 1), Some(BasicConsume::default()));
    let (publisher, batch) = (rig.connect(0), publishes(count, 16));
    rig.call(publisher, ConfirmSelect::default());
    let round = |number: usize| {
        let mut acks = Vec::new();
        for delivery_tag in (number * count + 1..).take(count) {
            BasicAck { delivery_tag: delivery_tag as u64, multiple: false }.encode(1, &mut acks);
        }
        let counted = measure(|| {
            assert!(rig.send(publisher, &batch) > batch.len(), "all is delivered");
            assert_eq!(rig.send(consumer, &acks), 0, "every tag is known");
        });
        counted.count_total
    };
    (0..20).map(round).skip(10).max().unwrap()
}

#[test]
fn steady_traffic_allocates_for_each_read_and_never_for_each_message() {
    for shards in [1, 2] {
        let (few, many) = (allocations(shards, 600), allocations(shards, 3000));
        assert!(many <= few && many < 16, "{shards} shards: {few} for 600, {many} for 3,000");
    }
}

#[test]
fn a_fanout_stores_its_payload_once() {
    let mut rig = Rig::new(4);
    (0..100).for_each(|queue| _ = rig.subscriber(queue % 4, None));
    let (publisher, batch) = (rig.connect(0), publishes(1000, 4096));
    let held = measure(|| _ = rig.send(publisher, &batch)).bytes_current as usize;
    assert!((batch.len() / 2..batch.len() * 3 / 2).contains(&held), "{held} for {}", batch.len());
}
