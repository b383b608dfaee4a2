//! What a backup asks of each shard, in this order. `shard/backup.rs` says why that is a sound cut.

use super::Responder;
use crate::store::{FileName, PinnedFile};

#[derive(Debug)]
pub enum BackupRequest {
    /// Is answered once all that the shard has journalled so far is synced.
    Sync(Responder<()>),
    /// Pins the files that a start would need, and holds back all news from the disk.
    Cut(Responder<Vec<PinnedFile>>),
    /// Lets that news through, as every shard has made its cut.
    Resume,
    /// The file has been copied. The answer is whether it was pinned until now.
    Unpin(FileName, Responder<bool>),
    /// The backup has ended, in whatever way.
    End,
}
