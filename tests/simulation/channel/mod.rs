//! A client's channel. It writes the history, and checks what can be checked at once.

mod consuming;
mod publishing;

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::rc::Rc;

use leveret::protocol::amqp091::codec::method::*;

pub use self::consuming::Received;
pub use self::publishing::Addressing;
use crate::history::{Answer, Outcome, id_of};
use crate::link::{Ended, Incoming, Link};
use crate::sim::Sim;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    Plain,
    Confirms,
    Transactions,
}

pub struct Channel {
    pub link: Rc<Link>,
    pub mode: Mode,
    /// What has been delivered and not settled, in the order of the tags.
    pub held: Vec<Received>,
    /// What has been delivered with no need to settle it.
    pub taken: Vec<Received>,
    shared_prefetch: u16,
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
            Method::BasicReturn(_) => self.returned(incoming),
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
                let text = String::from_utf8_lossy(it.reply_text);
                assert!(!text.contains("timed out") || self.may_time_out(), "too soon: {text}");
                return Err(Ended::Refused(it.reply_code, text.into()));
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

    /// How many messages are ready, by a passive declare.
    pub async fn count(&mut self, queue: &str) -> Result<usize, Ended> {
        let declare = QueueDeclare { queue: queue.as_bytes(), passive: true, ..Default::default() };
        match self.call(&declare).await?.method() {
            Method::QueueDeclareOk(ok) => Ok(ok.message_count as usize),
            other => panic!("a declare was answered with {other:?}"),
        }
    }

    fn identify(&self, incoming: &Incoming) -> usize {
        let id = id_of(&incoming.body);
        let published = self.sim.history.borrow().messages.get(id).map(|it| it.body(id));
        assert!(published.as_ref() == Some(&incoming.body), "the body of message {id} has changed");
        id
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
