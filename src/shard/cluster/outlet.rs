//! The near end of a shard's stream to one group. All that its sessions and its forwarder say to the
//! group's queues leaves through here, and is kept until the group has committed it.
//!
//! Say inputs 1 to 9 have been sent, the leader has answered for 1 to 4, and then dies.
//!
//! 1. A new leader invites the outlet, and says that the log has the effects of 1 to 6.
//! 2. The outlet gives the receipts for 5 and 6 itself, as the log records which batches were refused.
//! 3. It attaches with its claims, asks again what is still unanswered, and sends 7 to 9 again.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use super::claims::Claims;
use super::debts::Debts;
use super::imports::Imports;
use super::post::Post;
use super::requests::{self, OpenRequests};
use crate::base::error::ErrorKind;
use crate::base::ids::{GroupId, QueueAddr, QueueId, SessionAddr, ShardId};
use crate::base::least;
use crate::base::limits::LEADERLESS_WAIT_MS;
use crate::base::memory::Pool;
use crate::base::ranges::Ranges;
use crate::base::transit::Ticket;
use crate::command::cluster::{Body, Core, Input, Output, Progress, ToHost, ToOrigin};
use crate::command::outbox::{Outbox, window_bytes};
use crate::command::{
    DeleteConditions, Enqueue, Publisher, QueueReply, QueueRequest, Receipt, ReceiptId, ToQueue,
    ToSession,
};
use crate::raft::Reign;
use crate::session::Context;
use crate::topology::Topology;
use crate::topology::roster::Roster;

struct Unhandled {
    input: Input,
    /// What it took of its publisher's window.
    window_bytes: usize,
    /// A large message is sent only with a ticket. It asks for one when it is next, and there is a leader.
    large_bytes: Option<usize>,
    ticket: Option<Ticket>,
}

impl Unhandled {
    /// For one that is sent again, and has no window any more.
    fn again(input: Input) -> Self {
        Self { input, window_bytes: 0, large_bytes: None, ticket: None }
    }

    fn is_cleared(&mut self, pool: &Arc<Pool>) -> bool {
        let Some(bytes) = self.large_bytes else { return true };
        self.ticket.get_or_insert_with(|| Ticket::request(pool, bytes)).is_granted()
    }
}

#[derive(Clone, Copy)]
enum State {
    Attached(Core),
    Leaderless {
        since_ms: u64,
    },
    /// Waiting longer is of no use to clients.
    Unavailable,
}

struct Invitation {
    host: Core,
    reign: Reign,
    progress: Progress,
}

pub(super) struct Outlet {
    group: GroupId,
    state: State,
    reign: Option<Reign>,
    /// It waits until the present host has resigned or is gone. That one's last outputs may be on
    /// their way, and without them its deliveries would come again as redelivered.
    invitation: Option<Invitation>,
    /// Each has its number. The others have not been sent to the present leader.
    sent: VecDeque<(u64, Unhandled)>,
    unsent: VecDeque<Unhandled>,
    last_number: u64,
    /// Batches that have been handled, until their receipts come.
    unreceipted: BTreeMap<u64, Enqueue>,
    requests: OpenRequests,
    claims: Claims,
    debts: Debts,
    imports: Imports,
    /// See [`ToOrigin::WindDown`]. What clients send meanwhile waits for the next leader.
    is_winding_down: bool,
    /// Whether it has ever waited for a leader in vain.
    has_given_up: bool,
}

/// Whose window an input takes, and how much of it.
fn window_of(input: &Input) -> Option<(Publisher, usize)> {
    match input {
        Input::Enqueue(it) => Some((it.publisher, window_bytes(&it.batch, it.queues.len()))),
        Input::DirectReply { batch, publisher, .. } => Some((*publisher, window_bytes(batch, 1))),
        Input::Queue(..) | Input::FindRequester { .. } | Input::Consuming(_) => None,
    }
}

