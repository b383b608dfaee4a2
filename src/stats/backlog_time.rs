//! For how long a queue has had ready messages, which is how long its consumers could not keep up.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct BacklogTime {
    /// The length of all backlogs that have ended.
    ended_ms: u64,
    /// When the present one began.
    since_ms: Option<u64>,
}

impl BacklogTime {
    #[inline]
    pub fn note(&mut self, has_backlog: bool, now_ms: u64) {
        if has_backlog != self.since_ms.is_some() {
            *self =
                Self { ended_ms: self.total_ms(now_ms), since_ms: has_backlog.then_some(now_ms) };
        }
    }

    /// Supposes that nothing has changed since the last note.
    pub fn total_ms(self, now_ms: u64) -> u64 {
        self.ended_ms + self.since_ms.map_or(0, |since_ms| now_ms.saturating_sub(since_ms))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_total_has_the_backlogs_that_ended_and_the_present_one() {
        let mut time = BacklogTime::default();
        for (has_backlog, now_ms) in [(true, 10), (true, 20), (false, 30), (false, 50), (true, 60)]
        {
            time.note(has_backlog, now_ms);
        }
        assert_eq!(time.total_ms(65), 25);
    }
}
