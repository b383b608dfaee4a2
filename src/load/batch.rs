//! A publisher's messages, encoded once. Sending a batch only writes its stamps.

use std::ops::Range;

use anyhow::{Context, Result, ensure};

use super::client::DIRECT_REPLY_TO;
use super::fields::Fields;
use super::plan::Plan;
use super::stamp::{self, Mark, STAMP_BYTES, Sent};
use super::workload::Flag;
use crate::base::limits::{LOAD_ENCODED_BYTES_MAX, LOAD_IO_BYTES};
use crate::message::{Properties, frame};
use crate::protocol::amqp091::client::short_string;
use crate::protocol::amqp091::codec::Encode;
use crate::protocol::amqp091::codec::method::BasicPublish;

#[derive(Clone, Copy)]
struct Slot {
    start: u32,
    body_start: u32,
    body_bytes: u32,
    flow: u32,
}

/// One round of every key, size and priority, then the start of the next, so that a batch is
/// contiguous wherever in the round it begins.
pub struct Batches {
    bytes: Vec<u8>,
    /// One more than there are messages: the last only marks the end.
    slots: Vec<Slot>,
    round: usize,
    /// The place in the round of the next message to send.
    cursor: usize,
    /// The next mark of each flow.
    marks: Vec<Mark>,
    is_stamped: bool,
}

impl Batches {
    pub fn new(plan: &Plan, publisher: usize, frame_max: usize) -> Result<Self> {
        let (workload, channel) = (&plan.workload, plan.channel_of(publisher));
        let keys = plan.routes.keys_of(publisher);
        let priorities = usize::from(workload.priorities.unwrap_or(1));
        let round = [plan.sizes.len(), priorities].into_iter().fold(keys.len(), common_multiple);
        let budget_bytes = LOAD_ENCODED_BYTES_MAX / workload.producers;
        let fits = |bytes: usize| {
            let (limit, is_within) = (LOAD_ENCODED_BYTES_MAX >> 20, bytes <= budget_bytes);
            ensure!(
                is_within,
                "a round of keys and sizes for each publisher needs more than {limit} MiB"
            );
            Ok(())
        };
        fits((round / plan.sizes.len()).saturating_mul(plan.sizes.iter().sum()))?;
        // Many publishers make up in number what their batches lack in size.
        let batch_bytes = LOAD_IO_BYTES.min(budget_bytes / 64);
        let mut fields = workload.message_properties.clone().unwrap_or_default();
        let texts = PROPERTIES.map(|name| fields.take(name));
        let mut properties = properties(&texts)?;
        if workload.is_persistent() {
            properties.delivery_mode.get_or_insert(Properties::PERSISTENT);
        }
        properties.reply_to = workload.rpc.then_some(DIRECT_REPLY_TO).or(properties.reply_to);
        let own_headers = Fields::to_table(&fields)?;

        let (mut bytes, mut slots) = (Vec::new(), Vec::<Slot>::new());
        for index in 0.. {
            let key = keys.start + index % keys.len();
            let body_bytes = plan.sizes[index % plan.sizes.len()];
            let start = bytes.len() as u32;
            if index >= round && (start - slots[round - 1].start) as usize >= batch_bytes {
                slots.push(Slot { start, body_start: start, body_bytes: 0, flow: 0 });
                break;
            }
            fits(bytes.len() + body_bytes)?;
            let mut route = plan.routes.message(key);
            route.table.extend(own_headers.as_table().iter());
            BasicPublish {
                exchange: plan.routes.exchange.as_bytes(),
                routing_key: route.key.as_bytes(),
                mandatory: workload.flag.contains(&Flag::Mandatory),
                immediate: false,
            }
            .encode(channel, &mut bytes);
            let turn = workload.priorities.map(|_| (index % priorities) as u8);
            let properties = Properties {
                headers: Some(route.table.as_table()).filter(|headers| !headers.is_empty()),
                priority: turn.or(properties.priority),
                ..properties
            };
            frame::write_header(&mut bytes, channel, body_bytes, |out| properties.encode(out));
            slots.push(Slot {
                start,
                body_start: (bytes.len() + frame::HEAD_BYTES) as u32,
                body_bytes: body_bytes as u32,
                flow: plan.routes.flow_of(key) as u32,
            });
            let body = plan.noise.body(body_bytes, index as u8);
            frame::write_body(&mut bytes, channel, &body, frame_max);
        }
        let flows = 0..plan.routes.flows_each();
        let marks = flows.map(|flow| Mark::first_of(plan.flow_id(publisher, flow))).collect();
        let is_stamped = plan.sizes.iter().all(|size| *size >= STAMP_BYTES);
        Ok(Self { bytes, slots, round, cursor: 0, marks, is_stamped })
    }

