//! Heartbeats: sent at half the agreed period, and missed after two periods of silence.

use crate::base::limits::TICK_MS;

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Pulse {
    Fine,
    /// It is time to send one.
    Due,
    Missed,
}

#[derive(Default)]
pub(super) struct Heartbeat {
    /// Zero is off.
    pub period_ms: u64,
    unheard_ms: u64,
    silent_ms: u64,
}

impl Heartbeat {
    pub(super) fn every(seconds: u16) -> Self {
        Self { period_ms: u64::from(seconds) * 1000, ..Self::default() }
    }

    pub(super) fn note_received(&mut self) {
        self.unheard_ms = 0;
    }

    pub(super) fn note_sent(&mut self) {
        self.silent_ms = 0;
    }

    /// While the broker holds the client up, silence is no fault of the client's.
    pub(super) fn tick(&mut self, is_paused: bool) -> Pulse {
        self.unheard_ms = if is_paused { 0 } else { self.unheard_ms + TICK_MS };
        self.silent_ms += TICK_MS;
        match self.period_ms {
            0 => Pulse::Fine,
            period_ms if self.unheard_ms > 2 * period_ms + TICK_MS => Pulse::Missed,
            period_ms if self.silent_ms >= period_ms / 2 => Pulse::Due,
            _ => Pulse::Fine,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn silence_counts_only_while_the_broker_reads() {
        let mut heartbeat = Heartbeat::every(1);
        assert!((0..100).all(|_| heartbeat.tick(true) != Pulse::Missed));
        let ticks = (1..).find(|_| heartbeat.tick(false) == Pulse::Missed).unwrap();
        assert!((2001..3000).contains(&(ticks * TICK_MS)));
    }
}
