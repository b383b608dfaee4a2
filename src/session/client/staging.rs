//! The memory of one connection's unfinished messages and open transactions.
//!
//! Small amounts count against the shard's budget. Past that, one connection at a time may finish a
//! message, so that somebody always does. A large message has a [`Lease`] instead.
//!
//! A connection that keeps memory while it asks for more could wait for another that does the same.
//! That is so with a transaction, and with large messages on several channels at once. Such a
//! connection takes room piecemeal only while there is enough left for any one of them to finish.
//! Otherwise it waits for a *reserve*: a lease for all that a connection may stage.

use super::Pause;
use super::gauges::Gauges;
use crate::base::error::{Error, ErrorKind};
use crate::base::ids::ConnectionAddr;
use crate::base::lease::{Hoard, Lease};
use crate::base::limits::{KIB, STALL_MS, TICK_MS};
use crate::base::memory::Use;
use crate::session::Context;

/// So much a connection may stage when the shard's budget is spent, so that small messages move.
const FREE_BYTES: usize = 16 * KIB;
/// The same when as much again is taken, which needs very many connections.
const FREE_MIN_BYTES: usize = KIB;
/// One that waits for a lease while it holds another is given up after this many times [`STALL_MS`].
const HOLDING_PATIENCE: u64 = 4;

pub struct Staging {
    addr: ConnectionAddr,
    /// What has no lease of its own, and how much of that the shard's gauge has.
    small_bytes: usize,
    counted_bytes: usize,
    /// The whole size of each message that has one.
    leased_bytes: usize,
    /// How many of those have yet to arrive in full.
    arriving: usize,
    /// The lease that it waits for, or else what is left of its reserve.
    lease: Option<Lease>,
    /// Whether it has ever had a transaction, or two large messages at once.
    may_hoard: bool,
    has_transactions: bool,
    /// As of the last tick.
    hoard: Option<Hoard>,
    /// For how long what it has staged has not grown, although it could have.
    stalled_ms: u64,
}

fn exceeded(cx: &Context) -> Error {
    ErrorKind::ResourceExhausted.because(format_args!(
        "unfinished messages and open transactions exceed {} bytes on this connection",
        cx.budget.connection_staging_bytes
    ))
}

impl Staging {
    pub(super) fn new(addr: ConnectionAddr) -> Self {
        Self {
            addr,
            small_bytes: 0,
            counted_bytes: 0,
            leased_bytes: 0,
            arriving: 0,
            lease: None,
            may_hoard: false,
            has_transactions: false,
            hoard: None,
            stalled_ms: 0,
        }
    }

    pub(in crate::session) fn note_transactions(&mut self) {
        (self.has_transactions, self.may_hoard) = (true, true);
    }

    fn has_reserve(&self) -> bool {
        self.lease.as_ref().is_some_and(Lease::is_granted)
    }

    /// Whether a message that has its lease is still arriving. Its frames need no other room.
    pub fn is_receiving_large(&self) -> bool {
        self.arriving > 0
    }

    /// Whether it may stage more small bytes.
    pub fn admit(&mut self, cx: &mut Context) -> Result<(), Pause> {
        let (staged_bytes, budget_bytes) = (cx.gauges.staged_bytes, cx.budget.staging_bytes);
        let free_bytes = if staged_bytes > 2 * budget_bytes { FREE_MIN_BYTES } else { FREE_BYTES };
        if self.counted_bytes < free_bytes {
            return Ok(());
        }
        // Any number of messages can begin while the shard takes publishes. They must not all end
        // once it has stopped.
        if !cx.gauges.takes_publishes(&cx.budget) {
            return Err(Pause::ShardWindow);
        } else if staged_bytes <= budget_bytes {
            return Ok(());
        } else if self.has_transactions {
            cx.gauges.is_staging_contended = true;
            return self.await_lease(self.reserve_bytes(cx), cx);
        }
        let gauges = &mut cx.gauges;
        if *gauges.staging_overdraft.get_or_insert(self.addr) != self.addr {
            gauges.is_staging_contended = true;
            return Err(Pause::Staging);
        }
        Ok(())
    }

    /// What a reserve must add to the leases that it has.
    fn reserve_bytes(&self, cx: &Context) -> usize {
        let share_bytes = cx.account.pool().share_bytes(Use::LargeMessages);
        cx.budget.connection_staging_bytes.min(share_bytes).saturating_sub(self.leased_bytes)
    }

