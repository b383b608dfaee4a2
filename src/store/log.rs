//! A log: the numbered messages of one lane of a queue, wherever they are kept.

use std::ops::Range;

use super::bookmark::Bookmark;
use super::cache::{Backing, Cache, Chunk};
use super::death::Death;
use super::disk::Damage;
use super::lists::ListCursor;
use super::record::{Attempts, LogState};
use super::segment_index::SegmentIndex;
use super::ttl_history::TtlHistory;
use crate::base::ranges::Ranges;
use crate::message::Message;

/// Each live message is in a chunk, in an extent, or in both.
#[derive(Default)]
pub struct Log {
    pub(super) state: LogState,
    pub(super) cache: Cache,
    pub(super) index: SegmentIndex,
    pub(super) durable: bool,
    /// No replay of the journals finds a live message below this.
    pub(super) replayed_head: u64,
    /// No unsaved chunk ends at or before this.
    pub(super) unsaved_from: u64,
    /// Set while the log waits for its turn to spill. The chunks below this number are spilled.
    pub(super) spill_below: Option<u64>,
    /// Whether that spill is large enough for a file of its own.
    pub(super) spills_alone: bool,
    /// A checkpoint has seen the messages below this. The next does not copy them forward again.
    pub(super) copied_below: u64,
    /// Whether any message has been settled since then.
    pub(super) is_consumed: bool,
    /// Whether the log has been appended to or read since the last scan.
    pub(super) active: bool,
    /// Whether the next scan visits it.
    pub(super) is_listed: bool,
    pub(super) list_cursor: ListCursor,
    /// A stream is trimmed and entered by spans, which are therefore kept short.
    pub(super) is_stream: bool,
    /// How many of a stream's consumers read it from the disk.
    pub(super) readers: u32,
    /// The weight of the saved chunks that the last eviction left, as they had yet to be read.
    pub(super) unread_bytes: usize,
    pub(super) bookmark: Option<Box<Bookmark>>,
    /// The message for which a read was last begun.
    pub(super) missed: Option<u64>,
    /// A message that had to be read twice in a row, and is not evicted until the next scan. Its
    /// queue may need it together with the head of another lane, and would otherwise read for ever.
    pub(super) pinned: Option<u64>,
    /// The large message that has last found no room for its copy.
    pub(super) uncopied: Option<u64>,
    pub(super) damage: Option<Box<Damage>>,
}

/// Messages that lie together, in memory or on disk.
pub struct Span {
    pub seqs: Range<u64>,
    pub body_bytes: u64,
    /// Its part of [`Log::stored_bytes`].
    pub stored_bytes: u64,
    /// When the newest was enqueued.
    pub last_ms: u64,
}

impl Log {
    pub fn next_seq(&self) -> u64 {
        self.state.next_seq
    }

    /// The messages that are not settled.
    pub fn live(&self) -> &Ranges {
        &self.state.live
    }

    pub fn body_bytes(&self) -> u64 {
        self.state.body_bytes
    }

    /// What its spans take in segments, or will. A batch that logs share counts in each.
    pub fn stored_bytes(&self) -> u64 {
        (self.index.total_bytes() + self.cache.unsaved_bytes()) as u64
    }

    /// The live messages that were delivered before.
    pub fn attempts(&self) -> &Ranges<Attempts> {
        &self.state.attempts
    }

    /// The live messages of a durable log that are dead letters.
    pub fn dead(&self) -> &Ranges<Death> {
        &self.state.dead
    }

    /// What [`super::Store::note_refusal`] has been given for the live messages of a durable log.
    pub fn refusals(&self) -> Option<&super::refusals::Refusals> {
        self.state.refusals.as_deref()
    }

    /// What [`super::Store::set_ttls`] was last given, in this start or an earlier one.
    pub fn queue_ttls(&self) -> &TtlHistory {
        &self.state.ttls
    }

    pub fn has_ttls(&self) -> bool {
        self.state.has_ttls
    }

    pub(super) fn cached_bytes(&self) -> usize {
        self.cache.weight(Backing::Unsaved) + self.cache.weight(Backing::Saved)
    }

    /// About what its scattered numbers take in memory.
    pub fn ranges_bytes(&self) -> usize {
        let LogState { live, attempts, dead, refusals, .. } = &self.state;
        live.heap_bytes()
            + attempts.heap_bytes()
            + dead.heap_bytes()
            + refusals.as_ref().map_or(0, |it| it.heap_bytes())
    }

