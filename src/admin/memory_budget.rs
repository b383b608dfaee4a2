//! The memory that requests and their answers take beyond what each connection has.
//!
//! A request reserves before it begins, in the order of arrival, and may then take more without
//! waiting. What the budget's own part cannot hold is borrowed from what the rest of the broker
//! leaves idle, and otherwise refused.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use futures_lite::future::or;
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use super::failure::Failure;
use super::slots::{Activity, SlotUse, Slots};
use crate::base::limits::{HTTP_DISPLACE_MS, HTTP_GET_MAX_BYTES, HTTP_REQUEST_MS};
use crate::base::memory::{Pool, Shortage, Use};

#[derive(Default)]
struct Balance {
    reserved_bytes: usize,
    /// See [`MemoryBudget::set_kept`].
    kept_bytes: usize,
    kept_shortage: Option<Shortage>,
    /// While the budget borrows, the broker's caches and windows make room.
    shortage: Option<Shortage>,
}

pub(super) struct MemoryBudget {
    pool: Arc<Pool>,
    own_bytes: usize,
    balance: Mutex<Balance>,
    freed: Notify,
    /// Locked by the request that is the next to reserve.
    line: tokio::sync::Mutex<()>,
}

/// Memory that goes back to the budget when this is dropped.
pub(super) struct Reservation {
    budget: Arc<MemoryBudget>,
    bytes: AtomicUsize,
    /// The part of those that has not been taken for anything yet.
    spare_bytes: AtomicUsize,
}

fn no_room() -> Failure {
    Failure::unavailable(
        "memory-limit leaves no room for this request now; try again, ask for less at a time, or raise the limit",
    )
}

impl MemoryBudget {
    pub(super) fn new(pool: Arc<Pool>, own_bytes: usize) -> Arc<Self> {
        let (balance, freed, line) = Default::default();
        Arc::new(Self { pool, own_bytes, balance, freed, line })
    }

    fn balance(&self) -> MutexGuard<'_, Balance> {
        self.balance.lock().expect("a panic aborts")
    }

    /// What a request reserves if it cannot know the size of its answer. Where memory is tight that
    /// is over half, so such answers are made one at a time and none is refused for another's sake.
    pub(super) fn answer_bytes(&self) -> usize {
        (self.own_bytes / 2 + 1).min(HTTP_GET_MAX_BYTES)
    }

    /// Counts the statistics, which can be neither refused nor put off. If they need memory that is
    /// not idle, the broker's caches and windows make room.
    pub(super) fn set_kept(&self, bytes: usize) {
        let mut balance = self.balance();
        self.pool.lend(Use::Http, std::mem::replace(&mut balance.kept_bytes, bytes), bytes);
        let excess_bytes = (bytes + self.answer_bytes()).saturating_sub(self.own_bytes);
        balance.kept_shortage =
            (self.pool.free_bytes() < excess_bytes).then(|| Shortage::begin(&self.pool));
    }

    /// What is kept never takes the room that one answer needs.
    fn capacity_bytes(&self, balance: &Balance) -> usize {
        self.own_bytes.saturating_sub(balance.kept_bytes).max(self.answer_bytes())
    }

    /// By how much the budget would be exceeded if so much more were reserved.
    fn excess_bytes(&self, more_bytes: usize) -> usize {
        let balance = self.balance();
        (balance.reserved_bytes + more_bytes).saturating_sub(self.capacity_bytes(&balance))
    }

    /// A loan leaves at least as much idle as it takes.
    fn can_afford(&self, more_bytes: usize) -> bool {
        let excess_bytes = self.excess_bytes(more_bytes);
        excess_bytes == 0 || self.pool.free_bytes() >= more_bytes + excess_bytes
    }

    fn change(&self, old_bytes: usize, new_bytes: usize) {
        let mut balance = self.balance();
        balance.reserved_bytes = balance.reserved_bytes - old_bytes + new_bytes;
        self.pool.lend(Use::Http, old_bytes, new_bytes);
        if balance.reserved_bytes <= self.capacity_bytes(&balance) {
            balance.shortage = None;
        } else {
            balance.shortage.get_or_insert_with(|| Shortage::begin(&self.pool));
        }
        if new_bytes < old_bytes {
            self.freed.notify_one();
        }
    }

    /// For memory that is taken already, or none yet.
    pub(super) fn reserve_now(self: &Arc<Self>, bytes: usize) -> Reservation {
        self.change(0, bytes);
        Reservation { budget: self.clone(), bytes: bytes.into(), spare_bytes: bytes.into() }
    }

    /// Waits until there is room, and displaces slow clients to make it.
    pub(super) async fn reserve(
        self: &Arc<Self>,
        bytes: usize,
        slots: &Slots,
        usage: &SlotUse,
    ) -> Result<Reservation, Failure> {
        if bytes == 0 {
            return Ok(self.reserve_now(0));
        }
        let granted = async {
            let _first = self.line.lock().await;
            // A request that must borrow waits for as much of the budget as an answer does.
            while self.excess_bytes(bytes.min(self.answer_bytes())) > 0 {
                slots.displace_for_memory();
                _ = timeout(Duration::from_millis(HTTP_DISPLACE_MS), self.freed.notified()).await;
            }
            self.can_afford(bytes).then(|| self.reserve_now(bytes))
        };
        let given_up = async {
            or(usage.slot().displaced(), sleep(Duration::from_millis(HTTP_REQUEST_MS))).await;
            None
        };
        usage.set(Activity::AwaitingMemory);
        let reservation = or(granted, given_up).await;
        usage.set(Activity::Working);
        reservation.ok_or_else(no_room)
    }
}

