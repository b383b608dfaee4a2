//! Room for messages on their way between nodes.
//!
//! Each group, and each consumer on another node, gets a copy of its own. So neither a lease nor a
//! window on one node bounds what arrives on the next.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use super::memory::{Pool, Use};

/// What a node's shards have on the way.
#[derive(Debug, Default)]
pub(super) struct Transit {
    /// How much all granted [`Ticket`]s may stand for, and again all [`LargeExport`]s.
    share_bytes: u64,
    /// These two count from the start, as for leases.
    requested_bytes: AtomicU64,
    returned_bytes: AtomicU64,
    /// The sum of all [`Export`]s.
    exported_bytes: AtomicUsize,
    large_exported_bytes: AtomicUsize,
}

impl Transit {
    pub(super) fn new(share_bytes: usize) -> Self {
        Self { share_bytes: share_bytes as u64, ..Self::default() }
    }
}

/// Leave to send a large message to one group, until that has committed it. Tickets are granted in turn.
pub struct Ticket {
    pool: Arc<Pool>,
    bytes: u64,
    /// How many bytes had been asked for up to and with these.
    end_bytes: u64,
}

impl Ticket {
    pub fn request(pool: &Arc<Pool>, bytes: usize) -> Self {
        let bytes = pool.transit().share_bytes.min(bytes as u64);
        let end_bytes = pool.transit().requested_bytes.fetch_add(bytes, SeqCst) + bytes;
        Self { pool: pool.clone(), bytes, end_bytes }
    }

    pub fn is_granted(&self) -> bool {
        let transit = self.pool.transit();
        self.end_bytes <= transit.returned_bytes.load(SeqCst) + transit.share_bytes
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.pool.transit().returned_bytes.fetch_add(self.bytes, SeqCst);
    }
}

/// Small messages for a consumer on another node. They count as this node's output until that one has found room.
pub struct Export {
    pool: Arc<Pool>,
    bytes: usize,
}

impl Export {
    pub fn new(pool: &Arc<Pool>, bytes: usize) -> Self {
        pool.lend(Use::Output, 0, bytes);
        pool.transit().exported_bytes.fetch_add(bytes, SeqCst);
        Self { pool: pool.clone(), bytes }
    }
}

impl Drop for Export {
    fn drop(&mut self) {
        self.pool.transit().exported_bytes.fetch_sub(self.bytes, SeqCst);
        self.pool.lend(Use::Output, self.bytes, 0);
    }
}

/// A large message that a group's leader has delivered, until the consumer's node has a lease for it.
pub struct LargeExport {
    pool: Arc<Pool>,
    bytes: usize,
}

impl LargeExport {
    pub fn new(pool: &Arc<Pool>, bytes: usize) -> Self {
        pool.transit().large_exported_bytes.fetch_add(bytes, SeqCst);
        Self { pool: pool.clone(), bytes }
    }

    /// How much more the node's leaders may deliver of large messages.
    pub fn room_bytes(pool: &Pool) -> usize {
        let transit = pool.transit();
        (transit.share_bytes as usize).saturating_sub(transit.large_exported_bytes.load(SeqCst))
    }
}

impl Drop for LargeExport {
    fn drop(&mut self) {
        self.pool.transit().large_exported_bytes.fetch_sub(self.bytes, SeqCst);
    }
}

/// Whether the node's own clients have left room for deliveries. Its exports do not count, or two
/// nodes could wait for each other.
pub fn has_room_to_import(pool: &Pool) -> bool {
    let exported_bytes = pool.transit().exported_bytes.load(SeqCst);
    pool.lent_bytes(Use::Output).saturating_sub(exported_bytes) < pool.share_bytes(Use::Output)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::limits::MIB;

    #[test]
    fn large_messages_go_to_their_groups_in_turn() {
        let pool = Pool::new(100 * MIB);
        let [first, second, third] = [100 * MIB, 1, 1].map(|bytes| Ticket::request(&pool, bytes));
        assert!(first.is_granted() && !second.is_granted());
        drop(first);
        assert!(second.is_granted() && third.is_granted());
    }

    #[test]
    fn exports_take_the_room_of_further_deliveries_but_not_that_of_imports() {
        let pool = Pool::new(100 * MIB);
        let share_bytes = pool.share_bytes(Use::Output);
        let export = Export::new(&pool, share_bytes);
        assert!(pool.lent_bytes(Use::Output) == share_bytes && has_room_to_import(&pool));
        drop(export);
        pool.lend(Use::Output, 0, share_bytes);
        assert!(!has_room_to_import(&pool));
    }
}
