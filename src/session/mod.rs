//! What a client can do, with no protocol in it.
//!
//! A [`Client`] is one logged-in connection: its user, its windows and its quotas. It has any
//! number of [`Session`]s, which AMQP 0-9-1 calls channels. A session checks permissions, declares,
//! routes and publishes, tracks confirms, subscribes, grants credit and settles deliveries.
//!
//! A protocol turns its frames into calls on a session, and hands it the commands that come for
//! it. After each call it takes the session's [`Event`]s from the [`Context`], and turns those into
//! frames. A call that returns an error has failed the session, which must then be aborted. The
//! management API does the same through [`ApiSessions`].

mod api;
mod client;
mod consuming;
mod context;
mod declarations;
mod direct_reply;
mod event;
mod observation;
mod publishing;
mod requests;
mod sliced;
mod storage_quotas;
#[cfg(test)]
pub(crate) mod tests;
mod transaction;

use std::sync::Arc;

pub use self::api::{ApiAction, ApiCall, ApiReply, ApiSessions};
pub use self::client::{Client, Credentials, Gauges, Holdings, Login, OpenRequest, Pause};
use self::consuming::{Action, Consuming};
pub use self::consuming::{ConsumerSpec, NoAckSource, PrefetchScope, RowSize, Tags, Unwritten};
pub use self::context::Context;
pub use self::declarations::{BindingSpec, Destination, cleaned};
use self::declarations::{check_text, readable_queue, refuse_stream};
pub use self::direct_reply::send_replies;
use self::direct_reply::{PSEUDO_QUEUE, Requester};
pub use self::event::{Confirm, Delivered, Event, Reply};
pub use self::observation::{
    Cause, can_trace_deliveries, client_events, tap_route, topology_events, trace_deliveries,
};
use self::publishing::{Disposition, Publishing, Routed};
pub use self::publishing::{check_size, routing_keys};
use self::requests::{Pending, Requests};
use self::sliced::{Progress, SlicedWork};
pub use self::storage_quotas::{Admission, StorageQuotas};
use self::transaction::Transaction;
use crate::base::error::{Error, ErrorKind};
use crate::base::ids::{ConnectionAddr, ConsumerId, Name, SessionAddr, ShardId};
use crate::command::batcher::{BatchId, Frames, Input};
use crate::command::{
    CatalogRequest, Command, DeleteConditions, DirectReplyAddr, Outcome, QueueCounts, QueueRequest,
    ToQueue, ToSession,
};
use crate::message::{Annotations, Batch, Message, Properties, announce_body};
use crate::stats::{self, ChannelLoad, ChannelReport, Counts};
use crate::topology::{ExchangeSpec, QueueDef, QueueSpec};

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Open,
    /// Queues are taking back what it held. It gets [`Reply::Closed`] when they have.
    Closing,
    /// It ignores all that still comes.
    Ended,
}

/// One AMQP 0-9-1 channel, or one request of the management API.
///
/// A request ends in one [`Event::Reply`], at once or when a command brings its outcome. Until then
/// the session [`is_busy`](Session::is_busy), and takes no new request, publish or settlement.
/// Publishes and settlements are no requests. They gather in batches, which [`Session::send_gathered`] must
/// send before any request, and before another session is called.
pub struct Session {
    addr: SessionAddr,
    state: State,
    requests: Requests,
    publishing: Publishing,
    consuming: Consuming,
    transaction: Option<Box<Transaction>>,
    requester: Requester,
}

fn reply(reply: Option<Reply>, cx: &mut Context) {
    cx.events.extend(reply.map(Event::Reply));
}

/// Exchanges, queues and bindings.
impl Session {
    pub fn declare_exchange(
        &mut self,
        spec: ExchangeSpec,
        client: &Client,
        cx: &mut Context,
    ) -> Result<(), Error> {
        self.ask_catalog(declarations::declare_exchange(spec, client, cx)?, cx)
    }

