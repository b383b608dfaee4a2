//! Whether the memory account has room for more of what queues know of their messages.

use crate::base::limits::KIB;
use crate::base::memory::{Account, Use};

/// A shard may always take this much for each use, so that one that has little is not refused for
/// what the others have.
const FREE_BYTES: usize = 512 * KIB;

pub fn has_room(account: &Account, usage: Use, bytes: usize) -> bool {
    account.used_bytes(usage) + bytes <= FREE_BYTES || account.has_room(usage, bytes)
}

/// Whether a use has twice its share, by what cannot be refused. Even that must then wait.
pub fn is_exhausted(account: &Account, usage: Use) -> bool {
    let pool = account.pool();
    account.used_bytes(usage) > FREE_BYTES && pool.lent_bytes(usage) > 2 * pool.share_bytes(usage)
}
