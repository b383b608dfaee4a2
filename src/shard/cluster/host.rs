//! The far ends of the streams to one group, on the shard that runs its queues.
//!
//! Each stream has an **inlet**, with a shard id of its own. Sessions are known to the queues under
//! that id, so whatever a queue says to them comes back here, and queues know nothing of nodes.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use super::ledger::Ledger;
use super::post::Post;
use crate::base::ids::{ConsumerAddr, GroupId, IdMap, QueueId, ShardId};
use crate::base::limits::TURN_COMMANDS;
use crate::base::transit::{Export, LargeExport};
use crate::command::cluster::{
    Body, Claim, Claimed, Core, Imported, Input, Output, Process, Progress, Seniority, ToHost,
    ToOrigin,
};
use crate::command::{
    Command, DirectReplyAddr, QueueRequest, ReceiptId, ToQueue, ToSession, ToShard,
};
use crate::raft::Reign;
use crate::session::Context;
use crate::shard::queues::Queues;
use crate::topology::roster::Roster;

/// The ids of a shard's inlets. They are given out in a circle, so that a late command finds none.
#[derive(Default)]
pub(super) struct InletIds {
    groups: IdMap<ShardId, GroupId>,
    given: usize,
}

impl InletIds {
    fn give(&mut self, group: GroupId) -> ShardId {
        let ids = ShardId::INLETS
            .cycle()
            .skip(self.given % ShardId::INLETS.len())
            .take(ShardId::INLETS.len());
        let (skipped, id) = ids
            .map(ShardId)
            .enumerate()
            .find(|(_, id)| !self.groups.contains_key(id))
            .expect("limits on nodes and cores leave an id");
        self.given += skipped + 1;
        self.groups.insert(id, group);
        id
    }

    pub(super) fn group_of(&self, inlet: ShardId) -> Option<GroupId> {
        self.groups.get(&inlet).copied()
    }
}

struct Inlet {
    origin: Core,
    is_attached: bool,
    inputs: VecDeque<Input>,
    progress: Progress,
    outputs: Vec<Output>,
    consumed: Vec<QueueId>,
    /// One for each delivery that the origin has yet to find room for. See [`super::imports`].
    exports: VecDeque<Export>,
    large_exports: VecDeque<LargeExport>,
    /// Whether it has progress or outputs that have yet to be taken.
    has_news: bool,
}

/// What an inlet has done since it was last asked.
pub(super) struct Report {
    pub origin: Core,
    pub progress: Progress,
    pub outputs: Vec<Output>,
    /// See [`Input::Consuming`].
    pub consumed: Vec<QueueId>,
}

pub(super) struct Host {
    group: GroupId,
    reign: Reign,
    inlets: BTreeMap<ShardId, Inlet>,
    by_origin: BTreeMap<Core, ShardId>,
    /// Those that have inputs, in the order of their turns.
    turns: VecDeque<ShardId>,
    claims: Vec<Claim>,
    subscriptions: u64,
}

impl Host {
    pub(super) fn new(group: GroupId, reign: Reign) -> Self {
        let (inlets, by_origin, turns, claims, subscriptions) = Default::default();
        Self { group, reign, inlets, by_origin, turns, claims, subscriptions }
    }

    pub(super) fn reign(&self) -> Reign {
        self.reign
    }

    /// Invites each shard that has begun to serve, and ends the sessions of those that are gone.
    pub(super) fn follow_roster(
        &mut self,
        roster: &Roster,
        ledger: &Ledger,
        parts: &mut super::Parts,
    ) {
        let cores = BTreeSet::from_iter(Core::all_serving(roster));
        self.close_inlets(|origin| !cores.contains(&origin), parts);
        for origin in cores {
            self.by_origin.entry(origin).or_insert_with(|| {
                let (id, progress) = (parts.inlet_ids.give(self.group), ledger.progress_of(origin));
                parts.post.send(
                    origin,
                    self.group,
                    Body::ToOrigin(self.reign, ToOrigin::Invite(progress.clone())),
                );
                // The origin settles the exceptions when it is invited.
                let progress = Progress { position: progress.position, ..Progress::default() };
                // As news, every origin comes into the ledger.
                let ((is_attached, inputs, outputs, consumed, exports, large_exports), has_news) =
                    (Default::default(), true);
                self.inlets.insert(
                    id,
                    Inlet {
                        origin,
                        is_attached,
                        inputs,
                        progress,
                        outputs,
                        consumed,
                        exports,
                        large_exports,
                        has_news,
                    },
                );
                id
            });
        }
    }

