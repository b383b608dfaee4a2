//! The model-checked client. It is the only user of its queue and keeps a reference model of it, so
//! it knows every reply beforehand.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::rc::Rc;

use leveret::message::Table;
use leveret::protocol::amqp091::codec::method::*;

use super::{ClientResult, admin, operator, traffic};
use crate::channel::{Addressing, Channel, Received};
use crate::history::{Confirm, Message, Outcome, Subscription};
use crate::plan::{Kind, Overflow, Queue};
use crate::sim::{MS, Sim};

/// The model of a queue: whether each ready message has been delivered before, by its rank and id.
type Ready = BTreeMap<(Reverse<u8>, usize), bool>;

struct ModelClient<'a> {
    sim: &'a Sim,
    channel: Channel,
    queue: usize,
    spec: &'a Queue,
    ready: Ready,
}

pub async fn run(sim: Rc<Sim>, queue: usize) -> ClientResult {
    let (channel, spec) = (Channel::connect(&sim).await?, &sim.plan.queues[queue]);
    let mut client = ModelClient { sim: &sim, channel, queue, spec, ready: Ready::new() };
    client.load_model().await?;
    for _ in 0..sim.log_uniform(80) {
        match sim.number(0..=42) {
            _ if !sim.is_load_on.get() => break,
            0..14 => client.publish().await?,
            14..20 => client.get().await?,
            20..24 => client.consume().await?,
            24..33 => client.settle(),
            33..36 => assert_eq!(client.channel.count(&spec.name).await?, client.ready.len()),
            36 => client.purge().await?,
            37 if sim.percent(50) || !spec.dlqs.is_empty() => client.replace_queue().await?,
            38 | 39 => client.browse().await?,
            40 if !client.drops_head() => client.recover().await?,
            _ => sim.sleep(sim.log_uniform(1000 * MS)).await,
        }
    }
    client.channel.close().await
}

