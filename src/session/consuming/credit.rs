//! A prefetch for all the consumers of a session together.
//!
//! Their queues may be on any shards, so the session keeps the count and hands out credit. A queue
//! that has messages asks for credit, uses what it can at once, and says so. What it did not use is
//! then free again, so an idle queue holds none.
//!
//! With a prefetch of 10 and 4 deliveries unacknowledged, two queues that each ask for 100 get 3
//! each. If the first has only one message by then, its other 2 go to whoever asks next.

use std::collections::VecDeque;

use crate::base::ids::ConsumerId;

#[derive(Debug, PartialEq, Eq)]
pub(super) struct Grant {
    pub consumer: ConsumerId,
    pub count: u32,
    /// How much of the prefetch is set aside for it.
    pub reserved: u32,
}

/// What the one who hands out credit must know of a consumer.
#[derive(Clone, Copy)]
pub(super) enum Needs {
    /// Its deliveries count against the prefetch.
    Prefetch,
    /// As in RabbitMQ, a no-ack consumer needs some prefetch to be free, and uses none.
    OnlyFreePrefetch,
}

#[derive(Default)]
pub(super) struct SharedPrefetch {
    /// Zero is no limit.
    limit: u16,
    /// Deliveries to the session's consumers. They are counted whether or not there is a limit.
    unacked: u64,
    /// In grants that queues have not yet reported on.
    reserved: u64,
    /// Each consumer that waits for credit, and for how many messages.
    requests: VecDeque<(ConsumerId, u32)>,
}

impl SharedPrefetch {
    pub(super) fn limit(&self) -> u16 {
        self.limit
    }

    pub(super) fn is_set(&self) -> bool {
        self.limit > 0
    }

    /// Returns whether that sets or lifts it, which the consumers' queues must be told.
    pub(super) fn set_limit(&mut self, limit: u16) -> bool {
        let is_toggled = self.is_set() != (limit > 0);
        if is_toggled {
            self.requests.clear();
        }
        self.limit = limit;
        is_toggled
    }

    pub(super) fn in_use(&self) -> u64 {
        self.unacked + self.reserved
    }

    #[inline]
    pub(super) fn note_delivered(&mut self, count: u64) {
        self.unacked += count;
    }

    #[inline]
    pub(super) fn note_settled(&mut self, count: u64) {
        self.unacked -= count;
    }

    pub(super) fn request(&mut self, consumer: ConsumerId, count: u32) {
        self.requests.push_back((consumer, count));
    }

    #[inline]
    pub(super) fn has_requests(&self) -> bool {
        !self.requests.is_empty()
    }

    pub(super) fn release(&mut self, reserved: u32) {
        self.reserved = self.reserved.strict_sub(reserved.into());
    }

    /// Gives the first who waits an even share of what is free. `needs` is `None` for a consumer
    /// that has gone.
    pub(super) fn next_grant(
        &mut self,
        needs: impl Fn(ConsumerId) -> Option<Needs>,
    ) -> Option<Grant> {
        let free = u64::from(self.limit).checked_sub(self.in_use()).filter(|&free| free > 0)?;
        loop {
            let (consumer, wanted) = self.requests.pop_front()?;
            let share = free.div_ceil(self.requests.len() as u64 + 1).min(wanted.into()) as u32;
            let (count, reserved) = match needs(consumer) {
                Some(Needs::Prefetch) => (share, share),
                Some(Needs::OnlyFreePrefetch) => (wanted, 0),
                None => continue,
            };
            self.reserved += u64::from(reserved);
            return Some(Grant { consumer, count, reserved });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn grants(prefetch: &mut SharedPrefetch, needs: Needs) -> Vec<u32> {
        std::iter::from_fn(|| prefetch.next_grant(|_| Some(needs))).map(|it| it.count).collect()
    }

    #[test]
    fn what_is_free_is_shared_evenly_and_comes_back_if_it_is_not_used() {
        let prefetch = &mut SharedPrefetch::default();
        prefetch.set_limit(10);
        prefetch.note_delivered(4);
        (0..2).for_each(|id| prefetch.request(ConsumerId(id), 100));
        assert_eq!(grants(prefetch, Needs::Prefetch), [3, 3]);
        prefetch.request(ConsumerId(2), 100);
        assert!(grants(prefetch, Needs::Prefetch).is_empty());
        prefetch.note_delivered(1);
        prefetch.release(3);
        assert_eq!(grants(prefetch, Needs::Prefetch), [2]);
    }

    #[test]
    fn a_no_ack_consumer_gets_all_that_it_asks_for_once_any_prefetch_is_free() {
        let prefetch = &mut SharedPrefetch::default();
        prefetch.set_limit(1);
        prefetch.note_delivered(1);
        prefetch.request(ConsumerId(0), 100);
        assert!(grants(prefetch, Needs::OnlyFreePrefetch).is_empty());
        prefetch.note_settled(1);
        assert_eq!((grants(prefetch, Needs::OnlyFreePrefetch), prefetch.in_use()), (vec![100], 0));
    }
}
