//! One client's socket, with or without TLS. glommio's streams call `send` at once, and use the
//! ring only to wait for room, so an idle connection ties up no buffer.

use std::io::{self, IoSlice};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::pin::Pin;
use std::task::{Context, Poll, Waker};

use futures_lite::AsyncWrite;
use glommio::net::{AcceptedTcpStream, TcpStream};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{RecvFlags, SendFlags, recv, send};

use super::wakeups::WakeSource;
use crate::tls::{RECORD_BYTES, ServerSession};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Writing {
    Open,
    /// The kernel's send buffer is full, until the socket's [`WakeSource::Writable`] is woken.
    Full,
    /// Full, and the client has shut down its own side. Most kernels then end the ring's wait for
    /// room at once, every time, so the socket is checked in each tick instead.
    HalfClosed,
    /// A write has failed. What the client had sent before that is still read.
    Broken,
}

pub(super) struct Socket {
    stream: TcpStream,
    tls: Option<Box<ServerSession>>,
    writable: Waker,
    writing: Writing,
}

/// A socket on its way from one shard to another, which belongs to no executor.
pub(super) struct DetachedSocket {
    stream: AcceptedTcpStream,
    tls: Option<Box<ServerSession>>,
}

impl Socket {
    pub(super) fn new(
        slot: u32,
        stream: std::net::TcpStream,
        tls: Option<Box<ServerSession>>,
    ) -> Self {
        Self::bound(slot, socket2::Socket::from(stream).into(), tls)
    }

    pub(super) fn attach(slot: u32, DetachedSocket { stream, tls }: DetachedSocket) -> Self {
        Self::bound(slot, stream.bind_to_executor(), tls)
    }

    fn bound(slot: u32, stream: TcpStream, tls: Option<Box<ServerSession>>) -> Self {
        Self { stream, tls, writable: WakeSource::Writable(slot).waker(), writing: Writing::Open }
    }

    pub(super) fn detach(self) -> DetachedSocket {
        DetachedSocket { stream: self.stream.into_accepted(), tls: self.tls }
    }

    pub(super) fn close(mut self) {
        if let Some(tls) = self.tls.as_mut().filter(|_| self.writing != Writing::Broken) {
            let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
            tls.close(|wire| Ok(send(fd(&self.stream), wire, flags)?));
        }
    }

    pub(super) fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let receive = |bytes: &mut [u8]| Ok(recv(fd(&self.stream), bytes, RecvFlags::DONTWAIT)?.0);
        match &mut self.tls {
            Some(tls) => tls.read(buffer, receive),
            None => receive(buffer),
        }
    }

    pub(super) fn held_bytes(&self) -> usize {
        self.tls.as_ref().map_or(0, |tls| tls.held_bytes())
    }

    /// What the kernel keeps that the client has yet to take.
    pub(super) fn queued_bytes(&self) -> usize {
        SendBuffer::of(self.stream.as_raw_fd()).map_or(0, |it| it.queued_bytes)
    }

    /// Whether TLS keeps many records that the kernel seemed to have room for, and did not take.
    pub(super) fn keeps_batch(&self) -> bool {
        self.tls.as_ref().is_some_and(|tls| tls.keeps_batch())
    }

    /// Whether TLS has buffered input, which epoll cannot report.
    pub(super) fn holds_input(&self) -> bool {
        self.tls.as_ref().is_some_and(|tls| tls.has_unread())
    }

    /// Returns how many bytes the socket took, or `None` if it is broken. If it took less than
    /// all, it is full. TLS seals one record at a time unless it `may_batch`.
    pub(super) fn write(&mut self, slices: &[IoSlice], may_batch: bool) -> Option<usize> {
        let total = slices.iter().map(|slice| slice.len()).sum();
        let (mut stream, cx) =
            (Pin::new(&mut self.stream), &mut Context::from_waker(&self.writable));
        let outcome = match (&mut self.tls, slices) {
            _ if self.writing == Writing::Broken => return None,
            (None, [only]) => without_waiting(stream.poll_write(cx, only)),
            (None, _) => without_waiting(stream.poll_write_vectored(cx, slices)),
            (Some(tls), _) => {
                let fd = stream.as_raw_fd();
                let max_bytes = if may_batch { usize::MAX } else { RECORD_BYTES };
                let room_bytes =
                    || SendBuffer::of(fd).map_or(max_bytes, |it| it.room_bytes().min(max_bytes));
                tls.write_within(slices, room_bytes, |wire| {
                    without_waiting(stream.as_mut().poll_write(cx, wire))
                })
            }
        };
        match outcome {
            Ok(taken) => {
                // The reactor watches a socket only after a write that would block, so ask for
                // another.
                if taken < total {
                    self.writing = Writing::Full;
                    self.writable.wake_by_ref();
                }
                Some(taken)
            }
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                self.writing = Writing::Full;
                Some(0)
            }
            Err(_) => {
                self.writing = Writing::Broken;
                None
            }
        }
    }

    pub(super) fn is_full(&self) -> bool {
        matches!(self.writing, Writing::Full | Writing::HalfClosed)
    }

    pub(super) fn is_half_closed(&self) -> bool {
        self.writing == Writing::HalfClosed
    }

    /// To be called on a full socket after a wake-up. Returns whether a write is worth trying.
    pub(super) fn check_room(&mut self) -> bool {
        let is_stuck = self.events(PollFlags::OUT | PollFlags::RDHUP) == PollFlags::RDHUP;
        self.writing = if is_stuck { Writing::HalfClosed } else { Writing::Open };
        !is_stuck
    }

    /// Whether the connection has been reset or has timed out. No read tells that of a paused
    /// socket.
    pub(super) fn is_dead(&self) -> bool {
        !self.events(PollFlags::empty()).is_empty()
    }

    /// The events of `wanted` that hold now, and any error or hang-up.
    fn events(&self, wanted: PollFlags) -> PollFlags {
        let mut watched = [PollFd::new(self, wanted)];
        let outcome = poll(&mut watched, Some(&Timespec::default()));
        outcome.map_or(PollFlags::empty(), |_| watched[0].revents())
    }
}