    /// A passive declare.
    pub fn inspect_exchange(
        &mut self,
        name: &[u8],
        client: &Client,
        cx: &mut Context,
    ) -> Result<(), Error> {
        declarations::check_exchange_exists(name, client, cx)?;
        reply(Some(Reply::ExchangeDeclared), cx);
        Ok(())
    }

    pub fn delete_exchange(
        &mut self,
        name: &[u8],
        if_unused: bool,
        client: &Client,
        cx: &mut Context,
    ) -> Result<(), Error> {
        self.ask_catalog(declarations::delete_exchange(name, if_unused, client, cx)?, cx)
    }

    pub fn bind(
        &mut self,
        spec: BindingSpec,
        client: &Client,
        cx: &mut Context,
    ) -> Result<(), Error> {
        self.ask_catalog(CatalogRequest::Bind(declarations::binding(spec, client, cx)?), cx)
    }

    pub fn unbind(
        &mut self,
        spec: BindingSpec,
        client: &Client,
        cx: &mut Context,
    ) -> Result<(), Error> {
        self.ask_catalog(CatalogRequest::Unbind(declarations::binding(spec, client, cx)?), cx)
    }

    fn ask_catalog(&mut self, request: CatalogRequest, cx: &mut Context) -> Result<(), Error> {
        self.requests.ask_catalog(request, Pending::Plain, cx);
        Ok(())
    }

    /// If the name is empty, the broker chooses one.
    pub fn declare_queue(
        &mut self,
        spec: QueueSpec,
        client: &mut Client,
        cx: &mut Context,
    ) -> Result<(), Error> {
        check_text(spec.name)?;
        let name = cleaned(spec.name);
        if name.starts_with(PSEUDO_QUEUE) {
            return self.find_requester(name, client, cx);
        }
        let def = declarations::define_queue(QueueSpec { name: &name, ..spec }, client)?;
        cx.counters.queues_declared += 1;
        self.requests.declare_queue(def.into(), client, cx)
    }

    /// A passive declare.
    pub fn inspect_queue(
        &mut self,
        name: &[u8],
        client: &Client,
        cx: &mut Context,
    ) -> Result<(), Error> {
        check_text(name)?;
        let name = cleaned(name);
        if name.starts_with(PSEUDO_QUEUE) {
            return self.find_requester(name, client, cx);
        }
        let queue = declarations::visible_queue(&name, client, cx)?.addr();
        self.requests.ask_queue(
            queue,
            QueueRequest::Inspect,
            Pending::Declare { name, def: None },
            cx,
        );
        Ok(())
    }

    /// Declaring a direct reply address tells a replier whether the requester is still there.
    fn find_requester(
        &mut self,
        name: Name,
        client: &Client,
        cx: &mut Context,
    ) -> Result<(), Error> {
        if *name == *PSEUDO_QUEUE {
            reply(Some(requester_found(name)), cx);
            return Ok(());
        }
        let to = direct_reply::decode(&name, cx).ok_or_else(|| client.no_queue(&name))?;
        cx.outbox.to_session(
            to.session,
            ToSession::FindRequester { secret: to.secret, asker: self.addr },
        );
        self.requests.wait(Pending::Declare { name, def: None });
        Ok(())
    }

    pub fn purge(&mut self, queue: &[u8], client: &Client, cx: &mut Context) -> Result<(), Error> {
        let def = readable_queue(queue, client, cx)?;
        refuse_stream(&def, "queue.purge")?;
        self.requests.ask_queue(
            def.addr(),
            QueueRequest::Purge,
            Pending::Purge { name: def.name.clone() },
            cx,
        );
        Ok(())
    }

    pub fn delete_queue(
        &mut self,
        name: &[u8],
        conditions: DeleteConditions,
        client: &Client,
        cx: &mut Context,
    ) -> Result<(), Error> {
        match declarations::deletable_queue(name, client, cx)? {
            Some(def) => self.requests.ask_queue(
                def.addr(),
                QueueRequest::Delete(conditions, client.as_author(cx)),
                Pending::Plain,
                cx,
            ),
            None => reply(Some(Reply::QueueDeleted { messages: 0 }), cx),
        }
        Ok(())
    }
}

