//! The account to which everything that grows is charged.
//!
//! The broker has one [`Pool`]. Each thread keeps an [`Account`], which borrows from the pool in
//! coarse steps, so that a message costs no shared counter. Whatever holds memory keeps a
//! [`Charge`]. [`super::shares`] says how much each [`Use`] may take.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use super::lease::Line;
use super::limits::KIB;
use super::settings::Settings;
pub use super::shares::Use;
use super::shares::{MESSAGE_COPIES, Shares, cluster_bytes};
use super::transit::Transit;

/// An account borrows at most this much more than it needs, and keeps at most twice this unused.
const STEP_MAX_BYTES: usize = 256 * KIB;
/// During a [`Shortage`], passing uses get this many times less.
const SHORTAGE_DIVISOR: usize = 4;

/// The memory of the whole broker.
#[derive(Debug)]
pub struct Pool {
    shares: Shares,
    shards: usize,
    lent_bytes: [AtomicUsize; Use::COUNT],
    shortages: AtomicUsize,
    /// How many [`WaitingDeliveries`] there are.
    waiting_deliveries: AtomicUsize,
    line: Line,
    transit: Transit,
}

impl Pool {
    pub fn of(settings: &Settings) -> Arc<Self> {
        let (lent_bytes, shortages, waiting_deliveries, line) = Default::default();
        let (shares, shards) = (settings.shares(), settings.shards.into());
        let transit = Transit::new(cluster_bytes(settings.memory_limit_bytes) / MESSAGE_COPIES);
        Arc::new(Self { shares, shards, lent_bytes, shortages, waiting_deliveries, line, transit })
    }

    /// For one shard, with settings that are otherwise the defaults.
    pub fn new(limit_bytes: usize) -> Arc<Self> {
        Self::of(&Settings { memory_limit_bytes: limit_bytes, ..Settings::default() })
    }

    /// What all threads together may take for a use. It is fixed for lasting uses.
    pub fn share_bytes(&self, usage: Use) -> usize {
        let bytes = self.shares.bytes(usage);
        if usage.is_passing() && self.is_short() {
            bytes / SHORTAGE_DIVISOR
        } else if usage.is_passing() && self.is_loan_missed() {
            bytes / 2
        } else if usage == Use::LargeMessages {
            let idle_bytes = self.free_bytes() + self.lent_bytes(usage);
            idle_bytes.clamp(bytes, bytes + self.shares.loan_max_bytes())
        } else if usage == Use::Messages {
            // They can spill whenever another use wants its share, so they borrow what lies idle.
            bytes.max((self.free_bytes() + self.lent_bytes(usage)) / 3)
        } else {
            bytes
        }
    }

    /// The room that large messages have even when no memory lies idle. No lease is larger.
    pub fn lease_max_bytes(&self) -> usize {
        self.shares.bytes(Use::LargeMessages)
    }

    /// Whether large messages have borrowed memory that no longer lies idle.
    fn is_loan_missed(&self) -> bool {
        self.shares.loan_max_bytes() > 0
            && self.lent_bytes(Use::LargeMessages) > self.lease_max_bytes()
            && self.free_bytes() < self.shares.passing_bytes()
    }

    /// What all threads together have borrowed for a use.
    pub fn lent_bytes(&self, usage: Use) -> usize {
        self.lent_bytes[usage as usize].load(Relaxed)
    }

    /// What no use has borrowed.
    pub fn free_bytes(&self) -> usize {
        let lent_bytes = self.lent_bytes.iter().map(|it| it.load(Relaxed)).sum();
        self.shares.total_bytes().saturating_sub(lent_bytes)
    }

    /// Changes a loan. Only memory that passes from one thread to another needs this, as a
    /// [`Charge`] stays on its thread.
    pub fn lend(&self, usage: Use, old_bytes: usize, new_bytes: usize) {
        self.lent_bytes[usage as usize].fetch_add(new_bytes.wrapping_sub(old_bytes), Relaxed);
    }

    /// Lends `bytes` unless more than `lent_max_bytes` are lent already. Returns whether it did.
    pub(super) fn lend_if_at_most(&self, usage: Use, bytes: usize, lent_max_bytes: usize) -> bool {
        let add = |lent_bytes| (lent_bytes <= lent_max_bytes).then_some(lent_bytes + bytes);
        self.lent_bytes[usage as usize].fetch_update(SeqCst, SeqCst, add).is_ok()
    }

    pub fn shards(&self) -> usize {
        self.shards
    }

