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
    let ages = common.lanes.iter().filter_map(|lane| Some((lane.oldest_ms(store)?, lane)));
    let oldest = ages.min_by_key(|&(at_ms, _)| at_ms);
    let mut report = QueueReport {
        consumers: machine.consumer_count() as u64,
        active_consumer: match machine {
            Machine::Work(work) => work.consumers().single_active(),
            Machine::Stream(_) | Machine::Delay(_) => None,
        },
        is_damaged: common.lifecycle.is_damaged(),
        oldest_ms: oldest.map(|(at_ms, _)| at_ms),
        head_timestamp: oldest.and_then(|(_, lane)| lane.oldest_timestamp(store)),
        backlog_time: common.backlog_time,
        counts: common.counts,
        ..QueueReport::default()
    };
    for lane in common.lanes.iter() {
        let log = store.log(lane.key());
        let live = Amount { count: log.live().count(), body_bytes: log.body_bytes() };
        let ready = if let Machine::Stream(_) = machine { live } else { lane.ready_amount() };
        let unacked = lane.unacked().amount();
        if lane.id().is_durable() {
            report.persistent += live.count;
            report.persistent_bytes += live.body_bytes;
        }
        let unspilled = log.spilled_end()..u64::MAX;
        let in_memory = log.live().count_within(unspilled.clone());
        report.in_memory += in_memory;
        report.in_memory_bytes += (u128::from(live.body_bytes) * u128::from(in_memory)
            / u128::from(live.count.max(1))) as u64;
        report.ready_in_memory += match machine {
            Machine::Stream(_) => in_memory,
            Machine::Work(_) | Machine::Delay(_) => lane.ready().count_within(unspilled),
        };
        report.ready += ready.count;
        report.ready_bytes += ready.body_bytes;
        report.unacked += unacked.count;
        report.unacked_bytes += unacked.body_bytes;
        report.delayed += live.count.saturating_sub(ready.count + unacked.count);
        report.delayed_bytes +=
            live.body_bytes.saturating_sub(ready.body_bytes + unacked.body_bytes);
    }
    // What a purge has yet to remove is known only by its count.
    if let Machine::Work(work) = machine
        && work.purges().count() > 0
    {
        let mean_bytes = report.delayed_bytes / report.delayed.max(1);
        report.delayed = report.delayed.saturating_sub(work.purges().count());
        report.delayed_bytes = report.delayed * mean_bytes;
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