fn requester_found(name: Name) -> Reply {
    Reply::QueueDeclared { name, counts: QueueCounts { messages: 0, consumers: 1 } }
}

/// Publishing.
impl Session {
    /// Comes before a row of publishes, as the settlements before them go first.
    #[inline]
    pub fn begin_publishing(&mut self, cx: &mut Context) {
        if cx.batcher.is_empty() {
            self.consuming.send_settlement(cx);
        }
    }

    /// Checks and routes a message. Returns the batch that [`Session::add`] is to put it in, or
    /// `None` if it has been dealt with in another way. Until the next call, the same batch takes
    /// any message that differs from this one only in its body.
    #[inline(always)]
    pub fn route(
        &mut self,
        message: Message,
        mandatory: bool,
        client: &mut Client,
        cx: &mut Context,
    ) -> Result<Option<BatchId>, Error> {
        let Routed { disposition, meta, rewritten } =
            self.publishing.route(message, mandatory, &self.requester, client, cx)?;
        let frames = rewritten.as_deref().unwrap_or(message.frames);
        let is_observed = cx.observer.is_watching()
            && observation::observe_publish(message, self.addr, client, cx);
        let begins_row = rewritten.is_none() && !is_observed && !cx.routes.is_by_chance();
        if let Some(transaction) = &mut self.transaction {
            transaction.add_publish(disposition, meta, frames, client, cx)?;
        } else if disposition == Disposition::Queued && begins_row {
            return Ok(Some(Publishing::batch_for(meta, frames.len(), client, cx)));
        } else {
            self.publishing.dispose(disposition, meta, frames, client, cx);
        }
        Ok(None)
    }

    #[inline(always)]
    pub fn add(&mut self, batch: BatchId, frames: Frames, body_bytes: usize, cx: &mut Context) {
        self.publishing.add(batch, frames, body_bytes, cx);
    }

    /// Routes and adds a message that has a buffer of its own.
    pub fn publish(
        &mut self,
        frames: Vec<u8>,
        mandatory: bool,
        client: &mut Client,
        cx: &mut Context,
    ) -> Result<(), Error> {
        let message = Message::first_of(&frames).expect("the frames are a whole message");
        let body_bytes = message.body_bytes;
        check_size(body_bytes as u64, cx.settings.message_max_bytes)?;
        if let Some(batch) = self.route(message, mandatory, client, cx)? {
            self.add(batch, Frames::Owned(frames), body_bytes, cx);
        }
        Ok(())
    }

    /// Makes the changes that routing would, in a large message whose body has yet to come. So
    /// routing need not copy it. Whatever is wrong with it is left for routing to refuse.
    pub fn rewrite_head(&self, head: &mut Vec<u8>, body_bytes: usize) {
        let message = Message::head_in(head);
        if let Ok(properties) = Properties::decode(message.property_bytes())
            && let Ok(Some(rewritten)) =
                publishing::rewritten(&message, &properties, &self.requester)
        {
            *head = rewritten;
            announce_body(head, body_bytes);
        }
    }

    /// A queue that [`Session::publish_to_queue`] may be called for.
    pub fn writable_queue(
        name: &[u8],
        client: &Client,
        cx: &Context,
    ) -> Result<Arc<QueueDef>, Error> {
        declarations::writable_queue(name, client, cx)
    }

    /// Puts a message into one queue, whatever its exchange and routing key say.
    pub fn publish_to_queue(
        &mut self,
        queue: &[u8],
        message: Message,
        client: &mut Client,
        cx: &mut Context,
    ) -> Result<(), Error> {
        assert!(!self.is_transactional(), "a commit routes its messages anew");
        let queue = Self::writable_queue(queue, client, cx)?.addr();
        self.publishing.publish_to_queue(queue, message, &self.requester, client, cx)
    }

