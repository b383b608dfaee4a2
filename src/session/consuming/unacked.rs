//! Delivery tags, and which message each unacknowledged one stands for.

use std::collections::VecDeque;

use crate::base::ids::{ConsumerId, IdMap, LaneId, QueueAddr};
use crate::base::limits::TURN_SPANS;
use crate::command::{Delivery, SeqRange};
use crate::session::{Context, Gauges};
use crate::stats::Held;

/// What a span takes here, with the slack of its deque, and as ranges in its queue.
const SPAN_BYTES: usize = 3 * size_of::<TagSpan>() + 64;
/// A session with no more spans than this is not held up when the shard's budget is spent.
const SMALL_SPANS: usize = 1024;
/// The same when as much again is taken.
const FEW_SPANS: usize = 16;

/// Where and when deliveries came from.
#[derive(Clone, Copy)]
pub(super) struct Origin {
    pub queue: QueueAddr,
    pub consumer: Option<ConsumerId>,
    lane: LaneId,
    delivered_ms: u64,
    /// When the client has held it for too long.
    deadline_ms: u64,
}

impl Origin {
    pub(super) fn of(
        delivery: &Delivery,
        consumer: Option<ConsumerId>,
        now_ms: u64,
        timeout_ms: u64,
    ) -> Self {
        let (queue, lane, deadline_ms) =
            (delivery.queue, delivery.lane, deadline_ms(now_ms, timeout_ms));
        Self { queue, consumer, lane, delivered_ms: now_ms, deadline_ms }
    }
}

fn deadline_ms(delivered_ms: u64, timeout_ms: u64) -> u64 {
    if timeout_ms == 0 { u64::MAX } else { delivered_ms.saturating_add(timeout_ms) }
}

/// Up to 64 deliveries with consecutive tags and sequence numbers, and bodies of one size. Any of
/// them can be settled without splitting it.
struct TagSpan {
    first_tag: u64,
    first_seq: u64,
    /// A bit for each that is unacknowledged.
    pending: u64,
    /// Those of them that the open transaction has settled.
    reserved: u64,
    body_bytes: u32,
    origin: Origin,
}

/// The delivery tags that a settlement names.
#[derive(Clone, Copy, Debug)]
pub struct Tags {
    pub last: u64,
    /// Whether all before it are meant too. Then zero means all.
    pub multiple: bool,
}

impl Tags {
    pub const ALL: Self = Self { last: 0, multiple: true };
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::session) enum Action {
    Settle,
    /// Sets them aside for the open transaction, which settles them at its commit.
    Reserve,
    SettleReserved,
}

impl Action {
    /// The deliveries of a span that it can act on.
    #[inline]
    fn open(self, span: &TagSpan) -> u64 {
        match self {
            Self::SettleReserved => span.reserved,
            Self::Settle | Self::Reserve => span.pending & !span.reserved,
        }
    }
}

#[derive(Default)]
pub(in crate::session) struct Unacked {
    last_tag: u64,
    /// By tag. The first is not empty, and at most about half are.
    spans: VecDeque<TagSpan>,
    empty_spans: usize,
    /// Every tag up to this is settled or reserved, so a long transaction looks at each span once.
    reserved_through: u64,
    /// No span's deadline is before this.
    earliest_deadline_ms: u64,
}

impl Unacked {
    /// Gives out tags for deliveries that need no acknowledgement, and returns the first.
    pub(super) fn skip(&mut self, count: u32) -> u64 {
        self.last_tag += u64::from(count);
        self.last_tag + 1 - u64::from(count)
    }

