//! A disk with a page cache, which keeps through a power loss only what it has promised to.

use std::collections::BTreeMap;
use std::io;

use std::rc::Rc;

use bytes::Bytes;
use leveret::catalog::{Storage, Write};
use leveret::store::{DiskOp, FileKind, FileName, Folder};

use crate::sim::{Sim, trace};

const UNLIMITED_BYTES: u64 = 1 << 40;
/// How many zeros may follow a write to a journal.
const ZEROS_MAX_BYTES: usize = 200;

#[derive(Clone, Default)]
struct File {
    /// As a read finds it.
    bytes: Vec<u8>,
    synced_bytes: usize,
    /// The writes since the last sync: the offset of each, and what was there before.
    dirty: Vec<(usize, Vec<u8>)>,
    /// Where the last synced write begins. Damage to that write looks like a torn tail.
    tail: usize,
    /// Whether its entry in the folder has been synced.
    is_listed: bool,
    /// The name that the synced folder has for it, if it has been renamed since.
    listed_name: Option<FileName>,
}

impl File {
    /// Each unsynced sector, and the length, reach the disk or not, in no order.
    fn lose_unsynced(&mut self, sim: &Sim) {
        let (sector_bytes, lost_percent) = (sim.pick(&[16, 512, 4096]), sim.pick(&[0, 5, 50, 100]));
        for (offset, before) in self.dirty.drain(..).rev() {
            let sectors = self.bytes[offset..][..before.len()].chunks_mut(sector_bytes);
            for (sector, before) in sectors.zip(before.chunks(sector_bytes)) {
                if sim.percent(lost_percent) {
                    sector.copy_from_slice(before);
                }
            }
        }
        let any = sim.index(self.synced_bytes..self.bytes.len() + 1);
        self.bytes.truncate(sim.pick(&[self.synced_bytes, any, self.bytes.len()]));
        self.synced_bytes = self.bytes.len();
    }

    fn sync(&mut self) {
        self.tail = self.dirty.last().map_or(self.tail, |last| last.0);
        self.dirty.clear();
        self.synced_bytes = self.bytes.len();
    }
}

#[derive(Clone)]
pub struct Disk {
    sim: Rc<Sim>,
    files: BTreeMap<FileName, File>,
    /// Removed since the folder was last synced.
    removed: BTreeMap<FileName, File>,
    catalog: BTreeMap<Vec<u8>, Vec<u8>>,
    capacity_bytes: u64,
    /// The room that is set aside for the journals and the catalog, as the data folder does it.
    reserve_bytes: u64,
    /// How many reads and writes fail.
    pub flaky_percent: u64,
    /// How many more changes recovery makes before it crashes.
    pub recovery_steps: Option<u64>,
}

impl Disk {
    pub fn new(sim: Rc<Sim>) -> Self {
        let (files, removed, catalog, reserve_bytes, flaky_percent) = Default::default();
        Self {
            sim,
            files,
            removed,
            catalog,
            capacity_bytes: UNLIMITED_BYTES,
            reserve_bytes,
            flaky_percent,
            recovery_steps: None,
        }
    }

    pub fn bytes_of(&self, kind: FileKind) -> u64 {
        let files = self.files.iter().filter(|(name, _)| name.kind == kind);
        files.map(|(_, file)| file.bytes.len() as u64).sum()
    }

    fn used_bytes(&self) -> u64 {
        self.reserve_bytes + self.files.values().map(|file| file.bytes.len() as u64).sum::<u64>()
    }

    pub fn free_bytes(&self) -> u64 {
        match self.capacity_bytes {
            UNLIMITED_BYTES => UNLIMITED_BYTES,
            capacity_bytes => capacity_bytes.saturating_sub(self.used_bytes()),
        }
    }

    /// Another program takes all but this much, or with `None` gives it back.
    pub fn leave_free(&mut self, bytes: Option<u64>) {
        self.capacity_bytes = bytes.map_or(UNLIMITED_BYTES, |bytes| self.used_bytes() + bytes);
    }

    /// Gives the disk room, and stops it from failing.
    pub fn clear_faults(&mut self) {
        self.leave_free(None);
        self.flaky_percent = 0;
    }

