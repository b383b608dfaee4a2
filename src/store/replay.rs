//! Folding journal records into what each log holds.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;

use super::disk::{Damage, Folder};
use super::extent::Extent;
use super::journal_file::{JournalFile, visit_records};
use super::record::{
    self, Attempts, BatchPosition, DecodedRecord, LogKey, LogState, Record, Stamp,
};
use super::seen::Seen;
use crate::base::ids::QueueId;
use crate::base::ranges::Ranges;
use crate::message::Batch;

#[derive(Default)]
pub(super) struct Replay {
    pub logs: BTreeMap<LogKey, History>,
    pub seen: BTreeMap<QueueId, Seen>,
    /// When the last batch came. Ids that had expired by then are not kept.
    enqueued_ms: u64,
    /// The batches of `Copied` records, by their frames. A journal of format 1 has a copy of a
    /// batch for each log that holds it.
    copied: hashbrown::HashMap<Bytes, Arc<Batch>>,
}

#[derive(Default)]
pub(super) struct History {
    pub state: LogState,
    pub extents: Vec<Extent>,
    /// Every batch that the journals hold for the log, settled or not.
    pub copies: Vec<JournalCopy>,
}

/// A batch of a journal, in its place in one log.
#[derive(Clone)]
pub(super) struct JournalCopy {
    pub seq: u64,
    pub stamp: Stamp,
    pub batch: Arc<Batch>,
}

impl JournalCopy {
    fn new(place: BatchPosition, batch: Arc<Batch>) -> Self {
        Self { seq: place.seq, stamp: place.stamp, batch }
    }

    fn seqs(&self) -> Range<u64> {
        self.seq..self.seq + u64::from(self.batch.count())
    }
}

/// Live messages of a journal's batch.
pub(super) struct LivePart {
    pub copy: JournalCopy,
    seqs: Range<u64>,
}

impl LivePart {
    /// The messages, after their first number and their stamp.
    pub(super) fn into_batch(self) -> (u64, Stamp, Batch) {
        let Self { copy, seqs } = self;
        let mut batch = Arc::unwrap_or_clone(copy.batch);
        batch.skip(seqs.start - copy.seq);
        (seqs.start, copy.stamp, batch.split_to(seqs.end - seqs.start, usize::MAX))
    }
}

/// Each live message is in exactly one of `extents` and `parts`.
pub(super) struct RecoveredLog {
    pub state: LogState,
    pub extents: Vec<Extent>,
    pub parts: Vec<LivePart>,
}

/// The log and the batch of a file's last `Enqueued` record.
pub(super) type LastEnqueued = Option<(LogKey, Arc<Batch>)>;

impl Replay {
    pub(super) fn apply_file(
        &mut self,
        folder: &mut impl Folder,
        journal: &JournalFile,
    ) -> io::Result<Result<(), Damage>> {
        let mut last = None;
        let apply = |entry| self.apply(entry, &mut last);
        visit_records(folder, journal.name, journal.sound_bytes, record::read, apply)
    }

    /// Keeps nothing of the buffer that `entry` was read from.
    pub(super) fn apply(
        &mut self,
        entry: DecodedRecord,
        last: &mut LastEnqueued,
    ) -> Result<(), &'static str> {
        if let (Record::Enqueued(place, _), Some(batch)) = (&entry.record, &entry.batch) {
            // A fanout that takes several turns journals its batch in each.
            let same = last.take().filter(|(log, before)| {
                *log != place.log && (before.meta, before.frames()) == (batch.meta, batch.frames())
            });
            *last = Some((place.log, same.map_or_else(|| batch.detached().into(), |it| it.1)));
        }
        match entry.record {
            Record::Enqueued(place, _) | Record::EnqueuedAgain(place) => {
                let (_, batch) =
                    last.clone().ok_or("a record repeats messages that are not there")?;
                let history = self.logs.entry(place.log).or_default();
                history.state.add(place.seq, &batch);
                self.enqueued_ms = place.stamp.at_ms;
                history.copies.push(JournalCopy::new(place, batch));
            }
            Record::Copied(place, meta) => {
                let batch = entry.batch.expect("the record has messages");
                let same = self.copied.get(batch.frames()).filter(|it| it.meta == meta).cloned();
                let batch = same.unwrap_or_else(|| {
                    let batch = Arc::new(batch.detached());
                    self.copied.insert(batch.frames().clone(), batch.clone());
                    batch
                });
                self.logs.entry(place.log).or_default().copies.push(JournalCopy::new(place, batch));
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
                seen.insert(&seen_ids, capacity, true);
                seen.expire(self.enqueued_ms);
            }
            Record::SeenPart(queue, part) => self.seen.entry(queue).or_default().replay_part(part),
            Record::Synced { .. }
            | Record::Checkpointed
            | Record::EpochsRetired
            | Record::Shared
            | Record::Referenced(..)
            | Record::SharingState { .. }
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

        // An extent that the journals cover may have been emptied, and its file removed.
        let mut uncopied = state.live.clone();
        copies.iter().for_each(|copy| uncopied.remove(copy.seqs()));
        extents.retain(|extent| uncopied.overlaps(extent.seqs.clone()));

        let mut unlocated = state.live.clone();
        extents.iter().for_each(|extent| unlocated.remove(extent.seqs.clone()));
        let mut parts = Vec::new();
        for copy in copies.into_iter().rev() {
            let found = unlocated.within(copy.seqs());
            parts.extend(found.map(|(seqs, ())| LivePart { copy: copy.clone(), seqs }));
            unlocated.remove(copy.seqs());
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
        Ok(RecoveredLog { state, extents, parts })
    }
}
