//! A shard's sockets. glommio's streams call `recv` and `send` at once, and use the ring only to
//! wait for readiness, so no buffer is tied up by an idle connection.

use std::io::{self, IoSlice};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::pin::Pin;
use std::task::{Context, Poll, Waker};

use futures_lite::{AsyncRead, AsyncWrite};
use glommio::net::TcpStream;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{RecvFlags, SendFlags, recv, send};

use super::ready::Source;
use crate::ids::ConnectionAddr;
use crate::tls::ServerSession;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Reading {
    /// It has lately had input, so the loop tries it in every step. That is cheaper than asking
    /// the reactor. The count is of the tries in a row that found nothing.
    Hot { misses: u32 },
    /// The reactor will say when it has input.
    Watched,
    /// Its connection wants none.
    Paused,
}

pub(super) struct Socket {
    pub addr: ConnectionAddr,
    stream: TcpStream,
    tls: Option<Box<ServerSession>>,
    readable: Waker,
    writable: Waker,
    /// Set while a write waits for the reactor.
    pub is_full: bool,
    pub reading: Reading,
    /// A write has failed. What the client had sent before that is still read.
    is_broken: bool,
}

impl Socket {
    pub(super) fn new(
        addr: ConnectionAddr,
        stream: std::net::TcpStream,
        tls: Option<Box<ServerSession>>,
    ) -> Self {
        let (readable, writable) =
            (Source::Readable(addr.slot).waker(), Source::Writable(addr.slot).waker());
        let stream = socket2::Socket::from(stream).into();
        Self {
            addr,
            stream,
            tls,
            readable,
            writable,
            is_full: false,
            reading: Reading::Watched,
            is_broken: false,
        }
    }

    /// Reads without involving the reactor.
    pub(super) fn try_read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        read(&mut self.tls, buffer, |bytes| {
            Ok(recv(fd(&self.stream), bytes, RecvFlags::DONTWAIT)?.0)
        })
    }

    /// After `WouldBlock`, the socket's [`Source::Readable`] will be woken.
    pub(super) fn read_or_watch(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let cx = &mut Context::from_waker(&self.readable);
        read(&mut self.tls, buffer, |bytes| now(Pin::new(&mut self.stream).poll_read(cx, bytes)))
    }

    /// If it takes less than all, the socket's [`Source::Writable`] will be woken.
    pub(super) fn write(&mut self, slices: &[IoSlice]) -> usize {
        let total = slices.iter().map(|slice| slice.len()).sum();
        if self.is_full {
            return 0;
        }
        let (mut stream, cx) =
            (Pin::new(&mut self.stream), &mut Context::from_waker(&self.writable));
        let outcome = match (&mut self.tls, slices) {
            _ if self.is_broken => return total,
            (None, [only]) => now(stream.poll_write(cx, only)),
            (None, _) => now(stream.poll_write_vectored(cx, slices)),
            (Some(tls), _) => tls.write(slices, |wire| now(stream.as_mut().poll_write(cx, wire))),
        };
        match outcome {
            Ok(taken) => {
                // The next try finds it full, and only then does the reactor watch it.
                if taken < total {
                    self.is_full = true;
                    self.writable.wake_by_ref();
                }
                taken
            }
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                self.is_full = true;
                0
            }
            Err(_) => {
                self.is_broken = true;
                total
            }
        }
    }

    /// Whether the peer has reset it. This is how a socket that is not being read is found dead.
    pub(super) fn is_dead(&self) -> bool {
        let mut watched = [PollFd::from_borrowed_fd(fd(&self.stream), PollFlags::empty())];
        poll(&mut watched, Some(&Timespec::default())).is_ok_and(|ready| ready > 0)
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        if let Some(tls) = self.tls.as_mut().filter(|_| !self.is_broken) {
            let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
            tls.close(|wire| Ok(send(fd(&self.stream), wire, flags)?));
        }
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

/// With TLS too, `WouldBlock` comes only from `receive`, when nothing is left to give.
fn read(
    tls: &mut Option<Box<ServerSession>>,
    buffer: &mut [u8],
    mut receive: impl FnMut(&mut [u8]) -> io::Result<usize>,
) -> io::Result<usize> {
    match tls {
        Some(tls) => tls.read(buffer, receive),
        None => receive(buffer),
    }
}

/// By the slot of their connection.
#[derive(Default)]
pub(super) struct Sockets(Vec<Option<Box<Socket>>>);

impl Sockets {
    pub(super) fn insert(&mut self, socket: Socket) {
        let slot = socket.addr.slot as usize;
        if self.0.len() <= slot {
            self.0.resize_with(slot + 1, || None);
        }
        self.0[slot] = Some(socket.into());
    }

    pub(super) fn get(&mut self, slot: u32) -> Option<&mut Socket> {
        self.0.get_mut(slot as usize)?.as_deref_mut()
    }

    pub(super) fn remove(&mut self, slot: u32) {
        self.0[slot as usize] = None;
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Socket> {
        self.0.iter().flatten().map(|socket| &**socket)
    }
}
