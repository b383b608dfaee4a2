//! A socket: it cuts bytes anywhere, stalls, fills up while its client does not read, and can be
//! reset.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::io::{self, IoSlice, Read};
use std::rc::Rc;

use leveret::base::ids::ConnectionAddr;
use leveret::command::cluster::Process;

use crate::sim::{BrokerEvent, Event, MS, Sim};
use crate::written::WrittenDeliveries;

const HEARTBEAT: [u8; 8] = [8, 0, 0, 0, 0, 0, 0, 0xCE];
/// How often a client sends a heartbeat. It has agreed on a timeout of a second.
const HEARTBEAT_INTERVAL: u64 = 400 * MS;

#[derive(Default)]
pub struct Socket {
    /// The shard that accepts it.
    pub shard: usize,
    /// In a cluster: the process that has accepted it.
    pub process: Cell<Option<Process>>,
    /// Set while some shard has the socket.
    pub addr: Cell<Option<ConnectionAddr>>,
    capacity_bytes: usize,
    to_broker: RefCell<VecDeque<u8>>,
    to_client: RefCell<Vec<u8>>,
    written: RefCell<WrittenDeliveries>,
    /// The tasks that wait for bytes.
    readers: RefCell<Vec<usize>>,
    /// Set from a short write until the shard is told that there is room.
    pub is_full: Cell<bool>,
    /// Set while the shard does not read.
    pub is_paused: Cell<bool>,
    /// Set from a read that finds nothing until the next bytes come.
    is_watched: Cell<bool>,
    pub client_has_left: Cell<bool>,
    is_reset: Cell<bool>,
    pub broker_has_left: Cell<bool>,
    /// Until when nothing passes either way. Zero if it has never stalled.
    stalled_until: Cell<u64>,
    /// Whether the client sends heartbeats.
    pub sends_heartbeats: Cell<bool>,
    /// Whether its clients do nothing for which a running broker may hang up.
    pub is_well_behaved: Cell<bool>,
}

/// The client's end.
impl Socket {
    pub fn connect(sim: &Sim, shard: usize) -> Rc<Self> {
        let capacity_bytes = sim.pick(&[300, 4096, 1 << 16, 1 << 20]);
        let socket = Rc::new(Self { shard, capacity_bytes, ..Self::default() });
        sim.soon(Event::Broker(BrokerEvent::Accept(socket.clone())));
        socket
    }

    pub fn send(self: &Rc<Self>, sim: &Sim, bytes: &[u8]) {
        if !self.client_has_left.get() {
            self.to_broker.borrow_mut().extend(bytes);
            self.wake_broker(sim);
        }
    }

    pub fn send_heartbeat(self: &Rc<Self>, sim: &Sim) {
        if self.sends_heartbeats.get() {
            self.send(sim, &HEARTBEAT);
        }
    }

    /// Sends heartbeats from now on, as a thread of the client's would.
    pub fn keep_sending_heartbeats(self: Rc<Self>, sim: &Sim) {
        if self.sends_heartbeats.get() && !self.client_has_left.get() && !self.broker_has_left.get()
        {
            self.send_heartbeat(sim);
            sim.schedule(sim.now() + HEARTBEAT_INTERVAL, Event::Heartbeat(self));
        }
    }

    /// Appends what has come, and has the present task woken when more does.
    pub fn receive(self: &Rc<Self>, sim: &Sim, bytes: &mut Vec<u8>) {
        let came = self.to_client.take();
        bytes.extend_from_slice(&came);
        if !came.is_empty() && self.is_full.get() {
            sim.soon(Event::Broker(BrokerEvent::Writable(self.clone())));
        }
        let mut readers = self.readers.borrow_mut();
        if !readers.contains(&sim.task.get()) {
            readers.push(sim.task.get());
        }
    }

    /// A reset loses the end of what was sent.
    pub fn disconnect(self: &Rc<Self>, sim: &Sim, is_reset: bool) {
        if self.client_has_left.replace(true) {
            return;
        }
        if is_reset {
            let mut unread = self.to_broker.borrow_mut();
            let kept = sim.index(0..unread.len() + 1);
            unread.truncate(kept);
        }
        self.is_reset.set(is_reset);
        self.wake_broker(sim);
        self.wake_clients(sim);
        sim.soon(Event::Broker(BrokerEvent::Writable(self.clone())));
    }

    fn wake_broker(self: &Rc<Self>, sim: &Sim) {
        if self.is_watched.take() {
            sim.soon(Event::Broker(BrokerEvent::Readable(self.clone())));
        }
    }
}

/// The network between the two.
impl Socket {
    pub fn stall(self: &Rc<Self>, sim: &Sim, until: u64) {
        self.stalled_until.update(|it| it.max(until));
        for event in [BrokerEvent::Readable, BrokerEvent::Writable] {
            sim.schedule(until, Event::Broker(event(self.clone())));
        }
    }

    pub fn has_stalled(&self) -> bool {
        self.stalled_until.get() > 0
    }

    fn is_stalled(&self, sim: &Sim) -> bool {
        sim.now() < self.stalled_until.get()
    }
}

/// The broker's end.
impl Socket {
    pub fn read(&self, sim: &Sim, buffer: &mut [u8]) -> io::Result<usize> {
        if self.is_stalled(sim) {
            return Err(io::ErrorKind::WouldBlock.into());
        }
        let mut unread = self.to_broker.borrow_mut();
        match sim.fragment(unread.len().min(buffer.len())) {
            0 if self.is_reset.get() => Err(io::ErrorKind::ConnectionReset.into()),
            0 if self.client_has_left.get() => Ok(0),
            0 => {
                self.is_watched.set(true);
                Err(io::ErrorKind::WouldBlock.into())
            }
            count => unread.read_exact(&mut buffer[..count]).map(|()| count),
        }
    }

    pub fn write(self: &Rc<Self>, sim: &Sim, slices: &[IoSlice]) -> Option<usize> {
        let total: usize = slices.iter().map(|slice| slice.len()).sum();
        if self.client_has_left.get() {
            return None;
        }
        if self.is_full.get() || self.is_stalled(sim) {
            self.is_full.set(true);
            return Some(0);
        }
        let mut unread = self.to_client.borrow_mut();
        let taken = sim.fragment(total.min(self.capacity_bytes - unread.len()));
        let end = unread.len() + taken;
        for slice in slices {
            let count = slice.len().min(end - unread.len());
            unread.extend_from_slice(&slice[..count]);
        }
        self.written.borrow_mut().observe(&unread[end - taken..], &mut sim.history.borrow_mut());
        self.is_full.set(taken < total);
        if taken < total && end < self.capacity_bytes {
            sim.soon(Event::Broker(BrokerEvent::Writable(self.clone())));
        }
        self.wake_clients(sim);
        Some(taken)
    }

    pub fn close(&self, sim: &Sim) {
        let has_cause =
            self.client_has_left.get() || self.has_stalled() || sim.is_broker_exiting.get();
        assert!(has_cause || !self.is_well_behaved.get(), "the broker hung up on a sound client");
        self.broker_has_left.set(true);
        self.wake_clients(sim);
    }

    fn wake_clients(&self, sim: &Sim) {
        self.readers.take().into_iter().for_each(|task| sim.soon(Event::Task(task)));
    }
}
