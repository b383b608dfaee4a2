//! Room for large messages.
//!
//! A small message counts against whichever window or cache it is in, and each of those may be
//! passed by one batch. That would not do for a message of many megabytes. So the buffer of a large
//! one has a [`Lease`] from before it is filled until its last holder lets go, on whichever thread.
//!
//! Leases take turns without a lock. Each notes how many bytes had been asked for up to and with
//! its own, and its turn comes when all but one share of those have been returned. With a share of
//! 10, three leases of 6, 6 and 1 note 6, 12 and 13. The third would fit beside the first, but
//! waits with the second until the first is returned.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use bytes::Bytes;

use super::memory::{Pool, Use};

/// What all leases share.
#[derive(Debug, Default)]
pub(super) struct Line {
    /// These two count from the start.
    requested_bytes: AtomicU64,
    returned_bytes: AtomicU64,
    waiting: AtomicUsize,
    /// How many of those that wait go before the others.
    urgent: AtomicUsize,
    changes: AtomicU64,
    /// How many [`Hoard`]s there are.
    hoards: AtomicUsize,
    /// The sum of all [`Allowance`]s.
    allowed_bytes: AtomicUsize,
}

impl Line {
    pub(super) fn is_empty(&self) -> bool {
        self.waiting.load(SeqCst) == 0
    }

    pub(super) fn changes(&self) -> u64 {
        self.changes.load(SeqCst)
    }

    pub(super) fn has_hoards(&self) -> bool {
        self.hoards.load(SeqCst) > 0
    }
}

/// Says that an open transaction keeps leases. Its client may want a large delivery before it commits, so
/// a read must not wait for that room.
#[derive(Debug)]
pub struct Hoard(Arc<Pool>);

impl Hoard {
    pub fn new(pool: &Arc<Pool>) -> Self {
        pool.line().hoards.fetch_add(1, SeqCst);
        Self(pool.clone())
    }
}

impl Drop for Hoard {
    fn drop(&mut self) {
        self.0.line().hoards.fetch_sub(1, SeqCst);
    }
}

/// How much one who keeps leases while it asks for more may hold in pieces. It is no room itself.
#[derive(Debug)]
pub struct Allowance {
    pool: Arc<Pool>,
    bytes: usize,
}

impl Allowance {
    pub fn new(pool: &Arc<Pool>) -> Self {
        Self { pool: pool.clone(), bytes: 0 }
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Grows to `bytes`, unless all allowances would then be more than `all_max_bytes`.
    pub fn try_grow(&mut self, bytes: usize, all_max_bytes: usize) -> bool {
        let more_bytes = bytes.saturating_sub(self.bytes);
        let add = |all_bytes| Some(all_bytes + more_bytes).filter(|&it| it <= all_max_bytes);
        let fits = self.pool.line().allowed_bytes.fetch_update(SeqCst, SeqCst, add).is_ok();
        self.bytes += if fits { more_bytes } else { 0 };
        fits
    }

    /// The sum of all allowances.
    pub fn all_bytes(&self) -> usize {
        self.pool.line().allowed_bytes.load(SeqCst)
    }

    pub fn shrink_to(&mut self, bytes: usize) {
        let less_bytes = self.bytes.saturating_sub(bytes);
        self.pool.line().allowed_bytes.fetch_sub(less_bytes, SeqCst);
        self.bytes -= less_bytes;
    }
}

impl Drop for Allowance {
    fn drop(&mut self) {
        self.shrink_to(0);
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    /// It has `end_bytes` of the line before it, its own included.
    Waiting {
        end_bytes: u64,
    },
    Urgent,
    Granted,
}

/// Room for one buffer, or a place in the line for it. Dropping it gives up either.
#[derive(Debug)]
pub struct Lease {
    pool: Arc<Pool>,
    bytes: usize,
    state: State,
}

impl Lease {
    /// Joins the end of the line. A message that is larger than the whole share gets all of it.
    /// [`Lease::poll`] must follow, and again whenever [`Pool::lease_changes`] has changed.
    pub fn request(pool: &Arc<Pool>, bytes: usize) -> Self {
        let (line, bytes) = (pool.line(), bytes.min(pool.lease_max_bytes()));
        line.waiting.fetch_add(1, SeqCst);
        let end_bytes = line.requested_bytes.fetch_add(bytes as u64, SeqCst) + bytes as u64;
        Self { pool: pool.clone(), bytes, state: State::Waiting { end_bytes } }
    }

    /// The same ahead of the line, for one who holds other leases until it gets this one.
    pub fn request_urgently(pool: &Arc<Pool>, bytes: usize) -> Self {
        let mut lease = Self::request(pool, bytes);
        pool.line().urgent.fetch_add(1, SeqCst);
        lease.state = State::Urgent;
        lease
    }

    /// Takes room out of turn, if no more than `lent_max_bytes` are lent. It never waits.
    pub fn at_once(pool: &Arc<Pool>, bytes: usize, lent_max_bytes: usize) -> Option<Self> {
        let bytes = bytes.min(pool.lease_max_bytes());
        pool.lend_if_at_most(Use::LargeMessages, bytes, lent_max_bytes).then(|| {
            pool.line().requested_bytes.fetch_add(bytes as u64, SeqCst);
            Self { pool: pool.clone(), bytes, state: State::Granted }
        })
    }

