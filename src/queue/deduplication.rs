//! `x-message-deduplication`: a message whose id the queue has lately seen is confirmed and dropped.

use hashbrown::HashSet;
use xxhash_rust::xxh3::{xxh3_128, xxh3_128_with_seed};

use super::{Cause, Claim, Context, Intake, Queue, Ruling, history};
use crate::command::SeqRange;
use crate::message::{Batch, Message, TableBuf, Value};
use crate::store::SeenId;
use crate::topology::Deduplication;

impl Deduplication {
    fn seen_id(&self, message: Message, now_ms: u64) -> Option<SeenId> {
        let headers = message.properties().headers?;
        let id = match headers.get(&*self.header)? {
            Value::String(text) => xxh3_128(text),
            other => {
                let value = other.as_integer().map_or(other, Value::I64);
                xxh3_128_with_seed(TableBuf::default().with("", value).as_table().as_bytes(), 1)
            }
        };
        let own_ttl = headers.get("x-cache-ttl").and_then(Value::as_integer);
        let ttl_ms = own_ttl.and_then(|ms| u64::try_from(ms).ok()).or(self.ttl_ms);
        Some(SeenId { id: id.to_le_bytes(), until_ms: ttl_ms.map(|ms| now_ms.saturating_add(ms)) })
    }
}

impl Queue {
    /// Admits the messages of a batch that are no duplicates, and remembers those that got in. One
    /// that the length limit refused may be sent again.
    pub(super) fn admit_unseen(&mut self, mut batch: Batch, intake: &mut Intake, cx: &mut Context) {
        let def = self.def.clone();
        let rule = def.settings.deduplication.as_ref().expect("the queue deduplicates");
        // A message that has died here and comes back, by a retry or a redrive, is no duplicate.
        let (has_died, is_durable) = (batch.meta.has_died, self.lanes.stores(batch.meta));
        let is_back = |message: Message| {
            let deaths = || history::deaths(message.properties().headers.unwrap_or_default());
            has_died && deaths().any(|death| *history::text(death, "queue") == *def.name)
        };
        let (mut index, mut ids) = (0, HashSet::new());
        while batch.count() > 0 {
            // Up to the first message that is, or may turn out to be, a duplicate.
            let unseen = batch
                .messages()
                .map(|it| rule.seen_id(it, cx.now_ms).filter(|_| !is_back(it)))
                .take_while(|it| {
                    it.is_none_or(|it| {
                        !cx.store.has_seen(def.id, &it.id, cx.now_ms) && ids.insert(it.id)
                    })
                });
            let seen_ids: Vec<_> = unseen.collect();
            let count = seen_ids.len().max(1) as u64;
            let part = batch.split_to(count, usize::MAX);
            if seen_ids.is_empty() {
                let message = part.messages().next().expect("a batch is never empty");
                let claim = Claim { admission: intake.admission, index };
                if let (Some(transit), Some(seen_id)) =
                    (&mut self.transit, rule.seen_id(message, cx.now_ms))
                {
                    intake.claims += u64::from(transit.join(&seen_id.id, claim));
                }
            } else {
                self.admit(part, index, intake, cx);
                let admitted =
                    (index..).zip(seen_ids).filter(|&(at, _)| !intake.refused.overlaps(at..at + 1));
                let admitted = admitted.filter_map(|(_, seen_id)| seen_id).collect();
                cx.store.remember(def.id, admitted, rule.cache_size, is_durable);
                ids = HashSet::new();
            }
            index += count;
        }
    }

    /// Sends messages of an exchange's hidden queue on at once. `index` is that of the first.
    pub(super) fn pass(&mut self, batch: Batch, index: u64, intake: &mut Intake, cx: &mut Context) {
        let range = self.append(batch.clone(), intake.charge, cx);
        let (rule, transit) =
            (self.def.settings.deduplication.as_ref(), self.transit.get_or_insert_default());
        for ((seq, index), message) in range.seqs.clone().zip(index..).zip(batch.messages()) {
            let id = rule.and_then(|rule| rule.seen_id(message, cx.now_ms)).map(|it| it.id);
            transit.begin(range.lane, seq, id, Claim { admission: intake.admission, index });
        }
        intake.claims += range.count();
        self.dead_letters.add(range, Cause::Passed);
    }

    /// The exchange's queues have answered. A refused message's id is forgotten, so that its
    /// publisher can send it again.
    pub(super) fn passed(&mut self, range: SeqRange, is_refused: bool, cx: &mut Context) {
        let (transit, mut lapsed) =
            (self.transit.as_mut().expect("it has passed some"), Vec::new());
        for seq in range.seqs.clone() {
            let passage = transit.end(range.lane, seq);
            cx.rulings.extend(passage.claims.into_iter().map(|claim| Ruling { claim, is_refused }));
            let id = passage.id.filter(|_| is_refused);
            lapsed.extend(id.map(|id| SeenId { id, until_ms: Some(0) }));
        }
        if let Some(rule) = &self.def.settings.deduplication {
            cx.store.remember(self.def.id, lapsed, rule.cache_size, range.lane.is_durable());
        }
        self.lanes.get(range.lane).settle(range, cx.store);
    }
}
