//! Folding journal records into what each log holds.

use std::collections::BTreeMap;

use super::cache::parts_within;
use super::disk::Damage;
use super::record::{Attempts, BatchPosition, DecodedRecord, LogKey, LogState, Record, Stamp};
use super::recovery::JournalFile;
use super::seen::Seen;
use super::segment_index::Extent;
use crate::base::ids::QueueId;
use crate::base::ranges::Ranges;
use crate::message::Batch;

#[derive(Default)]
pub(super) struct Replay {
    pub logs: BTreeMap<LogKey, History>,
    pub seen: BTreeMap<QueueId, Seen>,
}

#[derive(Default)]
pub(super) struct History {
    pub state: LogState,
    pub extents: Vec<Extent>,
    /// Every batch that the journals hold for the log, settled or not.
    pub copies: Vec<(BatchPosition, Batch)>,
}

/// Each live message is in exactly one of `extents` and `batches`.
pub(super) struct RecoveredLog {
    pub state: LogState,
    pub extents: Vec<Extent>,
    pub batches: Vec<(u64, Stamp, Batch)>,
}

impl Replay {
    pub(super) fn apply_file(&mut self, journal: JournalFile) -> Result<(), Damage> {
        let (mut last_batch, mut offset) = (None, 0);
        for entry in journal.entries {
            let end = entry.end as u64;
            self.apply(entry, &mut last_batch).map_err(|cause| Damage {
                file: journal.name,
                offset,
                cause,
            })?;
            offset = end;
        }
        Ok(())
    }

    /// `last_batch` is that of the file's last `Enqueued` record.
    pub(super) fn apply(
        &mut self,
        entry: DecodedRecord,
        last_batch: &mut Option<Batch>,
    ) -> Result<(), &'static str> {
        if let Record::Enqueued(..) = entry.record {
            last_batch.clone_from(&entry.batch);
        }
        match entry.record {
            Record::Enqueued(place, _) | Record::EnqueuedAgain(place) => {
                let batch =
                    last_batch.clone().ok_or("a record repeats messages that are not there")?;
                let history = self.logs.entry(place.log).or_default();
                history.state.add(place.seq, &batch);
                history.copies.push((place, batch));
            }
            Record::Copied(place, _) => {
                let copies = &mut self.logs.entry(place.log).or_default().copies;
                copies.extend(entry.batch.map(|batch| (place, batch)));
            }
            Record::Settled { log, seqs, body_bytes } => {
                let state = &mut self.logs.entry(log).or_default().state;
                state.next_seq = state.next_seq.max(seqs.end);
                state.settle(seqs, body_bytes);
            }
            Record::Returned { log, seqs, attempts } => {
                self.logs.entry(log).or_default().state.attempts.set(seqs, attempts);
            }
            Record::Died { log, seqs, death } => {
                self.logs.entry(log).or_default().state.dead.set(seqs, death);
            }
            Record::Refused { log, seqs, by } => {
                self.logs
                    .entry(log)
                    .or_default()
                    .state
                    .refusals
                    .get_or_insert_default()
                    .set(seqs, by.into());
            }
            Record::Ttls { log, ttls } => self.logs.entry(log).or_default().state.ttls = ttls,
            Record::State { log, state, extents } => {
                let history = self.logs.entry(log).or_default();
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
                seen.capacity = capacity;
                seen_ids.into_iter().for_each(|seen_id| seen.insert(seen_id, true));
            }
            Record::Synced { .. }
            | Record::Checkpointed
            | Record::EpochsRetired
            | Record::Sealed
            | Record::Closed { .. }
            | Record::Opened { .. } => {}
        }
        Ok(())
    }
}

impl History {
    /// Finds each live message in an extent or a journal, or fails with the first that is in
    /// neither.
    pub(super) fn resolve(self, stopped_cleanly: bool) -> Result<RecoveredLog, u64> {
        let Self { mut state, mut extents, copies } = self;
        let seqs = |(place, batch): &(BatchPosition, Batch)| {
            place.seq..place.seq + u64::from(batch.count())
        };

        // An extent that the journals cover may have been emptied, and its file removed.
        let mut uncopied = state.live.clone();
        copies.iter().for_each(|copy| uncopied.remove(seqs(copy)));
        extents.retain(|extent| uncopied.overlaps(extent.seqs.clone()));

        let mut unlocated = state.live.clone();
        extents.iter().for_each(|extent| unlocated.remove(extent.seqs.clone()));
        let mut batches = Vec::new();
        for copy in copies.into_iter().rev() {
            let (covered, (place, batch)) = (seqs(&copy), copy);
            let parts = parts_within(place.seq, batch, &unlocated);
            batches.extend(parts.map(|(seq, part)| (seq, place.stamp, part.detached())));
            unlocated.remove(covered);
        }
        if let Some(missing) = unlocated.first() {
            return Err(missing.start);
        }

        // Deliveries are not journalled, so after a crash any message may have had one.
        if !stopped_cleanly {
            let mut attempts = Ranges::default();
            state.live.iter().for_each(|(seqs, ())| attempts.set(seqs, Attempts::default()));
            state.attempts.iter().for_each(|(seqs, counted)| attempts.set(seqs, counted));
            state.attempts = attempts;
        }
        Ok(RecoveredLog { state, extents, batches })
    }
}
