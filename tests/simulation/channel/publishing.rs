//! Publishing, and the checks on confirms, returns and commits.

use leveret::message::{Properties, Table, TableBuf, Value, frame};
use leveret::protocol::amqp091::codec::method::*;

use super::{Channel, Mode};
use crate::history::{Answer, Message};
use crate::link::{Ended, Incoming};
use crate::sim::trace;

/// Where a message is sent, and the properties that the history has no need of.
#[derive(Clone, Copy, Default)]
pub struct Addressing<'a> {
    pub exchange: &'a str,
    pub key: &'a [u8],
    pub headers: Table<'a>,
    pub reply_to: Option<&'a [u8]>,
}

impl Channel {
    /// Returns the message's id.
    pub fn publish(&mut self, envelope: Addressing, mut message: Message) -> usize {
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
        message.filter_value.into_iter().for_each(|it| headers.push("x-stream-filter-value", it));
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

    pub(super) fn returned(&self, incoming: &Incoming) {
        let id = self.identify(incoming);
        let message = &mut self.sim.history.borrow_mut().messages[id];
        let is_due = message.mandatory && message.queues.is_empty() && message.channel == self.id;
        assert!(
            is_due && !message.was_returned && message.answer != Answer::Ack,
            "{message:?} returned"
        );
        message.was_returned = true;
    }

    pub(super) fn confirmed(&mut self, number: u64, multiple: bool, answer: Answer) {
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
            let may_be_refused = message.may_be_refused
                || message.queues.iter().any(|&it| self.sim.plan.queues[it].may_refuse());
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
        for (received, outcome) in &settlements {
            self.record_settlement(received, *outcome);
            self.sim.history.borrow_mut().deliveries[received.index].relayed.clone_from(&ids);
        }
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
}
