//! A shard's taps, each of which sends the admin thread a few messages a second.

use crate::base::ids::{ExchangeId, QueueId};
use crate::base::limits::{TAP_LEASE_MS, TAP_PROPERTIES_MAX_BYTES};
use crate::base::text::cut;
use crate::command::{Tap, TapPoint, Tapped};
use crate::message::{self, Annotations, BCC, Batch, BatchMeta, Message, Properties};

const SECOND_MS: u64 = 1000;

struct OpenTap {
    terms: Tap,
    ends_ms: u64,
    /// How many more messages it takes until `refill_ms`.
    allowance: usize,
    refill_ms: u64,
}

impl OpenTap {
    fn show(&mut self, message: Message, at_ms: u64) {
        self.allowance -= 1;
        let lacks_headers = message.property_bytes().len() > TAP_PROPERTIES_MAX_BYTES;
        let whole = message.properties();
        let properties = Properties { headers: whole.headers.filter(|_| !lacks_headers), ..whole };
        let (mut frames, body) = (Vec::new(), cut(message.body(), self.terms.body_max_bytes));
        message::write(&mut frames, message.exchange(), message.routing_key(), &properties, body);
        let has_bcc = properties.headers.is_some_and(|it| it.get(BCC).is_some());
        let copy = Message::first_of(&frames).expect("it has just been written");
        let batch = Batch::copy_of(copy, BatchMeta { has_bcc, ..Default::default() })
            .for_client(&Annotations::None);
        self.terms.sink.send(Tapped {
            batch,
            body_bytes: message.body_bytes,
            lacks_headers,
            at_ms,
        });
    }
}

#[derive(Default)]
pub struct Taps(Vec<OpenTap>);

impl Taps {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Opens a tap, or makes the one with its id last longer or end.
    pub fn open(&mut self, terms: Tap, now_ms: u64) {
        if terms.rate == 0 {
            return self.0.retain(|it| it.terms.id != terms.id);
        }
        let ends_ms = now_ms + TAP_LEASE_MS;
        match self.0.iter_mut().find(|it| it.terms.id == terms.id) {
            Some(tap) => tap.ends_ms = ends_ms,
            None => self.0.push(OpenTap {
                allowance: terms.rate,
                terms,
                ends_ms,
                refill_ms: now_ms + SECOND_MS,
            }),
        }
    }

    pub fn tick(&mut self, now_ms: u64) {
        self.0.retain(|tap| tap.ends_ms > now_ms);
        for tap in self.0.iter_mut().filter(|tap| tap.refill_ms <= now_ms) {
            (tap.allowance, tap.refill_ms) = (tap.terms.rate, now_ms + SECOND_MS);
        }
    }

    /// For a message that has passed some exchanges. Returns whether a tap of those takes more.
    pub(super) fn show_routed(
        &mut self,
        message: Message,
        has_passed: impl Fn(ExchangeId) -> bool,
        wall_ms: u64,
    ) -> bool {
        let is_meant = |tap: &&mut OpenTap| {
            tap.allowance > 0 && matches!(tap.terms.point, TapPoint::Exchange(id) if has_passed(id))
        };
        self.0.iter_mut().filter(is_meant).fold(false, |takes_more, tap| {
            tap.show(message, wall_ms);
            takes_more || tap.allowance > 0
        })
    }

    /// For a batch that is offered to these queues.
    #[cold]
    pub fn show_entering(&mut self, batch: &Batch, queues: &[QueueId], wall_ms: u64) {
        for tap in &mut self.0 {
            if matches!(tap.terms.point, TapPoint::Queue(id) if queues.contains(&id)) {
                batch.messages().take(tap.allowance).for_each(|message| tap.show(message, wall_ms));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::{Arc, mpsc};

    use super::*;
    use crate::command::Responder;
    use crate::message::tests::batch_of;

    #[test]
    fn a_tap_takes_its_rate_each_second_until_its_lease_ends() {
        let ((sender, shown), mut taps) = (mpsc::channel(), Taps::default());
        let sink =
            Responder(Arc::new(move |it: Tapped| sender.send(it.batch.body_bytes()).unwrap()));
        taps.open(
            Tap { id: 1, point: TapPoint::Queue(QueueId(1)), rate: 2, body_max_bytes: 2, sink },
            0,
        );
        for (now_ms, sizes) in [(0, &[1, 2][..]), (999, &[]), (1000, &[1, 2]), (TAP_LEASE_MS, &[])]
        {
            taps.tick(now_ms);
            taps.show_entering(&batch_of(&["other"]), &[QueueId(2)], 0);
            taps.show_entering(&batch_of(&["aé", "abc", "x"]), &[QueueId(1)], 0);
            assert_eq!(Vec::from_iter(shown.try_iter()), sizes, "at {now_ms}");
        }
        assert!(taps.is_empty());
    }
}
