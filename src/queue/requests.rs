//! A channel's requests to a queue and their answers. Each request gets exactly one answer, and
//! waits here if it cannot have that at once.

use std::collections::VecDeque;

use super::common::Common;
use super::context::Context;
use super::credit::AckMode;
use super::ending::{self, DeleteConditions};
use super::lifecycle::Phase;
use super::machine::{Machine, unsupported};
use super::work::{PurgeId, WorkQueue};
use crate::base::ids::{ConsumerAddr, ConsumerId, SessionAddr};
use crate::command::{Answer, Command, Question, ToSession};

/// A `basic.get` that waits for a read or for the next turn.
#[derive(Clone, Copy)]
struct Get {
    channel: SessionAddr,
    ack_mode: AckMode,
}

/// A channel that has ended, and whose unacknowledged messages are not all back yet.
#[derive(Clone, Copy)]
struct Release {
    channel: SessionAddr,
    /// Whether the queue was ending when the channel's consumers had been cancelled.
    found_queue_ending: bool,
}

/// A purge or a delete. Its outcome depends on which messages are dead letters, so it may have to
/// wait until that is known.
#[derive(Clone, Copy)]
struct Removal {
    channel: SessionAddr,
    kind: RemovalKind,
}

#[derive(Clone, Copy)]
enum RemovalKind {
    Purge { requested_ms: u64 },
    Delete(DeleteConditions),
}

/// A purge that is answered when its messages have left the logs.
struct RunningPurge {
    id: PurgeId,
    channel: SessionAddr,
    messages: u64,
    consumers: usize,
}

/// A channel that is to hear that the queue is gone. The channel would then have the catalog remove
/// the queue, so it is told only when the queue's dead letters have arrived.
struct GoneNotice {
    channel: SessionAddr,
    messages: u64,
}

/// The waiting requests that most queues never have.
#[derive(Default)]
struct Parked {
    releases: VecDeque<Release>,
    removals: Vec<Removal>,
    purges: VecDeque<RunningPurge>,
    gone_notices: Vec<GoneNotice>,
}

impl Parked {
    fn is_empty(&self) -> bool {
        let Self { releases, removals, purges, gone_notices } = self;
        releases.is_empty() && removals.is_empty() && purges.is_empty() && gone_notices.is_empty()
    }
}

#[derive(Default)]
pub(super) struct Requests {
    gets: VecDeque<Get>,
    parked: Option<Box<Parked>>,
}

impl Requests {
    pub(super) fn answer(
        &mut self,
        channel: SessionAddr,
        question: Question,
        machine: &mut Machine,
        common: &mut Common,
        cx: &mut Context,
    ) {
        match question {
            Question::Echo => cx.outbox.answer(channel, Answer::Done),
            Question::Sync => answer_after_sync(channel, Answer::Done, common, cx),
            Question::Cancel(id) => {
                self.cancel(channel, &[id], machine, common, cx);
                match common.lifecycle.is_ending() {
                    true => self.answer_gone(channel, 0, common, cx),
                    false => cx.outbox.answer(channel, Answer::Done),
                }
            }
            Question::Release(consumers) => {
                self.gets.retain(|get| get.channel != channel);
                self.cancel(channel, &consumers, machine, common, cx);
                let release = Release { channel, found_queue_ending: common.lifecycle.is_ending() };
                match requeue_unacked(channel, machine, common, cx) {
                    true => self.answer_release(release, common, cx),
                    false => self.parked().releases.push_back(release),
                }
            }
            Question::Delete { if_unused, if_empty } if !common.lifecycle.is_ending() => {
                let kind = RemovalKind::Delete(DeleteConditions { if_unused, if_empty });
                self.try_removal(Removal { channel, kind }, machine, common, cx);
            }
            Question::Inspect if common.lifecycle.is_open() => {
                common.lifecycle.note_use(cx.now_ms);
                let (messages, consumers) =
                    (machine.length(common, cx.store), machine.consumer_count());
                cx.outbox.answer(channel, Answer::Counts { messages, consumers });
            }
            Question::Consume(terms) if common.lifecycle.is_open() => {
                let added = machine.add_consumer(channel, *terms, common, cx.store);
                cx.outbox.answer(channel, added.map_or_else(Answer::Refused, |()| Answer::Done));
            }
            Question::Get { no_ack } if common.lifecycle.is_open() => match machine {
                Machine::Work(_) => {
                    common.lifecycle.note_use(cx.now_ms);
                    self.gets.push_back(Get { channel, ack_mode: AckMode::from_no_ack(no_ack) });
                }
                _ => cx
                    .outbox
                    .answer(channel, Answer::Refused(unsupported("basic.get", &common.def))),
            },
            Question::Purge if common.lifecycle.is_open() => {
                let kind = RemovalKind::Purge { requested_ms: cx.now_ms };
                self.try_removal(Removal { channel, kind }, machine, common, cx);
            }
            _ => self.answer_not_open(channel, common, cx),
        }
    }

