//! A client's channel. It writes the history, and checks what can be checked at once: confirms,
//! returns, bodies, delivery tags and prefetch.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::rc::Rc;

use leveret::amqp::method::*;
use leveret::amqp::{Properties, Table, TableBuf, Value, frame};

use crate::history::{Answer, Delivery, Message, Outcome, Subscription};
use crate::link::{Ended, Incoming, Link};
use crate::sim::{Sim, trace};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    Plain,
    Confirms,
    Transactions,
}

/// A delivery, as its client keeps it.
#[derive(Clone, Debug)]
pub struct Received {
    pub tag: u64,
    pub message: usize,
    pub redelivered: bool,
    pub reply_to: Option<Vec<u8>>,
    index: usize,
}

/// Where a message is sent, and the properties that the history has no need of.
#[derive(Clone, Copy, Default)]
pub struct Envelope<'a> {
    pub exchange: &'a str,
    pub key: &'a [u8],
    pub headers: Table<'a>,
    pub reply_to: Option<&'a [u8]>,
}

pub struct Channel {
    pub link: Rc<Link>,
    pub mode: Mode,
    /// What has been delivered and not settled, in the order of the tags.
    pub held: Vec<Received>,
    /// What has been delivered with no need to settle it.
    pub taken: Vec<Received>,
    pub shared_prefetch: u16,
    sim: Rc<Sim>,
    id: usize,
    number: u16,
    is_closed: bool,
    last_tag: u64,
    /// The subscriptions by their consumer tags.
    consumers: BTreeMap<Vec<u8>, usize>,
    publishes: u64,
    /// The messages that await a confirm or a commit, by their numbers.
    unanswered: BTreeMap<u64, usize>,
    uncommitted: Vec<(Received, Outcome)>,
}

impl Channel {
    pub async fn open(link: &Rc<Link>, mode: Mode) -> Result<Self, Ended> {
        let sim = link.sim.clone();
        let id = sim.history.borrow().open_until.len();
        sim.history.borrow_mut().open_until.push(0);
        let mut channel = Self {
            link: link.clone(),
            mode,
            held: Vec::new(),
            taken: Vec::new(),
            shared_prefetch: 0,
            sim,
            id,
            number: link.claim_number(),
            is_closed: false,
            last_tag: 0,
            consumers: BTreeMap::new(),
            publishes: 0,
            unanswered: BTreeMap::new(),
            uncommitted: Vec::new(),
        };
        channel.call(&ChannelOpen {}).await?;
        match mode {
            Mode::Plain => {}
            Mode::Confirms => channel.send(&ConfirmSelect { no_wait: true }),
            Mode::Transactions => _ = channel.call(&TxSelect {}).await?,
        }
        Ok(channel)
    }

    /// One with confirms, on a connection of its own.
    pub async fn alone(sim: &Rc<Sim>) -> Result<Self, Ended> {
        Self::open(&Link::to_any_shard(sim).await?, Mode::Confirms).await
    }

    pub fn send(&self, method: &(impl Encode + Debug)) {
        self.link.send(self.number, method);
    }

    pub async fn call(&mut self, method: &(impl Encode + Debug)) -> Result<Incoming, Ended> {
        let tick = self.sim.serial();
        self.send(method);
        let reply = self.reply().await?;
        self.sim.history.borrow_mut().open_until[self.id] = tick;
        Ok(reply)
    }

    pub async fn reply(&mut self) -> Result<Incoming, Ended> {
        loop {
            let incoming = self.link.next(self.number, None).await?.expect("there is no deadline");
            if !self.absorb(&incoming)? {
                return Ok(incoming);
            }
        }
    }

    /// Takes what the broker sends by itself, until `is_done` or for at most `duration`.
    pub async fn listen(
        &mut self,
        duration: Option<u64>,
        is_done: impl Fn(&Self) -> bool,
    ) -> Result<(), Ended> {
        let deadline = duration.map(|duration| self.sim.now() + duration);
        while !is_done(self)
            && let Some(incoming) = self.link.next(self.number, deadline).await?
        {
            assert!(self.absorb(&incoming)?, "nothing asked for {:?}", incoming.method());
        }
        Ok(())
    }