    /// The same for deliveries that do.
    pub(super) fn record(
        &mut self,
        origin: Origin,
        delivery: &Delivery,
        gauges: &mut Gauges,
    ) -> u64 {
        let (first_tag, before) = (self.skip(delivery.batch.count()), self.spans.len());
        let mut index = 0;
        for row in delivery.batch.rows(64) {
            let (count, body_bytes) = (row.count as u64, row.first.body_bytes as u32);
            let (first_tag, first_seq, pending) =
                (first_tag + index, delivery.seq + index, low_bits(count));
            self.spans.push_back(TagSpan {
                first_tag,
                first_seq,
                pending,
                reserved: 0,
                body_bytes,
                origin,
            });
            index += count;
        }
        gauges.tracking_bytes += (self.spans.len() - before) * SPAN_BYTES;
        self.earliest_deadline_ms = self.earliest_deadline_ms.min(origin.deadline_ms);
        first_tag
    }

    pub(super) fn by_consumer(&self, now_ms: u64) -> IdMap<ConsumerId, Held> {
        let mut all = IdMap::default();
        for TagSpan { pending, origin, .. } in self.spans.iter().filter(|it| it.pending != 0) {
            let Some(consumer) = origin.consumer else { continue };
            let longest_ms = now_ms.saturating_sub(origin.delivered_ms);
            let held = all.entry(consumer).or_insert(Held { count: 0, longest_ms });
            held.count += u64::from(pending.count_ones());
        }
        all
    }

    /// Whether the shard is short of memory for such records, and these are many.
    pub(super) fn is_in_the_way(&self, cx: &Context) -> bool {
        let (taken_bytes, budget_bytes) = (cx.gauges.tracking_bytes, cx.budget.tracking_bytes);
        let free_spans = if taken_bytes > 2 * budget_bytes { FEW_SPANS } else { SMALL_SPANS };
        taken_bytes > budget_bytes && self.spans.len() > free_spans
    }

    pub(in crate::session) fn is_large(&self) -> bool {
        self.spans.len() > SMALL_SPANS
    }

    /// Acts on the tags, and hands `settled` what that settles. Returns false, having done
    /// nothing, if the last tag is not one that can be acted on.
    #[inline]
    pub(super) fn apply(
        &mut self,
        tags: Tags,
        action: Action,
        gauges: &mut Gauges,
        mut settled: impl FnMut(Origin, SeqRange),
    ) -> bool {
        let open = |span: &TagSpan| action.open(span);
        let (last, last_mask) = if tags.multiple && tags.last == 0 {
            let Some(last) = self.spans.len().checked_sub(1) else { return true };
            (last, u64::MAX)
        } else {
            let Some((last, bit)) = self.locate(tags.last) else { return false };
            if open(&self.spans[last]) >> bit & 1 == 0 {
                return false;
            }
            (last, if tags.multiple { low_bits(bit + 1) } else { 1 << bit })
        };
        let first = match action {
            _ if !tags.multiple => last,
            Action::Reserve => {
                let first = self.first_unreserved();
                self.reserved_through = self.reserved_through.max(tags.last);
                first
            }
            Action::Settle | Action::SettleReserved => 0,
        };
        for index in first..=last {
            let span = &mut self.spans[index];
            let mut bits = open(span) & if index == last { last_mask } else { u64::MAX };
            if action == Action::Reserve {
                span.reserved |= bits;
                continue;
            }
            self.empty_spans += usize::from(bits != 0 && bits == span.pending);
            (span.pending, span.reserved) = (span.pending & !bits, span.reserved & !bits);
            while bits != 0 {
                let start = u64::from(bits.trailing_zeros());
                let count = u64::from((bits >> start).trailing_ones());
                bits &= !low_bits(start + count);
                let (lane, seq) = (span.origin.lane, span.first_seq + start);
                settled(
                    span.origin,
                    SeqRange {
                        lane,
                        seqs: seq..seq + count,
                        body_bytes: count * u64::from(span.body_bytes),
                    },
                );
            }
        }
        if self.empty_spans > 0 {
            self.sweep(gauges);
        }
        true
    }

