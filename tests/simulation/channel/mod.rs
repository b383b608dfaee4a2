//! A client's channel. It records the history, and checks what can be checked at once.

mod consuming;
mod publishing;

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::rc::Rc;

use leveret::message::Table;
use leveret::protocol::amqp091::codec::method::*;

use self::consuming::DeliveryLog;
pub use self::consuming::Received;
use self::publishing::Publisher;
pub use self::publishing::{Addressing, Mode};
use crate::connection::{ClientError, Connection, Incoming};
use crate::history::{Confirm, Message, Outcome, Subscription};
use crate::sim::Sim;

pub struct Channel {
    pub connection: Rc<Connection>,
    pub mode: Mode,
    /// What has been delivered and not settled, in the order of the tags.
    pub unacked: Vec<Received>,
    /// What has been delivered with no need to settle it.
    pub auto_acked: Vec<Received>,
    shared_prefetch: u16,
    sim: Rc<Sim>,
    id: usize,
    number: u16,
    is_closed: bool,
    log: DeliveryLog,
    /// The subscriptions by their consumer tags.
    consumers: BTreeMap<Vec<u8>, usize>,
    publisher: Publisher,
    uncommitted: Vec<(Received, Outcome)>,
}

impl Channel {
    pub async fn open(connection: &Rc<Connection>, mode: Mode) -> Result<Self, ClientError> {
        let sim = connection.sim.clone();
        let id = sim.history.borrow().open_until.len();
        sim.history.borrow_mut().open_until.push(0);
        sim.history.borrow_mut().processes.push(connection.socket.process.get());
        let number = connection.claim_number();
        let mut channel = Self {
            connection: connection.clone(),
            mode,
            unacked: Vec::new(),
            auto_acked: Vec::new(),
            shared_prefetch: 0,
            log: DeliveryLog::new(&sim, id),
            publisher: Publisher::new(connection, mode, id, number),
            sim,
            id,
            number,
            is_closed: false,
            consumers: BTreeMap::new(),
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

    /// Opens a channel with confirms, on a connection of its own.
    pub async fn connect(sim: &Rc<Sim>) -> Result<Self, ClientError> {
        Self::open(&Connection::to_any_shard(sim).await?, Mode::Confirms).await
    }

    pub fn send(&self, method: &(impl Encode + Debug)) {
        self.connection.send(self.number, method);
    }

    pub async fn call(&mut self, method: &(impl Encode + Debug)) -> Result<Incoming, ClientError> {
        let tick = self.sim.serial();
        self.send(method);
        let reply = self.reply().await?;
        self.sim.history.borrow_mut().open_until[self.id] = tick;
        Ok(reply)
    }

    pub async fn reply(&mut self) -> Result<Incoming, ClientError> {
        loop {
            let incoming =
                self.connection.next(self.number, None).await?.expect("there is no deadline");
            if !self.handle_unsolicited(&incoming)? {
                return Ok(incoming);
            }
        }
    }

    pub fn is_consuming(&self, subscription: usize) -> bool {
        self.consumers.values().any(|&it| it == subscription)
    }

    pub fn has_consumers(&self) -> bool {
        !self.consumers.is_empty()
    }

    /// Takes what the broker sends by itself, until `is_done` or for at most `duration`.
    pub async fn listen(
        &mut self,
        duration: Option<u64>,
        is_done: impl Fn(&Self) -> bool,
    ) -> Result<(), ClientError> {
        let deadline = duration.map(|duration| self.sim.now() + duration);
        while !is_done(self)
            && let Some(incoming) = self.connection.next(self.number, deadline).await?
        {
            assert!(
                self.handle_unsolicited(&incoming)?,
                "nothing asked for {:?}",
                incoming.method()
            );
        }
        Ok(())
    }

    /// Returns false for the reply to a request.
    fn handle_unsolicited(&mut self, incoming: &Incoming) -> Result<bool, ClientError> {
        match incoming.method() {
            Method::BasicAck(it) => {
                self.publisher.confirmed(it.delivery_tag, it.multiple, Confirm::Ack)
            }
            Method::BasicNack(it) => {
                self.publisher.confirmed(it.delivery_tag, it.multiple, Confirm::Nack)
            }
            Method::BasicReturn(_) => self.publisher.returned(incoming),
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
                    || history.flipped.is_some()
                    || history.subscriptions[subscription].queue.is_some_and(|it| {
                        self.sim.plan.queues[it].has_one_copy && self.sim.plan.may_be_unavailable()
                    });
                assert!(has_cause, "the broker cancelled a consumer of a sound queue");
            }
            Method::ChannelClose(it) => {
                self.send(&ChannelCloseOk {});
                self.is_closed = true;
                let text = String::from_utf8_lossy(it.reply_text);
                assert!(!text.contains("timed out") || self.log.may_time_out(), "too soon: {text}");
                return Err(ClientError::ChannelClosed(it.reply_code, text.into()));
            }
            _ => return Ok(false),
        }
        Ok(true)
    }

    pub async fn close(mut self) -> Result<(), ClientError> {
        let closed = self.call(&ChannelClose { reply_code: 200, ..Default::default() }).await;
        // If it has crossed a close of the broker's, it is answered all the same.
        if let Err(ClientError::ChannelClosed(..)) = closed {
            self.connection.next(self.number, None).await?;
        }
        self.is_closed |= closed.is_ok();
        closed.map(drop)
    }

    /// How many messages are ready, by a passive declare.
    pub async fn count(&mut self, queue: &str) -> Result<usize, ClientError> {
        let declare = QueueDeclare { queue: queue.as_bytes(), passive: true, ..Default::default() };
        match self.call(&declare).await?.method() {
            Method::QueueDeclareOk(ok) => Ok(ok.message_count as usize),
            other => panic!("a declare was answered with {other:?}"),
        }
    }

    /// Returns the message's id.
    pub fn publish(&mut self, addressing: Addressing, message: Message) -> usize {
        self.publisher.publish(addressing, message)
    }

    pub async fn await_confirms(&mut self) -> Result<(), ClientError> {
        self.listen(None, |channel| channel.publisher.is_all_answered()).await
    }

    pub async fn commit(&mut self) -> Result<(), ClientError> {
        let ids = self.publisher.take_unanswered();
        let settlements = std::mem::take(&mut self.uncommitted);
        self.publisher.record_answers(ids.clone(), Confirm::Pending);
        for (received, outcome) in &settlements {
            self.log.record_settlement(received, *outcome);
            self.sim.history.borrow_mut().deliveries[received.index].relayed.clone_from(&ids);
        }
        self.call(&TxCommit {}).await?;
        self.publisher.record_answers(ids, Confirm::Ack);
        for (received, _) in settlements {
            self.sim.history.borrow_mut().deliveries[received.index].is_committed = true;
        }
        Ok(())
    }

    pub async fn roll_back(&mut self) -> Result<(), ClientError> {
        self.publisher.take_unanswered();
        self.unacked.extend(self.uncommitted.drain(..).map(|(received, _)| received));
        self.unacked.sort_by_key(|received| received.tag);
        self.call(&TxRollback {}).await.map(drop)
    }

    pub async fn consume(
        &mut self,
        queue: &str,
        options: Subscription,
        arguments: Table<'_>,
    ) -> Result<usize, ClientError> {
        let (no_ack, exclusive, prefetch_count) =
            (options.no_ack, options.is_exclusive, options.prefetch);
        // A `basic.qos` here would lift the channel's shared prefetch. Under that, consumers keep
        // the prefetch that was set before.
        if self.shared_prefetch == 0 {
            self.call(&BasicQos { prefetch_count, ..Default::default() }).await?;
        }
        let subscription = self.log.subscribe(options);
        let tag = subscription.to_string().into_bytes();
        let queue = queue.as_bytes();
        self.call(&BasicConsume {
            queue,
            consumer_tag: &tag,
            no_ack,
            exclusive,
            arguments,
            ..Default::default()
        })
        .await?;
        self.sim.history.borrow_mut().subscriptions[subscription].granted_tick =
            Some(self.sim.serial());
        self.consumers.insert(tag, subscription);
        Ok(subscription)
    }

    /// Sets a prefetch for each consumer to come, and one for them all.
    pub async fn share_prefetch(&mut self, each: u16, all: u16) -> Result<(), ClientError> {
        self.call(&BasicQos { prefetch_count: each, ..Default::default() }).await?;
        self.shared_prefetch = all;
        self.call(&BasicQos { prefetch_count: all, global: true, prefetch_size: 0 }).await.map(drop)
    }

    pub async fn cancel(&mut self, subscription: usize) -> Result<(), ClientError> {
        let tag = subscription.to_string().into_bytes();
        self.sim.history.borrow_mut().subscriptions[subscription].cancelled_tick =
            Some(self.sim.serial());
        self.call(&BasicCancel { consumer_tag: &tag, no_wait: false }).await?;
        self.consumers.remove(&tag);
        Ok(())
    }

    pub async fn get(
        &mut self,
        queue: &str,
        options: Subscription,
    ) -> Result<Option<Received>, ClientError> {
        let no_ack = options.no_ack;
        let subscription = self.log.subscribe(Subscription { is_get: true, ..options });
        let reply = self.call(&BasicGet { queue: queue.as_bytes(), no_ack }).await?;
        let Method::BasicGetOk(ok) = reply.method() else { return Ok(None) };
        Ok(Some(self.delivered(subscription, ok.delivery_tag, ok.redelivered, &reply)))
    }

    fn delivered(
        &mut self,
        subscription: usize,
        tag: u64,
        redelivered: bool,
        incoming: &Incoming,
    ) -> Received {
        let received = self.log.record(subscription, tag, redelivered, incoming);
        let no_ack = self.sim.history.borrow().subscriptions[subscription].no_ack;
        if no_ack { &mut self.auto_acked } else { &mut self.unacked }.push(received.clone());
        let unsettled = self.unacked.iter().chain(self.uncommitted.iter().map(|it| &it.0));
        self.log.check_prefetch(subscription, self.shared_prefetch, unsettled);
        received
    }

    /// Settles the delivery at `index` of `unacked`, or with `multiple` all up to it.
    pub fn settle(&mut self, index: usize, multiple: bool, outcome: Outcome) {
        let (delivery_tag, requeue) = (self.unacked[index].tag, outcome == Outcome::Requeue);
        let is_failure = outcome != Outcome::Ack && !multiple && self.sim.percent(50);
        match outcome {
            Outcome::Ack => self.send(&BasicAck { delivery_tag, multiple }),
            _ if is_failure => self.send(&BasicReject { delivery_tag, requeue }),
            _ => self.send(&BasicNack { delivery_tag, multiple, requeue }),
        }
        for received in
            self.unacked.drain(if multiple { 0 } else { index }..=index).collect::<Vec<_>>()
        {
            self.sim.history.borrow_mut().deliveries[received.index].is_failure = is_failure;
            match self.mode {
                Mode::Transactions => self.uncommitted.push((received, outcome)),
                _ => self.log.record_settlement(&received, outcome),
            }
        }
    }

    pub fn settle_all(&mut self, outcome: Outcome) {
        if let Some(last) = self.unacked.len().checked_sub(1) {
            self.settle(last, true, outcome);
        }
    }

    /// Requeues all unacked deliveries. No delivery may be on its way.
    pub async fn recover(&mut self) -> Result<(), ClientError> {
        std::mem::take(&mut self.unacked)
            .iter()
            .for_each(|it| self.log.record_settlement(it, Outcome::Requeue));
        self.call(&BasicRecover { requeue: true }).await.map(drop)
    }
}

/// A client that abandons an open channel has died, and takes its connection with it.
impl Drop for Channel {
    fn drop(&mut self) {
        match self.is_closed {
            _ if std::thread::panicking() => {}
            true => self.connection.free_number(self.number),
            false => self.connection.reset(),
        }
    }
}
