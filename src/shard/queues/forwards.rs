//! Messages that queues have given up for the forwarder, and the window that bounds them.
//!
//! Each source has a line, and the lines are served in turn. A source may use no more of the window
//! than is still free, so one alone has half, each of three has a quarter, and a newcomer finds room.
//! The same rule bounds the bytes that wait in the lines.
//!
//! A large message waits in no line. It has the leases of its original and of its copy, which bound it,
//! and which reads may need long before a window comes back.
//!
//! On a full disk, a message keeps its sender's window until it has left the queue that withholds it. If
//! that queue sends it on, it is a **relay**, and would wait for the very window that it holds. So a relay
//! that has nothing on its way may send one batch beyond the window.

use std::collections::{BTreeSet, VecDeque};

use crate::base::ids::{IdMap, QueueId};
use crate::queue::Forward;

/// How many relays may be beyond the window at once.
const OVERDRAWN_MAX: usize = 8;

#[derive(Default)]
struct Line {
    unrouted: VecDeque<Forward>,
    unrouted_bytes: usize,
    /// Sent, and not yet taken by queues.
    sent_bytes: usize,
    /// Whether it has left the turns until some of `sent_bytes` come back.
    awaits_window: bool,
}

#[derive(Default)]
pub(in crate::shard) struct Forwards {
    /// What the queue that is acting adds to.
    fresh: Vec<Forward>,
    /// Large messages, which are routed first. Their sources had nothing unrouted before them.
    large: VecDeque<Forward>,
    /// By source. A line goes when it has no bytes of either kind.
    lines: IdMap<QueueId, Line>,
    /// The sources that have unrouted messages, and do not await their window.
    turns: VecDeque<QueueId>,
    /// The relays that have unrouted messages, and those that have lately gone beyond the window.
    relays: BTreeSet<QueueId>,
    overdrawn: Vec<QueueId>,
    /// These two are the sums over the lines, and `window_bytes` bounds each.
    unrouted_bytes: usize,
    sent_bytes: usize,
    window_bytes: usize,
    /// Set once the shard has told the others that it will send nothing more.
    is_halted: bool,
}

fn is_sending(lines: &IdMap<QueueId, Line>, source: QueueId) -> bool {
    lines.get(&source).is_some_and(|line| line.sent_bytes > 0)
}

impl Forwards {
    pub(super) fn new(window_bytes: usize) -> Self {
        Self { window_bytes, ..Self::default() }
    }

    /// How many more bytes of messages it takes from all queues together.
    #[inline]
    pub(super) fn room_bytes(&self) -> usize {
        if self.is_halted { 0 } else { self.window_bytes.saturating_sub(self.unrouted_bytes) }
    }

    /// How many of those it takes from one.
    #[inline]
    pub(super) fn room_bytes_for(&self, source: QueueId) -> usize {
        self.room_bytes().saturating_sub(self.unrouted_bytes_of(source)).div_ceil(2)
    }

    /// The same for a relay, which always has room for one message.
    pub(super) fn room_bytes_for_relay(&self, source: QueueId) -> usize {
        self.room_bytes_for(source).max(usize::from(!self.is_halted && !self.has_unrouted(source)))
    }

    /// For a queue that has just acted, and withholds messages.
    pub(super) fn note_relay(&mut self, source: QueueId) {
        self.relays.extend(self.has_unrouted(source).then_some(source));
    }

    /// Whether queues have yet to give back some of the source's window.
    pub(super) fn is_sending(&self, source: QueueId) -> bool {
        is_sending(&self.lines, source)
    }

    /// A relay that may go beyond the window now.
    fn next_relay(&self) -> Option<QueueId> {
        let is_sending = |id: &&QueueId| is_sending(&self.lines, **id);
        let has_room = || self.overdrawn.iter().filter(is_sending).count() < OVERDRAWN_MAX;
        self.relays.iter().find(|id| !is_sending(id)).filter(|_| has_room()).copied()
    }

    #[inline]
    fn unrouted_bytes_of(&self, source: QueueId) -> usize {
        self.lines.get(&source).map_or(0, |line| line.unrouted_bytes)
    }

