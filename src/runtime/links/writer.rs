//! The thread at the dialler's end of a connection: it sends an outbox, and reads acknowledgements.

use std::convert::Infallible;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;

use super::faults::Fault;
use super::outbox::{Next, Outbox};
use super::pen::{KEEP_ALIVE, Pen};
use super::wire::Wire;
use super::{Message, SILENCE_MAX, Shared};

pub(super) const SHRINK_INTERVAL: Duration = Duration::from_secs(1);

/// `eventfd` is the one that is attached to the outbox.
pub(super) fn run<M: Message>(
    shared: &Shared<M>,
    wire: Wire,
    outbox: &Outbox<M>,
    eventfd: &OwnedFd,
) -> Result<Infallible, Fault> {
    let (socket, ip) = (wire.shared_socket(), wire.ip());
    socket.set_nonblocking(true)?;
    outbox.connect(Pen::new(wire, shared.message_max_bytes));
    let (mut heard_at, mut shrunk_at) = (Instant::now(), Instant::now());
    let mut was_woken = false;
    while !shared.is_closed() {
        if was_woken {
            _ = rustix::io::read(eventfd, &mut [0; 8]);
        }
        let next = outbox.write(|fault| shared.faults.report(ip, fault))?;
        // The time from before the wait, so that a pause of this process is not taken for silence.
        let now = Instant::now();
        let (interest, timeout) = match next {
            Next::Write => (PollFlags::IN, Duration::ZERO),
            Next::AwaitRoom => (PollFlags::IN | PollFlags::OUT, KEEP_ALIVE),
            Next::SleepUntil(at) => {
                if now - shrunk_at > SHRINK_INTERVAL {
                    outbox.shrink();
                    shrunk_at = now;
                }
                (PollFlags::IN, at.saturating_duration_since(now))
            }
        };
        let mut waits = [PollFd::new(&socket, interest), PollFd::new(eventfd, PollFlags::IN)];
        match poll(&mut waits, timeout.try_into().ok().as_ref()) {
            Ok(_) => was_woken = !waits[1].revents().is_empty(),
            Err(Errno::INTR) => continue,
            Err(_) => break,
        }
        if !waits[0].revents().difference(PollFlags::OUT).is_empty() {
            outbox.read_acks()?;
            heard_at = Instant::now();
        } else if now.saturating_duration_since(heard_at) > SILENCE_MAX {
            break;
        }
    }
    Err(Fault::Broken)
}
