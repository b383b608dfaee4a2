//! What a group's leader owes a shard's publishers and sessions for the inputs that it has handled.
//! If it goes, the outlet pays in its place.

use crate::base::ids::{IdMap, SessionAddr};
use crate::command::outbox::Outbox;
use crate::command::{Publisher, ToSession};

/// A large message takes less of its publisher's window than the leader gives back for it, as only
/// its own node has the lease that covers it.
#[derive(Default)]
struct Window {
    taken_bytes: usize,
    expected_bytes: usize,
}

#[derive(Default)]
pub(super) struct Debts {
    windows: IdMap<Publisher, Window>,
    /// The prefetch that each session has set aside for credit.
    reserved: IdMap<SessionAddr, u32>,
}

impl Debts {
    pub(super) fn add_window(
        &mut self,
        publisher: Publisher,
        taken_bytes: usize,
        expected_bytes: usize,
    ) {
        let window = self.windows.entry(publisher).or_default();
        window.taken_bytes += taken_bytes;
        window.expected_bytes += expected_bytes;
    }

    pub(super) fn return_window(
        &mut self,
        publisher: Publisher,
        bytes: usize,
        outbox: &mut Outbox,
    ) {
        let Some(window) = self.windows.get_mut(&publisher) else { return };
        window.expected_bytes -= bytes;
        let due_bytes = window.taken_bytes.saturating_sub(window.expected_bytes);
        window.taken_bytes -= due_bytes;
        if window.expected_bytes == 0 {
            self.windows.remove(&publisher);
        }
        outbox.return_window(publisher, due_bytes);
    }

    pub(super) fn add_credit(&mut self, session: SessionAddr, reserved: u32) {
        *self.reserved.entry(session).or_default() += reserved;
    }

    pub(super) fn note_credit_used(&mut self, session: SessionAddr, reserved: u32) {
        let left = self.reserved.remove(&session).unwrap_or(0) - reserved;
        self.reserved.extend((left > 0).then_some((session, left)));
    }

    pub(super) fn pay_all(&mut self, outbox: &mut Outbox) {
        self.windows
            .drain()
            .for_each(|(publisher, it)| outbox.return_window(publisher, it.taken_bytes));
        self.reserved
            .drain()
            .for_each(|(session, count)| outbox.to_session(session, ToSession::CreditUsed(count)));
    }

    pub(super) fn len(&self) -> usize {
        self.windows.len() + self.reserved.len()
    }
}
