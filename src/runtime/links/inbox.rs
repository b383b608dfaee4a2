//! What has come from one incarnation on one channel, over all its connections.

use super::faults::Fault;

#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Generation(u64);

#[derive(Default)]
pub(super) struct Inbox {
    /// That of the only connection which may deliver.
    generation: Generation,
    /// The number of the last reliable message.
    received: u64,
}

impl Inbox {
    /// A new connection takes the place of any other.
    pub(super) fn take_over(&mut self) -> Generation {
        self.generation.0 += 1;
        self.generation
    }

    pub(super) fn belongs_to(&self, generation: Generation) -> bool {
        self.generation == generation
    }

    pub(super) fn received(&self) -> u64 {
        self.received
    }

    /// Whether the reliable message of this number is new, and not sent again after a break.
    pub(super) fn admit(&mut self, number: u64) -> Result<bool, Fault> {
        if number > self.received + 1 {
            return Err(Fault::Garbage);
        }
        let is_new = number > self.received;
        self.received += u64::from(is_new);
        Ok(is_new)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_repeat_is_dropped_and_a_gap_is_refused() {
        let mut inbox = Inbox::default();
        let verdicts = [1, 2, 1, 2, 4, 3].map(|number| inbox.admit(number).ok());
        assert_eq!(verdicts, [Some(true), Some(true), Some(false), Some(false), None, Some(true)]);
    }
}
