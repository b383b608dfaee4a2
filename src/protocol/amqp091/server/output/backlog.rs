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
}

#[derive(Default)]
pub(super) struct Backlog {
    buffers: VecDeque<Bytes>,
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

    pub(super) fn keep(&mut self, bytes: Bytes) {
        self.buffers.push_back(bytes);
    }

    fn note(&mut self, taken: Option<usize>) {
        match taken {
            Some(taken) => self.written_bytes += taken as u64,
            None => (self.is_broken, self.buffers) = (true, VecDeque::new()),
        }
    }

    pub(super) fn write(&mut self, socket: &mut impl Socket) {
        while !self.buffers.is_empty() {
            let slices: Vec<_> =
                self.buffers.iter().take(SLICES_MAX).map(|it| IoSlice::new(it)).collect();
            let (offered, taken) = (slices.iter().map(|it| it.len()).sum(), socket.write(&slices));
            self.note(taken);
            let mut taken = taken.unwrap_or(0);
            let is_full = taken < offered;
            while let Some(whole) = self.buffers.pop_front_if(|first| first.len() <= taken) {
                taken -= whole.len();
            }
            if let (Some(first), true) = (self.buffers.front_mut(), is_full) {
                return first.advance(taken);
            }
        }
        self.buffers.shrink_to(0);
    }
}
