//! Whether an idle shard spins a little longer or parks.
//!
//! Parking and waking cost more than handling a message, so a shard that runs out of work spins
//! for up to 50 µs. Each spin that finds no work (a miss) makes spinning rarer. So sparse traffic,
//! or a client that needs this very core to answer, costs next to no spinning.
//!
//! For example, with one message a millisecond every spin misses. `backoff` goes 2, 6, 14, 30, and
//! the shard parks at once for the next 0, 4, 12, 28 idle periods, until it spins in about one of
//! 256. When messages come 20 µs apart, the next spin hits. From then on the shard spins every
//! time, and each hit takes a quarter off `backoff`.

use std::time::{Duration, Instant};

const SPIN_TIME: Duration = Duration::from_micros(50);
/// After repeated misses, spinning is tried once in this many idle periods.
const BACKOFF_MAX: u32 = 256;

pub(super) struct SpinPolicy {
    never_parks: bool,
    spinning_since: Option<Instant>,
    backoff: u32,
    /// How many more idle periods go straight to parking.
    skips: u32,
}

impl SpinPolicy {
    pub(super) fn adaptive() -> Self {
        Self { never_parks: false, spinning_since: None, backoff: 0, skips: 0 }
    }

    /// For a core that the broker has to itself.
    pub(super) fn always() -> Self {
        Self { never_parks: true, ..Self::adaptive() }
    }

    pub(super) fn note_work(&mut self) {
        if self.spinning_since.take().is_some() {
            // A miss costs more than a hit saves, so it takes more than two hits to make up for
            // one.
            self.backoff = self.backoff * 3 / 4;
        }
    }

    /// To be called each time that the shard finds nothing to do. If false, the shard parks.
    pub(super) fn keeps_spinning(&mut self, now: Instant) -> bool {
        if self.never_parks {
            return true;
        }
        if self.skips > 0 {
            self.skips -= 1;
            return false;
        }
        if now - *self.spinning_since.get_or_insert(now) < SPIN_TIME {
            return true;
        }
        self.backoff = (2 * self.backoff + 2).min(BACKOFF_MAX);
        // A single miss is no reason to let the next chance go by.
        (self.spinning_since, self.skips) = (None, self.backoff - 2);
        false
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of `periods` idle periods of this length begin with spinning.
    fn spun_periods(policy: &mut SpinPolicy, periods: usize, length: Duration) -> usize {
        let start = Instant::now();
        let spins = |_: &usize| {
            let spun = policy.keeps_spinning(start);
            if spun {
                policy.keeps_spinning(start + length);
            }
            policy.note_work();
            spun
        };
        (0..periods).filter(spins).count()
    }

    #[test]
    fn spinning_backs_off_if_only_every_other_try_finds_something() {
        let (policy, start, mut tries) = (&mut SpinPolicy::adaptive(), Instant::now(), 0);
        for _ in 0..10_000 {
            if policy.keeps_spinning(start) {
                tries += 1;
                policy.keeps_spinning(start + tries % 2 * SPIN_TIME);
            }
            policy.note_work();
        }
        assert!(tries < 150, "{tries}");
    }

    #[test]
    fn spinning_backs_off_while_it_finds_nothing_and_returns_when_it_does() {
        let policy = &mut SpinPolicy::adaptive();
        assert!(spun_periods(policy, 10_000, 2 * SPIN_TIME) < 50);
        assert!(spun_periods(policy, 10_000, SPIN_TIME / 2) > 10_000 - BACKOFF_MAX as usize);
    }

    #[test]
    fn busy_polling_never_parks() {
        assert_eq!(spun_periods(&mut SpinPolicy::always(), 1000, 2 * SPIN_TIME), 1000);
    }
}
