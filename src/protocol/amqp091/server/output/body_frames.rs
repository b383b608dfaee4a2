//! A body that is kept once, and cut into frames as the socket takes it.

use bytes::Bytes;

use crate::message::frame::{self, OVERHEAD_BYTES};

/// The end of one frame and the head of the next.
type Joint = [u8; OVERHEAD_BYTES];

/// On the wire it is a joint before each part of the body, less the very first byte, and one end.
pub(super) struct BodyFrames {
    body: Bytes,
    part_bytes: usize,
    joint: Joint,
    /// Comes before a last part that is shorter than the others.
    short_joint: Joint,
    /// How much is written, with that first byte.
    position: usize,
}

impl BodyFrames {
    pub(super) fn new(body: Bytes, channel: u16, frame_max: usize) -> Self {
        let part_bytes = frame_max - OVERHEAD_BYTES;
        let [joint, short_joint] = [part_bytes, body.len() % part_bytes].map(|bytes| {
            let mut joint = [frame::END; OVERHEAD_BYTES];
            joint[1..].copy_from_slice(&frame::head(frame::BODY, channel, bytes));
            joint
        });
        Self { body, part_bytes, joint, short_joint, position: 1 }
    }

    pub(super) fn unwritten_bytes(&self) -> usize {
        let count = self.body.len().div_ceil(self.part_bytes);
        self.body.len() + count * OVERHEAD_BYTES + 1 - self.position
    }

    pub(super) fn advance(&mut self, bytes: usize) {
        assert!(bytes <= self.unwritten_bytes());
        self.position += bytes;
    }

    /// What is unwritten, in order.
    pub(super) fn slices(&self) -> impl Iterator<Item = &[u8]> {
        let frame_bytes = self.part_bytes + OVERHEAD_BYTES;
        let mut skipped = self.position % frame_bytes;
        let parts = self.body.chunks(self.part_bytes).skip(self.position / frame_bytes);
        let frames = parts.flat_map(|part| {
            let joint = if part.len() == self.part_bytes { &self.joint } else { &self.short_joint };
            [&joint[..], part]
        });
        frames.chain([&[frame::END][..]]).filter_map(move |slice| {
            let rest = &slice[skipped.min(slice.len())..];
            skipped -= slice.len() - rest.len();
            (!rest.is_empty()).then_some(rest)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_frames_are_the_same_wherever_the_socket_stops() {
        for body_bytes in 1..=16 {
            let (body, mut wire) = (Bytes::from_iter(0..body_bytes), Vec::new());
            for part in body.chunks(5) {
                frame::write(&mut wire, frame::BODY, 3, |out| out.extend_from_slice(part));
            }
            let mut frames = BodyFrames::new(body, 3, 5 + OVERHEAD_BYTES);
            for at in 0..wire.len() {
                assert_eq!(Vec::from_iter(frames.slices()).concat(), wire[at..]);
                assert_eq!(frames.unwritten_bytes(), wire.len() - at);
                frames.advance(1);
            }
        }
    }
}
