//! A shard's connections: reading for them, resuming them and writing for them.

use std::collections::VecDeque;
use std::io::{self, IoSlice};

use slab::Slab;

use super::read_buffers::ReadBuffers;
use super::travel::Moves;
use super::{Driver, Shard};
use crate::base::ids::{ConnectionAddr, Name};
use crate::base::limits::{KIB, REPORT_ROWS, SOCKET_BATCH_BYTES};
use crate::base::peer::Peer;
use crate::connection::{Connection, Context, Pause, Scratch, Socket};
use crate::stats::ConnectionReport;

/// While publishes are not being taken, what is read may have to wait in its connection.
const GATED_READ_BYTES: usize = 4 * KIB;

pub(super) struct Client {
    pub connection: Connection,
    /// Whether it is in `to_resume` and `to_flush`, and in each of the two lines.
    will_resume: bool,
    will_flush: bool,
    awaits_gate: bool,
    awaits_staging: bool,
    /// Whether the driver has seen it want no input.
    is_deaf: bool,
    /// How many it has read, and written.
    pub bytes: [u64; 2],
}

#[derive(Default)]
pub(super) struct Clients {
    slots: Slab<Box<Client>>,
    generation: u32,
    to_resume: VecDeque<ConnectionAddr>,
    to_flush: Vec<ConnectionAddr>,
    /// Those that are paused for something that the whole shard lacks, in the order of arrival.
    /// The one that must finish to make room for staging may be at the gate, so there are two lines.
    at_gate: VecDeque<ConnectionAddr>,
    awaiting_staging: VecDeque<ConnectionAddr>,
    buffers: ReadBuffers,
    scratch: Scratch,
    /// Direct replies whose requester was gone or too far behind.
    pub dropped_replies: u64,
    pub moves: Moves,
}

fn find(slots: &mut Slab<Box<Client>>, addr: ConnectionAddr) -> Option<&mut Client> {
    slots.get_mut(addr.slot as usize).map(|it| &mut **it).filter(|it| it.connection.addr() == addr)
}

impl Clients {
    pub(super) fn is_empty(&self) -> bool {
        self.slots.is_empty()
    }

    pub(super) fn has_touched(&self) -> bool {
        !self.to_flush.is_empty() || !self.to_resume.is_empty()
    }

    /// A connection that is about to change. It will be resumed and flushed in this turn.
    #[inline]
    pub(super) fn touch(&mut self, addr: ConnectionAddr) -> Option<&mut Connection> {
        let client = find(&mut self.slots, addr)?;
        if client.connection.pause().is_some() && !std::mem::replace(&mut client.will_resume, true)
        {
            self.to_resume.push_back(addr);
        }
        if !std::mem::replace(&mut client.will_flush, true) {
            self.to_flush.push(addr);
        }
        Some(&mut client.connection)
    }

    pub(super) fn addrs(&self) -> Vec<ConnectionAddr> {
        self.slots.iter().map(|(_, client)| client.connection.addr()).collect()
    }

    pub(super) fn connections(&self) -> impl Iterator<Item = &Connection> {
        self.slots.iter().map(|(_, client)| &client.connection)
    }

    pub(super) fn reports(&self, from_slot: u32, cx: &Context) -> Vec<ConnectionReport> {
        let (mut reports, mut rows) = (Vec::new(), 0);
        let clients =
            (from_slot as usize..self.slots.capacity()).filter_map(|it| self.slots.get(it));
        for report in clients.filter_map(|it| it.connection.report(it.bytes, cx)) {
            rows += 1 + report.channels.iter().map(|it| 1 + it.consumers.len()).sum::<usize>();
            reports.push(report);
            if rows >= REPORT_ROWS {
                break;
            }
        }
        reports
    }

    pub(super) fn touch_all(&mut self) {
        self.addrs().into_iter().for_each(|addr| _ = self.touch(addr));
    }
}

/// It counts the bytes that it takes.
struct DriverSocket<'a, D>(&'a mut D, ConnectionAddr, &'a mut u64);

