//! A session's publishes: routing them, gathering them into batches, and confirming them.

mod confirms;
mod properties;
mod router;

use self::confirms::Confirms;
pub use self::properties::{check_size, routing_keys};
use self::router::Router;
pub(super) use self::router::{Disposition, Routed, rewritten};
use super::direct_reply::{Requester, send_replies};
use super::{Client, Context, Event};
use crate::base::error::Error;
use crate::base::ids::{ExchangeId, Name, QueueAddr, SessionAddr};
use crate::base::limits::ENQUEUE_STEPS;
use crate::command::batcher::{BatchId, Frames, Input, SentBatch};
use crate::command::{Offer, Publisher, Receipt, ReceiptId};
use crate::message::{BatchMeta, Message};
use crate::stats::{self, Counts, ExchangeCounts, PublishedQueues, SIZE_BOUNDS_BYTES};
use crate::topology::Topology;

pub(super) struct Publishing {
    addr: SessionAddr,
    router: Router,
    confirms: Option<Box<Confirms>>,
    counts: Counts,
    queues: PublishedQueues,
    /// The terms for the batches that are being gathered.
    offer: Offer,
}

impl Publishing {
    pub(super) fn new(addr: SessionAddr) -> Self {
        Self {
            addr,
            router: Router::default(),
            confirms: None,
            counts: Counts::default(),
            queues: PublishedQueues::default(),
            offer: Offer::Publish,
        }
    }

    pub(super) fn readdress(&mut self, addr: SessionAddr) {
        self.addr = addr;
    }

    #[inline(always)]
    pub(super) fn route(
        &mut self,
        message: Message,
        mandatory: bool,
        requester: &Requester,
        client: &mut Client,
        cx: &mut Context,
    ) -> Result<Routed, Error> {
        self.router.route(message, mandatory, requester, client, cx)
    }

    /// The batch for a message to the queues in [`Context::routes`]. A new one is work for each.
    #[inline]
    pub(super) fn batch_for(
        meta: BatchMeta,
        frame_bytes: usize,
        client: &mut Client,
        cx: &mut Context,
    ) -> BatchId {
        let before = cx.batcher.len();
        let batch = cx.batcher.batch_for(&cx.routes.queues, meta, frame_bytes);
        if cx.batcher.len() > before {
            client.flow.spend_steps(ENQUEUE_STEPS * cx.routes.queues.len());
        }
        batch
    }

    #[inline(always)]
    pub(super) fn add(
        &mut self,
        batch: BatchId,
        frames: Frames,
        body_bytes: usize,
        cx: &mut Context,
    ) {
        let number = self.confirms.as_mut().map(|confirms| confirms.next_number());
        cx.batcher.add(batch, frames, body_bytes, number);
    }

    /// Does with a message what routing has decided, copying it if it is to be kept. Its queues are
    /// those in [`Context::routes`].
    pub(super) fn dispose(
        &mut self,
        disposition: Disposition,
        meta: BatchMeta,
        frames: &[u8],
        client: &mut Client,
        cx: &mut Context,
    ) {
        let message = Message::first_of(frames).expect("the frames are a whole message");
        if disposition == Disposition::DirectReply {
            let bytes = send_replies(message, meta, Publisher::Session(self.addr), cx);
            take_window(bytes, client, cx);
        }
        let unroutable = match disposition {
            Disposition::Queued | Disposition::DirectReply if !cx.routes.queues.is_empty() => {
                let batch = Self::batch_for(meta, frames.len(), client, cx);
                return self.add(batch, Frames::Borrowed(frames), message.body_bytes, cx);
            }
            Disposition::Queued | Disposition::DirectReply => None,
            Disposition::Dropped => Some(stats::Event::DropUnroutable),
            Disposition::Returned => {
                self.send_return(
                    Event::Returned { batch: cx.batcher.keep(message, meta), is_unroutable: true },
                    cx,
                );
                Some(stats::Event::ReturnUnroutable)
            }
        };
        self.count_unqueued(message, unroutable, client, cx);
        self.confirm_at_once(cx);
    }

    pub(super) fn publish_to_queue(
        &mut self,
        queue: QueueAddr,
        message: Message,
        requester: &Requester,
        client: &mut Client,
        cx: &mut Context,
    ) -> Result<(), Error> {
        let Routed { disposition, meta, rewritten } =
            self.router.route_to(queue, message, requester, client, cx)?;
        // A moved message displaces no other, just as a redriven one.
        self.offer = Offer::Redrive;
        self.dispose(disposition, meta, rewritten.as_deref().unwrap_or(message.frames), client, cx);
        Ok(())
    }

    /// Clients take the next confirm after a return for that message's own, so earlier ones go first.
    pub(super) fn send_return(&mut self, returned: Event, cx: &mut Context) {
        self.poll_confirms(cx);
        cx.events.push_back(returned);
    }

    /// Confirms a publish that no queue has to take.
    pub(super) fn confirm_at_once(&mut self, cx: &mut Context) {
        self.update_confirms(cx, |confirms| {
            let number = confirms.next_number();
            confirms.resolve(number..number + 1);
        });
    }

