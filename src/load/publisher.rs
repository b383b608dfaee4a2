//! Decides when to send how many messages: by schedule, by confirms and by what is in flight.

use std::ops::Range;
use std::sync::atomic::Ordering::SeqCst;

use anyhow::{Context as _, Result, ensure};

use super::batch::Batches;
use super::board::{Phase, Progress};
use super::client::Context;
use super::clock::{NEVER, Nanos, Schedule};
use super::confirms::Confirms;
use super::plan::Plan;
use super::stamp::Sent;
use crate::protocol::amqp091::codec::Encode;
use crate::protocol::amqp091::codec::method::TxCommit;

/// A transaction is a window of messages that one answer confirms.
#[derive(Clone, Copy, PartialEq)]
enum Transaction {
    Open,
    Committing,
}

pub struct Publisher {
    pub index: usize,
    channel: u16,
    pub batches: Batches,
    /// The part of the current batch that the socket has not taken.
    unwritten: Range<usize>,
    sent: u64,
    limit: u64,
    /// Set when the run starts.
    schedule: Option<Schedule>,
    confirms: Option<Confirms>,
    transaction: Option<Transaction>,
    unconfirmed_max: u64,
    in_flight_max: u64,
    copies: u64,
}

impl Publisher {
    pub fn new(plan: &Plan, index: usize, frame_max: usize) -> Result<Self> {
        let workload = &plan.workload;
        let batches = Batches::new(plan, index, frame_max)?;
        // Two, so that the broker has work while we read a large message.
        let fitting = (workload.in_flight_bytes / batches.message_bytes() as u64).max(2);
        let fitting = fitting.max(workload.ptxsize.unwrap_or(0));
        let in_flight_max = match workload.in_flight.or(workload.rpc.then_some(1)) {
            _ if !plan.is_bounded() => u64::MAX,
            Some(count) => count.min(fitting),
            None => fitting,
        };
        Ok(Self {
            index,
            channel: plan.channel_of(index),
            batches,
            unwritten: 0..0,
            sent: 0,
            limit: workload.pmessages.unwrap_or(u64::MAX),
            schedule: None,
            confirms: workload.unconfirmed_max().map(|_| Confirms::new()),
            transaction: workload.ptxsize.map(|_| Transaction::Open),
            unconfirmed_max: workload.unconfirmed_max().unwrap_or(u64::MAX),
            in_flight_max,
            copies: plan.copies(),
        })
    }

    pub fn start(&mut self, plan: &Plan, now: Nanos) {
        let phase = self.index as f64 / plan.workload.producers as f64;
        self.schedule = plan.workload.publish_rate().map(|rate| Schedule::new(now, rate, phase));
    }

    pub fn is_done(&self) -> bool {
        self.sent == self.limit && self.unwritten.is_empty()
    }

    /// Messages that were due by `time` and have not been sent.
    pub fn overdue(&self, time: Nanos) -> u64 {
        let due = self.schedule.map_or(0, |schedule| schedule.count_due(time));
        due.min(self.limit).saturating_sub(self.sent)
    }

    pub fn output(&self) -> &[u8] {
        &self.batches.bytes()[self.unwritten.clone()]
    }

    pub fn wrote(&mut self, bytes: usize) {
        self.unwritten.start += bytes;
    }

    /// Makes the next batch if it may, and gives the time at which to ask again. An arrival or a
    /// confirm is also a reason to ask. The last batch must have been written.
    pub fn advance(&mut self, context: &mut Context) -> Nanos {
        let (now, progress) = (context.now, &context.board.progress[self.index]);
        if self.sent == self.limit {
            return NEVER;
        }
        if let Some(due) = self.schedule.map(|s| s.due(self.sent)).filter(|due| *due > now) {
            return due;
        }
        let wanted = if self.schedule.is_some() { self.overdue(now).max(1) } else { u64::MAX };
        let count = wanted.min(self.batches.capacity() as u64).min(self.allowance(progress));
        if count == 0 {
            return NEVER;
        }

        // On a schedule the clock starts when a message was due, so a stall shows in every
        // message that it held up, not only in those that were under way.
        let schedule = self.schedule;
        let due = move |index| schedule.map_or(now, |schedule| schedule.due(index));
        let mut index = self.sent;
        self.unwritten = match schedule {
            None => self.batches.stamp(count as usize, || Sent::at(now)),
            Some(_) => self.batches.stamp(count as usize, || {
                index += 1;
                Sent::at(due(index - 1))
            }),
        };
        if let Some(confirms) = &mut self.confirms {
            confirms.expect((self.sent..self.sent + count).map(due));
            progress.has_unconfirmed.store(true, SeqCst);
        }
        self.sent += count;
        progress.expected.store(self.sent * self.copies, SeqCst);
        context.tally.published += count;
        if self.allowance(progress) == 0 { NEVER } else { due(self.sent) }
    }

    fn unconfirmed(&self) -> u64 {
        self.confirms.as_ref().map_or(0, |confirms| confirms.outstanding)
    }

    /// How many messages may be sent now, whatever the schedule says.
    fn allowance(&self, progress: &Progress) -> u64 {
        let unconfirmed = self.unconfirmed_max - self.unconfirmed();
        match unconfirmed.min(self.limit - self.sent) {
            0 => 0,
            _ if self.transaction == Some(Transaction::Committing) => 0,
            most => most.min(self.room(progress)),
        }
    }

    /// Commits the open transaction if it is full, or if nothing more will join it.
    pub fn commit(&mut self, phase: Phase, out: &mut Vec<u8>) {
        if self.transaction != Some(Transaction::Open) || self.unconfirmed() == 0 {
            return;
        }
        let is_last = self.sent == self.limit || phase != Phase::Running;
        if is_last || self.unconfirmed() == self.unconfirmed_max {
            TxCommit {}.encode(self.channel, out);
            self.transaction = Some(Transaction::Committing);
        }
    }

    pub fn on_commit(&mut self, context: &mut Context) -> Result<()> {
        let is_asked = self.transaction == Some(Transaction::Committing);
        ensure!(is_asked, "the broker committed without being asked");
        self.transaction = Some(Transaction::Open);
        self.on_confirm(self.sent, true, true, context)
    }

    /// How many more messages may be in flight. With none, the next arrival wakes us.
    fn room(&self, progress: &Progress) -> u64 {
        let room = || {
            let in_flight = self.sent.saturating_sub(progress.arrived.load(SeqCst) / self.copies);
            self.in_flight_max - in_flight
        };
        if room() == 0 {
            progress.is_waiting.store(true, SeqCst);
        }
        room()
    }

    pub fn on_confirm(
        &mut self,
        tag: u64,
        multiple: bool,
        is_ack: bool,
        context: &mut Context,
    ) -> Result<()> {
        let confirms =
            self.confirms.as_mut().context("the broker confirmed without being asked")?;
        let settled = confirms.settle(tag, multiple, context.now, &mut context.tally.confirm)?;
        if confirms.outstanding == 0 {
            context.board.progress[self.index].has_unconfirmed.store(false, SeqCst);
        }
        if is_ack {
            context.tally.confirmed += settled;
        } else {
            context.tally.nacked += settled;
            self.write_off(settled, context);
        }
        Ok(())
    }

    /// Stops waiting for messages that the broker refused or returned.
    pub fn write_off(&self, messages: u64, context: &Context) {
        context.board.credit(self.index, messages * self.copies, context.driver);
    }
}
