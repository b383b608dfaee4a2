//! Whether a peer is up, from the state of the four connections with it.

use super::Channel;

#[derive(Clone, Copy)]
pub(super) enum End {
    Dialled(Channel),
    Accepted(Channel),
}

#[derive(Clone, Copy, Default, PartialEq)]
enum State {
    #[default]
    Awaited,
    Open,
    Broken,
}

#[derive(Debug, PartialEq)]
pub(super) enum Change {
    Up,
    Down,
    Dead,
}

#[derive(Default)]
pub(super) struct Status {
    /// By channel.
    dialled: [State; 2],
    accepted: [State; 2],
    is_dead: bool,
}

impl Status {
    fn state(&mut self, end: End) -> &mut State {
        match end {
            End::Dialled(channel) => &mut self.dialled[channel as usize],
            End::Accepted(channel) => &mut self.accepted[channel as usize],
        }
    }

    pub(super) fn is_up(&self) -> bool {
        self.dialled == [State::Open; 2] && !self.accepted.contains(&State::Broken)
    }

    pub(super) fn opened(&mut self, end: End) -> Option<Change> {
        let was_up = self.is_up();
        *self.state(end) = State::Open;
        self.is_dead &= !self.is_up();
        (self.is_up() && !was_up).then_some(Change::Up)
    }

    /// Does nothing unless that end is open.
    pub(super) fn broke(&mut self, end: End) -> Option<Change> {
        let was_up = self.is_up();
        let state = Some(self.state(end)).filter(|state| **state == State::Open)?;
        *state = State::Broken;
        was_up.then_some(Change::Down)
    }

    /// A dialler has found the process gone. It is wrong if another address leads there.
    pub(super) fn vanished(&mut self, channel: Channel) -> Option<Change> {
        let is_news = !self.is_dead && self.dialled[channel as usize] != State::Open;
        self.is_dead |= is_news;
        is_news.then_some(Change::Dead)
    }
}

#[cfg(test)]
mod tests {
    use super::Channel::{Bulk, Control};
    use super::End::{Accepted, Dialled};
    use super::*;

    fn up() -> Status {
        let mut status = Status::default();
        assert_eq!(status.opened(Dialled(Control)), None);
        assert_eq!(status.opened(Dialled(Bulk)), Some(Change::Up));
        status
    }

    #[test]
    fn a_peer_is_down_from_the_first_break_until_all_are_mended() {
        let mut status = up();
        assert_eq!(status.broke(Accepted(Bulk)), None);
        assert_eq!(status.opened(Accepted(Bulk)), None);
        assert_eq!(status.broke(Accepted(Bulk)), Some(Change::Down));
        assert_eq!(status.broke(Dialled(Control)), None);
        assert_eq!(status.opened(Dialled(Control)), None);
        assert_eq!(status.opened(Accepted(Bulk)), Some(Change::Up));
    }

    #[test]
    fn a_death_is_told_once_and_not_while_the_peer_is_reached() {
        let mut status = up();
        assert_eq!(status.vanished(Control), None);
        assert_eq!([Control, Bulk].map(|it| status.broke(Dialled(it))), [Some(Change::Down), None]);
        assert_eq!([Control, Bulk].map(|it| status.vanished(it)), [Some(Change::Dead), None]);
    }
}