impl Reservation {
    fn spare_bytes(&self) -> usize {
        self.spare_bytes.load(Relaxed)
    }

    /// How much to ask another thread for, and to count when it has come. Of what lies idle this is
    /// half as much as could be borrowed, since others may take some meanwhile.
    pub(super) fn expectable_bytes(&self) -> usize {
        self.spare_bytes() + self.budget.pool.free_bytes() / 4
    }

    pub(super) fn can_take(&self, bytes: usize) -> bool {
        bytes <= self.spare_bytes() || self.budget.can_afford(bytes - self.spare_bytes())
    }

    /// For memory that is about to be used.
    pub(super) fn take(&self, bytes: usize) -> Result<(), Failure> {
        self.can_take(bytes).then(|| self.count(bytes)).ok_or_else(no_room)
    }

    /// For memory that is in use already, whether or not there is room.
    pub(super) fn count(&self, bytes: usize) {
        let from_spare = bytes.min(self.spare_bytes());
        self.spare_bytes.fetch_sub(from_spare, Relaxed);
        if bytes > from_spare {
            self.bytes.fetch_add(bytes - from_spare, Relaxed);
            self.budget.change(0, bytes - from_spare);
        }
    }

    /// Makes bytes that were taken spare again.
    pub(super) fn give_back(&self, bytes: usize) {
        self.spare_bytes.fetch_add(bytes, Relaxed);
    }

    /// Moves bytes that were taken to a reservation of their own, which may outlive this one.
    pub(super) fn split_off(&self, bytes: usize) -> Self {
        let before = self.bytes.fetch_sub(bytes, Relaxed);
        assert!(bytes <= before - self.spare_bytes(), "only what was taken is split off");
        Self { budget: self.budget.clone(), bytes: bytes.into(), spare_bytes: 0.into() }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.budget.change(*self.bytes.get_mut(), 0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::limits::{KIB, MIB};

    #[test]
    fn an_answer_keeps_only_its_own_part_of_a_reservation_and_only_until_it_is_dropped() {
        let pool = Pool::new(100 * MIB);
        let reservation = MemoryBudget::new(pool.clone(), MIB).reserve_now(10 * KIB);
        reservation.take(3 * KIB).unwrap();
        assert_eq!(pool.lent_bytes(Use::Http), 10 * KIB);
        let answer = reservation.split_off(3 * KIB);
        drop(reservation);
        assert_eq!(pool.lent_bytes(Use::Http), 3 * KIB);
        drop(answer);
        assert_eq!(pool.lent_bytes(Use::Http), 0);
    }

    #[test]
    fn more_than_the_budget_is_borrowed_only_from_idle_memory() {
        let pool = Pool::new(100 * MIB);
        let reservation = MemoryBudget::new(pool.clone(), MIB).reserve_now(0);
        pool.lend(Use::Definitions, 0, pool.free_bytes() - 3 * MIB);
        assert!(reservation.take(MIB).is_ok() && !pool.is_short());
        assert!(reservation.take(2 * MIB).is_err());
        assert!(reservation.take(MIB).is_ok() && pool.is_short());
        drop(reservation);
        assert!(!pool.is_short());
    }
}
