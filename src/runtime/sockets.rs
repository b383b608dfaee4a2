//! A shard's sockets, and the order in which they are read.

use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::os::fd::AsFd;
use std::time::Duration;

use super::poller::{Input, Poller};
use super::socket::Socket;
use super::wakeups::WakeSource;
use crate::base::ids::ConnectionAddr;
use crate::base::limits::{LIGHT_READ_BYTES, SEALED_BATCHES_MAX};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Reading {
    /// The [`Poller`] will report when the socket has input.
    Watched,
    /// The socket is watched, and waits in its [`ReadQueue`].
    Due,
    /// The socket's connection wants no input, so it is not watched.
    Paused,
}

/// Readable sockets wait in two queues, by the size of their last read. In a single queue, a client
/// with one small message would wait for a full read of every client that streams.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum ReadQueue {
    /// The last read was shorter than [`LIGHT_READ_BYTES`].
    Light,
    Heavy,
}

struct SocketSlot {
    addr: ConnectionAddr,
    socket: Socket,
    reading: Reading,
    queue: ReadQueue,
    /// [`Socket::keeps_batch`], as of its last write.
    keeps_batch: bool,
}

#[derive(Default)]
struct ReadQueues([VecDeque<ConnectionAddr>; ReadQueue::Heavy as usize + 1]);

impl ReadQueues {
    fn push(&mut self, entry: &mut SocketSlot) {
        debug_assert!(entry.reading != Reading::Due, "a socket is queued once");
        entry.reading = Reading::Due;
        self.0[entry.queue as usize].push_back(entry.addr);
    }
}

pub(super) struct Sockets {
    /// By the slot of their connection.
    entries: Vec<Option<Box<SocketSlot>>>,
    poller: Poller,
    due: ReadQueues,
    /// The sockets that could not be watched, whose connections must be closed.
    failed: Vec<(ConnectionAddr, io::Error)>,
    /// How many sockets wait for room to write.
    full: usize,
    /// How many of them keep a batch of sealed records.
    kept_batches: usize,
    /// Whether a full socket has been removed. The ring keeps it open until the reactor runs.
    has_dropped_full: bool,
}

fn find(entries: &mut [Option<Box<SocketSlot>>], slot: u32) -> Option<&mut SocketSlot> {
    entries.get_mut(slot as usize)?.as_deref_mut()
}

impl Sockets {
    pub(super) fn new(doorbell: impl AsFd) -> io::Result<Self> {
        let poller = Poller::new()?;
        poller.watch(doorbell, Input::Doorbell)?;
        Ok(Self {
            entries: Vec::new(),
            poller,
            due: Default::default(),
            failed: Vec::new(),
            full: 0,
            kept_batches: 0,
            has_dropped_full: false,
        })
    }

    pub(super) fn insert(&mut self, addr: ConnectionAddr, socket: Socket) {
        let slot = addr.slot as usize;
        if self.entries.len() <= slot {
            self.entries.resize_with(slot + 1, || None);
        }
        assert!(self.entries[slot].is_none(), "a slot has one socket");
        self.entries[slot] = Some(
            SocketSlot {
                addr,
                socket,
                reading: Reading::Paused,
                queue: ReadQueue::Light,
                keeps_batch: false,
            }
            .into(),
        );
        self.resume(addr);
    }

    pub(super) fn remove(&mut self, addr: ConnectionAddr) -> Socket {
        self.pause(addr);
        let entry = self.entries[addr.slot as usize].take().expect("a connection has a socket");
        self.full -= usize::from(entry.socket.is_full());
        self.kept_batches -= usize::from(entry.keeps_batch);
        self.has_dropped_full |= entry.socket.is_full();
        entry.socket
    }

    pub(super) fn pause(&mut self, addr: ConnectionAddr) {
        let entry = find(&mut self.entries, addr.slot).expect("a connection has a socket");
        if std::mem::replace(&mut entry.reading, Reading::Paused) != Reading::Paused {
            self.poller.unwatch(&entry.socket);
        }
    }

    /// Watches a paused socket again, and queues a read, as TLS may have buffered input.
    pub(super) fn resume(&mut self, addr: ConnectionAddr) {
        let entry = find(&mut self.entries, addr.slot).expect("a connection has a socket");
        if entry.reading == Reading::Paused {
            match self.poller.watch(&entry.socket, Input::Socket(addr.slot)) {
                Ok(()) => self.due.push(entry),
                Err(error) => self.failed.push((addr, error)),
            }
        }
    }