    fn await_lease(&mut self, bytes: usize, cx: &mut Context) -> Result<(), Pause> {
        let request = if self.leased_bytes > 0 { Lease::request_urgently } else { Lease::request };
        if !self.lease.get_or_insert_with(|| request(cx.account.pool(), bytes)).poll() {
            return Err(Pause::Lease);
        }
        self.count(&mut cx.gauges);
        Ok(())
    }

    /// Fails if so many more bytes would be more than any one connection may stage.
    pub fn check_room(&self, bytes: usize, cx: &Context) -> Result<(), Error> {
        match self.small_bytes + self.leased_bytes + bytes <= cx.budget.connection_staging_bytes {
            true => Ok(()),
            false => Err(exceeded(cx)),
        }
    }

    /// Room for a large message that is about to arrive. [`Staging::end_large`] must follow.
    pub fn begin_large(&mut self, bytes: usize, cx: &mut Context) -> Result<Lease, Pause> {
        let pool = cx.account.pool().clone();
        let share_bytes = pool.share_bytes(Use::LargeMessages);
        // It cannot wait for what it holds itself.
        let needed_bytes = bytes.min(share_bytes.saturating_sub(self.leased_bytes));
        self.lease.take_if(|it| it.is_granted() && it.bytes() < needed_bytes);
        let spare_bytes = share_bytes.checked_sub(cx.budget.connection_staging_bytes + bytes);
        let piece = spare_bytes
            .filter(|_| self.may_hoard && self.lease.is_none() && !pool.has_waiting_leases())
            .and_then(|lent_max_bytes| Lease::at_once(&pool, bytes, lent_max_bytes));
        let lease = match piece {
            Some(lease) => lease,
            None => {
                let reserve_bytes = if self.may_hoard { self.reserve_bytes(cx) } else { 0 };
                self.await_lease(needed_bytes.max(reserve_bytes), cx)?;
                let lease = self.lease.as_mut().expect("it is granted").split_off(bytes);
                self.lease.take_if(|_| !self.may_hoard);
                lease
            }
        };
        self.may_hoard |= self.arriving > 0;
        (self.leased_bytes, self.arriving) = (self.leased_bytes + bytes, self.arriving + 1);
        self.count(&mut cx.gauges);
        Ok(lease)
    }

    /// The message has arrived, or never will.
    pub fn end_large(&mut self, bytes: usize, gauges: &mut Gauges) {
        self.arriving -= 1;
        self.unstage_large(bytes, gauges);
    }

    /// A transaction keeps a large message.
    pub(in crate::session) fn stage_large(&mut self, bytes: usize) {
        self.leased_bytes += bytes;
    }

    pub(in crate::session) fn unstage_large(&mut self, bytes: usize, gauges: &mut Gauges) {
        self.leased_bytes -= bytes;
        self.unstage(0, gauges);
    }

    /// A trickle earns time in proportion to its bytes, at about a megabyte a second.
    pub fn note_progress(&mut self, bytes: usize) {
        self.stalled_ms = self.stalled_ms.saturating_sub((bytes / KIB) as u64);
    }

    pub fn stage(&mut self, bytes: usize, gauges: &mut Gauges) {
        self.small_bytes += bytes;
        self.note_progress(bytes);
        self.count(gauges);
    }

    pub fn unstage(&mut self, bytes: usize, gauges: &mut Gauges) {
        self.small_bytes -= bytes;
        if self.small_bytes < FREE_BYTES && self.leased_bytes == 0 {
            self.lease.take_if(|it| it.is_granted());
        }
        self.count(gauges);
        if self.counted_bytes < FREE_MIN_BYTES {
            self.end_overdraft(gauges);
        }
    }

    /// It has finished a message, so it is another connection's turn.
    pub(in crate::session) fn end_overdraft(&self, gauges: &mut Gauges) {
        gauges.staging_overdraft.take_if(|holder| *holder == self.addr);
    }

    fn count(&mut self, gauges: &mut Gauges) {
        let bytes = if self.has_reserve() { 0 } else { self.small_bytes };
        gauges.staged_bytes = gauges.staged_bytes - self.counted_bytes + bytes;
        self.counted_bytes = bytes;
    }

