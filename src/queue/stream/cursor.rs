//! A consumer's place in a stream, and its filter.

use std::ops::Range;

use crate::base::ranges::Ranges;
use crate::message::{Annotations, Batch, Message, Value};
use crate::store::{Chunk, Log, LogKey, Store};
use crate::topology::{ConsumerArguments, StreamFilter, StreamOffset};

pub(in crate::queue) struct Cursor {
    next_seq: u64,
    /// Older messages are skipped, until the first one has been read.
    since_ms: u64,
    filter: Option<Box<StreamFilter>>,
}

impl Cursor {
    pub(super) fn new(arguments: &ConsumerArguments, key: LogKey, store: &Store) -> Self {
        let log = store.log(key);
        let (next_seq, since_ms) = match arguments.offset {
            StreamOffset::First => (0, 0),
            StreamOffset::Last => (store.last_span_seq(key).unwrap_or(0), 0),
            StreamOffset::Next => (log.next_seq(), 0),
            StreamOffset::Number(seq) => (seq, 0),
            StreamOffset::SinceMs(since_ms) => {
                let mut spans = std::iter::successors(store.span_from(key, 0), |it| {
                    store.span_from(key, it.seqs.end)
                });
                let first = spans.find(|span| span.last_ms >= since_ms);
                first.map_or((log.next_seq(), 0), |span| (span.seqs.start, since_ms))
            }
        };
        Self { next_seq, since_ms, filter: arguments.filter.clone().map(Box::new) }
    }

    /// What would make another cursor begin here.
    pub(in crate::queue) fn offset(&self) -> StreamOffset {
        if self.since_ms == 0 {
            StreamOffset::Number(self.next_seq)
        } else {
            StreamOffset::SinceMs(self.since_ms)
        }
    }

    pub(super) fn is_before(&self, seq: u64) -> bool {
        self.next_seq < seq
    }

    /// The next messages to read. Retention may have removed some before them.
    pub(super) fn unread(&self, log: &Log) -> Option<Range<u64>> {
        log.live().within(self.next_seq..u64::MAX).next().map(|(seqs, ())| seqs)
    }

    /// Moves past a chunk that came before the consumer's starting time. Returns whether it did.
    pub(super) fn skip_if_too_old(&mut self, chunk: &Chunk) -> bool {
        let is_too_old = chunk.stamp.at_ms < self.since_ms;
        if is_too_old {
            self.next_seq = chunk.seqs().end;
        }
        is_too_old
    }

    /// Moves past `batch`, which begins at `seq`. Returns those of its messages that pass the
    /// filter, and their offsets.
    pub(super) fn read(&mut self, seq: u64, batch: Batch) -> Option<(Batch, Annotations)> {
        debug_assert!(seq >= self.next_seq, "a cursor only moves forward");
        (self.next_seq, self.since_ms) = (seq + u64::from(batch.count()), 0);
        let passes_whole = |it| batch.is_leased() && batch.messages().all(|one| passes(one, it));
        let Some(filter) = self.filter.as_ref().filter(|&it| !passes_whole(it)) else {
            return Some((
                batch,
                Annotations::StreamOffsets(std::iter::once(seq..self.next_seq).collect()),
            ));
        };
        let (mut frames, mut offsets) = (Vec::new(), Ranges::default());
        for (seq, message) in
            (seq..).zip(batch.messages()).filter(|&(_, message)| passes(message, filter))
        {
            frames.extend_from_slice(message.frames);
            offsets.insert(seq..seq + 1);
        }
        let offsets = Annotations::StreamOffsets(
            offsets.within(0..u64::MAX).map(|(seqs, ())| seqs).collect(),
        );
        Some((Batch::parse(frames.into(), batch.meta)?, offsets))
    }
}

fn passes(message: Message, filter: &StreamFilter) -> bool {
    match message.header("x-stream-filter-value").and_then(Value::as_string) {
        Some(value) => filter.values.contains(value),
        None => filter.match_unfiltered,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::command::Outcome;
    use crate::queue::rig::{Rig, subscription};
    use crate::topology::QueueKind;

    #[test]
    fn each_consumer_reads_from_its_own_offset_and_removes_nothing() {
        let rig = &mut Rig::new(|def| def.kind = QueueKind::Stream);
        rig.publish("a b");
        rig.advance_to(10);
        rig.publish("c");
        let cases = [
            (StreamOffset::First, "a b c"),
            (StreamOffset::Number(1), "b c"),
            (StreamOffset::SinceMs(5), "c"),
            (StreamOffset::Next, ""),
        ];
        for (id, (offset, expected)) in (0..).zip(cases) {
            let mut terms = subscription(id, 9);
            terms.arguments.offset = offset;
            rig.subscribe(terms);
            assert_eq!(rig.settle_deliveries(Outcome::Reject), expected);
        }
        assert_eq!(rig.report().ready, 3);
    }
}
