//! A batch from a quorum queue, in memory and in a file, until the target has it.
//!
//! A quorum queue drops a message that has come back too often, so nothing that is taken from one
//! is ever given back. It is stored here first, and what the target does not take stays here for
//! the next try. The file gets its name only when it is whole.
//!
//! A kill gives back the batch in flight. A message that has come back before may then have no
//! delivery left, and is lost unless the file has it. Such messages lie at the head of the queue, so
//! after each the next batch is a single message.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder, File};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use xxhash_rust::xxh3::xxh3_64;

use super::message::{Deliveries, SourceDelivery};
use super::spool_file::{Contents, Record, SpoolFile};
use crate::protocol::amqp091::codec::method::BasicAck;

const FILE: &str = "messages";
const DRAFT_FILE: &str = "draft";
/// How the name begins that a damaged file gets once its sound messages are moved.
const DAMAGED_FILE: &str = "damaged";

/// After a kill, a batch can arrive both from here and from the source, and a part of it has
/// arrived before. So it is half of what an interruption may repeat.
const BATCH_MAX: u64 = super::pipeline::BATCH_MAX as u64 / 2;
/// A batch has about this size at most, to judge by the largest message so far.
const BATCH_BYTES: u64 = 32 << 20;
const PART_BYTES: usize = 128 << 10;

pub(super) struct Spool {
    folder: PathBuf,
    /// Keeps a second move of the same queue out.
    locked_folder: File,
    /// Set while every waiting message is synced in it.
    file: Option<SpoolFile>,
    /// What was wrong with the file that an earlier move has left.
    damage: Option<String>,
    /// Whether that is still the file in use.
    is_file_damaged: bool,
    /// By the delivery tags that the source gave them.
    waiting: BTreeMap<u64, Record>,
    /// The tag of the last delivery, or 0 before the first. `None` after a cancel.
    delivered: Option<u64>,
    /// How much of the last delivery's body has been read.
    read_bytes: usize,
    largest_bytes: u64,
    /// It begins at 1 and doubles, so that a target that takes nothing leaves little here.
    batch_max: u64,
    /// Whether the last batch that was taken has a message that had come back to the source.
    has_redelivered: bool,
}

fn entries(folder: &Path) -> impl Iterator<Item = (String, PathBuf)> + use<> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.map(|entry| (entry.file_name().to_string_lossy().into(), entry.path()))
}

/// The folders below `root` in which messages wait.
pub(super) fn unfinished(root: &Path) -> impl Iterator<Item = PathBuf> {
    entries(root).map(|(_, folder)| folder).filter(|folder| folder.join(FILE).exists())
}

