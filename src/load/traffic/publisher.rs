//! Decides when to send how many messages: by schedule, by confirms and by what is in flight.

use std::ops::Range;

use anyhow::{Context as _, Result, ensure};

use super::confirms::ConfirmTimes;
use super::context::WorkerContext;
use super::encoded::EncodedMessages;
use super::shared::{Phase, PublisherProgress};
use super::size_stages::SizeStages;
use crate::load::clock::{NEVER, Nanos, Schedule, nanos};
use crate::load::verify::body::SendTime;
use crate::load::workload::plan::RunPlan;
use crate::protocol::amqp091::codec::Encode;
use crate::protocol::amqp091::codec::method::{BasicAck, BasicNack, TxCommit};

/// A transaction is a window of messages that one answer confirms.
#[derive(Clone, Copy, PartialEq)]
enum TransactionState {
    Open,
    Committing,
}

pub struct Publisher {
    index: usize,
    channel: u16,
    messages: EncodedMessages,
    size_stages: SizeStages,
    /// The part of the current burst that the socket has not taken.
    unwritten: Range<usize>,
    sent: u64,
    limit: u64,
    /// These two are set when the run starts.
    starts_at: Nanos,
    schedule: Option<Schedule>,
    confirms: Option<ConfirmTimes>,
    transaction: Option<TransactionState>,
    unconfirmed_max: u64,
    in_flight_max: u64,
    copies: u64,
}

fn in_flight_max(plan: &RunPlan, messages: &EncodedMessages) -> u64 {
    let workload = &plan.workload;
    // At least two, so that the broker has work while we read a large message.
    let fitting = (workload.in_flight_bytes / messages.message_bytes() as u64).max(2);
    let fitting = fitting.max(workload.ptxsize.unwrap_or(0));
    match workload.in_flight.or(workload.rpc.then_some(1)) {
        _ if !plan.is_bounded() => u64::MAX,
        Some(count) => count.min(fitting),
        None => fitting,
    }
}

impl Publisher {
    pub fn new(plan: &RunPlan, index: usize, frame_max: usize) -> Result<Self> {
        let workload = &plan.workload;
        let (size_stages, messages) = SizeStages::new(plan, index, frame_max)?;
        let in_flight_max = in_flight_max(plan, &messages);
        Ok(Self {
            index,
            channel: plan.channel_of_publisher(index),
            messages,
            size_stages,
            unwritten: 0..0,
            sent: 0,
            limit: workload.pmessages.unwrap_or(u64::MAX),
            starts_at: 0,
            schedule: None,
            confirms: workload.unconfirmed_max().map(|_| ConfirmTimes::new()),
            transaction: workload.ptxsize.map(|_| TransactionState::Open),
            unconfirmed_max: workload.unconfirmed_max().unwrap_or(u64::MAX),
            in_flight_max,
            copies: plan.copies(),
        })
    }

    pub fn index(&self) -> usize {
        self.index
    }

    pub fn messages(&self) -> &EncodedMessages {
        &self.messages
    }

    pub fn start(&mut self, plan: &RunPlan, now: Nanos) {
        let offset = self.index as f64 / plan.workload.producers as f64;
        let delay_max = f64::from(plan.workload.producer_random_start_delay.unwrap_or(0));
        let start = now + nanos(fastrand::f64() * delay_max);
        self.starts_at = start;
        self.schedule = match &plan.workload.variable_rate[..] {
            [] => plan.workload.publish_rate().map(|rate| Schedule::new(start, rate, offset)),
            rates => Some(Schedule::Staged { start, offset, rates: rates.into() }),
        };
    }

    pub fn is_done(&self) -> bool {
        self.sent == self.limit && self.unwritten.is_empty()
    }

    /// Messages that were due by `time` and have not been sent.
    pub fn overdue(&self, time: Nanos) -> u64 {
        let due = self.schedule.as_ref().map_or(0, |schedule| schedule.count_due(time));
        due.min(self.limit).saturating_sub(self.sent)
    }

    pub fn output(&self) -> &[u8] {
        &self.messages.bytes()[self.unwritten.clone()]
    }

    pub fn wrote(&mut self, bytes: usize) {
        self.unwritten.start += bytes;
    }