    pub(super) fn close_inlets(
        &mut self,
        is_gone: impl Fn(Core) -> bool,
        parts: &mut super::Parts,
    ) {
        let gone = BTreeSet::from_iter(
            self.by_origin.extract_if(.., |&origin, _| is_gone(origin)).map(|(_, id)| id),
        );
        if !gone.is_empty() {
            self.inlets.retain(|id, _| !gone.contains(id));
            self.turns.retain(|id| !gone.contains(id));
            self.claims.retain(|it| !gone.contains(&it.session.connection.shard));
            parts.inlet_ids.groups.retain(|id, _| !gone.contains(id));
            parts.queues.end_sessions(|shard| gone.contains(&shard), parts.cx);
        }
    }

    pub(super) fn wind_down(&self, post: &mut Post) {
        for inlet in self.inlets.values() {
            post.send(inlet.origin, self.group, Body::ToOrigin(self.reign, ToOrigin::WindDown));
        }
    }

    /// Tells the origins that it is over.
    pub(super) fn resign(self, parts: &mut super::Parts) {
        for (id, inlet) in self.inlets {
            parts.inlet_ids.groups.remove(&id);
            parts.post.send(inlet.origin, self.group, Body::ToOrigin(self.reign, ToOrigin::Resign));
        }
    }

    /// The sender's clock is `lead_ms` behind this node's.
    pub(super) fn receive(&mut self, origin: Core, reign: Reign, message: ToHost, lead_ms: i64) {
        let Some(&id) = self.by_origin.get(&origin).filter(|_| reign == self.reign) else { return };
        let inlet = self.inlets.get_mut(&id).expect("an origin has an inlet");
        match message {
            ToHost::Attach(claims) => {
                inlet.is_attached = true;
                for mut claim in claims {
                    if let Claimed::Consumer(consumer) = &mut claim.claimed {
                        consumer.terms.arguments.offset.shift_time(lead_ms);
                    }
                    self.claims.push(Claim { session: claim.session.on(id), ..claim });
                }
            }
            ToHost::Inputs { mut inputs, collected } => {
                inlet.progress.exceptions = inlet.progress.exceptions.split_off(&collected);
                self.turns.extend(inlet.inputs.is_empty().then_some(id));
                for input in &mut inputs {
                    if let Input::Queue(_, ToQueue::Request(_, QueueRequest::Subscribe(terms))) =
                        input
                    {
                        terms.arguments.offset.shift_time(lead_ms);
                    }
                }
                inlet.inputs.extend(inputs);
            }
            ToHost::Imported(Imported { small_count, large_count }) => {
                inlet.exports.drain(..small_count.min(inlet.exports.len()));
                inlet.large_exports.drain(..large_count.min(inlet.large_exports.len()));
            }
        }
    }

    pub(super) fn has_all_claims(&self) -> bool {
        self.inlets.values().all(|it| it.is_attached)
    }

    /// Once every shard that serves has attached: what their sessions have, by queue.
    pub(super) fn take_claims(&mut self) -> Option<IdMap<QueueId, Vec<Claim>>> {
        self.has_all_claims().then(|| {
            let mut by_queue = IdMap::<_, Vec<_>>::default();
            self.claims
                .drain(..)
                .for_each(|claim| by_queue.entry(claim.queue).or_default().push(claim));
            by_queue
        })
    }

    pub(super) fn has_inputs(&self) -> bool {
        !self.turns.is_empty()
    }

    /// Has the queues handle as many inputs as a turn has time for, while there `is_room` for more.
    pub(super) fn work(
        &mut self,
        is_room: impl Fn(&Queues) -> bool,
        queues: &mut Queues,
        cx: &mut Context,
    ) {
        let mut spent = 0;
        while spent < TURN_COMMANDS
            && is_room(queues)
            && let Some(id) = self.turns.pop_front()
        {
            let inlet = self.inlets.get_mut(&id).expect("a turn goes with its inlet");
            let Some(input) = inlet.inputs.pop_front() else { continue };
            self.turns.extend((!inlet.inputs.is_empty()).then_some(id));
            (inlet.progress.position, inlet.has_news) = (inlet.progress.position + 1, true);
            spent += if let Input::Enqueue(enqueue) = &input { enqueue.queues.len() } else { 1 };
            if let Some((queue, consumer)) = inlet.handle(id, input, queues, cx)
                && let Some(offset) = queues.consumer_offset(queue, consumer)
            {
                self.subscriptions += 1;
                let seniority = Seniority(self.reign, self.subscriptions);
                inlet.outputs.push(Output::Subscribed { queue, consumer, seniority, offset });
            }
        }
    }

