//! A shard's connections: reading for them, resuming them and writing for them.

mod migration;
mod read_buffers;

use std::collections::{BTreeSet, VecDeque};
use std::io::{self, IoSlice};

use slab::Slab;

pub use self::migration::MigratingConnection;
use self::migration::MigrationTotals;
use self::read_buffers::ReadBuffers;
use super::driver::Driver;
use crate::base::ids::{ConnectionAddr, Name};
use crate::base::limits::REPORT_ROWS;
use crate::base::peer::Peer;
use crate::command::outbox::window_bytes;
use crate::command::{DirectReplyAddr, Publisher};
use crate::message::Batch;
use crate::protocol::amqp091::server::{Connection, Scratch, Socket};
use crate::session::{Context, Pause};
use crate::stats::{ConnectionReport, ShardReport, SocketBytes};
use crate::topology::{Change, Entity};

/// A connection, and which of the lines in [`Connections`] it is in.
struct Slot {
    connection: Connection,
    bytes: SocketBytes,
    will_resume: bool,
    will_flush: bool,
    awaits_window: bool,
    awaits_staging: bool,
    awaits_lease: bool,
    /// Whether the driver has been told that it wants no input.
    is_reading_paused: bool,
}

#[derive(Default)]
pub(super) struct Connections {
    slots: Slab<Box<Slot>>,
    /// Tells a connection from earlier ones in its slot.
    generation: u32,
    to_resume: VecDeque<ConnectionAddr>,
    to_flush: Vec<ConnectionAddr>,
    /// Those that are paused for something that the whole shard lacks, in the order of arrival. There
    /// are two lines, as the connection that may stage beyond the budget may be waiting for the window.
    awaiting_window: VecDeque<ConnectionAddr>,
    awaiting_staging: VecDeque<ConnectionAddr>,
    /// Those that wait for a lease. All try again when the pool's count of changes is no longer this.
    awaiting_lease: Vec<ConnectionAddr>,
    lease_changes: u64,
    buffers: ReadBuffers,
    scratch: Scratch,
    /// Whether changes have been applied that the connections have yet to follow.
    have_rights_changed: bool,
    have_timeouts_changed: bool,
    is_stopping: bool,
    /// Direct replies whose requester was gone.
    dropped_replies: u64,
    migrations: MigrationTotals,
}

#[inline]
fn find(slots: &mut Slab<Box<Slot>>, addr: ConnectionAddr) -> Option<&mut Slot> {
    slots.get_mut(addr.slot as usize).map(|it| &mut **it).filter(|it| it.connection.addr() == addr)
}

/// Adds a connection to a line, unless its flag says that it is there.
#[inline]
fn line_up(line: &mut impl Extend<ConnectionAddr>, is_in_line: &mut bool, addr: ConnectionAddr) {
    if !std::mem::replace(is_in_line, true) {
        line.extend([addr]);
    }
}

struct DriverSocket<'a, D> {
    driver: &'a mut D,
    addr: ConnectionAddr,
    bytes: &'a mut SocketBytes,
}

impl<D: Driver> Socket for DriverSocket<'_, D> {
    fn write(&mut self, slices: &[IoSlice]) -> Option<usize> {
        self.driver.write(self.addr, slices).inspect(|&taken| self.bytes.written += taken as u64)
    }

    fn held_bytes(&self) -> usize {
        self.driver.held_bytes(self.addr)
    }

    fn queued_bytes(&self) -> usize {
        self.driver.queued_bytes(self.addr)
    }
}

impl Connections {
    pub(super) fn is_empty(&self) -> bool {
        self.slots.is_empty()
    }

    pub(super) fn accept(&mut self, peer: Peer, cx: &Context) -> ConnectionAddr {
        let addr = self.next_addr(cx);
        self.insert(Connection::new(addr, peer), SocketBytes::default())
    }

    pub(super) fn adopt(
        &mut self,
        migrating: MigratingConnection,
        cx: &mut Context,
    ) -> ConnectionAddr {
        let (mut connection, bytes) = *migrating.0;
        self.migrations.note_arrival(&connection);
        connection.arrive(self.next_addr(cx), cx);
        self.insert(connection, bytes)
    }