/// The kernel's memory for a socket's output. Both figures include its own overhead.
struct SendBuffer {
    capacity_bytes: usize,
    queued_bytes: usize,
}

impl SendBuffer {
    fn of(fd: RawFd) -> Option<Self> {
        let mut figures = [0u32; libc::SK_MEMINFO_WMEM_QUEUED as usize + 1];
        let mut length = size_of_val(&figures) as libc::socklen_t;
        // SAFETY: the kernel writes at most `length` bytes, which is the size of `figures`.
        let outcome = unsafe {
            libc::getsockopt(
                fd,
                libc::SOL_SOCKET,
                libc::SO_MEMINFO,
                figures.as_mut_ptr().cast(),
                &mut length,
            )
        };
        (outcome == 0).then(|| Self {
            capacity_bytes: figures[libc::SK_MEMINFO_SNDBUF as usize] as usize,
            queued_bytes: figures[libc::SK_MEMINFO_WMEM_QUEUED as usize] as usize,
        })
    }

    /// What a write gets rid of, unless the kernel is short of memory. With small packets, the overhead is as much again.
    fn room_bytes(&self) -> usize {
        self.capacity_bytes.saturating_sub(self.queued_bytes) / 2
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        fd(&self.stream)
    }
}

fn fd(stream: &TcpStream) -> BorrowedFd<'_> {
    // SAFETY: the stream owns the descriptor, and outlives the borrow.
    unsafe { BorrowedFd::borrow_raw(stream.as_raw_fd()) }
}

fn without_waiting(poll: Poll<io::Result<usize>>) -> io::Result<usize> {
    match poll {
        Poll::Ready(outcome) => outcome,
        Poll::Pending => Err(io::ErrorKind::WouldBlock.into()),
    }
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::net::{TcpListener, TcpStream};

    use super::*;

    #[test]
    fn a_send_buffer_shows_what_its_client_has_yet_to_take() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let mut client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let mut server = listener.accept().unwrap().0;
        let fd = server.as_raw_fd();
        let buffer = || SendBuffer::of(fd).unwrap();
        assert!(buffer().queued_bytes == 0 && buffer().room_bytes() > 0);
        server.set_nonblocking(true).unwrap();
        let written: usize = std::iter::from_fn(|| server.write(&[0; 1 << 16]).ok()).sum();
        let full_bytes = buffer().queued_bytes;
        client.read_exact(&mut vec![0; written]).unwrap();
        assert!(buffer().queued_bytes < full_bytes);
    }
}
