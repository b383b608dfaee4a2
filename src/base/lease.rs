//! Room for large messages.
//!
//! A small message counts against whichever window or cache it is in, and each of those may be
//! passed by one batch. That would not do for a message of many megabytes. So the buffer of a large
//! one has a [`Lease`] from before it is filled until its last holder lets go, on whichever thread.
//! Leases are granted in the order in which they were asked for.
//!
//! This is the one lock that shards share. It is taken twice for each large message.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard};

use bytes::Bytes;

use super::memory::{Pool, Use};

#[derive(Debug)]
struct Request {
    bytes: usize,
    is_granted: AtomicBool,
}

/// The leases that wait, in order.
#[derive(Debug, Default)]
pub(super) struct Line {
    waiting: Mutex<VecDeque<Arc<Request>>>,
    /// These two can be read without the lock.
    length: AtomicUsize,
    grants: AtomicU64,
}

impl Line {
    fn lock(&self) -> MutexGuard<'_, VecDeque<Arc<Request>>> {
        self.waiting.lock().expect("a panic ends the process")
    }

    pub(super) fn is_empty(&self) -> bool {
        self.length.load(Relaxed) == 0
    }

    pub(super) fn grants(&self) -> u64 {
        self.grants.load(Acquire)
    }
}

/// Room for one buffer, or a place in the line for it. Dropping it gives up either.
#[derive(Debug)]
pub struct Lease {
    pool: Arc<Pool>,
    request: Arc<Request>,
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

impl Lease {
    /// Joins the end of the line. A message that is larger than the whole share gets all of it.
    pub fn request(pool: &Arc<Pool>, bytes: usize) -> Self {
        Self::join(pool, bytes, VecDeque::push_back)
    }

    /// Joins the front, for one who holds other leases until it gets this one.
    pub fn request_first(pool: &Arc<Pool>, bytes: usize) -> Self {
        Self::join(pool, bytes, VecDeque::push_front)
    }

    fn join(
        pool: &Arc<Pool>,
        bytes: usize,
        push: fn(&mut VecDeque<Arc<Request>>, Arc<Request>),
    ) -> Self {
        let bytes = bytes.min(pool.share_bytes(Use::LargeMessages));
        let request = Arc::new(Request { bytes, is_granted: false.into() });
        let lease = Self { pool: pool.clone(), request };
        let mut waiting = pool.line().lock();
        push(&mut waiting, lease.request.clone());
        lease.grant_due(&mut waiting);
        lease
    }

    pub fn is_granted(&self) -> bool {
        self.request.is_granted.load(Relaxed)
    }

    pub fn bytes(&self) -> usize {
        self.request.bytes
    }

    /// Grants it beyond the share, unless another lease is there already. This is for work that
    /// would otherwise wait for room which only that work can free. Returns whether it is granted.
    pub fn overdraw(&self) -> bool {
        let (pool, usage) = (&self.pool, Use::LargeMessages);
        let mut waiting = pool.line().lock();
        if !self.is_granted() && pool.lent_bytes(usage) <= pool.share_bytes(usage) {
            waiting.retain(|it| !Arc::ptr_eq(it, &self.request));
            self.grant(&self.request);
            self.grant_due(&mut waiting);
        }
        self.is_granted()
    }

    fn grant(&self, request: &Request) {
        self.pool.lend(Use::LargeMessages, 0, request.bytes);
        request.is_granted.store(true, Relaxed);
        self.pool.line().grants.fetch_add(1, Release);
    }

    fn grant_due(&self, waiting: &mut VecDeque<Arc<Request>>) {
        let (pool, usage) = (&self.pool, Use::LargeMessages);
        let fits = |bytes| pool.lent_bytes(usage) + bytes <= pool.share_bytes(usage);
        while let Some(request) = waiting.pop_front_if(|it| fits(it.bytes)) {
            self.grant(&request);
        }
        pool.line().length.store(waiting.len(), Relaxed);
    }
}

/// Makes a buffer keep `lease`, which is a [`Lease`] or something that holds one.
pub fn leased(buffer: impl AsRef<[u8]> + Send + 'static, lease: impl Send + 'static) -> Bytes {
    Bytes::from_owner(Leased { buffer, _lease: lease })
}

impl Drop for Lease {
    fn drop(&mut self) {
        let mut waiting = self.pool.line().lock();
        match self.is_granted() {
            true => self.pool.lend(Use::LargeMessages, self.request.bytes, 0),
            false => waiting.retain(|it| !Arc::ptr_eq(it, &self.request)),
        }
        self.grant_due(&mut waiting);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::limits::MIB;

    /// A pool, and a tenth of its room for large messages.
    fn pool() -> (Arc<Pool>, usize) {
        let pool = Pool::new(100 * MIB);
        let tenth_bytes = pool.share_bytes(Use::LargeMessages) / 10;
        (pool, tenth_bytes)
    }

    #[test]
    fn a_small_lease_does_not_overtake_a_large_one_unless_that_gives_up() {
        let (pool, tenth) = pool();
        let [first, second, third] = [6, 6, 1].map(|it| Lease::request(&pool, it * tenth));
        assert!(first.is_granted() && !second.is_granted() && !third.is_granted());
        drop(second);
        assert!(third.is_granted() && !pool.has_waiting_leases());
    }

    #[test]
    fn room_comes_back_with_the_last_slice_of_a_buffer() {
        let (pool, tenth) = pool();
        let slice = leased(vec![0; 9], Lease::request(&pool, 99 * tenth)).slice(2..3);
        let next = Lease::request(&pool, tenth);
        assert!(!next.is_granted());
        drop(slice);
        assert!(next.is_granted());
    }

    #[test]
    fn only_one_lease_at_a_time_overdraws() {
        let (pool, tenth) = pool();
        let [first, second, third] = [(); 3].map(|()| Lease::request(&pool, 8 * tenth));
        assert!(third.overdraw() && !second.overdraw());
        drop(first);
        assert!(!second.is_granted() && second.overdraw());
    }
}
