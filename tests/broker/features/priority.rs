//! Message priorities.

use super::*;
use crate::harness::transient;

#[test]
fn priorities_keep_their_order_through_a_crash() {
    let mut broker = Broker::start();
    let client = broker.client();
    client.declare("jobs", [("x-max-priority", number(5))]);
    for (body, priority) in [("low", 1), ("held", 5), ("none", 0), ("capped", 9), ("mid", 3)] {
        client.publish("", "jobs", persistent().with_priority(priority), [body]);
    }
    client.publish("", "jobs", transient().with_priority(4), ["transient"]);
    assert_eq!(text(&client.get("jobs").unwrap()), "held");

    let client = broker.crash();
    client.publish("", "jobs", persistent().with_priority(3), ["later"]);
    assert_eq!(texts(&client.drain("jobs")), ["held", "capped", "mid", "later", "low", "none"]);
}

#[test]
fn backlog_larger_than_memory_comes_out_by_priority() {
    const LEVELS: u32 = 10;
    with_little_memory(|client| {
        client.declare("jobs", [("x-max-priority", number(LEVELS.into()))]);
        let priority = |first: u32| (first / 8 % LEVELS) as u8;
        for first in (0..BACKLOG).step_by(8) {
            let mode = if first % 3 == 0 { transient() } else { persistent() };
            client.publish(
                "",
                "jobs",
                mode.with_priority(priority(first)),
                large(first..first + 8),
            );
        }
        let mut expected: Vec<_> = (0..BACKLOG).collect();
        expected.sort_by_key(|&number| std::cmp::Reverse(priority(number)));
        assert_eq!(client.read_large("jobs", BACKLOG), expected);
    });
}