    /// Whether the queue that is acting has messages here that are yet to be routed.
    #[inline]
    pub(super) fn has_unrouted(&self, source: QueueId) -> bool {
        !self.fresh.is_empty() || self.unrouted_bytes_of(source) > 0
    }

    /// [`Forwards::take_fresh`] must follow.
    #[inline]
    pub(super) fn fresh(&mut self) -> &mut Vec<Forward> {
        &mut self.fresh
    }

    #[inline]
    pub(super) fn take_fresh(&mut self) {
        if !self.fresh.is_empty() {
            for forward in std::mem::take(&mut self.fresh) {
                match forward.copy_room.is_some() && self.unrouted_bytes_of(forward.source.id) == 0
                {
                    true => self.large.push_back(forward),
                    false => self.count_in(&forward).push_back(forward),
                }
            }
        }
    }

    /// Returns the line to which the caller must add it.
    fn count_in(&mut self, forward: &Forward) -> &mut VecDeque<Forward> {
        let line = self.lines.entry(forward.source.id).or_default();
        if line.unrouted.is_empty() {
            self.turns.push_back(forward.source.id);
        }
        line.unrouted_bytes += forward.weight_bytes();
        self.unrouted_bytes += forward.weight_bytes();
        &mut line.unrouted
    }

    /// How many of the unrouted messages a restart would drop.
    pub(super) fn transient_count(&self) -> u64 {
        let unrouted = self.lines.values().flat_map(|line| &line.unrouted).chain(&self.large);
        let ranges = unrouted.map(|it| &it.outgoing.range);
        ranges.filter(|it| !it.lane.is_durable()).map(|it| it.count()).sum()
    }

    /// Whether a large message waits, or it is some source's turn and the window lets it send.
    #[inline]
    pub(in crate::shard) fn has_next(&self) -> bool {
        let is_due = !self.turns.is_empty()
            && (self.sent_bytes < self.window_bytes || self.next_relay().is_some());
        (is_due || !self.large.is_empty()) && !self.is_halted
    }

    /// The next batch of the source whose turn it is, unless that has used its part of the window.
    pub(super) fn pop(&mut self) -> Option<Forward> {
        if !self.large.is_empty() {
            return self.large.pop_front();
        }
        let source = match self.sent_bytes < self.window_bytes {
            true => self.turns.pop_front().expect("it has a next"),
            false => self.overdraw(),
        };
        let line = self.lines.get_mut(&source).expect("a turn goes with a line");
        if line.sent_bytes >= self.window_bytes.saturating_sub(self.sent_bytes).max(1) {
            line.awaits_window = true;
            return None;
        }
        let forward = line.unrouted.pop_front().expect("an empty line has no turn");
        line.unrouted_bytes -= forward.weight_bytes();
        self.unrouted_bytes -= forward.weight_bytes();
        if !line.unrouted.is_empty() {
            self.turns.push_back(source);
            return Some(forward);
        }
        if line.sent_bytes == 0 {
            self.lines.remove(&source);
        }
        self.relays.remove(&source);
        Some(forward)
    }

    /// Takes the next relay out of the turns.
    #[cold]
    fn overdraw(&mut self) -> QueueId {
        let source = self.next_relay().expect("it has a next");
        self.turns.retain(|&id| id != source);
        self.overdrawn.retain(|&id| is_sending(&self.lines, id));
        self.overdrawn.push(source);
        source
    }

    /// Takes back the part that one turn had no time for.
    pub(in crate::shard) fn put_back(&mut self, rest: Forward) {
        self.count_in(&rest).push_front(rest);
    }

    pub(in crate::shard) fn take_window(&mut self, source: QueueId, bytes: usize) {
        if bytes > 0 {
            self.lines.entry(source).or_default().sent_bytes += bytes;
            self.sent_bytes += bytes;
        }
    }

    pub(super) fn return_window(&mut self, source: QueueId, bytes: usize) {
        self.sent_bytes = self.sent_bytes.strict_sub(bytes);
        let Some(line) = self.lines.get_mut(&source) else { return assert_eq!(bytes, 0) };
        line.sent_bytes = line.sent_bytes.strict_sub(bytes);
        if std::mem::take(&mut line.awaits_window) {
            self.turns.push_back(source);
        } else if line.sent_bytes == 0 && line.unrouted.is_empty() {
            self.lines.remove(&source);
        }
    }