    fn parked(&mut self) -> &mut Parked {
        self.parked.get_or_insert_default()
    }

    fn cancel(
        &mut self,
        channel: SessionAddr,
        ids: &[ConsumerId],
        machine: &mut Machine,
        common: &mut Common,
        cx: &mut Context,
    ) {
        let removed =
            ids.iter().filter(|&&id| machine.remove_consumer(ConsumerAddr { channel, id }));
        if removed.count() > 0 && machine.consumer_count() == 0 {
            ending::note_last_consumer_left(machine, common, cx);
            self.follow_lifecycle(machine, common, cx);
        }
    }

    #[inline]
    pub(super) fn serve_gets(
        &mut self,
        work: &mut WorkQueue,
        common: &mut Common,
        cx: &mut Context,
    ) {
        while let Some(&Get { channel, ack_mode }) = self.gets.front()
            && let Ok(delivery) = work.get(channel, ack_mode, common, cx)
        {
            self.gets.pop_front();
            let remaining = common.lanes.ready().count;
            cx.outbox.answer(channel, Answer::Got { delivery, remaining });
        }
    }

    /// Goes on with the releases that one turn was too short for.
    #[inline]
    pub(super) fn continue_releases(
        &mut self,
        machine: &mut Machine,
        common: &mut Common,
        cx: &mut Context,
    ) {
        while let Some(parked) = &mut self.parked
            && let Some(release) =
                parked.releases.pop_front_if(|it| requeue_unacked(it.channel, machine, common, cx))
        {
            self.answer_release(release, common, cx);
        }
    }

    fn answer_release(&mut self, release: Release, common: &Common, cx: &mut Context) {
        match release.found_queue_ending {
            true => self.answer_gone(release.channel, 0, common, cx),
            false => cx.outbox.answer(release.channel, Answer::Done),
        }
    }

    #[inline]
    pub(super) fn retry_removals(
        &mut self,
        machine: &mut Machine,
        common: &mut Common,
        cx: &mut Context,
    ) {
        let Some(parked) = &mut self.parked else { return };
        for removal in std::mem::take(&mut parked.removals) {
            match common.lifecycle.is_open() {
                true => self.try_removal(removal, machine, common, cx),
                false => self.answer_not_open(removal.channel, common, cx),
            }
        }
        self.parked.take_if(|parked| parked.is_empty());
    }

    /// A purge must not take what was due to be dead-lettered. `if-empty` must not take dead
    /// letters that their target refuses, so it waits until each has been offered.
    fn try_removal(
        &mut self,
        removal: Removal,
        machine: &mut Machine,
        common: &mut Common,
        cx: &mut Context,
    ) {
        let channel = removal.channel;
        match (removal.kind, &mut *machine) {
            (RemovalKind::Purge { requested_ms }, Machine::Work(work)) => {
                if !work.dead_letter_overdue(requested_ms, common, cx) {
                    return self.parked().removals.push(removal);
                }
                let (id, messages) = work.purge(common, cx);
                let consumers = work.consumers().set().len();
                self.parked().purges.push_back(RunningPurge { id, channel, messages, consumers });
                self.answer_purges(work, common, cx);
            }
            (RemovalKind::Purge { .. }, _) => {
                cx.outbox.answer(channel, Answer::Refused(unsupported("queue.purge", &common.def)));
            }
            (RemovalKind::Delete(DeleteConditions { if_empty: true, .. }), Machine::Work(work))
                if common.lifecycle.is_open() && work.is_emptiness_undecided(common) =>
            {
                self.parked().removals.push(removal);
            }
            (RemovalKind::Delete(conditions), _) => {
                match ending::delete(channel, conditions, machine, common, cx) {
                    Ok(messages) => {
                        self.follow_lifecycle(machine, common, cx);
                        self.answer_gone(channel, messages, common, cx);
                    }
                    Err(error) => cx.outbox.answer(channel, Answer::Refused(error)),
                }
            }
        }
    }

