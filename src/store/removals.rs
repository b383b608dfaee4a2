//! Removing the files that a shard no longer needs, once neither a restart nor a backup does.

use std::collections::VecDeque;
use std::sync::Arc;

use super::disk::{DiskOp, FileKind, FileName};
use super::journal::{Journal, SyncPoint};
use super::pins::Pins;
use super::segments::Lease;
use super::space::Space;
use super::waiver::Waiver;
use crate::base::ids::ShardId;

/// An unused file, which stays until the journal records that made it unused have been synced.
pub(super) type Removal = (SyncPoint, Lease);

pub(super) struct Removals {
    pub waiver: Waiver,
    /// The journals and waivers of earlier epochs.
    inherited: Vec<FileName>,
    /// Every shard has that list, and the first removes the files.
    is_first_shard: bool,
    pending: VecDeque<Removal>,
    pins: Pins,
}

impl Removals {
    pub(super) fn new(journal: FileName, inherited: Vec<FileName>) -> Self {
        Self {
            waiver: Waiver::new(journal),
            inherited,
            is_first_shard: journal.shard == ShardId(0),
            pending: VecDeque::new(),
            pins: Pins::default(),
        }
    }

    pub(super) fn has_inherited(&self) -> bool {
        !self.inherited.is_empty()
    }

    /// Removes a file once the journal is synced this far.
    pub(super) fn add(&mut self, sync_point: SyncPoint, file: impl Into<Lease>) {
        self.pending.push_back((sync_point, file.into()));
    }

    /// The same for the files of earlier epochs.
    pub(super) fn add_inherited(&mut self, sync_point: SyncPoint) {
        let files = self.inherited.drain(..).filter(|_| self.is_first_shard);
        self.pending.extend(files.map(|file| (sync_point, file.into())));
    }

    /// The files that are this shard's to remove, now or later.
    pub(super) fn files(&self) -> impl Iterator<Item = FileName> {
        let inherited = self.inherited.iter().copied().filter(|_| self.is_first_shard);
        let pending = self.pending.iter().map(|(_, lease)| **lease);
        inherited.chain(self.waiver.files().iter().copied()).chain(pending)
    }

    /// Whether a segment waits for the journal.
    pub(super) fn has_segments(&self) -> bool {
        self.pending.iter().any(|(_, lease)| lease.kind == FileKind::Segment)
    }

    /// Takes a file that may go now, with the operation that lets go of it.
    pub(super) fn take_due(&mut self, journal: &Journal) -> Option<(FileName, DiskOp)> {
        let is_due = |(sync_point, lease): &Removal| {
            journal.is_synced(*sync_point)
                || self.waiver.is_in_force() && lease.kind == FileKind::Segment
        };
        let (_, lease) = self.pending.remove(self.pending.iter().position(is_due)?)?;
        let file = *lease;
        Some((file, Arc::into_inner(lease).map_or(DiskOp::Close(file), DiskOp::Remove)))
    }

    pub(super) fn is_pinned(&self, file: FileName) -> bool {
        self.pins.contains(file)
    }

    pub(super) fn pin(&mut self, file: FileName) {
        self.pins.insert(file);
    }

    /// Returns whether the file has been pinned all the time.
    pub(super) fn unpin(&mut self, file: FileName) -> bool {
        self.pins.remove(file, &mut self.pending)
    }

    pub(super) fn unpin_all(&mut self) {
        std::mem::take(&mut self.pins).release(&mut self.pending);
    }

    /// Keeps pinned files from being removed, unless the disk needs their room.
    #[inline]
    pub(super) fn postpone_pinned(&mut self, space: &Space) {
        if self.pins.postpone(&mut self.pending) && space.is_getting_low() {
            tracing::warn!(
                "giving up the backup, as the disk needs the room of the files it keeps"
            );
            self.unpin_all();
        }
    }
}
