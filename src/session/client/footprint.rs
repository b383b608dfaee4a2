//! What a connection makes its shard keep, apart from its publishes: sessions, consumers, input that
//! waits and output that it has not read. Once a budget is spent, a connection gets only a little.

use super::gauges::Gauges;
use crate::base::error::{Error, ErrorKind};
use crate::base::limits::{CLIENT_FREE_BYTES, CONNECTION_BYTES, KIB, UNSENT_REPLIES_MAX_BYTES};
use crate::session::Context;

/// A session, with the tables that it comes to have when it is used.
const SESSION_BYTES: usize = KIB;

/// What the protocol holds for a connection after a flush.
#[derive(Clone, Copy, Default)]
pub struct Holdings {
    pub sessions: usize,
    /// What the handshake has left, such as the client's properties and the state of TLS.
    pub handshake_bytes: usize,
    /// What has been read, while it is paused.
    pub input_bytes: usize,
    /// What its socket has yet to take, other than large messages.
    pub output_bytes: usize,
    /// The replies and requests that wait, while it is paused until the client reads.
    pub unread_bytes: Option<usize>,
}

#[derive(Default)]
pub struct Footprint {
    consumer_bytes: usize,
    /// Its parts of the shard's gauges, as of the last update.
    kept_bytes: usize,
    held: Holdings,
    /// Whether the shard's clients had left too much unread by then.
    is_rationed: bool,
    /// Whether it has sent a message to a queue since it last fell behind in reading.
    is_publishing: bool,
}

fn has_much_unread(cx: &Context) -> bool {
    cx.gauges.unread_bytes > cx.budget.unread_bytes
}

impl Footprint {
    /// Refuses one more channel or consumer. A connection that has few is never refused, so that
    /// no client can lock the others out.
    pub fn check_room(&self, what: &str, cx: &Context) -> Result<(), Error> {
        let (taken_bytes, limit_bytes) = (cx.gauges.client_bytes, cx.budget.clients_bytes);
        // The last quarter of the share is for such connections. Beyond that, each gets two channels.
        let free_bytes =
            if taken_bytes > limit_bytes / 3 * 4 { SESSION_BYTES } else { CLIENT_FREE_BYTES };
        if taken_bytes > limit_bytes
            && self.held.sessions * SESSION_BYTES + self.consumer_bytes > free_bytes
        {
            return Err(ErrorKind::NotAllowed.because(format_args!(
                "no room for another {what}: channels and consumers take the {limit_bytes} bytes \
                 that memory-limit gives them on this core"
            )));
        }
        Ok(())
    }

    pub(in crate::session) fn add_consumer(&mut self, bytes: usize) {
        self.consumer_bytes += bytes;
    }

    pub(in crate::session) fn remove_consumer(&mut self, bytes: usize) {
        self.consumer_bytes -= bytes;
    }

    pub(in crate::session) fn note_publish(&mut self) {
        self.is_publishing = true;
    }

    /// Input must wait while more than this of the client's replies and returns is unsent.
    #[inline]
    pub fn unsent_max_bytes(&self) -> usize {
        if self.is_rationed { CLIENT_FREE_BYTES / 4 } else { UNSENT_REPLIES_MAX_BYTES }
    }

    /// Whether to read only a little for it, as it may be the next that stops reading. Only a
    /// publisher needs large reads.
    pub fn needs_small_reads(&self, cx: &Context) -> bool {
        has_much_unread(cx) && !self.is_publishing
    }

    #[inline]
    pub fn update(&mut self, held: Holdings, cx: &mut Context) {
        let kept_bytes = CONNECTION_BYTES
            + held.handshake_bytes
            + held.sessions * SESSION_BYTES
            + self.consumer_bytes;
        self.replace(kept_bytes, held, &mut cx.gauges);
        self.is_publishing &= held.unread_bytes.is_none();
        self.is_rationed = has_much_unread(cx);
    }

    /// The connection leaves the shard, for another or for good.
    pub fn depart(&mut self, gauges: &mut Gauges) {
        self.replace(0, Holdings::default(), gauges);
    }

    #[inline]
    fn replace(&mut self, kept_bytes: usize, new: Holdings, gauges: &mut Gauges) {
        let old = std::mem::replace(&mut self.held, new);
        gauges.client_bytes = gauges.client_bytes - self.kept_bytes + kept_bytes;
        gauges.input_bytes = gauges.input_bytes - old.input_bytes + new.input_bytes;
        gauges.output_bytes = gauges.output_bytes - old.output_bytes + new.output_bytes;
        gauges.unread_bytes =
            gauges.unread_bytes - old.unread_bytes.unwrap_or(0) + new.unread_bytes.unwrap_or(0);
        self.kept_bytes = kept_bytes;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::session::tests::context;

    #[test]
    fn a_connection_with_few_sessions_gets_more_when_another_has_spent_the_budget() {
        let cx = &mut context();
        let [mut greedy, mut modest] = [(); 2].map(|()| Footprint::default());
        let holding = |sessions| Holdings { sessions, ..Holdings::default() };
        greedy.update(holding(cx.budget.clients_bytes / SESSION_BYTES + 1), cx);
        modest.update(holding(2), cx);
        assert!(
            greedy.check_room("channel", cx).is_err() && modest.check_room("channel", cx).is_ok()
        );
    }
}
