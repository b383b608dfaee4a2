//! Finding out which of a shard's sockets have input, with epoll.
//!
//! glommio's own polls last for one event, so each message would cost a new one, and each of their
//! completions interrupts the shard. Here a socket is registered once, one system call reports all
//! that are ready, and the ring has a single descriptor to watch.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::task::{Context, Poll};
use std::time::Duration;

use glommio::io::{PollState, PollableFd};
use rustix::buffer::spare_capacity;
use rustix::event::{Timespec, epoll};

use super::wakeups::WakeSource;

/// How many sockets one wait reports. The kernel takes them in turn, so none is starved.
const EVENTS_MAX: usize = 256;

#[derive(Clone, Copy)]
pub(super) enum Input {
    /// By the slot of its connection.
    Socket(u32),
    Doorbell,
}

/// Level-triggered: an input is reported for as long as it has bytes to read, or has ended.
pub(super) struct Poller {
    epoll: PollableFd<OwnedFd>,
    in_ring: PollState,
    found: Vec<epoll::Event>,
}

impl Poller {
    pub(super) fn new() -> io::Result<Self> {
        Ok(Self {
            epoll: PollableFd::new(epoll::create(epoll::CreateFlags::CLOEXEC)?)?,
            in_ring: PollState::default(),
            found: Vec::with_capacity(EVENTS_MAX),
        })
    }

    /// Fails if the kernel is out of memory, or past `fs.epoll.max_user_watches`.
    pub(super) fn watch(&self, fd: impl AsFd, input: Input) -> io::Result<()> {
        let data = epoll::EventData::new_u64(match input {
            Input::Socket(slot) => slot.into(),
            Input::Doorbell => u64::MAX,
        });
        Ok(epoll::add(self.epoll.get_ref(), fd, data, epoll::EventFlags::IN)?)
    }

    pub(super) fn unwatch(&self, fd: impl AsFd) {
        epoll::delete(self.epoll.get_ref(), fd).expect("it was being watched");
    }

    /// Waits for up to `timeout` until some input is ready. The executor stands still meanwhile.
    pub(super) fn wait(&mut self, timeout: Duration) {
        if self.found.is_empty() {
            let timeout = Timespec::try_from(timeout).expect("no wait is longer than a tick");
            match epoll::wait(self.epoll.get_ref(), spare_capacity(&mut self.found), Some(&timeout))
            {
                // The ring's completions interrupt a wait as signals do.
                Ok(_) | Err(rustix::io::Errno::INTR) => {}
                Err(error) => panic!("cannot wait for sockets: {error}"),
            }
            self.found.reverse();
        }
    }

    /// The next of the inputs that the last wait found, in the order in which they became ready.
    pub(super) fn next(&mut self) -> Option<Input> {
        Some(u32::try_from(self.found.pop()?.data.u64()).map_or(Input::Doorbell, Input::Socket))
    }

    /// Has the ring wake [`WakeSource::Poller`] when some input is ready.
    pub(super) fn register_with_ring(&mut self) {
        let waker = WakeSource::Poller.waker();
        let cx = &mut Context::from_waker(&waker);
        while let Poll::Ready(outcome) = self.epoll.poll_readable(cx, &mut self.in_ring) {
            outcome.expect("the ring can poll an epoll instance");
        }
    }
}
