//! A connection's rights, and what becomes of it when they change.

use super::{Connection, Context, Link, State};
use crate::command::BindingRequest;
use crate::protocol::amqp091::codec::method::BasicConsume;
use crate::protocol::amqp091::codec::{Exception, ReplyCode};
use crate::topology::{Resource, Right};

/// What a passive declare needs. The refusal is that of an ordinary declare, as in RabbitMQ.
pub(super) fn check_any_right(
    check: impl Fn(Right) -> Result<(), Exception>,
) -> Result<(), Exception> {
    check(Right::Read).or_else(|_| check(Right::Write)).or_else(|_| check(Right::Configure))
}

impl Link {
    pub(super) fn check_queue(
        &self,
        right: Right,
        name: &[u8],
        cx: &Context,
    ) -> Result<(), Exception> {
        let resource = Resource::queue(&self.session.vhost, name);
        Ok(cx.routing.topology.check_right(&self.session.user, right, resource)?)
    }

    pub(super) fn check_exchange(
        &self,
        right: Right,
        name: &[u8],
        cx: &Context,
    ) -> Result<(), Exception> {
        let resource = Resource::exchange(&self.session.vhost, name);
        Ok(cx.routing.topology.check_right(&self.session.user, right, resource)?)
    }

    pub(super) fn check_binding(
        &self,
        binding: &BindingRequest,
        cx: &Context,
    ) -> Result<(), Exception> {
        let check = if binding.to_exchange { Self::check_exchange } else { Self::check_queue };
        check(self, Right::Write, &binding.destination, cx)?;
        self.check_exchange(Right::Read, &binding.source, cx)?;
        let topology = &cx.routing.topology;
        let source = topology.exchange_named(&binding.vhost, &binding.source).ok();
        let topics = source.and_then(|it| topology.topic_permission(&self.session.user, it));
        Ok(topics.map_or(Ok(()), |it| it.check(Right::Read, &binding.key))?)
    }
}

impl Connection {
    /// Closes it if its user or its vhost has been deleted. Returns whether it did.
    pub fn close_if_orphaned(&mut self, cx: &mut Context) -> bool {
        let (topology, session) = (&cx.routing.topology, &self.link.session);
        let reason = if self.state != State::Open && self.seating.asked.is_none() {
            return false;
        } else if topology.user(&session.user).is_none() {
            format!("user '{}' is deleted", session.user)
        } else if topology.vhost(&session.vhost).is_none() {
            format!("vhost '{}' is deleted", session.vhost)
        } else {
            return false;
        };
        self.close(ReplyCode::ConnectionForced.because(reason), cx);
        true
    }

    pub(super) fn close_if_distrusted(&mut self, cx: &mut Context) {
        if let Some(cause) = self.link.peer.distrust().filter(|_| self.state == State::Open) {
            let reason = format!("its certificate is no longer trusted: {cause}");
            self.close(ReplyCode::ConnectionForced.because(reason), cx);
        }
    }

    /// Follows a change of limits or permissions. Every method checks its rights anew, but a
    /// consumer would go on reading, so its channel is closed. Returns whether one was.
    pub fn review(&mut self, cx: &mut Context) -> bool {
        if self.state != State::Open {
            return false;
        }
        self.take_seat_if_limited(cx);
        let mut has_refused = false;
        for channel in self.channels.values_mut() {
            let mut consumers = channel.consumers.by_id.values();
            let check = |name| self.link.check_queue(Right::Read, name, cx).err();
            if let Some(refusal) = consumers.find_map(|it| check(&it.queue_name)) {
                channel.refuse(&refusal, BasicConsume::ID, &mut self.link, cx);
                has_refused = true;
            }
        }
        has_refused
    }
}
