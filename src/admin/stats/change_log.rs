//! Which of this node's figures have changed since another node last asked.
//!
//! A shard reports a change once, to its own admin thread. That numbers the changes, and keeps only
//! the latest number of each queue and exchange. So any number of readers can each go on from where
//! they were, or begin again from zero, and nothing is kept for any of them.

use std::collections::BTreeMap;

use crate::base::ids::{ExchangeId, IdMap, QueueId};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Changed {
    Queue(QueueId),
    Exchange(ExchangeId),
}

#[derive(Default)]
pub(super) struct ChangeLog {
    by_serial: BTreeMap<u64, Changed>,
    serials: IdMap<Changed, u64>,
    latest: u64,
}

impl ChangeLog {
    pub(super) fn note(&mut self, changed: Changed) {
        self.forget(changed);
        self.latest += 1;
        self.serials.insert(changed, self.latest);
        self.by_serial.insert(self.latest, changed);
    }

    pub(super) fn forget(&mut self, changed: Changed) {
        if let Some(serial) = self.serials.remove(&changed) {
            self.by_serial.remove(&serial);
        }
    }

    pub(super) fn latest(&self) -> u64 {
        self.latest
    }

    pub(super) fn after(&self, serial: u64) -> impl Iterator<Item = (u64, Changed)> {
        self.by_serial.range(serial.saturating_add(1)..).map(|(&serial, &it)| (serial, it))
    }

    /// A tree's nodes may be half empty.
    pub(super) fn bytes(&self) -> usize {
        self.serials.allocation_size() + 2 * self.by_serial.len() * size_of::<(u64, Changed)>()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_reader_gets_what_has_changed_since_its_own_serial_once() {
        let (mut log, queue) = (ChangeLog::default(), |id| Changed::Queue(QueueId(id)));
        [1, 2, 3, 1].into_iter().for_each(|id| log.note(queue(id)));
        log.forget(queue(2));
        assert_eq!(Vec::from_iter(log.after(0)), [(3, queue(3)), (4, queue(1))]);
        assert_eq!(Vec::from_iter(log.after(3)), [(4, queue(1))]);
        assert_eq!(log.after(log.latest()).count(), 0);
    }
}
