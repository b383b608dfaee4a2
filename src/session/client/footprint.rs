//! What a connection makes its shard keep, apart from messages: sessions, consumers, and replies
//! that it does not read. Once the shard's budget for either is spent, a connection gets only a little.

use super::gauges::Gauges;
use crate::base::error::{Error, ErrorKind};
use crate::base::limits::{CLIENT_FREE_BYTES, KIB, UNSENT_REPLIES_MAX_BYTES};
use crate::session::Context;

/// A session, with the tables that it comes to have when it is used.
const SESSION_BYTES: usize = KIB;

#[derive(Default)]
pub struct Footprint {
    consumer_bytes: usize,
    /// Its parts of the shard's gauges, as of the last update.
    kept_bytes: usize,
    unread_bytes: usize,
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
        let limit_bytes = cx.budget.clients_bytes;
        if cx.gauges.client_bytes > limit_bytes && self.kept_bytes > CLIENT_FREE_BYTES {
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

    /// `unread_bytes` is given while its input waits for the client to read.
    #[inline]
    pub fn update(&mut self, sessions: usize, unread_bytes: Option<usize>, cx: &mut Context) {
        let kept_bytes = sessions * SESSION_BYTES + self.consumer_bytes;
        self.replace(kept_bytes, unread_bytes.unwrap_or(0), &mut cx.gauges);
        self.is_publishing &= unread_bytes.is_none();
        self.is_rationed = has_much_unread(cx);
    }

    pub(super) fn depart(&mut self, gauges: &mut Gauges) {
        self.replace(0, 0, gauges);
    }

    fn replace(&mut self, kept_bytes: usize, unread_bytes: usize, gauges: &mut Gauges) {
        gauges.client_bytes = gauges.client_bytes - self.kept_bytes + kept_bytes;
        gauges.unread_bytes = gauges.unread_bytes - self.unread_bytes + unread_bytes;
        (self.kept_bytes, self.unread_bytes) = (kept_bytes, unread_bytes);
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
        greedy.update(cx.budget.clients_bytes / SESSION_BYTES + 1, None, cx);
        modest.update(2, None, cx);
        assert!(
            greedy.check_room("channel", cx).is_err() && modest.check_room("channel", cx).is_ok()
        );
    }
}
