//! Telling when a client that does not read keeps memory from those that do.

use crate::base::limits::{STALL_MS, STALL_READ_BYTES, TICK_MS};

#[derive(Default)]
pub(in crate::protocol::amqp091::server) struct Stall {
    /// How much the socket had taken when it last got on.
    written_bytes: u64,
    /// For how long others have waited since.
    waited_ms: u64,
}

impl Stall {
    /// Returns whether the client is to be given up. `is_in_the_way` says whether others are
    /// waiting for the memory that its output takes.
    pub(in crate::protocol::amqp091::server) fn tick(
        &mut self,
        written_bytes: u64,
        is_in_the_way: bool,
    ) -> bool {
        if written_bytes >= self.written_bytes + STALL_READ_BYTES as u64 {
            *self = Self { written_bytes, waited_ms: 0 };
        } else if is_in_the_way {
            self.waited_ms += TICK_MS;
        }
        self.waited_ms > STALL_MS
    }

    /// The socket has taken all that there was.
    #[inline]
    pub(in crate::protocol::amqp091::server) fn note_caught_up(&mut self) {
        self.waited_ms = 0;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_given_up(bytes_each_tick: u64, is_in_the_way: bool) -> bool {
        let mut stall = Stall::default();
        (0..1000).any(|tick| stall.tick(tick * bytes_each_tick, is_in_the_way))
    }

    #[test]
    fn only_a_client_that_hardly_reads_while_others_wait_is_given_up() {
        assert!(is_given_up(100, true));
        assert!(!is_given_up(10_000, true) && !is_given_up(0, false));
    }
}