    /// Gives up its place in the line for a lease, as it is no longer paused for that.
    #[inline]
    pub fn stop_waiting(&mut self) {
        self.lease.take_if(|it| !it.is_granted());
    }

    /// Fails if the connection has long sat on memory that others are waiting for.
    pub fn tick(&mut self, pause: Option<Pause>, cx: &Context) -> Result<(), Error> {
        let has_leases = self.leased_bytes > 0 || self.has_reserve();
        self.hoard = (has_leases && self.has_transactions).then(|| Hoard::new(cx.account.pool()));
        let is_counted = self.counted_bytes > FREE_BYTES
            || self.counted_bytes > 0 && cx.gauges.staging_overdraft == Some(self.addr);
        self.stalled_ms = match pause {
            _ if !has_leases && !is_counted => 0,
            None | Some(Pause::Output | Pause::StorageQuota) => self.stalled_ms + TICK_MS,
            Some(Pause::Lease) if has_leases => self.stalled_ms + TICK_MS / HOLDING_PATIENCE,
            Some(_) => 0,
        };
        let is_needed = has_leases && cx.account.pool().has_waiting_leases()
            || is_counted && cx.gauges.is_staging_contended;
        if self.stalled_ms > STALL_MS && is_needed {
            return Err(ErrorKind::ResourceExhausted.because(format_args!(
                "{} bytes of unfinished messages or transactions have stalled, and the memory is needed",
                self.small_bytes + self.leased_bytes
            )));
        }
        Ok(())
    }

    pub(super) fn depart(&mut self, gauges: &mut Gauges) {
        gauges.staged_bytes -= std::mem::take(&mut self.counted_bytes);
        self.end_overdraft(gauges);
    }

    pub(super) fn arrive(&mut self, addr: ConnectionAddr, gauges: &mut Gauges) {
        self.addr = addr;
        self.count(gauges);
    }

    /// Its part in `Shard::balances`.
    pub fn balances(&self, note: &mut impl FnMut(&'static str, i64)) {
        note("bytes staged", (self.small_bytes + self.leased_bytes) as i64);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::limits::MIB;
    use crate::session::tests::{connection, context};

    fn stagings<const N: usize>() -> [Staging; N] {
        std::array::from_fn(|slot| Staging::new(connection(slot as u32)))
    }

    #[test]
    fn past_the_budget_one_connection_stages_on_and_the_others_wait_for_it() {
        let (cx, [mut first, mut second]) = (&mut context(), stagings());
        let half_bytes = cx.budget.staging_bytes / 2 + 1;
        first.stage(half_bytes, &mut cx.gauges);
        second.stage(half_bytes, &mut cx.gauges);
        assert_eq!((first.admit(cx), second.admit(cx)), (Ok(()), Err(Pause::Staging)));
        first.unstage(half_bytes, &mut cx.gauges);
        assert_eq!(second.admit(cx), Ok(()));
    }

    #[test]
    fn a_stalled_connection_fails_only_if_another_needs_the_room() {
        let (cx, [mut staging]) = (&mut context(), stagings());
        staging.stage(MIB, &mut cx.gauges);
        assert!((0..100).all(|_| staging.tick(None, cx).is_ok()));
        cx.gauges.is_staging_contended = true;
        assert!(staging.tick(None, cx).is_err());
        assert!(staging.tick(Some(Pause::ShardWindow), cx).is_ok());
    }

    #[test]
    fn transactions_of_large_messages_that_overfill_the_room_together_all_finish() {
        let (cx, mut stagings) = (&mut context(), stagings::<8>());
        let count = cx.budget.connection_staging_bytes / MIB;
        let mut held = stagings.each_ref().map(|_| Some(Vec::new()));
        stagings.iter_mut().for_each(Staging::note_transactions);
        for _ in 0..stagings.len() * count {
            for (staging, held) in stagings.iter_mut().zip(&mut held) {
                let Some(leases) = held else { continue };
                leases.extend(staging.begin_large(MIB, cx).ok());
                if leases.len() == count {
                    (0..count).for_each(|_| staging.end_large(MIB, &mut cx.gauges));
                    *held = None;
                }
            }
        }
        assert!(held.iter().all(Option::is_none));
        assert_eq!(cx.account.pool().lent_bytes(Use::LargeMessages), 0);
    }
}
