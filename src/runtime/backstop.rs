//! Checking the memory account against what the kernel says is resident.
//!
//! The account cannot see pages that the allocator keeps, and estimates what small things take. So
//! near the limit each shard gives its free pages back. If that is not enough, caches and windows
//! shrink until it is, which holds publishers and deliveries up. The room that is promised to large
//! messages counts as taken, since they fill it faster than anything can shrink.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use crate::base::limits::CODE_BYTES;
use crate::base::memory::{Pool, Shortage};
use crate::base::settings::Settings;

/// At a gigabyte a second, memory grows by a few megabytes in this time.
const INTERVAL_MS: u64 = 4;
/// The same while less than half of the limit is taken.
const RELAXED_INTERVAL_MS: u64 = 40;

/// What the backstops of all shards share.
pub(super) struct ResidentMeter {
    /// There is no backstop without `/proc`.
    statm: Option<File>,
    pool: Arc<Pool>,
    /// Where it begins to act, in the broker's own memory, which leaves out its code.
    high_bytes: usize,
}

impl ResidentMeter {
    pub(super) fn new(settings: &Settings, pool: Arc<Pool>) -> Arc<Self> {
        let own_bytes = settings.memory_limit_bytes - CODE_BYTES;
        let statm = File::open("/proc/self/statm").ok();
        Arc::new(Self { statm, pool, high_bytes: own_bytes - own_bytes / 8 })
    }

    fn committed_bytes(&self) -> usize {
        self.own_bytes().map_or(0, |bytes| bytes + self.pool.promised_bytes())
    }

    fn own_bytes(&self) -> Option<usize> {
        let mut text = [0; 128];
        let length = self.statm.as_ref()?.read_at(&mut text, 0).ok()?;
        let mut pages = str::from_utf8(&text[..length]).ok()?.split(' ').map(str::parse::<usize>);
        let (resident, of_files) = (pages.nth(1)?.ok()?, pages.next()?.ok()?);
        Some(resident.saturating_sub(of_files) * rustix::param::page_size())
    }
}

pub(super) struct Backstop {
    meter: Arc<ResidentMeter>,
    next_ms: u64,
    shortage: Option<Shortage>,
}

impl Backstop {
    pub(super) fn new(meter: Arc<ResidentMeter>) -> Self {
        Self { meter, next_ms: 0, shortage: None }
    }

    #[inline]
    pub(super) fn check_if_due(&mut self, now_ms: u64) {
        if now_ms >= self.next_ms {
            self.check(now_ms);
        }
    }

    fn check(&mut self, now_ms: u64) {
        let meter = &*self.meter;
        let mut bytes = meter.committed_bytes();
        if bytes > meter.high_bytes / 4 * 3 || meter.pool.is_short() {
            mimalloc::collect(true);
            bytes = meter.committed_bytes();
        }
        self.shortage = (bytes > meter.high_bytes).then(|| Shortage::begin(&meter.pool));
        let is_near = bytes > meter.high_bytes / 2;
        self.next_ms = now_ms + if is_near { INTERVAL_MS } else { RELAXED_INTERVAL_MS };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn memory_is_short_for_as_long_as_the_process_has_too_much() {
        let settings = Settings::default();
        let pool = Pool::of(&settings);
        let meter = ResidentMeter::new(&settings, pool.clone());
        let mut backstop = Backstop::new(meter);
        for (high_bytes, is_short) in [(4096, true), (usize::MAX, false)] {
            Arc::get_mut(&mut backstop.meter).unwrap().high_bytes = high_bytes;
            backstop.check(0);
            assert_eq!(pool.is_short(), is_short);
        }
    }
}
