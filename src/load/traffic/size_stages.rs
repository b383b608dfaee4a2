//! A publisher's messages for the sizes that are not in use now, if the size varies with time.

use anyhow::Result;

use super::encoded::EncodedMessages;
use crate::load::clock::{Nanos, Stage};
use crate::load::workload::plan::RunPlan;

pub(super) struct SizeStages {
    stages: Vec<Stage>,
    /// Those of the later stages, in the order in which they come.
    waiting: Vec<EncodedMessages>,
    current: usize,
}

impl SizeStages {
    /// Also returns the messages to begin with.
    pub(super) fn new(
        plan: &RunPlan,
        publisher: usize,
        frame_max: usize,
    ) -> Result<(Self, EncodedMessages)> {
        let stages = plan.workload.variable_size.clone();
        let of_each = plan.sizes.chunks(if stages.is_empty() { plan.sizes.len() } else { 1 });
        let encoded = of_each.map(|sizes| EncodedMessages::new(plan, sizes, publisher, frame_max));
        let mut waiting = encoded.collect::<Result<Vec<_>>>()?;
        let first = waiting.remove(0);
        Ok((Self { stages, waiting, current: 0 }, first))
    }

    /// Makes `messages` those of the stage that holds now. Returns whether they have changed.
    #[inline]
    pub(super) fn follow(&mut self, elapsed: Nanos, messages: &mut EncodedMessages) -> bool {
        if self.waiting.is_empty() {
            return false;
        }
        let (before, wanted) = (self.current, Stage::index_at(&self.stages, elapsed));
        while self.current != wanted {
            messages.exchange_with(&mut self.waiting[0]);
            self.waiting.rotate_left(1);
            self.current = (self.current + 1) % self.stages.len();
        }
        before != wanted
    }
}