impl ModelClient<'_> {
    fn sort_key(&self, id: usize) -> (Reverse<u8>, usize) {
        (Reverse(self.spec.rank(self.sim.history.borrow().messages[id].priority)), id)
    }

    fn options(&self) -> Subscription {
        Subscription { queue: Some(self.queue), ..Subscription::default() }
    }

    fn is_full(&self, spare: u64) -> bool {
        self.spec.max_length.is_some_and(|max| self.ready.len() as u64 >= max + spare)
    }

    fn drops_head(&self) -> bool {
        self.spec.is_limited() && self.spec.overflow == Overflow::DropHead
    }

    fn make_ready(&mut self, id: usize, redelivered: bool) {
        self.ready.insert(self.sort_key(id), redelivered);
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

    /// Fills the model with what an earlier incarnation has left. The checker says whether that is
    /// right.
    async fn load_model(&mut self) -> ClientResult {
        while self.channel.get(&self.spec.name, self.options()).await?.is_some() {}
        let ids: Vec<_> = self.channel.unacked.iter().map(|it| it.message).collect();
        assert!(
            ids.is_sorted_by_key(|&id| self.sort_key(id)),
            "{ids:?} is not the order of {:?}",
            self.spec
        );
        self.channel.settle_all(Outcome::Requeue);
        ids.into_iter().for_each(|id| self.make_ready(id, true));
        Ok(())
    }

    async fn publish(&mut self) -> ClientResult {
        let (sim, mut expected) = (self.sim, Vec::new());
        // A publish may overtake a requeue that is read with it, which a length limit would show.
        if self.spec.may_refuse() {
            self.channel.call(&ChannelFlow { active: true }).await?;
        }
        let mut message =
            Message { queues: [self.queue].into(), persistent: true, ..Message::default() };
        for _ in 0..sim.log_uniform(30) {
            if sim.percent(20) {
                message.persistent = sim.percent(70);
                message.priority =
                    if self.spec.kind == Kind::Classic { sim.number(0..=4) as u8 } else { 0 };
            }
            message.padding_bytes = sim.log_uniform(sim.plan.body_bytes_max) as usize;
            let addressing = Addressing { key: self.spec.name.as_bytes(), ..Addressing::default() };
            let id = self.channel.publish(addressing, message.clone());
            let is_refused = self.spec.overflow == Overflow::Reject && self.is_full(0);
            expected.push((id, if is_refused { Confirm::Nack } else { Confirm::Ack }));
            if !is_refused {
                self.make_ready(id, false);
            }
        }
        self.channel.await_confirms().await?;
        for (id, answer) in expected {
            assert_eq!(
                sim.history.borrow().messages[id].confirm,
                answer,
                "message {id} to {:?}",
                self.spec
            );
        }
        Ok(())
    }

    async fn get(&mut self) -> ClientResult {
        let received = self.channel.get(&self.spec.name, self.options()).await?;
        self.expect(received.as_ref());
        Ok(())
    }

    async fn consume(&mut self) -> ClientResult {
        let prefetch = self.sim.log_uniform(40) as u16;
        // A get waits until the queue is within its limit, and a consumer need not.
        self.get().await?;
        let due = self.channel.unacked.len() + self.ready.len().min(prefetch.into());
        let (options, before) =
            (Subscription { prefetch, ..self.options() }, self.channel.unacked.len());
        let subscription = self.channel.consume(&self.spec.name, options, Table::default()).await?;
        self.channel.listen(None, |channel| channel.unacked.len() == due).await?;
        self.channel.cancel(subscription).await?;
        let delivered = self.channel.unacked[before..].to_vec();
        delivered.iter().for_each(|received| self.expect(Some(received)));
        Ok(())
    }

    async fn browse(&mut self) -> ClientResult {
        // The page is to show all that this channel has done.
        self.get().await?;
        let (offset, count) = (self.sim.index(0..self.ready.len() + 2), self.sim.index(1..20));
        let ready = self.ready.iter().map(|(&(_, id), &redelivered)| (id, redelivered));
        let expected: Vec<_> = ready.skip(offset).take(count).collect();
        let page = admin::browse(self.sim, &self.spec.name, offset, count).await?;
        // A channel that the broker has closed meanwhile has requeued its unacked messages.
        self.channel.count(&self.spec.name).await?;
        assert_eq!(page, expected, "at {offset} of {:?}", self.spec);
        Ok(())
    }

    async fn recover(&mut self) -> ClientResult {
        self.channel.unacked.clone().iter().for_each(|it| self.make_ready(it.message, true));
        self.channel.recover().await
    }

    fn settle(&mut self) {
        while !self.channel.unacked.is_empty() && self.sim.percent(90) {
            let index = self.sim.index(0..self.channel.unacked.len());
            let outcome =
                self.sim.pick(&[Outcome::Ack, Outcome::Ack, Outcome::Requeue, Outcome::Discard]);
            if outcome == Outcome::Requeue {
                self.make_ready(self.channel.unacked[index].message, true);
            }
            self.channel.settle(index, false, outcome);
        }
    }

    async fn remove_ready(&mut self, method: &(impl Encode + std::fmt::Debug)) -> ClientResult {
        let ids: Vec<_> = std::mem::take(&mut self.ready).into_keys().map(|(_, id)| id).collect();
        let count =
            traffic::purge(self.sim, &mut self.channel, self.queue, method, ids.clone()).await?;
        assert_eq!(count, ids.len(), "{method:?}");
        Ok(())
    }

    async fn purge(&mut self) -> ClientResult {
        self.remove_ready(&QueuePurge { queue: self.spec.name.as_bytes(), no_wait: false }).await
    }

    async fn replace_queue(&mut self) -> ClientResult {
        if self.sim.percent(50) {
            self.channel.settle_all(Outcome::Discard);
        }
        self.sim.history.borrow_mut().exists.remove(&self.queue);
        self.remove_ready(&QueueDelete { queue: self.spec.name.as_bytes(), ..Default::default() })
            .await?;
        self.sim.history.borrow_mut().exists.insert(self.queue, false);
        self.sim.sleep(self.sim.log_uniform(50 * MS)).await;
        operator::declare_queue(self.sim, &mut self.channel, self.queue).await?;
        // Unacked messages of the old queue must not come into the new one.
        self.channel.settle_all(Outcome::Requeue);
        Ok(())
    }
}
