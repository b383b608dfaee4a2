//! Taking runs in, and deciding when their publishers hear of it.
//!
//! A receipt waits for the journal if any queue stored the run. A publisher's window is held back
//! only while the disk lags behind memory or the journal, never for a slow consumer.

use std::collections::VecDeque;

use super::Shard;
use crate::ids::ShardId;
use crate::letter::{Enqueue, Letter, Publisher, Receipt, ToShard};
use crate::post;
use crate::ranges::Ranges;
use crate::store::Ticket;

#[derive(Default)]
pub(super) struct Admission {
    /// Letters that are sent once the journal has been synced this far.
    pub after_sync: VecDeque<(Ticket, ShardId, Letter)>,
    /// Windows that are held back: for memory alone, and for the journal too.
    withheld: [Vec<(Publisher, usize)>; 2],
    /// What the other shards were last told.
    is_disk_full: bool,
}

impl Admission {
    /// How many receipts and windows wait for the disk.
    pub(super) fn waiting(&self) -> usize {
        self.after_sync.len() + self.withheld.iter().map(Vec::len).sum::<usize>()
    }
}

impl Shard {
    pub(super) fn enqueue(&mut self, Enqueue { run, queues, publisher, receipt }: Enqueue) {
        let (lease, mut refusals, mut is_stored) = (self.store.lease(&run), Vec::new(), false);
        for id in queues {
            let mut refused = Ranges::default();
            // A queue that is gone counts as having taken it.
            is_stored |= self
                .with_queue(id, |queue, cx| queue.enqueue(&run, &lease, &mut refused, cx))
                == Some(true);
            if !refused.is_empty() {
                refusals.push((id, refused));
            }
        }
        drop(lease);
        if let Some(id) = receipt {
            let (shard, letter) = (publisher.shard(), publisher.letter(Receipt { id, refusals }));
            match is_stored {
                true => self.admission.after_sync.push_back((self.store.hurry(), shard, letter)),
                false => self.cx.post.send(shard, letter),
            }
        }
        let bytes = post::window_bytes(&run);
        if self.must_withhold(is_stored) {
            self.store.hurry();
            self.admission.withheld[usize::from(is_stored)].push((publisher, bytes));
        } else {
            self.cx.post.credit(publisher, bytes);
        }
    }

    fn must_withhold(&self, is_stored: bool) -> bool {
        self.store.is_memory_full() || is_stored && self.store.is_journal_behind()
    }

    /// Sends what was waiting for the disk, as far as that has caught up.
    pub(super) fn admit_waiting(&mut self) {
        while let Some((_, shard, letter)) =
            self.admission.after_sync.pop_front_if(|it| self.store.is_stored(it.0))
        {
            self.cx.post.send(shard, letter);
        }
        for is_stored in [false, true] {
            if !self.admission.withheld[usize::from(is_stored)].is_empty()
                && !self.must_withhold(is_stored)
            {
                for (publisher, bytes) in self.admission.withheld[usize::from(is_stored)].drain(..)
                {
                    self.cx.post.credit(publisher, bytes);
                }
            }
        }
        let is_full = self.store.is_disk_full();
        if std::mem::replace(&mut self.admission.is_disk_full, is_full) != is_full {
            self.cx.post.broadcast(|| ToShard::DiskFull(is_full));
        }
    }

    /// Whether [`Shard::admit_waiting`] has something to send.
    pub(super) fn can_admit(&self) -> bool {
        let has_credit = |is_stored| {
            !self.admission.withheld[usize::from(is_stored)].is_empty()
                && !self.must_withhold(is_stored)
        };
        self.admission.after_sync.front().is_some_and(|it| self.store.is_stored(it.0))
            || has_credit(false)
            || has_credit(true)
    }

    pub(super) fn note_full_disk(&mut self, is_full: bool) {
        let full_disks = &mut self.cx.gauges.full_disks;
        *full_disks = if is_full { *full_disks + 1 } else { *full_disks - 1 };
        if *full_disks == usize::from(is_full) {
            self.clients.touch_all();
            match (self.cx.post.shard().0, is_full) {
                (0, true) => tracing::warn!("the disk is nearly full: publishers are blocked"),
                (0, false) => tracing::info!("the disk has room again: publishers are unblocked"),
                _ => {}
            }
        }
    }
}