    /// Returns `answer` in place of a publish that the protocol has dealt with itself, and confirms that.
    pub fn return_publish(&mut self, answer: Batch, cx: &mut Context) {
        self.publishing.send_return(Event::Returned { batch: answer, is_unroutable: false }, cx);
        self.publishing.confirm_at_once(cx);
    }

    /// Sends the publishes and settlements that have gathered. `input` is what they were read from.
    #[inline]
    pub fn send_gathered(&mut self, input: &Input, client: &mut Client, cx: &mut Context) {
        self.send_batches(input, client, cx);
        self.consuming.send_settlement(cx);
    }

    #[inline]
    fn send_batches(&mut self, input: &Input, client: &mut Client, cx: &mut Context) {
        // Any batch still gathered for the settlement's queue came after it, so the settlement goes first.
        if self.consuming.unsent_queue().is_some_and(|queue| cx.batcher.has_batch_for(queue)) {
            self.consuming.send_settlement(cx);
        }
        self.publishing.send(input, client, cx);
    }

    pub fn enable_confirms(&mut self) -> Result<(), Error> {
        if self.transaction.is_some() {
            return Err(
                ErrorKind::PreconditionFailed.because("cannot switch from tx to confirm mode")
            );
        }
        self.publishing.enable_confirms();
        Ok(())
    }

    /// Gives an [`Event::Confirm`] for what has been resolved since the last call.
    pub fn poll_confirms(&mut self, cx: &mut Context) {
        self.publishing.poll_confirms(cx);
    }

    pub fn enable_transactions(&mut self, client: &mut Client) -> Result<(), Error> {
        if self.publishing.has_confirms() {
            return Err(
                ErrorKind::PreconditionFailed.because("cannot switch from confirm to tx mode")
            );
        }
        self.transaction.get_or_insert_default();
        client.staging.note_transactions();
        Ok(())
    }

    #[inline]
    pub fn is_transactional(&self) -> bool {
        self.transaction.is_some()
    }

    /// Whether its vhost's quota lets a publish begin. A transaction that has begun to publish may
    /// finish, or it would keep memory that other vhosts need.
    #[inline]
    pub fn admit_by_quota(&self, client: &Client, cx: &Context) -> Result<(), Pause> {
        let has_begun = || self.transaction.as_deref().is_some_and(Transaction::has_publishes);
        client.admit_by_quota(cx).or_else(|pause| if has_begun() { Ok(()) } else { Err(pause) })
    }

    pub fn commit(&mut self, client: &mut Client, cx: &mut Context) -> Result<(), Error> {
        self.open_transaction()?.check_queues(&cx.routing.topology)?;
        let contents = self.open_transaction()?.take();
        self.advance(SlicedWork::commit(contents).into(), client, cx)
    }

    pub fn roll_back(&mut self, client: &mut Client, cx: &mut Context) -> Result<(), Error> {
        if self.open_transaction()?.discard(client, cx) {
            self.consuming.drop_reservations();
        }
        Ok(())
    }

    fn open_transaction(&mut self) -> Result<&mut Transaction, Error> {
        let refusal = || ErrorKind::PreconditionFailed.because("channel is not transactional");
        self.transaction.as_deref_mut().ok_or_else(refusal)
    }

    fn advance(
        &mut self,
        mut work: Box<SlicedWork>,
        client: &mut Client,
        cx: &mut Context,
    ) -> Result<(), Error> {
        match work.advance(&mut self.publishing, &mut self.consuming, client, cx)? {
            Progress::NextTurn
                if !work.has_publishes() || client.flow.admit_commit(self.addr, cx) =>
            {
                self.advance_next_turn(work, cx)
            }
            Progress::NextTurn | Progress::AwaitsReceipts => {
                self.requests.wait(Pending::Sliced(work))
            }
            Progress::Settled => reply(Some(Reply::Settled), cx),
            Progress::Committed(queues) => reply(
                self.requests.ask_all(queues, || QueueRequest::Sync, Reply::Committed, cx),
                cx,
            ),
        }
        Ok(())
    }

