//! One node's requests to the catalog's leader. Each has a number, and is kept and sent to every new
//! leader until the log has its answer. The log counts the answers, so none is carried out twice.

use std::collections::VecDeque;
use std::sync::Arc;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::local::LocalView;
use super::nodes;
use crate::base::encoding::encode;
use crate::base::ids::{ConnectionAddr, Name, QueueId, SessionAddr, ShardId};
use crate::catalog::definitions::Definitions;
use crate::catalog::reply::Reply;
use crate::catalog::{delete, edit, request};
use crate::command::cluster::{CatalogPacket, NodeEdit};
use crate::command::{
    Author, CatalogReply, CatalogRequest, Edit, EditRefusal, Responder, ToCatalog,
};
use crate::topology::roster::Roster;

/// A command about definitions, with addresses that hold on every node.
#[derive(Serialize, Deserialize)]
pub(super) enum Request {
    /// With the shard and the owner of a queue that it declares, which a definition is stored without.
    Client(CatalogRequest, ShardId, Option<ConnectionAddr>),
    DeleteExclusive(ConnectionAddr),
    RetireQueue {
        id: QueueId,
        at_ms: u64,
        author: Author,
    },
    QueueDrained(QueueId, Author),
    Edit(Vec<Edit>),
    EditNodes(NodeEdit),
}

#[derive(Serialize, Deserialize)]
pub(super) enum Answer {
    Client(CatalogReply),
    ExclusiveLeft(Vec<QueueId>),
    Edited(Result<(), EditRefusal>),
    Done,
}

pub(super) enum Asker {
    Session(SessionAddr),
    Connection(ConnectionAddr),
    Operator(Responder<Result<(), EditRefusal>>),
    Nobody,
}

impl Request {
    /// `None` unless the command is about definitions.
    pub(super) fn of(command: ToCatalog, view: &LocalView) -> Option<(Self, Asker)> {
        Some(match command {
            ToCatalog::Request(session, mut request) => {
                let (mut shard, mut owner) = Default::default();
                match &mut request {
                    CatalogRequest::DeclareQueue { def, .. } => {
                        (shard, owner) =
                            (view.public(def.shard), def.owner.map(|it| view.public_connection(it)))
                    }
                    CatalogRequest::Bind(binding) | CatalogRequest::Unbind(binding) => {
                        binding.connection = view.public_connection(binding.connection)
                    }
                    _ => {}
                }
                (Self::Client(request, shard, owner), session.map_or(Asker::Nobody, Asker::Session))
            }
            ToCatalog::DeleteExclusive(connection) => (
                Self::DeleteExclusive(view.public_connection(connection)),
                Asker::Connection(connection),
            ),
            ToCatalog::RetireQueue { id, at_ms, author } => {
                (Self::RetireQueue { id, at_ms, author }, Asker::Nobody)
            }
            ToCatalog::QueueDrained(id, author) => (Self::QueueDrained(id, author), Asker::Nobody),
            ToCatalog::Edit(edits, responder) => (Self::Edit(edits), Asker::Operator(responder)),
            ToCatalog::EditNodes(edit, responder) => {
                (Self::EditNodes(edit), Asker::Operator(responder))
            }
            _ => return None,
        })
    }

    pub(super) fn author(&self) -> Option<&Name> {
        match self {
            Self::Client(request, ..) => request.author(),
            Self::RetireQueue { author, .. } | Self::QueueDrained(_, author) => author.as_ref(),
            _ => None,
        }
    }

    pub(super) fn execute(
        &mut self,
        definitions: &mut Definitions,
        roster: &mut Arc<Roster>,
    ) -> Answer {
        match *self {
            Self::Client(ref mut request, shard, owner) => {
                if let CatalogRequest::DeclareQueue { def, .. } = request {
                    (def.shard, def.owner) = (shard, owner);
                }
                return Answer::Client(request::execute(definitions, request));
            }
            Self::DeleteExclusive(owner) => {
                return Answer::ExclusiveLeft(delete::exclusive_queues(definitions, owner));
            }
            Self::Edit(ref edits) => return Answer::Edited(edit::apply(definitions, edits)),
            Self::EditNodes(ref edit) => {
                return Answer::Edited(
                    nodes::edit(roster, edit)
                        .map_err(|cause| EditRefusal { index: Some(0), cause }),
                );
            }
            Self::RetireQueue { id, at_ms, .. } => delete::retire_queue(definitions, id, at_ms),
            Self::QueueDrained(id, _) => delete::queue(definitions, id),
        }
        Answer::Done
    }

    /// The answer to a client, if the request changes nothing. Most declarations do not.
    pub(super) fn try_without_change(&mut self, definitions: &mut Definitions) -> Option<Answer> {
        let Self::Client(..) = self else { return None };
        let start = definitions.savepoint();
        definitions.homes_mut().offer(Vec::new(), Vec::new());
        let answer = self.execute(definitions, &mut Arc::default());
        definitions.roll_back(start).is_empty().then_some(answer)
    }
}

impl Asker {
    pub(super) fn reply(self, answer: Answer, view: &LocalView) -> Option<Reply> {
        Some(match (self, answer) {
            (Self::Session(session), Answer::Client(mut reply)) => {
                if let CatalogReply::QueueDeclared(Ok(declared)) = &mut reply {
                    declared.queue = view.local_queue(declared.queue);
                }
                Reply::to_session(session, reply)
            }
            (Self::Connection(connection), Answer::ExclusiveLeft(left)) => {
                Reply::exclusive_deleted(connection, left)
            }
            (Self::Operator(responder), Answer::Edited(outcome)) => {
                Reply::to_operator(responder, outcome)
            }
            _ => return None,
        })
    }
}

#[derive(Default)]
pub(super) struct OpenRequests {
    /// How many have been answered before these.
    position: u64,
    open: VecDeque<(Bytes, Asker)>,
    /// How many of these the present leader has been sent.
    sent: usize,
}

impl OpenRequests {
    pub(super) fn push(&mut self, request: &Request, asker: Asker) {
        self.open.push_back((encode(request), asker));
    }

    pub(super) fn take_unsent(&mut self) -> impl Iterator<Item = CatalogPacket> {
        let sent = std::mem::replace(&mut self.sent, self.open.len());
        let numbered = (self.position + 1 + sent as u64..).zip(self.open.range(sent..));
        numbered.map(|(number, (request, _))| CatalogPacket::Request {
            number,
            request: request.clone(),
        })
    }

    pub(super) fn send_again(&mut self) {
        self.sent = 0;
    }

    /// Who has asked for the answer that the log has next for this process.
    pub(super) fn take_answered(&mut self) -> Asker {
        (self.position, self.sent) = (self.position + 1, self.sent.saturating_sub(1));
        self.open.pop_front().expect("only what was asked is answered").1
    }

    /// A snapshot has taken the place of the answers up to `position`. Their requests are made
    /// again, which is harmless, as their askers have not acted on any answer.
    pub(super) fn skip_to(&mut self, position: u64) {
        let skipped = position.saturating_sub(self.position) as usize;
        self.open.rotate_left(skipped);
        (self.position, self.sent) = (self.position.max(position), 0);
    }
}
