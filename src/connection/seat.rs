//! Limits on connections and channels. They span shards, so the catalog keeps the count, and only
//! a connection that some limit covers tells it anything.

use super::moving::Moving;
use super::{Connection, Context, Fault, State};
use crate::command::{Quota, ToCatalog};
use crate::protocol::amqp091::codec::Exception;
use crate::protocol::amqp091::codec::method::{ChannelOpen, ConnectionOpen, ConnectionOpenOk};

#[derive(Clone, Copy)]
pub(super) enum Wish {
    Connection,
    Channel(u16),
}

#[derive(Default)]
pub(super) struct Seating {
    /// How many channels the catalog counts, if it knows of the connection.
    counted: Option<usize>,
    /// Nothing more is parsed until the catalog has answered.
    pub asked: Option<Wish>,
}

impl Connection {
    /// Opens the connection or a channel, at once unless a limit covers it.
    pub(super) fn wish(&mut self, wish: Wish, cx: &mut Context) {
        let (topology, session) = (&cx.routing.topology, &self.link.session);
        let (is_limited, channels) = match wish {
            Wish::Connection => (topology.limits_connections(&session.user, &session.vhost), 0),
            Wish::Channel(_) => (
                self.seating.counted.is_some()
                    && topology.user(&session.user).is_some_and(|it| it.max_channels.is_some()),
                self.channels.len() + 1,
            ),
        };
        if !is_limited {
            return self.grant(wish, cx);
        }
        self.seating = Seating { counted: Some(channels), asked: Some(wish) };
        cx.outbox.catalog.push(ToCatalog::ReserveQuota(self.addr(), self.seat(channels)));
    }

    /// The catalog has answered.
    pub fn seated(&mut self, outcome: Result<(), Exception>, cx: &mut Context) {
        match (self.seating.asked.take(), outcome) {
            (Some(wish), Ok(())) => self.grant(wish, cx),
            (Some(Wish::Connection), Err(refusal)) => {
                self.fail(Fault(refusal, ConnectionOpen::ID), cx)
            }
            (Some(Wish::Channel(_)), Err(refusal)) => {
                self.fail(Fault(refusal, ChannelOpen::ID), cx)
            }
            (None, _) => {}
        }
    }

    fn grant(&mut self, wish: Wish, cx: &mut Context) {
        match wish {
            Wish::Connection => {
                self.link.output.method(0, &ConnectionOpenOk {});
                self.enter(State::Open);
                cx.counters.connections_opened += 1;
                self.log_opening();
                self.take_seat_if_limited(cx);
            }
            Wish::Channel(number) => {
                cx.counters.channels_opened += 1;
                self.add_channel(number);
            }
        }
    }

    /// A limit that is set later counts the connections that are open, and closes none of them.
    pub(super) fn take_seat_if_limited(&mut self, cx: &mut Context) {
        let session = &self.link.session;
        if self.seating.counted.is_none()
            && !session.is_inside
            && cx.routing.topology.limits_connections(&session.user, &session.vhost)
        {
            self.report_seat(cx);
        }
    }

    /// Tells the catalog of channels that have closed.
    #[inline]
    pub(super) fn update_seat(&mut self, cx: &mut Context) {
        if self.seating.counted.is_some_and(|it| it != self.channels.len())
            && self.seating.asked.is_none()
        {
            self.report_seat(cx);
        }
    }

    pub(super) fn leave_seat(&mut self, cx: &mut Context) {
        let moving = std::mem::replace(&mut self.link.moving, Moving::Staying);
        if std::mem::take(&mut self.seating).counted.is_some() || moving.is_known_to_catalog() {
            cx.outbox.catalog.push(ToCatalog::ConnectionClosed(self.addr()));
        }
    }

    fn report_seat(&mut self, cx: &mut Context) {
        // A report from here could be overtaken by the news of its new address.
        if self.is_moving() {
            return;
        }
        self.seating.counted = Some(self.channels.len());
        cx.outbox.catalog.push(ToCatalog::ReportQuota(self.addr(), self.seat(self.channels.len())));
    }

    fn seat(&self, channels: usize) -> Quota {
        let session = &self.link.session;
        Quota {
            user: session.user.clone(),
            vhost: session.vhost.clone(),
            channels: channels as u64,
        }
    }
}