    fn advance_next_turn(&mut self, work: Box<SlicedWork>, cx: &mut Context) {
        cx.outbox.continue_next_turn(self.addr);
        self.requests.wait(Pending::Sliced(work));
    }
}

/// Consuming.
impl Session {
    /// Comes before a subscribe or a get while [`Client::may_migrate`]. If the client is then
    /// migrating, the request must wait.
    pub fn seek_shard_of(queue: &[u8], client: &mut Client, cx: &mut Context) {
        let queue = readable_queue(queue, client, cx).ok().map(|def| def.addr());
        client.request_migration(queue, cx);
    }

    pub fn subscribe(
        &mut self,
        spec: ConsumerSpec,
        client: &mut Client,
        cx: &mut Context,
    ) -> Result<(), Error> {
        let tag = if spec.tag.is_empty() { cx.entropy.name("amq.ctag-") } else { spec.tag.into() };
        if self.consuming.find(&tag).is_some() {
            return Err(ErrorKind::NotAllowed
                .because(format_args!("attempt to reuse consumer tag '{tag}'")));
        }
        if spec.queue == PSEUDO_QUEUE {
            self.requester.subscribe(tag.clone(), spec.no_ack, self.addr, cx)?;
            reply(Some(Reply::Subscribed { tag }), cx);
            return Ok(());
        }
        let (def, subscription) = self.consuming.subscribe(spec, tag.clone(), client, cx)?;
        let pending = Pending::Subscribe { queue_name: def.name.clone(), tag };
        self.requests.ask_queue(
            def.addr(),
            QueueRequest::Subscribe(subscription.into()),
            pending,
            cx,
        );
        Ok(())
    }

    /// The consumer stays until its queue has replied, as deliveries may be on their way.
    pub fn cancel(&mut self, tag: &[u8], cx: &mut Context) {
        if let Some((id, queue)) = self.consuming.find(tag) {
            return self.requests.ask_queue(
                queue,
                QueueRequest::Cancel(id),
                Pending::Cancel(id),
                cx,
            );
        }
        self.requester.cancel(tag);
        reply(Some(Reply::Cancelled { tag: tag.into() }), cx);
    }

    pub fn get(
        &mut self,
        queue: &[u8],
        no_ack: bool,
        client: &Client,
        cx: &mut Context,
    ) -> Result<(), Error> {
        let def = declarations::pollable_queue(queue, client, cx)?;
        if !no_ack {
            self.consuming.check_room_for_get(cx)?;
        }
        let (queue, timeout_ms) = (def.addr(), consuming::timeout_ms(&def, cx));
        self.requests.ask_queue(
            queue,
            QueueRequest::Get { no_ack },
            Pending::Get { queue, name: def.name.clone(), timeout_ms },
            cx,
        );
        Ok(())
    }

    /// A count of zero is no limit. One call can make a command for each consumer, so the reply
    /// waits until the queues have handled those.
    pub fn set_prefetch(&mut self, scope: PrefetchScope, count: u16, cx: &mut Context) {
        let told = self.consuming.set_prefetch(scope, count, cx);
        reply(self.requests.ask_all(told, || QueueRequest::Echo, Reply::PrefetchSet, cx), cx);
    }

    /// Answers [`Event::WindowLow`]. Returns false if it must be called again later.
    pub fn refill_window(&mut self, consumer: ConsumerId, cx: &mut Context) -> bool {
        self.consuming.refill_window(consumer, cx)
    }