impl Spool {
    /// The spool of one queue at `source`, which is `amqp://HOST:PORT` or that with `/VHOST`.
    pub(super) fn open(root: &Path, source: &str, queue: &[u8]) -> Result<Self> {
        let mut parts = source.splitn(4, '/').skip(2);
        let [endpoint, vhost] = [(); 2].map(|()| parts.next().unwrap_or_default());
        let prefix = format!("{:016x}-", xxh3_64(&[vhost.as_bytes(), b"\0", queue].concat()));
        for (name, folder) in entries(root).filter(|(_, folder)| folder.join(FILE).exists()) {
            if let Some(other) = name.strip_prefix(&prefix).filter(|it| *it != endpoint) {
                bail!(
                    "{} holds messages that were taken from this queue at {other}; give --from \
                     that address, or if it is another broker, give --spool-dir another folder",
                    folder.display()
                );
            }
        }
        let folder = root.join(prefix + endpoint);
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
            damage: None,
            is_file_damaged: false,
            waiting: BTreeMap::new(),
            delivered: None,
            read_bytes: 0,
            largest_bytes: 1,
            batch_max: 1,
            has_redelivered: false,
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

    /// Fails for as long as a damaged file is here, so that no move passes for whole.
    pub(super) fn check_sound(&self) -> Result<()> {
        let kept = entries(&self.folder).filter(|(name, _)| name.starts_with(DAMAGED_FILE));
        let in_use = self.is_file_damaged.then(|| self.path());
        let mut names: Vec<_> = kept.map(|(_, path)| path.display().to_string()).collect();
        let advice = if in_use.is_some() { "keep it" } else { "delete it to accept the loss" };
        names.extend(in_use.map(|path| path.display().to_string()));
        let damage = self.damage.as_deref().unwrap_or("messages were lost from it");
        ensure!(names.is_empty(), "{} is damaged: {damage}; {advice}", names.join(" and "));
        Ok(())
    }

    fn load(&mut self) -> Result<()> {
        if !self.path().try_exists()? {
            return Ok(());
        }
        let (file, Contents { waiting, damage }) = SpoolFile::open(&self.path())?;
        (self.file, self.waiting) = (Some(file), waiting);
        (self.is_file_damaged, self.damage) = (damage.is_some(), damage);
        self.remove_if_empty()
    }

    fn remove_if_empty(&mut self) -> Result<()> {
        if self.waiting.is_empty() && self.file.take().is_some() {
            if self.is_file_damaged {
                let name = format!("{DAMAGED_FILE}-{:08x}", fastrand::u32(..));
                fs::rename(self.path(), self.folder.join(name))?;
                self.is_file_damaged = false;
            } else {
                fs::remove_file(self.path())?;
            }
        }
        Ok(())
    }

    /// Makes sure that a batch is likely to fit before it is taken. Returns how many messages it
    /// may have.
    pub(super) fn prepare(&mut self) -> Result<u64> {
        assert_eq!(self.count(), 0, "an earlier batch is moved first");
        let space = rustix::fs::fstatvfs(&self.locked_folder)?;
        let needed_bytes = 2 * BATCH_BYTES.max(self.largest_bytes);
        ensure!(
            space.f_bavail * space.f_frsize >= needed_bytes,
            "{} needs {} MiB of free space; make room, or give --spool-dir another folder",
            self.folder.display(),
            needed_bytes >> 20
        );
        File::create(self.folder.join(DRAFT_FILE))?;
        if std::mem::take(&mut self.has_redelivered) {
            self.batch_max = 1;
        }
        let count = self.batch_max.min(BATCH_BYTES / self.largest_bytes).max(1);
        self.batch_max = (2 * count).min(BATCH_MAX);
        Ok(count)
    }

    /// Takes `count` deliveries into memory, or all that come. If the source fails, those that have
    /// come whole are kept all the same.
    pub(super) fn fill(&mut self, source: &mut impl Deliveries, count: u64) -> Result<()> {
        while let Some(delivery) = source.next_delivery()? {
            let SourceDelivery { tag, is_redelivered, facts, properties } = delivery;
            let mut body = Vec::new();
            while let Some(part) = source.next_body_part()? {
                body.extend_from_slice(part);
            }
            self.largest_bytes = self.largest_bytes.max(facts.body_bytes);
            self.has_redelivered |= is_redelivered;
            self.waiting.insert(tag, Record { facts, properties, body });
            self.file = None;
            if self.count() == count {
                // The file does not wait for the cancel. Whoever stores next hears of a fault.
                _ = self.store();
                source.cancel();
            }
        }
        Ok(())
    }

    /// The source's tag for the last message of the batch that has just been taken.
    pub(super) fn last_tag(&self) -> Option<u64> {
        self.waiting.keys().next_back().copied()
    }

    /// Makes sure that the waiting messages outlast the process. It may be tried again.
    pub(super) fn store(&mut self) -> Result<()> {
        if self.file.is_some() || self.waiting.is_empty() {
            return Ok(());
        }
        let (draft, path) = (self.folder.join(DRAFT_FILE), self.path());
        let write = || {
            let file = SpoolFile::create(&draft, &self.waiting)?;
            // Only a named file outlasts a kill, but a loss of power can tear one that is not synced.
            // That would pass for a loss, so it is risked only for messages that a kill could cost.
            if !self.has_redelivered {
                file.sync()?;
            }
            fs::rename(&draft, &path)?;
            if self.has_redelivered {
                file.sync()?;
            }
            self.locked_folder.sync_all()?;
            anyhow::Ok(file)
        };
        let file = write().inspect_err(|_| _ = [&draft, &path].map(fs::remove_file));
        self.file = Some(file.with_context(|| format!("cannot write {}", path.display()))?);
        Ok(())
    }

    /// Begins to deliver the waiting messages from the first.
    pub(super) fn consume(&mut self) {
        self.delivered = Some(0);
    }
}

impl Deliveries for Spool {
    fn next_delivery(&mut self) -> Result<Option<SourceDelivery>> {
        let next = self.delivered.and_then(|last| self.waiting.range(last + 1..).next());
        let Some((&tag, Record { facts, properties, .. })) = next else { return Ok(None) };
        (self.delivered, self.read_bytes) = (Some(tag), 0);
        let (facts, properties) = (facts.clone(), properties.clone());
        Ok(Some(SourceDelivery { tag, is_redelivered: false, facts, properties }))
    }

    fn next_body_part(&mut self) -> Result<Option<&[u8]>> {
        let record = self.delivered.and_then(|tag| self.waiting.get(&tag));
        let part = record.and_then(|it| it.body[self.read_bytes..].chunks(PART_BYTES).next());
        self.read_bytes += part.map_or(0, <[u8]>::len);
        Ok(part)
    }