    fn next_addr(&mut self, cx: &Context) -> ConnectionAddr {
        self.generation = self.generation.wrapping_add(1);
        ConnectionAddr {
            shard: cx.outbox.shard(),
            slot: self.slots.vacant_key() as u32,
            generation: self.generation,
        }
    }

    fn insert(&mut self, connection: Connection, bytes: SocketBytes) -> ConnectionAddr {
        let addr = connection.addr();
        let slot = Slot {
            connection,
            bytes,
            will_resume: false,
            will_flush: false,
            awaits_window: false,
            awaits_staging: false,
            awaits_lease: false,
            is_reading_paused: false,
        };
        assert_eq!(self.slots.insert(slot.into()), addr.slot as usize);
        self.touch(addr);
        addr
    }

    /// A connection that is about to change. It will be resumed and flushed in this turn.
    #[inline]
    pub(super) fn touch(&mut self, addr: ConnectionAddr) -> Option<&mut Connection> {
        let slot = find(&mut self.slots, addr)?;
        if slot.connection.pause().is_some() {
            line_up(&mut self.to_resume, &mut slot.will_resume, addr);
        }
        line_up(&mut self.to_flush, &mut slot.will_flush, addr);
        Some(&mut slot.connection)
    }

    pub(super) fn touch_all(&mut self) {
        self.for_each(|_| {});
    }

    /// Those that are touched first are read first, and may take all the room that a vhost has. So
    /// the order begins at a place that changes with the time.
    pub(super) fn touch_vhosts(&mut self, vhosts: &BTreeSet<Name>, now_ms: u64) {
        if !vhosts.is_empty() {
            let theirs = self.connections().filter(|it| vhosts.contains(it.client().vhost()));
            let mut addrs = Vec::from_iter(theirs.map(Connection::addr));
            let first = now_ms as usize % addrs.len().max(1);
            addrs.rotate_left(first);
            addrs.into_iter().for_each(|addr| _ = self.touch(addr));
        }
    }

    pub(super) fn get(&self, addr: ConnectionAddr) -> Option<&Connection> {
        self.slots.get(addr.slot as usize).map(|it| &it.connection).filter(|it| it.addr() == addr)
    }

    /// Touches every connection, and then shows it to `act`.
    pub(super) fn for_each(&mut self, mut act: impl FnMut(&mut Connection)) {
        for addr in self.connections().map(Connection::addr).collect::<Vec<_>>() {
            self.touch(addr).into_iter().for_each(&mut act);
        }
    }

    /// Touches only those for which `act` returns true.
    fn visit(&mut self, cx: &mut Context, act: fn(&mut Connection, &mut Context) -> bool) {
        let connections = self.slots.iter_mut().map(|(_, slot)| &mut slot.connection);
        let changed: Vec<_> = connections.filter_map(|it| act(it, cx).then(|| it.addr())).collect();
        changed.into_iter().for_each(|addr| _ = self.touch(addr));
    }

    pub(super) fn wants_input(&mut self, addr: ConnectionAddr) -> bool {
        find(&mut self.slots, addr).is_some_and(|slot| {
            slot.is_reading_paused = !slot.connection.wants_input();
            !slot.is_reading_paused
        })
    }

    pub(super) fn read(
        &mut self,
        addr: ConnectionAddr,
        read: impl FnOnce(&mut [u8]) -> io::Result<usize>,
        cx: &mut Context,
    ) {
        let Some(Slot { connection, bytes, .. }) = find(&mut self.slots, addr) else { return };
        let flows_freely = cx.gauges.takes_publishes(&cx.budget)
            && connection.client().admit_by_quota(cx).is_ok()
            && self.awaiting_window.is_empty()
            && self.awaiting_staging.is_empty()
            && cx.gauges.has_input_room(&cx.budget)
            && !connection.client().footprint.needs_small_reads(cx);
        // What is read for a message that has its lease never has to wait in the connection.
        let limit_bytes =
            match flows_freely || connection.client().staging.is_receiving_only_large() {
                true => cx.budget.read_bytes,
                false => cx.gauges.small_read_bytes(&cx.budget),
            };
        let kept_bytes = connection.unparsed().len();
        match self.buffers.fill(connection.unparsed(), limit_bytes, &cx.budget, read) {
            Ok(input) if input.bytes.len() > kept_bytes => {
                let read_bytes = (input.bytes.len() - kept_bytes) as u64;
                bytes.read += read_bytes;
                cx.counters.socket_bytes.read += read_bytes;
                connection.receive(&input, cx);
                self.touch(addr);
            }
            Ok(_) => self.hang_up(addr, "the client closed the socket", cx),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            Err(error) => self.hang_up(addr, &error.to_string(), cx),
        }
    }

