//! How many messages have died, by their queue's type, its way with dead letters, and the reason.

use std::ops::AddAssign;

use crate::store::DeathReason;
use crate::topology::{QueueDef, QueueKind};

/// What a queue does with a message that dies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeadLetterStrategy {
    /// It has no dead-letter exchange, and drops the message.
    Disabled,
    AtMostOnce,
    AtLeastOnce,
}

impl DeadLetterStrategy {
    const ALL: [Self; 3] = [Self::Disabled, Self::AtMostOnce, Self::AtLeastOnce];

    fn of(def: &QueueDef) -> Self {
        match &def.settings.dead_lettering {
            None => Self::Disabled,
            Some(it) if it.at_least_once => Self::AtLeastOnce,
            Some(_) => Self::AtMostOnce,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Disabled => "disabled",
            Self::AtMostOnce => "at_most_once",
            Self::AtLeastOnce => "at_least_once",
        }
    }
}

/// The deaths in all queues of one type and strategy.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Deaths {
    pub rejected: u64,
    pub expired: u64,
    pub max_length: u64,
    pub delivery_limit: u64,
}

/// No message dies in a stream.
const KINDS: [QueueKind; 2] = [QueueKind::Classic, QueueKind::Quorum];

#[derive(Clone, Debug, Default)]
pub struct DeathCounts {
    deaths: [[Deaths; DeadLetterStrategy::ALL.len()]; KINDS.len()],
    /// The at-least-once dead letters that their targets have taken.
    pub confirmed: u64,
}

impl DeathCounts {
    pub fn note(&mut self, def: &QueueDef, reason: DeathReason, count: u64) {
        let deaths = &mut self.deaths[def.kind as usize][DeadLetterStrategy::of(def) as usize];
        *match reason {
            DeathReason::Rejected => &mut deaths.rejected,
            DeathReason::Expired => &mut deaths.expired,
            DeathReason::MaxLength => &mut deaths.max_length,
            DeathReason::DeliveryLimit => &mut deaths.delivery_limit,
        } += count;
    }

    /// Only a quorum queue can have the strategy at-least-once.
    pub fn iter(&self) -> impl Iterator<Item = (QueueKind, DeadLetterStrategy, Deaths)> {
        let all = KINDS.into_iter().flat_map(|kind| DeadLetterStrategy::ALL.map(|it| (kind, it)));
        all.filter(|&pair| pair != (QueueKind::Classic, DeadLetterStrategy::AtLeastOnce))
            .map(|(kind, strategy)| (kind, strategy, self.deaths[kind as usize][strategy as usize]))
    }
}

impl AddAssign<&Self> for DeathCounts {
    fn add_assign(&mut self, other: &Self) {
        self.confirmed += other.confirmed;
        for (sum, more) in self.deaths.iter_mut().flatten().zip(other.deaths.iter().flatten()) {
            sum.rejected += more.rejected;
            sum.expired += more.expired;
            sum.max_length += more.max_length;
            sum.delivery_limit += more.delivery_limit;
        }
    }
}