    /// The number after the last message that is in a segment.
    pub fn spilled_end(&self) -> u64 {
        self.index.after(0).next_back().map_or(0, |extent| extent.seqs.end)
    }

    /// The message, if it is in memory. This begins no read.
    pub fn peek(&self, seq: u64) -> Option<Message<'_>> {
        let chunk = self.cache.overlapping(seq..seq + 1).next()?;
        chunk.batch.messages().nth((seq - chunk.seq) as usize)
    }

    /// Its queue has no more need of these messages in memory.
    #[inline]
    pub(super) fn unpin(&mut self, seqs: Range<u64>) {
        self.pinned.take_if(|it| seqs.contains(it));
    }

    /// The chunk that an eviction leaves.
    pub(super) fn pinned_chunk(&self) -> Option<&Chunk> {
        let seq = self.pinned?;
        self.cache.overlapping(seq..seq + 1).find(|chunk| chunk.backing == Backing::Saved)
    }

    pub(super) fn evict_saved(&mut self) {
        self.evict_saved_if(|_| true);
    }

    /// Evicts what has been read, once that may be more than `kept_bytes`. What has been read ahead
    /// stays, as it may be another reader's.
    pub(super) fn evict_read(&mut self, kept_bytes: usize) {
        self.unread_bytes = self.unread_bytes.min(self.cache.weight(Backing::Saved));
        if self.cache.weight(Backing::Saved) > self.unread_bytes + kept_bytes {
            let has_many_readers = self.readers > 1;
            self.evict_saved_if(|chunk| chunk.is_read_through() || !has_many_readers);
        }
    }

    fn evict_saved_if(&mut self, is_unwanted: impl Fn(&Chunk) -> bool) {
        if self.cache.weight(Backing::Saved) > 0 {
            self.cache.remove_if(0..u64::MAX, |chunk| {
                chunk.backing == Backing::Saved
                    && is_unwanted(chunk)
                    && self.pinned.is_none_or(|seq| !chunk.seqs().contains(&seq))
            });
            self.cache.shrink();
        }
        self.unread_bytes = self.cache.weight(Backing::Saved);
    }

    /// The first span that ends after `seq`. Finding it needs no read from disk.
    pub fn span_from(&self, seq: u64) -> Option<Span> {
        let on_disk = self.index.after(seq).next().map(|extent| Span {
            seqs: extent.seqs.clone(),
            body_bytes: extent.body_bytes.into(),
            stored_bytes: extent.total_bytes() as u64,
            last_ms: extent.last_ms,
        });
        let before = on_disk.as_ref().map_or(u64::MAX, |span| span.seqs.start);
        let in_memory = self.cache.overlapping(seq..before).next().map(|chunk| Span {
            seqs: chunk.seqs(),
            body_bytes: chunk.batch.body_bytes(),
            stored_bytes: chunk.stored_bytes() as u64,
            last_ms: chunk.stamp.at_ms,
        });
        in_memory.or(on_disk)
    }

    /// Where the newest span begins.
    pub fn last_span_seq(&self) -> Option<u64> {
        let on_disk = self.index.after(0).next_back().map(|extent| extent.seqs.start);
        on_disk.max(self.cache.last().map(|chunk| chunk.seq))
    }
}

#[cfg(test)]
mod tests {
    use crate::store::testing::*;

    #[test]
    fn settling_removes_messages_their_bytes_and_at_last_their_memory() {
        let mut test = TestStore::new();
        test.append(4);
        test.settle(1..3);
        assert_eq!((test.live(), test.store.log(LOG).body_bytes()), (vec![0, 3], 2000));
        test.settle(0..1);
        test.settle(3..4);
        assert_eq!((test.store.held_bytes(), test.store.log(LOG).next_seq()), (0, 4));
    }

    #[test]
    fn spans_cover_the_log_in_order_across_disk_and_memory() {
        let mut test = TestStore::new();
        test.append(40);
        test.flush();
        test.append(2);
        let log = test.store.log(LOG);
        assert!(!log.index.is_empty());
        let spans = std::iter::successors(log.span_from(0), |span| log.span_from(span.seqs.end));
        assert!(spans.flat_map(|span| span.seqs).eq(0..42));
        assert_eq!(log.last_span_seq(), Some(41));
    }
}
