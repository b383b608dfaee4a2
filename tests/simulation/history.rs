//! All that clients have done and seen, in one order, for `verdict` to judge at the end.

use std::collections::{BTreeMap, BTreeSet};

use leveret::store::FileName;

#[derive(Clone, Copy, Debug, Default)]
pub struct Moment {
    /// Orders it among all others.
    pub tick: u64,
    /// How often the broker had ended before.
    pub life: usize,
    /// The clock, and the latest time that it had shown. A restart can set it back.
    pub ms: u64,
    pub latest_ms: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    Clean,
    /// A clean stop that ran out of patience with what was on its way between queues.
    Slow,
    Crash,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Answer {
    /// Its channel has no confirms.
    #[default]
    Unasked,
    Pending,
    /// Confirmed or committed.
    Ack,
    Nack,
    /// In a transaction for which no commit was sent.
    Uncommitted,
}

#[derive(Clone, Debug, Default)]
pub struct Message {
    /// The queues of the plan that it is routed to.
    pub queues: BTreeSet<usize>,
    pub persistent: bool,
    pub priority: u8,
    pub ttl_ms: Option<u64>,
    pub delay_ms: Option<u64>,
    /// Its id for deduplication.
    pub identity: Option<u64>,
    pub padding_bytes: usize,
    pub mandatory: bool,
    /// Whether it goes to queues outside the plan, of which its publisher keeps track.
    pub is_stray: bool,
    pub channel: usize,
    pub sent: Moment,
    pub answer: Answer,
    pub answered: Moment,
    pub was_returned: bool,
}

impl Message {
    pub fn body(&self, id: usize) -> Vec<u8> {
        let mut body = (id as u32).to_be_bytes().to_vec();
        body.resize(4 + self.padding_bytes, id as u8 | 1);
        body
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Ack,
    Requeue,
    Discard,
}

#[derive(Debug)]
pub struct Delivery {
    pub message: usize,
    pub subscription: usize,
    pub redelivered: bool,
    pub at: Moment,
    pub settled: Option<(Moment, Outcome)>,
    /// Whether `tx.commit-ok` has covered the settlement.
    pub is_committed: bool,
    pub offset: Option<i64>,
    pub death: Option<String>,
}

/// A consumer, or one `basic.get`.
#[derive(Debug, Default)]
pub struct Subscription {
    /// `None` for a queue outside the plan.
    pub queue: Option<usize>,
    pub channel: usize,
    pub no_ack: bool,
    pub prefetch: u16,
    /// Whether it is sent all that the queue has, while nobody else holds any of it.
    pub is_sole: bool,
    pub is_get: bool,
    pub asked: Moment,
    pub granted_tick: Option<u64>,
    pub cancelled_tick: Option<u64>,
    /// Whether the client has seen all that it was sent.
    pub is_complete: bool,
}

/// A request that removes a queue's messages.
#[derive(Debug)]
pub struct Purge {
    pub queue: usize,
    pub asked: Moment,
    pub answered_tick: Option<u64>,
    /// What it is known to have removed, once it is answered.
    pub removed: BTreeSet<usize>,
}

#[derive(Default)]
pub struct History {
    pub messages: Vec<Message>,
    pub deliveries: Vec<Delivery>,
    pub subscriptions: Vec<Subscription>,
    pub purges: Vec<Purge>,
    /// For each channel, the tick of the last request that it answered. It was open until then,
    /// and has acted on all that it was sent before.
    pub open_until: Vec<u64>,
    pub endings: Vec<Ending>,
    /// Whether each queue was last known to be declared or deleted. None while that is in doubt.
    pub exists: BTreeMap<usize, bool>,
    /// Whether the whole plan has been declared once, and in this life.
    pub is_declared: bool,
    pub is_set_up: bool,
    /// The names that races may have given to queues, and those of exclusive ones.
    pub leftovers: Vec<String>,
    pub orphans: Vec<String>,
    pub flipped: Option<(FileName, u64)>,
    /// The queues that the broker has reported as stopped by that bit.
    pub damaged: BTreeSet<usize>,
    pub disk_was_full: bool,
    pub clock_has_leapt: bool,
    pub last_delivery_at: u64,
    /// Of every byte that clients have read, and when.
    pub digest: u64,
}
