//! Frames that come for a channel just after it has closed.
//!
//! One of a client's threads may still acknowledge or publish while another closes their channel.
//! RabbitMQ discards what reaches it before it has finished closing. That takes far less time here,
//! so the same frames would come too late and cost the whole connection.

use crate::base::ids::IdMap;
use crate::base::limits::{CLOSED_CHANNEL_GRACE_MS, TICK_MS};

/// The channels that have lately closed, and how much of its grace each has left.
#[derive(Default)]
pub(super) struct Stragglers(IdMap<u16, u64>);

impl Stragglers {
    pub(super) fn expect(&mut self, channel: u16) {
        self.0.insert(channel, CLOSED_CHANNEL_GRACE_MS);
    }

    pub(super) fn are_expected(&self, channel: u16) -> bool {
        self.0.contains_key(&channel)
    }

    pub(super) fn tick(&mut self) {
        self.0.retain(|_, left_ms| left_ms.checked_sub(TICK_MS).map(|ms| *left_ms = ms).is_some());
        self.0.shrink_to_fit();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_closed_channel_is_forgotten_after_its_grace() {
        let mut stragglers = Stragglers::default();
        stragglers.expect(7);
        (0..CLOSED_CHANNEL_GRACE_MS / TICK_MS).for_each(|_| stragglers.tick());
        assert!(stragglers.are_expected(7) && !stragglers.are_expected(8));
        stragglers.tick();
        assert!(!stragglers.are_expected(7));
    }
}