    fn count_unqueued(
        &mut self,
        message: Message,
        unroutable: Option<stats::Event>,
        client: &Client,
        cx: &mut Context,
    ) {
        self.counts[stats::Event::Publish] += 1;
        unroutable.into_iter().for_each(|event| self.counts[event] += 1);
        cx.counters.sizes.add(&SIZE_BOUNDS_BYTES, 1, message.body_bytes as u64);
        if let Ok(def) = cx.routing.topology.exchange_named(client.vhost(), message.exchange()) {
            let counts = cx.exchange_counts.entry(def.id).or_default();
            counts.published += 1;
            counts.to_confirm += u64::from(self.confirms.is_some());
            counts.returned += u64::from(unroutable == Some(stats::Event::ReturnUnroutable));
            counts.dropped += u64::from(unroutable == Some(stats::Event::DropUnroutable));
            if unroutable.is_some() {
                let (headers, wall_ms) = (message.properties().headers, cx.wall_ms());
                cx.unroutable.note(def.id, message.routing_key(), headers, wall_ms);
            }
        }
    }

    /// Sends the batches that have been gathered from `input`.
    #[inline]
    pub(super) fn send(&mut self, input: &Input, client: &mut Client, cx: &mut Context) {
        if cx.batcher.is_empty() {
            return;
        }
        let (exchange, mut confirms) = (self.router.take_sole_exchange(), self.confirms.take());
        let track = |sent: SentBatch| Some(confirms.as_mut()?.track(sent.numbers, sent.shards));
        let offer = std::mem::replace(&mut self.offer, Offer::Publish);
        self.send_with(input, exchange, offer, track, client, cx);
        self.confirms = confirms;
    }

    /// The same for the batches of a commit. Returns how many receipts will come for them.
    pub(super) fn send_committed(&mut self, client: &mut Client, cx: &mut Context) -> usize {
        let mut receipts = 0;
        let count = |sent: SentBatch| {
            receipts += sent.shards;
            Some(ReceiptId(0))
        };
        self.send_with(&Input::default(), None, Offer::Commit, count, client, cx);
        receipts
    }

    /// `exchange` is that of all the messages, if it is known.
    fn send_with(
        &mut self,
        input: &Input,
        exchange: Option<ExchangeId>,
        offer: Offer,
        mut receipt: impl FnMut(SentBatch) -> Option<ReceiptId>,
        client: &mut Client,
        cx: &mut Context,
    ) {
        let publisher = Publisher::Session(self.addr);
        let bytes = cx.batcher.send(input, publisher, offer, &mut cx.outbox, |sent| {
            let count = u64::from(sent.batch.count());
            self.counts[stats::Event::Publish] += count;
            self.counts[stats::Event::Route] += count * sent.queues.len() as u64;
            self.queues.note(sent.queues);
            cx.counters.sizes.add(&SIZE_BOUNDS_BYTES, count, sent.batch.body_bytes());
            count_by_exchange(
                &sent,
                exchange,
                client.vhost(),
                &cx.routing.topology,
                &mut cx.exchange_counts,
            );
            receipt(sent)
        });
        take_window(bytes, client, cx);
    }

    pub(super) fn enable_confirms(&mut self) {
        self.confirms.get_or_insert_default();
    }

    pub(super) fn has_confirms(&self) -> bool {
        self.confirms.is_some()
    }

    pub(super) fn awaits_receipts(&self) -> bool {
        self.confirms.as_ref().is_some_and(|confirms| confirms.has_batches_in_flight())
    }

    pub(super) fn take_receipt(&mut self, receipt: &Receipt, cx: &mut Context) {
        self.update_confirms(cx, |confirms| confirms.receive(receipt));
    }

    fn update_confirms(&mut self, cx: &mut Context, update: impl FnOnce(&mut Confirms)) {
        let Some(confirms) = &mut self.confirms else { return };
        let had_news = confirms.has_news();
        update(confirms);
        if !had_news && confirms.has_news() {
            cx.events.push_back(Event::ConfirmsReady);
        }
    }

    pub(super) fn poll_confirms(&mut self, cx: &mut Context) {
        if let Some(confirms) = &mut self.confirms {
            confirms.tell(|confirm| cx.events.push_back(Event::Confirm(confirm)));
        }
    }

    pub(super) fn queues(&self) -> PublishedQueues {
        self.queues.clone()
    }

    pub(super) fn latest_exchange(&self) -> Option<Name> {
        self.router.latest_exchange().cloned()
    }

    pub(super) fn counts(&self) -> Counts {
        let mut counts = self.counts;
        if let Some(confirms) = &self.confirms {
            counts[stats::Event::PublishToConfirm] = confirms.published_count();
            counts[stats::Event::Confirm] = confirms.confirmed_count();
        }
        counts
    }
}

fn take_window(bytes: usize, client: &mut Client, cx: &mut Context) {
    if bytes > 0 {
        client.flow.take_window(bytes, &mut cx.gauges);
        client.footprint.note_publish();
        client.staging.note_published(&mut cx.gauges);
    }
}

fn count_by_exchange(
    sent: &SentBatch,
    exchange: Option<ExchangeId>,
    vhost: &[u8],
    topology: &Topology,
    counts: &mut ExchangeCounts,
) {
    let mut add = |id, count: u64| {
        let counts = counts.entry(id).or_default();
        counts.published += count;
        counts.routed += count * sent.queues.len() as u64;
        counts.to_confirm += if sent.numbers.is_empty() { 0 } else { count };
    };
    match exchange {
        Some(id) => add(id, sent.batch.count().into()),
        None => {
            let defs =
                sent.batch.messages().map(|it| topology.exchange_named(vhost, it.exchange()));
            defs.flatten().for_each(|def| add(def.id, 1));
        }
    }
}