    /// The session becomes busy only if the tags are too many for one turn.
    #[inline(always)]
    pub fn settle(
        &mut self,
        tags: Tags,
        outcome: Outcome,
        input: &Input,
        client: &mut Client,
        cx: &mut Context,
    ) -> Result<(), Error> {
        if !cx.batcher.is_empty() {
            self.send_batches_before(tags, outcome, input, client, cx);
        }
        let is_known = if self.transaction.is_some() {
            self.reserve(tags, outcome, cx)
        } else {
            tags.multiple
                && self.consuming.unacked().is_large()
                && self.settle_in_slices(tags, outcome, cx)
                || self.consuming.settle(tags, Action::Settle, outcome, cx, |_| {})
        };
        if !is_known {
            return Err(ErrorKind::PreconditionFailed
                .because(format_args!("unknown delivery tag {}", tags.last)));
        }
        Ok(())
    }

    /// An ack makes room in its queue, so it keeps its place among the publishes to that queue. A
    /// message that comes back or is dead-lettered may fill any, so that keeps its place among all.
    #[inline(never)]
    fn send_batches_before(
        &mut self,
        tags: Tags,
        outcome: Outcome,
        input: &Input,
        client: &mut Client,
        cx: &mut Context,
    ) {
        if outcome != Outcome::Accept
            || self.consuming.unacked().queues(tags).any(|it| cx.batcher.has_batch_for(it))
        {
            self.send_batches(input, client, cx);
        }
    }

    /// Keeps a settlement for the commit. Returns false if its tags are unknown.
    fn reserve(&mut self, tags: Tags, outcome: Outcome, cx: &mut Context) -> bool {
        let Some(tags) = self.consuming.unacked().pin(tags) else { return true };
        let is_known = self.consuming.settle(tags, Action::Reserve, outcome, cx, |_| {});
        if let (Some(transaction), true) = (&mut self.transaction, is_known) {
            transaction.add_settlement(tags, outcome);
        }
        is_known
    }

    /// Returns false, having done nothing, if one turn is enough for the tags.
    #[cold]
    fn settle_in_slices(&mut self, tags: Tags, outcome: Outcome, cx: &mut Context) -> bool {
        let unacked = self.consuming.unacked();
        let long =
            unacked.pin(tags).filter(|&tags| unacked.slice_end(tags, Action::Settle).is_some());
        long.map(|tags| self.advance_next_turn(SlicedWork::settlement(tags, outcome).into(), cx))
            .is_some()
    }

    /// Settles all that is unacknowledged at once, even in a transaction. This is a request.
    pub fn settle_all(&mut self, outcome: Outcome, cx: &mut Context) {
        if !self.settle_in_slices(Tags::ALL, outcome, cx) {
            self.consuming.settle(Tags::ALL, Action::Settle, outcome, cx, |_| {});
            reply(Some(Reply::Settled), cx);
        }
    }

    /// Returns a direct reply with its consumer's tag, if this session is its requester.
    pub fn take_direct_reply(
        &mut self,
        to: DirectReplyAddr,
        batch: Batch,
    ) -> Option<(Name, Delivered)> {
        let tag = self.requester.tag_at(to)?.clone();
        let (first_tag, annotations) = (self.consuming.skip_tag(), Annotations::None);
        Some((tag, Delivered { first_tag, redelivered: false, batch, annotations, no_ack: None }))
    }
}

/// Its life, and the commands that come for it.
impl Session {
    pub fn new(addr: SessionAddr) -> Self {
        Self {
            addr,
            state: State::Open,
            requests: Requests::new(addr),
            publishing: Publishing::new(addr),
            consuming: Consuming::new(addr),
            transaction: None,
            requester: Requester::default(),
        }
    }

    pub fn addr(&self) -> SessionAddr {
        self.addr
    }

    pub fn is_open(&self) -> bool {
        self.state == State::Open
    }

    /// Whether a request has yet to get its reply.
    #[inline]
    pub fn is_busy(&self) -> bool {
        self.requests.pending().is_some()
    }

    /// Whether queues have yet to answer for publishes that are to be confirmed.
    pub fn awaits_receipts(&self) -> bool {
        self.is_open() && self.publishing.awaits_receipts()
    }

