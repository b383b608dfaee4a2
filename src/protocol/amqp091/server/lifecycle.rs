//! The stages of a connection's life, and the time limit on all but [`State::Open`].

use crate::base::limits::{HANDSHAKE_TIMEOUT_MS, STOP_GRACE_MS, TICK_MS};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum State {
    #[default]
    Handshaking,
    Open,
    /// The client has asked to close. Queues and the catalog are taking back what it had.
    Releasing,
    /// The broker has asked to close, and discards all until `connection.close-ok`.
    AwaitingCloseOk,
    /// The client has been sent the last frame, and is the one to close the socket. If the broker
    /// did, a late frame would draw a TCP reset, which can destroy the reply before it is read.
    AwaitingHangUp,
    /// The socket closes once the output is written.
    Flushing,
    /// The socket closes now.
    Dead,
}

#[derive(Default)]
pub(super) struct Lifecycle {
    state: State,
    /// Counted in ticks, so that a broker that was frozen blames no client for it.
    elapsed_ms: u64,
}

impl Lifecycle {
    #[inline]
    pub(super) fn state(&self) -> State {
        self.state
    }

    #[inline]
    pub(super) fn is_open(&self) -> bool {
        self.state == State::Open
    }

    /// Whether nothing more is read.
    pub(super) fn is_over(&self) -> bool {
        matches!(self.state, State::Flushing | State::Dead)
    }

    pub(super) fn enter(&mut self, state: State) {
        *self = Self { state, elapsed_ms: 0 };
    }

    /// Gives the client only a moment to read why it should hang up.
    pub(super) fn await_hang_up_briefly(&mut self) {
        *self =
            Self { state: State::AwaitingHangUp, elapsed_ms: HANDSHAKE_TIMEOUT_MS - STOP_GRACE_MS };
    }

    pub(super) fn tick(&mut self) {
        self.elapsed_ms += TICK_MS;
    }

    /// A client is not blamed for the time that releasing takes.
    pub(super) fn is_overdue(&self) -> bool {
        !matches!(self.state, State::Open | State::Releasing)
            && self.elapsed_ms > HANDSHAKE_TIMEOUT_MS
    }
}
