//! Batches for more queues than one turn has time for.
//!
//! Such a batch enters its queues a slice in each turn. Its publisher's later commands wait behind it,
//! which keeps their order, and everybody else's overtake it.

use std::collections::VecDeque;

use smallvec::SmallVec;

use super::Shard;
use super::admission::Entering;
use crate::base::ids::{IdMap, QueueId};
use crate::command::{Command, Publisher, ToQueue, ToShard};

#[derive(Default)]
pub(super) struct Fanouts {
    /// The batch that is under way, its queues, and how many of them it has entered.
    current: Option<(Publisher, Entering, SmallVec<[QueueId; 2]>, usize)>,
    waiting: VecDeque<(Publisher, Command)>,
    /// How many of all those each publisher has.
    counts: IdMap<Publisher, usize>,
}

/// Whose order the command is part of.
fn sender(command: &Command) -> Option<Publisher> {
    match command {
        Command::Shard(ToShard::Enqueue(enqueue)) => Some(enqueue.publisher),
        &Command::Queue(_, ToQueue::Ask(channel, _) | ToQueue::Settle(channel, _)) => {
            Some(Publisher::Session(channel))
        }
        _ => None,
    }
}

/// How many queues the command is work for.
pub(super) fn weight(command: &Command) -> usize {
    if let Command::Shard(ToShard::Enqueue(enqueue)) = command { enqueue.queues.len() } else { 1 }
}

impl Fanouts {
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

    fn finish(&mut self, sender: Publisher) {
        let count = self.counts.get_mut(&sender).expect("its commands are counted");
        *count -= 1;
        if *count == 0 {
            self.counts.remove(&sender);
        }
    }
}

impl Shard {
    /// Does one turn's slice.
    pub(super) fn advance_fanouts(&mut self) {
        let mut room = self.cx.budget.fanout_queues;
        while room > 0 {
            if let Some((sender, entering, queues, start)) = self.fanouts.current.take() {
                let end = queues.len().min(start + room);
                self.enter(&entering, &queues[start..end]);
                room -= end - start;
                match end == queues.len() {
                    true => self.fanouts.finish(sender),
                    false => self.fanouts.current = Some((sender, entering, queues, end)),
                }
                continue;
            }
            match self.fanouts.waiting.pop_front() {
                None => return,
                Some((sender, Command::Shard(ToShard::Enqueue(enqueue)))) => {
                    let entering = self.begin_entering(&enqueue);
                    self.fanouts.current = Some((sender, entering, enqueue.queues, 0));
                }
                Some((sender, command)) => {
                    self.fanouts.finish(sender);
                    self.dispatch(command);
                    room -= 1;
                }
            }
        }
    }
}
