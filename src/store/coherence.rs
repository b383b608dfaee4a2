//! What a record must satisfy beyond its checksum, which shows only that it is as it was written.
//!
//! The store's arithmetic and indexes rely on all of this. A record that breaks it is damage, and
//! is reported and repaired like any other.

use std::ops::Range;

use super::disk::FileKind;
use super::record::{Ledger, LogKey, Place, Record};
use super::shelf::Extent;
use crate::amqp::frame::{self, ContentHeader, Frame};
use crate::amqp::{Method, Properties};
use crate::config::SHARDS_MAX;
use crate::message::{Message, Run};

/// No number, size or time comes near this, so their sums cannot overflow.
pub(super) const NUMBER_MAX: u64 = 100_000_000_000_000_000;
/// Enough for every priority, and for every hop of a delay of up to [`NUMBER_MAX`].
const LANES: u16 = 1536;

impl Record {
    pub(super) fn is_coherent(&self) -> bool {
        match self {
            Self::Enqueued(place, traits) | Self::Copied(place, traits) => {
                place.is_coherent() && traits.ttl_ms.is_none_or(|ms| ms <= NUMBER_MAX)
            }
            Self::EnqueuedAgain(place) => place.is_coherent(),
            Self::Settled { log, seqs, .. }
            | Self::Returned { log, seqs, .. }
            | Self::Died { log, seqs, .. } => log.is_coherent() && is_range(seqs),
            Self::State { log, ledger, extents } => {
                log.is_coherent()
                    && ledger.is_coherent()
                    && extents.iter().all(|extent| extent.is_coherent(ledger))
                    && extents.array_windows().all(|[a, b]| a.seqs.end <= b.seqs.start)
            }
            Self::Ttls { log, ttls } => log.is_coherent() && ttls.is_coherent(),
            Self::Opened { shards } => usize::from(*shards) <= SHARDS_MAX,
            Self::Synced { .. }
            | Self::Seen { .. }
            | Self::Checkpointed
            | Self::EpochsRetired
            | Self::Sealed
            | Self::Closed { .. } => true,
        }
    }
}

fn is_range(seqs: &Range<u64>) -> bool {
    seqs.start <= seqs.end && seqs.end <= NUMBER_MAX
}

impl LogKey {
    fn is_coherent(self) -> bool {
        self.lane.0 < LANES
    }
}

impl Place {
    fn is_coherent(self) -> bool {
        let Self { log, seq, stamp } = self;
        log.is_coherent()
            && seq <= NUMBER_MAX - u64::from(u32::MAX)
            && stamp.at_ms.max(stamp.order) <= NUMBER_MAX
    }
}

impl Ledger {
    fn is_coherent(&self) -> bool {
        self.next_seq.max(self.body_bytes) <= NUMBER_MAX
            && self.live.is_sound_below(self.next_seq)
            && self.attempts.is_sound_below(NUMBER_MAX)
    }
}

impl Extent {
    fn is_coherent(&self, ledger: &Ledger) -> bool {
        self.file.kind == FileKind::Segment
            && self.offset <= NUMBER_MAX
            && self.bytes > 0
            && !self.seqs.is_empty()
            && self.seqs.end <= ledger.next_seq
            && ledger.live.count_within(self.seqs.clone()) <= self.count.into()
    }
}

/// Whether each message has the frames that a publish was checked to have.
pub(super) fn is_well_formed(run: &Run) -> bool {
    let mut checked: &[u8] = &[];
    run.messages().all(|message| {
        let (head, body) = message.frames.split_at(message.header_at + message.header_bytes);
        (std::mem::replace(&mut checked, head) == head || has_sound_head(message))
            && (body.is_empty() || payload(body, frame::BODY).is_some())
    })
}

fn has_sound_head(message: Message) -> bool {
    let (method, rest) = message.frames.split_at(message.header_at);
    let method = payload(method, frame::METHOD).map(Method::decode);
    let header = payload(&rest[..message.header_bytes], frame::HEADER).map(ContentHeader::decode);
    matches!(method, Some(Ok(Method::BasicPublish(_))))
        && matches!(header, Some(Ok(header)) if header.class == frame::BASIC_CLASS
            && header.body_bytes == message.body_bytes as u64
            && Properties::decode(header.properties).is_ok())
}

/// The payload, if `bytes` are one frame of that kind.
fn payload(bytes: &[u8], kind: u8) -> Option<&[u8]> {
    let frame = Frame::parse(bytes, usize::MAX).ok()??;
    (frame.kind == kind && frame.wire_bytes() == bytes.len()).then_some(frame.payload)
}
