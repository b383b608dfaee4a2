//! Finding out which of a shard's sockets have input or room, with epoll.
//!
//! glommio's own polls last for one event, so each message would cost a new one, and each of their
//! completions interrupts the shard. Here a socket is registered once, one system call reports all
//! that are ready, and a ring has a single descriptor to watch.

use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::time::Duration;

use rustix::buffer::spare_capacity;
use rustix::event::Timespec;
use rustix::event::epoll::{self, EventFlags};

/// How many sockets one wait reports. The kernel takes them in turn, so none is starved.
const EVENTS_MAX: usize = 256;

#[derive(Clone, Copy)]
pub(super) enum Watched {
    /// By the slot of its connection.
    Socket(u32),
    Doorbell,
}

/// What a descriptor is watched for, or has been found to have. One that has failed has both.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Readiness {
    /// Bytes to read, or their end.
    pub input: bool,
    /// Room to write.
    pub room: bool,
}

impl Readiness {
    pub(super) const NONE: Self = Self { input: false, room: false };
    pub(super) const INPUT: Self = Self { input: true, room: false };
}

/// Level-triggered: a descriptor is reported for as long as it has what it is watched for.
pub(super) struct Poller {
    epoll: OwnedFd,
    found: Vec<epoll::Event>,
}

impl Poller {
    pub(super) fn new() -> io::Result<Self> {
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        Ok(Self { epoll, found: Vec::with_capacity(EVENTS_MAX) })
    }

    /// Changes what `fd` is watched for. To begin fails if the kernel is out of memory, or past
    /// `fs.epoll.max_user_watches`.
    pub(super) fn watch(
        &self,
        fd: impl AsFd,
        watched: Watched,
        current: &mut Readiness,
        wanted: Readiness,
    ) -> io::Result<()> {
        let data = epoll::EventData::new_u64(match watched {
            Watched::Socket(slot) => slot.into(),
            Watched::Doorbell => u64::MAX,
        });
        let mut flags = EventFlags::empty();
        flags.set(EventFlags::IN, wanted.input);
        flags.set(EventFlags::OUT, wanted.room);
        match (*current, wanted) {
            _ if *current == wanted => {}
            (Readiness::NONE, _) => epoll::add(&self.epoll, fd, data, flags)?,
            // Left in the set with no flags, it would still be reported once it has failed.
            (_, Readiness::NONE) => epoll::delete(&self.epoll, fd).expect("it is being watched"),
            _ => epoll::modify(&self.epoll, fd, data, flags)?,
        }
        *current = wanted;
        Ok(())
    }

    /// Waits for up to `timeout` until something is ready. The executor stands still meanwhile.
    pub(super) fn wait(&mut self, timeout: Duration) {
        if self.found.is_empty() {
            let timeout = Timespec::try_from(timeout).expect("no wait is longer than a tick");
            match epoll::wait(&self.epoll, spare_capacity(&mut self.found), Some(&timeout)) {
                // The ring's completions interrupt a wait as signals do.
                Ok(_) | Err(rustix::io::Errno::INTR) => {}
                Err(error) => panic!("cannot wait for sockets: {error}"),
            }
            self.found.reverse();
        }
    }

    /// The next of those that the last wait found, in the order in which they became ready.
    pub(super) fn next(&mut self) -> Option<(Watched, Readiness)> {
        let epoll::Event { flags, data, .. } = self.found.pop()?;
        let has = |flag| flags.intersects(flag | EventFlags::ERR | EventFlags::HUP);
        Some((
            u32::try_from(data.u64()).map_or(Watched::Doorbell, Watched::Socket),
            Readiness { input: has(EventFlags::IN), room: has(EventFlags::OUT) },
        ))
    }
}

impl AsRawFd for Poller {
    fn as_raw_fd(&self) -> RawFd {
        self.epoll.as_raw_fd()
    }
}