    /// Returns false for the reply to a request.
    fn absorb(&mut self, incoming: &Incoming) -> Result<bool, Ended> {
        match incoming.method() {
            Method::BasicAck(it) => self.confirmed(it.delivery_tag, it.multiple, Answer::Ack),
            Method::BasicNack(it) => self.confirmed(it.delivery_tag, it.multiple, Answer::Nack),
            Method::BasicReturn(_) => {
                let id = self.identify(incoming);
                let message = &mut self.sim.history.borrow_mut().messages[id];
                let is_due =
                    message.mandatory && message.queues.is_empty() && message.channel == self.id;
                assert!(
                    is_due && !message.was_returned && message.answer != Answer::Ack,
                    "{message:?} returned"
                );
                message.was_returned = true;
            }
            Method::BasicDeliver(it) => {
                let subscription = self.consumers.get(it.consumer_tag);
                let subscription =
                    *subscription.expect("deliveries lie between consume-ok and cancel-ok");
                self.delivered(subscription, it.delivery_tag, it.redelivered, incoming);
            }
            Method::BasicCancel(it) => {
                let subscription =
                    self.consumers.remove(it.consumer_tag).expect("a known consumer");
                let history = self.sim.history.borrow();
                let has_cause = history.subscriptions[subscription].queue.is_none()
                    || history.flipped.is_some();
                assert!(has_cause, "the broker cancelled a consumer of a sound queue");
            }
            Method::ChannelClose(it) => {
                self.send(&ChannelCloseOk {});
                self.is_closed = true;
                return Err(Ended::Refused(
                    it.reply_code,
                    String::from_utf8_lossy(it.reply_text).into(),
                ));
            }
            _ => return Ok(false),
        }
        Ok(true)
    }

    pub async fn close(mut self) -> Result<(), Ended> {
        let closed = self.call(&ChannelClose { reply_code: 200, ..Default::default() }).await;
        // If it has crossed a close of the broker's, it is answered all the same.
        if let Err(Ended::Refused(..)) = closed {
            self.link.next(self.number, None).await?;
        }
        self.is_closed |= closed.is_ok();
        closed.map(drop)
    }

    /// Returns the message's id.
    pub fn publish(&mut self, envelope: Envelope, mut message: Message) -> usize {
        let id = self.sim.history.borrow().messages.len();
        (message.channel, message.sent) = (self.id, self.sim.moment());
        message.answer =
            [Answer::Unasked, Answer::Pending, Answer::Uncommitted][self.mode as usize];
        trace!(self.sim, "publish {id} {message:?}");
        let mut headers = TableBuf::from(envelope.headers);
        for (name, value) in
            [("x-delay", message.delay_ms), ("x-deduplication-header", message.identity)]
        {
            value.into_iter().for_each(|value| headers.push(name, Value::I64(value as i64)));
        }
        let expiration = message.ttl_ms.map(|ms| ms.to_string());
        let properties = Properties {
            headers: Some(headers.as_table()).filter(|it| !it.is_empty()),
            delivery_mode: message.persistent.then_some(Properties::PERSISTENT),
            priority: Some(message.priority),
            expiration: expiration.as_ref().map(String::as_bytes),
            reply_to: envelope.reply_to,
            ..Properties::default()
        };
        let (mut bytes, body, mandatory) = (Vec::new(), message.body(id), message.mandatory);
        let (exchange, routing_key) = (envelope.exchange.as_bytes(), envelope.key);
        BasicPublish { exchange, routing_key, mandatory, immediate: false }
            .encode(self.number, &mut bytes);
        frame::write_header(&mut bytes, self.number, body.len(), |out| properties.encode(out));
        frame::write_body(&mut bytes, self.number, &body, self.link.frame_max);
        self.link.send_bytes(&bytes);
        self.sim.history.borrow_mut().messages.push(message);
        self.publishes += 1;
        if self.mode != Mode::Plain {
            self.unanswered.insert(self.publishes, id);
        }
        id
    }

    fn confirmed(&mut self, number: u64, multiple: bool, answer: Answer) {
        assert!(self.unanswered.contains_key(&number), "publish {number} awaits no confirm");
        let numbers = if multiple { 0..=number } else { number..=number };
        let ids: Vec<_> = self.unanswered.extract_if(numbers, |_, _| true).map(|it| it.1).collect();
        self.record_answers(ids, answer);
    }

