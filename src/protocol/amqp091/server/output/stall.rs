//! Telling when a client that does not read keeps memory from those that do.

use crate::base::limits::{LARGE_STALL_MS, OUTPUT_STALL_MS, TICK_MS};

/// What others wait for, of the memory that a client's output takes.
#[derive(Clone, Copy)]
pub(in crate::protocol::amqp091::server) enum Awaited {
    /// The room for all deliveries.
    Output,
    /// The room for large messages.
    Lease,
}

#[derive(Default)]
pub(in crate::protocol::amqp091::server) struct Stall {
    /// A number that changes whenever the client takes something.
    progress: u64,
    /// For how long others have waited since it did, less the time for which nobody has.
    waited_ms: u64,
    /// Whether the next flush is to look at the progress.
    is_check_due: bool,
}

impl Stall {
    /// Returns whether the client is to be given up. No client has longer to read a delivery than
    /// it has to acknowledge one, which is for ever if `consumer_timeout_ms` is zero.
    pub(in crate::protocol::amqp091::server) fn tick(
        &mut self,
        awaited: Option<Awaited>,
        consumer_timeout_ms: u64,
    ) -> bool {
        self.is_check_due = awaited.is_some();
        let patience_ms = match awaited {
            Some(Awaited::Output) => OUTPUT_STALL_MS,
            Some(Awaited::Lease) => LARGE_STALL_MS,
            None => {
                self.waited_ms = self.waited_ms.saturating_sub(TICK_MS);
                return false;
            }
        };
        self.waited_ms += TICK_MS;
        self.waited_ms > patience_ms || (1..self.waited_ms).contains(&consumer_timeout_ms)
    }

    /// After a write. The socket has taken `written_bytes` in all, and still has `queued_bytes`.
    #[inline]
    pub(in crate::protocol::amqp091::server) fn check_progress(
        &mut self,
        written_bytes: u64,
        queued_bytes: impl FnOnce() -> usize,
    ) {
        if std::mem::take(&mut self.is_check_due) {
            let progress = written_bytes.wrapping_sub(queued_bytes() as u64);
            if std::mem::replace(&mut self.progress, progress) != progress {
                self.waited_ms = 0;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// When a client is given up whose full socket takes nothing more.
    fn given_up_ms(read_bytes: impl Fn(u64) -> u64, awaited: Option<Awaited>) -> Option<u64> {
        let (mut stall, written_bytes) = (Stall::default(), 1 << 22);
        (0..1000).map(|tick| tick * TICK_MS).find(|&ms| {
            stall.check_progress(written_bytes, || (written_bytes - read_bytes(ms)) as usize);
            stall.tick(awaited, 0)
        })
    }

    #[test]
    fn a_client_is_given_up_only_when_it_has_long_taken_nothing_while_others_wait() {
        assert_eq!(given_up_ms(|_| 0, Some(Awaited::Lease)), Some(LARGE_STALL_MS));
        assert_eq!(given_up_ms(|_| 0, Some(Awaited::Output)), Some(OUTPUT_STALL_MS));
        assert_eq!(given_up_ms(|_| 0, None), None);
    }

    #[test]
    fn a_client_that_reads_between_its_jobs_stays_although_its_socket_takes_no_more() {
        assert_eq!(given_up_ms(|ms| ms / 8000, Some(Awaited::Output)), None);
    }
}
