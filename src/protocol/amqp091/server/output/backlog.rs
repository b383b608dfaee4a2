//! Encoded output that the socket has not yet taken.

use std::collections::VecDeque;
use std::io::IoSlice;

use bytes::{Buf, Bytes};

/// How many buffers one write is given.
pub(super) const SLICES_MAX: usize = 128;

/// A socket that never blocks.
pub trait Socket {
    /// Returns how many bytes it took, or `None` if it is broken. If it took only some, the
    /// connection must be flushed again once the socket can take more.
    fn write(&mut self, slices: &[IoSlice]) -> Option<usize>;

    /// The memory that it takes itself, as with TLS.
    fn held_bytes(&self) -> usize {
        0
    }
}

struct Buffer {
    bytes: Bytes,
    /// Whether it is a part of a large message.
    is_leased: bool,
}

#[derive(Default)]
pub(super) struct Backlog {
    buffers: VecDeque<Buffer>,
    /// The size of those that are leased.
    leased_bytes: usize,
    /// Counted from the start of the connection: all that was encoded, and what the socket took.
    encoded_bytes: u64,
    written_bytes: u64,
    /// From then on, output is discarded.
    is_broken: bool,
}

impl Backlog {
    pub(super) fn is_empty(&self) -> bool {
        self.buffers.is_empty()
    }

    pub(super) fn is_broken(&self) -> bool {
        self.is_broken
    }

    pub(super) fn encoded_bytes(&self) -> u64 {
        self.encoded_bytes
    }

    pub(super) fn written_bytes(&self) -> u64 {
        self.written_bytes
    }

    pub(super) fn unwritten_bytes(&self) -> usize {
        if self.is_broken { 0 } else { (self.encoded_bytes - self.written_bytes) as usize }
    }

    /// Counts new output, and writes it unless other output is ahead. Returns how many of its bytes
    /// are dealt with. The rest must be given to [`Backlog::keep`].
    #[inline]
    pub(super) fn offer(
        &mut self,
        slices: &[IoSlice],
        bytes: usize,
        socket: &mut impl Socket,
    ) -> usize {
        self.encoded_bytes += bytes as u64;
        let taken = if self.is_empty() && !self.is_broken { socket.write(slices) } else { Some(0) };
        self.note(taken);
        taken.filter(|_| !self.is_broken).unwrap_or(bytes)
    }

    pub(super) fn keep(&mut self, bytes: Bytes, is_leased: bool) {
        self.leased_bytes += if is_leased { bytes.len() } else { 0 };
        self.buffers.push_back(Buffer { bytes, is_leased });
    }

    pub(super) fn leased_bytes(&self) -> usize {
        self.leased_bytes
    }

    fn note(&mut self, taken: Option<usize>) {
        match taken {
            Some(taken) => self.written_bytes += taken as u64,
            None => (self.is_broken, self.buffers, self.leased_bytes) = (true, VecDeque::new(), 0),
        }
    }

    pub(super) fn write(&mut self, socket: &mut impl Socket) {
        while !self.buffers.is_empty() {
            let slices: Vec<_> =
                self.buffers.iter().take(SLICES_MAX).map(|it| IoSlice::new(&it.bytes)).collect();
            let (offered, taken) = (slices.iter().map(|it| it.len()).sum(), socket.write(&slices));
            self.note(taken);
            let mut taken = taken.unwrap_or(0);
            let is_full = taken < offered;
            while taken > 0 {
                let first =
                    self.buffers.front_mut().expect("the socket took no more than there was");
                let bytes = taken.min(first.bytes.len());
                first.bytes.advance(bytes);
                self.leased_bytes -= if first.is_leased { bytes } else { 0 };
                self.buffers.pop_front_if(|first| first.bytes.is_empty());
                taken -= bytes;
            }
            if is_full && !self.is_broken {
                return;
            }
        }
        self.buffers.shrink_to(0);
    }
}