    /// What large messages can still take without asking any other use, their overdraft included.
    pub fn promised_bytes(&self) -> usize {
        (self.lease_max_bytes() + self.shares.overdraft_bytes())
            .saturating_sub(self.lent_bytes(Use::LargeMessages))
    }

    pub fn is_short(&self) -> bool {
        self.shortages.load(Relaxed) > 0
    }

    /// Whether a queue of any shard waits for room to deliver.
    pub fn has_waiting_deliveries(&self) -> bool {
        self.waiting_deliveries.load(Relaxed) > 0
    }

    /// Whether a large message waits for room.
    pub fn has_waiting_leases(&self) -> bool {
        !self.line.is_empty()
    }

    /// Whether there is a [`super::lease::Hoard`].
    pub fn has_hoards(&self) -> bool {
        self.line.has_hoards()
    }

    /// This changes whenever a lease that waits may have become able to get its room.
    pub fn lease_changes(&self) -> u64 {
        self.line.changes()
    }

    pub(super) fn line(&self) -> &Line {
        &self.line
    }

    pub(super) fn transit(&self) -> &Transit {
        &self.transit
    }

    /// All shards together keep no more than an eighth of a share unused.
    fn step_bytes(&self, usage: Use) -> usize {
        (self.shares.bytes(usage) / self.shards / 16).min(STEP_MAX_BYTES)
    }
}

/// While one of these exists, caches and windows shrink.
#[derive(Debug)]
pub struct Shortage(Arc<Pool>);

impl Shortage {
    pub fn begin(pool: &Arc<Pool>) -> Self {
        pool.shortages.fetch_add(1, Relaxed);
        Self(pool.clone())
    }
}

impl Drop for Shortage {
    fn drop(&mut self) {
        self.0.shortages.fetch_sub(1, Relaxed);
    }
}

/// Says that a shard's queues wait for room to deliver.
#[derive(Debug)]
pub struct WaitingDeliveries(Arc<Pool>);

impl WaitingDeliveries {
    pub fn begin(pool: &Arc<Pool>) -> Self {
        pool.waiting_deliveries.fetch_add(1, Relaxed);
        Self(pool.clone())
    }
}

impl Drop for WaitingDeliveries {
    fn drop(&mut self) {
        self.0.waiting_deliveries.fetch_sub(1, Relaxed);
    }
}

#[derive(Debug, Default)]
struct Balance {
    used_bytes: Cell<usize>,
    /// At least `used_bytes`.
    borrowed_bytes: Cell<usize>,
    step_bytes: usize,
}

#[derive(Debug)]
struct Balances {
    pool: Arc<Pool>,
    by_use: [Balance; Use::COUNT],
}

impl Drop for Balances {
    fn drop(&mut self) {
        for (balance, lent_bytes) in self.by_use.iter().zip(&self.pool.lent_bytes) {
            lent_bytes.fetch_sub(balance.borrowed_bytes.get(), Relaxed);
        }
    }
}

/// One thread's dealings with the pool.
#[derive(Clone, Debug)]
pub struct Account(Rc<Balances>);

impl Account {
    pub fn new(pool: Arc<Pool>) -> Self {
        let balance = |usage| Balance { step_bytes: pool.step_bytes(usage), ..Balance::default() };
        Self(Rc::new(Balances { by_use: Use::all().map(balance), pool }))
    }

    pub fn pool(&self) -> &Arc<Pool> {
        &self.0.pool
    }

    /// A charge of no bytes yet.
    pub fn charge(&self, usage: Use) -> Charge {
        Charge { account: self.clone(), usage, bytes: 0 }
    }

    /// What this thread has charged for a use.
    pub fn used_bytes(&self, usage: Use) -> usize {
        self.0.by_use[usage as usize].used_bytes.get()
    }

    /// What the other threads have borrowed for a use.
    fn others_bytes(&self, usage: Use) -> usize {
        self.pool().lent_bytes(usage) - self.0.by_use[usage as usize].borrowed_bytes.get()
    }

    /// How much more a use can take within its share.
    pub fn room_bytes(&self, usage: Use) -> usize {
        let taken_bytes = self.others_bytes(usage) + self.used_bytes(usage);
        self.pool().share_bytes(usage).saturating_sub(taken_bytes)
    }

    /// Whether a use would stay within its share if it took this much more.
    pub fn has_room(&self, usage: Use, bytes: usize) -> bool {
        self.others_bytes(usage) + self.used_bytes(usage) + bytes <= self.pool().share_bytes(usage)
    }

