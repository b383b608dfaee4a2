//! Letting others see what happens: the firehose, events and taps.
//!
//! Traces and events are **notices**, messages that the broker publishes itself. They wait for no
//! receipt, and their [`Cause`] waits while too many are on their way to queues. While
//! nothing is traced or tapped, a row of messages pays one test of [`Observer::is_watching`].

pub mod client_events;
mod event;
mod firehose;
mod notices;
mod taps;
pub mod topology_events;
mod untraced;
mod window;

pub use self::firehose::{can_trace_deliveries, trace_deliveries};
pub use self::notices::{Cause, Notices};
pub use self::taps::Taps;
use self::untraced::Untraced;
use super::{Client, Context};
use crate::base::ids::{Name, SessionAddr};
use crate::command::ToSession;
use crate::message::Message;
use crate::topology::{Change, Entity};

#[derive(Default)]
pub struct Observer {
    traced_vhosts: hashbrown::HashSet<Name>,
    pub taps: Taps,
    pub untraced: Untraced,
    /// The user whose changes to the topology are being applied.
    author: Option<Name>,
    /// See [`Change::DecidedHere`].
    is_decided_here: bool,
}

impl Observer {
    /// Whether any message may be of interest.
    #[inline]
    pub fn is_watching(&self) -> bool {
        !self.traced_vhosts.is_empty() || !self.taps.is_empty()
    }

    pub fn apply(&mut self, change: &Change) {
        match change {
            Change::Add(Entity::Vhost(def)) | Change::Replace { new: Entity::Vhost(def), .. }
                if def.is_traced =>
            {
                self.traced_vhosts.insert(def.name.clone());
            }
            Change::Remove(Entity::Vhost(def))
            | Change::Replace { new: Entity::Vhost(def), .. } => {
                self.traced_vhosts.remove(&def.name);
            }
            Change::Author(user) => self.author.clone_from(user),
            &Change::DecidedHere(is_here) => self.is_decided_here = is_here,
            _ => {}
        }
    }
}

/// Shows the taps of exchanges a message that has just been routed. Returns whether they want more.
#[cold]
pub fn tap_route(message: Message, vhost: &[u8], cx: &mut Context) -> bool {
    let Ok(first) = cx.routing.topology.exchange_named(vhost, message.exchange()) else {
        return false;
    };
    let wall_ms = cx.wall_ms();
    cx.observer.taps.show_routed(message, |id| id == first.id || cx.routes.has_reached(id), wall_ms)
}

/// For a publish that has just been routed. Returns whether the next must be shown too, even if it
/// is like this one.
#[cold]
pub(super) fn observe_publish(
    message: Message,
    session: SessionAddr,
    client: &mut Client,
    cx: &mut Context,
) -> bool {
    let is_traced = cx.observer.traced_vhosts.contains(client.vhost());
    if is_traced {
        firehose::trace_publish(message, session, client, cx);
    }
    tap_route(message, client.vhost(), cx) || is_traced
}

#[cold]
pub(super) fn observe_command(
    command: &ToSession,
    session: SessionAddr,
    client: &Client,
    cx: &mut Context,
) {
    if let Some(delivery) = command.delivery()
        && cx.observer.traced_vhosts.contains(client.vhost())
    {
        let consumer = if let ToSession::Deliver(id, _) = command { Some(*id) } else { None };
        firehose::line_up(delivery, session, consumer, client, cx);
    }
}
