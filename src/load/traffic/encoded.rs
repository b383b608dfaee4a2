//! A publisher's messages, encoded once. Sending a burst only writes its preambles.

use std::ops::Range;

use anyhow::{Context, Result, ensure};

use crate::base::limits::{LOAD_ENCODED_BYTES_MAX, LOAD_IO_BYTES};
use crate::load::verify::body::{
    FlowPosition, PREAMBLE_BYTES, PREAMBLE_HEADER, SendTime, digest, write_preamble,
};
use crate::load::workload::fields::{Fields, iso_seconds};
use crate::load::workload::plan::RunPlan;
use crate::load::workload::settings::MessageFlag;
use crate::message::{Properties, Value, frame};
use crate::protocol::amqp091::client::short_string;
use crate::protocol::amqp091::codec::Encode;
use crate::protocol::amqp091::codec::method::BasicPublish;

pub const DIRECT_REPLY_TO: &[u8] = b"amq.rabbitmq.reply-to";

/// Where one message lies in the encoded bytes.
#[derive(Clone, Copy)]
struct MessageSpan {
    start: u32,
    preamble_start: u32,
    /// The body's length, or its digest if the preamble is a header.
    checked: u32,
    flow: u32,
}

/// One cycle of every key, size and priority, then the start of the next, so that a burst is
/// contiguous wherever in the cycle it begins. With a cycle of `a b c` and bursts of up to three,
/// the bytes hold `a b c a b`.
pub struct EncodedMessages {
    bytes: Vec<u8>,
    /// One more than there are messages: the last only marks the end.
    spans: Vec<MessageSpan>,
    cycle: usize,
    /// The place in the cycle of the next message to send.
    next: usize,
    /// The next position of each flow.
    positions: Vec<FlowPosition>,
    has_preamble: bool,
}

impl EncodedMessages {
    /// `sizes` are the plan's, or that of one of its stages.
    pub fn new(
        plan: &RunPlan,
        sizes: &[usize],
        publisher: usize,
        frame_max: usize,
    ) -> Result<Self> {
        let (workload, channel) = (&plan.workload, plan.channel_of_publisher(publisher));
        let keys = plan.routes.keys_of(publisher);
        let priorities = usize::from(workload.priorities.unwrap_or(1));
        let cycle = [sizes.len(), priorities].into_iter().fold(keys.len(), common_multiple);
        let budget_bytes =
            LOAD_ENCODED_BYTES_MAX / workload.producers / workload.variable_size.len().max(1);
        let fits = |bytes: usize| {
            let (limit, is_within) = (LOAD_ENCODED_BYTES_MAX >> 20, bytes <= budget_bytes);
            ensure!(
                is_within,
                "a round of keys and sizes for each publisher needs more than {limit} MiB"
            );
            Ok(())
        };
        fits((cycle / sizes.len()).saturating_mul(sizes.iter().sum()))?;
        // With many publishers the bursts are smaller, so that all fit in memory.
        let burst_bytes = LOAD_IO_BYTES.min(budget_bytes / 64);
        let mut fields = workload.message_properties.clone().unwrap_or_default();
        let texts = PROPERTIES.map(|name| fields.take(name));
        let mut properties = properties(&texts)?;
        if workload.is_persistent() {
            properties.delivery_mode.get_or_insert(Properties::PERSISTENT);
        }
        properties.reply_to = workload.rpc.then_some(DIRECT_REPLY_TO).or(properties.reply_to);
        let content_type = workload
            .body_content_type
            .as_deref()
            .or(workload.json_body.then_some("application/json"));
        properties.content_type =
            properties.content_type.or(content_type.map(short_string).transpose()?);
        let own_headers = Fields::to_table(&fields)?;

        let (mut bytes, mut spans) = (Vec::new(), Vec::<MessageSpan>::new());
        for index in 0.. {
            let key = keys.start + index % keys.len();
            let body_bytes = sizes[index % sizes.len()];
            let start = bytes.len() as u32;
            if index >= cycle && (start - spans[cycle - 1].start) as usize >= burst_bytes {
                spans.push(MessageSpan { start, preamble_start: start, checked: 0, flow: 0 });
                break;
            }
            fits(bytes.len() + body_bytes)?;
            let mut route = plan.routes.message(key);
            route.table.extend(own_headers.as_table().iter());
            let given = plan.bodies.get(index % sizes.len());
            if given.is_some() {
                route.table.push(PREAMBLE_HEADER, Value::Bytes(&[0; PREAMBLE_BYTES]));
            }
            BasicPublish {
                exchange: plan.routes.exchange.as_bytes(),
                routing_key: route.key.as_bytes(),
                mandatory: workload.flag.contains(&MessageFlag::Mandatory),
                immediate: false,
            }
            .encode(channel, &mut bytes);
            let priority = workload.priorities.map(|_| (index % priorities) as u8);
            let properties = Properties {
                headers: Some(route.table.as_table()).filter(|headers| !headers.is_empty()),
                priority: priority.or(properties.priority),
                ..properties
            };
            frame::write_header(&mut bytes, channel, body_bytes, |out| properties.encode(out));
            let (preamble_start, checked, body) = match given {
                Some(body) => {
                    // The preamble is the end of the headers.
                    let headers = route.table.as_table().as_bytes();
                    let at =
                        memchr::memmem::rfind(&bytes, headers).expect("they were just written");
                    (at + headers.len() - PREAMBLE_BYTES, digest(body), body)
                }
                None => (
                    bytes.len() + frame::HEAD_BYTES,
                    body_bytes as u32,
                    &plan.filler.body(body_bytes, index as u8),
                ),
            };
            let (preamble_start, flow) = (preamble_start as u32, plan.routes.flow_of(key) as u32);
            spans.push(MessageSpan { start, preamble_start, checked, flow });
            frame::write_body(&mut bytes, channel, body, frame_max);
        }
        let flows = 0..plan.routes.flows_each();
        let positions =
            flows.map(|flow| FlowPosition::first_of(plan.flow_id(publisher, flow))).collect();
        let has_preamble = plan.has_room_for_preamble();
        Ok(Self { bytes, spans, cycle, next: 0, positions, has_preamble })
    }

