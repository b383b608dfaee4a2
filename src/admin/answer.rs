//! An answer that may be long, kept small until its client has read it.
//!
//! Text is compressed as it is written, and unpacked a part at a time as the socket takes it. The
//! rows of a list are much alike, so that keeps a few hundredths of it. The answer is thus of one
//! moment and has a known length, however slowly it is read. A large payload is not copied at all,
//! but encoded from the message as it is sent.

use std::{fmt, io};

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use serde::Serialize;

use super::failure::Failure;
use super::memory_budget::Reservation;
use crate::base::limits::{HTTP_PART_BYTES, KIB};

/// So much of the first part serves the others as a dictionary. It holds a few rows.
const DICTIONARY_BYTES: usize = 4 * KIB;
/// In JSON, a control character takes six bytes.
const TEXT_PART_BYTES: usize = HTTP_PART_BYTES / 6;
const BASE64_PART_BYTES: usize = HTTP_PART_BYTES / 4 * 3;

/// How a payload is written inside a JSON string.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum PayloadForm {
    /// For UTF-8 only.
    Text,
    Base64,
}

enum Part {
    Plain(Bytes),
    Packed(Box<[u8]>),
    Payload(PayloadForm, Bytes),
}

impl PayloadForm {
    /// Encodes about a part's worth of the payload. Returns that, and how many bytes it stands for.
    fn encode_next(self, payload: &[u8]) -> (Bytes, usize) {
        let first = |bytes: usize| &payload[..bytes.min(payload.len())];
        match self {
            Self::Base64 => (
                BASE64_STANDARD.encode(first(BASE64_PART_BYTES)).into(),
                first(BASE64_PART_BYTES).len(),
            ),
            Self::Text => {
                let text = first(TEXT_PART_BYTES).utf8_chunks().next().map_or("", |it| it.valid());
                assert!(!text.is_empty(), "the payload is UTF-8");
                let quoted = Bytes::from(serde_json::to_vec(text).expect("it is a string"));
                (quoted.slice(1..quoted.len() - 1), text.len())
            }
        }
    }
}

pub(super) struct Answer {
    dictionary: Bytes,
    parts: Vec<Part>,
    length_bytes: u64,
    _memory: Reservation,
}

/// How far a client has been sent an answer.
#[derive(Default)]
pub(super) struct Position {
    part: usize,
    payload_bytes: usize,
}

impl Answer {
    pub(super) fn length_bytes(&self) -> u64 {
        self.length_bytes
    }

    /// The next bytes, of which there are at most [`HTTP_PART_BYTES`].
    pub(super) fn read(&self, at: &mut Position) -> Option<Bytes> {
        let bytes = match self.parts.get(at.part)? {
            Part::Plain(bytes) => bytes.clone(),
            Part::Packed(packed) => {
                let text = lz4_flex::block::decompress_with_dict(
                    packed,
                    HTTP_PART_BYTES,
                    &self.dictionary,
                );
                text.expect("it was packed with this dictionary").into()
            }
            Part::Payload(form, payload) => {
                let (encoded, bytes) = form.encode_next(&payload[at.payload_bytes..]);
                at.payload_bytes += bytes;
                if at.payload_bytes < payload.len() {
                    return Some(encoded);
                }
                encoded
            }
        };
        *at = Position { part: at.part + 1, payload_bytes: 0 };
        Some(bytes)
    }
}

/// What an [`AnswerWriter`] has written.
pub(super) enum Written {
    /// At most one part, which the connection has room for.
    Short(Vec<u8>),
    Long(Answer),
}

/// Writing fails once there is no room, and [`Self::finish`] then gives the refusal.
pub(super) struct AnswerWriter<'a> {
    memory: &'a Reservation,
    taken_bytes: usize,
    dictionary: Bytes,
    parts: Vec<Part>,
    length_bytes: u64,
    /// The text that is in no part yet.
    tail: Vec<u8>,
    refusal: Option<Failure>,
}

impl<'a> AnswerWriter<'a> {
    pub(super) fn new(memory: &'a Reservation) -> Self {
        let (taken_bytes, dictionary, parts, length_bytes, tail, refusal) = Default::default();
        Self { memory, taken_bytes, dictionary, parts, length_bytes, tail, refusal }
    }

    pub(super) fn length_bytes(&self) -> u64 {
        self.length_bytes + self.tail.len() as u64
    }

    pub(super) fn json(&mut self, value: &impl Serialize) {
        if let Err(error) = serde_json::to_writer(&mut *self, value) {
            assert!(error.is_io(), "keys are strings");
        }
    }

    /// Adds text that is in memory already, so that this is never refused.
    pub(super) fn text(&mut self, text: &[u8]) {
        for piece in text.chunks(HTTP_PART_BYTES) {
            if self.tail.len() + piece.len() > HTTP_PART_BYTES {
                self.pack_tail();
            }
            self.tail.extend_from_slice(piece);
        }
    }

    /// Adds the inside of a JSON string, and is never refused. The payload keeps `pinned_bytes` in
    /// memory.
    pub(super) fn payload(&mut self, form: PayloadForm, payload: Bytes, pinned_bytes: usize) {
        let is_copied = payload.len() < HTTP_PART_BYTES;
        let mut rest = &payload[..];
        while !rest.is_empty() {
            let (encoded, bytes) = form.encode_next(rest);
            match is_copied {
                true => self.text(&encoded),
                false => self.length_bytes += encoded.len() as u64,
            }
            rest = &rest[bytes..];
        }
        if !is_copied {
            self.pack_tail();
            self.push(Part::Payload(form, payload), pinned_bytes);
        }
    }

