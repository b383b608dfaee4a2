//! The longest time for which a publisher or a consumer heard nothing.

use crate::load::clock::Nanos;

#[derive(Default)]
pub struct LongestPause {
    /// When the last pause ended.
    ended_at: Nanos,
    longest: Option<Nanos>,
}

impl LongestPause {
    /// Ends a pause. The time before `awaited_since`, in which nothing was due, is no part of it.
    #[inline]
    pub fn end(&mut self, awaited_since: Nanos, now: Nanos) {
        let pause = now.saturating_sub(self.ended_at.max(awaited_since));
        (self.ended_at, self.longest) = (now, self.longest.max(Some(pause)));
    }

    /// `None` if nothing was ever heard.
    pub fn get(&self) -> Option<Nanos> {
        self.longest
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pause_counts_only_while_something_is_awaited() {
        let mut pause = LongestPause::default();
        assert_eq!(pause.get(), None);
        for (awaited_since, now) in [(100, 101), (100, 108), (500, 502)] {
            pause.end(awaited_since, now);
        }
        assert_eq!(pause.get(), Some(7));
    }
}
