//! Whether the disk has room.

use std::io;

use super::disk::{FileKind, FileName};

pub(super) struct Space {
    floor_bytes: u64,
    free_bytes: u64,
    /// Set below the floor, and cleared a quarter above it, so that it does not flap.
    is_low: bool,
    /// Whether the last write to each kind of file failed.
    failing: [bool; 2],
}

impl Space {
    pub(super) fn new(floor_bytes: u64) -> Self {
        Self { floor_bytes, free_bytes: u64::MAX, is_low: false, failing: [false; 2] }
    }

    pub(super) fn set_free(&mut self, free_bytes: u64) {
        let margin_bytes = if self.is_low { self.floor_bytes / 4 } else { 0 };
        self.free_bytes = free_bytes;
        self.is_low = free_bytes < self.floor_bytes + margin_bytes;
    }

    pub(super) fn is_low(&self) -> bool {
        self.is_low
    }

    /// The last of the room is kept for the journal, without which nothing can be settled.
    pub(super) fn allows_spills(&self) -> bool {
        self.free_bytes >= self.floor_bytes / 3
    }

    pub(super) fn is_failing(&self) -> bool {
        self.failing.contains(&true)
    }

    pub(super) fn note_write(&mut self, file: FileName, error: Option<&io::Error>) {
        let was_failing = std::mem::replace(&mut self.failing[file.kind as usize], error.is_some());
        if let (Some(error), false) = (error, was_failing) {
            tracing::error!("cannot write {file}, and will keep trying: {error}");
        }
    }

    /// Takes note that no write to a segment is left to try.
    pub(super) fn note_spills_done(&mut self) {
        self.failing[FileKind::Segment as usize] = false;
    }
}
