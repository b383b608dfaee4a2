//! Replaying damaged journals. A message is dropped only if a sound record says that it was
//! settled, so what is lost of the bookkeeping brings repeats, not losses.

use std::collections::BTreeMap;

use super::Findings;
use super::inventory::{ALL_SEQS, Inventory};
use super::records::{FilePart, Gap, file_parts};
use crate::base::ids::QueueId;
use crate::base::ranges::Ranges;
use crate::message::Batch;
use crate::store::entry_parts::Entries;
use crate::store::folder::Folder;
use crate::store::framing::DecodedRecord;
use crate::store::journal_file::JournalFile;
use crate::store::places::Places;
use crate::store::record::{BatchPosition, LogKey, Record, Stamp};
use crate::store::recovery::{Placement, RecoveryError, may_be_torn, missing_parts, read_journals};
use crate::store::replay::{JournalBatches, Replay};

/// No record with a message in it is smaller.
const ENQUEUED_MIN_BYTES: usize = 56;

/// What the sound records prove about a log, beside what [`Replay`] makes of them.
#[derive(Default)]
struct Evidence {
    settled: Ranges,
    /// From this message on, all that became of the log is on record.
    known_from: Option<u64>,
}

/// The messages that an `EnqueuedAgain` would repeat.
enum LastBatch {
    Sound(Batch),
    /// The batch is lost, and had at least this many messages.
    Lost(u64),
}

#[derive(Default)]
pub(super) struct Salvage {
    replay: Replay,
    evidence: BTreeMap<LogKey, Evidence>,
    /// Every batch that the journals hold for a log, settled or not.
    copies: BTreeMap<LogKey, Vec<(u64, Stamp, Batch)>>,
    /// Whether damage may have taken `State` records. If not, a log without a `State` is younger
    /// than the last checkpoint, and wholly on record.
    may_lack_states: bool,
}

impl Salvage {
    pub(super) fn run(
        folder: &mut impl Folder,
        placement: impl Fn(QueueId) -> Placement,
        findings: &mut Findings,
    ) -> Result<(), RecoveryError> {
        let mut journals = read_journals(folder, &findings.files)?;
        let (mut entries, mut gaps) = (Vec::new(), Vec::new());
        for index in 0..journals.len() {
            let is_last = may_be_torn(&journals, index);
            let (sound, unsound) = reread(folder, &mut journals[index], is_last)?;
            entries.push(sound);
            gaps.push(unsound);
        }
        // A gap may have been the seal, or the record that made the file before needless.
        let is_explained = |name: crate::store::FileName| {
            let mut damaged = gaps.iter().flatten().map(|gap| gap.damage.file);
            damaged.any(|file| {
                file == name || file == name.next() && !findings.files.contains_key(&name)
            })
        };
        let missing: Vec<_> =
            missing_parts(&journals).into_iter().filter(|it| !is_explained(it.file)).collect();
        findings.has_unknown_loss = !missing.is_empty();
        let mut this = Self { may_lack_states: !missing.is_empty(), ..Self::default() };
        missing.into_iter().for_each(|damage| findings.note(damage, 0));

        for ((journal, entries), gaps) in journals.into_iter().zip(entries).zip(gaps) {
            let states_end = states_end(&journal);
            this.may_lack_states |= gaps.iter().any(|gap| gap.damage.offset < states_end);
            let (mut entries, mut last) = (entries.into_iter().peekable(), LastBatch::Lost(1));
            for gap in gaps {
                while let Some(entry) = entries.next_if(|it| it.end as u64 <= gap.damage.offset) {
                    this.apply(entry, &mut last);
                }
                findings.has_unknown_loss |= !this.guess_gap(&gap, &mut last, &placement);
                findings.note(gap.damage, gap.bytes.len() as u64);
            }
            entries.for_each(|entry| this.apply(entry, &mut last));
        }
        this.close(placement, findings)
    }

    fn apply(&mut self, entry: DecodedRecord, last: &mut LastBatch) {
        match entry.record {
            Record::Enqueued(place, _) | Record::EnqueuedAgain(place) => {
                self.evidence.entry(place.log).or_default().known_from.get_or_insert(place.seq);
                if let (&LastBatch::Lost(count), None) = (&*last, &entry.batch) {
                    return self.note_lost(place, count);
                }
            }
            Record::Settled { log, ref seqs, .. } => {
                self.evidence.entry(log).or_default().settled.insert(seqs.clone());
            }
            Record::State { log, ref state, .. } => {
                let mut settled = Ranges::default();
                settled.insert(0..state.next_seq);
                state.live.iter().for_each(|(seqs, ())| settled.remove(seqs));
                self.evidence.insert(log, Evidence { settled, known_from: Some(0) });
            }
            _ => {}
        }
        let last_enqueued = match last {
            LastBatch::Sound(batch) => Some(batch.clone()),
            LastBatch::Lost(_) => None,
        };
        let mut batches = JournalBatches { last_enqueued };
        let messages = batches.of(&entry).expect("a repeat of lost messages does not come here");
        self.replay.apply(entry.record, messages.as_ref());
        if let Some((place, batch)) = messages {
            self.copies.entry(place.log).or_default().push((place.seq, place.stamp, batch));
        }
        if let Some(batch) = batches.last_enqueued {
            *last = LastBatch::Sound(batch);
        }
    }