    /// Changes places with `other`, whose messages then carry on this one's flows.
    pub fn exchange_with(&mut self, other: &mut Self) {
        std::mem::swap(self, other);
        std::mem::swap(&mut self.positions, &mut other.positions);
    }

    /// The most messages that one burst holds.
    pub fn capacity(&self) -> usize {
        self.spans.len() - self.cycle
    }

    /// A message's mean size on the wire.
    pub fn message_bytes(&self) -> usize {
        self.spans[self.cycle].start as usize / self.cycle
    }

    /// Whether all messages have one size on the wire.
    pub fn is_uniform(&self) -> bool {
        self.spans.windows(2).all(|pair| pair[1].start - pair[0].start == self.spans[1].start)
    }

    /// Writes the preambles of the next `count` messages, and returns where in `bytes` those lie.
    #[inline]
    pub fn next_burst(&mut self, count: usize, mut sent: impl FnMut() -> SendTime) -> Range<usize> {
        debug_assert!(count <= self.capacity());
        let (first, end) = (self.next, self.next + count);
        let (bytes, has_preamble) = (&mut self.bytes[..], self.has_preamble);
        let mut write = |span: &MessageSpan, position: &mut FlowPosition| {
            if has_preamble {
                let body = &mut bytes[span.preamble_start as usize..];
                write_preamble(body, *position, sent(), span.checked as usize);
            }
            position.0 += 1;
        };
        match &mut self.positions[..] {
            // A lone flow's position can stay in a register.
            [only] => {
                let mut position = *only;
                self.spans[first..end].iter().for_each(|span| write(span, &mut position));
                *only = position;
            }
            positions => {
                self.spans[first..end]
                    .iter()
                    .for_each(|s| write(s, &mut positions[s.flow as usize]));
            }
        }
        self.next = end % self.cycle;
        self.spans[first].start as usize..self.spans[end].start as usize
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// How many messages each flow has had.
    pub fn counts(&self) -> Vec<u64> {
        self.positions.iter().map(|position| position.sequence()).collect()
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
    let timestamp = find("timestamp").map(|text| {
        text.parse()
            .ok()
            .or(iso_seconds(text))
            .context("timestamp is in seconds since 1970, or such as 2026-01-31T12:00:00Z")
    });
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
        timestamp: timestamp.transpose()?,
        kind: text("type")?,
        user_id: text("userId")?,
        app_id: text("appId")?,
        cluster_id: text("clusterId")?,
    })
}
