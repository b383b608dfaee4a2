//! The frames inside TLS: a kind (1 byte), the body's length (4), a number (8), and the body in
//! postcard. Integers are little-endian.

use bytes::{Buf, BufMut};
use serde::Serialize;

use super::faults::Fault;

const HEADER_BYTES: usize = 13;
const HELLO_MAX_BYTES: usize = 4096;
/// What a buffer shrinks to after large messages.
pub(super) const BUFFER_KEPT_BYTES: usize = 512 << 10;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    /// Its number is the sender's version.
    Hello,
    /// Its number is that of the last reliable message received. From a dialler it is 0, and only
    /// keeps the connection alive.
    Ack,
    BestEffort,
    /// Numbered from 1 for each pair of incarnations.
    Reliable,
}

#[derive(Debug, PartialEq)]
pub struct Frame<'a> {
    pub kind: Kind,
    pub number: u64,
    /// None if it is too large, and so skipped.
    pub body: Option<&'a [u8]>,
}

/// Appends a frame, unless its body is too large or cannot be encoded.
pub fn encode(
    out: &mut Vec<u8>,
    kind: Kind,
    number: u64,
    body: &impl Serialize,
    body_max_bytes: usize,
) -> Result<(), Fault> {
    let start = out.len();
    out.put_bytes(0, HEADER_BYTES);
    let is_encoded = postcard::to_io(body, &mut *out).is_ok();
    let body_bytes = out.len() - start - HEADER_BYTES;
    if !is_encoded || body_bytes > body_max_bytes {
        out.truncate(start);
        return Err(Fault::Unsendable);
    }
    let mut header = &mut out[start..];
    header.put_u8(kind as u8);
    header.put_u32_le(body_bytes as u32);
    header.put_u64_le(number);
    Ok(())
}

pub(super) fn hello(version: u64, body: &impl Serialize) -> Result<Vec<u8>, Fault> {
    let mut out = Vec::new();
    encode(&mut out, Kind::Hello, version, body, HELLO_MAX_BYTES).map(|()| out)
}

pub fn ack(number: u64) -> [u8; HEADER_BYTES] {
    let mut frame = [0; HEADER_BYTES];
    frame[0] = Kind::Ack as u8;
    frame[5..].copy_from_slice(&number.to_le_bytes());
    frame
}

/// Cuts a stream into frames.
pub struct Decoder {
    buffer: Vec<u8>,
    /// Where the next frame starts. It lies past the buffer's end while a body is being skipped.
    start: usize,
    message_max_bytes: usize,
}

impl Decoder {
    pub fn new(message_max_bytes: usize) -> Self {
        Self { buffer: Vec::new(), start: 0, message_max_bytes }
    }

    pub fn push(&mut self, bytes: &[u8]) {
        let used_bytes = self.start.min(self.buffer.len());
        self.buffer.drain(..used_bytes);
        self.start -= used_bytes;
        self.buffer.extend_from_slice(bytes);
    }

    pub fn next_frame(&mut self) -> Result<Option<Frame<'_>>, Fault> {
        let body_start = self.start + HEADER_BYTES;
        let Some(mut header) = self.buffer.get(self.start..body_start) else { return Ok(None) };
        let kinds = [Kind::Hello, Kind::Ack, Kind::BestEffort, Kind::Reliable];
        let kind = *kinds.get(usize::from(header.get_u8())).ok_or(Fault::Garbage)?;
        let (body_bytes, number) = (header.get_u32_le() as usize, header.get_u64_le());
        let max_bytes = if kind == Kind::Hello { HELLO_MAX_BYTES } else { self.message_max_bytes };
        let body = match self.buffer.get(body_start..body_start + body_bytes) {
            _ if body_bytes > max_bytes => None,
            None => return Ok(None),
            whole => whole,
        };
        self.start = body_start + body_bytes;
        Ok(Some(Frame { kind, number, body }))
    }

    /// Gives back the memory that a large frame took, unless one is arriving.
    pub(super) fn shrink(&mut self) {
        self.push(&[]);
        if self.buffer.len() < BUFFER_KEPT_BYTES {
            self.buffer.shrink_to(BUFFER_KEPT_BYTES);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn frames_survive_any_split_and_an_oversized_one_is_skipped_without_being_held() {
        let mut stream = ack(7).to_vec();
        encode(&mut stream, Kind::Reliable, 1, &"x".repeat(999), 2000).unwrap();
        assert!(encode(&mut stream, Kind::Reliable, 2, &"four", 4).is_err());
        encode(&mut stream, Kind::BestEffort, 0, &"abc", 4).unwrap();
        for piece_bytes in 1..50 {
            let (mut decoder, mut frames) = (Decoder::new(4), Vec::new());
            for piece in stream.chunks(piece_bytes) {
                decoder.push(piece);
                assert!(decoder.buffer.len() < 100);
                while let Some(Frame { kind, number, body }) = decoder.next_frame().unwrap() {
                    frames.push((kind, number, body.map(Vec::from)));
                }
            }
            let expected = [
                (Kind::Ack, 7, Some(vec![])),
                (Kind::Reliable, 1, None),
                (Kind::BestEffort, 0, Some(b"\x03abc".to_vec())),
            ];
            assert_eq!(frames, expected);
        }
    }

    #[test]
    fn random_bytes_are_refused_or_cut_into_frames_within_the_limit() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let mut decoder = Decoder::new(2);
            let bytes = (0..200).map(|_| if random.u8(..8) == 0 { random.u8(..5) } else { 0 });
            decoder.push(&bytes.collect::<Vec<_>>());
            while let Ok(Some(Frame { kind, body, .. })) = decoder.next_frame() {
                assert!(kind == Kind::Hello || body.is_none_or(|it| it.len() <= 2));
            }
        }
    }

    #[test]
    fn the_buffer_shrinks_after_a_large_frame() {
        let (mut stream, mut decoder) = (Vec::new(), Decoder::new(usize::MAX));
        encode(&mut stream, Kind::BestEffort, 0, &"x".repeat(4 << 20), usize::MAX).unwrap();
        decoder.push(&stream);
        assert!(decoder.next_frame().unwrap().is_some());
        decoder.shrink();
        assert_eq!(decoder.buffer.capacity(), BUFFER_KEPT_BYTES);
    }
}