    /// Answers the purges that have finished.
    #[inline]
    pub(super) fn answer_purges(&mut self, work: &WorkQueue, common: &Common, cx: &mut Context) {
        while let Some(parked) = &mut self.parked
            && let Some(RunningPurge { channel, messages, consumers, .. }) =
                parked.purges.pop_front_if(|it| work.purges().has_finished(it.id))
        {
            answer_after_sync(channel, Answer::Counts { messages, consumers }, common, cx);
        }
    }

    /// Gives the answers that are due because the queue is no longer open.
    pub(super) fn follow_lifecycle(
        &mut self,
        machine: &Machine,
        common: &Common,
        cx: &mut Context,
    ) {
        if let Machine::Work(work) = machine {
            self.answer_purges(work, common, cx);
        }
        if !common.lifecycle.is_open() {
            self.refuse_waiting(common, cx);
        }
        if common.lifecycle.phase() == Phase::Ended {
            self.send_gone_notices(common, cx);
        }
    }

    /// Answers every request, as the queue is gone and its logs with it.
    pub(super) fn answer_all(&mut self, common: &Common, cx: &mut Context) {
        self.refuse_waiting(common, cx);
        let Some(parked) = &mut self.parked else { return };
        for RunningPurge { channel, messages, consumers, .. } in parked.purges.drain(..) {
            cx.outbox.answer(channel, Answer::Counts { messages, consumers });
        }
        for release in std::mem::take(&mut parked.releases) {
            self.answer_release(release, common, cx);
        }
        self.send_gone_notices(common, cx);
    }

    fn refuse_waiting(&mut self, common: &Common, cx: &mut Context) {
        let gets = std::mem::take(&mut self.gets).into_iter().map(|it| it.channel);
        let removals = self.parked.as_mut().map(|it| std::mem::take(&mut it.removals));
        for channel in gets.chain(removals.into_iter().flatten().map(|it| it.channel)) {
            self.answer_not_open(channel, common, cx);
        }
    }

    fn send_gone_notices(&mut self, common: &Common, cx: &mut Context) {
        let notices = self.parked.iter_mut().flat_map(|it| it.gone_notices.drain(..));
        for GoneNotice { channel, messages } in notices {
            cx.outbox.answer(channel, Answer::Gone { queue: common.def.id, messages });
        }
    }

    fn answer_not_open(&mut self, channel: SessionAddr, common: &Common, cx: &mut Context) {
        match common.lifecycle.phase() {
            Phase::Damaged(lane) => {
                let error = ending::damage_error(lane, common, cx);
                cx.outbox.answer(channel, Answer::Refused(error));
            }
            _ => self.answer_gone(channel, 0, common, cx),
        }
    }

    fn answer_gone(
        &mut self,
        channel: SessionAddr,
        messages: u64,
        common: &Common,
        cx: &mut Context,
    ) {
        assert!(common.lifecycle.is_ending());
        match common.lifecycle.phase() {
            Phase::Ended => {
                cx.outbox.answer(channel, Answer::Gone { queue: common.def.id, messages })
            }
            _ => self.parked().gone_notices.push(GoneNotice { channel, messages }),
        }
    }

