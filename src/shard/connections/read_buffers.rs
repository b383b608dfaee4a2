//! The buffers that a shard reads into. Batches may go on pointing into one, and it is used again
//! when the last of them has gone.

use std::collections::VecDeque;
use std::io;

use bytes::{Bytes, BytesMut};

use crate::base::limits::SOCKET_BATCH_BYTES;
use crate::base::settings::Budget;
use crate::command::batcher::Input;

/// Beyond this many, buffers that are in use are left to whoever uses them.
const KEPT_BUFFERS: usize = 16;
/// The same under a limit so low that reads are cut short.
const FEW_BUFFERS: usize = 3;

#[derive(Default)]
pub(super) struct ReadBuffers {
    /// The one used last is at the back, and the likeliest to be in the processor's cache.
    buffers: VecDeque<Bytes>,
    was_used: bool,
}

impl ReadBuffers {
    /// `kept`, followed by the bytes that `read` yields.
    pub(super) fn fill(
        &mut self,
        kept: &[u8],
        limit_bytes: usize,
        budget: &Budget,
        read: impl FnOnce(&mut [u8]) -> io::Result<usize>,
    ) -> io::Result<Input> {
        self.was_used = true;
        // A whole read, behind the part of a message that the last one left. For a longer part it is
        // rounded up, so that the buffer does for the next reads too.
        let usual_bytes = budget.read_bytes / 4 * 5;
        let needed_bytes = (kept.len() + budget.read_bytes / 8).next_multiple_of(usual_bytes);
        let free = self.buffers.iter().rposition(|it| it.is_unique() && it.len() >= needed_bytes);
        let free = free.and_then(|index| self.buffers.remove(index)?.try_into_mut().ok());
        let mut buffer = free.unwrap_or_else(|| BytesMut::zeroed(needed_bytes));
        let end = buffer.len().min(kept.len() + limit_bytes);
        let outcome = read(&mut buffer[kept.len()..end]);
        if outcome.is_ok() {
            buffer[..kept.len()].copy_from_slice(kept);
        }
        let buffer = buffer.freeze();
        let input = outcome.map(|count| Input {
            bytes: buffer.slice(..kept.len() + count),
            pinned_bytes: buffer.len(),
        });
        let is_ample = budget.read_bytes == SOCKET_BATCH_BYTES;
        if self.buffers.len() == if is_ample { KEPT_BUFFERS } else { FEW_BUFFERS } {
            self.buffers.pop_front();
        }
        self.buffers.push_back(buffer);
        input
    }

    /// Lets go of all but one, if none has been used since the last call.
    pub(super) fn trim(&mut self) {
        if !std::mem::take(&mut self.was_used) {
            self.buffers.drain(..self.buffers.len().saturating_sub(1));
        }
    }
}
