//! A session's consumers, by id and by tag, and how much of its window each has used.

use hashbrown::HashMap;

use crate::base::ids::{ConsumerId, IdMap, Name, QueueAddr};
use crate::message::TableBuf;
use crate::session::{Client, Gauges};

pub(super) struct Consumer {
    pub tag: Name,
    pub queue: QueueAddr,
    pub queue_name: Name,
    pub no_ack: bool,
    pub exclusive: bool,
    pub prefetch: u16,
    pub arguments: TableBuf,
    /// How long a delivery may stay unacknowledged. Zero is for ever.
    pub timeout_ms: u64,
    /// If not, it follows its queue's.
    pub has_own_timeout: bool,
    pub window: Window,
}

impl Consumer {
    /// What it takes here and in its queue, with the slack of their tables.
    fn bytes(&self) -> usize {
        512 + self.tag.len() + 2 * self.arguments.as_table().as_bytes().len()
    }
}

/// The session's side of a consumer's window: the bytes that its queue may send before the socket
/// has caught up.
pub(super) struct Window {
    /// As the queue knows it.
    size_bytes: usize,
    /// Since it was last refilled.
    used_bytes: usize,
}

impl Window {
    pub(super) fn new(size_bytes: usize) -> Self {
        Self { size_bytes, used_bytes: 0 }
    }

    /// Returns true once for each refill: when a quarter is used.
    #[inline]
    pub(super) fn spend(&mut self, bytes: usize) -> bool {
        let was_low = self.used_bytes >= self.size_bytes / 4;
        self.used_bytes += bytes;
        !was_low && self.used_bytes >= self.size_bytes / 4
    }

    /// Makes it whole again at a new size. Returns the change to tell the queue.
    pub(super) fn refill(&mut self, size_bytes: usize) -> i64 {
        let left_bytes = self.left_bytes();
        *self = Self::new(size_bytes);
        size_bytes as i64 - left_bytes
    }

    pub(super) fn left_bytes(&self) -> i64 {
        self.size_bytes as i64 - self.used_bytes as i64
    }
}

#[derive(Default)]
pub(super) struct Consumers {
    by_id: IdMap<ConsumerId, Consumer>,
    by_tag: HashMap<Name, ConsumerId>,
    next_id: u32,
}

impl Consumers {
    pub(super) fn len(&self) -> usize {
        self.by_id.len()
    }

    pub(super) fn id_of(&self, tag: &[u8]) -> Option<ConsumerId> {
        self.by_tag.get(tag).copied()
    }

    #[inline]
    pub(super) fn get(&self, id: ConsumerId) -> Option<&Consumer> {
        self.by_id.get(&id)
    }

    #[inline]
    pub(super) fn get_mut(&mut self, id: ConsumerId) -> Option<&mut Consumer> {
        self.by_id.get_mut(&id)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (ConsumerId, &Consumer)> {
        self.by_id.iter().map(|(&id, consumer)| (id, consumer))
    }

    pub(super) fn iter_mut(&mut self) -> impl Iterator<Item = &mut Consumer> {
        self.by_id.values_mut()
    }

    /// The caller has counted it in [`Gauges::consumers`], as its window depends on that.
    pub(super) fn add(&mut self, consumer: Consumer, client: &mut Client) -> ConsumerId {
        let id = ConsumerId(self.next_id);
        self.next_id = id.0.wrapping_add(1);
        client.footprint.add_consumer(consumer.bytes());
        let earlier = self.by_tag.insert(consumer.tag.clone(), id);
        assert!(earlier.is_none(), "a session's consumers have different tags");
        self.by_id.insert(id, consumer);
        id
    }

    pub(super) fn remove(
        &mut self,
        id: ConsumerId,
        client: &mut Client,
        gauges: &mut Gauges,
    ) -> Option<Consumer> {
        let consumer = self.by_id.remove(&id)?;
        self.by_tag.remove(&consumer.tag);
        gauges.consumers -= 1;
        client.footprint.remove_consumer(consumer.bytes());
        Some(consumer)
    }

    /// Removes all, and returns them by queue.
    pub(super) fn clear(
        &mut self,
        client: &mut Client,
        gauges: &mut Gauges,
    ) -> IdMap<QueueAddr, Vec<ConsumerId>> {
        gauges.consumers -= self.by_id.len();
        let mut by_queue = IdMap::<_, Vec<_>>::default();
        for (id, consumer) in std::mem::take(self).by_id {
            client.footprint.remove_consumer(consumer.bytes());
            by_queue.entry(consumer.queue).or_default().push(id);
        }
        by_queue
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_window_asks_for_one_refill_and_can_shrink_with_it() {
        let mut window = Window::new(1000);
        assert_eq!([200, 100, 900].map(|bytes| window.spend(bytes)), [false, true, false]);
        assert_eq!((window.left_bytes(), window.refill(400)), (-200, 600));
    }
}
