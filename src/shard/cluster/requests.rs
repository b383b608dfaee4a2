//! The requests of a shard's sessions that a group has yet to answer.
//!
//! A session has one request at a time, but that may go to many queues, whose replies are all
//! alike. So a new leader is asked for all that the old one had handled, and as many of its replies are
//! dropped as the session has had. Asking twice is harmless: the session cannot have acted on a reply.

use std::collections::BTreeMap;

use crate::base::ids::SessionAddr;
use crate::command::cluster::Input;
use crate::command::{Deleted, QueueReply, QueueRequest, ToQueue, ToSession};

#[derive(Default)]
struct Open {
    /// Whether it is the session's end, which takes the place of any earlier request.
    is_end: bool,
    handled: Vec<Input>,
    unhandled: usize,
    /// How many replies have come from the present leader, and how many the session has had.
    received: usize,
    passed: usize,
    /// The most messages that any leader has counted for a purge or a delete.
    removed: u64,
}

#[derive(Default)]
pub(super) struct OpenRequests(BTreeMap<SessionAddr, Open>);

/// Who asks, and whether that is its end. `None` if it is no request.
pub(super) fn asker(input: &Input) -> Option<(SessionAddr, bool)> {
    match input {
        Input::Queue(_, ToQueue::Request(session, request)) => {
            Some((*session, matches!(request, QueueRequest::EndSession(_))))
        }
        Input::FindRequester { asker, .. } => Some((*asker, false)),
        _ => None,
    }
}

impl OpenRequests {
    pub(super) fn add(&mut self, session: SessionAddr, is_end: bool) {
        let open = self.0.entry(session).or_default();
        if is_end && !open.is_end {
            *open = Open { is_end, ..Open::default() };
        }
        open.unhandled += 1;
    }

    pub(super) fn note_handled(&mut self, request: Input) {
        let (session, is_end) = asker(&request).expect("it is a request");
        if let Some(open) = self.0.get_mut(&session).filter(|it| it.is_end == is_end) {
            open.unhandled -= 1;
            open.handled.push(request);
        }
    }

    pub(super) fn note_removing(&mut self, session: SessionAddr, messages: u64) {
        if let Some(open) = self.0.get_mut(&session) {
            open.removed = open.removed.max(messages);
        }
    }

    /// Returns whether the session is to have the reply, and its requests if all are now answered.
    pub(super) fn note_reply(
        &mut self,
        session: SessionAddr,
        reply: &mut ToSession,
    ) -> (bool, Vec<Input>) {
        let is_end = matches!(reply, ToSession::QueueReply(QueueReply::SessionEnded { .. }));
        let Some(open) = self.0.get_mut(&session).filter(|it| it.is_end == is_end) else {
            return (true, Vec::new());
        };
        if let ToSession::QueueReply(
            QueueReply::Purged(Ok(messages)) | QueueReply::Deleted(Ok(Deleted { messages, .. })),
        ) = reply
        {
            *messages = open.removed.max(*messages);
        }
        open.received += 1;
        let is_new = open.received > open.passed;
        open.passed = open.passed.max(open.received);
        let is_complete = open.received == open.handled.len() && open.unhandled == 0;
        let answered = is_complete.then(|| self.0.remove(&session)).flatten();
        (is_new, answered.map_or(Vec::new(), |it| it.handled))
    }

    /// The leader has gone. Returns the requests that it had handled, which must be sent again.
    pub(super) fn take_handled(&mut self) -> Vec<Input> {
        let take = |open: &mut Open| {
            (open.unhandled, open.received) = (open.unhandled + open.handled.len(), 0);
            std::mem::take(&mut open.handled)
        };
        self.0.values_mut().flat_map(take).collect()
    }

    pub(super) fn len(&self) -> usize {
        self.0.len()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::ids::{ConnectionAddr, QueueId};

    #[test]
    fn a_session_gets_one_reply_from_each_queue_although_the_leader_changes_between_them() {
        let (mut open, session) = (OpenRequests::default(), ConnectionAddr::OPERATOR.socket());
        let mut reply = ToSession::QueueReply(QueueReply::Synced);
        for queue in 0..3 {
            open.add(session, false);
            open.note_handled(Input::Queue(
                QueueId(queue),
                ToQueue::Request(session, QueueRequest::Sync),
            ));
        }
        assert!(open.note_reply(session, &mut reply).0);
        open.take_handled().into_iter().for_each(|request| open.note_handled(request));
        let outcomes = [(); 3]
            .map(|()| open.note_reply(session, &mut reply))
            .map(|(is_new, done)| (is_new, done.len()));
        assert_eq!((outcomes, open.len()), ([(false, 0), (true, 0), (true, 3)], 0));
    }

    #[test]
    fn a_purge_that_a_new_leader_answers_has_the_count_of_the_one_that_began_it() {
        let (mut open, session) = (OpenRequests::default(), ConnectionAddr::OPERATOR.socket());
        open.add(session, false);
        open.note_handled(Input::Queue(QueueId(1), ToQueue::Request(session, QueueRequest::Purge)));
        open.note_removing(session, 14);
        open.take_handled().into_iter().for_each(|request| open.note_handled(request));
        open.note_removing(session, 3);
        let mut reply = ToSession::QueueReply(QueueReply::Purged(Ok(3)));
        open.note_reply(session, &mut reply);
        assert!(matches!(reply, ToSession::QueueReply(QueueReply::Purged(Ok(14)))));
    }
}
