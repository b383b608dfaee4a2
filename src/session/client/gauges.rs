//! What the connections of one shard hold between them.

use crate::base::ids::ConnectionAddr;
use crate::base::limits::{LIGHT_READ_BYTES, WINDOW_MIN_BYTES};
use crate::base::memory::Use;
use crate::base::settings::Budget;

/// A read once paused connections fill their share. It is a sixth of what a connection takes anyway.
const TINY_READ_BYTES: usize = 512;

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Gauges {
    /// Published, and not yet taken by queues.
    pub(super) publishing_bytes: usize,
    /// In unfinished messages and open transactions that no lease covers.
    pub(super) staged_bytes: usize,
    /// The one connection that may stage beyond the budget, so that somebody always finishes.
    pub(super) staging_overdraft: Option<ConnectionAddr>,
    /// Whether another has had to wait for that one since the last tick.
    pub(super) is_staging_contended: bool,
    /// In what has been read for connections that are paused.
    pub(super) input_bytes: usize,
    /// In what sockets have yet to take and what has yet to be traced, other than large messages.
    pub(in crate::session) output_bytes: usize,
    /// In connections, sessions and consumers.
    pub(super) client_bytes: usize,
    /// In the replies and requests of clients that do not read.
    pub(super) unread_bytes: usize,
    /// In direct replies that their requesters have yet to read.
    pub(super) direct_reply_bytes: usize,
    /// In the records of unacknowledged deliveries.
    pub(in crate::session) tracking_bytes: usize,
    pub(in crate::session) consumers: usize,
    /// How many shards have no room on the disk.
    full_disks: usize,
    /// How many have no memory to index more messages.
    full_indexes: usize,
    /// In a cluster: whether the node's lease has lapsed, so that its topology may be out of date.
    pub is_suspended: bool,
}

impl Gauges {
    /// Whether the shard takes publishes.
    #[inline]
    pub fn takes_publishes(&self, budget: &Budget) -> bool {
        !self.is_store_full()
            && !self.is_suspended
            && self.publishing_bytes <= budget.publishing_bytes
    }

    pub fn has_staging_room(&self, budget: &Budget) -> bool {
        self.staged_bytes <= budget.staging_bytes || self.staging_overdraft.is_none()
    }

    /// The window that a consumer gets now. The more consumers there are, the smaller it is.
    pub(in crate::session) fn consumer_window_bytes(&self, budget: &Budget) -> usize {
        let share = budget.delivering_bytes / self.consumers.max(1);
        share.min(budget.consumer_window_bytes).max(WINDOW_MIN_BYTES)
    }

    /// Whether all publishers wait, for the disk or for an index.
    #[inline]
    pub fn is_store_full(&self) -> bool {
        self.is_disk_full() || self.is_index_full()
    }

    pub fn is_index_full(&self) -> bool {
        self.full_indexes > 0
    }

    /// As [`Gauges::note_disk`], for one shard's index.
    pub fn note_index(&mut self, is_full: bool) -> bool {
        self.full_indexes =
            if is_full { self.full_indexes + 1 } else { self.full_indexes.strict_sub(1) };
        self.full_indexes == usize::from(is_full)
    }

    pub fn is_disk_full(&self) -> bool {
        self.full_disks > 0
    }

    /// One shard's disk has filled up, or has room again. Returns whether that changes
    /// [`Gauges::is_disk_full`].
    pub fn note_disk(&mut self, is_full: bool) -> bool {
        self.full_disks = if is_full { self.full_disks + 1 } else { self.full_disks.strict_sub(1) };
        self.full_disks == usize::from(is_full)
    }

    /// For what the broker has published itself.
    pub(in crate::session) fn take_window(&mut self, bytes: usize) {
        self.publishing_bytes += bytes;
    }

    /// Queues have taken publishes, whether or not their connection is still there.
    pub fn return_window(&mut self, bytes: usize) {
        self.publishing_bytes -= bytes;
    }

    /// After the tick of every connection.
    pub fn end_tick(&mut self) {
        self.is_staging_contended = false;
    }

    pub fn consumers(&self) -> usize {
        self.consumers
    }

    /// How much to read from a socket whose input may have to wait in its connection.
    pub fn small_read_bytes(&self, budget: &Budget) -> usize {
        if self.input_bytes > 2 * budget.input_bytes { TINY_READ_BYTES } else { LIGHT_READ_BYTES }
    }

    /// Whether paused connections hold little enough for others to get whole reads.
    pub fn has_input_room(&self, budget: &Budget) -> bool {
        self.input_bytes <= budget.input_bytes
    }

    /// What the shard's account is to be charged for them.
    pub fn by_use(&self) -> [(Use, usize); 6] {
        [
            (Use::Publishing, self.publishing_bytes),
            (Use::Staging, self.staged_bytes),
            (Use::Input, self.input_bytes),
            (Use::Output, self.output_bytes),
            (Use::Clients, self.client_bytes),
            (Use::Tracking, self.tracking_bytes),
        ]
    }

    /// Their part in `Shard::balances`.
    pub fn balances(&self, note: &mut impl FnMut(&'static str, i64)) {
        note("bytes being published", self.publishing_bytes as i64);
        note("bytes staged", self.staged_bytes as i64);
        note("bytes of output", self.output_bytes as i64);
        note("bytes of delivery records", self.tracking_bytes as i64);
        note("bytes of direct replies", self.direct_reply_bytes as i64);
        note("consumers", -(self.consumers as i64));
        note("full disks", self.full_disks as i64);
    }
}
