//! `x-max-length` and `x-max-length-bytes`, which count ready messages and their bodies.

use super::{Context, DeathReason, Queue};
use crate::message::Batch;
use crate::topology::Overflow;

impl Queue {
    /// How many messages and body bytes the queue is below its limits, or above if negative.
    fn slack(&self) -> (i64, i64) {
        let dead = self.kept_dead_letters();
        let below =
            |limit: Option<u64>, used: u64| limit.map_or(i64::MAX, |it| it as i64 - used as i64);
        (
            below(self.settings().max_length, self.lanes.ready_count() + dead.count),
            below(self.settings().max_length_bytes, self.lanes.ready_bytes() + dead.body_bytes),
        )
    }

    /// Whether the batch's first message fits, and for how many in a row the same is so.
    pub(super) fn room_for(&self, batch: &Batch) -> (bool, u64) {
        let (room, mut room_bytes) = self.slack();
        let count = u64::from(batch.count());
        if room <= 0 {
            return (false, count);
        }
        if batch.body_bytes() as i64 <= room_bytes {
            return (true, count.min(room as u64));
        }
        let sizes = || batch.messages().map(|message| message.body_bytes as i64);
        match sizes().take_while(|&size| size > room_bytes).count() {
            0 => {
                let fitting = sizes().take(room as usize).take_while(|size| {
                    room_bytes -= size;
                    room_bytes >= 0
                });
                (true, fitting.count() as u64)
            }
            too_large => (false, too_large as u64),
        }
    }

    /// Drops messages from the head until the queue is within its limits.
    pub(super) fn drop_overflow(&mut self, cx: &mut Context) {
        while let Some((excess, mut excess_bytes)) = self.excess()
            && let Ok(Some(head)) = self.head(cx.store)
            && cx.turn.step()
        {
            let lane = &mut self.lanes[head.lane];
            let Some(chunk) = cx.store.chunk(lane.key, head.seqs.start) else { return };
            let start = head.seqs.start;
            let end = head.seqs.end.min(start + excess.max(1) as u64);
            let batch = chunk.take(start..end, usize::MAX);
            excess_bytes = excess_bytes.saturating_sub(batch.body_bytes() as i64);
            let mut range = lane.unready(start, &batch);
            // Only the bytes are still too many, so what else must go is found one by one.
            while excess_bytes > 0 && range.seqs.end < head.seqs.end.min(chunk.seqs().end) {
                let next = range.seqs.end;
                let batch = chunk.take(next..next + 1, usize::MAX);
                excess_bytes = excess_bytes.saturating_sub(batch.body_bytes() as i64);
                range.absorb(&lane.unready(next, &batch));
            }
            self.kill(range, DeathReason::MaxLength, cx);
        }
    }

    /// By how many messages and bytes a queue that drops its head is too long, if it is.
    pub(super) fn excess(&self) -> Option<(i64, i64)> {
        let settings = self.settings();
        let is_limited = settings.max_length.is_some() || settings.max_length_bytes.is_some();
        if !is_limited || settings.overflow != Overflow::DropHead {
            return None;
        }
        let (room, room_bytes) = self.slack();
        (room < 0 || room_bytes < 0).then_some((-room, -room_bytes))
    }
}