    fn record_answers(&self, ids: Vec<usize>, answer: Answer) {
        let (now, mut history) = (self.sim.moment(), self.sim.history.borrow_mut());
        for id in ids {
            let message = &mut history.messages[id];
            (message.answer, message.answered) = (answer, now);
            let may_be_refused =
                message.queues.iter().any(|&it| self.sim.plan.queues[it].may_refuse());
            assert!(answer != Answer::Nack || may_be_refused, "{message:?} was refused");
            let must_return = message.mandatory && message.queues.is_empty() && !message.is_stray;
            assert!(
                answer != Answer::Ack || message.was_returned || !must_return,
                "{message:?} did not return"
            );
        }
    }

    pub async fn await_confirms(&mut self) -> Result<(), Ended> {
        self.listen(None, |channel| channel.unanswered.is_empty()).await
    }

    pub async fn commit(&mut self) -> Result<(), Ended> {
        let ids: Vec<_> = std::mem::take(&mut self.unanswered).into_values().collect();
        let settlements = std::mem::take(&mut self.uncommitted);
        self.record_answers(ids.clone(), Answer::Pending);
        settlements
            .iter()
            .for_each(|(received, outcome)| self.record_settlement(received, *outcome));
        self.call(&TxCommit {}).await?;
        self.record_answers(ids, Answer::Ack);
        for (received, _) in settlements {
            self.sim.history.borrow_mut().deliveries[received.index].is_committed = true;
        }
        Ok(())
    }

    pub async fn roll_back(&mut self) -> Result<(), Ended> {
        self.unanswered.clear();
        self.held.extend(self.uncommitted.drain(..).map(|(received, _)| received));
        self.held.sort_by_key(|received| received.tag);
        self.call(&TxRollback {}).await.map(drop)
    }

    fn subscribe(&self, terms: Subscription) -> usize {
        let terms = Subscription { channel: self.id, asked: self.sim.moment(), ..terms };
        let subscriptions = &mut self.sim.history.borrow_mut().subscriptions;
        subscriptions.push(terms);
        subscriptions.len() - 1
    }

    pub async fn consume(
        &mut self,
        queue: &str,
        terms: Subscription,
        arguments: Table<'_>,
    ) -> Result<usize, Ended> {
        let (no_ack, prefetch_count) = (terms.no_ack, terms.prefetch);
        // It would lift the channel's prefetch, under which consumers keep the one set before.
        if self.shared_prefetch == 0 {
            self.call(&BasicQos { prefetch_count, ..Default::default() }).await?;
        }
        let subscription = self.subscribe(terms);
        let tag = subscription.to_string().into_bytes();
        let queue = queue.as_bytes();
        self.call(&BasicConsume {
            queue,
            consumer_tag: &tag,
            no_ack,
            arguments,
            ..Default::default()
        })
        .await?;
        self.sim.history.borrow_mut().subscriptions[subscription].granted_tick =
            Some(self.sim.serial());
        self.consumers.insert(tag, subscription);
        Ok(subscription)
    }

    pub async fn cancel(&mut self, subscription: usize) -> Result<(), Ended> {
        let tag = subscription.to_string().into_bytes();
        self.sim.history.borrow_mut().subscriptions[subscription].cancelled_tick =
            Some(self.sim.serial());
        self.call(&BasicCancel { consumer_tag: &tag, no_wait: false }).await?;
        self.sim.history.borrow_mut().subscriptions[subscription].is_complete = true;
        self.consumers.remove(&tag);
        Ok(())
    }

    pub async fn get(
        &mut self,
        queue: &str,
        terms: Subscription,
    ) -> Result<Option<Received>, Ended> {
        let no_ack = terms.no_ack;
        let subscription = self.subscribe(Subscription { is_get: true, ..terms });
        let reply = self.call(&BasicGet { queue: queue.as_bytes(), no_ack }).await?;
        self.sim.history.borrow_mut().subscriptions[subscription].is_complete = true;
        let Method::BasicGetOk(ok) = reply.method() else { return Ok(None) };
        Ok(Some(self.delivered(subscription, ok.delivery_tag, ok.redelivered, &reply)))
    }

