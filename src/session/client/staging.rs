//! The memory of one connection's unfinished messages and open transactions.
//!
//! Small amounts count against the shard's budget. Past that, one connection at a time may finish a
//! message, so that somebody always does. A large message has a [`Lease`] instead.
//!
//! A transaction keeps memory while it asks for more, and so do messages on several channels at
//! once. Past the budget, those take their room through a [`Reserve`].

use super::Pause;
use super::gauges::Gauges;
use super::reserve::{Need, Reserve};
use crate::base::error::{Error, ErrorKind};
use crate::base::ids::ConnectionAddr;
use crate::base::lease::{Hoard, Lease};
use crate::base::limits::{KIB, LARGE_STALL_MS, STALL_MS, TICK_MS};
use crate::session::Context;

/// So much a connection may stage when the shard's budget is spent, so that small messages move.
const FREE_BYTES: usize = 16 * KIB;
/// The same when as much again is taken, which needs very many connections.
const FREE_MIN_BYTES: usize = KIB;
/// One that waits for a lease while it holds another is given up after this many times [`STALL_MS`].
/// That outlasts a consumer which has the room and does not read.
const HOLDING_PATIENCE: u64 = 20;

pub struct Staging {
    addr: ConnectionAddr,
    /// What has no lease of its own, and how much of that the shard's gauge has.
    small_bytes: usize,
    counted_bytes: usize,
    /// The whole size of each message that has one.
    leased_bytes: usize,
    /// How many of those have yet to arrive in full.
    arriving: usize,
    /// How many messages have begun to arrive, with a lease or without.
    unfinished: usize,
    reserve: Reserve,
    /// Whether it has ever had a transaction, or asked for room beside room that it had.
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
            unfinished: 0,
            reserve: Reserve::default(),
            may_hoard: false,
            has_transactions: false,
            hoard: None,
            stalled_ms: 0,
        }
    }

    pub(in crate::session) fn note_transactions(&mut self) {
        (self.has_transactions, self.may_hoard) = (true, true);
    }

    /// Whether a message that has its lease is still arriving. Its frames need no other room.
    pub fn is_receiving_large(&self) -> bool {
        self.arriving > 0
    }

    /// The same, with no other message under way.
    pub fn is_receiving_only_large(&self) -> bool {
        self.arriving > 0 && self.arriving == self.unfinished
    }

    pub fn begin_message(&mut self) {
        self.unfinished += 1;
    }

    /// The message has arrived, or never will.
    pub fn end_message(&mut self) {
        self.unfinished -= 1;
    }

    /// Whether it may stage more small bytes.
    pub fn admit(&mut self, cx: &mut Context) -> Result<(), Pause> {
        let (staged_bytes, budget_bytes) = (cx.gauges.staged_bytes, cx.budget.staging_bytes);
        let free_bytes = if staged_bytes > 2 * budget_bytes { FREE_MIN_BYTES } else { FREE_BYTES };
        // Any number of messages can begin while the shard takes publishes. They must not all end
        // once it has stopped. Those of a transaction wait for the window when it commits.
        let ending_bytes = if self.has_transactions && self.unfinished <= 1 {
            self.counted_bytes
        } else {
            self.small_bytes
        };
        if ending_bytes >= free_bytes && !cx.gauges.takes_publishes(&cx.budget) {
            return Err(Pause::ShardWindow);
        } else if self.counted_bytes < free_bytes || staged_bytes <= budget_bytes {
            return Ok(());
        }
        // One that has a lease must not wait for the overdraft, whose holder may wait for a lease.
        if !self.has_transactions && !self.has_leases() {
            let gauges = &mut cx.gauges;
            if *gauges.staging_overdraft.get_or_insert(self.addr) != self.addr {
                gauges.is_staging_contended = true;
                return Err(Pause::Staging);
            } else if self.small_bytes
                <= 2 * (cx.budget.large_bytes + cx.settings.frame_max as usize)
            {
                return Ok(());
            }
        }
        (self.may_hoard, cx.gauges.is_staging_contended) = (true, true);
        let outcome = self.fill_reserve(self.small_bytes + cx.budget.large_bytes, cx);
        if outcome.is_ok() {
            self.end_overdraft(&mut cx.gauges);
        }
        outcome
    }

    fn has_leases(&self) -> bool {
        self.leased_bytes + self.reserve.bytes() > 0
    }

    fn fill_reserve(&mut self, bytes: usize, cx: &mut Context) -> Result<(), Pause> {
        let need = Need { leased_bytes: self.leased_bytes, bytes, is_receiving: self.arriving > 0 };
        let outcome = self.reserve.fill(need, cx);
        self.count(&mut cx.gauges);
        outcome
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
        self.may_hoard |= self.arriving > 0;
        if self.may_hoard {
            // What covers its small messages is not spare.
            self.fill_reserve(bytes + self.small_bytes - self.counted_bytes, cx)?;
        } else {
            self.reserve.fill_exactly(bytes, cx.account.pool())?;
        }
        let lease = self.reserve.take(bytes, cx.account.pool());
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
            self.reserve.release();
        }
        self.reserve.note_leased(self.leased_bytes);
        self.count(gauges);
        if self.counted_bytes < FREE_MIN_BYTES {
            self.end_overdraft(gauges);
        }
    }

    /// It has published a message. Unless it keeps others unfinished, it is another connection's turn.
    #[inline]
    pub(in crate::session) fn note_published(&self, gauges: &mut Gauges) {
        if self.unfinished == 0 {
            self.end_overdraft(gauges);
        }
    }

    fn end_overdraft(&self, gauges: &mut Gauges) {
        gauges.staging_overdraft.take_if(|holder| *holder == self.addr);
    }

    fn count(&mut self, gauges: &mut Gauges) {
        let bytes = self.small_bytes.saturating_sub(self.reserve.bytes());
        gauges.staged_bytes = gauges.staged_bytes - self.counted_bytes + bytes;
        self.counted_bytes = bytes;
    }

    /// Gives up its place in the line for a lease, as it is no longer paused for that.
    #[inline]
    pub fn stop_waiting(&mut self) {
        self.reserve.stop_waiting(self.leased_bytes);
    }

    /// Fails if the connection has long sat on memory that others are waiting for.
    pub fn tick(&mut self, pause: Option<Pause>, cx: &Context) -> Result<(), Error> {
        let has_leases = self.has_leases();
        self.hoard = (has_leases && self.has_transactions).then(|| Hoard::new(cx.account.pool()));
        let is_counted = self.counted_bytes > FREE_BYTES
            || self.counted_bytes > 0 && cx.gauges.staging_overdraft == Some(self.addr);
        self.stalled_ms = match pause {
            _ if !has_leases && !is_counted => 0,
            None | Some(Pause::Output | Pause::StorageQuota) => self.stalled_ms + TICK_MS,
            Some(Pause::Lease) if has_leases => self.stalled_ms + TICK_MS / HOLDING_PATIENCE,
            // On a full disk, only consumers can open the window, and they may need this room.
            Some(Pause::ShardWindow) if self.arriving > 0 => {
                self.stalled_ms + TICK_MS / HOLDING_PATIENCE
            }
            Some(_) => 0,
        };
        // A small transaction leaves the others a reserve, so its client has time for its work.
        let is_small = self.arriving == 0 && self.reserve.is_in_pieces(self.leased_bytes);
        let patience_ms = if is_small && pause.is_none() { LARGE_STALL_MS } else { STALL_MS };
        let is_awaited = has_leases && cx.account.pool().has_waiting_leases();
        if is_awaited && self.stalled_ms > patience_ms
            || is_counted && cx.gauges.is_staging_contended && self.stalled_ms > STALL_MS
        {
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
    use crate::base::ids::ShardId;
    use crate::base::limits::MIB;
    use crate::base::memory::{Account, Pool, Use};
    use crate::base::settings::Settings;
    use crate::session::tests::{connection, context};

    /// With room for one largest message, and none to borrow.
    fn tight_context() -> Context {
        let settings = Settings { memory_limit_bytes: 80 * MIB, ..Settings::default() };
        let account = Account::new(Pool::of(&settings));
        Context::new(ShardId(0), settings, account, [0; 32], 0)
    }

    fn stagings<const N: usize>() -> [Staging; N] {
        std::array::from_fn(|slot| Staging::new(connection(slot as u32)))
    }

    #[test]
    fn past_the_budget_one_connection_stages_on_and_the_others_wait_for_it() {
        let (cx, [mut others, mut first, mut second]) = (&mut context(), stagings());
        others.stage(cx.budget.staging_bytes - 100 * KIB, &mut cx.gauges);
        first.stage(64 * KIB, &mut cx.gauges);
        second.stage(64 * KIB, &mut cx.gauges);
        assert_eq!((first.admit(cx), second.admit(cx)), (Ok(()), Err(Pause::Staging)));
        first.unstage(64 * KIB, &mut cx.gauges);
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
    fn small_transactions_run_side_by_side_while_queued_messages_have_much_of_the_room() {
        let (cx, mut stagings) = (&mut tight_context(), stagings::<6>());
        let _queued = Lease::at_once(cx.account.pool(), 8 * MIB, 0).unwrap();
        let _leases = stagings.each_mut().map(|staging| {
            staging.note_transactions();
            staging.begin_large(600 * KIB, cx).unwrap()
        });
    }

    #[test]
    fn messages_on_many_channels_stay_within_bounds_and_all_finish() {
        const PART_BYTES: usize = 128 * KIB;
        for large_bytes in [None, Some(600 * KIB)] {
            let (cx, mut stagings) = (&mut tight_context(), stagings::<20>());
            let mut leases = stagings
                .each_mut()
                .map(|it| large_bytes.map(|bytes| it.begin_large(bytes, cx).unwrap()));
            let mut missing = [120; 20];
            for _ in 0..20 * 120 {
                for ((staging, missing), lease) in
                    stagings.iter_mut().zip(&mut missing).zip(&mut leases)
                {
                    if *missing == 0 || staging.admit(cx).is_err() {
                        continue;
                    }
                    staging.begin_message();
                    staging.stage(PART_BYTES, &mut cx.gauges);
                    staging.note_published(&mut cx.gauges);
                    *missing -= 1;
                    if *missing == 0 {
                        staging.unstage(120 * PART_BYTES, &mut cx.gauges);
                        lease.take().inspect(|it| staging.end_large(it.bytes(), &mut cx.gauges));
                    }
                }
                assert!(stagings.iter().map(|it| it.small_bytes).sum::<usize>() < 24 * MIB);
            }
            assert_eq!(missing, [0; 20]);
        }
    }

    #[test]
    fn transactions_of_large_messages_that_overfill_the_room_together_all_finish() {
        [context(), tight_context()].iter_mut().for_each(overfill_with_transactions);
    }

    fn overfill_with_transactions(cx: &mut Context) {
        let mut stagings = stagings::<8>();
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