/// Gives a publisher its receipt, if it wants one. `None` says that the outcome is unknown, which counts as refused.
fn give_receipt(enqueue: &Enqueue, receipt: Option<Receipt>, outbox: &mut Outbox) {
    let Some(id) = enqueue.receipt else { return };
    let receipt = receipt.unwrap_or_else(|| {
        let mut all = Ranges::default();
        all.insert(0..enqueue.batch.count().into());
        Receipt {
            refusals: enqueue.queues.iter().map(|&queue| (queue, all.clone())).collect(),
            ..Receipt::taken(id)
        }
    });
    outbox.send(outbox.shard(), enqueue.publisher.command(Receipt { id, ..receipt }));
}

/// Unavailable is not refused: a dead letter waits for its queue as long as that exists.
fn must_arrive(enqueue: &Enqueue, topology: &Topology) -> bool {
    matches!(enqueue.publisher, Publisher::Forwarder(..))
        && enqueue.queues.iter().any(|&id| topology.queue(id).is_some())
}

impl Outlet {
    pub(super) fn new(group: GroupId, now_ms: u64) -> Self {
        let (reign, sent, unsent, last_number, unreceipted, requests, claims, debts) =
            Default::default();
        let state = State::Leaderless { since_ms: now_ms };
        Self {
            group,
            state,
            reign,
            invitation: None,
            sent,
            unsent,
            last_number,
            unreceipted,
            requests,
            claims,
            debts,
            imports: Imports::default(),
            is_winding_down: false,
            has_given_up: false,
        }
    }

    pub(super) fn host(&self) -> Option<Core> {
        if let State::Attached(host) = self.state { Some(host) } else { None }
    }

    /// [`Outlet::flush`] must follow.
    pub(super) fn push(&mut self, mut input: Input) {
        let window_bytes = window_of(&input).map_or(0, |(_, bytes)| bytes);
        let mut large_bytes = None;
        if let Input::Enqueue(Enqueue { batch, .. }) | Input::DirectReply { batch, .. } = &mut input
        {
            large_bytes = batch.is_leased().then(|| batch.frames().len());
            *batch = batch.clone().into_unleased();
        }
        if let Some((session, is_end)) = requests::asker(&input) {
            self.requests.add(session, is_end);
        }
        self.unsent.push_back(Unhandled { input, window_bytes, large_bytes, ticket: None });
    }

    pub(super) fn flush(&mut self, post: &mut Post, cx: &mut Context) {
        if self.host().is_none()
            && let Some(Invitation { host, reign, progress }) = self.invitation.take()
        {
            self.catch_up(progress, &mut cx.outbox);
            (self.state, self.reign) = (State::Attached(host), Some(reign));
            post.send(
                host,
                self.group,
                Body::ToHost(reign, ToHost::Attach(self.claims.to_claims())),
            );
        }
        match (self.state, self.reign) {
            _ if self.unsent.is_empty() => {}
            (State::Attached(host), Some(reign)) => {
                let inputs = self.next_inputs(cx.account.pool());
                if inputs.is_empty() {
                    return;
                }
                let oldest =
                    self.unreceipted.keys().chain(self.sent.front().map(|it| &it.0)).next();
                let collected = oldest.copied().unwrap_or(self.last_number + 1);
                for unhandled in self.unsent.drain(..inputs.len()) {
                    self.last_number += 1;
                    self.sent.push_back((self.last_number, unhandled));
                }
                post.send(
                    host,
                    self.group,
                    Body::ToHost(reign, ToHost::Inputs { inputs, collected }),
                );
            }
            (State::Unavailable, _) => self.refuse_waiting(cx),
            _ => {}
        }
    }

    /// Copies of the first of `unsent`, as far as those may go now.
    fn next_inputs(&mut self, pool: &Arc<Pool>) -> Vec<Input> {
        let must_wait = |it: &Unhandled| {
            self.is_winding_down
                && !matches!(window_of(&it.input), Some((Publisher::Forwarder(..), _)))
        };
        if self.is_winding_down {
            self.unsent.make_contiguous().sort_by_key(must_wait);
        }
        let next = self.unsent.iter_mut().take_while(|it| !must_wait(it));
        next.map_while(|it| it.is_cleared(pool).then(|| it.input.clone())).collect()
    }

