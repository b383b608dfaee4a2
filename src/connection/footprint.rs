//! What a connection makes its shard keep, apart from messages: channels, consumers, and replies
//! that it does not read. Past the shard's budget for each, a connection gets only a little.

use super::{Connection, Context, Gauges, Link, Pause};
use crate::base::limits::{CLIENT_FREE_BYTES, KIB, UNSENT_REPLIES_MAX_BYTES};
use crate::base::settings::Budget;
use crate::protocol::amqp091::codec::{Exception, ReplyCode};

/// With the tables that it comes to have when it is used.
const CHANNEL_BYTES: usize = KIB;

#[derive(Default)]
pub(super) struct Footprint {
    pub consumer_bytes: usize,
    /// Its parts of the shard's gauges, as of the last flush.
    kept_bytes: usize,
    unread_bytes: usize,
    /// Whether the shard's clients had left too much unread by then.
    is_rationed: bool,
    /// Whether it has queued a message since it was last waited for to read.
    pub is_publishing: bool,
}

impl Footprint {
    /// Replaces its parts of the gauges.
    pub(super) fn report(&mut self, kept_bytes: usize, unread_bytes: usize, gauges: &mut Gauges) {
        gauges.client_bytes = gauges.client_bytes - self.kept_bytes + kept_bytes;
        gauges.unread_bytes = gauges.unread_bytes - self.unread_bytes + unread_bytes;
        (self.kept_bytes, self.unread_bytes) = (kept_bytes, unread_bytes);
    }

    /// Reading stops while more than this of the client's replies and returns is unsent.
    #[inline]
    pub(super) fn unsent_max_bytes(&self) -> usize {
        if self.is_rationed { CLIENT_FREE_BYTES / 4 } else { UNSENT_REPLIES_MAX_BYTES }
    }
}

impl Gauges {
    /// Whether clients that do not read have spent their budget.
    fn has_much_unread(&self, budget: &Budget) -> bool {
        self.unread_bytes > budget.unread_bytes
    }
}

impl Link {
    /// Refuses one more channel or consumer. A connection that has few is never refused, so that
    /// no client can lock the others out.
    pub(super) fn check_room(&self, what: &str, cx: &Context) -> Result<(), Exception> {
        let limit_bytes = cx.budget.clients_bytes;
        if cx.gauges.client_bytes > limit_bytes && self.footprint.kept_bytes > CLIENT_FREE_BYTES {
            return Err(ReplyCode::NotAllowed.because(format_args!(
                "no room for another {what}: channels and consumers take the {limit_bytes} bytes \
                 that memory-limit gives them on this core"
            )));
        }
        Ok(())
    }
}

impl Connection {
    /// Whether to read little for it, as it may be the next that stops reading. Only a
    /// publisher needs large reads.
    pub fn is_rationed(&self, cx: &Context) -> bool {
        cx.gauges.has_much_unread(&cx.budget) && !self.link.footprint.is_publishing
    }

    pub(super) fn weigh(&mut self, cx: &mut Context) {
        let is_waited_for = self.pause() == Some(Pause::Output) && !self.is_done();
        let unread_bytes = match is_waited_for {
            true => self.link.output.unsent_reply_bytes() + self.unparsed.pinned_bytes,
            false => 0,
        };
        let footprint = &mut self.link.footprint;
        let kept_bytes = self.channels.len() * CHANNEL_BYTES + footprint.consumer_bytes;
        footprint.report(kept_bytes, unread_bytes, &mut cx.gauges);
        footprint.is_publishing &= !is_waited_for;
        footprint.is_rationed = cx.gauges.has_much_unread(&cx.budget);
    }
}