    fn note_lost(&mut self, place: BatchPosition, count: u64) {
        self.evidence.entry(place.log).or_default().known_from.get_or_insert(place.seq);
        let state = &mut self.replay.logs.entry(place.log).or_default().state;
        state.next_seq = state.next_seq.max(place.seq + count);
    }

    /// Takes note of what a gap seems to have held. Returns whether that could be told.
    fn guess_gap(
        &mut self,
        gap: &Gap,
        last: &mut LastBatch,
        placement: impl Fn(QueueId) -> Placement,
    ) -> bool {
        let repeated_count = match last {
            LastBatch::Sound(batch) => batch.count().into(),
            LastBatch::Lost(count) => *count,
        };
        let (places, count) = match gap.guess() {
            Some((Record::Enqueued(place, _), count)) => {
                *last = LastBatch::Lost(count);
                (Places::new(place), count)
            }
            Some((Record::EnqueuedAgain(place), _)) => (Places::new(place), repeated_count),
            Some((Record::EnqueuedWidely(places), _)) => (places, repeated_count),
            Some(_) => return true,
            None => {
                if gap.bytes.len() >= ENQUEUED_MIN_BYTES {
                    *last = LastBatch::Lost(1);
                }
                return false;
            }
        };
        let mut all_fit = true;
        for place in places.iter() {
            // The place itself may be what is damaged, unless it continues its log.
            let next_seq = self.replay.logs.get(&place.log).map_or(0, |it| it.state.next_seq);
            let fits = place.seq == next_seq
                && place.log.lane.is_durable()
                && matches!(placement(place.log.queue), Placement::On(_));
            if fits {
                self.note_lost(place, count);
            }
            all_fit &= fits;
        }
        all_fit
    }

    fn close(
        mut self,
        placement: impl Fn(QueueId) -> Placement,
        findings: &mut Findings,
    ) -> Result<(), RecoveryError> {
        for (key, history) in self.replay.logs {
            match placement(key.queue) {
                Placement::On(_) if key.lane.is_durable() => {}
                Placement::On(_) | Placement::Deleted => continue,
                Placement::NeverDeclared => return Err(RecoveryError::StaleCatalog(key.queue)),
            }
            let Evidence { settled, known_from } = self.evidence.remove(&key).unwrap_or_default();
            let known_from = if self.may_lack_states { known_from } else { Some(0) };
            let mut wanted = Ranges::default();
            wanted.insert(ALL_SEQS);
            settled.iter().for_each(|(seqs, ())| wanted.remove(seqs));
            let next_seq = history.state.next_seq;
            let copies = self.copies.remove(&key).into_iter().flatten().rev();
            let mut inventory = Inventory::new(history.state, wanted, history.extents, copies);
            inventory.expected.insert(known_from.unwrap_or(next_seq)..next_seq);
            inventory.is_rebuilt = known_from != Some(0);
            findings.inventories.insert(key, inventory);
        }
        findings.seen = self.replay.seen.into_iter().collect();
        findings.seen.retain(|&(queue, _)| matches!(placement(queue), Placement::On(_)));
        Ok(())
    }
}

/// The offset after which a journal has no `State` record. A folder's first files have none.
fn states_end(journal: &JournalFile) -> u64 {
    if (journal.name.epoch, journal.name.number) == (1, 0) {
        return 0;
    }
    journal.checkpoint_end.unwrap_or(u64::MAX)
}

/// All the sound records short of a torn tail, which `journal` is told, and the gaps among them.
fn reread(
    folder: &mut impl Folder,
    journal: &mut JournalFile,
    may_be_torn: bool,
) -> std::io::Result<(Vec<DecodedRecord>, Vec<Gap>)> {
    let JournalFile { name, salt, .. } = *journal;
    let file_parts = file_parts(name, salt, &folder.read(name)?);
    let is_sync_marker =
        |it: &FilePart| matches!(it, FilePart::Sound(at, entry) if entry.is_sync_marker(name, *at));
    let last_write = file_parts.iter().rposition(is_sync_marker).unwrap_or(0);
    let (mut entries, mut gaps, mut raft_entries) = (Vec::new(), Vec::new(), Entries::default());
    *journal = JournalFile::empty(name, salt);
    for (index, part) in file_parts.into_iter().enumerate() {
        match part {
            _ if journal.is_sealed => break,
            FilePart::Sound(_, entry) => {
                journal.note(&entry.record, entry.end);
                // A record can only point to nothing behind a gap, which is reported.
                entries.extend(
                    raft_entries.resolve(*entry).into_iter().flat_map(DecodedRecord::expanded),
                );
            }
            FilePart::Gap(gap)
                if (may_be_torn || journal.may_end())
                    && index >= last_write
                    && !salt.is_whole(&gap.bytes, 0) =>
            {
                break;
            }
            FilePart::Gap(gap) => gaps.push(gap),
        }
    }
    Ok((entries, gaps))
}
