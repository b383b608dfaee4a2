//! The sessions that the management API works through, so that it meets the rules that clients do.
//!
//! The admin thread chooses an address, and makes one call at a time on it. The first call opens
//! the session, and [`ApiAction::End`] or an error ends it.

use std::collections::VecDeque;

use super::{Admission, Client, Confirm, Context, Event, Reply, Session};
use crate::base::error::{Error, ErrorKind};
use crate::base::ids::{ConnectionAddr, IdMap, Name, SessionAddr};
use crate::command::batcher::Input;
use crate::command::{Responder, ToSession};
use crate::stats::Counts;

pub struct ApiCall {
    /// From [`ConnectionAddr::for_api`].
    pub addr: ConnectionAddr,
    /// The API has logged this user in, and found that it may use the vhost.
    pub user: Name,
    pub vhost: Name,
    pub action: ApiAction,
}

type Request = Box<dyn FnOnce(&mut Session, &mut Client, &mut Context) -> Result<(), Error> + Send>;
type ApiResponder = Responder<Result<ApiReply, Error>>;

pub enum ApiAction {
    /// Calls one of the session's requests.
    Request(Request, ApiResponder),
    /// Publishes the message in these frames, as mandatory and with a confirm.
    Publish(Vec<u8>, ApiResponder),
    /// Gives back all that the session holds, and deletes its exclusive queues.
    End,
}

#[derive(Debug)]
pub enum ApiReply {
    Request(Reply),
    /// Whether every queue took the message.
    Confirmed(bool),
    /// The message reached no queue.
    Returned,
}

struct ApiSession {
    client: Client,
    session: Session,
    /// For the call that is under way.
    responder: Option<ApiResponder>,
}

impl ApiSession {
    /// Answers the call, if the session's events say how it went.
    fn respond(&mut self, cx: &mut Context) {
        while let Some(event) = cx.events.pop_front() {
            let reply = match event {
                Event::Reply(reply) => ApiReply::Request(reply),
                Event::Returned { .. } => ApiReply::Returned,
                Event::Confirm(Confirm { is_taken, .. }) => ApiReply::Confirmed(is_taken),
                Event::ConfirmsReady => {
                    self.session.poll_confirms(cx);
                    continue;
                }
                other => unreachable!("the API has no consumers, so no {other:?}"),
            };
            self.responder
                .take()
                .into_iter()
                .zip([reply])
                .for_each(|(to, reply)| to.send(Ok(reply)));
        }
    }
}

#[derive(Default)]
pub struct ApiSessions {
    sessions: IdMap<ConnectionAddr, ApiSession>,
    /// Messages that wait until the shard takes publishes.
    blocked: VecDeque<(ConnectionAddr, Vec<u8>)>,
    /// Set once the broker stops. Every call then fails with it.
    refusal: Option<Error>,
}

impl ApiSessions {
    pub fn call(&mut self, ApiCall { addr, user, vhost, action }: ApiCall, cx: &mut Context) {
        let responder = match &action {
            ApiAction::Request(_, responder) | ApiAction::Publish(_, responder) => {
                responder.clone()
            }
            ApiAction::End => return self.end(addr, None, cx),
        };
        let api = self.sessions.entry(addr).or_insert_with(|| ApiSession {
            client: Client::for_api(addr, user, vhost),
            session: Session::new(SessionAddr { connection: addr, number: 1, generation: 0 }),
            responder: None,
        });
        api.responder = Some(responder);
        if let Err(error) = self.refusal.clone().map_or_else(|| api.client.check_exists(cx), Err) {
            return self.end(addr, Some(error), cx);
        }
        match action {
            ApiAction::Request(request, _) => self.act(addr, cx, request),
            ApiAction::Publish(frames, _) => self.blocked.push_back((addr, frames)),
            ApiAction::End => {}
        }
    }

    pub fn can_publish(&self, cx: &Context) -> bool {
        self.blocked.front().is_some_and(|(addr, _)| match self.admission(*addr, cx) {
            Admission::Open => cx.gauges.takes_publishes(&cx.budget),
            Admission::Unknown => false,
            Admission::Blocked { .. } => true,
        })
    }

    fn admission(&self, addr: ConnectionAddr, cx: &Context) -> Admission {
        cx.storage_quotas.admission(self.sessions[&addr].client.vhost())
    }

    /// Returns false if no message could go. One for a vhost that is blocked is refused.
    pub fn publish_next(&mut self, cx: &mut Context) -> bool {
        let may_go = self.can_publish(cx);
        let Some((addr, frames)) = self.blocked.pop_front_if(|_| may_go) else { return false };
        if let Some(reason) = self.admission(addr, cx).reason() {
            self.end(addr, Some(ErrorKind::ResourceExhausted.because(reason)), cx);
            return true;
        }
        self.act(addr, cx, |session, client, cx| {
            session.enable_confirms()?;
            session.publish(frames, true, client, cx)
        });
        true
    }

    pub fn handle(&mut self, addr: SessionAddr, command: ToSession, cx: &mut Context) {
        if !self.sessions.contains_key(&addr.connection) {
            return cx.outbox.bounce(addr, &command);
        }
        self.act(addr.connection, cx, |session, client, cx| session.handle(command, client, cx));
    }

    fn act(
        &mut self,
        addr: ConnectionAddr,
        cx: &mut Context,
        act: impl FnOnce(&mut Session, &mut Client, &mut Context) -> Result<(), Error>,
    ) {
        let api = self.sessions.get_mut(&addr).expect("it is open");
        let outcome = act(&mut api.session, &mut api.client, cx);
        api.session.send_gathered(&Input::default(), &mut api.client, cx);
        api.respond(cx);
        if let Err(error) = outcome {
            self.end(addr, Some(error), cx);
        }
    }

    fn end(&mut self, addr: ConnectionAddr, error: Option<Error>, cx: &mut Context) {
        let Some(mut api) = self.sessions.remove(&addr) else { return };
        self.blocked.retain(|(blocked, _)| *blocked != addr);
        if api.session.is_open() {
            api.session.abort(&mut api.client, cx);
        }
        api.respond(cx);
        api.client.delete_exclusive_queues(cx);
        api.responder.zip(error).into_iter().for_each(|(to, error)| to.send(Err(error)));
    }

    /// Ends all sessions, and refuses later calls.
    pub fn stop(&mut self, cx: &mut Context) {
        let refusal = ErrorKind::ConnectionForced.because("the broker is stopping");
        for addr in self.sessions.keys().copied().collect::<Vec<_>>() {
            self.end(addr, Some(refusal.clone()), cx);
        }
        self.refusal = Some(refusal);
    }

    /// What the open ones have done so far.
    pub fn counts(&self) -> impl Iterator<Item = Counts> {
        self.sessions.values().filter(|api| api.session.is_open()).map(|api| api.session.counts())
    }
}
