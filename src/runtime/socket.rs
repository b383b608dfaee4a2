//! One client's socket, with or without TLS. glommio's streams call `send` at once, and use the
//! ring only to wait for room, so an idle connection ties up no buffer.

use std::io::{self, IoSlice};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::pin::Pin;
use std::task::{Context, Poll, Waker};

use futures_lite::AsyncWrite;
use glommio::net::{AcceptedTcpStream, TcpStream};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{RecvFlags, SendFlags, recv, send};

use super::ready::Source;
use crate::tls::ServerSession;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Writing {
    Open,
    /// Until its [`Source::Writable`] is woken.
    Full,
    /// Full, and the client has shut down its own side. Most kernels then end the ring's wait for
    /// room at once, every time, so it is looked at in each tick instead.
    Lingering,
    /// A write has failed. What the client had sent before that is still read.
    Broken,
}

pub(super) struct Socket {
    stream: TcpStream,
    tls: Option<Box<ServerSession>>,
    writable: Waker,
    writing: Writing,
}

/// A socket that belongs to no executor.
pub(super) struct Loose(AcceptedTcpStream, Option<Box<ServerSession>>);

impl Socket {
    pub(super) fn new(
        slot: u32,
        stream: std::net::TcpStream,
        tls: Option<Box<ServerSession>>,
    ) -> Self {
        Self::bound(slot, socket2::Socket::from(stream).into(), tls)
    }

    pub(super) fn adopt(slot: u32, Loose(stream, tls): Loose) -> Self {
        Self::bound(slot, stream.bind_to_executor(), tls)
    }

    fn bound(slot: u32, stream: TcpStream, tls: Option<Box<ServerSession>>) -> Self {
        Self { stream, tls, writable: Source::Writable(slot).waker(), writing: Writing::Open }
    }

    pub(super) fn loosen(self) -> Loose {
        Loose(self.stream.into_accepted(), self.tls)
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

    /// Whether it has input that the kernel does not know of.
    pub(super) fn holds_input(&self) -> bool {
        self.tls.as_ref().is_some_and(|tls| tls.has_unread())
    }

    /// If it takes less than all, it is full. `None` says that it is broken.
    pub(super) fn write(&mut self, slices: &[IoSlice]) -> Option<usize> {
        let total = slices.iter().map(|slice| slice.len()).sum();
        let (mut stream, cx) =
            (Pin::new(&mut self.stream), &mut Context::from_waker(&self.writable));
        let outcome = match (&mut self.tls, slices) {
            _ if self.writing == Writing::Broken => return None,
            (None, [only]) => now(stream.poll_write(cx, only)),
            (None, _) => now(stream.poll_write_vectored(cx, slices)),
            (Some(tls), _) => tls.write(slices, |wire| now(stream.as_mut().poll_write(cx, wire))),
        };
        match outcome {
            Ok(taken) => {
                // The next try finds it full, and only then does the reactor watch it.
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
        matches!(self.writing, Writing::Full | Writing::Lingering)
    }

    pub(super) fn is_lingering(&self) -> bool {
        self.writing == Writing::Lingering
    }

    /// After a wake, or in a tick while it lingers. Returns whether a write is worth trying.
    pub(super) fn seek_room(&mut self) -> bool {
        let lingers = self.events(PollFlags::OUT | PollFlags::RDHUP) == PollFlags::RDHUP;
        self.writing = if lingers { Writing::Lingering } else { Writing::Open };
        !lingers
    }

    /// Whether the peer has reset it. This is how a socket that is not being read is found dead.
    pub(super) fn is_dead(&self) -> bool {
        !self.events(PollFlags::empty()).is_empty()
    }

    /// Those of `wanted` that hold now, and any error or hang-up.
    fn events(&self, wanted: PollFlags) -> PollFlags {
        let mut watched = [PollFd::new(self, wanted)];
        let outcome = poll(&mut watched, Some(&Timespec::default()));
        outcome.map_or(PollFlags::empty(), |_| watched[0].revents())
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

fn now(poll: Poll<io::Result<usize>>) -> io::Result<usize> {
    match poll {
        Poll::Ready(outcome) => outcome,
        Poll::Pending => Err(io::ErrorKind::WouldBlock.into()),
    }
}
