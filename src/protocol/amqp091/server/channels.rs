//! A connection's channels by number, and those that have just closed.
//!
//! One of a client's threads may still acknowledge or publish while another closes their channel.
//! RabbitMQ discards what reaches it before it has finished closing. That takes far less time here,
//! so the same frames would come too late and cost the whole connection. A closed channel's number
//! is therefore remembered for a while, and frames for it are discarded.

use super::channel::Channel;
use crate::base::ids::{ConnectionAddr, IdMap, SessionAddr};
use crate::base::limits::{CLOSED_CHANNEL_GRACE_MS, TICK_MS};

#[derive(Default)]
pub(super) struct Channels {
    by_number: IdMap<u16, Box<Channel>>,
    /// Tells a channel from earlier ones with its number, whose commands may still be on their way.
    generation: u32,
    /// For how much longer each is remembered.
    closed_ms: IdMap<u16, u64>,
}

impl Channels {
    pub(super) fn len(&self) -> usize {
        self.by_number.len()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.by_number.is_empty()
    }

    pub(super) fn open(&mut self, connection: ConnectionAddr, number: u16) {
        self.generation = self.generation.wrapping_add(1);
        let addr = SessionAddr { connection, number, generation: self.generation };
        let replaced = self.by_number.insert(number, Channel::new(addr).into());
        assert!(replaced.is_none(), "an open channel takes a second channel.open itself");
    }

    #[inline]
    pub(super) fn get_mut(&mut self, number: u16) -> Option<&mut Channel> {
        self.by_number.get_mut(&number).map(|channel| &mut **channel)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Channel> {
        self.by_number.values().map(|channel| &**channel)
    }

    pub(super) fn iter_mut(&mut self) -> impl Iterator<Item = &mut Channel> {
        self.by_number.values_mut().map(|channel| &mut **channel)
    }

    /// For one that [`Channel::is_closed`].
    pub(super) fn remove(&mut self, number: u16) {
        self.by_number.remove(&number);
        self.closed_ms.insert(number, CLOSED_CHANNEL_GRACE_MS);
    }

    pub(super) fn remove_closed(&mut self) {
        self.by_number.retain(|_, channel| !channel.is_closed());
    }

    pub(super) fn clear(&mut self) {
        self.by_number.clear();
    }

    pub(super) fn has_just_closed(&self, number: u16) -> bool {
        self.closed_ms.contains_key(&number)
    }

    pub(super) fn tick(&mut self) {
        self.closed_ms
            .retain(|_, left_ms| left_ms.checked_sub(TICK_MS).map(|ms| *left_ms = ms).is_some());
        self.closed_ms.shrink_to_fit();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_closed_channel_is_forgotten_after_its_grace() {
        let mut channels = Channels::default();
        channels.remove(7);
        (0..CLOSED_CHANNEL_GRACE_MS / TICK_MS).for_each(|_| channels.tick());
        assert!(channels.has_just_closed(7) && !channels.has_just_closed(8));
        channels.tick();
        assert!(!channels.has_just_closed(7));
    }
}