    pub(super) fn balances(&self, note: &mut impl FnMut(&'static str, i64)) {
        note("waiting gets", self.gets.len() as i64);
        let removals = self.parked.as_ref().map_or(0, |it| it.removals.len() + it.purges.len());
        note("waiting purges and deletes", removals as i64);
    }
}

/// Returns false if the turn ends before all that the channel had is back.
fn requeue_unacked(
    channel: SessionAddr,
    machine: &mut Machine,
    common: &mut Common,
    cx: &mut Context,
) -> bool {
    let Machine::Work(work) = machine else { return true };
    work.requeue_unacked(channel, common, cx)
}

/// Answers once all that the queue has journalled so far is on disk.
fn answer_after_sync(channel: SessionAddr, answer: Answer, common: &Common, cx: &mut Context) {
    if common.lanes.iter().any(|lane| lane.id().is_durable()) {
        let command = Command::Session(channel, ToSession::Answer(answer));
        cx.after_sync.push_back((cx.store.request_sync(), channel.connection.shard, command));
    } else {
        cx.outbox.answer(channel, answer);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::command::{Outcome, ToQueue};
    use crate::queue::TurnBudget;
    use crate::queue::rig::{CHANNEL, Rig, dead_lettering};

    fn answers(rig: &mut Rig) -> Vec<Answer> {
        let commands = rig.take_commands().into_iter();
        commands
            .filter_map(|it| if let ToSession::Answer(it) = it { Some(it) } else { None })
            .collect()
    }

    fn ask(rig: &mut Rig, question: Question) -> Vec<Answer> {
        rig.handle(ToQueue::Ask(CHANNEL, question));
        answers(rig)
    }

    #[test]
    fn a_get_is_told_how_many_messages_remain() {
        let rig = &mut Rig::new(|_| {});
        rig.publish("a b c");
        let got = ask(rig, Question::Get { no_ack: false });
        assert!(matches!(got[..], [Answer::Got { delivery: Some(_), remaining: 2 }]));
    }

    #[test]
    fn a_purge_takes_only_what_is_ready() {
        let rig = &mut Rig::new(|_| {});
        rig.publish("a b c");
        rig.consume(1, 1);
        assert!(matches!(ask(rig, Question::Purge)[..], [Answer::Counts { messages: 2, .. }]));
        assert_eq!((rig.report().ready, rig.report().unacked), (0, 1));
    }

    #[test]
    fn a_purge_is_answered_only_in_the_turn_that_finishes_it() {
        let rig = &mut Rig::new(|_| {});
        rig.publish("a b");
        rig.with(|queue, cx| {
            cx.budget = TurnBudget::spent();
            queue.handle(ToQueue::Ask(CHANNEL, Question::Purge), cx);
        });
        assert!(answers(rig).is_empty());
        rig.advance_to(0);
        assert!(matches!(answers(rig)[..], [Answer::Counts { messages: 2, .. }]));
    }

    #[test]
    fn a_released_channel_gives_back_its_messages() {
        let rig = &mut Rig::new(|_| {});
        rig.publish("a b");
        rig.consume(1, 0);
        assert!(matches!(ask(rig, Question::Release(vec![ConsumerId(1)]))[..], [Answer::Done]));
        assert_eq!((rig.report().ready, rig.report().consumers), (2, 0));
    }

    #[test]
    fn a_delete_is_answered_when_the_dead_letters_have_arrived() {
        let rig = &mut Rig::new(|def| def.settings.dead_lettering = dead_lettering());
        rig.publish("a");
        rig.consume(1, 0);
        rig.settle_deliveries(Outcome::Reject);
        assert!(ask(rig, Question::Delete { if_unused: false, if_empty: false }).is_empty());
        assert_eq!(rig.take_forwards(), "a");
        assert!(matches!(answers(rig)[..], [Answer::Gone { .. }]));
    }

    #[test]
    fn a_delete_if_empty_leaves_a_queue_with_messages() {
        let rig = &mut Rig::new(|_| {});
        rig.publish("a");
        let answers = ask(rig, Question::Delete { if_unused: false, if_empty: true });
        assert!(matches!(answers[..], [Answer::Refused(_)]));
        assert_eq!(rig.report().ready, 1);
    }
}
