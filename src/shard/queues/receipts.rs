//! Batches that are entering queues, and when their publishers hear of it.
//!
//! A receipt waits for the journal if any queue stored the batch. A publisher's window is held back
//! only while the disk lags behind memory or the journal, and for a slow consumer only on a full disk.

use std::collections::VecDeque;

use slab::Slab;

use crate::base::ids::{QueueId, ShardId};
use crate::base::ranges::Ranges;
use crate::command::outbox::{Outbox, window_bytes};
use crate::command::{Command, Enqueue, LateRefusal, Publisher, Receipt, ReceiptId};
use crate::queue::LateConfirm;
use crate::store::{Answer, Store, SyncPoint};

/// A batch that some of its queues have yet to answer for.
struct Pending {
    publisher: Publisher,
    receipt: Option<ReceiptId>,
    window_bytes: usize,
    refusals: Vec<(QueueId, Ranges)>,
    late_refusals: Vec<(LateRefusal, Ranges)>,
    /// What its receipt waits for, if any queue has stored it.
    sync_point: Option<SyncPoint>,
    /// The queues that it has yet to enter, the messages that await a [`LateConfirm`], and the appends
    /// that await the store's [`Answer`].
    unanswered: u64,
    was_withheld: bool,
}

impl Pending {
    #[inline]
    fn await_journal(&mut self, store: &mut Store) {
        self.sync_point =
            Some(if self.receipt.is_some() { store.request_sync() } else { store.sync_point() });
    }
}

/// What some queues have made of a batch, apart from refusing it.
#[derive(Default)]
pub(super) struct Entered {
    pub queues: u64,
    pub is_stored: bool,
    /// How many [`LateConfirm`]s will follow.
    pub unconfirmed: u64,
    /// How many of the store's [`Answer`]s will follow.
    pub withheld: u64,
}

/// Parts of publishers' windows that are not given back yet.
#[derive(Default)]
struct HeldWindows(Vec<(Publisher, usize)>);

impl HeldWindows {
    fn release(&mut self, outbox: &mut Outbox) {
        self.0.drain(..).for_each(|(publisher, bytes)| outbox.return_window(publisher, bytes));
    }

    fn release_forwarders(&mut self, outbox: &mut Outbox) {
        let forwarders = self.0.extract_if(.., |it| matches!(it.0, Publisher::Forwarder(..)));
        forwarders.for_each(|(publisher, bytes)| outbox.return_window(publisher, bytes));
    }
}

#[derive(Default)]
pub(super) struct Receipts {
    pending: Slab<Pending>,
    /// Commands that are sent once the journal has been synced this far.
    after_sync: VecDeque<(SyncPoint, ShardId, Command)>,
    /// Those of transient batches wait for memory alone, and those of stored ones for the journal too.
    transient: HeldWindows,
    stored: HeldWindows,
    was_out_of_room: bool,
}

fn add_index<K: Default + PartialEq>(lists: &mut Vec<(K, Ranges)>, key: K, index: u64) {
    let (_, mut indexes) = lists.pop_if(|(last, _)| *last == key).unwrap_or_default();
    indexes.insert(index..index + 1);
    lists.push((key, indexes));
}

fn is_behind(store: &Store, is_stored: bool) -> bool {
    store.is_memory_full() || store.is_merging_behind() || is_stored && store.is_journal_behind()
}

impl Receipts {
    /// Returns the batch's key.
    #[inline]
    pub(super) fn begin(&mut self, enqueue: &Enqueue) -> usize {
        let &Enqueue { ref batch, ref queues, publisher, receipt, .. } = enqueue;
        let (window_bytes, unanswered) = (window_bytes(batch, queues.len()), queues.len() as u64);
        self.pending.insert(Pending {
            publisher,
            receipt,
            window_bytes,
            refusals: Vec::new(),
            late_refusals: Vec::new(),
            sync_point: None,
            unanswered,
            was_withheld: false,
        })
    }

    /// The caller gives the batch's window back instead.
    pub(super) fn take_window(&mut self, key: usize) -> usize {
        std::mem::take(&mut self.pending[key].window_bytes)
    }

    pub(super) fn note_refusal(&mut self, key: usize, queue: QueueId, indexes: Ranges) {
        self.pending[key].refusals.push((queue, indexes));
    }

