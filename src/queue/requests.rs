//! A session's requests to a queue and their answers. Each request gets exactly one answer, and
//! waits here if it cannot have that at once.

use std::collections::VecDeque;

use super::common::Common;
use super::context::Context;
use super::credit::AckMode;
use super::ending;
use super::lifecycle::Phase;
use super::machine::{Machine, unsupported};
use super::work::{PurgeId, WorkQueue};
use crate::base::ids::{ConsumerAddr, ConsumerId, SessionAddr};
use crate::command::{
    Author, Command, DeleteConditions, Deleted, Got, QueueCounts, QueueReply, QueueRequest,
    ToSession, Unavailable,
};
use crate::store::MarkWait;

/// A `basic.get` that waits for a read or for the next turn.
#[derive(Clone, Copy)]
struct Get {
    session: SessionAddr,
    ack_mode: AckMode,
}

/// A session that has ended, and whose unacknowledged messages are not all back yet.
#[derive(Clone, Copy)]
struct EndedSession {
    session: SessionAddr,
    /// Whether the queue was ending when the session's consumers had been cancelled.
    found_queue_ending: bool,
}

/// A purge or a delete. Its outcome depends on which messages are dead letters, so it may have to
/// wait until that is known.
#[derive(Clone)]
struct Removal {
    session: SessionAddr,
    kind: RemovalKind,
}

#[derive(Clone)]
enum RemovalKind {
    Purge { requested_ms: u64 },
    Delete(DeleteConditions, Author),
}

impl RemovalKind {
    fn request(self) -> QueueRequest {
        match self {
            Self::Purge { .. } => QueueRequest::Purge,
            Self::Delete(conditions, author) => QueueRequest::Delete(conditions, author),
        }
    }
}

/// A purge that is answered when its messages have left the logs.
struct RunningPurge {
    id: PurgeId,
    session: SessionAddr,
    messages: u64,
}

/// A session that is to hear that the queue is gone. The session would then have the catalog remove
/// the queue, so it is told only when the dead letters have arrived, or the queue is retired and
/// they cannot move.
struct GoneNotice {
    session: SessionAddr,
    reply: QueueReply,
}

/// The waiting requests that most queues never have.
#[derive(Default)]
struct Parked {
    /// Requests that came while a delivery was waiting for its mark. They must see that delivery.
    behind_marks: VecDeque<(MarkWait, SessionAddr, QueueRequest)>,
    releases: VecDeque<EndedSession>,
    removals: Vec<Removal>,
    purges: VecDeque<RunningPurge>,
    gone_notices: Vec<GoneNotice>,
}

impl Parked {
    fn is_empty(&self) -> bool {
        let Self { behind_marks, releases, removals, purges, gone_notices } = self;
        behind_marks.is_empty()
            && releases.is_empty()
            && removals.is_empty()
            && purges.is_empty()
            && gone_notices.is_empty()
    }
}

#[derive(Default)]
pub(super) struct Requests {
    gets: VecDeque<Get>,
    parked: Option<Box<Parked>>,
}

impl Requests {
    pub(super) fn take(
        &mut self,
        session: SessionAddr,
        request: QueueRequest,
        machine: &mut Machine,
        common: &mut Common,
        cx: &mut Context,
    ) {
        use QueueRequest::{Cancel, Delete, Inspect, Purge};
        if let (Machine::Work(work), Inspect | Cancel(_) | Purge | Delete(..)) =
            (&*machine, &request)
            && let Some(mark) = work.awaited_mark()
            && common.lifecycle.is_open()
            && !cx.is_stopping
        {
            return self.parked().behind_marks.push_back((mark, session, request));
        }
        self.answer(session, request, machine, common, cx);
    }

    /// Answers the requests that no delivery is ahead of any more.
    #[inline]
    pub(super) fn continue_behind_marks(
        &mut self,
        machine: &mut Machine,
        common: &mut Common,
        cx: &mut Context,
    ) {
        while let Some(parked) = &mut self.parked
            && let Some((_, session, request)) =
                parked.behind_marks.pop_front_if(|it| cx.store.is_delivery_permitted(it.0))
        {
            self.answer(session, request, machine, common, cx);
        }
    }

