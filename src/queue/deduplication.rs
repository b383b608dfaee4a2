//! `x-message-deduplication`: a message with an id that was lately seen is confirmed and dropped.

use hashbrown::HashSet;
use xxhash_rust::xxh3::{xxh3_128, xxh3_128_with_seed};

use super::context::Context;
use super::history;
use super::incoming::IncomingBatch;
use crate::message::{Batch, Message, TableBuf, Value};
use crate::store::{SeenId, Store};
use crate::topology::{Deduplication, QueueDef};

/// The hash of a message's deduplication header.
pub(super) type IdHash = [u8; 16];

/// A message's id and how long to remember it, if it has one.
pub(super) fn seen_id(rule: &Deduplication, message: Message, now_ms: u64) -> Option<SeenId> {
    let headers = message.properties().headers?;
    let id = match headers.get(&*rule.header)? {
        Value::String(text) => xxh3_128(text),
        other => {
            let value = other.as_integer().map_or(other, Value::I64);
            xxh3_128_with_seed(TableBuf::default().with("", value).as_table().as_bytes(), 1)
        }
    };
    let own_ttl = headers.get("x-cache-ttl").and_then(Value::as_integer);
    let ttl_ms = own_ttl.and_then(|ms| u64::try_from(ms).ok()).or(rule.ttl_ms);
    Some(SeenId { id: id.to_le_bytes(), until_ms: ttl_ms.map(|ms| now_ms.saturating_add(ms)) })
}

pub(super) enum Part {
    /// Messages that are no duplicates, and the id to remember for each.
    Unseen { batch: Batch, ids: Vec<Option<SeenId>> },
    /// One message that is dropped.
    Duplicate(IdHash),
    /// One message whose id there is no memory for.
    Unremembered,
}

/// Cuts a batch into duplicates and the parts between them.
pub(super) struct Deduplicator<'a> {
    def: &'a QueueDef,
    rule: &'a Deduplication,
    rest: Batch,
    /// The index in the whole batch of the first message of `rest`.
    index: u64,
    is_durable: bool,
}

impl<'a> Deduplicator<'a> {
    pub(super) fn new(batch: Batch, def: &'a QueueDef, is_durable: bool) -> Self {
        let rule = def.settings.deduplication.as_ref().expect("the queue deduplicates");
        Self { def, rule, is_durable, rest: batch, index: 0 }
    }

    /// The next part, and the index of its first message. A part ends before an id that it already
    /// has, since that is a duplicate only if the queue admits the first message with it.
    ///
    /// An id that `is_resend` needs no room, as it frees more than it takes.
    pub(super) fn next_part(
        &mut self,
        is_resend: impl Fn(&IdHash) -> bool,
        cx: &Context,
    ) -> Option<(u64, Part)> {
        let (mut ids, mut in_part, mut single) = (Vec::new(), HashSet::new(), None);
        let has_room = |count| cx.store.has_room_for_ids(self.def.id, count, self.rule.cache_size);
        let has_room_for_all = has_room(self.rest.count() as usize);
        for message in self.rest.messages() {
            let id = seen_id(self.rule, message, cx.now_ms).filter(|_| !self.died_here(message));
            if let Some(SeenId { id, .. }) = id {
                if cx.store.has_seen(self.def.id, &id, cx.now_ms) || !in_part.insert(id) {
                    single = Some(Part::Duplicate(id));
                    break;
                }
                if !(has_room_for_all || has_room(in_part.len()) || is_resend(&id)) {
                    single = Some(Part::Unremembered);
                    break;
                }
            }
            ids.push(id);
        }
        let (index, count) = (self.index, ids.len().max(1) as u64);
        self.index += count;
        if ids.is_empty() {
            let single = single?;
            self.rest.split_to(1, usize::MAX);
            return Some((index, single));
        }
        Some((index, Part::Unseen { batch: self.rest.split_to(count, usize::MAX), ids }))
    }

    /// A message that has died in this queue and comes back, through another queue or by a redrive,
    /// is no duplicate. A hidden queue has its exchange's name, and nothing dies in it.
    fn died_here(&self, message: Message) -> bool {
        self.rest.meta.has_died
            && self.def.hidden_queue_of.is_none()
            && history::deaths(message.properties().headers.unwrap_or_default())
                .any(|death| *history::text(death, "queue") == *self.def.name)
    }

    /// Remembers the ids of the part at `index`, except those of messages that the length limit
    /// has refused, which may be sent again.
    pub(super) fn remember(
        &self,
        index: u64,
        ids: Vec<Option<SeenId>>,
        incoming: &IncomingBatch,
        store: &mut Store,
    ) {
        let admitted = (index..).zip(ids).filter(|&(at, _)| !incoming.refused.overlaps(at..at + 1));
        let admitted = admitted.filter_map(|(_, id)| id).collect();
        store.remember(
            self.def.id,
            admitted,
            self.rule.cache_size,
            self.is_durable,
            incoming.sender.as_ref(),
        );
    }
}

#[cfg(test)]
mod tests {
    use crate::base::memory::Use;
    use crate::command::Outcome;
    use crate::queue::rig::{Rig, deduplication, with_ids};
    use crate::topology::Overflow;

    #[test]
    fn a_duplicate_is_dropped_within_a_batch_and_in_a_later_one() {
        let rig = &mut Rig::new(|def| def.settings.deduplication = deduplication());
        assert!(rig.publish_batch(with_ids("a b a c")).is_empty());
        rig.publish_batch(with_ids("c d"));
        rig.consume(1, 0);
        assert_eq!(rig.settle_deliveries(Outcome::Accept), "a b c d");
    }

    #[test]
    fn without_room_a_new_id_is_refused_and_no_old_one_forgotten() {
        let rig = &mut Rig::new(|def| def.settings.deduplication = deduplication());
        rig.publish_batch(with_ids("a"));
        let taken = rig.take_room(Use::Deduplication);
        assert_eq!(rig.publish_batch(with_ids("b a c")), [0, 2]);
        assert!(rig.publish("plain").is_empty());
        drop(taken);
        rig.publish_batch(with_ids("a b"));
        rig.consume(1, 0);
        assert_eq!(rig.settle_deliveries(Outcome::Accept), "a plain b");
    }

    #[test]
    fn a_message_that_the_length_limit_refused_can_be_sent_again() {
        let rig = &mut Rig::new(|def| {
            def.settings.deduplication = deduplication();
            (def.settings.max_length, def.settings.overflow) = (Some(1), Overflow::Reject);
        });
        assert_eq!(rig.publish_batch(with_ids("a b")), [1]);
        rig.consume(1, 0);
        rig.publish_batch(with_ids("b"));
        assert_eq!(rig.settle_deliveries(Outcome::Accept), "a b");
    }
}
