//! The leases of a connection that keeps memory while it asks for more.
//!
//! Two such connections could wait for each other. So all of them together take only so much in
//! pieces, and beyond that each waits for a *reserve*, with which it can finish. With 16 MiB for
//! large messages, the pieces have 4 and a reserve is 12. One that needs more than 12 asks for all
//! 16, and as those who have pieces may be waiting for it, it may overdraw the share.

use std::sync::Arc;

use super::Pause;
use crate::base::lease::{Allowance, Lease};
use crate::base::memory::{Pool, Use};
use crate::session::Context;

/// What a connection has and wants.
#[derive(Clone, Copy)]
pub(super) struct Need {
    /// In the leases of its messages.
    pub leased_bytes: usize,
    /// What the reserve is to have beside those.
    pub bytes: usize,
    /// Whether one of those messages is still arriving. Its lease may be neither a piece nor part
    /// of a reserve, and many such could fill the share.
    pub is_receiving: bool,
}

struct Request {
    lease: Lease,
    may_overdraw: bool,
}

impl Request {
    fn poll(&mut self) -> bool {
        self.lease.poll() || self.may_overdraw && self.lease.overdraw()
    }
}

#[derive(Default)]
pub(super) struct Reserve {
    /// Granted, and not yet given to a message.
    spare: Option<Lease>,
    request: Option<Request>,
    allowance: Option<Allowance>,
}

impl Reserve {
    #[inline]
    pub(super) fn bytes(&self) -> usize {
        self.spare.as_ref().map_or(0, Lease::bytes)
    }

    /// Whether all that it holds, with so many bytes in messages, was taken in pieces.
    pub(super) fn is_in_pieces(&self, leased_bytes: usize) -> bool {
        self.allowance.as_ref().is_some_and(|it| it.bytes() >= self.bytes() + leased_bytes)
    }

    /// Waits for just so much, for a connection that holds nothing and will ask for no more.
    pub(super) fn fill_exactly(&mut self, bytes: usize, pool: &Arc<Pool>) -> Result<(), Pause> {
        self.request.take_if(|it| it.lease.bytes() != bytes.min(pool.lease_max_bytes()));
        self.request.get_or_insert_with(|| Request {
            lease: Lease::request(pool, bytes),
            may_overdraw: false,
        });
        self.await_request()
    }

    /// Waits until it has what is needed, or else the whole share.
    pub(super) fn fill(&mut self, need: Need, cx: &Context) -> Result<(), Pause> {
        let pool = cx.account.pool();
        let whole_bytes = cx.budget.connection_staging_bytes.min(pool.lease_max_bytes());
        let needed_bytes = (need.leased_bytes + need.bytes).min(whole_bytes);
        let reserve_bytes = whole_bytes.min(pool.lease_max_bytes() / 4 * 3);
        let pieces_bytes = pool.share_bytes(Use::LargeMessages) - reserve_bytes;
        // Pieces that were taken from idle memory leave no room for a reserve once that is in use.
        if let (Some(request), Some(allowance)) = (&mut self.request, &self.allowance) {
            request.may_overdraw |= allowance.bytes() > 0 && allowance.all_bytes() > pieces_bytes;
        }
        self.await_request()?;
        let held_bytes = need.leased_bytes + self.bytes();
        if held_bytes >= needed_bytes {
            return Ok(());
        }
        let allowance = self.allowance.get_or_insert_with(|| Allowance::new(pool));
        let (wanted_bytes, is_last) = if allowance.try_grow(needed_bytes, pieces_bytes) {
            (needed_bytes, false)
        } else if needed_bytes <= reserve_bytes && !need.is_receiving {
            (reserve_bytes, false)
        } else {
            (whole_bytes, true)
        };
        let request = if held_bytes > 0 { Lease::request_urgently } else { Lease::request };
        let lease = request(pool, wanted_bytes - held_bytes);
        self.request = Some(Request { lease, may_overdraw: is_last && held_bytes > 0 });
        self.await_request()
    }

    fn await_request(&mut self) -> Result<(), Pause> {
        if let Some(Request { mut lease, .. }) = self.request.take_if(Request::poll) {
            self.spare.take().into_iter().for_each(|spare| lease.merge(spare));
            self.spare = Some(lease);
        }
        if self.request.is_some() { Err(Pause::Lease) } else { Ok(()) }
    }

    /// The lease for a message. It is smaller only if the connection has the whole share.
    pub(super) fn take(&mut self, bytes: usize, pool: &Arc<Pool>) -> Lease {
        let nothing = || Lease::at_once(pool, 0, usize::MAX).expect("it has no bound");
        let lease = self.spare.get_or_insert_with(nothing).split_off(bytes);
        self.spare.take_if(|it| it.bytes() == 0);
        lease
    }

    pub(super) fn release(&mut self) {
        self.spare = None;
    }

    /// Its messages have only so much now.
    #[inline]
    pub(super) fn note_leased(&mut self, leased_bytes: usize) {
        if self.allowance.is_some() && self.request.is_none() {
            let held_bytes = leased_bytes + self.bytes();
            self.allowance.take_if(|_| held_bytes == 0);
            self.allowance.iter_mut().for_each(|it| it.shrink_to(held_bytes));
        }
    }

    #[inline]
    pub(super) fn stop_waiting(&mut self, leased_bytes: usize) {
        if self.request.take().is_some() {
            self.note_leased(leased_bytes);
        }
    }
}
