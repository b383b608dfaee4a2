//! Records that are being gathered for one write.

use bytes::Bytes;

use super::disk::{DiskOp, FileName};
use super::framing::Salt;
use super::record::Record;
use crate::base::limits::KIB;
use crate::message::Batch;

/// Frames of at least this size become a part of the write as they are. Smaller ones are copied.
const UNCOPIED_BYTES: usize = 16 * KIB;
/// Copies are gathered in parts of about this size, as a vector that grows copies all that it has.
const PART_BYTES: usize = 128 * KIB;

#[derive(Default)]
pub(super) struct WriteBuffer {
    salt: Salt,
    parts: Vec<Bytes>,
    parts_bytes: usize,
    /// What follows the parts.
    tail: Vec<u8>,
}

impl WriteBuffer {
    pub(super) fn salted(salt: Salt) -> Self {
        Self { salt, ..Self::default() }
    }

    pub(super) fn len(&self) -> usize {
        self.parts_bytes + self.tail.len()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub(super) fn push(&mut self, record: &Record, batch: Option<&Batch>) {
        let frames = batch.map(Batch::frames);
        self.salt.write_before(record, frames.map_or(&[], |it| it), &mut self.tail);
        match frames {
            Some(frames) if frames.len() >= UNCOPIED_BYTES => {
                self.end_part();
                self.parts_bytes += frames.len();
                self.parts.push(frames.clone());
            }
            Some(frames) => self.tail.extend_from_slice(frames),
            None => {}
        }
        if self.tail.len() >= PART_BYTES {
            self.end_part();
        }
    }

    fn end_part(&mut self) {
        if !self.tail.is_empty() {
            self.parts_bytes += self.tail.len();
            self.parts.push(std::mem::take(&mut self.tail).into());
        }
    }

    pub(super) fn parts(&mut self) -> &[Bytes] {
        self.end_part();
        &self.parts
    }

    /// The operation that writes the buffer at `offset`.
    pub(super) fn write(&mut self, file: FileName, offset: u64) -> DiskOp {
        DiskOp::Write { file, offset, parts: self.parts().into() }
    }
}
