//! The one request that a session may be waiting on, and what its replies mean.

use super::consuming::Consuming;
use super::declarations;
use super::sliced::SlicedWork;
use super::{Client, Context, Reply};
use crate::base::error::Error;
use crate::base::ids::{ConsumerId, Name, QueueAddr, SessionAddr};
use crate::command::{
    CatalogReply, CatalogRequest, DeclaredQueue, Got, QueueCounts, QueueReply, QueueRequest,
    ToCatalog, ToQueue, Unavailable,
};
use crate::topology::QueueDef;

/// What a session needs to remember of a request in order to act on its reply.
pub(super) enum Pending {
    /// A change to exchanges or bindings, or a queue's deletion. The reply says all.
    Plain,
    /// A declare goes to the catalog unless it is passive, and then to the queue unless that is
    /// new. `def` is for asking the catalog again, if the queue turns out to be ending.
    Declare {
        name: Name,
        def: Option<Box<QueueDef>>,
    },
    Purge {
        name: Name,
    },
    Subscribe {
        queue_name: Name,
        tag: Name,
    },
    Cancel(ConsumerId),
    Get {
        queue: QueueAddr,
        name: Name,
        timeout_ms: u64,
    },
    /// So many queues have yet to reply, and then the client gets `reply`.
    Barrier {
        queues: usize,
        reply: Box<Reply>,
    },
    Sliced(Box<SlicedWork>),
}

pub(super) struct Requests {
    addr: SessionAddr,
    pending: Option<Pending>,
    /// Replies that say that a queue is gone. The client hears that only once it is gone for every
    /// connection, so each waits until the catalog has confirmed the removal.
    held: Vec<QueueReply>,
}

impl Requests {
    pub(super) fn new(addr: SessionAddr) -> Self {
        Self { addr, pending: None, held: Vec::new() }
    }

    pub(super) fn readdress(&mut self, addr: SessionAddr) {
        assert!(self.pending.is_none(), "a connection moves when it awaits no reply");
        self.addr = addr;
    }

    #[inline]
    pub(super) fn pending(&self) -> Option<&Pending> {
        self.pending.as_ref()
    }

    pub(super) fn take(&mut self) -> Option<Pending> {
        self.pending.take()
    }

    pub(super) fn wait(&mut self, pending: Pending) {
        assert!(self.pending.is_none(), "a session has one request at a time");
        self.pending = Some(pending);
    }

    pub(super) fn ask_queue(
        &mut self,
        queue: QueueAddr,
        request: QueueRequest,
        pending: Pending,
        cx: &mut Context,
    ) {
        cx.outbox.to_queue(queue, ToQueue::Request(self.addr, request));
        self.wait(pending);
    }

    pub(super) fn ask_catalog(
        &mut self,
        request: CatalogRequest,
        pending: Pending,
        cx: &mut Context,
    ) {
        cx.outbox.to_catalog(ToCatalog::Request(Some(self.addr), request));
        self.wait(pending);
    }

    /// Sends each queue the same request. Returns `reply` at once if there is no queue.
    pub(super) fn ask_all(
        &mut self,
        queues: impl IntoIterator<Item = QueueAddr>,
        request: fn() -> QueueRequest,
        reply: Reply,
        cx: &mut Context,
    ) -> Option<Reply> {
        let ask = |queue| cx.outbox.to_queue(queue, ToQueue::Request(self.addr, request()));
        let count = queues.into_iter().map(ask).count();
        self.wait_for_all(count, reply)
    }

    /// Waits for the replies of so many queues. Returns `reply` at once if there is none.
    pub(super) fn wait_for_all(&mut self, queues: usize, reply: Reply) -> Option<Reply> {
        if queues == 0 {
            return Some(reply);
        }
        self.wait(Pending::Barrier { queues, reply: reply.into() });
        None
    }

    pub(super) fn declare_queue(
        &mut self,
        def: Box<QueueDef>,
        client: &Client,
        cx: &mut Context,
    ) -> Result<(), Error> {
        let request = declarations::declare_queue(&def, client, cx)?;
        self.ask_catalog(request, Pending::Declare { name: def.name.clone(), def: Some(def) }, cx);
        Ok(())
    }

