//! Which of a shard's sockets have input.
//!
//! glommio's own polls last for one event, so each message would cost a new one, and each of their
//! completions interrupts the shard. Here a socket is registered once, one system call names all
//! that are ready, and the ring has a single descriptor to watch.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::task::{Context, Poll};
use std::time::Duration;

use glommio::io::{PollState, PollableFd};
use rustix::buffer::spare_capacity;
use rustix::event::{Timespec, epoll};

use super::ready::Source;

/// How many sockets one look names. The kernel takes them in turn, so none is passed over.
const EVENTS_MAX: usize = 256;

#[derive(Clone, Copy)]
pub(super) enum Input {
    /// By the slot of its connection.
    Socket(u32),
    Doorbell,
}

/// An input is named for as long as it has bytes, or has ended.
pub(super) struct Inputs {
    epoll: PollableFd<OwnedFd>,
    in_ring: PollState,
    found: Vec<epoll::Event>,
}

impl Inputs {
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

    pub(super) fn ignore(&self, fd: impl AsFd) {
        epoll::delete(self.epoll.get_ref(), fd).expect("it was being watched");
    }

    /// Waits for up to `patience` until some input is ready. The executor stands still meanwhile.
    pub(super) fn look(&mut self, patience: Duration) {
        if self.found.is_empty() {
            let timeout = Timespec::try_from(patience).expect("no wait is longer than a tick");
            match epoll::wait(self.epoll.get_ref(), spare_capacity(&mut self.found), Some(&timeout))
            {
                // The ring's completions interrupt a wait as signals do.
                Ok(_) | Err(rustix::io::Errno::INTR) => {}
                Err(error) => panic!("cannot wait for sockets: {error}"),
            }
            self.found.reverse();
        }
    }

    /// The next of those that the last look found, in the order in which they became ready.
    pub(super) fn next(&mut self) -> Option<Input> {
        Some(u32::try_from(self.found.pop()?.data.u64()).map_or(Input::Doorbell, Input::Socket))
    }

    /// Has the ring wake [`Source::Inputs`] when some input is ready.
    pub(super) fn leave_to_ring(&mut self) {
        let waker = Source::Inputs.waker();
        let cx = &mut Context::from_waker(&waker);
        while let Poll::Ready(outcome) = self.epoll.poll_readable(cx, &mut self.in_ring) {
            outcome.expect("the ring can poll an epoll instance");
        }
    }
}