    /// How many messages are ready, by a passive declare.
    pub async fn count(&mut self, queue: &str) -> Result<usize, Ended> {
        let declare = QueueDeclare { queue: queue.as_bytes(), passive: true, ..Default::default() };
        match self.call(&declare).await?.method() {
            Method::QueueDeclareOk(ok) => Ok(ok.message_count as usize),
            other => panic!("a declare was answered with {other:?}"),
        }
    }

    fn identify(&self, incoming: &Incoming) -> usize {
        let id =
            u32::from_be_bytes(*incoming.body.first_chunk().expect("a body has an id")) as usize;
        let published = self.sim.history.borrow().messages.get(id).map(|it| it.body(id));
        assert!(published.as_ref() == Some(&incoming.body), "the body of message {id} has changed");
        id
    }

    fn delivered(
        &mut self,
        subscription: usize,
        tag: u64,
        redelivered: bool,
        incoming: &Incoming,
    ) -> Received {
        self.last_tag += 1;
        assert_eq!(tag, self.last_tag, "delivery tags count up");
        let (message, at) = (self.identify(incoming), self.sim.moment());
        trace!(self.sim, "subscription {subscription} has message {message} as tag {tag}");
        let properties = Properties::decode(&incoming.properties).expect("sound properties");
        let header = |name| properties.headers?.get(name);
        let mut history = self.sim.history.borrow_mut();
        let Subscription { no_ack, prefetch, is_get, .. } = history.subscriptions[subscription];
        let (index, reply_to) = (history.deliveries.len(), properties.reply_to.map(Vec::from));
        history.last_delivery_at = self.sim.now();
        history.deliveries.push(Delivery {
            message,
            subscription,
            redelivered,
            at,
            settled: no_ack.then_some((at, Outcome::Ack)),
            is_committed: false,
            offset: header("x-stream-offset").and_then(Value::as_integer),
            death: header("x-last-death-reason")
                .and_then(Value::as_string)
                .map(|it| String::from_utf8_lossy(it).into()),
        });
        let received = Received { tag, message, redelivered, reply_to, index };
        if no_ack { &mut self.taken } else { &mut self.held }.push(received.clone());

        if !no_ack && !is_get && (prefetch, self.shared_prefetch) != (0, 0) {
            let unsettled = self.held.iter().chain(self.uncommitted.iter().map(|it| &it.0));
            let owners = unsettled.map(|it| history.deliveries[it.index].subscription);
            let own = owners.clone().filter(|&it| it == subscription).count();
            let all = owners.filter(|&it| !history.subscriptions[it].is_get).count();
            assert!(prefetch == 0 || own <= prefetch.into(), "a consumer's prefetch is exceeded");
            let shared = usize::from(self.shared_prefetch);
            assert!(shared == 0 || all <= shared, "a channel's prefetch is exceeded");
        }
        received
    }

    /// Settles the delivery at `index` of those held, or all up to it.
    pub fn settle(&mut self, index: usize, multiple: bool, outcome: Outcome) {
        let (delivery_tag, requeue) = (self.held[index].tag, outcome == Outcome::Requeue);
        match outcome {
            Outcome::Ack => self.send(&BasicAck { delivery_tag, multiple }),
            _ if multiple || self.sim.percent(50) => {
                self.send(&BasicNack { delivery_tag, multiple, requeue })
            }
            _ => self.send(&BasicReject { delivery_tag, requeue }),
        }
        for received in
            self.held.drain(if multiple { 0 } else { index }..=index).collect::<Vec<_>>()
        {
            match self.mode {
                Mode::Transactions => self.uncommitted.push((received, outcome)),
                _ => self.record_settlement(&received, outcome),
            }
        }
    }

    pub fn settle_all(&mut self, outcome: Outcome) {
        if let Some(last) = self.held.len().checked_sub(1) {
            self.settle(last, true, outcome);
        }
    }

    fn record_settlement(&self, received: &Received, outcome: Outcome) {
        let now = self.sim.moment();
        self.sim.history.borrow_mut().deliveries[received.index].settled = Some((now, outcome));
    }
}

/// A client that abandons an open channel has died, and takes its connection with it.
impl Drop for Channel {
    fn drop(&mut self) {
        match self.is_closed {
            _ if std::thread::panicking() => {}
            true => self.link.free_number(self.number),
            false => self.link.reset(),
        }
    }
}
