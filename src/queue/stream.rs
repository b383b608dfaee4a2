//! `x-queue-type=stream`: one lane that consumers read without changing, and that retention trims.

use super::{Context, Queue};
use crate::command::{Delivery, ToSession};
use crate::message::{Batch, BatchMeta, Message, TableBuf, Value};
use crate::stats::Event;
use crate::store::{LogKey, Store};
use crate::topology::{ConsumerArguments, StreamFilter, StreamOffset};

/// A consumer's place in the stream.
pub(super) struct Reader {
    seq: u64,
    /// Older messages are passed over.
    since_ms: u64,
    filter: Option<StreamFilter>,
}

impl Reader {
    fn wants(&self, message: Message) -> bool {
        self.filter.as_ref().is_none_or(|filter| {
            match message.header("x-stream-filter-value").and_then(Value::as_string) {
                Some(value) => filter.values.contains(value),
                None => filter.match_unfiltered,
            }
        })
    }

    /// Goes past `batch`, and returns those of its messages that it wants, each with its offset.
    fn read(&mut self, batch: &Batch) -> Option<Batch> {
        let mut frames = Vec::with_capacity(batch.frames().len() + 32 * batch.count() as usize);
        let mut headers = TableBuf::default();
        for (seq, message) in (self.seq..).zip(batch.messages()).filter(|it| self.wants(it.1)) {
            message.write_with_header(
                &mut frames,
                &mut headers,
                "x-stream-offset",
                Value::I64(seq as i64),
            );
        }
        self.seq += u64::from(batch.count());
        Batch::parse(frames.into(), batch.meta).map(Batch::without_bcc)
    }
}

impl Queue {
    fn stream_log(&mut self, store: &mut Store) -> LogKey {
        self.lanes.open(self.lane_for(BatchMeta::default()), store).key
    }

    pub(super) fn stream_length(&self, store: &Store) -> u64 {
        self.lanes.iter().map(|lane| store.log(lane.key).live().count()).sum()
    }

    pub(super) fn reader(&mut self, arguments: ConsumerArguments, store: &mut Store) -> Reader {
        let key = self.stream_log(store);
        let log = store.log(key);
        let (seq, since_ms) = match arguments.offset {
            StreamOffset::First => (0, 0),
            StreamOffset::Last => (log.last_span_seq().unwrap_or(0), 0),
            StreamOffset::Next => (log.next_seq(), 0),
            StreamOffset::Number(seq) => (seq, 0),
            StreamOffset::SinceMs(since_ms) => {
                let mut spans =
                    std::iter::successors(log.span_from(0), |it| log.span_from(it.seqs.end));
                let first = spans.find(|span| span.last_ms >= since_ms);
                first.map_or((log.next_seq(), 0), |span| (span.seqs.start, since_ms))
            }
        };
        Reader { seq, since_ms, filter: arguments.filter }
    }

    pub(super) fn feed_readers(&mut self, cx: &mut Context) {
        let key = self.stream_log(cx.store);
        // A chunk for each in turn, so that one far behind keeps none of the others waiting.
        let mut moved = true;
        while std::mem::take(&mut moved) {
            for (&addr, consumer) in self.consumers.iter_mut().filter(|it| it.1.capacity() > 0) {
                let from = consumer.reader.as_ref().map_or(0, |reader| reader.seq);
                let Some((seqs, ())) = cx.store.log(key).live().within(from..u64::MAX).next()
                else {
                    continue;
                };
                let (seq, count) = (seqs.start, (seqs.end - seqs.start).min(consumer.capacity()));
                if cx.store.chunk(key, seq).is_none() || consumer.asks_leave(addr, count, cx) {
                    continue;
                }
                let (Some(chunk), Some(reader)) = (cx.store.chunk(key, seq), &mut consumer.reader)
                else {
                    continue;
                };
                moved = true;
                if chunk.stamp.at_ms < reader.since_ms {
                    reader.seq = chunk.seqs().end;
                    continue;
                }
                let batch = chunk.take(seq..seq + count, consumer.window_bytes as usize);
                (reader.seq, reader.since_ms) = (seq, 0);
                cx.turn.spend(batch.frames().len());
                if let Some(batch) = reader.read(&batch) {
                    consumer.charge(batch.count(), batch.frames().len());
                    let event = if consumer.no_ack { Event::DeliverNoAck } else { Event::Deliver };
                    self.counts.delivered(event, batch.count(), false);
                    self.ages.delivered(chunk.stamp, batch.count(), cx.now_ms);
                    let delivery = Delivery {
                        queue: self.def.addr(),
                        lane: key.lane,
                        seq,
                        redelivered: false,
                        no_ack: false,
                        batch,
                    };
                    cx.outbox.to_session(addr.channel, ToSession::Deliver(addr.id, delivery));
                }
            }
            moved = moved && cx.turn.step();
        }
    }

    /// Drops the oldest messages while they are too old, or the rest are enough by size. The
    /// newest span always stays, as the last segment does in RabbitMQ.
    pub(super) fn retain(&mut self, cx: &mut Context) {
        let (max_bytes, max_age_ms) =
            (self.settings().max_length_bytes, self.settings().max_age_ms);
        if max_bytes.is_none() && max_age_ms.is_none() {
            return;
        }
        let key = self.stream_log(cx.store);
        loop {
            let log = cx.store.log(key);
            let Some(live) = log.live().first() else { return };
            let Some(span) = log.span_from(live.start).filter(|it| it.seqs.end < log.next_seq())
            else {
                return;
            };
            let is_spare = max_bytes
                .is_some_and(|max| log.body_bytes().saturating_sub(span.body_bytes) >= max);
            let stale_ms = max_age_ms.map(|age_ms| span.last_ms.saturating_add(age_ms));
            if !is_spare && stale_ms.is_none_or(|at_ms| at_ms > cx.now_ms) {
                return stale_ms.into_iter().for_each(|at_ms| self.wake_at(at_ms));
            }
            if !cx.turn.step() {
                return;
            }
            cx.store.settle(key, live.start..span.seqs.end, span.body_bytes);
        }
    }
}
