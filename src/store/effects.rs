//! What a group's leader replicates: the changes that its queues have made to their logs.
//!
//! A queue's decisions depend on the clock, on its budget and on what is in memory, so a follower
//! could not repeat them. It applies their effects, and has no queue.

use std::ops::Range;

use bytes::Bytes;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::entry_parts::EntryPart;
use super::record::LogState;
use super::{Attempts, Death, LogKey, SeenId, Stamp, TtlHistory};
use crate::base::encoding::encode;
use crate::base::ids::{GroupId, QueueId};
use crate::base::ranges::Ranges;
use crate::message::{Batch, BatchMeta};

/// About what an effect takes beside its messages.
const EFFECT_BYTES: usize = 32;

/// Variants are stored by position: add new ones at the end only.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) enum Effect {
    /// `batch` is an index into [`Effects::batches`].
    Appended {
        seq: u64,
        stamp: Stamp,
        batch: usize,
    },
    Delivered(Range<u64>),
    Settled {
        seqs: Range<u64>,
        body_bytes: u64,
    },
    Returned {
        seqs: Range<u64>,
        attempts: Attempts,
    },
    Died {
        seqs: Range<u64>,
        death: Death,
    },
    Refused {
        seqs: Range<u64>,
        by: Vec<QueueId>,
    },
    Ttls(TtlHistory),
    /// It is for the queue as a whole, whatever lane it is given with.
    Seen {
        seen_ids: Vec<SeenId>,
        capacity: u64,
    },
    /// For a copy that catches up: of the messages below `end`, only these are left.
    Remaining {
        live: Ranges,
        end: u64,
    },
    /// A log that ends at `end` and has `count` messages left has `body_bytes`. A copy can only
    /// estimate what it has dropped while it caught up, so leaders say this as they begin, and after each transfer.
    Counted {
        end: u64,
        count: u64,
        body_bytes: u64,
    },
}

impl Effect {
    pub(super) fn counted(state: &LogState) -> Self {
        Self::Counted {
            end: state.next_seq,
            count: state.live.count(),
            body_bytes: state.body_bytes,
        }
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Effects {
    /// Each batch once, however many of the group's queues have taken it.
    pub(super) batches: Vec<Batch>,
    pub(super) list: Vec<(LogKey, Effect)>,
    #[serde(skip)]
    batch_bytes: usize,
    /// Where each batch lies in the journal, if they came in an entry.
    #[serde(skip)]
    pub(super) sources: Vec<EntryPart>,
}

impl Effects {
    pub fn is_empty(&self) -> bool {
        self.list.is_empty()
    }

    /// The data of a Raft entry, which begins with `head`.
    pub fn to_entry(&self, head: &impl Serialize) -> Bytes {
        let batches = Vec::from_iter(self.batches.iter().map(|it| (it.meta, it.frames())));
        encode(&(head, &self.list, batches))
    }

    /// `None` unless `data` is what [`Effects::to_entry`] has made.
    pub fn from_entry<T: DeserializeOwned>(
        group: GroupId,
        index: u64,
        data: &[u8],
    ) -> Option<(T, Self)> {
        let (head, list, batches): (_, _, Vec<(BatchMeta, &[u8])>) =
            postcard::from_bytes(data).ok()?;
        let mut effects = Self { list, ..Self::default() };
        for (meta, frames) in batches {
            let from_end_bytes = data.as_ptr_range().end.addr() - frames.as_ptr().addr();
            effects.sources.push(EntryPart {
                group,
                index,
                from_end_bytes,
                frame_bytes: frames.len(),
            });
            // A copy, so that a message that stays long keeps no others in memory.
            effects.batches.push(Batch::parse(Bytes::copy_from_slice(frames), meta)?);
        }
        Some((head, effects))
    }

    pub fn has_messages(&self) -> bool {
        !self.batches.is_empty()
    }

    pub fn weight_bytes(&self) -> usize {
        self.batch_bytes + EFFECT_BYTES * self.list.len()
    }

    pub(super) fn push(&mut self, key: LogKey, effect: Effect) {
        match (self.list.last_mut().filter(|it| it.0 == key), effect) {
            (Some((_, Effect::Delivered(last))), Effect::Delivered(seqs))
                if last.end == seqs.start =>
            {
                last.end = seqs.end
            }
            (_, effect) => self.list.push((key, effect)),
        }
    }

    pub(super) fn push_batch(&mut self, key: LogKey, seq: u64, stamp: Stamp, batch: &Batch) {
        let is_same = |last: &Batch| {
            let (one, other) = (&last.frames()[..], &batch.frames()[..]);
            // A batch that has been read from the disk may be in memory twice.
            last.meta == batch.meta && (std::ptr::eq(one, other) || one == other)
        };
        if !self.batches.last().is_some_and(is_same) {
            self.batches.push(batch.clone());
            self.batch_bytes += batch.frames().len();
        }
        self.push(key, Effect::Appended { seq, stamp, batch: self.batches.len() - 1 });
    }

    /// Puts its times on the clock of a node that is `lead_ms` ahead.
    pub fn shift_times(&mut self, lead_ms: i64) {
        let shift = |at_ms: &mut u64| *at_ms = at_ms.saturating_add_signed(lead_ms);
        for (key, effect) in &mut self.list {
            match effect {
                Effect::Appended { stamp, .. } => {
                    shift(&mut stamp.at_ms);
                    if key.lane.is_for_hops() {
                        shift(&mut stamp.order);
                    }
                }
                Effect::Seen { seen_ids, .. } => {
                    let times = seen_ids.iter_mut().filter_map(|it| it.until_ms.as_mut());
                    times.filter(|it| **it > 0).for_each(shift)
                }
                _ => {}
            }
        }
    }
}