    /// What this shard may have in all, for a use in which no shard is to wait for another.
    ///
    /// Half of the share is divided evenly, and the other half goes to whoever comes first. So of
    /// 32 MiB, each of 16 shards can always have 1, and a lone busy one gets 17.
    pub fn limit_bytes(&self, usage: Use) -> usize {
        let half_bytes = self.pool().share_bytes(usage) / 2;
        half_bytes / self.pool().shards + half_bytes.saturating_sub(self.others_bytes(usage))
    }

    #[inline]
    fn change(&self, usage: Use, old_bytes: usize, new_bytes: usize) {
        let Balance { used_bytes, borrowed_bytes, step_bytes } = &self.0.by_use[usage as usize];
        let (used, borrowed) = (used_bytes.get() - old_bytes + new_bytes, borrowed_bytes.get());
        used_bytes.set(used);
        if used > borrowed || borrowed - used > 2 * step_bytes {
            borrowed_bytes.set(used + step_bytes);
            self.pool().lend(usage, borrowed, used + step_bytes);
        }
    }
}

/// Bytes that count against an account until this is dropped.
#[derive(Debug)]
pub struct Charge {
    account: Account,
    usage: Use,
    bytes: usize,
}

impl Charge {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// For memory that is taken already, whether or not there was room.
    pub fn set(&mut self, bytes: usize) {
        self.account.change(self.usage, std::mem::replace(&mut self.bytes, bytes), bytes);
    }

    /// For memory that is about to be taken. Without room it changes nothing, and returns false.
    pub fn try_set(&mut self, bytes: usize) -> bool {
        let fits = bytes <= self.bytes || self.account.has_room(self.usage, bytes - self.bytes);
        if fits {
            self.set(bytes);
        }
        fits
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.set(0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::limits::MIB;

    #[test]
    fn one_thread_may_take_a_whole_share_and_others_get_it_once_it_is_returned() {
        let pool = Pool::new(200 * MIB);
        let share_bytes = pool.share_bytes(Use::Retries);
        let [mut first, mut second] =
            [(); 2].map(|()| Account::new(pool.clone()).charge(Use::Retries));
        assert!(!first.try_set(share_bytes + 1) && first.try_set(share_bytes));
        assert!(!second.try_set(MIB));
        first.set(MIB);
        assert!(second.try_set(MIB));
        drop((first, second));
        assert_eq!(pool.lent_bytes(Use::Retries), 0);
    }

    #[test]
    fn a_busy_shard_borrows_half_a_share_and_leaves_each_other_shard_its_own_part() {
        let pool = Pool::of(&Settings { shards: 16, ..Settings::default() });
        let accounts = [(); 16].map(|()| Account::new(pool.clone()));
        let charges = accounts.map(|account| {
            let mut charge = account.charge(Use::Staging);
            charge.set(account.limit_bytes(Use::Staging));
            charge
        });
        let (bytes, share_bytes) =
            (charges.each_ref().map(Charge::bytes), pool.share_bytes(Use::Staging));
        assert!(bytes[0] > share_bytes / 2 && bytes[15] == share_bytes / 32);
        assert!(bytes.iter().sum::<usize>() <= share_bytes);
    }

    #[test]
    fn large_messages_borrow_idle_memory_and_passing_uses_make_up_for_it_if_it_is_needed() {
        let pool = Pool::new(1000 * MIB);
        let large_bytes = pool.share_bytes(Use::LargeMessages);
        assert!(large_bytes > pool.lease_max_bytes() / 5 * 7);
        pool.lend(Use::LargeMessages, 0, large_bytes);
        assert_eq!(pool.share_bytes(Use::Output), pool.shares.bytes(Use::Output));
        let lasting =
            Use::all().into_iter().filter(|&it| !it.is_passing() && it != Use::LargeMessages);
        lasting.for_each(|usage| pool.lend(usage, 0, pool.share_bytes(usage)));
        let bytes: usize = Use::all().map(|usage| pool.share_bytes(usage)).iter().sum();
        assert!(bytes + pool.shares.buffers_bytes() <= pool.shares.total_bytes());
    }

    #[test]
    fn queued_messages_give_way_to_other_uses_and_to_a_shortage() {
        let pool = Pool::new(100 * MIB);
        let idle_bytes = pool.share_bytes(Use::Messages);
        pool.lend(Use::Definitions, 0, pool.share_bytes(Use::Definitions));
        let busy_bytes = pool.share_bytes(Use::Messages);
        let shortage = Shortage::begin(&pool);
        assert!(pool.share_bytes(Use::Messages) < busy_bytes && busy_bytes < idle_bytes);
        drop(shortage);
        assert_eq!(pool.share_bytes(Use::Messages), busy_bytes);
    }
}