    /// Comes before [`Outlet::receive`]. For the node's own packets there is no `untold_max_bytes`,
    /// as its small deliveries are counted already. See [`Imports::add_small`].
    pub(super) fn import(
        &mut self,
        from: Core,
        reign: Reign,
        message: &mut ToOrigin,
        untold_max_bytes: Option<usize>,
        pool: &Arc<Pool>,
    ) {
        let ToOrigin::Outputs { outputs, .. } = message else { return };
        if !self.is_from_host(from, reign) {
            return;
        }
        for output in outputs {
            match output {
                Output::Large(_, command) => command
                    .delivery_mut()
                    .into_iter()
                    .for_each(|it| self.imports.add_large(&mut it.batch, pool)),
                Output::Session(_, command) => command
                    .delivery()
                    .zip(untold_max_bytes)
                    .into_iter()
                    .for_each(|(it, bytes)| self.imports.add_small(&it.batch, bytes)),
                _ => {}
            }
        }
    }

    fn is_from_host(&self, from: Core, reign: Reign) -> bool {
        self.host() == Some(from) && self.reign == Some(reign)
    }

    pub(super) fn report_imports(&mut self, is_tick: bool, post: &mut Post, pool: &Arc<Pool>) {
        if is_tick {
            self.imports.tick();
        }
        if let Some(imported) = self.imports.take_due(pool)
            && let Some((host, reign)) = self.host().zip(self.reign)
        {
            post.send(host, self.group, Body::ToHost(reign, ToHost::Imported(imported)));
        }
    }

    /// Nothing wakes the shard when another frees a ticket or some room.
    pub(super) fn deadline_ms(&self, pool: &Pool, now_ms: u64) -> Option<u64> {
        let ticket = self.unsent.front().and_then(|it| it.ticket.as_ref());
        let ticket_ms = ticket.map(|it| if it.is_granted() { 0 } else { now_ms + 1 });
        least(ticket_ms, self.imports.deadline_ms(pool, now_ms))
    }

    /// Ends what it has only for the sake of a leader.
    fn detach(&mut self, state: State) {
        (self.state, self.imports, self.is_winding_down) = (state, Imports::default(), false);
        self.sent
            .iter_mut()
            .map(|it| &mut it.1)
            .chain(&mut self.unsent)
            .for_each(|it| it.ticket = None);
    }

    pub(super) fn receive(
        &mut self,
        from: Core,
        reign: Reign,
        message: ToOrigin,
        lead_ms: i64,
        post: &mut Post,
        cx: &mut Context,
    ) {
        let is_from_host = self.is_from_host(from, reign);
        let invited = self.invitation.as_ref().map(|it| it.reign);
        match message {
            ToOrigin::Invite(progress) if Some(reign) > invited.or(self.reign) => {
                self.invitation = Some(Invitation { host: from, reign, progress });
                self.flush(post, cx);
            }
            ToOrigin::Outputs { position, outputs } if is_from_host => {
                self.note_handled(position);
                outputs.into_iter().for_each(|output| self.pass_on(output, lead_ms, cx));
                self.claims.end_outputs();
            }
            ToOrigin::WindDown if is_from_host => {
                self.is_winding_down = true;
                self.unsent.iter_mut().for_each(|it| it.ticket = None);
            }
            ToOrigin::Resign if is_from_host => self.lose_leader(cx.now_ms),
            ToOrigin::Resign if Some(reign) == invited => self.invitation = None,
            _ => {}
        }
    }

    fn note_handled(&mut self, position: u64) {
        while let Some((number, Unhandled { input, window_bytes, .. })) =
            self.sent.pop_front_if(|it| it.0 <= position)
        {
            if let Some((publisher, expected_bytes)) = window_of(&input) {
                self.debts.add_window(publisher, window_bytes, expected_bytes);
            }
            if let Input::Queue(queue, command) = &input {
                self.claims.note_handled(*queue, command);
            }
            match input {
                Input::Enqueue(enqueue) if enqueue.receipt.is_some() => {
                    _ = self.unreceipted.insert(number, enqueue)
                }
                Input::Queue(_, ToQueue::Credit { consumer, reserved: reserved @ 1.., .. }) => {
                    self.debts.add_credit(consumer.session, reserved)
                }
                input if requests::asker(&input).is_some() => self.requests.note_handled(input),
                _ => {}
            }
        }
    }

