//! The only user of a queue. It keeps a reference model, and so knows every answer beforehand.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::rc::Rc;

use leveret::message::Table;
use leveret::protocol::amqp091::codec::method::*;

use super::{Done, admin, crowd, operator};
use crate::channel::{Addressing, Channel, Received};
use crate::history::{Answer, Message, Outcome, Subscription};
use crate::plan::{Kind, Overflow, Queue};
use crate::sim::{MS, Sim};

/// The model of a queue: whether each ready message has been delivered before, by its rank and id.
type Ready = BTreeMap<(Reverse<u8>, usize), bool>;

struct Clerk<'a> {
    sim: &'a Sim,
    channel: Channel,
    queue: usize,
    spec: &'a Queue,
    ready: Ready,
}

pub async fn work(sim: Rc<Sim>, queue: usize) -> Done {
    let (channel, spec) = (Channel::alone(&sim).await?, &sim.plan.queues[queue]);
    let mut clerk = Clerk { sim: &sim, channel, queue, spec, ready: Ready::new() };
    clerk.take_stock().await?;
    for _ in 0..sim.scale(80) {
        match sim.number(0..=42) {
            _ if !sim.is_busy.get() => break,
            0..14 => clerk.publish().await?,
            14..20 => clerk.get().await?,
            20..24 => clerk.consume().await?,
            24..33 => clerk.settle(),
            33..36 => assert_eq!(clerk.channel.count(&spec.name).await?, clerk.ready.len()),
            36 => clerk.purge().await?,
            37 if sim.percent(50) || !spec.graves.is_empty() => clerk.replace_queue().await?,
            38 | 39 => clerk.browse().await?,
            40 if !clerk.drops_head() => clerk.recover().await?,
            _ => sim.sleep(sim.scale(1000 * MS)).await,
        }
    }
    clerk.channel.close().await
}