    /// Its connection has moved to another shard.
    pub fn readdress(&mut self, connection: ConnectionAddr) {
        self.addr.connection = connection;
        self.requests.readdress(self.addr);
        self.publishing.readdress(self.addr);
        self.consuming.readdress(self.addr);
    }

    #[inline]
    pub fn handle(
        &mut self,
        command: ToSession,
        client: &mut Client,
        cx: &mut Context,
    ) -> Result<(), Error> {
        let is_reply = || matches!(command, ToSession::QueueReply(_) | ToSession::CatalogReply(_));
        if self.state != State::Open && !(self.state == State::Closing && is_reply()) {
            cx.outbox.bounce(self.addr, &command);
            return Ok(());
        }
        if cx.observer.is_watching() {
            observation::observe_command(&command, self.addr, client, cx);
        }
        match command {
            ToSession::Deliver(id, delivery) => self.consuming.deliver(id, delivery, cx),
            ToSession::QueueReply(it) => {
                reply(self.requests.queue_replied(it, &mut self.consuming, client, cx)?, cx)
            }
            ToSession::CatalogReply(it) => {
                reply(self.requests.catalog_replied(it, &mut self.consuming, client, cx)?, cx)
            }
            ToSession::Receipt(receipt) if self.transaction.is_none() => {
                self.publishing.take_receipt(&receipt, cx)
            }
            ToSession::Receipt(receipt) => {
                let mut work = self.take_sliced_work();
                match work.take_receipt(&receipt) {
                    true => self.advance(work, client, cx)?,
                    false => self.requests.wait(Pending::Sliced(work)),
                }
            }
            ToSession::Continue => {
                let work = self.take_sliced_work();
                self.advance(work, client, cx)?;
            }
            // A consumer that the client is cancelling gets its reply instead.
            ToSession::Cancelled(id) if matches!(self.requests.pending(), Some(&Pending::Cancel(it)) if it == id) =>
                {}
            ToSession::Cancelled(id) => {
                let tag = self.consuming.remove(id, client, cx);
                cx.events.extend(tag.map(|tag| Event::ConsumerCancelled { tag }));
            }
            ToSession::CreditRequest(id, count) => self.consuming.request_credit(id, count, cx),
            ToSession::CreditUsed(reserved) => self.consuming.release_credit(reserved, cx),
            ToSession::FindRequester { secret, asker } => {
                let addr = DirectReplyAddr { session: self.addr, secret };
                let is_found = self.requester.tag_at(addr).is_some();
                cx.outbox.to_session(asker, ToSession::RequesterFound(is_found));
            }
            ToSession::Removing(_) => unreachable!("an outlet keeps that"),
            ToSession::RequesterFound(is_found) => match self.requests.take() {
                Some(Pending::Declare { name, .. }) if is_found => {
                    reply(Some(requester_found(name)), cx)
                }
                Some(Pending::Declare { name, .. }) => return Err(client.no_queue(&name)),
                _ => unreachable!("only a declare looks for a requester"),
            },
        }
        Ok(())
    }

    fn take_sliced_work(&mut self) -> Box<SlicedWork> {
        let Some(Pending::Sliced(work)) = self.requests.take() else {
            unreachable!("no long request is under way")
        };
        work
    }

    /// Fails if the client has held a delivery for longer than it may.
    pub fn check_timeouts(&mut self, now_ms: u64) -> Result<(), Error> {
        let Some(tag) = self.consuming.overdue_tag(now_ms) else { return Ok(()) };
        Err(ErrorKind::PreconditionFailed.because(format_args!(
            "delivery acknowledgement on channel {} timed out for delivery tag {tag}. This timeout \
             value can be configured, see consumers doc guide to learn more",
            self.addr.number
        )))
    }

    /// Follows a policy that has changed some queue's consumer timeout.
    pub fn update_timeouts(&mut self, cx: &Context) {
        self.consuming.update_timeouts(cx);
    }

