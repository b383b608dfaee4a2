//! Heartbeats: sent at half the agreed period, and missed after two periods of silence.

use crate::base::limits::TICK_MS;

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Liveness {
    Fine,
    HeartbeatDue,
    HeartbeatsMissed,
}

#[derive(Default)]
pub(super) struct Heartbeat {
    /// Zero is off.
    period_ms: u64,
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
    pub(super) fn tick(&mut self, is_paused: bool) -> Liveness {
        self.unheard_ms = if is_paused { 0 } else { self.unheard_ms + TICK_MS };
        self.silent_ms += TICK_MS;
        match self.period_ms {
            0 => Liveness::Fine,
            period_ms if self.unheard_ms > 2 * period_ms + TICK_MS => Liveness::HeartbeatsMissed,
            period_ms if self.silent_ms >= period_ms / 2 => Liveness::HeartbeatDue,
            _ => Liveness::Fine,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn silence_counts_only_while_the_broker_reads() {
        let mut heartbeat = Heartbeat::every(1);
        assert!((0..100).all(|_| heartbeat.tick(true) != Liveness::HeartbeatsMissed));
        let ticks = (1..).find(|_| heartbeat.tick(false) == Liveness::HeartbeatsMissed).unwrap();
        assert!((2001..3000).contains(&(ticks * TICK_MS)));
    }
}