impl Clerk<'_> {
    fn place(&self, id: usize) -> (Reverse<u8>, usize) {
        (Reverse(self.spec.rank(self.sim.history.borrow().messages[id].priority)), id)
    }

    fn terms(&self) -> Subscription {
        Subscription { queue: Some(self.queue), ..Subscription::default() }
    }

    fn is_full(&self, spare: u64) -> bool {
        self.spec.max_length.is_some_and(|max| self.ready.len() as u64 >= max + spare)
    }

    fn drops_head(&self) -> bool {
        self.spec.is_limited() && self.spec.overflow == Overflow::DropHead
    }

    fn make_ready(&mut self, id: usize, redelivered: bool) {
        self.ready.insert(self.place(id), redelivered);
        if self.drops_head() && self.is_full(1) {
            self.ready.pop_first();
        }
    }

    fn expect(&mut self, received: Option<&Received>) {
        let expected = self.ready.pop_first().map(|((_, id), redelivered)| (id, redelivered));
        assert_eq!(
            received.map(|it| (it.message, it.redelivered)),
            expected,
            "from {:?}",
            self.spec
        );
    }

    /// Learns what an earlier life has left. The verdict says whether that is right.
    async fn take_stock(&mut self) -> Done {
        while self.channel.get(&self.spec.name, self.terms()).await?.is_some() {}
        let ids: Vec<_> = self.channel.held.iter().map(|it| it.message).collect();
        assert!(
            ids.is_sorted_by_key(|&id| self.place(id)),
            "{ids:?} is not the order of {:?}",
            self.spec
        );
        self.channel.settle_all(Outcome::Requeue);
        ids.into_iter().for_each(|id| self.make_ready(id, true));
        Ok(())
    }

    async fn publish(&mut self) -> Done {
        let (sim, mut expected) = (self.sim, Vec::new());
        // A publish may overtake a requeue that is read with it, which a length limit would show.
        if self.spec.may_refuse() {
            self.channel.call(&ChannelFlow { active: true }).await?;
        }
        let mut message =
            Message { queues: [self.queue].into(), persistent: true, ..Message::default() };
        for _ in 0..sim.scale(30) {
            if sim.percent(20) {
                message.persistent = sim.percent(70);
                message.priority =
                    if self.spec.kind == Kind::Classic { sim.number(0..=4) as u8 } else { 0 };
            }
            message.padding_bytes = sim.scale(sim.plan.body_bytes_max) as usize;
            let envelope = Addressing { key: self.spec.name.as_bytes(), ..Addressing::default() };
            let id = self.channel.publish(envelope, message.clone());
            let is_refused = self.spec.overflow == Overflow::Reject && self.is_full(0);
            expected.push((id, if is_refused { Answer::Nack } else { Answer::Ack }));
            if !is_refused {
                self.make_ready(id, false);
            }
        }
        self.channel.await_confirms().await?;
        for (id, answer) in expected {
            assert_eq!(
                sim.history.borrow().messages[id].answer,
                answer,
                "message {id} to {:?}",
                self.spec
            );
        }
        Ok(())
    }

    async fn get(&mut self) -> Done {
        let received = self.channel.get(&self.spec.name, self.terms()).await?;
        self.expect(received.as_ref());
        Ok(())
    }

    async fn consume(&mut self) -> Done {
        let prefetch = self.sim.scale(40) as u16;
        // A get waits until the queue is within its limit, and a consumer need not.
        self.get().await?;
        let due = self.channel.held.len() + self.ready.len().min(prefetch.into());
        let (terms, before) = (Subscription { prefetch, ..self.terms() }, self.channel.held.len());
        let subscription = self.channel.consume(&self.spec.name, terms, Table::default()).await?;
        self.channel.listen(None, |channel| channel.held.len() == due).await?;
        self.channel.cancel(subscription).await?;
        let delivered = self.channel.held[before..].to_vec();
        delivered.iter().for_each(|received| self.expect(Some(received)));
        Ok(())
    }

    async fn browse(&mut self) -> Done {
        // The page is to show all that this channel has done.
        self.get().await?;
        let (offset, count) = (self.sim.index(0..self.ready.len() + 2), self.sim.index(1..20));
        let ready = self.ready.iter().map(|(&(_, id), &redelivered)| (id, redelivered));
        let expected: Vec<_> = ready.skip(offset).take(count).collect();
        let page = admin::browse(self.sim, &self.spec.name, offset, count).await?;
        // A channel that the broker has closed meanwhile has given back what it held.
        self.channel.count(&self.spec.name).await?;
        assert_eq!(page, expected, "at {offset} of {:?}", self.spec);
        Ok(())
    }

    async fn recover(&mut self) -> Done {
        self.channel.held.clone().iter().for_each(|it| self.make_ready(it.message, true));
        self.channel.recover().await
    }

    fn settle(&mut self) {
        while !self.channel.held.is_empty() && self.sim.percent(90) {
            let index = self.sim.index(0..self.channel.held.len());
            let outcome =
                self.sim.pick(&[Outcome::Ack, Outcome::Ack, Outcome::Requeue, Outcome::Discard]);
            if outcome == Outcome::Requeue {
                self.make_ready(self.channel.held[index].message, true);
            }
            self.channel.settle(index, false, outcome);
        }
    }

    async fn remove_ready(&mut self, method: &(impl Encode + std::fmt::Debug)) -> Done {
        let ids: Vec<_> = std::mem::take(&mut self.ready).into_keys().map(|(_, id)| id).collect();
        let count =
            crowd::purge(self.sim, &mut self.channel, self.queue, method, ids.clone()).await?;
        assert_eq!(count, ids.len(), "{method:?}");
        Ok(())
    }

    async fn purge(&mut self) -> Done {
        self.remove_ready(&QueuePurge { queue: self.spec.name.as_bytes(), no_wait: false }).await
    }

    async fn replace_queue(&mut self) -> Done {
        if self.sim.percent(50) {
            self.channel.settle_all(Outcome::Discard);
        }
        self.sim.history.borrow_mut().exists.remove(&self.queue);
        self.remove_ready(&QueueDelete { queue: self.spec.name.as_bytes(), ..Default::default() })
            .await?;
        self.sim.history.borrow_mut().exists.insert(self.queue, false);
        self.sim.sleep(self.sim.scale(50 * MS)).await;
        operator::declare_queue(self.sim, &mut self.channel, self.queue).await?;
        // What was held of the old queue must not come into the new one.
        self.channel.settle_all(Outcome::Requeue);
        Ok(())
    }
}
