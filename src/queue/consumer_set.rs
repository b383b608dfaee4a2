//! The consumers of a work queue or a stream, and the rule on exclusive ones.

use super::credit::Credit;
use crate::base::error::{Error, ErrorKind};
use crate::base::ids::{ConsumerAddr, IdMap};
use crate::command::Subscription;
use crate::topology::QueueDef;

pub(super) struct Consumer<T> {
    pub credit: Credit,
    /// What the type of the queue keeps for each consumer.
    pub state: T,
}

pub(super) struct ConsumerSet<T> {
    by_addr: IdMap<ConsumerAddr, Consumer<T>>,
    /// Whether there is an exclusive consumer, which is then the only one.
    is_exclusive: bool,
    has_had_any: bool,
}

impl<T> Default for ConsumerSet<T> {
    fn default() -> Self {
        Self { by_addr: IdMap::default(), is_exclusive: false, has_had_any: false }
    }
}

impl<T> ConsumerSet<T> {
    pub(super) fn len(&self) -> usize {
        self.by_addr.len()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.by_addr.is_empty()
    }

    pub(super) fn has_had_any(&self) -> bool {
        self.has_had_any
    }

    /// Adds a consumer, unless it or another is exclusive.
    pub(super) fn add(
        &mut self,
        addr: ConsumerAddr,
        terms: &Subscription,
        def: &QueueDef,
        state: impl FnOnce() -> T,
    ) -> Result<(), Error> {
        let is_shared = !self.is_empty() || def.settings.single_active_consumer;
        if self.is_exclusive || terms.exclusive && is_shared {
            let reason = format!("{} in exclusive use", def.resource());
            return Err(ErrorKind::AccessRefused.because(reason));
        }
        (self.is_exclusive, self.has_had_any) = (terms.exclusive, true);
        let consumer = Consumer { credit: Credit::new(terms), state: state() };
        let replaced = self.by_addr.insert(addr, consumer);
        assert!(replaced.is_none(), "a session gives each of its consumers a new id");
        Ok(())
    }

    pub(super) fn remove(&mut self, addr: ConsumerAddr) -> Option<Consumer<T>> {
        self.by_addr.remove(&addr).inspect(|_| self.is_exclusive = false)
    }

    #[inline]
    pub(super) fn get(&self, addr: ConsumerAddr) -> Option<&Consumer<T>> {
        self.by_addr.get(&addr)
    }

    #[inline]
    pub(super) fn get_mut(&mut self, addr: ConsumerAddr) -> Option<&mut Consumer<T>> {
        self.by_addr.get_mut(&addr)
    }

    pub(super) fn iter_mut(&mut self) -> impl Iterator<Item = (&ConsumerAddr, &mut Consumer<T>)> {
        self.by_addr.iter_mut()
    }

    pub(super) fn for_each(&self, mut visit: impl FnMut(ConsumerAddr, &Credit)) {
        self.by_addr.iter().for_each(|(&addr, consumer)| visit(addr, &consumer.credit));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::queue::rig::{consumer, subscription};

    #[test]
    fn an_exclusive_consumer_is_alone_until_it_leaves() {
        let add = |set: &mut ConsumerSet<()>, id, exclusive| {
            let terms = Subscription { exclusive, ..subscription(id, 0) };
            set.add(consumer(id), &terms, &QueueDef::default(), || ()).is_ok()
        };
        let set = &mut ConsumerSet::default();
        assert!(add(set, 1, true) && !add(set, 2, false));
        set.remove(consumer(1));
        assert!(add(set, 2, false) && !add(set, 3, true));
    }
}
