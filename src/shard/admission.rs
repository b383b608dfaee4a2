//! Taking batches in, and deciding when their publishers hear of it.
//!
//! A receipt waits for the journal if any queue stored the batch. A publisher's window is held back
//! only while the disk lags behind memory or the journal, never for a slow consumer.

use std::collections::VecDeque;

use slab::Slab;

use super::Shard;
use crate::base::ids::{QueueId, ShardId};
use crate::base::ranges::Ranges;
use crate::command::{Command, Enqueue, Offer, Publisher, Receipt, ReceiptId, ToShard, outbox};
use crate::message::Batch;
use crate::queue::{IncomingBatch, LateConfirm};
use crate::store::{MemoryCharge, SyncPoint};

/// A batch that has not yet been answered by all of its queues.
pub(super) struct Pending {
    publisher: Publisher,
    receipt: Option<ReceiptId>,
    window_bytes: usize,
    refusals: Vec<(QueueId, Ranges)>,
    /// What its receipt waits for, if any queue has stored it.
    sync_point: Option<SyncPoint>,
    /// The queues that it has yet to enter, and the messages that a queue has yet to rule on.
    unanswered: u64,
}

/// A batch that is entering its queues.
pub(super) struct Entering {
    key: usize,
    batch: Batch,
    offer: Offer,
    charge: MemoryCharge,
}

#[derive(Default)]
pub(super) struct Admission {
    pending: Slab<Pending>,
    /// Left by the queue that has just acted.
    pub rulings: Vec<LateConfirm>,
    /// Commands that are sent once the journal has been synced this far.
    pub after_sync: VecDeque<(SyncPoint, ShardId, Command)>,
    /// Windows that are held back: for memory alone, and for the journal too.
    withheld: [Vec<(Publisher, usize)>; 2],
    /// What the other shards were last told.
    is_disk_full: bool,
}

impl Admission {
    /// How many receipts and windows wait for queues or for the disk.
    pub(super) fn waiting(&self) -> usize {
        let withheld: usize = self.withheld.iter().map(Vec::len).sum();
        self.pending.len() + self.after_sync.len() + withheld
    }
}

impl Shard {
    pub(super) fn enqueue(&mut self, enqueue: Enqueue) {
        let entering = self.begin_entering(&enqueue);
        self.enter(&entering, &enqueue.queues);
    }

    pub(super) fn begin_entering(&mut self, enqueue: &Enqueue) -> Entering {
        let &Enqueue { ref batch, ref queues, publisher, offer, receipt } = enqueue;
        let key = self.admission.pending.insert(Pending {
            publisher,
            receipt,
            window_bytes: outbox::window_bytes(batch, queues.len()),
            refusals: Vec::new(),
            sync_point: None,
            unanswered: queues.len() as u64,
        });
        Entering { key, batch: batch.clone(), offer, charge: self.store.charge(batch) }
    }

    /// Offers a batch to some or all of its queues.
    pub(super) fn enter(&mut self, entering: &Entering, queues: &[QueueId]) {
        let &Entering { key, ref batch, offer, ref charge } = entering;
        let (mut is_stored, mut claims) = (false, 0);
        for &id in queues {
            let mut intake = IncomingBatch::new(charge, offer, key);
            if self.with_queue(id, |queue, cx| queue.enqueue(batch, &mut intake, cx)).is_none() {
                intake.note_queue_gone(batch);
            }
            if !intake.refused.is_empty() {
                self.admission.pending[key].refusals.push((id, intake.refused));
            }
            (is_stored, claims) = (is_stored | intake.is_stored, claims + intake.unconfirmed);
        }
        let pending = &mut self.admission.pending[key];
        pending.unanswered += claims;
        if is_stored {
            let is_awaited = pending.receipt.is_some();
            pending.sync_point =
                Some(if is_awaited { self.store.request_sync() } else { self.store.sync_point() });
        }
        // The claims need the forwarder's window, so it must not wait for them.
        if let (Publisher::Forwarder(_), 1..) = (pending.publisher, claims) {
            self.cx
                .outbox
                .return_window(pending.publisher, std::mem::take(&mut pending.window_bytes));
        }
        self.count_answers(key, queues.len() as u64);
    }

