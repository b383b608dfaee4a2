//! Questions and answers between the admin threads of nodes.
//!
//! Either may be lost, so nothing is kept for a node that does not listen, and each wait has an end.

use std::sync::{Arc, Mutex, MutexGuard};

use axum::http::StatusCode;
use bytes::Bytes;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;
use tokio::task::JoinSet;
use tokio::time::timeout;

use super::questions::Question;
use super::view::Node;
use crate::admin::broker::Broker;
use crate::admin::failure::Failure;
use crate::base::encoding::{decode, encode};
use crate::base::ids::{IdMap, NodeId};
use crate::runtime::AdminLink;

/// What was asked for, encoded, or else the status and the reason of a refusal.
type Answer = Result<Bytes, (u16, String)>;

#[derive(Serialize, Deserialize)]
enum Message {
    Question(u64, Question),
    Answer(u64, Answer),
}

/// A question that another node waits to have answered.
pub(super) struct Asker {
    node: NodeId,
    id: u64,
}

pub(in crate::admin) struct Peers {
    link: Arc<AdminLink>,
    /// By their ids, which are random, so that a late answer to an earlier process finds none.
    open: Mutex<IdMap<u64, oneshot::Sender<Answer>>>,
}

/// Forgets a question when its request ends, however that happens.
struct Open<'a>(&'a Peers, u64);

impl Drop for Open<'_> {
    fn drop(&mut self) {
        self.0.open().remove(&self.1);
    }
}

impl Peers {
    pub(in crate::admin) fn new(link: Arc<AdminLink>) -> Self {
        Self { link, open: Mutex::default() }
    }

    fn open(&self) -> MutexGuard<'_, IdMap<u64, oneshot::Sender<Answer>>> {
        self.open.lock().expect("a panic aborts")
    }

    /// `T` is what the question's variant says.
    pub(in crate::admin) async fn ask<T: DeserializeOwned>(
        &self,
        node: &Node,
        question: Question,
    ) -> Result<T, Failure> {
        let fault = |what| Failure::unavailable(format_args!("the node {} {what}", node.name));
        node.running.ok_or_else(|| fault("is not running"))?;
        let ((sender, answer), open) = (oneshot::channel(), Open(self, fastrand::u64(..)));
        self.open().insert(open.1, sender);
        let patience = question.patience();
        self.link.send(node.id, encode(&Message::Question(open.1, question)));
        let answer = timeout(patience, answer).await.ok().and_then(Result::ok);
        match answer.ok_or_else(|| fault("did not answer in time"))? {
            Ok(bytes) => decode(&bytes).map_err(|_| fault("gave an answer that cannot be read")),
            Err((status, reason)) => {
                Err(Failure::new(StatusCode::from_u16(status).unwrap_or_default(), reason))
            }
        }
    }

    /// Meanwhile it hands each answer to whoever waits for it. `None` once the links have closed.
    pub(super) async fn next_question(&self) -> Option<(Asker, Question)> {
        loop {
            let (node, bytes) = self.link.receive().await?;
            match decode(&bytes) {
                Ok(Message::Question(id, question)) => return Some((Asker { node, id }, question)),
                Ok(Message::Answer(id, answer)) => {
                    _ = self.open().remove(&id).map(|waiter| waiter.send(answer))
                }
                Err(error) => tracing::debug!("cannot read what the node {node} asks: {error}"),
            }
        }
    }

    pub(super) fn answer(&self, Asker { node, id }: Asker, outcome: Result<Bytes, Failure>) {
        let answer = outcome.map_err(|it| (it.status.as_u16(), it.reason));
        self.link.send(node, encode(&Message::Answer(id, answer)));
    }
}

/// Asks all other nodes that run, at once. Those that give no answer are left out.
pub(in crate::admin) async fn ask_each<T: DeserializeOwned + Send + 'static>(
    broker: &Arc<Broker>,
    question: impl Fn() -> Question,
) -> IdMap<NodeId, T> {
    let (view, mut asked) = (broker.view(), JoinSet::new());
    for id in view.running_peers().map(|it| it.id) {
        let (broker, question) = (broker.clone(), question());
        asked.spawn(async move { Some((id, broker.ask_node(id, question).await.ok()?)) });
    }
    asked.join_all().await.into_iter().flatten().collect()
}