    pub(super) fn hang_up(&mut self, addr: ConnectionAddr, cause: &str, cx: &mut Context) {
        self.touch(addr).into_iter().for_each(|connection| connection.hang_up(cause, cx));
    }

    pub(super) fn deliver_direct_reply(
        &mut self,
        to: DirectReplyAddr,
        batch: Batch,
        replier: Publisher,
        cx: &mut Context,
    ) {
        let bytes = window_bytes(&batch, 1);
        if !self
            .touch(to.session.connection)
            .is_some_and(|it| it.deliver_direct_reply(to, batch, replier, cx))
        {
            self.dropped_replies += 1;
            cx.outbox.return_window(replier, bytes);
        }
    }

    pub(super) fn return_window(&mut self, addr: ConnectionAddr, bytes: usize, cx: &mut Context) {
        let Some(Slot { connection, .. }) = find(&mut self.slots, addr) else { return };
        connection.return_window(bytes, cx);
        if connection.pause() == Some(Pause::ClientWindow) || connection.client().is_migrating() {
            self.touch(addr);
        }
    }

    pub(super) fn resume_for_events(&mut self, cx: &mut Context) {
        self.visit(cx, |connection, _| connection.pause() == Some(Pause::Events));
    }

    pub(super) fn has_work(&self, cx: &Context) -> bool {
        !self.to_flush.is_empty()
            || !self.to_resume.is_empty()
            || self.can_resume_waiting(cx)
            || self.have_leases_changed(cx)
    }

    pub(super) fn await_leases(&self) -> bool {
        !self.awaiting_lease.is_empty()
    }

    /// Whether one of those may get its lease now.
    pub(super) fn have_leases_changed(&self, cx: &Context) -> bool {
        self.await_leases() && self.lease_changes != cx.account.pool().lease_changes()
    }

    #[inline]
    pub(super) fn retry_leases(&mut self, cx: &Context) {
        if self.have_leases_changed(cx) {
            self.lease_changes = cx.account.pool().lease_changes();
            for addr in std::mem::take(&mut self.awaiting_lease) {
                find(&mut self.slots, addr).into_iter().for_each(|slot| slot.awaits_lease = false);
                self.touch(addr);
            }
        }
    }

    /// Whether one of those that wait for the whole shard could now go on.
    #[inline]
    fn can_resume_waiting(&self, cx: &Context) -> bool {
        let may_stage = !self.awaiting_staging.is_empty() && cx.gauges.has_staging_room(&cx.budget);
        (may_stage || !self.awaiting_window.is_empty()) && cx.gauges.takes_publishes(&cx.budget)
    }

    fn wake_first_waiting(&mut self, cx: &Context) {
        let staging =
            self.awaiting_staging.pop_front_if(|_| cx.gauges.has_staging_room(&cx.budget));
        let Some(addr) = staging.or_else(|| self.awaiting_window.pop_front()) else { return };
        match find(&mut self.slots, addr) {
            Some(slot) if staging.is_some() => slot.awaits_staging = false,
            Some(slot) => slot.awaits_window = false,
            None => {}
        }
        self.touch(addr);
    }

    /// Returns false if there was none to resume.
    pub(super) fn resume_next(&mut self, cx: &mut Context) -> bool {
        if self.can_resume_waiting(cx) {
            self.wake_first_waiting(cx);
        } else if self.to_resume.is_empty() {
            return false;
        }
        if let Some(addr) = self.to_resume.pop_front()
            && let Some(slot) = find(&mut self.slots, addr)
        {
            slot.will_resume = false;
            slot.connection.resume(cx);
            line_up(&mut self.to_flush, &mut slot.will_flush, addr);
        }
        true
    }

