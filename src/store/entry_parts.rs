//! Messages that a journal has only once, in the Raft entry that brought them.
//!
//! A checkpoint begins each journal file with all entries that are not applied. So when an entry is
//! applied, the present file has it, and the record that enqueues its messages just points there.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::framing::DecodedRecord;
use super::record::Record;
use crate::base::ids::GroupId;
use crate::base::raft_log::RaftLog;
use crate::message::Batch;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct EntryPart {
    pub group: GroupId,
    pub index: u64,
    /// Where the frames begin, counted from the end, as only Raft knows what an entry begins with.
    pub from_end_bytes: usize,
    pub frame_bytes: usize,
}

/// The entries that the rest of one journal file may point to.
#[derive(Default)]
pub(super) struct Entries(BTreeMap<GroupId, RaftLog>);

impl Entries {
    /// Takes the file's next record. One that points to an entry comes back as an `Enqueued`.
    pub(super) fn resolve(
        &mut self,
        decoded: DecodedRecord,
    ) -> Result<DecodedRecord, &'static str> {
        match decoded.record {
            Record::RaftWrite(group, ref write) => {
                self.0.entry(group).or_default().apply(write.clone())
            }
            Record::RaftLog(group, ref log) => _ = self.0.insert(group, log.clone()),
            Record::EnqueuedFromEntry(place, meta, part) => {
                let entry = self.0.get(&part.group).and_then(|log| log.entry(part.index));
                let batch = entry.and_then(|entry| {
                    let frames = entry[entry.len().checked_sub(part.from_end_bytes)?..]
                        .get(..part.frame_bytes)?;
                    Batch::parse(entry.slice_ref(frames), meta).filter(Batch::is_well_formed)
                });
                let batch = Some(batch.ok_or("a record points to messages that are not there")?);
                return Ok(DecodedRecord {
                    record: Record::Enqueued(place, meta),
                    batch,
                    ..decoded
                });
            }
            _ => {}
        }
        Ok(decoded)
    }
}