    /// Every request checks its rights anew, but a consumer would go on reading without this.
    pub fn check_rights(&self, client: &Client, cx: &Context) -> Result<(), Error> {
        self.consuming.check_rights(client, cx)
    }

    /// Ends it as its client asks. The reply comes once the queues have requeued what it held.
    pub fn close(&mut self, client: &mut Client, cx: &mut Context) {
        let commands = self.end(client, cx);
        self.state = State::Closing;
        reply(self.requests.wait_for_all(commands.len(), Reply::Closed), cx);
        cx.outbox.send_paced(commands);
    }

    /// Ends it after an error. The client hears at once, so its next requests must not overtake the
    /// requeueing.
    pub fn abort(&mut self, client: &mut Client, cx: &mut Context) {
        self.end(client, cx).for_each(|(shard, command)| cx.outbox.send(shard, command));
    }

    /// Returns an `EndSession` request for each queue that may know of it.
    fn end(
        &mut self,
        client: &mut Client,
        cx: &mut Context,
    ) -> impl ExactSizeIterator<Item = (ShardId, Command)> + use<> {
        assert!(self.is_open(), "a session ends once");
        let mut asked_queue = None;
        match self.requests.take() {
            Some(Pending::Sliced(work)) => {
                work.finish(&mut self.publishing, &mut self.consuming, client, cx)
            }
            Some(Pending::Get { queue, .. }) => asked_queue = Some(queue),
            _ => {}
        }
        self.poll_confirms(cx);
        cx.counters.messages += self.counts();
        if cx.has_events() {
            client_events::session_ended(self.addr, &self.consuming.reports(cx.now_ms), client, cx);
        }
        (self.state, self.requester) = (State::Ended, Requester::default());
        self.transaction.iter_mut().for_each(|transaction| _ = transaction.discard(client, cx));
        let (addr, mut queues) = (self.addr, self.consuming.clear(client, cx));
        asked_queue.into_iter().for_each(|queue| _ = queues.entry(queue).or_default());
        queues.into_iter().map(move |(queue, ids)| {
            (
                queue.shard(),
                Command::Queue(queue.id(), ToQueue::Request(addr, QueueRequest::EndSession(ids))),
            )
        })
    }

    /// All that it has done. As it ends, it adds that to its shard's counters.
    pub fn counts(&self) -> Counts {
        let mut counts = self.publishing.counts();
        counts += self.consuming.counts();
        counts
    }

    pub fn load(&self) -> ChannelLoad {
        use stats::Event::{Ack, Confirm, Deliver, Get, PublishToConfirm, Reject};
        let (counts, transaction) = (self.counts(), self.transaction.as_deref());
        ChannelLoad {
            consumers: self.consuming.consumer_count() as u64,
            unacked: (counts[Deliver] + counts[Get]).saturating_sub(counts[Ack] + counts[Reject]),
            unconfirmed: counts[PublishToConfirm] - counts[Confirm],
            uncommitted_publishes: transaction.map_or(0, Transaction::publish_count) as u64,
            uncommitted_settlements: transaction.map_or(0, Transaction::settlement_count) as u64,
            prefetch: self.consuming.prefetch(PrefetchScope::EachConsumer).into(),
            shared_prefetch: self.consuming.prefetch(PrefetchScope::Session).into(),
        }
    }

    pub fn report(&self, now_ms: u64) -> ChannelReport {
        ChannelReport {
            addr: self.addr,
            confirms: self.publishing.has_confirms(),
            is_transactional: self.transaction.is_some(),
            load: self.load(),
            counts: self.counts(),
            consumers: self.consuming.reports(now_ms),
            published_queues: self.publishing.queues(),
            exchange: self.publishing.latest_exchange(),
        }
    }

    /// Its part in `Shard::balances`.
    pub fn balances(&self, note: &mut impl FnMut(&'static str, i64)) {
        self.consuming.balances(note);
    }
}