    /// Makes the next burst if it may, and returns the time at which to ask again. An arrival or a
    /// confirm is also a reason to ask. The last burst must have been written.
    pub fn advance(&mut self, context: &mut WorkerContext) -> Nanos {
        let (now, progress) = (context.now, &context.shared.progress()[self.index]);
        debug_assert!(self.unwritten.is_empty());
        if self.sent == self.limit {
            return NEVER;
        }
        let next_due = self.schedule.as_ref().map_or(self.starts_at, |it| it.due(self.sent));
        if next_due > now {
            return next_due;
        }
        if self.size_stages.follow(now - self.starts_at, &mut self.messages) {
            (self.in_flight_max, self.unwritten) =
                (in_flight_max(context.plan, &self.messages), 0..0);
        }
        let wanted = if self.schedule.is_some() { self.overdue(now).max(1) } else { u64::MAX };
        let count = wanted.min(self.messages.capacity() as u64).min(self.allowance(progress));
        if count == 0 {
            return NEVER;
        }

        // On a schedule the clock starts when a message was due, so a stall shows in every
        // message that it held up, not only in those that were under way.
        let schedule = self.schedule.as_ref();
        let due = move |index| schedule.map_or(now, |schedule| schedule.due(index));
        let mut index = self.sent;
        self.unwritten = match schedule {
            None => self.messages.next_burst(count as usize, || SendTime::at(now)),
            Some(_) => self.messages.next_burst(count as usize, || {
                index += 1;
                SendTime::at(due(index - 1))
            }),
        };
        if let Some(confirms) = &mut self.confirms {
            confirms.expect((self.sent..self.sent + count).map(due));
            progress.set_has_unconfirmed(true);
        }
        self.sent += count;
        progress.set_expected(self.sent * self.copies);
        context.measurements.published += count;
        if self.allowance(progress) == 0 { NEVER } else { due(self.sent) }
    }

    fn unconfirmed(&self) -> u64 {
        self.confirms.as_ref().map_or(0, ConfirmTimes::outstanding)
    }

    /// How many messages may be sent now, whatever the schedule says.
    fn allowance(&self, progress: &PublisherProgress) -> u64 {
        let unconfirmed = self.unconfirmed_max - self.unconfirmed();
        match unconfirmed.min(self.limit - self.sent) {
            0 => 0,
            _ if self.transaction == Some(TransactionState::Committing) => 0,
            most => most.min(self.free_in_flight(progress)),
        }
    }

    /// Commits the open transaction if it is full, or if nothing more will join it.
    pub fn commit(&mut self, phase: Phase, out: &mut Vec<u8>) {
        if self.transaction != Some(TransactionState::Open) || self.unconfirmed() == 0 {
            return;
        }
        let is_last = self.sent == self.limit || phase != Phase::Running;
        if is_last || self.unconfirmed() == self.unconfirmed_max {
            TxCommit {}.encode(self.channel, out);
            self.transaction = Some(TransactionState::Committing);
        }
    }

    pub fn on_commit(&mut self, context: &mut WorkerContext) -> Result<()> {
        let is_asked = self.transaction == Some(TransactionState::Committing);
        ensure!(is_asked, "the broker committed without being asked");
        self.transaction = Some(TransactionState::Open);
        self.on_ack(BasicAck { delivery_tag: self.sent, multiple: true }, context)
    }

    /// How many more messages may be in flight. With none, the next arrival wakes us.
    fn free_in_flight(&self, progress: &PublisherProgress) -> u64 {
        let free_in_flight = || {
            let in_flight = self.sent.saturating_sub(progress.arrived() / self.copies);
            // The bound falls when the messages become larger.
            self.in_flight_max.saturating_sub(in_flight)
        };
        if free_in_flight() == 0 {
            progress.wake_at_next_arrival();
        }
        free_in_flight()
    }

    pub fn on_ack(&mut self, ack: BasicAck, context: &mut WorkerContext) -> Result<()> {
        context.measurements.confirmed += self.settle(ack, context)?;
        Ok(())
    }

    pub fn on_nack(&mut self, nack: BasicNack, context: &mut WorkerContext) -> Result<()> {
        let BasicNack { delivery_tag, multiple, .. } = nack;
        let settled = self.settle(BasicAck { delivery_tag, multiple }, context)?;
        context.measurements.nacked += settled;
        self.stop_awaiting(settled, context);
        Ok(())
    }

    /// Returns how many messages an ack, or a nack with the same fields, settles.
    fn settle(&mut self, ack: BasicAck, context: &mut WorkerContext) -> Result<u64> {
        let confirms =
            self.confirms.as_mut().context("the broker confirmed without being asked")?;
        let settled = confirms.settle(ack, context.now, &mut context.measurements.confirm)?;
        if confirms.outstanding() == 0 {
            context.shared.progress()[self.index].set_has_unconfirmed(false);
        }
        Ok(settled)
    }

    /// Stops waiting for messages that the broker refused or returned.
    pub fn stop_awaiting(&self, messages: u64, context: &WorkerContext) {
        context.shared.add_arrivals(self.index, messages * self.copies, context.worker);
    }
}
