//! How a record lies in a file: a head with its length and checksums, and then its body.

use bytes::Bytes;

use super::disk::FileName;
use super::record::Record;
use crate::message::Batch;

/// The body's length, the body's checksum, and a checksum of those two.
pub(super) const HEAD_BYTES: usize = 12;
/// No `Synced` record has a longer body.
pub(super) const SYNC_MARKER_MAX_BYTES: usize = 32;

/// What all the checksums of one file are XORed with.
///
/// A journal is written over an older one. Its salt keeps the old records from passing for new
/// ones, and as it is secret, a message's body cannot imitate a record either. It is stored nowhere,
/// since any whole record shows it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Salt(u32);

/// A record as read, with its messages if it has any.
pub(super) struct DecodedRecord {
    pub record: Record,
    pub batch: Option<Batch>,
    /// The offset after the record.
    pub end: usize,
}

impl DecodedRecord {
    /// The record itself, or those that an `EnqueuedWidely` stands for.
    pub(super) fn expanded(self) -> impl Iterator<Item = Self> {
        let end = self.end;
        let (places, itself) = match &self.record {
            Record::EnqueuedWidely(places) => (places.iter().collect(), None),
            _ => (Vec::new(), Some(self)),
        };
        let again = move |place| Self { record: Record::EnqueuedAgain(place), batch: None, end };
        places.into_iter().map(again).chain(itself)
    }

    /// Whether this is the sync marker of a write that began at `at` of `name`.
    pub(super) fn is_sync_marker(&self, name: FileName, at: usize) -> bool {
        matches!(self.record, Record::Synced { file, offset } if (file, offset) == (name, at as u64))
    }
}

fn head_at(bytes: &[u8], offset: usize) -> Option<([u32; 3], u32)> {
    let head = bytes[offset..].first_chunk::<HEAD_BYTES>()?;
    let numbers = [0, 1, 2].map(|n| u32::from_le_bytes(head.as_chunks().0[n]));
    Some((numbers, crc32fast::hash(&head[..8])))
}

impl Salt {
    /// That of segments, of what a repair writes, and of the journals of format 1.
    pub(super) const NONE: Self = Self(0);

    /// It differs from that of every other journal that a shard writes in one epoch.
    pub(super) fn of_journal(secret: u32, file: FileName) -> Self {
        Self(secret.wrapping_add(file.number as u32) << 1 | 1)
    }

    /// The salt under which `bytes` begin with a whole record, if there is one.
    pub(super) fn of_record(bytes: &[u8]) -> Option<Self> {
        let ([.., check], unsalted) = head_at(bytes, 0)?;
        Some(Self(check ^ unsalted)).filter(|salt| salt.is_whole(bytes, 0))
    }

    pub(super) fn write(self, record: &Record, frames: &[u8], out: &mut Vec<u8>) {
        self.write_before(record, frames, out);
        out.extend_from_slice(frames);
    }

    /// Writes all of the record but the frames, which must follow.
    pub(super) fn write_before(self, record: &Record, frames: &[u8], out: &mut Vec<u8>) {
        let start = out.len();
        out.extend_from_slice(&[0; HEAD_BYTES]);
        postcard::to_io(record, &mut *out).expect("a vector takes every write");
        let (head, fields) = out[start..].split_at_mut(HEAD_BYTES);
        let length =
            u32::try_from(fields.len() + frames.len()).expect("a record is smaller than 4 GiB");
        let mut sum = crc32fast::Hasher::new();
        sum.update(fields);
        sum.update(frames);
        head[..4].copy_from_slice(&length.to_le_bytes());
        head[4..8].copy_from_slice(&(sum.finalize() ^ self.0).to_le_bytes());
        let check = crc32fast::hash(&head[..8]) ^ self.0;
        head[8..].copy_from_slice(&check.to_le_bytes());
    }

