//! Which logs have lately changed, and which hold messages in memory. So the store's upkeep costs
//! nothing for a log that is idle.

use super::cache::Backing;
use super::log::Log;
use super::record::LogKey;
use crate::base::ids::IdMap;

#[derive(Default)]
pub(super) struct Activity {
    /// The logs whose `is_listed` is set, and some that have been deleted.
    listed: Vec<LogKey>,
    /// Those, and all others that have chunks, each with its part of `unsaved_bytes`.
    holders: IdMap<LogKey, usize>,
    unsaved_bytes: usize,
}

impl Activity {
    /// Notes that a log has been appended to or read.
    #[inline]
    pub(super) fn note_use(&mut self, key: LogKey, log: &mut Log) {
        log.active = true;
        self.note_change(key, log);
    }

    /// Has the next scan visit a log.
    #[inline]
    pub(super) fn note_change(&mut self, key: LogKey, log: &mut Log) {
        if !std::mem::replace(&mut log.is_listed, true) {
            self.listed.push(key);
            self.holders.entry(key).or_default();
        }
    }

    pub(super) fn forget(&mut self, key: LogKey) {
        self.unsaved_bytes -= self.holders.remove(&key).unwrap_or(0);
    }

    /// The logs that may have chunks.
    pub(super) fn holders(&self) -> impl ExactSizeIterator<Item = LogKey> {
        self.holders.keys().copied()
    }

    /// What durable logs held only in memory at the last scan.
    pub(super) fn unsaved_bytes(&self) -> usize {
        self.unsaved_bytes
    }

    /// Visits the logs that have changed since the last scan, or were in use before it.
    pub(super) fn scan(
        &mut self,
        logs: &mut IdMap<LogKey, Box<Log>>,
        mut visit: impl FnMut(LogKey, &mut Log),
    ) {
        for key in std::mem::take(&mut self.listed) {
            let Some(log) = logs.get_mut(&key) else { continue };
            visit(key, log);
            log.is_listed = std::mem::take(&mut log.active);
            self.listed.extend(log.is_listed.then_some(key));
            self.forget(key);
            if log.is_listed || log.cache.last().is_some() {
                let unsaved_bytes =
                    if log.durable { log.cache.weight(Backing::Unsaved) } else { 0 };
                self.holders.insert(key, unsaved_bytes);
                self.unsaved_bytes += unsaved_bytes;
            }
        }
        if self.holders.len() < self.holders.capacity() / 8 {
            self.holders.shrink_to_fit();
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::store::testing::*;

    #[test]
    fn an_idle_log_is_not_visited_and_an_empty_one_not_searched_for_memory() {
        let (mut test, logs) = (TestStore::new(), logs(3));
        test.broadcast(&logs, 1);
        test.idle();
        assert!(test.store.activity.listed.is_empty());
        test.settle(0..1);
        test.idle();
        assert_eq!(test.store.activity.holders().len(), 2);
    }
}
