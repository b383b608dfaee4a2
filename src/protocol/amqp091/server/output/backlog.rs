//! Encoded output that the socket has not yet taken.

use std::collections::VecDeque;
use std::io::IoSlice;

use bytes::{Buf, Bytes};

use super::body_frames::BodyFrames;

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

    /// How much it keeps that the client has yet to take. It falls long before a full socket takes
    /// more. To ask costs a system call.
    fn queued_bytes(&self) -> usize {
        0
    }
}

enum Unwritten {
    Encoded(Bytes),
    Body(Box<BodyFrames>),
}

impl Unwritten {
    fn len(&self) -> usize {
        match self {
            Self::Encoded(bytes) => bytes.len(),
            Self::Body(frames) => frames.unwritten_bytes(),
        }
    }

    fn advance(&mut self, count: usize) {
        match self {
            Self::Encoded(bytes) => bytes.advance(count),
            Self::Body(frames) => frames.advance(count),
        }
    }
}

struct Buffer {
    bytes: Unwritten,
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
        self.push(Unwritten::Encoded(bytes), is_leased);
    }

    /// Counts a body as new output, and writes what it can of it unless other output is ahead.
    pub(super) fn add_body(&mut self, body: BodyFrames, is_leased: bool, socket: &mut impl Socket) {
        self.encoded_bytes += body.unwritten_bytes() as u64;
        if !self.is_broken {
            self.push(Unwritten::Body(body.into()), is_leased);
            if self.buffers.len() == 1 {
                self.write(socket);
            }
        }
    }

    /// What the next write is given.
    fn slices(&self) -> Vec<IoSlice<'_>> {
        let mut slices = Vec::with_capacity(SLICES_MAX.min(self.buffers.len()));
        for buffer in &self.buffers {
            match (&buffer.bytes, SLICES_MAX - slices.len()) {
                (_, 0) => break,
                (Unwritten::Encoded(bytes), _) => slices.push(IoSlice::new(bytes)),
                (Unwritten::Body(frames), room) => {
                    slices.extend(frames.slices().take(room).map(IoSlice::new))
                }
            }
        }
        slices
    }

    fn push(&mut self, bytes: Unwritten, is_leased: bool) {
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
            let slices = self.slices();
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
                self.buffers.pop_front_if(|first| first.bytes.len() == 0);
                taken -= bytes;
            }
            if is_full && !self.is_broken {
                return;
            }
        }
        self.buffers.shrink_to(0);
    }
}
