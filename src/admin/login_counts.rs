//! How many logins each protocol has had.

use std::sync::{Mutex, MutexGuard};

use super::stats::NodeTotals;
use crate::stats::Logins;

/// Under RabbitMQ's name for each protocol.
type ByProtocol = [(&'static str, Logins); 2];

#[derive(Default)]
struct Counts {
    /// Those by a password. The shards count AMQP's.
    http: Logins,
    at_reset: [Logins; 2],
}

#[derive(Default)]
pub(super) struct LoginCounts(Mutex<Counts>);

impl LoginCounts {
    fn counts(&self) -> MutexGuard<'_, Counts> {
        self.0.lock().expect("a panic aborts")
    }

    pub(super) fn note_http(&self, has_succeeded: bool) {
        self.counts().http.note(has_succeeded);
    }

    /// For the metrics, whose counters no user may set back.
    pub(super) fn since_start(&self, totals: &NodeTotals) -> ByProtocol {
        [("amqp091", totals.logins()), ("http", self.counts().http)]
    }

    pub(super) fn since_reset(&self, totals: &NodeTotals) -> ByProtocol {
        let mut all = self.since_start(totals);
        // The totals may have been asked for before a reset that has overtaken them.
        for ((_, logins), before) in all.iter_mut().zip(self.counts().at_reset) {
            logins.succeeded = logins.succeeded.saturating_sub(before.succeeded);
            logins.failed = logins.failed.saturating_sub(before.failed);
        }
        all
    }

    pub(super) fn reset(&self, totals: &NodeTotals) {
        let present = self.since_start(totals).map(|(_, logins)| logins);
        self.counts().at_reset = present;
    }
}