    /// The length and the checksum of the body of the record at `offset`.
    fn read_head(self, bytes: &[u8], offset: usize) -> Result<(usize, u32), &'static str> {
        match head_at(bytes, offset).ok_or("a record is cut short")? {
            ([length, sum, check], unsalted) if check ^ self.0 == unsalted => {
                Ok((length as usize, sum ^ self.0))
            }
            _ => Err("a record's head fails its checksum"),
        }
    }

    /// Where the record at `offset` ends, if its head is sound.
    pub(super) fn declared_end(self, bytes: &[u8], offset: usize) -> Option<usize> {
        self.read_head(bytes, offset).ok().map(|(length, _)| offset + HEAD_BYTES + length)
    }

    fn read_body(self, bytes: &[u8], offset: usize) -> Result<&[u8], &'static str> {
        let (length, sum) = self.read_head(bytes, offset)?;
        let body = bytes[offset + HEAD_BYTES..].get(..length).ok_or("a record is cut short")?;
        if crc32fast::hash(body) == sum { Ok(body) } else { Err("a record fails its checksum") }
    }

    /// Whether the record at `offset` was written whole, so that no crash explains a flaw in it.
    pub(super) fn is_whole(self, bytes: &[u8], offset: usize) -> bool {
        self.read_body(bytes, offset).is_ok()
    }

    /// The record at `offset`, or what is wrong with it.
    pub(super) fn read(self, bytes: &Bytes, offset: usize) -> Result<DecodedRecord, &'static str> {
        let entry = self.read_unchecked_messages(bytes, offset)?;
        match &entry.batch {
            Some(batch) if !batch.is_well_formed() => Err("a record's messages are malformed"),
            _ => Ok(entry),
        }
    }

    /// Like [`Self::read`], but relies on the checksum for the messages' frames. Deliveries use this.
    pub(super) fn read_unchecked_messages(
        self,
        bytes: &Bytes,
        offset: usize,
    ) -> Result<DecodedRecord, &'static str> {
        let body = self.read_body(bytes, offset)?;
        let (record, frames) = Record::decode(body).ok_or("an unknown record")?;
        if !record.is_valid() {
            return Err("a record holds impossible numbers");
        }
        let parse =
            |meta| Batch::parse(bytes.slice_ref(frames), meta).ok_or("a record's messages are cut");
        let batch = record.meta().map(parse).transpose()?;
        Ok(DecodedRecord { record, batch, end: offset + HEAD_BYTES + body.len() })
    }

    /// The first sound record that begins after `offset`, and where.
    pub(super) fn find_after(self, bytes: &Bytes, offset: usize) -> Option<(usize, DecodedRecord)> {
        (offset + 1..bytes.len()).find_map(|at| Some((at, self.read(bytes, at).ok()?)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::record::BatchPosition;
    use crate::store::testing::*;
    use crate::store::{FileKind, Stamp};

    fn salt(number: u64) -> Salt {
        Salt::of_journal(7, file(FileKind::Journal, number))
    }

    #[test]
    fn record_reads_back_and_any_changed_or_missing_byte_is_noticed() {
        for salt in [Salt::NONE, salt(0)] {
            let (mut bytes, batch) = (Vec::new(), batch(1));
            let position = BatchPosition { log: LOG, seq: 5, stamp: Stamp::default() };
            salt.write(&Record::Enqueued(position, batch.meta), batch.frames(), &mut bytes);
            let DecodedRecord { end, batch: read, .. } =
                salt.read(&bytes.clone().into(), 0).unwrap();
            assert_eq!((end, read.unwrap().frames()), (bytes.len(), batch.frames()));
            for at in 0..bytes.len() {
                assert!(salt.read(&bytes[..at].to_vec().into(), 0).is_err());
                let mut changed = bytes.clone();
                changed[at] ^= 1;
                assert_eq!(Salt::of_record(&changed), None);
                assert!(salt.read(&changed.into(), 0).is_err());
            }
        }
    }

    #[test]
    fn record_shows_its_salt_and_is_none_under_that_of_another_journal() {
        let mut bytes = Vec::new();
        salt(0).write(&Record::Sealed, &[], &mut bytes);
        assert_eq!(Salt::of_record(&bytes), Some(salt(0)));
        assert_eq!([salt(2), Salt::NONE].map(|other| other.declared_end(&bytes, 0)), [None; 2]);
        assert_eq!(Salt::of_record(&[0; 100]), None);
    }
}
