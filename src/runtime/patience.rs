//! Whether an idle shard polls a little longer or parks.
//!
//! Parking and waking cost more than handling a message, so a shard that has just been busy polls
//! for a moment. Each time that finds nothing, it is tried more rarely. So sparse traffic, or a
//! client that needs this very core to answer, costs next to no polling.

use std::time::{Duration, Instant};

const POLL_TIME: Duration = Duration::from_micros(50);
/// After repeated failures, polling is tried once in this many idle spells.
const BACKOFF_MAX: u32 = 256;

pub(super) struct Patience {
    /// For a core that the broker has to itself.
    never_parks: bool,
    polling_since: Option<Instant>,
    backoff: u32,
    /// How many more idle spells go straight to parking.
    skips: u32,
}

impl Patience {
    pub(super) fn new(never_parks: bool) -> Self {
        Self { never_parks, polling_since: None, backoff: 0, skips: 0 }
    }

    pub(super) fn note_work(&mut self) {
        if self.polling_since.take().is_some() {
            // A miss costs more than a hit saves, so it takes more than two hits to make up for one.
            self.backoff = self.backoff * 3 / 4;
        }
    }

    /// Asked each time that there is nothing to do.
    pub(super) fn keeps_polling(&mut self, now: Instant) -> bool {
        if self.never_parks {
            return true;
        }
        if self.skips > 0 {
            self.skips -= 1;
            return false;
        }
        if now - *self.polling_since.get_or_insert(now) < POLL_TIME {
            return true;
        }
        self.backoff = (2 * self.backoff + 2).min(BACKOFF_MAX);
        // A single miss is no reason to let the next chance go by.
        (self.polling_since, self.skips) = (None, self.backoff - 2);
        false
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of `spells` idle spells of this length begin with polling.
    fn polled_spells(patience: &mut Patience, spells: usize, length: Duration) -> usize {
        let start = Instant::now();
        let polls = |_: &usize| {
            let polled = patience.keeps_polling(start);
            if polled {
                patience.keeps_polling(start + length);
            }
            patience.note_work();
            polled
        };
        (0..spells).filter(polls).count()
    }

    #[test]
    fn polling_backs_off_if_only_every_other_try_finds_something() {
        let (patience, start, mut tries) = (&mut Patience::new(false), Instant::now(), 0);
        for _ in 0..10_000 {
            if patience.keeps_polling(start) {
                tries += 1;
                patience.keeps_polling(start + tries % 2 * POLL_TIME);
            }
            patience.note_work();
        }
        assert!(tries < 150, "{tries}");
    }

    #[test]
    fn polling_backs_off_while_it_finds_nothing_and_returns_when_it_does() {
        let patience = &mut Patience::new(false);
        assert!(polled_spells(patience, 10_000, 2 * POLL_TIME) < 50);
        assert!(polled_spells(patience, 10_000, POLL_TIME / 2) > 10_000 - BACKOFF_MAX as usize);
    }
}
