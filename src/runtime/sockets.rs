//! A shard's sockets, and the order in which they are read.

use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::os::fd::AsFd;
use std::time::Duration;

use super::poller::{Poller, Readiness, Watched};
use super::socket::Socket;
use crate::base::ids::ConnectionAddr;
use crate::base::limits::{LIGHT_READ_BYTES, SEALED_BATCHES_MAX};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Reading {
    /// The [`Poller`] will report when the socket has input.
    Watched,
    /// The socket is watched, and waits in its [`ReadQueue`].
    Due,
    /// The socket's connection wants no input, so it is not watched for any.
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
    /// What the [`Poller`] watches it for: input unless it is paused, and room while it is full.
    watched_for: Readiness,
    queue: ReadQueue,
    /// [`Socket::keeps_batch`], as of its last write.
    keeps_batch: bool,
}

impl SocketSlot {
    fn watch_for(&mut self, wanted: Readiness, poller: &Poller) -> io::Result<()> {
        poller.watch(&self.socket, Watched::Socket(self.addr.slot), &mut self.watched_for, wanted)
    }

    /// To be called when the socket may have been paused, resumed, filled or given room.
    fn update_watch(&mut self, poller: &Poller, failed: &mut Vec<(ConnectionAddr, io::Error)>) {
        let wanted =
            Readiness { input: self.reading != Reading::Paused, room: self.socket.is_full() };
        if let Err(error) = self.watch_for(wanted, poller) {
            failed.push((self.addr, error));
        }
    }
}

/// What a poll has found, beside input.
#[derive(Default)]
pub(super) struct Polled {
    pub has_rung: bool,
    pub has_found_room: bool,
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
    /// How many sockets keep a batch of sealed records.
    kept_batches: usize,
}

fn find(entries: &mut [Option<Box<SocketSlot>>], slot: u32) -> Option<&mut SocketSlot> {
    entries.get_mut(slot as usize)?.as_deref_mut()
}

impl Sockets {
    pub(super) fn new(doorbell: impl AsFd) -> io::Result<Self> {
        let poller = Poller::new()?;
        poller.watch(doorbell, Watched::Doorbell, &mut Readiness::default(), Readiness::INPUT)?;
        Ok(Self {
            entries: Vec::new(),
            poller,
            due: Default::default(),
            failed: Vec::new(),
            kept_batches: 0,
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
                watched_for: Readiness::NONE,
                queue: ReadQueue::Light,
                keeps_batch: false,
            }
            .into(),
        );
        self.resume(addr);
    }

    pub(super) fn remove(&mut self, addr: ConnectionAddr) -> Socket {
        let mut entry = self.entries[addr.slot as usize].take().expect("a connection has a socket");
        entry.watch_for(Readiness::NONE, &self.poller).expect("a watch can always be ended");
        self.kept_batches -= usize::from(entry.keeps_batch);
        entry.socket
    }

    pub(super) fn pause(&mut self, addr: ConnectionAddr) {
        let entry = find(&mut self.entries, addr.slot).expect("a connection has a socket");
        entry.reading = Reading::Paused;
        entry.update_watch(&self.poller, &mut self.failed);
    }

    /// Watches a paused socket again, and queues a read, as TLS may have buffered input.
    pub(super) fn resume(&mut self, addr: ConnectionAddr) {
        let entry = find(&mut self.entries, addr.slot).expect("a connection has a socket");
        if entry.reading == Reading::Paused {
            self.due.push(entry);
            entry.update_watch(&self.poller, &mut self.failed);
        }
    }

    pub(super) fn take_failed(&mut self) -> Option<(ConnectionAddr, io::Error)> {
        self.failed.pop()
    }

    /// Queues the sockets that have input, and gives `writable` the full ones that now have room.
    pub(super) fn poll(&mut self, mut writable: impl FnMut(ConnectionAddr)) -> Polled {
        self.poller.wait(Duration::ZERO);
        let mut polled = Polled::default();
        while let Some((watched, found)) = self.poller.next() {
            let Watched::Socket(slot) = watched else {
                polled.has_rung = true;
                continue;
            };
            let Some(entry) = find(&mut self.entries, slot) else { continue };
            if found.input && entry.reading == Reading::Watched {
                self.due.push(entry);
            }
            if found.room && entry.socket.is_full() {
                entry.socket.note_room();
                entry.update_watch(&self.poller, &mut self.failed);
                writable(entry.addr);
                polled.has_found_room = true;
            }
        }
        polled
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
        if entry.socket.is_full() {
            entry.update_watch(&self.poller, &mut self.failed);
        }
        taken
    }

    pub(super) fn held_bytes(&self, addr: ConnectionAddr) -> usize {
        self.entries[addr.slot as usize].as_ref().map_or(0, |it| it.socket.held_bytes())
    }

    pub(super) fn queued_bytes(&self, addr: ConnectionAddr) -> usize {
        self.entries[addr.slot as usize].as_ref().map_or(0, |it| it.socket.queued_bytes())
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
