//! Backups: copying a running broker's files into an archive, and that into a new data folder.

mod archive;
mod cut;
mod restore;
mod snapshot;

pub use self::archive::{ArchiveError, Part, Summary, read as read_archive};
pub(super) use self::cut::Cut;
pub use self::restore::Restore;
pub(super) use self::restore::refuse_unfinished_restore;
pub use self::snapshot::Snapshot;

use crate::base::limits::KIB;

/// A backup is read, sent and written in pieces of this size, at which system calls cost little.
pub const PIECE_BYTES: usize = 256 * KIB;
