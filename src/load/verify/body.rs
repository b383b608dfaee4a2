//! What a body holds, so that a consumer can check and time it with no other knowledge.
//!
//! The first 16 bytes are the preamble: 24 bits of flow, 40 of sequence number, 48 of time, and 16
//! that check those and the body's length. Then comes a byte of salt, and then fixed filler from an
//! offset that the salt gives, so that part of a neighbour's body is told from the right one.
//!
//! A body that the user gives stays as it is. Its preamble is then a header, and checks the body's CRC.

use crate::load::clock::Nanos;
use crate::message::{Properties, Value};

pub const PREAMBLE_BYTES: usize = 16;
pub const PREAMBLE_HEADER: &str = "perf-stamp";
pub const FLOW_BITS: u32 = 24;
const SEQUENCE_BITS: u32 = 64 - FLOW_BITS;
const CHECK_BITS: u32 = 16;

/// A flow and a place in it. A flow is what one publisher sends to one set of queues, numbered
/// from 0, so the next message of a flow has the next position.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct FlowPosition(pub u64);

impl FlowPosition {
    pub fn first_of(flow: u32) -> Self {
        Self(u64::from(flow) << SEQUENCE_BITS)
    }

    pub fn flow(self) -> u32 {
        (self.0 >> SEQUENCE_BITS) as u32
    }

    pub fn sequence(self) -> u64 {
        self.0 & ((1 << SEQUENCE_BITS) - 1)
    }
}

/// The low 48 bits of a time, shifted up so that differences wrap as they should.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SendTime(u64);

impl SendTime {
    #[inline(always)]
    pub fn at(time: Nanos) -> Self {
        Self(time << CHECK_BITS)
    }

    /// The time since then. It is zero if the sender's clock is ahead.
    pub fn age(self, now: Nanos) -> Nanos {
        (Self::at(now).0.wrapping_sub(self.0) as i64 >> CHECK_BITS).max(0) as Nanos
    }
}

#[inline(always)]
fn time_with_checksum(position: FlowPosition, sent: SendTime, body_bytes: usize) -> u64 {
    let mixed = position.0 ^ (sent.0 | 1).rotate_left(7) ^ (body_bytes as u64) << 32;
    sent.0 | mixed.wrapping_mul(0x9E37_79B9_7F4A_7C15) >> (64 - CHECK_BITS)
}

#[inline(always)]
pub fn write_preamble(body: &mut [u8], position: FlowPosition, sent: SendTime, body_bytes: usize) {
    let preamble =
        u128::from(time_with_checksum(position, sent, body_bytes)) << 64 | u128::from(position.0);
    *body.first_chunk_mut().expect("the body has room for a stamp") = preamble.to_le_bytes();
}

/// What a preamble in a header takes for the body's length.
pub fn digest(body: &[u8]) -> u32 {
    crc32fast::hash(body)
}

/// The preamble among a message's properties, if it is as it was sent, and so is the body.
#[cold]
pub fn verify_by_header(properties: &[u8], body: &[u8]) -> Option<(FlowPosition, SendTime)> {
    let Value::Bytes(bytes) = Properties::decode(properties).ok()?.headers?.get(PREAMBLE_HEADER)?
    else {
        return None;
    };
    let preamble = u128::from_le_bytes(bytes.try_into().ok()?);
    let (position, checked_time) = (FlowPosition(preamble as u64), (preamble >> 64) as u64);
    let sent = SendTime::at(checked_time >> CHECK_BITS);
    (checked_time == time_with_checksum(position, sent, digest(body) as usize))
        .then_some((position, sent))
}

/// The bytes that fill the rest of a body. They repeat, so checking any size stays in the L1 cache.
pub struct Filler(Box<[u8; Self::PERIOD_BYTES + 256]>);

impl Filler {
    /// Not a divisor of any usual frame size, so that swapped frames differ.
    const PERIOD_BYTES: usize = 64 * 127;

    pub fn new() -> Self {
        let byte = |at: usize| crc32fast::hash(&(at as u32).pow(2).to_le_bytes()) as u8;
        Self(Box::new(std::array::from_fn(byte)))
    }

    #[inline(always)]
    fn period(&self, salt: u8) -> &[u8] {
        &self.0[salt.into()..][..Self::PERIOD_BYTES]
    }

    /// A body whose preamble is still to be written.
    pub fn body(&self, body_bytes: usize, salt: u8) -> Vec<u8> {
        let mut body = vec![salt; body_bytes];
        let rest = body.get_mut(PREAMBLE_BYTES + 1..).unwrap_or_default();
        for part in rest.chunks_mut(Self::PERIOD_BYTES) {
            part.copy_from_slice(&self.period(salt)[..part.len()]);
        }
        body
    }

    /// The preamble of a body, if every byte is as it was sent.
    #[inline(always)]
    pub fn verify(&self, body: &[u8]) -> Option<(FlowPosition, SendTime)> {
        let (position, rest) = body.split_first_chunk()?;
        let (checked_time, rest) = rest.split_first_chunk()?;
        let (position, checked_time) =
            (FlowPosition(u64::from_le_bytes(*position)), u64::from_le_bytes(*checked_time));
        let sent = SendTime::at(checked_time >> CHECK_BITS);
        let is_filler = rest.split_first().is_none_or(|(&salt, rest)| {
            rest.chunks(Self::PERIOD_BYTES).all(|part| self.period(salt)[..part.len()] == *part)
        });
        (checked_time == time_with_checksum(position, sent, body.len()) && is_filler)
            .then_some((position, sent))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_flipped_bit_or_lost_byte_is_noticed() {
        let filler = Filler::new();
        let (position, sent) =
            (FlowPosition(FlowPosition::first_of(77).0 + 5), SendTime::at(123_456_789_012));
        for size in [16, 64, 9000] {
            let mut body = filler.body(size, 3);
            write_preamble(&mut body, position, sent, size);
            assert_eq!(filler.verify(&body), Some((position, sent)));
            assert_eq!(filler.verify(&body[..size - 1]), None);
            for bit in (0..size * 8).filter(|bit| *bit < 512 || bit % 61 == 0) {
                body[bit / 8] ^= 1 << (bit % 8);
                assert_eq!(filler.verify(&body), None, "bit {bit} of {size} bytes");
                body[bit / 8] ^= 1 << (bit % 8);
            }
        }
    }

    #[test]
    fn age_survives_the_wrap_of_48_bits() {
        assert_eq!(SendTime::at((1 << 48) - 5).age((1 << 48) + 7), 12);
        assert_eq!(SendTime::at(100).age(90), 0);
    }
}