    /// Drops what is unrouted of the sources that this shard no longer leads.
    pub(super) fn abandon(&mut self, is_gone: impl Fn(QueueId) -> bool) {
        self.large.retain(|it| !is_gone(it.source.id));
        self.turns.retain(|&source| !is_gone(source));
        self.relays.retain(|&source| !is_gone(source));
        self.lines.retain(|&source, line| {
            if is_gone(source) {
                self.unrouted_bytes -= line.unrouted_bytes;
                *line = Line { sent_bytes: line.sent_bytes, ..Line::default() };
            }
            line.sent_bytes > 0 || !line.unrouted.is_empty()
        });
    }

    pub(in crate::shard) fn halt(&mut self) {
        self.is_halted = true;
    }

    pub(super) fn used_bytes(&self) -> usize {
        self.sent_bytes + self.unrouted_bytes
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::ids::LaneId;
    use crate::base::lease::Lease;
    use crate::base::memory::Pool;
    use crate::command::SeqRange;
    use crate::message::tests::batch_of;
    use crate::queue::{ForwardCause, OutgoingRange};
    use crate::topology::QueueDef;

    const BUSY: QueueId = QueueId(1);
    const OTHER: QueueId = QueueId(2);

    fn forward_from(id: QueueId) -> Forward {
        let range = SeqRange { lane: LaneId(0), seqs: 0..1, body_bytes: 1 };
        Forward {
            source: QueueDef { id, ..QueueDef::default() }.into(),
            outgoing: OutgoingRange::new(range, ForwardCause::DelayEnded, 0),
            batch: batch_of(&["a"]),
            copy_room: None,
            is_tentative: false,
        }
    }

    fn add(forwards: &mut Forwards, id: QueueId) {
        forwards.fresh().push(forward_from(id));
        forwards.take_fresh();
    }

    fn next(forwards: &mut Forwards) -> Option<QueueId> {
        forwards.pop().map(|it| it.source.id)
    }

    #[test]
    fn a_source_with_a_full_line_leaves_room_and_every_second_turn_to_another() {
        let forwards = &mut Forwards::new(10_000);
        while forwards.room_bytes_for(BUSY) > 0 {
            add(forwards, BUSY);
        }
        assert!(forwards.room_bytes_for(OTHER) > 2000);
        add(forwards, OTHER);
        assert_eq!([(); 3].map(|()| next(forwards).unwrap()), [BUSY, OTHER, BUSY]);
    }

    #[test]
    fn a_relay_sends_one_batch_at_a_time_beyond_a_full_window() {
        let forwards = &mut Forwards::new(10_000);
        forwards.take_window(BUSY, 10_000);
        [BUSY, OTHER, OTHER].into_iter().for_each(|id| add(forwards, id));
        assert!(!forwards.has_next());
        forwards.note_relay(OTHER);
        for _ in 0..2 {
            assert!(forwards.has_next() && next(forwards) == Some(OTHER));
            forwards.take_window(OTHER, 100);
            assert!(!forwards.has_next());
            forwards.return_window(OTHER, 100);
        }
        assert!(!forwards.has_next());
    }

    #[test]
    fn a_large_message_waits_for_no_window() {
        let forwards = &mut Forwards::new(10_000);
        forwards.take_window(BUSY, 10_000);
        let copy_room = Lease::at_once(&Pool::new(1 << 30), 1, 0);
        forwards.fresh().push(Forward { copy_room, ..forward_from(OTHER) });
        add(forwards, OTHER);
        assert!(forwards.has_next() && forwards.pop().is_some_and(|it| it.copy_room.is_some()));
        assert!(!forwards.has_next());
    }

    #[test]
    fn a_source_that_has_half_of_the_window_waits_and_another_does_not() {
        let forwards = &mut Forwards::new(10_000);
        forwards.take_window(BUSY, 5000);
        [BUSY, OTHER].into_iter().for_each(|id| add(forwards, id));
        assert_eq!([next(forwards), next(forwards)], [None, Some(OTHER)]);
        assert!(!forwards.has_next());
        forwards.return_window(BUSY, 5000);
        assert_eq!(next(forwards), Some(BUSY));
        assert!(forwards.lines.is_empty());
    }
}