    fn pack_tail(&mut self) {
        let text_bytes = self.tail.len();
        if text_bytes == 0 {
            return;
        } else if self.parts.is_empty() {
            let first = Bytes::copy_from_slice(&self.tail);
            self.dictionary = first.slice(text_bytes.saturating_sub(DICTIONARY_BYTES)..);
            self.push(Part::Plain(first), text_bytes);
        } else {
            let packed = lz4_flex::block::compress_with_dict(&self.tail, &self.dictionary);
            // A copy, since shrinking leaves the allocation as large as it was.
            self.push(Part::Packed(packed[..].into()), packed.len());
        }
        self.length_bytes += text_bytes as u64;
        self.tail.clear();
    }

    fn push(&mut self, part: Part, held_bytes: usize) {
        let bytes = held_bytes + 2 * size_of::<Part>();
        self.memory.count(bytes);
        self.taken_bytes += bytes;
        self.parts.push(part);
    }

    pub(super) fn finish(mut self) -> Result<Written, Failure> {
        if let Some(refusal) = self.refusal {
            return Err(refusal);
        } else if self.parts.is_empty() {
            return Ok(Written::Short(self.tail));
        }
        self.pack_tail();
        let Self { memory, taken_bytes, dictionary, parts, length_bytes, .. } = self;
        let _memory = memory.split_off(taken_bytes);
        Ok(Written::Long(Answer { dictionary, parts, length_bytes, _memory }))
    }
}

impl io::Write for AnswerWriter<'_> {
    #[inline]
    fn write(&mut self, text: &[u8]) -> io::Result<usize> {
        if self.tail.len() + text.len() <= HTTP_PART_BYTES {
            self.tail.extend_from_slice(text);
            return Ok(text.len());
        }
        let needed_bytes = HTTP_PART_BYTES + text.len();
        if let Err(refusal) = self.memory.take(needed_bytes) {
            self.refusal = Some(refusal);
            return Err(io::ErrorKind::OutOfMemory.into());
        }
        self.memory.give_back(needed_bytes);
        self.text(text);
        Ok(text.len())
    }

    #[inline]
    fn write_all(&mut self, text: &[u8]) -> io::Result<()> {
        self.write(text).map(drop)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl fmt::Write for AnswerWriter<'_> {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        io::Write::write_all(self, text.as_bytes()).map_err(|_| fmt::Error)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::admin::memory_budget::MemoryBudget;
    use crate::base::limits::MIB;
    use crate::base::memory::{Pool, Use};

    fn read(writer: AnswerWriter) -> Value {
        let Ok(Written::Long(answer)) = writer.finish() else { panic!("it is long") };
        let mut at = Position::default();
        let parts: Vec<_> = std::iter::from_fn(|| answer.read(&mut at)).collect();
        assert!(parts.iter().all(|it| (1..=HTTP_PART_BYTES).contains(&it.len())));
        assert_eq!(parts.concat().len() as u64, answer.length_bytes());
        serde_json::from_slice(&parts.concat()).unwrap()
    }

    #[test]
    fn a_long_list_is_kept_in_a_small_part_of_its_size_and_read_back_whole() {
        let pool = Pool::new(100 * MIB);
        let memory = MemoryBudget::new(pool.clone(), MIB).reserve_now(0);
        let row = |number| json!({"name": format!("q{number}"), "same": "field, ".repeat(100)});
        let (list, mut writer) =
            ((0..2000).map(row).collect::<Value>(), AnswerWriter::new(&memory));
        writer.json(&list);
        assert!(pool.lent_bytes(Use::Http) as u64 * 10 < writer.length_bytes());
        assert_eq!(read(writer), list);
    }

    #[test]
    fn payloads_are_encoded_across_the_ends_of_their_parts() {
        let memory = MemoryBudget::new(Pool::new(100 * MIB), MIB).reserve_now(0);
        for count in [2500, 9000] {
            let (text, mut writer) = ("\u{1}é€\"".repeat(count / 2), AnswerWriter::new(&memory));
            for (before, form) in [("[\"", PayloadForm::Text), ("\",\"", PayloadForm::Base64)] {
                writer.text(before.as_bytes());
                writer.payload(form, text.clone().into(), text.len());
            }
            writer.text(b"\"]");
            assert_eq!(read(writer), json!([text, BASE64_STANDARD.encode(&text)]));
        }
    }

    #[test]
    fn an_answer_that_finds_no_room_is_refused() {
        let pool = Pool::new(100 * MIB);
        pool.lend(Use::Definitions, 0, pool.free_bytes());
        let memory = MemoryBudget::new(pool.clone(), 64 * KIB).reserve_now(0);
        let mut writer = AnswerWriter::new(&memory);
        writer.json(&Vec::from_iter(
            (0..100_000u64).map(|it| it.wrapping_mul(0x9e37_79b9_7f4a_7c15)),
        ));
        assert!(writer.finish().is_err() && pool.lent_bytes(Use::Http) <= 65 * KIB);
    }
}