    /// Takes a part of a granted lease, or all of it if it is smaller.
    pub fn split_off(&mut self, bytes: usize) -> Self {
        assert!(self.is_granted());
        let bytes = bytes.min(self.bytes);
        self.bytes -= bytes;
        Self { pool: self.pool.clone(), bytes, state: State::Granted }
    }

    /// Takes over the room of another. Both must be granted.
    pub fn merge(&mut self, mut other: Self) {
        assert!(self.is_granted() && other.is_granted());
        self.bytes += std::mem::take(&mut other.bytes);
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn is_granted(&self) -> bool {
        self.state == State::Granted
    }

    /// Takes the room if it is there and its turn has come. Returns whether it has it.
    pub fn poll(&mut self) -> bool {
        let (line, share_bytes) = (self.pool.line(), self.pool.share_bytes(Use::LargeMessages));
        if let State::Waiting { end_bytes } = self.state
            && (end_bytes > line.returned_bytes.load(SeqCst) + share_bytes as u64
                || line.urgent.load(SeqCst) > 0)
        {
            return false;
        }
        self.take_if_at_most(share_bytes.saturating_sub(self.bytes))
    }

    /// Takes the overdraft, out of turn, unless another lease has it. This is
    /// for work that would otherwise wait for room which only that work can free.
    pub fn overdraw(&mut self) -> bool {
        self.take_if_at_most(self.pool.share_bytes(Use::LargeMessages))
    }

    fn take_if_at_most(&mut self, lent_bytes: usize) -> bool {
        if !self.is_granted()
            && self.pool.lend_if_at_most(Use::LargeMessages, self.bytes, lent_bytes)
        {
            self.leave_line();
            self.state = State::Granted;
        }
        self.is_granted()
    }

    fn leave_line(&self) {
        let line = self.pool.line();
        line.waiting.fetch_sub(1, SeqCst);
        if self.state == State::Urgent {
            line.urgent.fetch_sub(1, SeqCst);
            line.changes.fetch_add(1, SeqCst);
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        match self.state {
            State::Granted => self.pool.lend(Use::LargeMessages, self.bytes, 0),
            State::Waiting { .. } | State::Urgent => self.leave_line(),
        }
        let line = self.pool.line();
        line.returned_bytes.fetch_add(self.bytes as u64, SeqCst);
        line.changes.fetch_add(1, SeqCst);
    }
}

/// A buffer, which is freed before its room is given to another.
struct Leased<B, L> {
    buffer: B,
    _lease: L,
}

impl<B: AsRef<[u8]>, L> AsRef<[u8]> for Leased<B, L> {
    fn as_ref(&self) -> &[u8] {
        self.buffer.as_ref()
    }
}

/// Makes a buffer that has been filled keep `lease`.
pub fn leased(buffer: impl AsRef<[u8]> + Send + 'static, lease: impl Into<Arc<Lease>>) -> Bytes {
    keeping(buffer, lease.into())
}

/// The same for a lease in any wrapping.
pub fn keeping(buffer: impl AsRef<[u8]> + Send + 'static, lease: impl Send + 'static) -> Bytes {
    Bytes::from_owner(Leased { buffer, _lease: lease })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::limits::MIB;

    /// Leases of so many tenths of the room for large messages.
    fn leases<const N: usize>(pool: &Arc<Pool>, tenths: [usize; N]) -> [Lease; N] {
        tenths.map(|it| Lease::request(pool, pool.share_bytes(Use::LargeMessages) / 10 * it))
    }

    #[test]
    fn a_small_lease_does_not_overtake_a_large_one_unless_that_gives_up() {
        let pool = Pool::new(40 * MIB);
        let [mut first, mut second, mut third] = leases(&pool, [6, 6, 1]);
        assert!(first.poll() && !second.poll() && !third.poll());
        drop(second);
        assert!(third.poll() && !pool.has_waiting_leases());
    }

    #[test]
    fn a_lease_that_gives_up_makes_no_room_for_one_before_it() {
        let [mut first, mut second, third] = leases(&Pool::new(40 * MIB), [6, 6, 6]);
        drop(third);
        assert!(first.poll() && !second.poll());
    }

    #[test]
    fn room_comes_back_with_the_last_slice_of_a_buffer_and_goes_to_an_urgent_lease_first() {
        let pool = Pool::new(40 * MIB);
        let [mut all, mut next] = leases(&pool, [99, 1]);
        assert!(all.poll());
        let slice = leased(vec![0; 9], all).slice(2..3);
        let mut urgent = Lease::request_urgently(&pool, MIB);
        assert!(!urgent.poll());
        drop(slice);
        assert!(!next.poll() && urgent.poll() && next.poll());
    }

    #[test]
    fn only_one_lease_at_a_time_overdraws() {
        let [mut first, mut second, mut third] = leases(&Pool::new(40 * MIB), [8; 3]);
        assert!(first.poll() && third.overdraw() && !second.overdraw());
        drop(first);
        assert!(!second.poll() && second.overdraw());
    }
}
