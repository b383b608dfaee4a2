//! Sending the dead letters that a queue has received back to the queues in which they died.
//!
//! They leave as dead letters do: each stays in its log until its target has it safely. Those that
//! do not match, and those that their target does not take, keep their place and their flags.

use std::ops::Range;

use super::dead_letters::DeadLetters;
use crate::base::ids::LaneId;
use crate::base::limits::{
    REDRIVE_LEFTOVERS_MAX_BYTES, REDRIVE_TARGETS_MAX, REDRIVE_WINDOW_MESSAGES, SOCKET_BATCH_BYTES,
};
use crate::command::{Headroom, RedriveProgress, RedriveRequest, RedriveState, SeqRange};
use crate::message::Message;
use crate::queue::context::Context;
use crate::queue::history;
use crate::queue::lane::Lane;
use crate::queue::lanes::Lanes;
use crate::queue::outgoing::OfferResult;
use crate::store::Store;

/// The name of the queue that a message goes back to, if the request wants the message.
fn target<'a>(request: &RedriveRequest, message: Message<'a>) -> Option<&'a [u8]> {
    let headers = message.properties().headers?;
    let death = history::deaths(headers).next()?;
    let queue = history::text(death, "queue");
    let fields = [
        (&request.queue, Some(queue)),
        (&request.reason, Some(history::text(death, "reason"))),
        (&request.routing_key, history::routing_key(death)),
    ];
    let has_fields =
        fields.iter().all(|(wanted, found)| wanted.is_none() || wanted.as_deref() == *found);
    let mut wanted = request.headers.as_table().iter();
    let has_headers =
        wanted.all(|(name, value)| headers.get(name).is_some_and(|it| it.is_equivalent(value)));
    (has_fields && has_headers).then_some(queue)
}

/// The part of a lane that has yet to be looked at.
struct Unexamined {
    lane: LaneId,
    seqs: Range<u64>,
}

pub(super) struct Redrive {
    request: RedriveRequest,
    /// A stack, with the next lane on top.
    unexamined: Vec<Unexamined>,
    /// Why the redrive looks no further. It runs on until the messages in flight are answered.
    ending: Option<RedriveState>,
    progress: RedriveProgress,
}

impl Redrive {
    /// Messages that come later are not looked at.
    pub(super) fn new(request: RedriveRequest, lanes: &Lanes, store: &Store) -> Self {
        let whole =
            |lane: &Lane| Unexamined { lane: lane.id(), seqs: 0..store.log(lane.key()).next_seq() };
        let (dry_run, total) = (request.dry_run, lanes.ready().count);
        Self {
            request,
            unexamined: lanes.iter().rev().map(whole).collect(),
            ending: None,
            progress: RedriveProgress { dry_run, total, ..Default::default() },
        }
    }

    fn in_flight(&self) -> u64 {
        let RedriveProgress { dry_run, matched, moved, failed, .. } = self.progress;
        if dry_run { 0 } else { matched - moved - failed }
    }

    fn state(&self) -> RedriveState {
        self.ending.filter(|_| self.in_flight() == 0).unwrap_or(RedriveState::Running)
    }

    pub(super) fn is_running(&self) -> bool {
        self.state() == RedriveState::Running
    }

    pub(super) fn progress(&self) -> RedriveProgress {
        RedriveProgress { state: self.state(), ..self.progress.clone() }
    }

    pub(super) fn cancel(&mut self) {
        self.ending.get_or_insert(RedriveState::Cancelled);
    }

    fn has_matched_enough(&self) -> bool {
        self.request.count.is_some_and(|count| self.progress.matched >= count)
    }