impl<D: Driver> Socket for DriverSocket<'_, D> {
    fn write(&mut self, slices: &[IoSlice]) -> Option<usize> {
        self.0.write(self.1, slices).inspect(|&taken| *self.2 += taken as u64)
    }
}

impl Shard {
    pub fn accept(&mut self, peer: Peer) -> ConnectionAddr {
        self.admit(|addr, _| (Connection::new(addr, peer), [0; 2]))
    }

    /// Gives an address to the connection that `make` returns, with its counts of bytes.
    pub(super) fn admit(
        &mut self,
        make: impl FnOnce(ConnectionAddr, &mut Context) -> (Connection, [u64; 2]),
    ) -> ConnectionAddr {
        let clients = &mut self.clients;
        clients.generation = clients.generation.wrapping_add(1);
        let entry = clients.slots.vacant_entry();
        let addr = ConnectionAddr {
            shard: self.cx.outbox.shard(),
            slot: entry.key() as u32,
            generation: clients.generation,
        };
        let (connection, bytes) = make(addr, &mut self.cx);
        entry.insert(
            Client {
                connection,
                will_resume: false,
                will_flush: false,
                awaits_gate: false,
                awaits_staging: false,
                is_deaf: false,
                bytes,
            }
            .into(),
        );
        clients.touch(addr);
        if self.stop.has_begun() {
            self.hang_up(addr, "the broker is stopping");
        }
        addr
    }

    /// A connection of the management API's, which has logged the user in.
    pub fn accept_inside(&mut self, user: Name, vhost: Name) -> ConnectionAddr {
        let nowhere = std::net::SocketAddr::from(([0; 4], 0));
        let addr = self.accept(Peer::plain(nowhere, nowhere));
        if let Some(connection) = self.clients.touch(addr).filter(|it| !it.is_done()) {
            connection.open_inside(user, vhost);
        }
        addr
    }

    /// If not, the driver leaves the socket unread until [`Driver::resume_reading`].
    pub fn wants_input(&mut self, addr: ConnectionAddr) -> bool {
        find(&mut self.clients.slots, addr).is_some_and(|client| {
            client.is_deaf = !client.connection.wants_input();
            !client.is_deaf
        })
    }

    /// Has `read` fill a buffer for a connection that wants input, and acts on the bytes.
    /// An error other than `WouldBlock` ends the connection.
    pub fn read(
        &mut self,
        addr: ConnectionAddr,
        read: impl FnOnce(&mut [u8]) -> io::Result<usize>,
    ) {
        let Some(client) = find(&mut self.clients.slots, addr) else { return };
        let is_open = self.cx.gauges.is_gate_open(&self.cx.budget)
            && self.clients.at_gate.is_empty()
            && self.clients.awaiting_staging.is_empty()
            && !client.connection.is_rationed(&self.cx);
        let limit_bytes = if is_open { SOCKET_BATCH_BYTES } else { GATED_READ_BYTES };
        let kept_bytes = client.connection.unparsed().len();
        let cause = match self.clients.buffers.fill(client.connection.unparsed(), limit_bytes, read)
        {
            Ok(input) if input.bytes.len() > kept_bytes => {
                client.bytes[0] += (input.bytes.len() - kept_bytes) as u64;
                client.connection.receive(&input, &mut self.cx);
                self.clients.touch(addr);
                return;
            }
            Ok(_) => "the client closed the socket".into(),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => return,
            Err(error) => error.to_string(),
        };
        self.hang_up(addr, &cause);
    }

    /// The socket can take more.
    pub fn writable(&mut self, addr: ConnectionAddr) {
        self.clients.touch(addr);
    }

    /// The socket is dead.
    pub fn hang_up(&mut self, addr: ConnectionAddr, cause: &str) {
        if let Some(connection) = self.clients.touch(addr) {
            connection.hang_up(cause, &mut self.cx);
        }
    }

    /// The socket is dead, but is not being read. What the client had sent is still taken if the
    /// pause is a short one.
    pub fn lose_if_blocked(&mut self, addr: ConnectionAddr) {
        if self.cx.gauges.full_disks > 0 {
            self.hang_up(addr, "the socket died while its publishes were blocked");
        }
    }

