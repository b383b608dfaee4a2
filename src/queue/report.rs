//! A queue's figures, for the admin thread and for the shard's audit.

use super::common::Common;
use super::lanes::Lanes;
use super::machine::Machine;
use super::split::Amount;
use crate::stats::QueueReport;
use crate::store::Store;

pub(super) fn report(machine: &Machine, common: &Common, store: &Store) -> QueueReport {
    if cfg!(debug_assertions) {
        assert_consistent(machine, &common.lanes, store);
    }
    let mut report = QueueReport {
        consumers: machine.consumer_count() as u64,
        active_consumer: match machine {
            Machine::Work(work) => work.consumers().single_active(),
            Machine::Stream(_) | Machine::Delay(_) => None,
        },
        is_damaged: common.lifecycle.is_damaged(),
        oldest_ms: common.lanes.iter().filter_map(|lane| lane.oldest_ms(store)).min(),
        counts: common.counts,
        ..QueueReport::default()
    };
    for lane in common.lanes.iter() {
        let log = store.log(lane.key());
        let live = Amount { count: log.live().count(), body_bytes: log.body_bytes() };
        let ready = if let Machine::Stream(_) = machine { live } else { lane.ready_amount() };
        let unacked = lane.unacked().amount();
        report.persistent += if lane.id().is_durable() { live.count } else { 0 };
        report.ready += ready.count;
        report.ready_bytes += ready.body_bytes;
        report.unacked += unacked.count;
        report.unacked_bytes += unacked.body_bytes;
        report.delayed += live.count.saturating_sub(ready.count + unacked.count);
    }
    report
}

/// Asserts that each live message is in exactly one state. A stream's messages have no states.
fn assert_consistent(machine: &Machine, lanes: &Lanes, store: &Store) {
    let outside_lanes = match machine {
        Machine::Work(work) => work.count_outside_lanes(),
        Machine::Stream(_) => return,
        Machine::Delay(buffer) => buffer.count_outside_lanes(),
    };
    lanes.iter().for_each(|lane| lane.assert_consistent(store));
    let unacked: u64 = lanes.iter().map(|lane| lane.unacked().amount().count).sum();
    assert_eq!(lanes.ready().count + unacked + outside_lanes, lanes.live_count(store));
}

pub(super) fn balances(machine: &Machine, lanes: &Lanes, note: &mut impl FnMut(&'static str, i64)) {
    machine.for_each_consumer(|_, credit| {
        note("bytes of consumers' windows", -credit.window_bytes());
        note("prefetch in use", credit.unacked() as i64);
    });
    if let Machine::Work(work) = machine {
        note("requests for credit", work.consumers().credit_requests().len() as i64);
    }
    // A stream has no outgoing messages, and reading does not empty it.
    let Some(outgoing) = machine.outgoing() else { return };
    note("dead letters", outgoing.total().count as i64);
    note("bytes of dead letters", outgoing.total().body_bytes as i64);
    let sessions = lanes.iter().map(|lane| lane.unacked().session_count() as i64);
    note("sessions with unacknowledged messages", sessions.sum());
    note("ready messages", lanes.ready().count as i64);
    note("bytes of ready messages", lanes.ready().body_bytes as i64);
}
