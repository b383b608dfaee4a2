//! The file that holds a batch from a quorum queue until the target has it.
//!
//! A quorum queue drops a message that has come back too often, so nothing that is taken from one
//! is ever given back. It is written here first, and what the target does not take stays here for
//! the next try.
//!
//! A record is a mark, the length of its head, the head, and the message's body. The file gets its
//! name only when it is whole and synced. After that only the marks change.

use std::fs::{self, DirBuilder, File};
use std::io::{BufReader, BufWriter, ErrorKind, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::{DirBuilderExt, FileExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use xxhash_rust::xxh3::xxh3_64;

use super::message::{Deliveries, SourceDelivery};
use crate::protocol::amqp091::codec::method::BasicAck;

const FILE: &str = "messages";
const DRAFT_FILE: &str = "draft";
/// The marks of a message that the target lacks, and of one that it has confirmed.
const WAITING: u8 = b'w';
const MOVED: u8 = b'm';

/// After a kill, a batch can arrive both from here and from the source, and a part of it has
/// arrived before. So it is half of what an interruption may repeat.
const BATCH_MAX: u64 = super::pipeline::BATCH_MAX as u64 / 2;
/// A batch has about this size at most, to judge by the largest message so far.
const BATCH_BYTES: u64 = 32 << 20;
const PART_BYTES: u64 = 128 << 10;

pub(super) struct Spool {
    folder: PathBuf,
    /// Keeps a second move of the same queue out.
    locked_folder: File,
    file: Option<BufReader<File>>,
    /// Where the waiting records begin, in order. These offsets are their delivery tags.
    waiting: Vec<u64>,
    /// How many of those have been delivered. `None` after a cancel.
    delivered: Option<usize>,
    unread_body_bytes: u64,
    part: Vec<u8>,
    largest_bytes: u64,
    /// It begins at 1 and doubles, so that a target that takes nothing leaves little here.
    batch_max: u64,
}

/// The folders below `root` in which messages wait.
pub(super) fn unfinished(root: &Path) -> impl Iterator<Item = PathBuf> {
    let folders = fs::read_dir(root).into_iter().flatten().flatten().map(|entry| entry.path());
    folders.filter(|folder| folder.join(FILE).exists())
}

/// Reads a record up to its body, and returns its mark too.
fn read_head(file: &mut BufReader<File>, offset: u64) -> Result<(u8, SourceDelivery)> {
    file.seek(SeekFrom::Start(offset))?;
    let (mut prefix, mut head) = ([0; 5], Vec::new());
    file.read_exact(&mut prefix)?;
    let [mark, length @ ..] = prefix;
    ensure!([WAITING, MOVED].contains(&mark), "no record begins at offset {offset}");
    file.take(u32::from_le_bytes(length).into()).read_to_end(&mut head)?;
    let (facts, properties) = postcard::from_bytes(&head)?;
    Ok((mark, SourceDelivery { tag: offset, facts, properties }))
}

impl Spool {
    /// The spool of one queue at the broker and vhost that `source` names.
    pub(super) fn open(root: &Path, source: &str, queue: &[u8]) -> Result<Self> {
        let name = xxh3_64(&[source.as_bytes(), b"\0", queue].concat());
        let folder = root.join(format!("{name:016x}"));
        DirBuilder::new().recursive(true).mode(0o700).create(&folder).with_context(|| {
            format!("cannot make {}; give --spool-dir another folder", folder.display())
        })?;
        let locked_folder = File::open(&folder)?;
        locked_folder.try_lock().context("another move of this queue is running")?;
        // Each new folder's name is in the one above it, which the user may not be allowed to read.
        folder.ancestors().flat_map(File::open).for_each(|parent| _ = parent.sync_all());
        let mut spool = Self {
            folder,
            locked_folder,
            file: None,
            waiting: Vec::new(),
            delivered: None,
            unread_body_bytes: 0,
            part: Vec::new(),
            largest_bytes: 1,
            batch_max: 1,
        };
        spool.load().with_context(|| format!("cannot read {}", spool.path().display()))?;
        Ok(spool)
    }

    pub(super) fn path(&self) -> PathBuf {
        self.folder.join(FILE)
    }

    /// How many messages wait here.
    pub(super) fn count(&self) -> u64 {
        self.waiting.len() as u64
    }

    fn load(&mut self) -> Result<()> {
        let file = match File::options().read(true).write(true).open(self.path()) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
            file => file?,
        };
        let (end, mut file, mut offset) = (file.metadata()?.len(), BufReader::new(file), 0);
        while offset < end {
            let (mark, delivery) = read_head(&mut file, offset)?;
            self.waiting.extend((mark == WAITING).then_some(offset));
            offset = file.stream_position()?.saturating_add(delivery.facts.body_bytes);
        }
        ensure!(offset == end, "its last message is cut off");
        self.file = Some(file);
        self.remove_if_empty()
    }

    fn remove_if_empty(&mut self) -> Result<()> {
        if self.waiting.is_empty() && self.file.take().is_some() {
            fs::remove_file(self.path())?;
        }
        Ok(())
    }

    /// Makes sure that a batch can be written before it is taken. Returns how many messages it
    /// may have, and its file.
    pub(super) fn prepare(&mut self) -> Result<(u64, File)> {
        assert_eq!(self.count(), 0, "an earlier batch is moved first");
        let space = rustix::fs::fstatvfs(&self.locked_folder)?;
        let needed_bytes = 2 * BATCH_BYTES.max(self.largest_bytes);
        ensure!(
            space.f_bavail * space.f_frsize >= needed_bytes,
            "{} needs {} MiB of free space; make room, or give --spool-dir another folder",
            self.folder.display(),
            needed_bytes >> 20
        );
        let count = self.batch_max.min(BATCH_BYTES / self.largest_bytes).max(1);
        self.batch_max = (2 * count).min(BATCH_MAX);
        Ok((count, File::create(self.folder.join(DRAFT_FILE))?))
    }

    /// Stores `count` deliveries, or all that come, and returns the tag of the last. If the source
    /// fails, those that have come whole are stored all the same.
    pub(super) fn fill(
        &mut self,
        draft: File,
        source: &mut impl Deliveries,
        count: u64,
    ) -> Result<Option<u64>> {
        let (mut out, mut whole_bytes, mut last_tag) = (BufWriter::new(&draft), 0, None);
        let mut write_all = || {
            let mut written = 0;
            while let Some(SourceDelivery { tag, facts, properties }) = source.next_delivery()? {
                let head = postcard::to_stdvec(&(&facts, properties))?;
                let head = [&[WAITING][..], &(head.len() as u32).to_le_bytes(), &head].concat();
                out.write_all(&head)?;
                while let Some(part) = source.next_body_part()? {
                    out.write_all(part)?;
                }
                self.largest_bytes = self.largest_bytes.max(facts.body_bytes);
                whole_bytes += head.len() as u64 + facts.body_bytes;
                (last_tag, written) = (Some(tag), written + 1);
                if written == count {
                    source.cancel();
                }
            }
            anyhow::Ok(())
        };
        let received = write_all();
        out.flush()?;
        draft.set_len(whole_bytes)?;
        draft.sync_all()?;
        fs::rename(self.folder.join(DRAFT_FILE), self.path())?;
        self.locked_folder.sync_all()?;
        self.load()?;
        received.map(|()| last_tag)
    }

    /// Begins to deliver the waiting messages from the first.
    pub(super) fn consume(&mut self) {
        self.delivered = Some(0);
    }
}

impl Deliveries for Spool {
    fn next_delivery(&mut self) -> Result<Option<SourceDelivery>> {
        let (Some(delivered), Some(file)) = (&mut self.delivered, &mut self.file) else {
            return Ok(None);
        };
        let Some(&offset) = self.waiting.get(*delivered) else { return Ok(None) };
        let (_, delivery) = read_head(file, offset)?;
        *delivered += 1;
        self.unread_body_bytes = delivery.facts.body_bytes;
        Ok(Some(delivery))
    }

    fn next_body_part(&mut self) -> Result<Option<&[u8]>> {
        let Some(file) = self.file.as_mut().filter(|_| self.unread_body_bytes > 0) else {
            return Ok(None);
        };
        self.part.resize(self.unread_body_bytes.min(PART_BYTES) as usize, 0);
        file.read_exact(&mut self.part)?;
        self.unread_body_bytes -= self.part.len() as u64;
        Ok(Some(&self.part))
    }

    fn cancel(&mut self) {
        self.delivered = None;
    }

    /// A mark needs no sync, since one that is lost only has its message moved again.
    fn ack(&mut self, acks: Vec<BasicAck>) -> Result<()> {
        let Some(file) = &self.file else { return Ok(()) };
        for BasicAck { delivery_tag, multiple } in acks {
            let is_meant = |it: &mut u64| *it == delivery_tag || multiple && *it < delivery_tag;
            for offset in self.waiting.extract_if(.., is_meant) {
                file.get_ref().write_all_at(&[MOVED], offset)?;
            }
        }
        self.remove_if_empty()
    }
}

impl Drop for Spool {
    /// The folder stays if messages wait in it.
    fn drop(&mut self) {
        _ = fs::remove_file(self.folder.join(DRAFT_FILE));
        _ = fs::remove_dir(&self.folder);
    }
}

#[cfg(test)]
mod tests {
    use anyhow::bail;

    use super::*;
    use crate::cli::transfer::message::MessageFacts;

    /// Delivers the bodies "a", "b" and "c", and breaks off within the fourth.
    #[derive(Default)]
    struct Breaking {
        tag: u64,
        unread: Option<&'static [u8]>,
    }

    impl Deliveries for Breaking {
        fn next_delivery(&mut self) -> Result<Option<SourceDelivery>> {
            self.unread = b"abc".chunks(1).nth(self.tag as usize);
            self.tag += 1;
            let facts = MessageFacts { body_bytes: 1, ..Default::default() };
            Ok(Some(SourceDelivery { tag: self.tag, facts, properties: Vec::new() }))
        }

        fn next_body_part(&mut self) -> Result<Option<&[u8]>> {
            if self.tag > 3 {
                bail!("the broker hung up");
            }
            Ok(self.unread.take())
        }

        fn cancel(&mut self) {}

        fn ack(&mut self, _: Vec<BasicAck>) -> Result<()> {
            unreachable!("a spool acks nothing")
        }
    }

    fn filled(root: &Path) -> Spool {
        let mut spool = Spool::open(root, "source", b"q").unwrap();
        let (_, draft) = spool.prepare().unwrap();
        assert!(spool.fill(draft, &mut Breaking::default(), 9).is_err());
        spool
    }

    /// The tags of the waiting messages, and their bodies joined.
    fn read(spool: &mut Spool) -> (Vec<u64>, Vec<u8>) {
        let (mut tags, mut bodies) = (Vec::new(), Vec::new());
        spool.consume();
        while let Some(delivery) = spool.next_delivery().unwrap() {
            tags.push(delivery.tag);
            bodies.extend(spool.next_body_part().unwrap().unwrap());
        }
        (tags, bodies)
    }

    #[test]
    fn whole_messages_wait_for_the_next_try_until_they_are_acked() {
        let root = tempfile::tempdir().unwrap();
        let mut spool = filled(root.path());
        assert!(Spool::open(root.path(), "source", b"q").is_err());
        let (tags, bodies) = read(&mut spool);
        assert_eq!(bodies, b"abc");
        spool.ack(vec![BasicAck { delivery_tag: tags[1], multiple: false }]).unwrap();
        drop(spool);

        assert_eq!(Spool::open(root.path(), "other", b"q").unwrap().count(), 0);
        let mut spool = Spool::open(root.path(), "source", b"q").unwrap();
        assert_eq!(read(&mut spool).1, b"ac");
        spool.ack(vec![BasicAck { delivery_tag: tags[2], multiple: true }]).unwrap();
        drop(spool);
        assert_eq!(fs::read_dir(root.path()).unwrap().count(), 0);
    }

    #[test]
    fn a_file_that_is_cut_off_is_refused_and_kept() {
        let root = tempfile::tempdir().unwrap();
        let path = filled(root.path()).path();
        let bytes = fs::read(&path).unwrap();
        fs::write(&path, &bytes[..bytes.len() - 1]).unwrap();
        assert!(Spool::open(root.path(), "source", b"q").is_err());
        assert_eq!(unfinished(root.path()).count(), 1);
    }
}