    fn pass_on(&mut self, output: Output, lead_ms: i64, cx: &mut Context) {
        let (own, outbox) = (cx.outbox.shard(), &mut cx.outbox);
        match output {
            Output::Session(session, command) | Output::Large(session, command) => {
                self.tell_session(session.on(own), command, outbox)
            }
            Output::Receipt(receipt) => {
                if let Some(enqueue) = self.unreceipted.remove(&(receipt.id.0 as u64)) {
                    give_receipt(&enqueue, Some(receipt), outbox);
                }
            }
            Output::Window(publisher, bytes) => {
                self.debts.return_window(publisher.on(own), bytes, outbox)
            }
            Output::Subscribed { queue, mut consumer, seniority, mut offset } => {
                consumer.session = consumer.session.on(own);
                offset.shift_time(lead_ms);
                self.claims.note_subscribed(consumer, seniority, offset);
                if cx
                    .routing
                    .topology
                    .queue(queue)
                    .is_some_and(|it| it.auto_delete && it.is_replicated())
                {
                    self.push(Input::Consuming(queue));
                }
            }
        }
    }

    fn tell_session(&mut self, session: SessionAddr, mut command: ToSession, outbox: &mut Outbox) {
        let consumer = if let ToSession::Deliver(id, _) = command { Some(id) } else { None };
        if let Some(delivery) = command.delivery_mut() {
            delivery.queue = QueueAddr::new(ShardId::of_group(self.group), delivery.queue.id());
            self.claims.note_delivery(session, consumer, delivery);
        }
        match command {
            ToSession::Cancelled(id) => self.claims.remove_consumer(session, id),
            ToSession::Removing(messages) => {
                return self.requests.note_removing(session, messages);
            }
            ToSession::CreditUsed(reserved) => self.debts.note_credit_used(session, reserved),
            _ => {}
        }
        if let ToSession::QueueReply(_) | ToSession::RequesterFound(_) = command {
            let (is_new, answered) = self.requests.note_reply(session, &mut command);
            for request in &answered {
                if let Input::Queue(queue, command) = request {
                    self.claims.note_answered(*queue, command);
                }
            }
            if !is_new {
                return;
            }
        }
        outbox.to_session(session, command);
    }

    /// Accounts for all that earlier leaders have committed, and lines up the rest to be sent again.
    fn catch_up(&mut self, Progress { position, mut exceptions }: Progress, outbox: &mut Outbox) {
        self.note_handled(position);
        self.claims.end_outputs();
        for (number, enqueue) in std::mem::take(&mut self.unreceipted) {
            give_receipt(
                &enqueue,
                exceptions.remove(&number).unwrap_or(Some(Receipt::taken(ReceiptId(0)))),
                outbox,
            );
        }
        self.debts.pay_all(outbox);
        let mut again = VecDeque::from_iter(self.sent.drain(..).map(|(_, it)| it));
        again.append(&mut self.unsent);
        (self.unsent, self.last_number) = (again, position);
        self.ask_again();
    }

    fn ask_again(&mut self) {
        for input in self.requests.take_handled().into_iter().rev() {
            self.unsent.push_front(Unhandled::again(input));
        }
    }

    /// Forgets an invitation from a process that is gone.
    pub(super) fn follow_roster(&mut self, roster: &Roster) {
        self.invitation.take_if(|it| !it.host.process.serves_in(roster));
    }

    /// A replicated group has lost its leader.
    pub(super) fn lose_leader(&mut self, now_ms: u64) {
        self.detach(State::Leaderless { since_ms: now_ms });
    }

    /// The node of a core's own queues is gone, and with it all that they knew of sessions.
    pub(super) fn lose_core(&mut self, cx: &mut Context) {
        self.detach(State::Unavailable);
        self.reign = None;
        let unreceipted = std::mem::take(&mut self.unreceipted).into_values();
        let (again, unknown): (Vec<_>, _) =
            unreceipted.partition(|it| must_arrive(it, &cx.routing.topology));
        unknown.iter().for_each(|enqueue| give_receipt(enqueue, None, &mut cx.outbox));
        self.catch_up(Progress::default(), &mut cx.outbox);
        for enqueue in again.into_iter().rev() {
            self.unsent.push_front(Unhandled::again(Input::Enqueue(enqueue)));
        }
        self.refuse_waiting(cx);
        for consumer in std::mem::take(&mut self.claims).into_consumers() {
            cx.outbox.to_session(consumer.session, ToSession::Cancelled(consumer.id));
        }
    }