    /// The queues that the tags' messages may have come from, some of them many times.
    pub(in crate::session) fn queues(&self, tags: Tags) -> impl Iterator<Item = QueueAddr> {
        let end = match tags {
            Tags { last: 0, multiple: true } => self.spans.len(),
            _ => self.locate(tags.last).map_or(0, |(index, _)| index + 1),
        };
        let start = if tags.multiple { 0 } else { end.saturating_sub(1) };
        self.spans.range(start..end).map(|span| span.origin.queue)
    }

    /// The span that would hold a tag, and the tag's bit in it.
    #[inline]
    fn locate(&self, tag: u64) -> Option<(usize, u64)> {
        let index = match self.spans.get(1) {
            Some(second) if second.first_tag <= tag => {
                self.spans.partition_point(|span| span.first_tag <= tag) - 1
            }
            _ => 0,
        };
        let bit = tag.checked_sub(self.spans.get(index)?.first_tag)?;
        (bit < 64).then_some((index, bit))
    }

    fn sweep(&mut self, gauges: &mut Gauges) {
        let before = self.spans.len();
        while self.spans.pop_front_if(|span| span.pending == 0).is_some() {
            self.empty_spans -= 1;
        }
        if self.empty_spans > self.spans.len() / 2 {
            self.spans.retain(|span| span.pending != 0);
            self.empty_spans = 0;
        }
        if self.spans.capacity() > SMALL_SPANS.max(4 * self.spans.len()) {
            self.spans.shrink_to(2 * self.spans.len());
        }
        gauges.tracking_bytes -= (before - self.spans.len()) * SPAN_BYTES;
    }

    /// If the tags are known and too many for one turn, the last of those that are not.
    pub(in crate::session) fn slice_end(&self, tags: Tags, action: Action) -> Option<u64> {
        let (last, bit) = self.locate(tags.last).filter(|_| tags.multiple)?;
        if last <= TURN_SPANS || action.open(&self.spans[last]) >> bit & 1 == 0 {
            return None;
        }
        let span = self.spans.range(TURN_SPANS..last).find(|span| action.open(span) != 0)?;
        Some(span.first_tag + u64::from(action.open(span).trailing_zeros()))
    }

    /// Spells "all" out, so that it cannot grow to take in later deliveries. `None` is no tag.
    pub(in crate::session) fn pin(&self, tags: Tags) -> Option<Tags> {
        if !(tags.multiple && tags.last == 0) {
            return Some(tags);
        }
        let last = |span: &TagSpan| {
            Some(span.first_tag + u64::from((span.pending & !span.reserved).checked_ilog2()?))
        };
        Some(Tags {
            last: self.spans.range(self.first_unreserved()..).rev().find_map(last)?,
            multiple: true,
        })
    }

    /// No span before this one has a tag that can be reserved.
    fn first_unreserved(&self) -> usize {
        self.spans.partition_point(|span| span.first_tag <= self.reserved_through).saturating_sub(1)
    }

    pub(super) fn drop_reservations(&mut self) {
        self.reserved_through = 0;
        self.spans.iter_mut().for_each(|span| span.reserved = 0);
    }

    /// Gives deliveries another time limit, where `timeout_ms` has one.
    pub(super) fn retime(&mut self, timeout_ms: impl Fn(&Origin) -> Option<u64>) {
        for TagSpan { origin, .. } in &mut self.spans {
            if let Some(ms) = timeout_ms(origin) {
                origin.deadline_ms = deadline_ms(origin.delivered_ms, ms);
            }
        }
        self.earliest_deadline_ms = 0;
    }

    /// A tag that the client has held for too long.
    pub(super) fn overdue(&mut self, now_ms: u64) -> Option<u64> {
        if now_ms <= self.earliest_deadline_ms {
            return None;
        }
        let first = self
            .spans
            .iter()
            .filter(|span| span.pending != 0)
            .min_by_key(|span| span.origin.deadline_ms);
        self.earliest_deadline_ms = first.map_or(u64::MAX, |span| span.origin.deadline_ms);
        let overdue = first.filter(|span| span.origin.deadline_ms < now_ms)?;
        Some(overdue.first_tag + u64::from(overdue.pending.trailing_zeros()))
    }