    pub fn keep_reserve(&mut self) {
        let floor_bytes = self.sim.plan.disk_floor_bytes;
        if self.free_bytes() > floor_bytes / 2 {
            self.reserve_bytes = floor_bytes / 6;
        }
    }

    pub fn lose_reserve(&mut self) {
        self.reserve_bytes = 0;
    }

    /// Returns whether there was any left.
    fn spend_reserve(&mut self) -> bool {
        let piece_bytes = self.reserve_bytes.min(self.sim.plan.disk_floor_bytes / 24);
        self.reserve_bytes -= piece_bytes;
        piece_bytes > 0
    }

    fn fails_by_chance(&self) -> bool {
        self.flaky_percent > 0 && self.sim.percent(self.flaky_percent)
    }

    pub fn execute(&mut self, step: &DiskOp) -> io::Result<Bytes> {
        match *step {
            DiskOp::Write { .. } | DiskOp::Read { .. } if self.fails_by_chance() => {
                self.interrupt(step);
                return Err(io::ErrorKind::Other.into());
            }
            DiskOp::Write { file, offset, ref parts } => {
                let mut bytes = parts.concat();
                if file.kind == FileKind::Journal
                    && self.free_bytes() == UNLIMITED_BYTES
                    && self.sim.percent(30)
                {
                    bytes.resize(bytes.len() + self.sim.index(0..ZEROS_MAX_BYTES), 0);
                }
                while let Err(error) = self.put(file, offset as usize, &bytes) {
                    if !(file.kind == FileKind::Journal && self.spend_reserve()) {
                        return Err(error);
                    }
                }
            }
            DiskOp::Sync(file) => self.file(file)?.sync(),
            DiskOp::SyncFolder => {
                self.removed.clear();
                self.files
                    .values_mut()
                    .for_each(|file| (file.is_listed, file.listed_name) = (true, None));
            }
            DiskOp::Rename { .. } if self.fails_by_chance() => {
                return Err(io::ErrorKind::Other.into());
            }
            DiskOp::Rename { from, to } => {
                let file = self.files.remove(&from).expect("a retired journal is there");
                let file = File { tail: 0, listed_name: file.listed_name.or(Some(from)), ..file };
                assert!(self.files.insert(to, file).is_none(), "{to} is replaced");
            }
            DiskOp::Close(_) => {}
            DiskOp::Remove(name) => {
                self.removed.extend(self.files.remove(&name).map(|file| (name, file)));
            }
            DiskOp::Read { file, offset, bytes } => {
                let rest = self.file(file)?.bytes.get(offset as usize..).unwrap_or_default();
                return Ok(Bytes::copy_from_slice(&rest[..bytes.min(rest.len())]));
            }
        }
        Ok(Bytes::new())
    }

    fn file(&mut self, name: FileName) -> io::Result<&mut File> {
        self.files.get_mut(&name).ok_or(io::ErrorKind::NotFound.into())
    }

    /// On a disk that fills, a write succeeds in part before it fails.
    fn put(&mut self, name: FileName, offset: usize, bytes: &[u8]) -> io::Result<()> {
        let free_bytes = self.free_bytes() as usize;
        let file = self.files.entry(name).or_default();
        let end = (offset + bytes.len()).min(file.bytes.len() + free_bytes);
        if end > offset {
            file.bytes.resize(end.max(file.bytes.len()), 0);
            file.dirty.push((offset, file.bytes[offset..end].to_vec()));
            file.bytes[offset..end].copy_from_slice(&bytes[..end - offset]);
        }
        if end < offset + bytes.len() { Err(io::ErrorKind::StorageFull.into()) } else { Ok(()) }
    }

    /// A step fails, or the process dies during it. Of a write, some may have been done.
    pub fn interrupt(&mut self, step: &DiskOp) {
        if let DiskOp::Write { file, offset, parts } = step {
            let bytes = parts.concat();
            _ = self.put(*file, *offset as usize, &bytes[..self.sim.index(0..bytes.len() + 1)]);
        }
    }

    /// The kernel gives up the pages that it could not write.
    pub fn fail_sync(&mut self, name: FileName) {
        self.files.entry(name).and_modify(|file| file.lose_unsynced(&self.sim));
    }

