//! `x-queue-type=stream`: one lane that consumers only read, and that retention trims.

mod cursor;
mod retention;

use self::cursor::Cursor;
use self::retention::Retention;
use super::common::Common;
use super::consumer_set::{Consumer, ConsumerSet};
use super::context::Context;
use super::credit::Credit;
use super::lanes::Lanes;
use crate::base::error::Error;
use crate::base::ids::ConsumerAddr;
use crate::command::{Delivery, Subscription, ToSession};
use crate::message::BatchMeta;
use crate::store::{LogKey, Store};
use crate::topology::QueueDef;

#[derive(Default)]
pub(super) struct Stream {
    consumers: ConsumerSet<Cursor>,
    retention: Retention,
}

impl Stream {
    pub(super) fn consumers(&self) -> &ConsumerSet<Cursor> {
        &self.consumers
    }

    pub(super) fn add_consumer(
        &mut self,
        addr: ConsumerAddr,
        terms: Subscription,
        common: &mut Common,
        store: &mut Store,
    ) -> Result<(), Error> {
        self.consumers.add(addr, &terms, &common.def, || {
            let key = open_log(&mut common.lanes, &common.def, store);
            Cursor::new(&terms.arguments, key, store)
        })
    }

    /// Returns whether there was such a consumer.
    pub(super) fn remove_consumer(&mut self, addr: ConsumerAddr) -> bool {
        self.consumers.remove(addr).is_some()
    }

    pub(super) fn update_credit(&mut self, addr: ConsumerAddr, change: impl FnOnce(&mut Credit)) {
        if let Some(consumer) = self.consumers.get_mut(addr) {
            change(&mut consumer.credit);
        }
    }

    pub(super) fn advance(&mut self, common: &mut Common, cx: &mut Context) {
        let key = open_log(&mut common.lanes, &common.def, cx.store);
        self.retention.apply(key, &common.def.settings, &mut common.timer, cx);
        let spilled_end = cx.store.committed_log(key).spilled_end();
        let readers = self.consumers.iter_mut().filter(|it| it.1.state.is_before(spilled_end));
        cx.store.set_readers(key, readers.count() as u32);
        // Each consumer gets one chunk at a time, so that one far behind keeps no other waiting.
        loop {
            let mut has_moved = false;
            for (&addr, consumer) in self.consumers.iter_mut() {
                has_moved |= consumer.credit.available() > 0
                    && deliver_chunk(addr, consumer, key, common, cx);
            }
            if !(has_moved && cx.budget.take_step()) {
                return;
            }
        }
    }
}

fn open_log(lanes: &mut Lanes, def: &QueueDef, store: &mut Store) -> LogKey {
    lanes.open(lanes.id_for(def, BatchMeta::default()), store).key()
}

/// Sends a consumer what it wants of its next chunk. Returns whether its cursor has moved.
fn deliver_chunk(
    addr: ConsumerAddr,
    consumer: &mut Consumer<Cursor>,
    key: LogKey,
    common: &mut Common,
    cx: &mut Context,
) -> bool {
    let Consumer { credit, state: cursor } = consumer;
    let Some(unread) = cursor.unread(cx.store.log(key)) else { return false };
    let (seq, count) = (unread.start, (unread.end - unread.start).min(credit.available()));
    if !cx.outbox.delivery_room.admit(key.queue) {
        return false;
    }
    let Some(chunk) = cx.store.chunk(key, seq) else { return false };
    if !cx.outbox.delivery_room.admit_head(key.queue, &chunk.batch)
        || credit.request_if_needed(addr, || count, cx.outbox)
    {
        return false;
    }
    if cursor.skip_if_too_old(chunk) {
        return true;
    }
    let batch = chunk.take(seq..seq + count, credit.window_bytes() as usize);
    cx.budget.spend_bytes(batch.frames().len());
    if let Some((batch, annotations)) = cursor.read(seq, batch) {
        credit.spend(&batch);
        common.counts.delivered(credit.ack_mode().delivery_event(), batch.count(), false);
        common.waits.record(chunk.stamp, batch.count(), cx.now_ms);
        let (queue, lane) = (common.def.addr(), key.lane);
        let delivery =
            Delivery { queue, lane, seq, redelivered: false, no_ack: false, batch, annotations };
        cx.outbox.to_session(addr.session, ToSession::Deliver(addr.id, delivery));
    }
    true
}
