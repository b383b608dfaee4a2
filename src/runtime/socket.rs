//! One client's socket, with or without TLS. No call on it waits, and none leaves a buffer with the
//! kernel, so an idle connection ties up none and any shard can take the socket over.

use std::io::{self, IoSlice};
use std::net::TcpStream;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{RecvFlags, SendFlags, recv, send, sendmsg};

use crate::tls::{RECORD_BYTES, ServerSession};

const SEND_FLAGS: SendFlags = SendFlags::DONTWAIT.union(SendFlags::NOSIGNAL);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Writing {
    Open,
    /// The kernel's send buffer is full, until [`Socket::note_room`].
    Full,
    /// A write has failed. What the client had sent before that is still read.
    Broken,
}

pub(super) struct Socket {
    stream: TcpStream,
    tls: Option<Box<ServerSession>>,
    writing: Writing,
}

impl Socket {
    pub(super) fn new(stream: TcpStream, tls: Option<Box<ServerSession>>) -> Self {
        Self { stream, tls, writing: Writing::Open }
    }

    pub(super) fn close(mut self) {
        if let Some(tls) = self.tls.as_mut().filter(|_| self.writing != Writing::Broken) {
            tls.close(|wire| Ok(send(&self.stream, wire, SEND_FLAGS)?));
        }
    }

    pub(super) fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let receive = |bytes: &mut [u8]| Ok(recv(&self.stream, bytes, RecvFlags::DONTWAIT)?.0);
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
        let send = |bytes: &[u8]| Ok(send(&self.stream, bytes, SEND_FLAGS)?);
        let outcome = match (&mut self.tls, slices) {
            _ if self.writing == Writing::Broken => return None,
            (None, [only]) => send(only),
            (None, _) => {
                let slices = &slices[..slices.len().min(libc::UIO_MAXIOV as usize)];
                sendmsg(&self.stream, slices, &mut Default::default(), SEND_FLAGS)
                    .map_err(Into::into)
            }
            (Some(tls), _) => {
                let fd = self.stream.as_raw_fd();
                let max_bytes = if may_batch { usize::MAX } else { RECORD_BYTES };
                let room_bytes =
                    || SendBuffer::of(fd).map_or(max_bytes, |it| it.room_bytes().min(max_bytes));
                tls.write_within(slices, room_bytes, send)
            }
        };
        match outcome {
            Ok(taken) => {
                if taken < total {
                    self.writing = Writing::Full;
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
        self.writing == Writing::Full
    }

    /// To be called on a full socket when it has room, or has failed.
    pub(super) fn note_room(&mut self) {
        debug_assert!(self.is_full(), "a broken socket stays broken");
        self.writing = Writing::Open;
    }

    /// Whether the connection has been reset or has timed out. No read tells that of a paused
    /// socket.
    pub(super) fn is_dead(&self) -> bool {
        // An error and a hang-up are reported without being asked for.
        let mut watched = [PollFd::new(self, PollFlags::empty())];
        poll(&mut watched, Some(&Timespec::default())).is_ok_and(|count| count > 0)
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
        self.stream.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::net::TcpListener;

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