    pub(super) fn take_failed(&mut self) -> Option<(ConnectionAddr, io::Error)> {
        self.failed.pop()
    }

    /// Queues the sockets that have input. Returns whether the doorbell has rung.
    pub(super) fn queue_readable(&mut self) -> bool {
        self.poller.wait(Duration::ZERO);
        let mut has_rung = false;
        while let Some(input) = self.poller.next() {
            let Input::Socket(slot) = input else {
                has_rung = true;
                continue;
            };
            if let Some(entry) = find(&mut self.entries, slot)
                && entry.reading == Reading::Watched
            {
                self.due.push(entry);
            }
        }
        has_rung
    }

    /// How many sockets are queued. Some of them may have been paused or removed since.
    pub(super) fn queue_length(&self, queue: ReadQueue) -> usize {
        self.due.0[queue as usize].len()
    }

    /// Takes the first socket out of the queue, and returns it if it is still to be read.
    pub(super) fn next_due(&mut self, queue: ReadQueue) -> Option<ConnectionAddr> {
        let addr = self.due.0[queue as usize].pop_front()?;
        let entry = find(&mut self.entries, addr.slot)?;
        if (entry.addr, entry.reading) != (addr, Reading::Due) {
            return None;
        }
        entry.reading = Reading::Watched;
        Some(addr)
    }

    pub(super) fn read(&mut self, addr: ConnectionAddr, buffer: &mut [u8]) -> io::Result<usize> {
        let entry = find(&mut self.entries, addr.slot).expect("a connection has a socket");
        let count = entry.socket.read(buffer)?;
        entry.queue = if count < LIGHT_READ_BYTES { ReadQueue::Light } else { ReadQueue::Heavy };
        if count > 0 && entry.socket.holds_input() {
            self.due.push(entry);
        }
        Ok(count)
    }

    pub(super) fn write(&mut self, addr: ConnectionAddr, slices: &[IoSlice]) -> Option<usize> {
        let entry = find(&mut self.entries, addr.slot).expect("a connection has a socket");
        if entry.socket.is_full() {
            return Some(0);
        }
        self.kept_batches -= usize::from(entry.keeps_batch);
        let taken = entry.socket.write(slices, self.kept_batches < SEALED_BATCHES_MAX);
        entry.keeps_batch = entry.socket.keeps_batch();
        self.kept_batches += usize::from(entry.keeps_batch);
        self.full += usize::from(entry.socket.is_full());
        taken
    }

    pub(super) fn held_bytes(&self, addr: ConnectionAddr) -> usize {
        self.entries[addr.slot as usize].as_ref().map_or(0, |it| it.socket.held_bytes())
    }

    pub(super) fn queued_bytes(&self, addr: ConnectionAddr) -> usize {
        self.entries[addr.slot as usize].as_ref().map_or(0, |it| it.socket.queued_bytes())
    }

    /// Returns the connection in that slot, if it was waiting for room.
    pub(super) fn note_room(&mut self, slot: u32) -> Option<ConnectionAddr> {
        let entry = find(&mut self.entries, slot).filter(|it| it.socket.is_full())?;
        let has_room = entry.socket.check_room();
        self.full -= usize::from(has_room);
        has_room.then_some(entry.addr)
    }

    pub(super) fn wake_half_closed(&self) {
        if self.any_is_full() {
            let half_closed = self.entries.iter().flatten().filter(|it| it.socket.is_half_closed());
            half_closed.for_each(|it| WakeSource::Writable(it.addr.slot).wake());
        }
    }

    pub(super) fn any_is_full(&self) -> bool {
        self.full > 0
    }

    /// Whether the reactor has been left a socket to close, since the last call.
    pub(super) fn take_reactor_request(&mut self) -> bool {
        std::mem::take(&mut self.has_dropped_full)
    }

    /// The paused sockets whose connections have been reset or have timed out.
    pub(super) fn dead(&self) -> impl Iterator<Item = ConnectionAddr> {
        let paused = self.entries.iter().flatten().filter(|it| it.reading == Reading::Paused);
        paused.filter(|it| it.socket.is_dead()).map(|it| it.addr)
    }

    pub(super) fn poller(&mut self) -> &mut Poller {
        &mut self.poller
    }
}
