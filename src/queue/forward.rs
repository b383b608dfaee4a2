//! What a queue and its shard say to each other about messages that go on to other queues.

use std::hash::BuildHasher;
use std::ops::Range;
use std::sync::Arc;

use foldhash::quality::FixedState;

use super::reoffer::GroupKey;
use super::split::ByteSplit;
use crate::base::ids::{IdMap, QueueId, Version};
use crate::base::lease::Lease;
use crate::base::ranges::Ranges;
use crate::command::{LateRefusal, Obstacle, Offer, SeqRange};
use crate::message::Batch;
use crate::store::Death;
use crate::topology::QueueDef;

/// Why messages go on to other queues.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ForwardCause {
    Died(Death),
    /// A delay buffer has kept them long enough, or has found them after a restart.
    DelayEnded,
    /// A delay buffer sends them on at once. Their publisher waits to hear whether the exchange's
    /// queues take them, and they are offered to those as it offered them.
    Undelayed(Offer),
    /// An operator sends them back to the queues in which they died.
    Redriven,
}

impl ForwardCause {
    pub fn offer(self) -> Offer {
        match self {
            Self::Died(Death { is_at_least_once: true, .. }) => Offer::AtLeastOnce,
            Self::Died(_) => Offer::Publish,
            // A delayed message was confirmed long before its queues can refuse it.
            Self::DelayEnded => Offer::Kept,
            Self::Undelayed(offer) => offer,
            Self::Redriven => Offer::Redrive,
        }
    }

    pub(super) fn is_at_least_once_death(self) -> bool {
        matches!(self, Self::Died(death) if death.is_at_least_once)
    }
}

/// Consecutive messages that leave a queue for one cause.
#[derive(Clone)]
pub struct OutgoingRange {
    pub range: SeqRange,
    pub cause: ForwardCause,
    /// Once some queue has taken them, they go only to these, which have refused them. Sorted.
    pub refused_by: Option<Arc<[QueueId]>>,
    /// How many messages had become outgoing before the first of these.
    pub(super) position: u64,
    /// The group of [`super::reoffer`] in which they wait, or to whose round they belong.
    pub(super) group: Option<GroupKey>,
}

impl OutgoingRange {
    pub fn new(range: SeqRange, cause: ForwardCause, position: u64) -> Self {
        Self { range, cause, refused_by: None, position, group: None }
    }

    /// Takes the first `count` messages off. Their bytes are an estimate.
    pub fn split_to(&mut self, count: u64) -> Self {
        let start = self.range.seqs.start;
        let range = ByteSplit::of(&self.range).take(start..start + count);
        let front = Self { range, ..self.clone() };
        self.range.seqs.start += count;
        self.range.body_bytes -= front.range.body_bytes;
        self.position += count;
        front
    }

    /// Whether both are of one lane, and go the same way.
    pub(super) fn is_alike(&self, other: &Self) -> bool {
        self.range.lane == other.range.lane
            && self.cause == other.cause
            && self.refused_by == other.refused_by
            && self.group == other.group
    }

    /// Takes in `next` if it follows directly, and is alike.
    pub(super) fn absorb(&mut self, next: &Self) -> bool {
        self.is_alike(next)
            && self.position + self.range.count() == next.position
            && self.range.absorb(&next.range)
    }
}

/// Messages for the shard to route. The shard reports back through `Queue::forwarded`.
pub struct Forward {
    pub source: Arc<QueueDef>,
    pub outgoing: OutgoingRange,
    pub batch: Batch,
    /// For the new form of a large message.
    pub copy_room: Option<Lease>,
    /// Whether it goes as an [`Offer::Tentative`], whatever its cause.
    pub is_tentative: bool,
}

impl Forward {
    /// What it counts for while it waits to be routed.
    pub fn weight_bytes(&self) -> usize {
        self.batch.frames().len() + size_of::<Self>()
    }
}

/// What became of forwarded messages, by their sequence numbers in the source.
#[derive(Default)]
pub struct ForwardOutcome {
    /// Whether the messages are dead letters, of this queue or an earlier one.
    pub have_died: bool,
    /// Whether they went as an [`Offer::Tentative`].
    pub is_tentative: bool,
    /// To how many queues each message was sent, if to any.
    pub targets: Ranges<usize>,
    /// The messages whose route was given up for taking too many steps.
    pub abandoned: Ranges,
    /// The messages that each queue refused.
    pub refusals: IdMap<QueueId, Ranges>,
    /// The messages that each stored queue refused, itself or behind a hidden queue that is not
    /// stored. Only these debts outlast a restart, after which the other ids may be used again.
    pub stored_refusals: IdMap<QueueId, Ranges>,
    /// Whether one of the refusers is a hidden queue, which answers for the queues behind it.
    pub has_hidden_refuser: bool,
    /// What hidden queues have said of the messages that they refused.
    pub obstacles: Ranges<Obstacle>,
    /// The topology by which they were routed.
    pub version: Version,
}

/// The outcome that some consecutive messages have in common.
pub(super) struct UniformOutcome {
    pub count: u64,
    pub targets: usize,
    pub is_abandoned: bool,
    /// Sorted.
    pub refused_by: Vec<QueueId>,
    /// Sorted. See [`ForwardOutcome::stored_refusals`].
    pub stored_refusers: Vec<QueueId>,
    pub obstacle: Obstacle,
}

impl ForwardOutcome {
    /// Takes what a hidden queue says of messages that it has refused. Queues that it names take its
    /// place among the refusers, and it counts as a target that has taken them.
    pub fn look_behind(&mut self, refusal: &LateRefusal, seqs: Range<u64>) {
        for &id in &refusal.stored_refusers {
            self.stored_refusals.entry(id).or_default().insert(seqs.clone());
        }
        let Some(owed) = &refusal.owed else { return self.obstacles.set(seqs, refusal.obstacle) };
        self.refusals.entry(refusal.by).or_default().remove(seqs.clone());
        owed.iter().for_each(|&id| self.refusals.entry(id).or_default().insert(seqs.clone()));
        for (seqs, targets) in Vec::from_iter(self.targets.within(seqs)) {
            self.targets.set(seqs, targets + owed.len());
        }
    }

    /// Completes `stored_refusals`, once every queue has answered.
    pub fn note_stored(&mut self, is_stored: impl Fn(QueueId) -> bool) {
        for (&id, refused) in self.refusals.iter().filter(|(id, _)| is_stored(**id)) {
            let stored = self.stored_refusals.entry(id).or_default();
            refused.iter().for_each(|(seqs, ())| stored.insert(seqs));
        }
    }

    /// The outcome of the first of `seqs`, and of as many after it as fared the same.
    pub(super) fn leading(&self, seqs: Range<u64>) -> UniformOutcome {
        let (targets, end) = self.targets.leading(seqs.clone());
        let (abandoned, end) = self.abandoned.leading(seqs.start..end);
        let (behind, mut end) = self.obstacles.leading(seqs.start..end);
        let [refused_by, stored_refusers] = [&self.refusals, &self.stored_refusals].map(|all| {
            let mut refusers = Vec::new();
            for (&queue, refused) in all {
                let (is_refused, until) = refused.leading(seqs.start..end);
                refusers.extend(is_refused.map(|()| queue));
                end = until;
            }
            refusers.sort_unstable();
            refusers
        });
        let obstacle = Obstacle(FixedState::default().hash_one((&refused_by, behind)));
        UniformOutcome {
            count: end - seqs.start,
            targets: targets.unwrap_or(0),
            is_abandoned: abandoned.is_some(),
            refused_by,
            stored_refusers,
            obstacle,
        }
    }
}
