//! Answering the admin thread. A list comes a slice at a time, and the next is asked for only
//! when the last has arrived, so clients are served in between.

use std::time::Duration;

use super::Shard;
use crate::base::error::ErrorKind;
use crate::command::AdminRequest;
use crate::stats::{Activity, SYNC_BOUNDS_MICROS, ShardReport};

impl Shard {
    /// The driver gives this for each sync of the journal.
    pub fn note_sync(&mut self, took: Duration) {
        self.cx.counters.syncs.add(&SYNC_BOUNDS_MICROS, 1, took.as_micros() as u64);
    }

    pub(super) fn answer_inquiry(&mut self, inquiry: AdminRequest) {
        match inquiry {
            AdminRequest::Totals(responder) => responder.send(self.totals()),
            AdminRequest::Activity(from, responder) => responder.send(Activity {
                exchanges: std::mem::take(&mut self.cx.exchange_counts),
                unroutable: std::mem::take(&mut self.cx.unroutable),
                now_ms: self.cx.now_ms,
                ..self.queues.take_reports(from, &mut self.store)
            }),
            AdminRequest::Connections(from_slot, responder) => {
                responder.send(self.clients.reports(from_slot, &self.cx))
            }
            AdminRequest::Browse(id, request, responder) => {
                self.with_queue(id, |queue, cx| queue.browse(request, responder, cx));
                self.queues.touch(id);
            }
            AdminRequest::Redrive(id, order, responder) => {
                self.with_queue(id, |queue, cx| {
                    if !queue.is_damaged() {
                        responder.send(queue.redrive(order, cx));
                    }
                });
                self.queues.touch(id);
            }
            AdminRequest::Close { connection, reason, done } => {
                let (found, reason) =
                    (self.clients.touch(connection), ErrorKind::ConnectionForced.because(reason));
                done.send(found.map(|it| it.close(reason.into(), &mut self.cx)).is_some());
            }
        }
    }

    /// It visits each channel, as every tick does, and no queue.
    fn totals(&self) -> ShardReport {
        let gauges = &self.cx.gauges;
        let mut totals = ShardReport {
            counters: self.cx.counters.clone(),
            consumers: gauges.consumers as u64,
            dropped_replies: self.clients.dropped_replies,
            dropped_dead_letters: self.forwarder.dropped,
            memory: [
                ("messages", self.store.held_bytes()),
                ("publishing", gauges.publishing_bytes),
                ("staging", gauges.staged_bytes),
                ("tracking", gauges.tracking_bytes),
            ],
            is_disk_full: gauges.full_disks > 0,
            ..ShardReport::default()
        };
        self.clients.connections().for_each(|connection| connection.add_to(&mut totals));
        self.clients.moves.complete(&mut totals);
        totals
    }
}
