//! The form of a spool's file.
//!
//! A record is a mark, [`MAGIC`], the length and the checksum of the rest, the count of the file's
//! records, and a message. So each can be found and checked alone, and any one tells whether others
//! are missing. Only the marks change once the file is written.

use std::io::Write;

use anyhow::Result;
use xxhash_rust::xxh3::{Xxh3, xxh3_64};

use super::message::MessageFacts;

const MAGIC: &[u8] = b"\xffspool1";
/// The marks of a message that the target lacks, and of one that it has confirmed.
const WAITING: u8 = b'w';
pub(super) const MOVED: u8 = b'm';

pub(super) struct Record {
    /// Where its mark is, once it is in a file.
    pub offset: u64,
    pub facts: MessageFacts,
    pub properties: Vec<u8>,
    pub body: Vec<u8>,
}

pub(super) struct Contents {
    /// The sound records that the target lacks.
    pub waiting: Vec<Record>,
    /// What is wrong with the file.
    pub damage: Option<String>,
}

/// Writes a whole file, and gives the records their offsets.
pub(super) fn write<'a>(
    records: impl ExactSizeIterator<Item = &'a mut Record>,
    out: &mut impl Write,
) -> Result<()> {
    let (count, mut offset) = (records.len(), 0);
    for record in records {
        let head = postcard::to_stdvec(&(count, &record.facts, &record.properties))?;
        let mut checksum = Xxh3::new();
        checksum.update(&head);
        checksum.update(&record.body);
        let [length, checksum] =
            [(head.len() + record.body.len()) as u64, checksum.digest()].map(u64::to_le_bytes);
        record.offset = offset;
        for part in [&[WAITING], MAGIC, &length, &checksum, &head, &record.body] {
            out.write_all(part)?;
            offset += part.len() as u64;
        }
    }
    Ok(out.flush()?)
}

/// The sound record at `offset`, the count that it tells, and where it ends.
fn read_record(file: &[u8], offset: usize) -> Option<(Record, usize, usize)> {
    let (length, rest) = file[offset + 1..].strip_prefix(MAGIC)?.split_first_chunk()?;
    let (checksum, rest) = rest.split_first_chunk()?;
    let (checked, rest) = rest.split_at_checked(u64::from_le_bytes(*length).try_into().ok()?)?;
    let checked = Some(checked).filter(|it| xxh3_64(it) == u64::from_le_bytes(*checksum))?;
    let ((count, facts, properties), body) = postcard::take_from_bytes(checked).ok()?;
    let record = Record { offset: offset as u64, facts, properties, body: body.into() };
    Some((record, count, file.len() - rest.len()))
}

pub(super) fn read(file: &[u8]) -> Contents {
    let (mut waiting, mut offset, mut sound, mut count) = (Vec::new(), 0, 0, 0);
    while offset < file.len() {
        let Some((record, told, end)) = read_record(file, offset) else {
            offset += 1;
            continue;
        };
        // A flipped bit in its mark has a message moved twice at worst.
        waiting.extend((file[offset] != MOVED).then_some(record));
        (offset, sound, count) = (end, sound + 1, told);
    }
    let damage = match sound {
        0 => Some("none of its messages can be read".into()),
        _ => (sound != count).then(|| format!("only {sound} of its {count} messages can be read")),
    };
    Contents { waiting, damage }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_cut_or_flipped_bit_is_told_and_costs_only_the_messages_that_it_hits() {
        let mut records = [b"a", b"b", b"c"].map(|body| Record {
            offset: 0,
            facts: MessageFacts::default(),
            properties: Vec::new(),
            body: body.into(),
        });
        let mut file = Vec::new();
        write(records.iter_mut(), &mut file).unwrap();
        let outcome = |file: &[u8]| {
            let Contents { waiting, damage } = read(file);
            (Vec::from_iter(waiting.into_iter().flat_map(|it| it.body)), damage.is_some())
        };
        let record_bytes = records[1].offset as usize;
        for at in 0..file.len() {
            assert_eq!(outcome(&file[..at]), (b"abc"[..at / record_bytes].into(), true));
            let (mut sound, is_mark) = (b"abc".to_vec(), at % record_bytes == 0);
            if !is_mark {
                sound.remove(at / record_bytes);
            }
            for bit in 0..8 {
                let mut flipped = file.clone();
                flipped[at] ^= 1 << bit;
                assert_eq!(outcome(&flipped), (sound.clone(), !is_mark));
            }
        }
    }
}
