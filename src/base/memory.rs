//! The account to which everything that grows is charged.
//!
//! The broker has one [`Pool`]. Each thread keeps an [`Account`], which borrows from the pool in
//! coarse steps, so that a message costs no shared counter. Whatever holds memory keeps a
//! [`Charge`].

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::limits::KIB;

/// An account borrows this much at a time, and keeps at most twice this unused.
const STEP_BYTES: usize = 32 * KIB;

/// What memory is for. Each use has its own answer when room is short.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Use {
    /// What queues know of their messages: lanes, ranges and indexes.
    Indexes,
    /// The times of delayed retries.
    Retries,
    /// The ids that deduplicating queues and exchanges remember.
    Deduplication,
    /// HTTP requests and answers, and the figures that the API keeps.
    Http,
}

impl Use {
    const COUNT: usize = Self::Http as usize + 1;

    /// Its part of the pool, in hundredths.
    fn percent(self) -> usize {
        match self {
            Self::Indexes | Self::Http => 12,
            Self::Deduplication => 10,
            Self::Retries => 4,
        }
    }
}

/// The memory of the whole broker.
#[derive(Debug)]
pub struct Pool {
    limit_bytes: usize,
    lent_bytes: [AtomicUsize; Use::COUNT],
}

impl Pool {
    pub fn new(limit_bytes: usize) -> Arc<Self> {
        Arc::new(Self { limit_bytes, lent_bytes: Default::default() })
    }

    /// What all threads together may take for a use.
    pub fn share_bytes(&self, usage: Use) -> usize {
        self.limit_bytes / 100 * usage.percent()
    }

    /// What all threads together have borrowed for a use.
    pub fn lent_bytes(&self, usage: Use) -> usize {
        self.lent_bytes[usage as usize].load(Relaxed)
    }
}

#[derive(Debug, Default)]
struct Balance {
    used_bytes: Cell<usize>,
    /// At least `used_bytes`.
    borrowed_bytes: Cell<usize>,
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
        Self(Rc::new(Balances { pool, by_use: Default::default() }))
    }

    pub fn pool(&self) -> &Pool {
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

    /// Whether a use would stay within its share if it took this much more.
    pub fn has_room(&self, usage: Use, bytes: usize) -> bool {
        let Balance { used_bytes, borrowed_bytes } = &self.0.by_use[usage as usize];
        let spare_bytes = borrowed_bytes.get() - used_bytes.get();
        self.pool().lent_bytes(usage) - spare_bytes + bytes <= self.pool().share_bytes(usage)
    }

    fn change(&self, usage: Use, old_bytes: usize, new_bytes: usize) {
        let Balance { used_bytes, borrowed_bytes } = &self.0.by_use[usage as usize];
        let (used, borrowed) = (used_bytes.get() - old_bytes + new_bytes, borrowed_bytes.get());
        used_bytes.set(used);
        if used > borrowed || borrowed - used > 2 * STEP_BYTES {
            borrowed_bytes.set(used + STEP_BYTES);
            let more_bytes = (used + STEP_BYTES).wrapping_sub(borrowed);
            self.pool().lent_bytes[usage as usize].fetch_add(more_bytes, Relaxed);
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
        let pool = Pool::new(100 * MIB);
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
}
