//! Reading a file's records past any damage.

use std::ops::Range;

use bytes::Bytes;

use crate::message::{Batch, frame};
use crate::store::disk::{Damage, FileName};
use crate::store::framing::{DecodedRecord, HEAD_BYTES, Salt};
use crate::store::record::Record;

pub(super) enum FilePart {
    /// A record and its offset.
    Sound(usize, Box<DecodedRecord>),
    Gap(Gap),
}

/// Bytes that are no sound record.
pub(super) struct Gap {
    pub damage: Damage,
    pub bytes: Bytes,
}

impl Gap {
    pub(super) fn offsets(&self) -> Range<u64> {
        self.damage.offset..self.damage.offset + self.bytes.len() as u64
    }

    /// The one record that it seems to have been, and how many messages that had. No checksum
    /// backs this guess, so it serves to name what was lost and never to keep anything.
    pub(super) fn guess(&self) -> Option<(Record, u64)> {
        let (record, frames) = Record::decode(self.bytes.get(HEAD_BYTES..)?)?;
        let count = match (&record, record.meta()) {
            _ if !record.is_valid() => return None,
            (_, Some(meta)) => Batch::parse(self.bytes.slice_ref(frames), meta)?.count().into(),
            _ if !frames.is_empty() => return None,
            (Record::Referenced(_, reference), _) => reference.count.into(),
            _ => 0,
        };
        Some((record, count))
    }
}

pub(super) fn file_parts(file: FileName, salt: Salt, bytes: &Bytes) -> Vec<FilePart> {
    let (mut file_parts, mut at) = (Vec::new(), 0);
    while at < bytes.len() {
        let start = at;
        file_parts.push(match salt.read(bytes, start) {
            Ok(entry) => {
                at = entry.end;
                FilePart::Sound(start, entry.into())
            }
            Err(cause) => {
                at = salt.declared_end(bytes, start).map_or_else(
                    || resume_after(file, salt, bytes, start),
                    |end| end.min(bytes.len()),
                );
                let damage = Damage { file, offset: start as u64, cause };
                FilePart::Gap(Gap { damage, bytes: bytes.slice(start..at) })
            }
        });
    }
    file_parts
}

/// Where records go on after a broken head. The body of a message may be a copy of a journal or
/// a segment, whose records show themselves by a foreign sync marker or by the frame's end behind
/// them.
fn resume_after(file: FileName, salt: Salt, bytes: &Bytes, mut offset: usize) -> usize {
    while let Some((start, _)) = salt.find_after(bytes, offset) {
        let (mut at, mut is_foreign) = (start, false);
        while let Ok(entry) = salt.read(bytes, at) {
            if entry.is_sync_marker(file, at) {
                return if is_foreign { at } else { start };
            }
            is_foreign |= matches!(entry.record, Record::Synced { .. });
            at = entry.end;
        }
        let ends_a_body =
            bytes.get(at) == Some(&frame::END) && salt.declared_end(bytes, at).is_none();
        if !is_foreign && !ends_a_body {
            return start;
        }
        offset = at - 1;
    }
    bytes.len()
}