    /// The most messages that one batch holds.
    pub fn capacity(&self) -> usize {
        self.slots.len() - self.round
    }

    /// A message's mean size on the wire.
    pub fn message_bytes(&self) -> usize {
        self.slots[self.round].start as usize / self.round
    }

    pub fn is_uniform(&self) -> bool {
        self.slots.windows(2).all(|pair| pair[1].start - pair[0].start == self.slots[1].start)
    }

    /// Stamps the next `count` messages, and says where they are.
    #[inline]
    pub fn stamp(&mut self, count: usize, mut sent: impl FnMut() -> Sent) -> Range<usize> {
        let (first, end) = (self.cursor, self.cursor + count);
        let (bytes, is_stamped) = (&mut self.bytes[..], self.is_stamped);
        let mut write = |slot: &Slot, mark: &mut Mark| {
            if is_stamped {
                let body = &mut bytes[slot.body_start as usize..];
                stamp::write(body, *mark, sent(), slot.body_bytes as usize);
            }
            mark.0 += 1;
        };
        match &mut self.marks[..] {
            // A lone flow's mark can stay in a register.
            [only] => {
                let mut mark = *only;
                self.slots[first..end].iter().for_each(|slot| write(slot, &mut mark));
                *only = mark;
            }
            marks => {
                self.slots[first..end].iter().for_each(|s| write(s, &mut marks[s.flow as usize]));
            }
        }
        self.cursor = end % self.round;
        self.slots[first].start as usize..self.slots[end].start as usize
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// How many messages each flow has had.
    pub fn counts(&self) -> Vec<u64> {
        self.marks.iter().map(|mark| mark.sequence()).collect()
    }
}

fn common_multiple(a: usize, b: usize) -> usize {
    (1..=b).map(|times| a.saturating_mul(times)).find(|product| product % b == 0).unwrap_or(a)
}

/// The properties by the names that PerfTest gives them.
const PROPERTIES: [&str; 13] = [
    "deliveryMode",
    "priority",
    "timestamp",
    "contentType",
    "contentEncoding",
    "correlationId",
    "replyTo",
    "expiration",
    "messageId",
    "type",
    "userId",
    "appId",
    "clusterId",
];

fn properties(texts: &[Option<String>; PROPERTIES.len()]) -> Result<Properties<'_>> {
    let find = |name| texts[PROPERTIES.iter().position(|known| *known == name)?].as_deref();
    let text = |name| find(name).map(short_string).transpose();
    let octet = |name| {
        find(name).map(str::parse).transpose().with_context(|| format!("{name} is from 0 to 255"))
    };
    let timestamp = find("timestamp").map(str::parse).transpose();
    Ok(Properties {
        content_type: text("contentType")?,
        content_encoding: text("contentEncoding")?,
        headers: None,
        delivery_mode: octet("deliveryMode")?,
        priority: octet("priority")?,
        correlation_id: text("correlationId")?,
        reply_to: text("replyTo")?,
        expiration: text("expiration")?,
        message_id: text("messageId")?,
        timestamp: timestamp.context("timestamp is in seconds since 1970")?,
        kind: text("type")?,
        user_id: text("userId")?,
        app_id: text("appId")?,
        cluster_id: text("clusterId")?,
    })
}
