//! What a copy of a Raft group keeps on disk. Whoever stores it need not understand its bytes.

use std::collections::VecDeque;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

/// Variants are stored by position: add new ones at the end only.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum LogWrite {
    Vote(Bytes),
    /// The entry at an index. It replaces any that were there or after it.
    Entry(u64, Bytes),
    Truncate {
        from: u64,
    },
    /// The state that results from all entries before `next_index`, which are no longer needed.
    Applied {
        next_index: u64,
        state: Bytes,
    },
}

/// The sum of a row of [`LogWrite`]s.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct RaftLog {
    vote: Option<Bytes>,
    applied: Option<(u64, Bytes)>,
    /// In ascending order.
    entries: VecDeque<(u64, Bytes)>,
}

impl RaftLog {
    pub fn apply(&mut self, write: LogWrite) {
        match write {
            LogWrite::Vote(vote) => self.vote = Some(vote),
            LogWrite::Entry(index, entry) => {
                self.apply(LogWrite::Truncate { from: index });
                self.entries.push_back((index, entry));
            }
            LogWrite::Truncate { from } => {
                while self.entries.pop_back_if(|it| it.0 >= from).is_some() {}
            }
            LogWrite::Applied { next_index, state } => {
                while self.entries.pop_front_if(|it| it.0 < next_index).is_some() {}
                self.applied = Some((next_index, state));
            }
        }
    }

    pub fn vote(&self) -> Option<&Bytes> {
        self.vote.as_ref()
    }

    pub fn state(&self) -> Option<&Bytes> {
        self.applied.as_ref().map(|(_, state)| state)
    }

    pub fn entry(&self, index: u64) -> Option<&Bytes> {
        self.entries.binary_search_by_key(&index, |it| it.0).ok().map(|at| &self.entries[at].1)
    }

    pub fn entries(&self) -> impl Iterator<Item = &(u64, Bytes)> {
        self.entries.iter()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_entry_goes_once_it_is_applied_or_an_earlier_one_is_replaced() {
        let mut log = RaftLog::default();
        (1..=4).for_each(|index| log.apply(LogWrite::Entry(index, Bytes::new())));
        log.apply(LogWrite::Applied { next_index: 2, state: Bytes::new() });
        assert_eq!(Vec::from_iter(log.entries().map(|it| it.0)), [2, 3, 4]);
        log.apply(LogWrite::Entry(3, Bytes::new()));
        assert_eq!(Vec::from_iter(log.entries().map(|it| it.0)), [2, 3]);
    }
}