    pub fn lose_power(&mut self) {
        let sim = &self.sim;
        trace!(sim, "the power fails");
        self.files
            .extend(std::mem::take(&mut self.removed).into_iter().filter(|_| sim.percent(50)));
        for (name, mut file) in std::mem::take(&mut self.files) {
            let name = file.listed_name.take().filter(|_| sim.percent(50)).unwrap_or(name);
            self.files.insert(name, file);
        }
        self.files
            .retain(|_, file| std::mem::replace(&mut file.is_listed, true) || sim.percent(50));
        self.files.values_mut().for_each(|file| file.lose_unsynced(sim));
    }

    /// Flips a bit of what is synced, and says where.
    pub fn flip_bit(&mut self) -> Option<(FileName, u64)> {
        self.flip_bit_in(self.sim.pick(&[FileKind::Journal, FileKind::Segment, FileKind::Segment]))
    }

    pub fn flip_bit_in(&mut self, kind: FileKind) -> Option<(FileName, u64)> {
        let extent = |file: &File| match kind {
            FileKind::Journal => file.tail.min(file.synced_bytes),
            FileKind::Segment | FileKind::Waiver => file.synced_bytes,
        };
        let files = self.files.iter_mut().filter(|it| it.0.kind == kind && extent(it.1) > 0);
        let mut files: Vec<_> = files.collect();
        let index = self.sim.index(0..files.len().max(1));
        let (name, file) = files.get_mut(index)?;
        let offset = self.sim.index(0..extent(file));
        file.bytes[offset] ^= 1 << self.sim.number(0..=7);
        Some((**name, offset as u64))
    }

    fn recovery_step(&mut self) -> io::Result<()> {
        match &mut self.recovery_steps {
            Some(0) => return Err(io::ErrorKind::Interrupted.into()),
            Some(left) => *left -= 1,
            None => {}
        }
        Ok(())
    }
}

impl Folder for Disk {
    fn list(&mut self) -> io::Result<Vec<(FileName, u64)>> {
        let files: Vec<_> = self.files.iter().map(|it| (*it.0, it.1.bytes.len() as u64)).collect();
        files.iter().for_each(|(name, bytes)| trace!(self.sim, "found {name} of {bytes} bytes"));
        Ok(files)
    }

    fn read(&mut self, file: FileName) -> io::Result<Bytes> {
        self.execute(&DiskOp::Read { file, offset: 0, bytes: usize::MAX })
    }

    fn write(&mut self, file: FileName, offset: u64, parts: &[Bytes]) -> io::Result<()> {
        self.recovery_step()?;
        self.put(file, offset as usize, &parts.concat())
    }

    fn set_length(&mut self, name: FileName, bytes: u64) -> io::Result<()> {
        self.recovery_step()?;
        let file = self.files.entry(name).or_default();
        file.bytes.resize(bytes as usize, 0);
        file.dirty.retain(|written| written.0 < bytes as usize);
        file.sync();
        Ok(())
    }

    fn remove(&mut self, file: FileName) -> io::Result<()> {
        self.recovery_step()?;
        self.execute(&DiskOp::Remove(file)).map(drop)
    }

    fn sync(&mut self) -> io::Result<()> {
        self.recovery_step()?;
        self.execute(&DiskOp::SyncFolder).map(drop)
    }
}

impl Storage for Disk {
    fn scan(&mut self, mut visit: impl FnMut(&[u8], &[u8]) -> io::Result<()>) -> io::Result<()> {
        self.catalog.iter().try_for_each(|(key, value)| visit(key, value))
    }

    fn commit(&mut self, writes: &[Write]) -> io::Result<()> {
        if self.fails_by_chance() {
            return Err(io::ErrorKind::Other.into());
        }
        while self.free_bytes() < 4096 && !self.catalog.is_empty() {
            if !self.spend_reserve() {
                return Err(io::ErrorKind::StorageFull.into());
            }
        }
        for Write { key, value } in writes {
            match value {
                Some(value) => self.catalog.insert(key.clone(), value.clone()),
                None => self.catalog.remove(key),
            };
        }
        Ok(())
    }
}
