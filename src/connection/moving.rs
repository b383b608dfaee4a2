//! Moving a connection to the shard of the queue that it uses, so that its messages wake no other.
//!
//! A connection moves once at most, and only while no other owner knows its address: before its
//! first consume or get, and when all that it has published has been taken. The catalog gives
//! leave, since only it can keep the shards even.

use super::channel::Channel;
use super::{Connection, Context, Link, Pause, State};
use crate::base::ids::{ConnectionAddr, QueueAddr, ShardId};
use crate::base::limits::MOVE_AFTER_ROUTES;
use crate::command::ToCatalog;
use crate::protocol::amqp091::codec::Method;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Moving {
    Undecided,
    /// All that it has published so far went to this queue alone.
    Drawn {
        queue: QueueAddr,
        routes: u32,
    },
    /// Nothing is parsed from now until it has arrived, or has been refused.
    Asked(ShardId),
    Allowed(ShardId),
    Arrived,
    Staying,
}

impl Moving {
    #[inline]
    fn is_free(self) -> bool {
        matches!(self, Self::Undecided | Self::Drawn { .. })
    }

    #[inline]
    pub(super) fn is_under_way(self) -> bool {
        matches!(self, Self::Asked(_) | Self::Allowed(_))
    }

    pub(super) fn is_known_to_catalog(self) -> bool {
        self.is_under_way() || self == Self::Arrived
    }
}

impl Link {
    /// Looks at where a publish has just been routed.
    #[inline]
    pub(super) fn note_route(&mut self, cx: &mut Context) {
        self.moving = match (self.moving, &cx.routes.queues[..]) {
            (Moving::Undecided, &[queue]) => Moving::Drawn { queue, routes: 1 },
            (Moving::Drawn { queue, routes }, &[same]) if same == queue => match routes {
                ..MOVE_AFTER_ROUTES => Moving::Drawn { queue, routes: routes + 1 },
                _ => self.ask_to_move(queue, cx),
            },
            (Moving::Undecided | Moving::Drawn { .. }, _) => Moving::Staying,
            _ => return,
        };
    }

    fn ask_to_move(&self, queue: QueueAddr, cx: &mut Context) -> Moving {
        let is_tied = self.may_own_queues || self.session.is_inside;
        if is_tied || queue.shard() == self.addr.shard || cx.settings.fixed_connections {
            return Moving::Staying;
        }
        cx.outbox.catalog.push(ToCatalog::RequestMigration(self.addr, queue));
        Moving::Asked(queue.shard())
    }
}

impl Channel {
    /// Whether the connection has asked to move before it carries out `method`. If so, parsing
    /// pauses.
    pub(super) fn moves_first(&self, method: &Method, link: &mut Link, cx: &mut Context) -> bool {
        let name = match method {
            _ if !link.moving.is_free() => return false,
            Method::BasicConsume(consume) => consume.queue,
            Method::BasicGet(get) => get.queue,
            _ => return false,
        };
        let queue = self.readable_queue(name, link, cx);
        link.moving = queue.map_or(Moving::Staying, |def| link.ask_to_move(def.addr(), cx));
        if link.moving.is_under_way() {
            link.flow.pause = Some(Pause::Answer);
        }
        link.moving.is_under_way()
    }

    fn awaits_commands(&self) -> bool {
        self.unanswered > 0
            || self.is_open() && self.confirms.as_ref().is_some_and(|it| it.has_flights())
    }
}

impl Connection {
    /// The catalog has answered.
    pub fn allow_move(&mut self, is_allowed: bool, cx: &mut Context) {
        if let Moving::Asked(shard) = self.link.moving {
            self.link.moving = if is_allowed { Moving::Allowed(shard) } else { Moving::Staying };
            self.take_seat_if_limited(cx);
        }
    }

    /// On a full disk its publishes may never be taken, unless the consume that waits is served.
    pub(super) fn stay_if_blocked(&mut self, cx: &mut Context) {
        if matches!(self.link.moving, Moving::Allowed(_)) && cx.gauges.full_disks > 0 {
            cx.outbox.catalog.push(ToCatalog::MigrationCancelled(self.addr()));
            self.link.moving = Moving::Staying;
            self.take_seat_if_limited(cx);
        }
    }

    pub fn is_moving(&self) -> bool {
        self.link.moving.is_under_way()
    }

    /// Where it is to go, once nothing more can come for it here.
    #[inline]
    pub fn destination(&self) -> Option<ShardId> {
        let Moving::Allowed(shard) = self.link.moving else { return None };
        let is_still = self.link.flow.publishing_bytes == 0
            && !self.channels.values().any(|channel| channel.awaits_commands());
        (is_still && self.state == State::Open).then_some(shard)
    }

    /// Takes what it holds off its shard's gauges.
    pub fn depart(&mut self, cx: &mut Context) {
        let staged_bytes = self.link.flow.staged_bytes;
        self.link.unstage(staged_bytes, cx);
        self.link.flow.staged_bytes = staged_bytes;
        self.link.footprint.report(0, 0, &mut cx.gauges);
    }

    pub fn arrive(&mut self, addr: ConnectionAddr, cx: &mut Context) {
        cx.outbox.catalog.push(ToCatalog::Migrated { from: self.link.addr, to: addr });
        (self.link.addr, self.link.moving) = (addr, Moving::Arrived);
        self.channels.values_mut().for_each(|channel| channel.addr.connection = addr);
        cx.gauges.staged_bytes += self.link.flow.staged_bytes;
        // This shard may have applied changes while the connection was on neither.
        self.close_if_orphaned(cx);
        self.review(cx);
    }
}
