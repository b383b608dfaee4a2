//! `x-message-deduplication`: a message whose id the queue has lately seen is confirmed and dropped.

use hashbrown::HashSet;
use xxhash_rust::xxh3::{xxh3_128, xxh3_128_with_seed};

use super::{Cause, Claim, Context, Intake, Queue, Ruling, history};
use crate::amqp::{TableBuf, Value};
use crate::letter::Stretch;
use crate::message::{Message, Run};
use crate::store::Sighting;
use crate::topology::Deduplication;

impl Deduplication {
    fn sighting(&self, message: Message, now_ms: u64) -> Option<Sighting> {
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
        Some(Sighting {
            id: id.to_le_bytes(),
            until_ms: ttl_ms.map(|ms| now_ms.saturating_add(ms)),
        })
    }
}

impl Queue {
    /// Admits the messages of a run that are no duplicates, and remembers those that got in. One
    /// that the length limit refused may be sent again.
    pub(super) fn admit_unseen(&mut self, mut run: Run, intake: &mut Intake, cx: &mut Context) {
        let def = self.def.clone();
        let rule = def.settings.deduplication.as_ref().expect("the queue deduplicates");
        // A message that has died here and comes back, by a retry or a redrive, is no duplicate.
        let (has_died, is_durable) = (run.traits.has_died, self.lanes.stores(run.traits));
        let is_back = |message: Message| {
            let deaths = || history::deaths(message.properties().headers.unwrap_or_default());
            has_died && deaths().any(|death| *history::text(death, "queue") == *def.name)
        };
        let (mut index, mut ids) = (0, HashSet::new());
        while run.count() > 0 {
            // Up to the first message that is, or may turn out to be, a duplicate.
            let unseen = run
                .messages()
                .map(|it| rule.sighting(it, cx.now_ms).filter(|_| !is_back(it)))
                .take_while(|it| {
                    it.is_none_or(|it| {
                        !cx.store.has_seen(def.id, &it.id, cx.now_ms) && ids.insert(it.id)
                    })
                });
            let sightings: Vec<_> = unseen.collect();
            let count = sightings.len().max(1) as u64;
            let part = run.split_to(count, usize::MAX);
            if sightings.is_empty() {
                let message = part.messages().next().expect("a run is never empty");
                let claim = Claim { admission: intake.admission, index };
                if let (Some(transit), Some(sighting)) =
                    (&mut self.transit, rule.sighting(message, cx.now_ms))
                {
                    intake.claims += u64::from(transit.join(&sighting.id, claim));
                }
            } else {
                self.admit(part, index, intake, cx);
                let admitted = (index..)
                    .zip(sightings)
                    .filter(|&(at, _)| !intake.refused.overlaps(at..at + 1));
                let admitted = admitted.filter_map(|(_, sighting)| sighting).collect();
                cx.store.remember(def.id, admitted, rule.cache_size, is_durable);
                ids = HashSet::new();
            }
            index += count;
        }
    }

    /// Sends messages of an exchange's hidden queue on at once. `index` is that of the first.
    pub(super) fn pass(&mut self, run: Run, index: u64, intake: &mut Intake, cx: &mut Context) {
        let stretch = self.append(run.clone(), intake.lease, cx);
        let (rule, transit) =
            (self.def.settings.deduplication.as_ref(), self.transit.get_or_insert_default());
        for ((seq, index), message) in stretch.seqs.clone().zip(index..).zip(run.messages()) {
            let id = rule.and_then(|rule| rule.sighting(message, cx.now_ms)).map(|it| it.id);
            transit.begin(stretch.lane, seq, id, Claim { admission: intake.admission, index });
        }
        intake.claims += stretch.count();
        self.dead_letters.add(stretch, Cause::Passed);
    }

    /// The exchange's queues have answered. A refused message's id is forgotten, so that its
    /// publisher can send it again.
    pub(super) fn passed(&mut self, stretch: Stretch, is_refused: bool, cx: &mut Context) {
        let (transit, mut lapsed) =
            (self.transit.as_mut().expect("it has passed some"), Vec::new());
        for seq in stretch.seqs.clone() {
            let passage = transit.end(stretch.lane, seq);
            cx.rulings.extend(passage.claims.into_iter().map(|claim| Ruling { claim, is_refused }));
            let id = passage.id.filter(|_| is_refused);
            lapsed.extend(id.map(|id| Sighting { id, until_ms: Some(0) }));
        }
        if let Some(rule) = &self.def.settings.deduplication {
            cx.store.remember(self.def.id, lapsed, rule.cache_size, stretch.lane.is_durable());
        }
        self.lanes.get(stretch.lane).settle(stretch, cx.store);
    }
}
