//! Folding journal records into the state of each log. It keeps no message.

use std::collections::{BTreeMap, BTreeSet};

use super::disk::FileName;
use super::extent::Extent;
use super::framing::DecodedRecord;
use super::record::{Attempts, BatchPosition, LogKey, LogState, Record};
use super::seen::Seen;
use crate::base::ids::{GroupId, QueueId};
use crate::base::raft_log::RaftLog;
use crate::base::ranges::Ranges;
use crate::message::Batch;

/// Finds the messages of each record of one journal file.
#[derive(Default)]
pub(super) struct JournalBatches {
    /// What an `EnqueuedAgain` repeats.
    pub last_enqueued: Option<Batch>,
}

impl JournalBatches {
    /// The messages that the next record puts in a log, if any.
    pub(super) fn of(
        &mut self,
        decoded: &DecodedRecord,
    ) -> Result<Option<(BatchPosition, Batch)>, &'static str> {
        let (place, batch) = match decoded.record {
            Record::Enqueued(place, _) => {
                self.last_enqueued.clone_from(&decoded.batch);
                (place, &decoded.batch)
            }
            Record::EnqueuedAgain(place) => (place, &self.last_enqueued),
            Record::Copied(place, _) => (place, &decoded.batch),
            _ => return Ok(None),
        };
        Ok(Some((place, batch.clone().ok_or("a record repeats messages that are not there")?)))
    }
}

/// What an epoch's journals tell of the deliveries that were under way at its end.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Deliveries {
    /// The stop was clean, and has recorded each one.
    Recorded,
    /// They were all below the delivery marks, or within the reach of a waiver.
    NearMarks {
        reach: u64,
    },
    Unknown,
}

#[derive(Default)]
pub(super) struct Replay {
    pub logs: BTreeMap<LogKey, History>,
    pub seen: BTreeMap<QueueId, Seen>,
    pub raft_logs: BTreeMap<GroupId, RaftLog>,
    /// When the last batch came. Ids that had expired by then are not kept.
    enqueued_ms: u64,
}

#[derive(Default)]
pub(super) struct History {
    pub state: LogState,
    pub extents: Vec<Extent>,
    /// The messages that the journals hold, settled or not.
    journalled: Ranges,
    /// The delivery mark, in the epoch that is being replayed.
    delivering_below: u64,
}

impl Replay {
    fn log(&mut self, key: LogKey) -> &mut History {
        self.logs.entry(key).or_default()
    }

    /// `messages` are what [`JournalBatches`] has found for the record.
    pub(super) fn apply(&mut self, record: Record, messages: Option<&(BatchPosition, Batch)>) {
        if let Some((place, batch)) = messages {
            let history = self.log(place.log);
            history.journalled.insert(place.seq..place.seq + u64::from(batch.count()));
            if !matches!(record, Record::Copied(..)) {
                history.state.add(place.seq, batch);
                self.enqueued_ms = place.stamp.at_ms;
            }
        }
        match record {
            Record::Settled { log, seqs, body_bytes } => {
                let state = &mut self.log(log).state;
                state.next_seq = state.next_seq.max(seqs.end);
                state.settle(seqs, body_bytes);
            }
            Record::Returned { log, seqs, attempts } => {
                self.log(log).state.attempts.set(seqs, attempts)
            }
            Record::Delivering { log, below } => self.log(log).delivering_below = below,
            Record::Died { log, seqs, death } => self.log(log).state.dead.set(seqs, death),
            Record::Refused { log, seqs, by } => {
                self.log(log).state.refusals.get_or_insert_default().set(seqs, by.into());
            }
            Record::Counted { log, body_bytes } => self.log(log).state.body_bytes = body_bytes,
            Record::Ttls { log, ttls } => self.log(log).state.ttls = ttls,
            Record::State { log, state, extents } => {
                let history = self.log(log);
                // The records that repeat the deaths, TTLs and refusals come next, but a crash may
                // have cut them off.
                let dead = history.state.dead.among(&state.live);
                let ttls = std::mem::take(&mut history.state.ttls);
                let refusals = history.state.refusals.take().and_then(|it| it.among(&state.live));
                (history.state, history.extents) =
                    (LogState { dead, ttls, refusals, ..state }, extents);
            }
            Record::Seen { queue, capacity, seen_ids } => {
                let seen = self.seen.entry(queue).or_default();
                seen.insert(&seen_ids, capacity, true);
                seen.expire(self.enqueued_ms);
            }
            Record::SeenPart(queue, part) => self.seen.entry(queue).or_default().replay_part(part),
            Record::RaftWrite(group, write) => {
                self.raft_logs.entry(group).or_default().apply(write)
            }
            Record::RaftLog(group, log) => _ = self.raft_logs.insert(group, log),
            Record::CopyDropped(group, queues) => {
                let queues = BTreeSet::from_iter(queues);
                self.raft_logs.remove(&group);
                self.logs.retain(|key, _| !queues.contains(&key.queue));
                self.seen.retain(|queue, _| !queues.contains(queue));
            }
            Record::Enqueued(..)
            | Record::EnqueuedAgain(_)
            | Record::Copied(..)
            | Record::Synced { .. }
            | Record::Checkpointed
            | Record::EpochsRetired
            | Record::Shared
            | Record::Referenced(..)
            | Record::Listed(_)
            | Record::Holders(_)
            | Record::EnqueuedWidely(_)
            | Record::EnqueuedFromEntry(..)
            | Record::SharingState { .. }
            | Record::Sealed
            | Record::IndexShare { .. }
            | Record::Closed { .. }
            | Record::Opened { .. } => {}
        }
    }