    fn answer(
        &mut self,
        session: SessionAddr,
        request: QueueRequest,
        machine: &mut Machine,
        common: &mut Common,
        cx: &mut Context,
    ) {
        match request {
            QueueRequest::Echo => cx.outbox.reply(session, QueueReply::Echoed),
            QueueRequest::Sync => reply_after_sync(session, QueueReply::Synced, common, cx),
            QueueRequest::Cancel(id) => {
                self.cancel(session, &[id], machine, common, cx);
                let ended = common.lifecycle.is_ending().then_some(common.def.id);
                self.reply(session, QueueReply::Cancelled { ended }, common, cx);
            }
            QueueRequest::EndSession(consumers) => {
                self.gets.retain(|get| get.session != session);
                if let Some(parked) = &mut self.parked
                    && let Some(index) = parked.behind_marks.iter().position(|it| it.1 == session)
                {
                    let (.., earlier) = parked.behind_marks.remove(index).expect("it is there");
                    self.answer(session, earlier, machine, common, cx);
                }
                self.cancel(session, &consumers, machine, common, cx);
                let release =
                    EndedSession { session, found_queue_ending: common.lifecycle.is_ending() };
                match requeue_unacked(session, machine, common, cx) {
                    true => self.answer_release(release, common, cx),
                    false => self.parked().releases.push_back(release),
                }
            }
            QueueRequest::Delete(conditions, author) if !common.lifecycle.is_ending() => {
                let kind = RemovalKind::Delete(conditions, author);
                self.try_removal(Removal { session, kind }, machine, common, cx);
            }
            QueueRequest::Inspect if common.lifecycle.is_open() => {
                common.lifecycle.note_use(cx.now_ms);
                let (messages, consumers) =
                    (machine.length(common, cx.store), machine.consumer_count());
                cx.outbox
                    .reply(session, QueueReply::Inspected(Ok(QueueCounts { messages, consumers })));
            }
            QueueRequest::Subscribe(terms) if common.lifecycle.is_open() => {
                let added = machine.add_consumer(session, *terms, common, cx.store);
                cx.outbox
                    .reply(session, QueueReply::Subscribed(added.map_err(Unavailable::Refused)));
            }
            QueueRequest::Get { no_ack } if common.lifecycle.is_open() => match machine {
                Machine::Work(_) => {
                    common.lifecycle.note_use(cx.now_ms);
                    self.gets.push_back(Get { session, ack_mode: AckMode::from_no_ack(no_ack) });
                }
                _ => {
                    cx.outbox.reply(session, request.refusal(unsupported("basic.get", &common.def)))
                }
            },
            QueueRequest::Purge if common.lifecycle.is_open() => {
                let kind = RemovalKind::Purge { requested_ms: cx.now_ms };
                self.try_removal(Removal { session, kind }, machine, common, cx);
            }
            _ => self.answer_not_open(session, &request, common, cx),
        }
    }

    /// The sessions whose gets wait.
    pub(super) fn getters(&self) -> impl Iterator<Item = SessionAddr> {
        self.gets.iter().map(|get| get.session)
    }

    fn parked(&mut self) -> &mut Parked {
        self.parked.get_or_insert_default()
    }

    fn cancel(
        &mut self,
        session: SessionAddr,
        ids: &[ConsumerId],
        machine: &mut Machine,
        common: &mut Common,
        cx: &mut Context,
    ) {
        let removed =
            ids.iter().filter(|&&id| machine.remove_consumer(ConsumerAddr { session, id }));
        if removed.count() > 0 {
            self.note_consumer_left(machine, common, cx);
        }
    }

