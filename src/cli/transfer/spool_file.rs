//! A spool's file.
//!
//! It is a row of entries: first the messages, and then receipts for those that the target has
//! confirmed. An entry is [`MAGIC`], the length and the checksum of the rest, the count of the
//! file's messages, an [`Entry`], and a body. So each can be found and checked alone, and any one
//! tells whether messages are missing. A damaged receipt only has its messages moved again.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::Path;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::{Xxh3, xxh3_64_with_seed};

use super::message::MessageFacts;

const MAGIC: &[u8] = b"\xffspool2";

pub(super) struct Record {
    pub facts: MessageFacts,
    pub properties: Vec<u8>,
    pub body: Vec<u8>,
}

#[derive(Serialize, Deserialize)]
enum Entry<'a> {
    Message { tag: u64, facts: MessageFacts, properties: &'a [u8] },
    Receipt { tags: Vec<u64> },
}

pub(super) struct Contents {
    /// The sound records that the target lacks, by their tags.
    pub waiting: BTreeMap<u64, Record>,
    /// Set if it lacks others too.
    pub damage: Option<String>,
}

pub(super) struct SpoolFile {
    file: File,
    /// How many messages it was written with.
    count: usize,
}

/// Writes an entry at `offset`, and returns where it ends. The offset seeds the checksum, so that an
/// entry within a body never passes for one of this file.
fn write_entry(
    out: &mut impl Write,
    offset: u64,
    head: (usize, Entry),
    body: &[u8],
) -> Result<u64> {
    let (head, mut checksum) = (postcard::to_stdvec(&head)?, Xxh3::with_seed(offset));
    checksum.update(&head);
    checksum.update(body);
    let [length, checksum] =
        [(head.len() + body.len()) as u64, checksum.digest()].map(u64::to_le_bytes);
    let parts = [MAGIC, &length, &checksum, &head, body];
    parts.iter().try_for_each(|part| out.write_all(part))?;
    Ok(offset + parts.iter().map(|part| part.len() as u64).sum::<u64>())
}

/// The checked part of the sound entry at `offset`, and where that ends.
fn read_entry(bytes: &[u8], offset: usize) -> Option<(&[u8], usize)> {
    let (length, rest) = bytes[offset..].strip_prefix(MAGIC)?.split_first_chunk()?;
    let (checksum, rest) = rest.split_first_chunk()?;
    let (checked, rest) = rest.split_at_checked(u64::from_le_bytes(*length).try_into().ok()?)?;
    let is_sound = xxh3_64_with_seed(checked, offset as u64) == u64::from_le_bytes(*checksum);
    is_sound.then_some((checked, bytes.len() - rest.len()))
}

/// Returns the contents, and the count that the entries tell.
fn read(bytes: &[u8]) -> Result<(Contents, usize)> {
    let (mut waiting, mut moved, mut offset, mut count) = (BTreeMap::new(), BTreeSet::new(), 0, 0);
    while offset < bytes.len() {
        let Some((checked, end)) = read_entry(bytes, offset) else {
            offset += 1;
            continue;
        };
        let ((told, entry), body) = postcard::take_from_bytes(checked)?;
        match entry {
            Entry::Message { tag, facts, properties } => {
                let record = Record { facts, properties: properties.into(), body: body.into() };
                waiting.insert(tag, record);
            }
            Entry::Receipt { tags } => moved.extend(tags),
        }
        (offset, count) = (end, told);
    }
    waiting.retain(|tag, _| !moved.contains(tag));
    let damage = match waiting.len() + moved.len() {
        0 => Some("none of its messages can be read".into()),
        known => (known < count)
            .then(|| format!("it has lost {} of its {count} messages", count - known)),
    };
    Ok((Contents { waiting, damage }, count))
}

impl SpoolFile {
    /// Writes it, without a sync.
    pub(super) fn create(path: &Path, records: &BTreeMap<u64, Record>) -> Result<Self> {
        let (file, count) = (File::create(path)?, records.len());
        let (mut out, mut offset) = (BufWriter::new(&file), 0);
        for (&tag, Record { facts, properties, body }) in records {
            let entry = Entry::Message { tag, facts: facts.clone(), properties };
            offset = write_entry(&mut out, offset, (count, entry), body)?;
        }
        out.flush()?;
        drop(out);
        Ok(Self { file, count })
    }

    pub(super) fn open(path: &Path) -> Result<(Self, Contents)> {
        let (contents, count) = read(&std::fs::read(path)?)?;
        Ok((Self { file: File::options().append(true).open(path)?, count }, contents))
    }

    pub(super) fn sync(&self) -> Result<()> {
        Ok(self.file.sync_all()?)
    }

    /// A receipt needs no sync, since one that is lost only has its messages moved again.
    pub(super) fn add_receipt(&self, tags: Vec<u64>) -> Result<()> {
        let (mut out, offset) = (BufWriter::new(&self.file), self.file.metadata()?.len());
        write_entry(&mut out, offset, (self.count, Entry::Receipt { tags }), &[])?;
        Ok(out.flush()?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A file with these bodies, whose tags begin at 1, and a receipt for `moved`.
    fn file_of(bodies: [&[u8]; 3], moved: u64) -> Vec<u8> {
        let record = |body: &[u8]| Record {
            facts: MessageFacts::default(),
            properties: Vec::new(),
            body: body.into(),
        };
        let path = tempfile::NamedTempFile::new().unwrap();
        let file = SpoolFile::create(path.path(), &(1..).zip(bodies.map(record)).collect());
        file.unwrap().add_receipt(vec![moved]).unwrap();
        std::fs::read(path).unwrap()
    }

    /// The waiting bodies joined, and whether a loss is told.
    fn outcome(file: &[u8]) -> (String, bool) {
        let Contents { waiting, damage } = read(file).unwrap().0;
        let bodies = waiting.into_values().flat_map(|it| it.body).map(char::from);
        (bodies.collect(), damage.is_some())
    }

    /// The index of the entry that has the byte `at`, if the first three are alike in length.
    fn entry_at(file: &[u8], at: usize) -> usize {
        (at / read_entry(file, 0).unwrap().1).min(3)
    }

    #[test]
    fn any_damaged_byte_costs_at_most_its_message_and_is_told_just_if_that_was_waiting() {
        let file = file_of([b"a", b"b", b"c"], 2);
        let outcomes = [("c", true), ("ac", false), ("a", true), ("abc", false)];
        for at in 0..file.len() {
            let (bodies, is_told) = outcomes[entry_at(&file, at)];
            for value in (0..=u8::MAX).filter(|value| *value != file[at]) {
                let mut damaged = file.clone();
                damaged[at] = value;
                assert_eq!(outcome(&damaged), (bodies.into(), is_told), "{value} at {at}");
            }
        }
    }

    #[test]
    fn any_cut_that_costs_a_message_is_told() {
        let file = file_of([b"a", b"b", b"c"], 2);
        for at in 0..file.len() {
            let whole = entry_at(&file, at);
            assert_eq!(outcome(&file[..at]), ("abc"[..whole].into(), whole < 3));
        }
    }

    #[test]
    fn a_receipt_within_the_body_of_a_damaged_message_drops_no_other() {
        let mut file = file_of([&file_of([b"x", b"y", b"z"], 3), b"b", b"c"], 2);
        file[0] = 0;
        assert_eq!(outcome(&file), ("c".into(), true));
    }
}
