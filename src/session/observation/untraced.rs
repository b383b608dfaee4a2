//! Deliveries whose traces have yet to be made.
//!
//! A trace can be many times the size of its message, so a delivery waits here as it is. Its consumer
//! gets no new window meanwhile, and its bytes count as output, which also holds back gets.

use std::collections::{BTreeMap, VecDeque};

use crate::base::ids::{ConsumerAddr, Name};
use crate::message::{Batch, TableBuf};
use crate::session::Gauges;

pub(super) struct UntracedDelivery {
    pub batch: Batch,
    pub vhost: Name,
    /// What each of its traces has.
    pub key: Vec<u8>,
    pub headers: TableBuf,
    /// A get has none.
    pub consumer: Option<ConsumerAddr>,
}

impl UntracedDelivery {
    fn bytes(&self) -> usize {
        let headers_bytes = self.headers.as_table().as_bytes().len();
        2 * size_of::<Self>() + self.batch.unleased_bytes() + self.key.len() + headers_bytes
    }
}

#[derive(Default)]
pub struct Untraced {
    line: VecDeque<UntracedDelivery>,
    /// How many of those each consumer has.
    counts: BTreeMap<ConsumerAddr, usize>,
}

impl Untraced {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.line.is_empty()
    }

    pub(in crate::session) fn has_any_of(&self, consumer: ConsumerAddr) -> bool {
        self.counts.contains_key(&consumer)
    }

    pub(super) fn push_back(&mut self, delivery: UntracedDelivery, gauges: &mut Gauges) {
        self.count(&delivery, gauges);
        self.line.push_back(delivery);
    }

    /// For the rest of one that has just been taken.
    pub(super) fn push_front(&mut self, delivery: UntracedDelivery, gauges: &mut Gauges) {
        self.count(&delivery, gauges);
        self.line.push_front(delivery);
    }

    fn count(&mut self, delivery: &UntracedDelivery, gauges: &mut Gauges) {
        gauges.output_bytes += delivery.bytes();
        if let Some(consumer) = delivery.consumer {
            *self.counts.entry(consumer).or_default() += 1;
        }
    }

    pub(super) fn pop_front(&mut self, gauges: &mut Gauges) -> Option<UntracedDelivery> {
        let delivery = self.line.pop_front()?;
        gauges.output_bytes -= delivery.bytes();
        if let Some(consumer) = delivery.consumer {
            let count = self.counts.get_mut(&consumer).expect("it was counted");
            *count -= 1;
            if *count == 0 {
                self.counts.remove(&consumer);
            }
        }
        if self.line.is_empty() {
            self.line.shrink_to(64);
        }
        Some(delivery)
    }
}
