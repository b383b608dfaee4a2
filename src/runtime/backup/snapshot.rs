//! A running broker's files at one moment, and writing them out while they are pinned.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::SystemTime;

use anyhow::{Context, Result, ensure};

use super::archive::{Member, Summary, Writer};
use super::cut::{Cut, ask_each};
use crate::base::ids::ShardId;
use crate::command::{BackupRequest, Responder, ToShard};
use crate::runtime::Handle;
use crate::runtime::catalog_thread::CatalogInput;

use crate::runtime::data_folder::FORMAT_VERSION;
use crate::store::{FileKind, FileName, PinnedFile, PinnedLength};

/// There may be only one at a time. Its calls block.
pub struct Snapshot<'a> {
    handle: &'a Handle,
    catalog: Vec<u8>,
    /// The journals, and then the segments from the oldest on. That is about the order in which
    /// the broker is done with them.
    files: BTreeMap<FileName, Pinned>,
}

struct Pinned {
    bytes: u64,
    /// After a change of the cores, several may share a segment.
    shards: Vec<ShardId>,
}

impl<'a> Snapshot<'a> {
    pub fn take(handle: &'a Handle) -> Result<Self> {
        let mut this = Self { handle, catalog: Vec::new(), files: BTreeMap::new() };
        // All that is confirmed is synced already. This adds the last acks, if the disk takes them.
        _ = ask_each(this.shards(), |shard, it| this.tell(shard, BackupRequest::Sync(it)));
        let (sender, answer) = crossbeam_channel::bounded(1);
        let responder = Responder(Arc::new(move |cut| _ = sender.send(cut)));
        _ = handle.catalog.send(CatalogInput::Cut { shards: handle.settings.shards, responder });
        let Cut { catalog, files } = answer.recv().ok().context("the broker is stopping")??;
        this.catalog = catalog;
        for (shard, files) in files {
            files.into_iter().try_for_each(|file| this.add(shard, file))?;
        }
        Ok(this)
    }

    fn shards(&self) -> impl Iterator<Item = ShardId> + use<> {
        (0..self.handle.settings.shards).map(ShardId)
    }

    fn tell(&self, shard: ShardId, request: BackupRequest) {
        self.handle.tell_shard(shard, ToShard::Backup(request));
    }

    fn add(&mut self, shard: ShardId, PinnedFile { name, length }: PinnedFile) -> Result<()> {
        let bytes = match length {
            PinnedLength::Synced(bytes) => bytes,
            PinnedLength::Whole => match fs::metadata(self.handle.folder.path_of(name)) {
                Ok(found) => found.len(),
                Err(error) => {
                    self.unpin(name, &[shard])?;
                    let is_unwritten =
                        error.kind() == io::ErrorKind::NotFound && name.kind != FileKind::Journal;
                    ensure!(is_unwritten, "cannot read {name}: {error}");
                    return Ok(());
                }
            },
        };
        self.files.entry(name).or_insert(Pinned { bytes, shards: Vec::new() }).shards.push(shard);
        Ok(())
    }

    /// Fails if the file may have been removed or written over since the cut.
    fn unpin(&self, name: FileName, shards: &[ShardId]) -> Result<()> {
        let ask = |shard, it| self.tell(shard, BackupRequest::Unpin(name, it));
        let answers =
            ask_each(shards.iter().copied(), ask).context("a core did not answer in time")?;
        ensure!(
            answers.iter().all(|&(_, was_pinned)| was_pinned),
            "its disk is nearly full, and it needed the room of files that were still to be copied; \
             free some room or read the backup faster, and try again"
        );
        Ok(())
    }

    /// Writes the archive. After a failure, that ends with the cause in place of a manifest.
    pub fn write(mut self, out: impl Write) -> Result<Summary> {
        let summary = Summary {
            format: FORMAT_VERSION,
            leveret: env!("CARGO_PKG_VERSION").into(),
            made: humantime::format_rfc3339_seconds(SystemTime::now()).to_string(),
            bytes: self.catalog.len() as u64 + self.files.values().map(|it| it.bytes).sum::<u64>(),
        };
        let mut archive = Writer::begin(out, &summary).context(READER_GONE)?;
        match self.copy_files(&mut archive) {
            Ok(()) => archive.finish().map(|()| summary).context(READER_GONE),
            Err(error) => {
                drop(self);
                _ = archive.fail(&format!("{error:#}"));
                Err(error)
            }
        }
    }

    fn copy_files(&mut self, archive: &mut Writer<impl Write>) -> Result<()> {
        let catalog = std::mem::take(&mut self.catalog);
        archive.add_bytes(Member::Catalog, &catalog).context(READER_GONE)?;
        drop(catalog);
        for (&name, Pinned { bytes, shards }) in &self.files {
            let path = self.handle.folder.path_of(name);
            // A removed file's room comes back only once it is closed, so none stays open while
            // the archive's reader is waited for.
            let read = |piece: &mut [u8], offset| File::open(&path)?.read_exact_at(piece, offset);
            let copied = archive.add(Member::Messages(name), *bytes, read).context(READER_GONE)?;
            self.unpin(name, shards)?;
            copied.with_context(|| format!("cannot read {name}"))?;
        }
        Ok(())
    }
}

const READER_GONE: &str = "its reader has gone";

impl Drop for Snapshot<'_> {
    fn drop(&mut self) {
        self.shards().for_each(|shard| self.tell(shard, BackupRequest::End));
    }
}