    /// Writes for those that were touched, and puts each in the line for what it waits for.
    pub(super) fn flush(&mut self, driver: &mut impl Driver, cx: &mut Context) {
        for addr in self.to_flush.drain(..) {
            let Some(slot) = find(&mut self.slots, addr) else { continue };
            let connection = &mut slot.connection;
            slot.will_flush = false;
            let written_before = slot.bytes.written;
            connection.flush(
                &mut DriverSocket { driver, addr, bytes: &mut slot.bytes },
                &mut self.scratch,
                cx,
            );
            cx.counters.socket_bytes.written += slot.bytes.written - written_before;
            if connection.is_done() {
                self.slots.remove(addr.slot as usize);
                driver.close(addr);
            } else if let Some(shard) = connection.destination().filter(|_| !self.is_stopping) {
                let Slot { mut connection, bytes, .. } = *self.slots.remove(addr.slot as usize);
                connection.depart(cx);
                self.migrations.note_departure(&connection);
                driver.hand_over(addr, shard, MigratingConnection((connection, bytes).into()));
            } else if connection.can_resume() {
                line_up(&mut self.to_resume, &mut slot.will_resume, addr);
            } else if connection.pause() == Some(Pause::ShardWindow) {
                line_up(&mut self.awaiting_window, &mut slot.awaits_window, addr);
            } else if connection.pause() == Some(Pause::Staging) {
                line_up(&mut self.awaiting_staging, &mut slot.awaits_staging, addr);
            } else if connection.pause() == Some(Pause::Lease) {
                line_up(&mut self.awaiting_lease, &mut slot.awaits_lease, addr);
            } else if slot.is_reading_paused && connection.wants_input() {
                slot.is_reading_paused = false;
                driver.resume_reading(addr);
            }
        }
    }

    pub(super) fn tick(&mut self, cx: &mut Context) {
        self.visit(cx, Connection::tick);
        cx.gauges.end_tick();
        self.buffers.trim();
    }

    /// [`Connections::follow_changes`] must follow, once for any number of changes.
    pub(super) fn apply(&mut self, change: &Change, cx: &mut Context) {
        match change {
            Change::Remove(Entity::User(_) | Entity::Vhost(_)) => {
                self.visit(cx, Connection::close_if_orphaned)
            }
            Change::Remove(Entity::Permission(_))
            | Change::Replace {
                new: Entity::User(_) | Entity::Vhost(_) | Entity::Permission(_),
                ..
            } => self.have_rights_changed = true,
            Change::Replace { old: Entity::Queue(old), new: Entity::Queue(new) } => {
                self.have_timeouts_changed |=
                    old.settings.consumer_timeout_ms != new.settings.consumer_timeout_ms;
            }
            _ => {}
        }
    }

    /// Rights are checked at once. Timeouts wait until the shard `is_up_to_date`.
    pub(super) fn follow_changes(&mut self, is_up_to_date: bool, cx: &mut Context) {
        if std::mem::take(&mut self.have_rights_changed) {
            self.visit(cx, Connection::recheck_rights);
        }
        if is_up_to_date && std::mem::take(&mut self.have_timeouts_changed) {
            self.slots.iter_mut().for_each(|(_, slot)| slot.connection.update_timeouts(cx));
        }
    }

    /// From now on no connection moves.
    pub(super) fn begin_stop(&mut self) {
        self.is_stopping = true;
    }

    pub(super) fn connections(&self) -> impl Iterator<Item = &Connection> {
        self.slots.iter().map(|(_, slot)| &slot.connection)
    }

    pub(super) fn add_to(&self, totals: &mut ShardReport) {
        totals.dropped_replies = self.dropped_replies;
        self.connections().for_each(|connection| connection.add_to(totals));
        self.migrations.complete(totals);
    }

    pub(super) fn reports(&self, from_slot: u32, cx: &Context) -> Vec<ConnectionReport> {
        let (mut reports, mut rows) = (Vec::new(), 0);
        let slots = (from_slot as usize..self.slots.capacity()).filter_map(|it| self.slots.get(it));
        for report in slots.filter_map(|it| it.connection.report(it.bytes, cx)) {
            rows += 1 + report.channels.iter().map(|it| 1 + it.consumers.len()).sum::<usize>();
            reports.push(report);
            if rows >= REPORT_ROWS {
                break;
            }
        }
        reports
    }
}
