//! Folding journal records into what each log holds.

use std::collections::BTreeMap;

use super::cache::parts_within;
use super::disk::Damage;
use super::record::{Attempts, Entry, Ledger, LogKey, Place, Record, Stamp};
use super::recovery::JournalFile;
use super::seen::Seen;
use super::shelf::Extent;
use crate::ids::QueueId;
use crate::message::Run;
use crate::ranges::Ranges;

#[derive(Default)]
pub(super) struct Replay {
    pub logs: BTreeMap<LogKey, History>,
    pub seen: BTreeMap<QueueId, Seen>,
}

#[derive(Default)]
pub(super) struct History {
    pub ledger: Ledger,
    pub extents: Vec<Extent>,
    /// Every run that the journals hold for the log, settled or not.
    pub copies: Vec<(Place, Run)>,
}

/// Each live message is in exactly one of `extents` and `runs`.
pub(super) struct RecoveredLog {
    pub ledger: Ledger,
    pub extents: Vec<Extent>,
    pub runs: Vec<(u64, Stamp, Run)>,
}

impl Replay {
    pub(super) fn apply_file(&mut self, journal: JournalFile) -> Result<(), Damage> {
        let (mut last_run, mut offset) = (None, 0);
        for entry in journal.entries {
            let end = entry.end as u64;
            self.apply(entry, &mut last_run).map_err(|cause| Damage {
                file: journal.name,
                offset,
                cause,
            })?;
            offset = end;
        }
        Ok(())
    }

    /// `last_run` is that of the file's last `Enqueued` record.
    pub(super) fn apply(
        &mut self,
        entry: Entry,
        last_run: &mut Option<Run>,
    ) -> Result<(), &'static str> {
        if let Record::Enqueued(..) = entry.record {
            last_run.clone_from(&entry.run);
        }
        match entry.record {
            Record::Enqueued(place, _) | Record::EnqueuedAgain(place) => {
                let run = last_run.clone().ok_or("a record repeats messages that are not there")?;
                let history = self.logs.entry(place.log).or_default();
                history.ledger.add(place.seq, &run);
                history.copies.push((place, run));
            }
            Record::Copied(place, _) => {
                let copies = &mut self.logs.entry(place.log).or_default().copies;
                copies.extend(entry.run.map(|run| (place, run)));
            }
            Record::Settled { log, seqs, body_bytes } => {
                let ledger = &mut self.logs.entry(log).or_default().ledger;
                ledger.next_seq = ledger.next_seq.max(seqs.end);
                ledger.settle(seqs, body_bytes);
            }
            Record::Returned { log, seqs, attempts } => {
                self.logs.entry(log).or_default().ledger.attempts.set(seqs, attempts);
            }
            Record::Died { log, seqs, reason } => {
                self.logs.entry(log).or_default().ledger.dead.set(seqs, reason);
            }
            Record::Ttls { log, ttls } => self.logs.entry(log).or_default().ledger.ttls = ttls,
            Record::State { log, ledger, extents } => {
                let history = self.logs.entry(log).or_default();
                // They are said again next, but a crash may have cut that off.
                let dead = history.ledger.dead.among(&ledger.live);
                let ttls = std::mem::take(&mut history.ledger.ttls);
                (history.ledger, history.extents) = (Ledger { dead, ttls, ..ledger }, extents);
            }
            Record::Seen { queue, capacity, sightings } => {
                let seen = self.seen.entry(queue).or_default();
                seen.capacity = capacity;
                sightings.into_iter().for_each(|sighting| seen.insert(sighting, true));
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
    /// Finds each live message a home, or fails with the first that has none.
    pub(super) fn resolve(self, stopped_cleanly: bool) -> Result<RecoveredLog, u64> {
        let Self { mut ledger, mut extents, copies } = self;
        let seqs = |(place, run): &(Place, Run)| place.seq..place.seq + u64::from(run.count());

        // An extent that the journals cover may have been emptied, and its file removed.
        let mut uncopied = ledger.live.clone();
        copies.iter().for_each(|copy| uncopied.remove(seqs(copy)));
        extents.retain(|extent| uncopied.overlaps(extent.seqs.clone()));

        let mut homeless = ledger.live.clone();
        extents.iter().for_each(|extent| homeless.remove(extent.seqs.clone()));
        let mut runs = Vec::new();
        for copy in copies.into_iter().rev() {
            let (covered, (place, run)) = (seqs(&copy), copy);
            let parts = parts_within(place.seq, run, &homeless);
            runs.extend(parts.map(|(seq, part)| (seq, place.stamp, part.detached())));
            homeless.remove(covered);
        }
        if let Some(missing) = homeless.first() {
            return Err(missing.start);
        }

        // Deliveries are not journalled, so after a crash any message may have had one.
        if !stopped_cleanly {
            let mut attempts = Ranges::default();
            ledger.live.iter().for_each(|(seqs, ())| attempts.set(seqs, Attempts::default()));
            ledger.attempts.iter().for_each(|(seqs, counted)| attempts.set(seqs, counted));
            ledger.attempts = attempts;
        }
        Ok(RecoveredLog { ledger, extents, runs })
    }
}