    /// Returns the client's reply, unless more is to be waited for.
    pub(super) fn catalog_replied(
        &mut self,
        reply: CatalogReply,
        consuming: &mut Consuming,
        client: &mut Client,
        cx: &mut Context,
    ) -> Result<Option<Reply>, Error> {
        let outcome = match reply {
            CatalogReply::QueueRemoved => {
                let held = self.held.pop().expect("a removal is asked for only with a held reply");
                return self.act_on(held, consuming, client, cx);
            }
            CatalogReply::ExchangeDeclared(outcome) => outcome.map(|()| Reply::ExchangeDeclared),
            CatalogReply::ExchangeDeleted(outcome) => outcome.map(|()| Reply::ExchangeDeleted),
            CatalogReply::Bound(outcome) => outcome.map(|()| Reply::Bound),
            CatalogReply::Unbound(outcome) => outcome.map(|()| Reply::Unbound),
            CatalogReply::QueueDeclared(Ok(DeclaredQueue { queue, is_new: false, .. })) => {
                cx.outbox.to_queue(queue, ToQueue::Request(self.addr, QueueRequest::Inspect));
                return Ok(None);
            }
            CatalogReply::QueueDeclared(outcome) => outcome
                .map(|it| Reply::QueueDeclared { name: it.name, counts: QueueCounts::default() }),
        };
        self.pending = None;
        outcome.map(Some)
    }

    /// The same for a queue's reply.
    pub(super) fn queue_replied(
        &mut self,
        reply: QueueReply,
        consuming: &mut Consuming,
        client: &mut Client,
        cx: &mut Context,
    ) -> Result<Option<Reply>, Error> {
        let Some(queue) = reply.ended_queue() else {
            return self.act_on(reply, consuming, client, cx);
        };
        // Another request may merely have found the queue as it ended.
        let author = client.as_author(cx).filter(|_| matches!(reply, QueueReply::Deleted(_)));
        let removal = CatalogRequest::RemoveQueue(queue, author);
        cx.outbox.to_catalog(ToCatalog::Request(Some(self.addr), removal));
        self.held.push(reply);
        Ok(None)
    }

    fn act_on(
        &mut self,
        reply: QueueReply,
        consuming: &mut Consuming,
        client: &mut Client,
        cx: &mut Context,
    ) -> Result<Option<Reply>, Error> {
        let pending = self.pending.take().expect("a reply has its request");
        let refusal = |cause, name: &[u8]| match cause {
            Unavailable::Gone(_) => client.no_queue(name),
            Unavailable::Refused(error) => error,
        };
        Ok(Some(match (pending, reply) {
            (
                Pending::Declare { def: Some(def), .. },
                QueueReply::Inspected(Err(Unavailable::Gone(_))),
            ) => {
                return self.declare_queue(def, client, cx).map(|()| None);
            }
            (Pending::Declare { name, .. }, QueueReply::Inspected(counts)) => {
                Reply::QueueDeclared { counts: counts.map_err(|it| refusal(it, &name))?, name }
            }
            (Pending::Purge { name }, QueueReply::Purged(messages)) => {
                Reply::Purged { messages: messages.map_err(|it| refusal(it, &name))? }
            }
            (Pending::Plain, QueueReply::Deleted(deleted)) => {
                Reply::QueueDeleted { messages: deleted?.messages }
            }
            (Pending::Subscribe { queue_name, tag }, QueueReply::Subscribed(outcome)) => {
                outcome.map_err(|it| refusal(it, &queue_name))?;
                Reply::Subscribed { tag }
            }
            (Pending::Cancel(id), QueueReply::Cancelled { .. }) => Reply::Cancelled {
                tag: consuming.remove(id, client, cx).expect("it stays until this reply"),
            },
            (Pending::Get { name, timeout_ms, .. }, QueueReply::Got(got)) => {
                let got = got.map_err(|it| refusal(it, &name))?;
                let (delivery, remaining) = got
                    .map_or((None, 0), |Got { delivery, remaining }| (Some(delivery), remaining));
                let delivered = consuming.got(delivery, timeout_ms, cx);
                delivered.map_or(Reply::GotNothing, |delivered| Reply::Got { delivered, remaining })
            }
            (
                Pending::Barrier { queues, reply },
                QueueReply::SessionEnded { .. } | QueueReply::Synced | QueueReply::Echoed,
            ) => {
                return Ok(self.wait_for_all(queues - 1, *reply));
            }
            (_, reply) => unreachable!("{reply:?} answers no request of this session"),
        }))
    }
}
