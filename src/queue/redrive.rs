//! Sending dead letters back to the queues in which they died.
//!
//! They leave as dead letters do: each stays in its log until its target has it safely. Those that
//! do not match, and those that their target does not take, keep their place and their flags.

use std::ops::Range;

use super::{Cause, Context, Queue, history};
use crate::base::ids::LaneId;
use crate::base::limits::{REDRIVE_FRAGMENTS_MAX, REDRIVE_WINDOW_MESSAGES, SOCKET_BATCH_BYTES};
use crate::command::{
    Headroom, RedriveCommand, RedriveProgress, RedriveRequest, RedriveState, SeqRange,
};
use crate::message::Message;

pub(super) struct Redrive {
    request: RedriveRequest,
    /// What is left to look at, the last lane first.
    unexamined: Vec<(LaneId, Range<u64>)>,
    /// Why it looks no further. It runs until those that are on their way have arrived.
    ending: Option<RedriveState>,
    progress: RedriveProgress,
}

impl RedriveRequest {
    /// The queue that a message goes back to, if it is one that is wanted.
    fn target<'a>(&self, message: Message<'a>) -> Option<&'a [u8]> {
        let headers = message.properties().headers?;
        let death = history::deaths(headers).next()?;
        let queue = history::text(death, "queue");
        let facts = [
            (&self.queue, Some(queue)),
            (&self.reason, Some(history::text(death, "reason"))),
            (&self.routing_key, history::routing_key(death)),
        ];
        let has_facts =
            facts.iter().all(|(wanted, fact)| wanted.is_none() || wanted.as_deref() == *fact);
        let mut wanted = self.headers.as_table().iter();
        let has_headers =
            wanted.all(|(name, value)| headers.get(name).is_some_and(|it| it.is_equivalent(value)));
        (has_facts && has_headers).then_some(queue)
    }
}

impl Redrive {
    fn in_flight(&self) -> u64 {
        let RedriveProgress { dry_run, matched, moved, failed, .. } = self.progress;
        if dry_run { 0 } else { matched - moved - failed }
    }

    fn report(&self) -> RedriveProgress {
        let state = self.ending.filter(|_| self.in_flight() == 0).unwrap_or_default();
        RedriveProgress { state, ..self.progress.clone() }
    }

    /// Counts a message, and returns whether it is to go.
    fn examine(&mut self, message: Message) -> bool {
        self.progress.examined += 1;
        let Some(target) = self.request.target(message) else { return false };
        self.progress.matched += 1;
        match self.progress.targets.get_mut(target) {
            Some(count) => *count += 1,
            None => _ = self.progress.targets.insert(target.into(), 1),
        }
        if let Some(room) = self.request.rooms.get_mut(target) {
            let body_bytes = message.body_bytes as u64;
            match (room.count.checked_sub(1), room.body_bytes.checked_sub(body_bytes)) {
                (Some(count), Some(body_bytes)) => *room = Headroom { count, body_bytes },
                _ => self.progress.failed += 1,
            }
        }
        !self.request.dry_run
    }

    fn has_enough(&self) -> bool {
        self.request.count.is_some_and(|count| self.progress.matched >= count)
    }
}

impl Queue {
    /// Returns the progress of the latest redrive. For a start, `None` says that one is running.
    pub fn order_redrive(
        &mut self,
        order: RedriveCommand,
        cx: &mut Context,
    ) -> Option<RedriveProgress> {
        match (order, &mut self.redrive) {
            (RedriveCommand::Start(_), Some(it)) if it.report().state == RedriveState::Running => {
                return None;
            }
            (RedriveCommand::Start(request), _) => {
                let ends =
                    self.lanes.iter().rev().map(|it| (it.id(), 0..cx.store.log(it.key).next_seq()));
                let (dry_run, total) = (request.dry_run, self.lanes.ready_count());
                let progress = RedriveProgress { dry_run, total, ..Default::default() };
                self.redrive = Some(
                    Redrive {
                        request: *request,
                        unexamined: ends.collect(),
                        ending: None,
                        progress,
                    }
                    .into(),
                );
            }
            (RedriveCommand::Cancel, Some(redrive)) => {
                _ = redrive.ending.get_or_insert(RedriveState::Cancelled)
            }
            (RedriveCommand::Cancel | RedriveCommand::Report, _) => {}
        }
        self.redrive.as_ref().map(|redrive| redrive.report())
    }

    pub(super) fn advance_redrive(&mut self, cx: &mut Context) {
        let Some(redrive) = self.redrive.as_deref_mut() else { return };
        while redrive.ending.is_none() && redrive.in_flight() < REDRIVE_WINDOW_MESSAGES {
            let has_enough = redrive.has_enough();
            let Some((id, rest)) = redrive.unexamined.last_mut().filter(|_| !has_enough) else {
                return redrive.ending = Some(RedriveState::Done);
            };
            let lane = self.lanes.get(*id);
            let Some((seqs, ())) = lane.ready.within(rest.clone()).next() else {
                redrive.unexamined.pop();
                continue;
            };
            if lane.ready.fragments() + redrive.progress.targets.len() > REDRIVE_FRAGMENTS_MAX {
                return redrive.ending = Some(RedriveState::TooScattered);
            }
            if !cx.turn.step() {
                return;
            }
            let Some(chunk) = cx.store.chunk(lane.key, seqs.start) else { return };
            let batch = chunk.take(seqs.clone(), SOCKET_BATCH_BYTES);
            rest.start = seqs.start + u64::from(batch.count());
            cx.turn.spend(batch.frames().len());
            for (seq, message) in seqs.zip(batch.messages()) {
                if !redrive.has_enough() && redrive.examine(message) {
                    let range = SeqRange {
                        lane: lane.id(),
                        seqs: seq..seq + 1,
                        body_bytes: message.body_bytes as u64,
                    };
                    self.dead_letters.add(lane.unready_range(range), Cause::Redriven);
                }
            }
        }
    }

    /// The targets of these messages have taken them, or will not.
    pub(super) fn redriven(&mut self, range: SeqRange, is_taken: bool, cx: &mut Context) {
        let progress = &mut self.redrive.as_mut().expect("it runs until all have arrived").progress;
        let lane = self.lanes.get(range.lane);
        if is_taken {
            progress.moved += range.count();
            lane.settle(range, cx.store);
        } else {
            progress.failed += range.count();
            lane.make_ready(range);
        }
    }
}
