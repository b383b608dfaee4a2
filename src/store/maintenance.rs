//! What the store does by the clock: retries, and giving back memory and disk that idle logs hold.

use super::Store;
use super::journal::NextFile;

const SCAN_INTERVAL_MS: u64 = 1000;
/// How many extents' worth an idle log keeps in memory.
const IDLE_EXTENTS: usize = 4;

#[derive(Default)]
pub(super) struct Maintenance {
    next_scan_ms: u64,
    /// The journal's size at the last scan.
    journal_bytes: usize,
}

impl Store {
    pub fn tick(&mut self, now_ms: u64) {
        self.spills.refused = false;
        if self.spills.is_idle() {
            self.space.note_spills_done();
        }
        self.journal.retry(&mut self.jobs);
        self.checkpoint.retry();
        self.removals.waiver.retry(&self.journal);
        self.retry_loads();
        self.prune_large_holders();
        self.seen.expire(now_ms);
        self.proposed.expire_seen(now_ms);
        self.charge_indexes();
        self.check_index();
        if self.closed {
            return;
        }
        self.marks.tick(self.space.is_low());
        if self.unrecorded.may_record_unasked(self.space.reserve_share_bytes(self.journal.shards()))
        {
            self.record_unrecorded();
        }
        self.journal.mark_last_write();
        if now_ms >= self.maintenance.next_scan_ms {
            self.maintenance.next_scan_ms = now_ms + SCAN_INTERVAL_MS;
            self.scan();
        }
    }

    /// Spills the logs that have become idle, and picks segments to compact.
    fn scan(&mut self) {
        let mut spare_bytes = self.space.spare_bytes(self.journal.shards());
        let (extent_bytes, mut readers) = (self.budget.extent_bytes, 0);
        self.activity.scan(&mut self.logs, |key, log| {
            log.pinned = None;
            log.cache.shrink();
            if log.active && !log.index.is_empty() {
                readers += log.readers.max(1) as usize;
            }
            if !log.active && log.cached_bytes() > IDLE_EXTENTS * extent_bytes {
                log.evict_saved();
                if log.cache.unsaved_bytes() as u64 <= spare_bytes {
                    spare_bytes -= log.cache.unsaved_bytes() as u64;
                    self.spills.request(key, log);
                }
            }
        });
        self.read_share_bytes = self.read_share_of(readers);

        self.marks.scan(|key| self.logs[&key].next_seq(), &mut self.journal);

        // A journal that has gone quiet, or whose room is needed, is retired before it is full.
        let journal_bytes = self.journal.file_bytes();
        let before = std::mem::replace(&mut self.maintenance.journal_bytes, journal_bytes);
        if self.can_roll_journal() {
            self.checkpoint.bound_copies(self.activity.unsaved_bytes());
            let is_quiet = journal_bytes.abs_diff(before) < extent_bytes || self.space.is_low();
            if is_quiet && self.is_worth_retiring(self.journal.occupied_bytes())
                || self.checkpoint.has_files_to_free() && self.compaction.is_idle()
            {
                self.roll_journal(if is_quiet { NextFile::New } else { NextFile::Recycled });
            }
        }
        if !self.space.allows_spills() {
            self.checkpoint.revisit_deferred();
        }
        self.loads.shared.prune(&self.segments);
        self.plan_merges();
        // On a disk that is low, the room of one round must be back before the next takes more.
        if !(self.space.is_low() && self.checkpoint.is_running()) {
            self.plan_compaction();
        }
    }
}
