//! The one task that drives a shard.

use std::io::IoSlice;
use std::os::fd::FromRawFd;
use std::os::fd::IntoRawFd;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant, SystemTime};

use anyhow::Result;
use futures_lite::AsyncRead;
use glommio::timer::Timer;

use super::catalog_thread::Order;
use super::disk::Disk;
use super::ready::{self, Source};
use super::sockets::{Socket, Sockets};
use super::{DataFolder, Mailbox, Postbox, executor};
use crate::config::{SOCKET_BATCH_BYTES, TICK_MS};
use crate::connection::Peer;
use crate::ids::{ConnectionAddr, ShardId};
use crate::letter::{Mail, ToCatalog};
use crate::shard::{Driver, Shard};
use crate::store::Job;

/// How long a busy shard goes on before it asks the reactor what else is ready.
const REACTOR_INTERVAL: Duration = Duration::from_micros(200);

pub(super) enum Envelope {
    Mail(Mail),
    Client(std::net::TcpStream, Peer),
}

/// The time of day at the start, moved on by the monotonic clock. Setting the system's clock so
/// expires no message and no heartbeat.
#[derive(Clone, Copy)]
pub(super) struct Clock {
    start: Instant,
    start_ms: u64,
}

impl Clock {
    pub(super) fn start() -> Self {
        let since_epoch = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        Self { start: Instant::now(), start_ms: since_epoch.as_millis() as u64 }
    }

    pub(super) fn now_ms(self) -> u64 {
        self.ms_at(Instant::now())
    }

    fn ms_at(self, instant: Instant) -> u64 {
        self.start_ms + (instant - self.start).as_millis() as u64
    }

    fn until(self, at_ms: u64) -> Duration {
        Duration::from_millis(at_ms.saturating_sub(self.start_ms))
            .saturating_sub(self.start.elapsed())
    }
}

/// A shard's ties to the rest of the process.
pub(super) struct Wiring {
    pub mailbox: Mailbox<Envelope>,
    pub peers: Arc<[Postbox<Envelope>]>,
    pub catalog: crossbeam_channel::Sender<Order>,
    pub folder: Arc<DataFolder>,
    pub clock: Clock,
}

struct Io {
    wiring: Wiring,
    sockets: Sockets,
    disk: Disk,
}

impl Driver for Io {
    fn write(&mut self, connection: ConnectionAddr, slices: &[IoSlice]) -> usize {
        self.sockets.get(connection.slot).expect("a connection has a socket").write(slices)
    }

    fn resume_reading(&mut self, connection: ConnectionAddr) {
        Source::Readable(connection.slot).wake();
    }

    fn close(&mut self, connection: ConnectionAddr) {
        self.sockets.remove(connection.slot);
    }

    fn send(&mut self, shard: ShardId, mail: Mail) {
        self.wiring.peers[shard.index()].send(Envelope::Mail(mail));
    }

    fn tell_catalog(&mut self, letters: Vec<ToCatalog>) {
        // The catalog stops only after every shard has.
        _ = self.wiring.catalog.send(Order::Handle(letters));
    }

    fn start(&mut self, job: Job) {
        self.disk.start(job);
    }
}

pub(super) struct EventLoop {
    shard: Shard,
    io: Io,
    bell: glommio::net::UnixStream,
    /// The shard's one timer and when it is due. glommio scans all pending timers in every turn.
    timer: Option<(u64, Pin<Box<Timer>>)>,
    next_inspection_ms: u64,
}