    /// Examines more ready messages, and makes those outgoing that match.
    pub(super) fn advance(
        &mut self,
        dead_letters: &mut DeadLetters,
        lanes: &mut Lanes,
        cx: &mut Context,
    ) {
        while self.ending.is_none() && self.in_flight() < REDRIVE_WINDOW_MESSAGES {
            let has_enough = self.has_matched_enough();
            let Some(rest) = self.unexamined.last_mut().filter(|_| !has_enough) else {
                return self.ending = Some(RedriveState::Done);
            };
            let ready =
                lanes.find(rest.lane).and_then(|it| it.ready().within(rest.seqs.clone()).next());
            let Some((seqs, ())) = ready else {
                self.unexamined.pop();
                continue;
            };
            let lane = lanes.get(rest.lane);
            if self.progress.targets.len() > REDRIVE_TARGETS_MAX
                || lane.ready().heap_bytes() > REDRIVE_LEFTOVERS_MAX_BYTES
            {
                return self.ending = Some(RedriveState::TooScattered);
            }
            if !cx.budget.take_step() {
                return;
            }
            let Some(chunk) = cx.store.chunk(lane.key(), seqs.start) else { return };
            let batch = chunk.take(seqs.clone(), SOCKET_BATCH_BYTES);
            rest.seqs.start = seqs.start + u64::from(batch.count());
            cx.budget.spend_bytes(batch.frames().len());
            for (seq, message) in seqs.zip(batch.messages()) {
                if !self.has_matched_enough() && self.examine(message) {
                    let body_bytes = message.body_bytes as u64;
                    let range = SeqRange { lane: lane.id(), seqs: seq..seq + 1, body_bytes };
                    dead_letters.add_redriven(lane.take_ready_range(range));
                }
            }
        }
    }

    /// Counts a message, and returns whether it is to be sent.
    fn examine(&mut self, message: Message) -> bool {
        self.progress.examined += 1;
        let Some(target) = target(&self.request, message) else { return false };
        self.progress.matched += 1;
        match self.progress.targets.get_mut(target) {
            Some(count) => *count += 1,
            None => _ = self.progress.targets.insert(target.into(), 1),
        }
        // A dry run predicts which messages their targets would have no room for.
        if let Some(room) = self.request.rooms.get_mut(target) {
            let body_bytes = message.body_bytes as u64;
            match (room.count.checked_sub(1), room.body_bytes.checked_sub(body_bytes)) {
                (Some(count), Some(body_bytes)) => *room = Headroom { count, body_bytes },
                _ => self.progress.failed += 1,
            }
        }
        !self.request.dry_run
    }

    /// Settles messages that their targets have taken, or makes them ready again.
    pub(super) fn finish(
        &mut self,
        range: SeqRange,
        result: OfferResult,
        lane: &mut Lane,
        store: &mut Store,
    ) {
        assert!(range.count() <= self.in_flight(), "only what was sent is answered");
        if result == OfferResult::Taken {
            self.progress.moved += range.count();
            lane.settle(range, store);
        } else {
            self.progress.failed += range.count();
            lane.make_ready(range);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::command::{Outcome, RedriveCommand};
    use crate::message::{ArrayBuf, TableBuf, Value};
    use crate::queue::rig::{Rig, with_headers};

    /// A redrive of the messages that died in `x`. The first letter of each body names that queue.
    fn redriving(words: &str) -> Rig {
        let mut rig = Rig::new(|_| {});
        rig.publish_batch(with_headers(words, |word| {
            let death = TableBuf::default().with("queue", Value::String(&word.as_bytes()[..1]));
            let mut deaths = ArrayBuf::default();
            deaths.push(Value::Table(death.as_table()));
            TableBuf::default().with(history::DEATHS, Value::Array(deaths.as_array()))
        }));
        let request = RedriveRequest { queue: Some(b"x"[..].into()), ..Default::default() };
        rig.with(|queue, cx| queue.redrive(RedriveCommand::Start(request.into()), cx));
        rig.advance_to(0);
        rig
    }

    #[test]
    fn a_redrive_runs_until_the_matching_messages_have_arrived() {
        let rig = &mut redriving("x1 y2 x3");
        let report =
            |rig: &mut Rig| rig.with(|it, cx| it.redrive(RedriveCommand::Report, cx)).unwrap();
        assert_eq!(report(rig).state, RedriveState::Running);
        assert_eq!(rig.take_forwards(), "x1 x3");
        assert_eq!((report(rig).state, report(rig).moved), (RedriveState::Done, 2));
    }

    #[test]
    fn messages_that_their_target_refuses_keep_their_places() {
        let rig = &mut redriving("x1 y2 x3");
        rig.refuse_forwards();
        rig.consume(1, 0);
        assert_eq!(rig.settle_deliveries(Outcome::Accept), "x1 y2 x3");
    }
}