    /// Flags the messages that may have been delivered in the epoch that has been replayed.
    pub(super) fn end_epoch(&mut self, deliveries: Deliveries) {
        for History { state, delivering_below, .. } in self.logs.values_mut() {
            // Records may have named messages that were withheld to the end.
            state.prune();
            let below = match (deliveries, std::mem::take(delivering_below)) {
                (Deliveries::Recorded, _) | (Deliveries::NearMarks { reach: 0 }, 0) => continue,
                (Deliveries::NearMarks { reach }, mark) => {
                    mark.max(state.head()).saturating_add(reach)
                }
                (Deliveries::Unknown, _) => u64::MAX,
            };
            let mut attempts = Ranges::default();
            state
                .live
                .within(0..below)
                .for_each(|(seqs, ())| attempts.set(seqs, Attempts::default()));
            state.attempts.iter().for_each(|(seqs, counted)| attempts.set(seqs, counted));
            state.attempts = attempts;
        }
    }
}

impl History {
    /// Settles the messages of the extents that need a file which `is_gone`. Those that the journals have
    /// too stay, as an earlier recovery may have removed the file for that reason.
    pub(super) fn settle_removed(&mut self, is_gone: impl Fn(FileName) -> bool) {
        for mut extent in self.extents.extract_if(.., |extent| extent.files().any(&is_gone)) {
            let mut gone = Ranges::default();
            self.state.live.within(extent.seqs.clone()).for_each(|(seqs, ())| gone.insert(seqs));
            self.journalled.within(extent.seqs.clone()).for_each(|(seqs, ())| gone.remove(seqs));
            for (seqs, ()) in gone.iter() {
                extent.live = (seqs.end - seqs.start) as u32;
                self.state.settle(seqs, extent.live_part(extent.body_bytes.into()));
            }
        }
    }

    /// Drops the extents that are not needed, and returns the live messages that are in none of the
    /// others. Fails with the first of those that is in no journal either.
    pub(super) fn resolve(&mut self) -> Result<Ranges, u64> {
        // An extent that the journals cover may have been emptied, and its file removed.
        let mut unjournalled = self.state.live.clone();
        self.journalled.iter().for_each(|(seqs, ())| unjournalled.remove(seqs));
        self.extents.retain(|extent| unjournalled.overlaps(extent.seqs.clone()));

        let mut in_journals = self.state.live.clone();
        for extent in &self.extents {
            in_journals.remove(extent.seqs.clone());
            unjournalled.remove(extent.seqs.clone());
        }
        unjournalled.first().map_or(Ok(in_journals), |missing| Err(missing.start))
    }
}