    pub(super) fn note_consumer_left(
        &mut self,
        machine: &mut Machine,
        common: &mut Common,
        cx: &mut Context,
    ) {
        if machine.consumer_count() == 0 {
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
        while let Some(&Get { session, ack_mode }) = self.gets.front()
            && let Ok(delivery) = work.get(session, ack_mode, common, cx)
        {
            self.gets.pop_front();
            let remaining = common.lanes.ready().count;
            cx.outbox.reply(
                session,
                QueueReply::Got(Ok(delivery.map(|delivery| Got { delivery, remaining }))),
            );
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
                parked.releases.pop_front_if(|it| requeue_unacked(it.session, machine, common, cx))
        {
            self.answer_release(release, common, cx);
        }
    }

    fn answer_release(&mut self, release: EndedSession, common: &Common, cx: &mut Context) {
        let ended = release.found_queue_ending.then_some(common.def.id);
        self.reply(release.session, QueueReply::SessionEnded { ended }, common, cx);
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
                false => self.answer_not_open(removal.session, &removal.kind.request(), common, cx),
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
        let session = removal.session;
        match (removal.kind.clone(), &mut *machine) {
            (RemovalKind::Purge { requested_ms }, Machine::Work(work)) => {
                if !work.dead_letter_overdue(requested_ms, common, cx) {
                    return self.parked().removals.push(removal);
                }
                let (id, messages) = work.purge(common, cx);
                self.parked().purges.push_back(RunningPurge { id, session, messages });
                self.answer_purges(work, common, cx);
            }
            (RemovalKind::Purge { .. }, _) => {
                cx.outbox.reply(
                    session,
                    QueueRequest::Purge.refusal(unsupported("queue.purge", &common.def)),
                );
            }
            (
                RemovalKind::Delete(DeleteConditions { if_empty: true, .. }, _),
                Machine::Work(work),
            ) if common.lifecycle.is_open() && work.is_emptiness_undecided(common) => {
                self.parked().removals.push(removal);
            }
            (RemovalKind::Delete(conditions, author), _) => {
                match ending::delete(session, conditions, author, machine, common, cx) {
                    Ok(messages) => {
                        self.follow_lifecycle(machine, common, cx);
                        self.reply(
                            session,
                            QueueReply::Deleted(Ok(Deleted { queue: common.def.id, messages })),
                            common,
                            cx,
                        );
                    }
                    Err(error) => cx.outbox.reply(session, QueueReply::Deleted(Err(error))),
                }
            }
        }
    }

    /// Answers the purges that have finished.
    #[inline]
    pub(super) fn answer_purges(&mut self, work: &WorkQueue, common: &Common, cx: &mut Context) {
        while let Some(parked) = &mut self.parked
            && let Some(RunningPurge { session, messages, .. }) =
                parked.purges.pop_front_if(|it| work.purges().has_finished(it.id))
        {
            reply_after_sync(session, QueueReply::Purged(Ok(messages)), common, cx);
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
        if common.lifecycle.is_gone() {
            self.send_gone_notices(cx);
        }
    }

    /// Answers every request, as the queue is gone and its logs with it.
    pub(super) fn answer_all(
        &mut self,
        machine: &mut Machine,
        common: &mut Common,
        cx: &mut Context,
    ) {
        self.refuse_waiting(common, cx);
        while let Some((_, session, request)) =
            self.parked.as_mut().and_then(|it| it.behind_marks.pop_front())
        {
            self.answer(session, request, machine, common, cx);
        }
        let Some(parked) = &mut self.parked else { return };
        for RunningPurge { session, messages, .. } in parked.purges.drain(..) {
            cx.outbox.reply(session, QueueReply::Purged(Ok(messages)));
        }
        for release in std::mem::take(&mut parked.releases) {
            self.answer_release(release, common, cx);
        }
        self.send_gone_notices(cx);
    }

    fn refuse_waiting(&mut self, common: &Common, cx: &mut Context) {
        for Get { session, ack_mode } in std::mem::take(&mut self.gets) {
            self.answer_not_open(
                session,
                &QueueRequest::Get { no_ack: ack_mode == AckMode::Automatic },
                common,
                cx,
            );
        }
        let removals = self.parked.as_mut().map(|it| std::mem::take(&mut it.removals));
        for Removal { session, kind } in removals.into_iter().flatten() {
            self.answer_not_open(session, &kind.request(), common, cx);
        }
    }

    fn send_gone_notices(&mut self, cx: &mut Context) {
        let notices = self.parked.iter_mut().flat_map(|it| it.gone_notices.drain(..));
        notices.for_each(|GoneNotice { session, reply }| cx.outbox.reply(session, reply));
    }

    fn answer_not_open(
        &mut self,
        session: SessionAddr,
        request: &QueueRequest,
        common: &Common,
        cx: &mut Context,
    ) {
        let reply = match common.lifecycle.phase() {
            Phase::Damaged(lane) => request.refusal(ending::damage_error(lane, common, cx)),
            _ => request.reply_without_queue(common.def.id),
        };
        self.reply(session, reply, common, cx);
    }

    /// Sends a reply, unless it must wait as a [`GoneNotice`].
    fn reply(
        &mut self,
        session: SessionAddr,
        reply: QueueReply,
        common: &Common,
        cx: &mut Context,
    ) {
        if reply.ended_queue().is_none() || common.lifecycle.is_gone() {
            return cx.outbox.reply(session, reply);
        }
        assert!(common.lifecycle.is_ending());
        self.parked().gone_notices.push(GoneNotice { session, reply });
    }

    pub(super) fn balances(&self, note: &mut impl FnMut(&'static str, i64)) {
        note("waiting gets", self.gets.len() as i64);
        let removals = self.parked.as_ref().map_or(0, |it| it.removals.len() + it.purges.len());
        note("waiting purges and deletes", removals as i64);
    }
}

/// Returns false if the turn ends before all that the session had is back.
fn requeue_unacked(
    session: SessionAddr,
    machine: &mut Machine,
    common: &mut Common,
    cx: &mut Context,
) -> bool {
    let Machine::Work(work) = machine else { return true };
    work.requeue_unacked(session, common, cx)
}

/// Answers once all that the queue has journalled so far is on disk.
fn reply_after_sync(session: SessionAddr, reply: QueueReply, common: &Common, cx: &mut Context) {
    if common.lanes.iter().any(|lane| lane.id().is_durable()) {
        let command = Command::Session(session, ToSession::QueueReply(reply));
        cx.after_sync.push_back((cx.store.request_sync(), session.connection.shard, command));
    } else {
        cx.outbox.reply(session, reply);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::command::{Outcome, ToQueue};
    use crate::queue::TurnBudget;
    use crate::queue::rig::{Rig, SESSION, dead_lettering};

    fn answers(rig: &mut Rig) -> Vec<QueueReply> {
        let commands = rig.take_commands().into_iter();
        commands
            .filter_map(|it| if let ToSession::QueueReply(it) = it { Some(it) } else { None })
            .collect()
    }

    fn ask(rig: &mut Rig, request: QueueRequest) -> Vec<QueueReply> {
        rig.handle(ToQueue::Request(SESSION, request));
        answers(rig)
    }

    #[test]
    fn a_get_is_told_how_many_messages_remain() {
        let rig = &mut Rig::new(|_| {});
        rig.publish("a b c");
        let got = ask(rig, QueueRequest::Get { no_ack: false });
        assert!(matches!(got[..], [QueueReply::Got(Ok(Some(Got { remaining: 2, .. })))]));
    }

    #[test]
    fn a_purge_takes_only_what_is_ready() {
        let rig = &mut Rig::new(|_| {});
        rig.publish("a b c");
        rig.consume(1, 1);
        assert!(matches!(ask(rig, QueueRequest::Purge)[..], [QueueReply::Purged(Ok(2))]));
        assert_eq!((rig.report().ready, rig.report().unacked), (0, 1));
    }

    #[test]
    fn a_purge_is_answered_only_in_the_turn_that_finishes_it() {
        let rig = &mut Rig::new(|_| {});
        rig.publish("a b");
        rig.with(|queue, cx| {
            cx.budget = TurnBudget::spent();
            queue.handle(ToQueue::Request(SESSION, QueueRequest::Purge), cx);
        });
        assert!(answers(rig).is_empty());
        rig.advance_to(0);
        assert!(matches!(answers(rig)[..], [QueueReply::Purged(Ok(2))]));
    }

    #[test]
    fn a_released_session_gives_back_its_messages() {
        let rig = &mut Rig::new(|_| {});
        rig.publish("a b");
        rig.consume(1, 0);
        assert!(matches!(
            ask(rig, QueueRequest::EndSession(vec![ConsumerId(1)]))[..],
            [QueueReply::SessionEnded { ended: None }]
        ));
        assert_eq!((rig.report().ready, rig.report().consumers), (2, 0));
    }

    #[test]
    fn a_delete_is_answered_when_the_dead_letters_have_arrived() {
        let rig = &mut Rig::new(|def| def.settings.dead_lettering = dead_lettering());
        rig.publish("a");
        rig.consume(1, 0);
        rig.settle_deliveries(Outcome::Reject);
        assert!(
            ask(
                rig,
                QueueRequest::Delete(DeleteConditions { if_unused: false, if_empty: false }, None)
            )
            .is_empty()
        );
        assert_eq!(rig.take_forwards(), "a");
        assert!(matches!(answers(rig)[..], [QueueReply::Deleted(Ok(_))]));
    }

    #[test]
    fn a_delete_if_empty_leaves_a_queue_with_messages() {
        let rig = &mut Rig::new(|_| {});
        rig.publish("a");
        let answers = ask(
            rig,
            QueueRequest::Delete(DeleteConditions { if_unused: false, if_empty: true }, None),
        );
        assert!(matches!(answers[..], [QueueReply::Deleted(Err(_))]));
        assert_eq!(rig.report().ready, 1);
    }
}
