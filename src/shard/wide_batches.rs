//! Batches for more queues than one turn has time for.
//!
//! Such a batch enters a slice of its queues in each turn. Its publisher's later commands wait
//! behind it, which keeps their order, and everybody else's overtake it.

use std::collections::VecDeque;

use smallvec::SmallVec;

use super::queues::{Entering, Queues};
use crate::base::ids::{IdMap, QueueId};
use crate::command::{Command, Publisher, ToQueue, ToShard};
use crate::session::Context;

/// A batch that has entered some of its queues.
struct WideBatch {
    sender: Publisher,
    entering: Entering,
    queues: SmallVec<[QueueId; 2]>,
    entered: usize,
}

#[derive(Default)]
pub(super) struct WideBatches {
    current: Option<WideBatch>,
    waiting: VecDeque<(Publisher, Command)>,
    /// How many of all those each publisher has.
    counts: IdMap<Publisher, usize>,
}

/// Whose order the command is part of.
fn sender(command: &Command) -> Option<Publisher> {
    match command {
        Command::Shard(ToShard::Enqueue(enqueue)) => Some(enqueue.publisher),
        &Command::Queue(_, ToQueue::Request(session, _) | ToQueue::Settle(session, _)) => {
            Some(Publisher::Session(session))
        }
        _ => None,
    }
}

/// How many queues the command is work for.
pub(super) fn weight(command: &Command) -> usize {
    if let Command::Shard(ToShard::Enqueue(enqueue)) = command { enqueue.queues.len() } else { 1 }
}

impl WideBatches {
    pub(super) fn is_empty(&self) -> bool {
        self.counts.is_empty()
    }

    /// Gives the command back unless it is too wide, or must follow one that is.
    #[inline]
    pub(super) fn intercept(&mut self, command: Command, slice_queues: usize) -> Option<Command> {
        let is_wide = weight(&command) > slice_queues;
        if !is_wide && self.is_empty() {
            return Some(command);
        }
        let Some(sender) = sender(&command).filter(|it| is_wide || self.counts.contains_key(it))
        else {
            return Some(command);
        };
        *self.counts.entry(sender).or_default() += 1;
        self.waiting.push_back((sender, command));
        None
    }

    /// Does one turn's slice.
    #[inline]
    pub(super) fn advance(&mut self, queues: &mut Queues, cx: &mut Context) {
        let mut room = cx.budget.fanout_queues;
        while room > 0 && !self.is_empty() {
            room -= self.step(room, queues, cx);
        }
    }

    /// Returns for how many queues it has done work, at most `room`.
    fn step(&mut self, room: usize, queues: &mut Queues, cx: &mut Context) -> usize {
        if let Some(wide) = &mut self.current {
            let slice = &wide.queues[wide.entered..wide.queues.len().min(wide.entered + room)];
            queues.enter(&wide.entering, slice, cx);
            let count = slice.len();
            wide.entered += count;
            if let Some(WideBatch { sender, .. }) =
                self.current.take_if(|it| it.entered == it.queues.len())
            {
                self.finish(sender);
            }
            return count;
        }
        match self.waiting.pop_front().expect("it counts only what it has") {
            (sender, Command::Shard(ToShard::Enqueue(enqueue))) => {
                let entering = queues.begin_entering(&enqueue);
                self.current =
                    Some(WideBatch { sender, entering, queues: enqueue.queues, entered: 0 });
                0
            }
            (sender, Command::Queue(id, command)) => {
                self.finish(sender);
                queues.handle(id, command, cx);
                1
            }
            (_, other) => unreachable!("{other:?} has no sender"),
        }
    }

    fn finish(&mut self, sender: Publisher) {
        let count = self.counts.get_mut(&sender).expect("its commands are counted");
        *count -= 1;
        if *count == 0 {
            self.counts.remove(&sender);
        }
    }
}