    fn cancel(&mut self) {
        self.delivered = None;
    }

    fn ack(&mut self, acks: Vec<BasicAck>) -> Result<()> {
        let mut moved = Vec::new();
        for BasicAck { delivery_tag, multiple } in acks {
            let tags = if multiple { 0 } else { delivery_tag }..=delivery_tag;
            moved.extend(self.waiting.extract_if(tags, |_, _| true).map(|(tag, _)| tag));
        }
        self.remove_if_empty()?;
        match &self.file {
            Some(file) if !moved.is_empty() => file.add_receipt(moved),
            _ => Ok(()),
        }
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
        is_redelivered: bool,
        /// A file that must be there by the time of the cancel.
        awaited: Option<PathBuf>,
        unread: Option<&'static [u8]>,
    }

    impl Deliveries for Breaking {
        fn next_delivery(&mut self) -> Result<Option<SourceDelivery>> {
            self.unread = b"abc".chunks(1).nth(self.tag as usize);
            self.tag += 1;
            let facts = MessageFacts { body_bytes: 1, ..Default::default() };
            let Self { tag, is_redelivered, .. } = *self;
            Ok(Some(SourceDelivery { tag, is_redelivered, facts, properties: Vec::new() }))
        }

        fn next_body_part(&mut self) -> Result<Option<&[u8]>> {
            if self.tag > 3 {
                bail!("the broker hung up");
            }
            Ok(self.unread.take())
        }

        fn cancel(&mut self) {
            assert!(self.awaited.take().is_none_or(|path| path.exists()));
        }

        fn ack(&mut self, _: Vec<BasicAck>) -> Result<()> {
            unreachable!("a spool acks nothing")
        }
    }

    fn filled(root: &Path) -> Spool {
        let mut spool = Spool::open(root, "amqp://a:1", b"q").unwrap();
        assert!(spool.fill(&mut Breaking::default(), 9).is_err());
        spool.store().unwrap();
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
        assert!(Spool::open(root.path(), "amqp://a:1", b"q").is_err());
        let (tags, bodies) = read(&mut spool);
        assert_eq!(bodies, b"abc");
        spool.ack(vec![BasicAck { delivery_tag: tags[1], multiple: false }]).unwrap();
        drop(spool);

        assert_eq!(Spool::open(root.path(), "amqp://a:1/other", b"q").unwrap().count(), 0);
        let respelled = Spool::open(root.path(), "amqp://b:1", b"q").err().unwrap();
        assert!(respelled.to_string().contains("from this queue at a:1"));
        let mut spool = Spool::open(root.path(), "amqp://a:1", b"q").unwrap();
        assert_eq!(read(&mut spool).1, b"ac");
        spool.ack(vec![BasicAck { delivery_tag: tags[2], multiple: true }]).unwrap();
        drop(spool);
        assert_eq!(fs::read_dir(root.path()).unwrap().count(), 0);
    }

    #[test]
    fn messages_that_have_come_back_are_taken_singly_and_stored_before_the_cancel() {
        let root = tempfile::tempdir().unwrap();
        let mut spool = Spool::open(root.path(), "amqp://a:1", b"q").unwrap();
        let counts = [true, true, false, false, true, false].map(|is_redelivered| {
            let (count, awaited) = (spool.prepare().unwrap(), Some(spool.path()));
            let source = &mut Breaking { is_redelivered, awaited, ..Default::default() };
            assert!(spool.fill(source, 1).is_err() && source.awaited.is_none());
            spool.store().unwrap();
            spool.ack(vec![BasicAck { delivery_tag: 3, multiple: true }]).unwrap();
            count
        });
        assert_eq!(counts, [1, 1, 1, 2, 4, 1]);
    }

    #[test]
    fn a_damaged_file_gives_its_sound_messages_and_is_told_of_until_it_is_deleted() {
        let root = tempfile::tempdir().unwrap();
        let path = filled(root.path()).path();
        let bytes = fs::read(&path).unwrap();
        fs::write(&path, &bytes[..bytes.len() - 1]).unwrap();
        let mut spool = Spool::open(root.path(), "amqp://a:1", b"q").unwrap();
        assert_eq!(read(&mut spool).1, b"ab");
        spool.ack(vec![BasicAck { delivery_tag: 2, multiple: true }]).unwrap();
        assert!(spool.check_sound().unwrap_err().to_string().contains("lost 1 of its 3"));
        drop(spool);

        let spool = Spool::open(root.path(), "amqp://a:1", b"q").unwrap();
        assert!(spool.count() == 0 && spool.check_sound().is_err());
        entries(&spool.folder).for_each(|(_, path)| fs::remove_file(path).unwrap());
        spool.check_sound().unwrap();
    }
}
