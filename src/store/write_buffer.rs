//! Records that are being gathered for one write.

use bytes::Bytes;

use super::disk::{DiskOp, FileName};
use super::record::Record;
use crate::base::limits::KIB;
use crate::message::Batch;

/// Frames of at least this size are written without a copy. Smaller ones are copied into parts of
/// about this size. So neither a large message nor a large batch is ever held twice.
const PART_BYTES: usize = 512 * KIB;

#[derive(Default)]
pub(super) struct WriteBuffer {
    parts: Vec<Bytes>,
    parts_bytes: usize,
    /// What follows the parts.
    tail: Vec<u8>,
}

impl WriteBuffer {
    pub(super) fn len(&self) -> usize {
        self.parts_bytes + self.tail.len()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Makes room for a whole part of such batches, if they are large. Growing step by step would
    /// copy half of their bytes a second time.
    pub(super) fn expect_more_like(&mut self, batch: &Batch) {
        let bytes = batch.frames().len();
        if (PART_BYTES / 16..PART_BYTES).contains(&bytes) && self.tail.capacity() < PART_BYTES {
            self.tail.reserve_exact(PART_BYTES + PART_BYTES / 2 + 16 * KIB - self.tail.len());
        }
    }

    pub(super) fn push(&mut self, record: &Record, batch: Option<&Batch>) {
        let frames = batch.map(Batch::frames);
        record.write_before(frames.map_or(&[], |it| it), &mut self.tail);
        match frames {
            Some(frames) if frames.len() >= PART_BYTES => {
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

    /// The operations that write the buffer at `offset`.
    pub(super) fn writes(&mut self, file: FileName, mut offset: u64) -> Vec<DiskOp> {
        self.end_part();
        let write = |bytes: &Bytes| {
            offset += bytes.len() as u64;
            DiskOp::Write { file, offset: offset - bytes.len() as u64, bytes: bytes.clone() }
        };
        self.parts.iter().map(write).collect()
    }
}
