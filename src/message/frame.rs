//! Frames: a type, a channel, a sized payload and an end marker.

use super::field::Malformed;

pub const METHOD: u8 = 1;
pub const HEADER: u8 = 2;
pub const BODY: u8 = 3;
pub const HEARTBEAT: u8 = 8;
pub const END: u8 = 0xCE;

/// The type, the channel and the payload's size.
pub const HEAD_BYTES: usize = 7;
/// What a frame takes beyond its payload. `frame_max` includes it.
pub const OVERHEAD_BYTES: usize = HEAD_BYTES + 1;
/// The class, the weight and the body's size, which come before the properties.
pub const CONTENT_HEAD_BYTES: usize = 12;
/// The only class whose methods carry content.
pub const BASIC_CLASS: u16 = 60;

pub const HEARTBEAT_FRAME: [u8; OVERHEAD_BYTES] = [HEARTBEAT, 0, 0, 0, 0, 0, 0, END];

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum FrameError {
    #[error("frame_too_large, {bytes} bytes where frame_max is {frame_max}")]
    TooLarge { bytes: usize, frame_max: usize },
    #[error("invalid_frame_end_marker {0:#04x}")]
    EndMarker(u8),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Frame<'a> {
    pub kind: u8,
    pub channel: u16,
    pub payload: &'a [u8],
}

impl<'a> Frame<'a> {
    /// The frame that `bytes` begin with, or `None` while part of it is missing.
    #[inline(always)]
    pub fn parse(bytes: &'a [u8], frame_max: usize) -> Result<Option<Self>, FrameError> {
        let Some((&[kind, c0, c1, s0, s1, s2, s3], rest)) = bytes.split_first_chunk() else {
            return Ok(None);
        };
        let size = u32::from_be_bytes([s0, s1, s2, s3]) as usize;
        // RabbitMQ lets the payload alone reach frame_max, and some clients count on that.
        if size > frame_max {
            return Err(FrameError::TooLarge { bytes: size + OVERHEAD_BYTES, frame_max });
        }
        match rest.get(size) {
            None => Ok(None),
            Some(&END) => {
                let channel = u16::from_be_bytes([c0, c1]);
                Ok(Some(Self { kind, channel, payload: &rest[..size] }))
            }
            Some(&other) => Err(FrameError::EndMarker(other)),
        }
    }

    #[inline(always)]
    pub fn wire_bytes(&self) -> usize {
        self.payload.len() + OVERHEAD_BYTES
    }
}

/// The payload of a header frame. The properties are still unchecked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ContentHeader<'a> {
    pub class: u16,
    pub body_bytes: u64,
    pub properties: &'a [u8],
}

impl<'a> ContentHeader<'a> {
    #[inline(always)]
    pub fn decode(payload: &'a [u8]) -> Result<Self, Malformed> {
        let (&[c0, c1, _, _, ref size @ ..], properties) =
            payload.split_first_chunk::<CONTENT_HEAD_BYTES>().ok_or(Malformed::Truncated)?;
        let class = u16::from_be_bytes([c0, c1]);
        Ok(Self { class, body_bytes: u64::from_be_bytes(*size), properties })
    }
}

#[inline(always)]
pub fn head(kind: u8, channel: u16, payload_bytes: usize) -> [u8; HEAD_BYTES] {
    let [c0, c1] = channel.to_be_bytes();
    let [s0, s1, s2, s3] = (payload_bytes as u32).to_be_bytes();
    [kind, c0, c1, s0, s1, s2, s3]
}

/// Appends a frame whose payload is whatever `payload` appends.
#[inline]
pub fn write(out: &mut Vec<u8>, kind: u8, channel: u16, payload: impl FnOnce(&mut Vec<u8>)) {
    let start = out.len();
    out.extend_from_slice(&[0; HEAD_BYTES]);
    payload(out);
    let head = head(kind, channel, out.len() - start - HEAD_BYTES);
    out[start..start + HEAD_BYTES].copy_from_slice(&head);
    out.push(END);
}

/// Appends a header frame with whatever `properties` appends.
#[inline]
pub fn write_header(
    out: &mut Vec<u8>,
    channel: u16,
    body_bytes: usize,
    properties: impl FnOnce(&mut Vec<u8>),
) {
    write(out, HEADER, channel, |out| {
        out.extend_from_slice(&(u32::from(BASIC_CLASS) << 16).to_be_bytes());
        out.extend_from_slice(&(body_bytes as u64).to_be_bytes());
        properties(out);
    });
}

/// Appends the frames of a body: none if it is empty.
#[inline]
pub fn write_body(out: &mut Vec<u8>, channel: u16, body: &[u8], frame_max: usize) {
    for part in body.chunks(frame_max - OVERHEAD_BYTES) {
        write(out, BODY, channel, |out| out.extend_from_slice(part));
    }
}