    pub(super) fn credit_client(&mut self, addr: ConnectionAddr, bytes: usize) {
        self.cx.gauges.publishing_bytes -= bytes;
        if let Some(client) = find(&mut self.clients.slots, addr) {
            client.connection.credit(bytes);
            if client.connection.pause() == Some(Pause::Window) || client.connection.is_moving() {
                self.clients.touch(addr);
            }
        }
    }

    /// Whether one of those that wait for the shard could now go on.
    pub(super) fn can_resume_waiting(&self) -> bool {
        let (gauges, budget) = (&self.cx.gauges, &self.cx.budget);
        let may_stage =
            !self.clients.awaiting_staging.is_empty() && gauges.has_staging_room(budget);
        (may_stage || !self.clients.at_gate.is_empty()) && gauges.is_gate_open(budget)
    }

    fn wake_first_waiting(&mut self) {
        let clients = &mut self.clients;
        let may_stage = self.cx.gauges.has_staging_room(&self.cx.budget);
        let staging = clients.awaiting_staging.pop_front_if(|_| may_stage);
        let Some(addr) = staging.or_else(|| clients.at_gate.pop_front()) else { return };
        match find(&mut clients.slots, addr) {
            Some(client) if staging.is_some() => client.awaits_staging = false,
            Some(client) => client.awaits_gate = false,
            None => {}
        }
        clients.touch(addr);
    }

    /// Returns false if there was none to resume.
    pub(super) fn resume_next_client(&mut self) -> bool {
        if self.can_resume_waiting() {
            self.wake_first_waiting();
        } else if self.clients.to_resume.is_empty() {
            return false;
        }
        if let Some(addr) = self.clients.to_resume.pop_front()
            && let Some(client) = find(&mut self.clients.slots, addr)
        {
            client.will_resume = false;
            client.connection.resume(&mut self.cx);
            if !std::mem::replace(&mut client.will_flush, true) {
                self.clients.to_flush.push(addr);
            }
        }
        true
    }

    pub(super) fn flush_clients(&mut self, driver: &mut impl Driver) {
        let clients = &mut self.clients;
        for addr in clients.to_flush.drain(..) {
            let Some(client) = find(&mut clients.slots, addr) else { continue };
            let connection = &mut client.connection;
            client.will_flush = false;
            connection.flush(
                &mut DriverSocket(driver, addr, &mut client.bytes[1]),
                &mut clients.scratch,
                &mut self.cx,
            );
            if connection.is_done() {
                clients.slots.remove(addr.slot as usize);
                driver.close(addr);
            } else if let Some(shard) = connection.destination().filter(|_| !self.stop.has_begun())
            {
                let client = clients.slots.remove(addr.slot as usize);
                driver.hand_over(addr, shard, clients.moves.see_off(client, &mut self.cx));
            } else if connection.can_go_on() && !std::mem::replace(&mut client.will_resume, true) {
                clients.to_resume.push_back(addr);
            } else if connection.pause() == Some(Pause::Gate) {
                if !std::mem::replace(&mut client.awaits_gate, true) {
                    clients.at_gate.push_back(addr);
                }
            } else if connection.pause() == Some(Pause::Staging) {
                if !std::mem::replace(&mut client.awaits_staging, true) {
                    clients.awaiting_staging.push_back(addr);
                }
            } else if client.is_deaf && connection.wants_input() {
                client.is_deaf = false;
                driver.resume_reading(addr);
            }
        }
    }

    /// `act` returns whether the connection has changed.
    pub(super) fn visit_clients(&mut self, act: fn(&mut Connection, &mut Context) -> bool) {
        let slots = self.clients.slots.iter_mut().map(|(_, client)| &mut client.connection);
        let changed: Vec<_> =
            slots.filter_map(|it| act(it, &mut self.cx).then(|| it.addr())).collect();
        changed.into_iter().for_each(|addr| _ = self.clients.touch(addr));
    }

    pub(super) fn tick_clients(&mut self) {
        self.visit_clients(Connection::tick);
        self.cx.gauges.staging_contended = false;
        self.clients.buffers.trim();
    }
}