    /// Acts on what the queue `id` has just ruled.
    pub(super) fn apply_rulings(&mut self, id: QueueId) {
        for LateConfirm { message: claim, is_refused } in
            std::mem::take(&mut self.admission.rulings)
        {
            let refusals = &mut self.admission.pending[claim.batch_key].refusals;
            if is_refused {
                let (_, mut refused) = refusals.pop_if(|it| it.0 == id).unwrap_or_default();
                refused.insert(claim.index..claim.index + 1);
                refusals.push((id, refused));
            }
            self.count_answers(claim.batch_key, 1);
        }
    }

    fn count_answers(&mut self, key: usize, count: u64) {
        let unanswered = &mut self.admission.pending[key].unanswered;
        *unanswered -= count;
        if *unanswered > 0 {
            return;
        }
        let Pending { publisher, receipt, window_bytes, refusals, sync_point, .. } =
            self.admission.pending.remove(key);
        if let Some(id) = receipt {
            let (shard, command) = (publisher.shard(), publisher.command(Receipt { id, refusals }));
            match sync_point.filter(|&sync_point| !self.store.is_synced(sync_point)) {
                Some(sync_point) => {
                    self.admission.after_sync.push_back((sync_point, shard, command))
                }
                None => self.cx.outbox.send(shard, command),
            }
        }
        let is_stored = sync_point.is_some();
        if self.must_withhold(is_stored) {
            self.store.request_sync();
            self.admission.withheld[usize::from(is_stored)].push((publisher, window_bytes));
        } else {
            self.cx.outbox.return_window(publisher, window_bytes);
        }
    }

    fn must_withhold(&self, is_stored: bool) -> bool {
        self.store.is_memory_full() || is_stored && self.store.is_journal_behind()
    }

    /// Sends what was waiting for the disk, as far as that has caught up.
    pub(super) fn admit_waiting(&mut self) {
        while let Some((_, shard, command)) =
            self.admission.after_sync.pop_front_if(|it| self.store.is_synced(it.0))
        {
            self.cx.outbox.send(shard, command);
        }
        for is_stored in [false, true] {
            if !self.admission.withheld[usize::from(is_stored)].is_empty()
                && !self.must_withhold(is_stored)
            {
                for (publisher, bytes) in self.admission.withheld[usize::from(is_stored)].drain(..)
                {
                    self.cx.outbox.return_window(publisher, bytes);
                }
            }
        }
        let is_full = self.store.is_disk_full();
        if std::mem::replace(&mut self.admission.is_disk_full, is_full) != is_full {
            self.cx.outbox.broadcast(|| ToShard::DiskFull(is_full));
        }
    }

    /// Whether [`Shard::admit_waiting`] has something to send.
    pub(super) fn can_admit(&self) -> bool {
        let has_credit = |is_stored| {
            !self.admission.withheld[usize::from(is_stored)].is_empty()
                && !self.must_withhold(is_stored)
        };
        self.admission.after_sync.front().is_some_and(|it| self.store.is_synced(it.0))
            || has_credit(false)
            || has_credit(true)
    }

    pub(super) fn note_full_disk(&mut self, is_full: bool) {
        let full_disks = &mut self.cx.gauges.full_disks;
        *full_disks = if is_full { *full_disks + 1 } else { *full_disks - 1 };
        if *full_disks == usize::from(is_full) {
            self.clients.touch_all();
            match (self.cx.outbox.shard().0, is_full) {
                (0, true) => tracing::warn!("the disk is nearly full: publishers are blocked"),
                (0, false) => tracing::info!("the disk has room again: publishers are unblocked"),
                _ => {}
            }
        }
    }
}
