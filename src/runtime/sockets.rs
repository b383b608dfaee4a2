//! A shard's sockets, and whose turn it is to be read.

use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::os::fd::AsFd;
use std::time::Duration;

use super::inputs::{Input, Inputs};
use super::ready::Source;
use super::socket::Socket;
use crate::base::ids::ConnectionAddr;
use crate::base::limits::LIGHT_READ_BYTES;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Reading {
    /// [`Inputs`] will say when it has input.
    Watched,
    /// It is watched, and in line to be read.
    Due,
    /// Its connection wants no input.
    Paused,
}

/// Sockets wait in two lines, by the size of their last read. In one, a client with a single small
/// message would wait for a full read of each that streams.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Line {
    Light,
    Heavy,
}

struct Entry {
    addr: ConnectionAddr,
    socket: Socket,
    reading: Reading,
    line: Line,
}

impl Entry {
    fn join(&mut self, lines: &mut [VecDeque<ConnectionAddr>; 2]) {
        self.reading = Reading::Due;
        lines[self.line as usize].push_back(self.addr);
    }
}

pub(super) struct Sockets {
    /// By the slot of their connection.
    entries: Vec<Option<Box<Entry>>>,
    inputs: Inputs,
    /// By [`Line`].
    due: [VecDeque<ConnectionAddr>; 2],
    /// Those that could not be watched, and so are lost.
    failed: Vec<(ConnectionAddr, io::Error)>,
    /// How many wait for room to write.
    full: usize,
    /// Whether one has gone while the ring held it. It stays open until the reactor has a turn.
    has_dropped_full: bool,
}

fn find(entries: &mut [Option<Box<Entry>>], slot: u32) -> Option<&mut Entry> {
    entries.get_mut(slot as usize)?.as_deref_mut()
}

impl Sockets {
    pub(super) fn new(doorbell: impl AsFd) -> io::Result<Self> {
        let inputs = Inputs::new()?;
        inputs.watch(doorbell, Input::Doorbell)?;
        Ok(Self {
            entries: Vec::new(),
            inputs,
            due: Default::default(),
            failed: Vec::new(),
            full: 0,
            has_dropped_full: false,
        })
    }

    pub(super) fn insert(&mut self, addr: ConnectionAddr, socket: Socket) {
        let slot = addr.slot as usize;
        if self.entries.len() <= slot {
            self.entries.resize_with(slot + 1, || None);
        }
        self.entries[slot] =
            Some(Entry { addr, socket, reading: Reading::Paused, line: Line::Light }.into());
        self.resume(addr);
    }

    pub(super) fn remove(&mut self, addr: ConnectionAddr) -> Socket {
        self.pause(addr);
        let entry = self.entries[addr.slot as usize].take().expect("a connection has a socket");
        self.full -= usize::from(entry.socket.is_full());
        self.has_dropped_full |= entry.socket.is_full();
        entry.socket
    }

    pub(super) fn pause(&mut self, addr: ConnectionAddr) {
        let entry = find(&mut self.entries, addr.slot).expect("a connection has a socket");
        if std::mem::replace(&mut entry.reading, Reading::Paused) != Reading::Paused {
            self.inputs.ignore(&entry.socket);
        }
    }

    /// It is read once in any case, as TLS may hold input that the socket no longer has.
    pub(super) fn resume(&mut self, addr: ConnectionAddr) {
        let entry = find(&mut self.entries, addr.slot).expect("a connection has a socket");
        if entry.reading == Reading::Paused {
            match self.inputs.watch(&entry.socket, Input::Socket(addr.slot)) {
                Ok(()) => entry.join(&mut self.due),
                Err(error) => self.failed.push((addr, error)),
            }
        }
    }

    pub(super) fn take_failed(&mut self) -> Option<(ConnectionAddr, io::Error)> {
        self.failed.pop()
    }

    /// Lines up those that have input. Returns whether the doorbell has rung.
    pub(super) fn line_up(&mut self) -> bool {
        self.inputs.look(Duration::ZERO);
        let mut has_rung = false;
        while let Some(input) = self.inputs.next() {
            let Input::Socket(slot) = input else {
                has_rung = true;
                continue;
            };
            if let Some(entry) = find(&mut self.entries, slot)
                && entry.reading == Reading::Watched
            {
                entry.join(&mut self.due);
            }
        }
        has_rung
    }

    /// How many are in line. Some of them may have been paused or removed since.
    pub(super) fn line_length(&self, line: Line) -> usize {
        self.due[line as usize].len()
    }

    /// Takes the first out of the line, and returns it if it is still to be read.
    pub(super) fn next_due(&mut self, line: Line) -> Option<ConnectionAddr> {
        let addr = self.due[line as usize].pop_front()?;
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
        entry.line = if count < LIGHT_READ_BYTES { Line::Light } else { Line::Heavy };
        if count > 0 && entry.socket.holds_input() {
            entry.join(&mut self.due);
        }
        Ok(count)
    }

    pub(super) fn write(&mut self, addr: ConnectionAddr, slices: &[IoSlice]) -> Option<usize> {
        let entry = find(&mut self.entries, addr.slot).expect("a connection has a socket");
        if entry.socket.is_full() {
            return Some(0);
        }
        let taken = entry.socket.write(slices);
        self.full += usize::from(entry.socket.is_full());
        taken
    }

    /// Returns the connection in that slot, if it was waiting for room.
    pub(super) fn note_room(&mut self, slot: u32) -> Option<ConnectionAddr> {
        let entry = find(&mut self.entries, slot).filter(|it| it.socket.is_full())?;
        let has_room = entry.socket.seek_room();
        self.full -= usize::from(has_room);
        has_room.then_some(entry.addr)
    }

    pub(super) fn wake_lingering(&self) {
        if self.any_is_full() {
            let lingering = self.entries.iter().flatten().filter(|it| it.socket.is_lingering());
            lingering.for_each(|it| Source::Writable(it.addr.slot).wake());
        }
    }

    pub(super) fn any_is_full(&self) -> bool {
        self.full > 0
    }

    /// Whether the reactor has a socket to let go of, since the last call.
    pub(super) fn take_news(&mut self) -> bool {
        std::mem::take(&mut self.has_dropped_full)
    }

    /// Those that are not being read, and whose peer has reset them.
    pub(super) fn dead(&self) -> impl Iterator<Item = ConnectionAddr> {
        let paused = self.entries.iter().flatten().filter(|it| it.reading == Reading::Paused);
        paused.filter(|it| it.socket.is_dead()).map(|it| it.addr)
    }

    pub(super) fn inputs(&mut self) -> &mut Inputs {
        &mut self.inputs
    }
}