    /// Takes what a queue has said to a session or a publisher behind an inlet.
    pub(super) fn push_output(
        &mut self,
        id: ShardId,
        command: Command,
        own: Process,
        cx: &Context,
    ) {
        let inlet = self.inlets.get_mut(&id).expect("an id goes with its inlet");
        let output = match command {
            Command::Session(_, ToSession::Receipt(receipt))
            | Command::Shard(ToShard::Forwarded(receipt)) => {
                let number = receipt.id.0 as u64;
                match receipt.refusals.is_empty() {
                    true => inlet.progress.exceptions.remove(&number),
                    false => inlet.progress.exceptions.insert(number, Some(receipt.clone())),
                };
                Output::Receipt(receipt)
            }
            Command::Session(session, command) => match command.delivery().map(|it| &it.batch) {
                Some(batch) if cx.outbox.delivery_room.is_large(batch) => {
                    inlet
                        .large_exports
                        .push_back(LargeExport::new(cx.account.pool(), batch.frames().len()));
                    Output::Large(session, command)
                }
                Some(batch) if inlet.origin.process != own => {
                    inlet.exports.push_back(Export::new(cx.account.pool(), batch.frames().len()));
                    Output::Session(session, command)
                }
                _ => Output::Session(session, command),
            },
            Command::Shard(ToShard::PublishWindow { publisher, bytes }) => {
                Output::Window(publisher, bytes)
            }
            other => unreachable!("{other:?} is for no session"),
        };
        inlet.outputs.push(output);
        inlet.has_news = true;
    }

    pub(super) fn has_news(&self) -> bool {
        self.inlets.values().any(|it| it.has_news)
    }

    /// Whether a queue has taken a batch that it has yet to answer for. The next leader could only nack it.
    pub(super) fn owes_receipts(&self) -> bool {
        self.inlets.values().any(|it| it.progress.exceptions.values().any(Option::is_none))
    }

    pub(super) fn has_outputs(&self) -> bool {
        self.inlets.values().any(|it| !it.outputs.is_empty())
    }

    pub(super) fn take_reports(&mut self) -> Vec<Report> {
        let inlets = self
            .inlets
            .values_mut()
            .filter_map(|it| std::mem::take(&mut it.has_news).then_some(it));
        inlets
            .map(|it| Report {
                origin: it.origin,
                progress: it.progress.clone(),
                outputs: std::mem::take(&mut it.outputs),
                consumed: std::mem::take(&mut it.consumed),
            })
            .collect()
    }

    pub(super) fn origin_of(&self, inlet: ShardId) -> Option<Core> {
        self.inlets.get(&inlet).map(|it| it.origin)
    }

    pub(super) fn has_origin(&self, origin: Core) -> bool {
        self.by_origin.contains_key(&origin)
    }

    /// Sends the origins what the reports have for them.
    pub(super) fn release(&self, reports: Vec<Report>, post: &mut Post) {
        for Report { origin, progress, outputs, .. } in reports {
            let outputs = ToOrigin::Outputs { position: progress.position, outputs };
            post.send(origin, self.group, Body::ToOrigin(self.reign, outputs));
        }
    }
}

impl Inlet {
    /// Returns the consumer, if the input asks for one.
    fn handle(
        &mut self,
        id: ShardId,
        input: Input,
        queues: &mut Queues,
        cx: &mut Context,
    ) -> Option<(QueueId, ConsumerAddr)> {
        let own = cx.outbox.shard();
        match input {
            Input::Enqueue(mut enqueue) => {
                let number = self.progress.position;
                enqueue.publisher = enqueue.publisher.on(id);
                enqueue.receipt = enqueue.receipt.map(|_| ReceiptId(number as usize));
                self.progress.exceptions.extend(enqueue.receipt.map(|_| (number, None)));
                let entering = queues.begin_entering(&enqueue);
                queues.enter(&entering, &enqueue.queues, cx);
            }
            Input::Queue(queue, mut command) => {
                command.session_mut().into_iter().for_each(|session| *session = session.on(id));
                let consumer = match &command {
                    ToQueue::Request(session, QueueRequest::Subscribe(terms)) => {
                        Some(ConsumerAddr { session: *session, id: terms.id })
                    }
                    _ => None,
                };
                queues.handle_remote(queue, command, cx);
                return Some(queue).zip(consumer);
            }
            Input::DirectReply { to, batch, publisher } => {
                let to = DirectReplyAddr { session: to.session.on(own), ..to };
                cx.outbox.send(
                    own,
                    Command::Shard(ToShard::DirectReply { to, batch, publisher: publisher.on(id) }),
                );
            }
            Input::Consuming(queue) => self.consumed.push(queue),
            Input::FindRequester { requester: DirectReplyAddr { session, secret }, asker } => {
                cx.outbox.to_session(
                    session.on(own),
                    ToSession::FindRequester { secret, asker: asker.on(id) },
                )
            }
        }
        None
    }
}