    /// Forgets all, and yields the queues that they came from.
    pub(super) fn clear(&mut self, gauges: &mut Gauges) -> impl Iterator<Item = QueueAddr> + use<> {
        gauges.tracking_bytes -= self.spans.len() * SPAN_BYTES;
        self.empty_spans = 0;
        std::mem::take(&mut self.spans)
            .into_iter()
            .filter(|span| span.pending != 0)
            .map(|span| span.origin.queue)
    }
}

/// The lowest `count` bits, for a count from 1 to 64.
fn low_bits(count: u64) -> u64 {
    u64::MAX >> (64 - count)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::ids::{QueueId, ShardId};
    use crate::message::tests::batch_of;

    fn deliver(unacked: &mut Unacked, gauges: &mut Gauges, seq: u64, bodies: &[&str]) {
        let queue = QueueAddr::new(ShardId(0), QueueId(1));
        let delivery = Delivery {
            queue,
            lane: LaneId(0),
            seq,
            redelivered: false,
            no_ack: false,
            annotations: Default::default(),
            batch: batch_of(bodies),
        };
        unacked.record(Origin::of(&delivery, None, 0, 0), &delivery, gauges);
    }

    fn ack(
        unacked: &mut Unacked,
        gauges: &mut Gauges,
        last: u64,
        multiple: bool,
    ) -> Option<Vec<(u64, u64, u64)>> {
        let mut settled = Vec::new();
        let note = |_, it: SeqRange| settled.push((it.seqs.start, it.seqs.end, it.body_bytes));
        unacked.apply(Tags { last, multiple }, Action::Settle, gauges, note).then_some(settled)
    }

    #[test]
    fn ack_multiple_skips_what_is_settled_and_counts_exact_bytes() {
        let (unacked, gauges) = (&mut Unacked::default(), &mut Gauges::default());
        deliver(unacked, gauges, 10, &["a", "b", "c", "long"]);
        assert_eq!(ack(unacked, gauges, 2, false), Some(vec![(11, 12, 1)]));
        assert_eq!(ack(unacked, gauges, 2, false), None);
        assert_eq!(
            ack(unacked, gauges, 4, true),
            Some(vec![(10, 11, 1), (12, 13, 1), (13, 14, 4)])
        );
        assert_eq!(gauges.tracking_bytes, 0);
    }

    #[test]
    fn a_transaction_reserves_on_from_its_last_multiple_ack_until_it_is_rolled_back() {
        let (unacked, gauges) = (&mut Unacked::default(), &mut Gauges::default());
        (0..100).for_each(|seq| deliver(unacked, gauges, 2 * seq, &["a", "b"]));
        let mut act = |unacked: &mut Unacked, last, action| {
            let mut count = 0;
            let tags = Tags { last, multiple: true };
            assert!(unacked.apply(tags, action, gauges, |_, it| count += it.count()));
            count
        };
        (1..=151).for_each(|tag| _ = act(unacked, tag, Action::Reserve));
        assert_eq!(unacked.first_unreserved(), 75);
        unacked.drop_reservations();
        [51, 101].into_iter().for_each(|tag| _ = act(unacked, tag, Action::Reserve));
        assert_eq!(act(unacked, 101, Action::SettleReserved), 101);
    }

    #[test]
    fn one_held_delivery_keeps_no_record_of_later_ones() {
        let (unacked, gauges) = (&mut Unacked::default(), &mut Gauges::default());
        deliver(unacked, gauges, 0, &["held"]);
        for seq in 1..1000 {
            deliver(unacked, gauges, seq, &["x"]);
            assert!(ack(unacked, gauges, seq + 1, false).is_some());
            assert!(unacked.spans.len() <= 2);
        }
    }
}