    pub(super) fn tick(&mut self, cx: &mut Context) {
        match self.state {
            State::Leaderless { since_ms } if cx.now_ms < since_ms + LEADERLESS_WAIT_MS => {}
            State::Leaderless { .. } | State::Unavailable => {
                (self.state, self.has_given_up) = (State::Unavailable, true);
                let unknown =
                    self.unreceipted.extract_if(.., |_, it| !must_arrive(it, &cx.routing.topology));
                unknown.for_each(|(_, enqueue)| give_receipt(&enqueue, None, &mut cx.outbox));
                self.debts.pay_all(&mut cx.outbox);
                self.ask_again();
                self.refuse_waiting(cx);
            }
            State::Attached(_) => {}
        }
    }

    /// Answers what clients wait for. The rest stays for the next leader.
    fn refuse_waiting(&mut self, cx: &mut Context) {
        for (number, unhandled) in std::mem::take(&mut self.sent) {
            let kept = self.refuse(unhandled, cx);
            self.sent.extend(kept.map(|it| (number, it)));
        }
        for unhandled in std::mem::take(&mut self.unsent) {
            let kept = self.refuse(unhandled, cx);
            self.unsent.extend(kept);
        }
    }

    fn refuse(&mut self, unhandled: Unhandled, cx: &mut Context) -> Option<Unhandled> {
        // A core's next process knows nothing of the sessions, and neither does a group's first leader.
        let has_sessions = self.reign.is_some();
        let reply = match &unhandled.input {
            Input::Enqueue(enqueue) if must_arrive(enqueue, &cx.routing.topology) => {
                return Some(unhandled);
            }
            Input::Enqueue(enqueue) => {
                give_receipt(enqueue, None, &mut cx.outbox);
                None
            }
            Input::DirectReply { .. } => None,
            Input::FindRequester { asker, .. } => Some((*asker, ToSession::RequesterFound(false))),
            Input::Queue(_, ToQueue::Request(_, QueueRequest::Sync)) if has_sessions => {
                return Some(unhandled);
            }
            Input::Queue(queue, ToQueue::Request(session, request)) => Some((
                *session,
                ToSession::QueueReply(reply_if_unavailable(request, *queue, &cx.routing.topology)),
            )),
            &Input::Queue(_, ToQueue::Credit { consumer, reserved, .. }) => {
                cx.outbox.to_session(consumer.session, ToSession::CreditUsed(reserved));
                None
            }
            Input::Queue(..) | Input::Consuming(_) => return has_sessions.then_some(unhandled),
        };
        if let Some((publisher, _)) = window_of(&unhandled.input) {
            cx.outbox.return_window(publisher, unhandled.window_bytes);
        }
        let (session, reply) = reply?;
        self.requests.note_handled(unhandled.input);
        self.tell_session(session, reply, &mut cx.outbox);
        None
    }

    pub(super) fn has_given_up(&self) -> bool {
        self.has_given_up
    }

    /// How much it still keeps.
    pub(super) fn len(&self) -> usize {
        self.sent.len()
            + self.unsent.len()
            + self.unreceipted.len()
            + self.requests.len()
            + self.debts.len()
            + self.imports.len()
    }
}

/// An unconditional delete needs only the catalog, which the session asks next.
fn reply_if_unavailable(request: &QueueRequest, queue: QueueId, topology: &Topology) -> QueueReply {
    match (request, topology.queue(queue)) {
        (QueueRequest::Cancel(_), _) => QueueReply::Cancelled { ended: None },
        (
            QueueRequest::EndSession(_)
            | QueueRequest::Sync
            | QueueRequest::Echo
            | QueueRequest::Delete(DeleteConditions { if_unused: false, if_empty: false }, _),
            _,
        )
        | (_, None) => request.reply_without_queue(queue),
        (_, Some(def)) => request.refusal(ErrorKind::NotFound.because(format_args!(
            "{} is unavailable, as the nodes that have it are down or inaccessible",
            def.resource()
        ))),
    }
}
