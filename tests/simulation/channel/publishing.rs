//! Publishing, and the checks on confirms, returns and commits.

use std::collections::BTreeMap;
use std::rc::Rc;

use leveret::message::{Properties, Table, TableBuf, Value, frame};
use leveret::protocol::amqp091::codec::method::*;

use crate::connection::{Connection, Incoming};
use crate::history::{Confirm, Message};
use crate::sim::{Sim, trace};

/// Where a message is sent, and the properties that the history has no need of.
#[derive(Clone, Copy, Default)]
pub struct Addressing<'a> {
    pub exchange: &'a str,
    pub key: &'a [u8],
    pub headers: Table<'a>,
    pub reply_to: Option<&'a [u8]>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    Plain,
    Confirms,
    Transactions,
}

/// The publishing half of a channel.
pub(super) struct Publisher {
    sim: Rc<Sim>,
    connection: Rc<Connection>,
    mode: Mode,
    /// The channel's index in the history, and its number on the connection.
    channel: usize,
    number: u16,
    publishes: u64,
    /// The messages that await a confirm or a commit, by their sequence numbers.
    unanswered: BTreeMap<u64, usize>,
}

impl Publisher {
    pub(super) fn new(
        connection: &Rc<Connection>,
        mode: Mode,
        channel: usize,
        number: u16,
    ) -> Self {
        let (sim, connection) = (connection.sim.clone(), connection.clone());
        Self { sim, connection, mode, channel, number, publishes: 0, unanswered: BTreeMap::new() }
    }

    /// Returns the message's id.
    pub(super) fn publish(&mut self, addressing: Addressing, mut message: Message) -> usize {
        let id = self.sim.history.borrow().messages.len();
        (message.channel, message.sent) = (self.channel, self.sim.timestamp());
        message.confirm =
            [Confirm::NotRequested, Confirm::Pending, Confirm::Uncommitted][self.mode as usize];
        trace!(self.sim, "publish {id} {message:?}");
        let mut headers = TableBuf::from(addressing.headers);
        for (name, value) in
            [("x-delay", message.delay_ms), ("x-deduplication-header", message.dedup_id)]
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
            reply_to: addressing.reply_to,
            ..Properties::default()
        };
        let (mut bytes, body, mandatory) = (Vec::new(), message.body(id), message.mandatory);
        let (exchange, routing_key) = (addressing.exchange.as_bytes(), addressing.key);
        BasicPublish { exchange, routing_key, mandatory, immediate: false }
            .encode(self.number, &mut bytes);
        frame::write_header(&mut bytes, self.number, body.len(), |out| properties.encode(out));
        frame::write_body(&mut bytes, self.number, &body, self.connection.frame_max);
        self.connection.send_bytes(&bytes);
        self.sim.history.borrow_mut().messages.push(message);
        self.publishes += 1;
        if self.mode != Mode::Plain {
            self.unanswered.insert(self.publishes, id);
        }
        id
    }

    pub(super) fn returned(&self, incoming: &Incoming) {
        let id = incoming.message_id(&self.sim);
        let message = &mut self.sim.history.borrow_mut().messages[id];
        let is_due =
            message.mandatory && message.queues.is_empty() && message.channel == self.channel;
        assert!(
            is_due && !message.was_returned && message.confirm != Confirm::Ack,
            "{message:?} returned"
        );
        message.was_returned = true;
    }

    pub(super) fn confirmed(&mut self, number: u64, multiple: bool, answer: Confirm) {
        assert!(self.unanswered.contains_key(&number), "publish {number} awaits no confirm");
        let numbers = if multiple { 0..=number } else { number..=number };
        let ids: Vec<_> = self.unanswered.extract_if(numbers, |_, _| true).map(|it| it.1).collect();
        self.record_answers(ids, answer);
    }

    pub(super) fn record_answers(&self, ids: Vec<usize>, answer: Confirm) {
        let (now, mut history) = (self.sim.timestamp(), self.sim.history.borrow_mut());
        for id in ids {
            let message = &mut history.messages[id];
            (message.confirm, message.answered) = (answer, now);
            let may_be_refused = message.may_be_refused
                || self.sim.plan.may_be_unavailable()
                || message.queues.iter().any(|&it| self.sim.plan.queues[it].may_refuse());
            assert!(answer != Confirm::Nack || may_be_refused, "{message:?} was refused");
            let must_return =
                message.mandatory && message.queues.is_empty() && !message.is_outside_plan;
            assert!(
                answer != Confirm::Ack || message.was_returned || !must_return,
                "{message:?} did not return"
            );
        }
    }

    pub(super) fn is_all_answered(&self) -> bool {
        self.unanswered.is_empty()
    }

    /// Ends a transaction, and returns the ids of its messages.
    pub(super) fn take_unanswered(&mut self) -> Vec<usize> {
        std::mem::take(&mut self.unanswered).into_values().collect()
    }
}