impl EventLoop {
    /// Returns once the shard has stopped.
    pub(super) async fn run(shard: Shard, wiring: Wiring) -> Result<()> {
        // SAFETY: the descriptor has just been made, and nothing else owns it.
        let bell = unsafe {
            glommio::net::UnixStream::from_raw_fd(wiring.mailbox.bell.try_clone()?.into_raw_fd())
        };
        let io = Io { sockets: Sockets::default(), disk: Disk::new(wiring.folder.clone()), wiring };
        let mut this = Self { shard, io, bell, timer: None, next_inspection_ms: 0 };
        Source::Doorbell.wake();
        let mut polled = Instant::now();
        while !this.shard.has_stopped() {
            let now = Instant::now();
            let now_ms = this.io.wiring.clock.ms_at(now);
            this.step(now_ms);
            let deadline_ms = this.shard.deadline_ms();
            if deadline_ms > now_ms && ready::count() == 0 && this.io.wiring.mailbox.is_empty() {
                this.sleep(deadline_ms).await;
            } else if now - polled > REACTOR_INTERVAL || this.io.disk.take_news() {
                executor::poll_reactor().await;
            } else {
                continue;
            }
            polled = Instant::now();
        }
        Ok(())
    }

    /// Feeds the shard all that is ready, and gives it a turn.
    fn step(&mut self, now_ms: u64) {
        self.shard.set_time(now_ms);
        if now_ms >= self.next_inspection_ms {
            self.next_inspection_ms = now_ms + TICK_MS;
            self.inspect();
        }
        while let Some(envelope) = self.io.wiring.mailbox.try_receive() {
            match envelope {
                Envelope::Mail(mail) => self.shard.receive(mail),
                Envelope::Client(stream, peer) => {
                    let addr = self.shard.accept(peer);
                    self.io.sockets.insert(Socket::new(addr, stream));
                    Source::Readable(addr.slot).wake();
                }
            }
        }
        let mut read_bytes = 0;
        for source in (0..ready::count()).map_while(|_| ready::next()) {
            match source {
                Source::Readable(slot) => read_bytes += self.read(slot),
                Source::Writable(slot) => {
                    if let Some(socket) = self.io.sockets.get(slot) {
                        socket.is_full = false;
                        self.shard.writable(socket.addr);
                    }
                }
                Source::Doorbell => {
                    let waker = Source::Doorbell.waker();
                    let cx = &mut Context::from_waker(&waker);
                    while let Poll::Ready(Ok(1..)) =
                        Pin::new(&mut self.bell).poll_read(cx, &mut [0; 64])
                    {}
                }
                Source::Timer => self.timer = None,
                Source::Disk => self.io.disk.report(&mut self.shard),
            }
            // What has been read is delivered while it is still in the processor's cache.
            if read_bytes >= SOCKET_BATCH_BYTES / 2 {
                break;
            }
        }
        self.shard.turn(&mut self.io);
    }

    /// Returns how many bytes it read.
    fn read(&mut self, slot: u32) -> usize {
        let Some(socket) = self.io.sockets.get(slot) else { return 0 };
        socket.is_paused = !self.shard.wants_input(socket.addr);
        let mut count = 0;
        if !socket.is_paused {
            self.shard
                .read(socket.addr, |buffer| socket.read(buffer).inspect(|&read| count = read));
        }
        // Only a read that finds nothing leaves a waker with the reactor.
        if count > 0 {
            Source::Readable(slot).wake();
        }
        count
    }

    /// Looks at what no event reports: the room on the disk, and sockets that are not being read.
    fn inspect(&mut self) {
        self.shard.set_free_disk(self.io.wiring.folder.free_bytes());
        for socket in self.io.sockets.iter().filter(|socket| socket.is_paused && socket.is_dead()) {
            self.shard.lose_if_blocked(socket.addr);
        }
    }

    async fn sleep(&mut self, deadline_ms: u64) {
        if self.timer.as_ref().is_none_or(|&(at_ms, _)| deadline_ms < at_ms) {
            let mut timer = Box::pin(Timer::new(self.io.wiring.clock.until(deadline_ms)));
            if timer.as_mut().poll(&mut Context::from_waker(&Source::Timer.waker())).is_ready() {
                return;
            }
            self.timer = Some((deadline_ms, timer));
        }
        if self.io.wiring.mailbox.may_sleep() && !self.shard.has_stopped() {
            ready::any().await;
        }
        self.io.wiring.mailbox.note_awake();
    }
}