    #[inline]
    pub(super) fn note_entered(
        &mut self,
        key: usize,
        entered: Entered,
        store: &mut Store,
        outbox: &mut Outbox,
    ) {
        let pending = &mut self.pending[key];
        pending.unanswered += entered.unconfirmed + entered.withheld;
        pending.was_withheld |= entered.withheld > 0;
        if entered.is_stored {
            pending.await_journal(store);
        }
        // Late confirms come when the forwarder has sent their messages on, which takes its window.
        // What is withheld cannot spill, so nothing but that window bounds it.
        if entered.unconfirmed > 0 && !pending.was_withheld {
            let publisher = pending.publisher;
            if let Publisher::Forwarder(..) = publisher {
                outbox.return_window(publisher, std::mem::take(&mut pending.window_bytes));
            } else if publisher.is_of_notices() {
                // They may also wait for a change, and changes wait for the window of their events.
                self.stored.0.push((publisher, std::mem::take(&mut pending.window_bytes)));
            }
        }
        self.count_answers(key, entered.queues, store, outbox);
    }

    pub(super) fn note_late_confirm(
        &mut self,
        queue: QueueId,
        LateConfirm { message, refusal }: LateConfirm,
        store: &mut Store,
        outbox: &mut Outbox,
    ) {
        if let Some(refusal) = refusal {
            let Pending { refusals, late_refusals, .. } = &mut self.pending[message.batch_key];
            add_index(refusals, queue, message.index);
            add_index(late_refusals, refusal, message.index);
        }
        self.count_answers(message.batch_key, 1, store, outbox);
    }

    #[inline]
    fn count_answers(&mut self, key: usize, count: u64, store: &mut Store, outbox: &mut Outbox) {
        let unanswered = &mut self.pending[key].unanswered;
        *unanswered = unanswered.strict_sub(count);
        if *unanswered > 0 {
            return;
        }
        let Pending {
            publisher,
            receipt,
            window_bytes,
            refusals,
            late_refusals,
            sync_point,
            was_withheld,
            ..
        } = self.pending.remove(key);
        if let Some(id) = receipt {
            let (shard, command) =
                (publisher.shard(), publisher.command(Receipt { id, refusals, late_refusals }));
            match sync_point.filter(|&point| !store.is_synced(point)) {
                Some(point) => self.after_sync.push_back((point, shard, command)),
                None => outbox.send(shard, command),
            }
        }
        let is_stored = sync_point.is_some();
        // A batch that was consumed unwritten has added to neither memory nor the journal.
        if (is_stored || !was_withheld) && is_behind(store, is_stored) {
            store.request_sync();
            let withheld = if is_stored { &mut self.stored } else { &mut self.transient };
            withheld.0.push((publisher, window_bytes));
        } else {
            outbox.return_window(publisher, window_bytes);
        }
    }

    /// Where queues leave replies that wait for the journal.
    #[inline]
    pub(super) fn after_sync(&mut self) -> &mut VecDeque<(SyncPoint, ShardId, Command)> {
        &mut self.after_sync
    }

    /// Sends what was waiting for the disk, as far as that has caught up.
    pub(super) fn send_due(&mut self, store: &mut Store, outbox: &mut Outbox) {
        while let Some(Answer { batch_key, is_journalled }) = store.take_answer() {
            if is_journalled {
                self.pending[batch_key].await_journal(store);
            }
            self.count_answers(batch_key, 1, store, outbox);
        }
        // The disk will not catch up until sources have sent their messages on, which takes these windows.
        let is_out_of_room = store.is_out_of_room();
        if !std::mem::replace(&mut self.was_out_of_room, is_out_of_room) && is_out_of_room {
            self.transient.release_forwarders(outbox);
            self.stored.release_forwarders(outbox);
        }
        while let Some((_, shard, command)) =
            self.after_sync.pop_front_if(|(point, ..)| store.is_synced(*point))
        {
            outbox.send(shard, command);
        }
        if !self.transient.0.is_empty() && !is_behind(store, false) {
            self.transient.release(outbox);
        }
        if !self.stored.0.is_empty() && !is_behind(store, true) {
            self.stored.release(outbox);
        }
    }

    /// Whether [`Receipts::send_due`] has something to send.
    pub(super) fn has_due(&self, store: &Store) -> bool {
        store.has_answers()
            || self.after_sync.front().is_some_and(|(point, ..)| store.is_synced(*point))
            || !self.transient.0.is_empty() && !is_behind(store, false)
            || !self.stored.0.is_empty() && !is_behind(store, true)
    }

    /// How many receipts and windows wait for queues or for the disk.
    pub(super) fn waiting_count(&self) -> usize {
        self.pending.len() + self.after_sync.len() + self.transient.0.len() + self.stored.0.len()
    }
}
