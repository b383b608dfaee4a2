//! The one task that drives a shard.

use std::collections::VecDeque;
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
use super::heap::Heap;
use super::listener::Client;
use super::patience::Patience;
use super::ready::{self, Source};
use super::sockets::{Reading, Socket, Sockets};
use super::{DataFolder, Mailbox, Postbox, executor};
use crate::config::{SOCKET_BATCH_BYTES, TICK_MS};
use crate::ids::{ConnectionAddr, Name, ShardId};
use crate::letter::{Mail, ToCatalog};
use crate::shard::{Driver, Shard};
use crate::store::Job;

/// How long a shard goes on before it asks the reactor what else is ready: while it has work,
/// and while it only polls. Asking takes a few microseconds.
const BUSY_REACTOR_INTERVAL: Duration = Duration::from_micros(200);
const IDLE_REACTOR_INTERVAL: Duration = Duration::from_micros(30);
/// So few hot sockets stay hot through many misses. Of more, each gets only two.
const FEW_HOT_SOCKETS: usize = 8;
const FEW_HOT_MISSES: u32 = 4096;

pub(super) enum Envelope {
    Mail(Mail),
    Client(Client),
    /// One end of a socket pair, from the management API.
    Inside {
        socket: std::os::fd::OwnedFd,
        user: Name,
        vhost: Name,
    },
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
    /// Whether the shard polls instead of ever parking.
    pub busy_poll: bool,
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
    /// The connections whose sockets are hot, in the order of their next tries.
    hot: VecDeque<ConnectionAddr>,
    bell: glommio::net::UnixStream,
    /// The shard's one timer and when it is due. glommio scans all pending timers in every turn.
    timer: Option<(u64, Pin<Box<Timer>>)>,
    next_inspection_ms: u64,
    heap: Heap,
}

impl EventLoop {
    /// Returns once the shard has stopped.
    pub(super) async fn run(shard: Shard, wiring: Wiring) -> Result<()> {
        // SAFETY: the descriptor has just been made, and nothing else owns it.
        let bell = unsafe {
            glommio::net::UnixStream::from_raw_fd(wiring.mailbox.bell.try_clone()?.into_raw_fd())
        };
        let io = Io { sockets: Sockets::default(), disk: Disk::new(wiring.folder.clone()), wiring };
        let mut patience = Patience::new(io.wiring.busy_poll);
        let mut this = Self {
            shard,
            io,
            hot: VecDeque::new(),
            bell,
            timer: None,
            next_inspection_ms: 0,
            heap: Heap::default(),
        };
        Source::Doorbell.wake();
        let mut asked_reactor = Instant::now();
        while !this.shard.has_stopped() {
            let now = Instant::now();
            let now_ms = this.io.wiring.clock.ms_at(now);
            let had_work = this.step(now_ms, false);
            if had_work {
                patience.note_work();
            }
            let interval = if had_work { BUSY_REACTOR_INTERVAL } else { IDLE_REACTOR_INTERVAL };
            if !had_work && !patience.keeps_polling(now) {
                if this.step(now_ms, true) || this.shard.has_stopped() {
                    continue;
                }
                this.sleep().await;
            } else if now - asked_reactor > interval || this.io.disk.take_news() {
                executor::poll_reactor().await;
            } else {
                continue;
            }
            asked_reactor = Instant::now();
        }
        Ok(())
    }

    /// Feeds the shard all that is ready, and gives it a turn if it needs one. Returns whether it
    /// did. Before a sleep, every socket that has nothing is left to the reactor.
    fn step(&mut self, now_ms: u64, before_sleep: bool) -> bool {
        self.shard.set_time(now_ms);
        let mut has_input = self.open_mailbox() | self.take_ready();
        if now_ms >= self.next_inspection_ms {
            self.next_inspection_ms = now_ms + TICK_MS;
            self.inspect();
            self.heap.tick();
        }
        let mut read_bytes = 0;
        for _ in 0..self.hot.len() {
            let Some(addr) = self.hot.pop_front() else { break };
            read_bytes += self.read(addr, before_sleep);
            // What has been read is delivered while it is still in the processor's cache.
            if read_bytes >= SOCKET_BATCH_BYTES / 2 {
                break;
            }
        }
        has_input |= read_bytes > 0;
        let needs_turn = has_input || self.shard.deadline_ms() <= now_ms;
        if needs_turn {
            self.shard.turn(&mut self.io);
            self.heap.note_turn();
        }
        needs_turn
    }

    /// Returns whether it had anything.
    fn open_mailbox(&mut self) -> bool {
        let mut had_any = false;
        while let Some(envelope) = self.io.wiring.mailbox.try_receive() {
            had_any = true;
            match envelope {
                Envelope::Mail(mail) => self.shard.receive(mail),
                Envelope::Inside { socket, user, vhost } => {
                    let addr = self.shard.accept_inside(user, vhost);
                    self.io.sockets.insert(Socket::new(addr, socket.into(), None));
                    Source::Readable(addr.slot).wake();
                }
                Envelope::Client(Client { stream, peer, tls }) => {
                    let addr = self.shard.accept(peer);
                    self.io.sockets.insert(Socket::new(addr, stream, tls));
                    Source::Readable(addr.slot).wake();
                }
            }
        }
        had_any
    }

    /// Returns whether the shard was told anything.
    fn take_ready(&mut self) -> bool {
        let mut told_shard = false;
        while let Some(source) = ready::next() {
            match source {
                Source::Readable(slot) => {
                    let socket = self.io.sockets.get(slot);
                    if let Some(socket) =
                        socket.filter(|it| !matches!(it.reading, Reading::Hot { .. }))
                    {
                        socket.reading = Reading::Hot { misses: 0 };
                        self.hot.push_front(socket.addr);
                    }
                }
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
                Source::Disk => {
                    self.io.disk.report(&mut self.shard);
                    told_shard = true;
                }
            }
        }
        told_shard
    }

    /// Tries a hot socket, which stays hot if it is worth it. Returns how many bytes it read.
    fn read(&mut self, addr: ConnectionAddr, before_sleep: bool) -> usize {
        let Some(socket) = self.io.sockets.get(addr.slot).filter(|it| it.addr == addr) else {
            return 0;
        };
        let Reading::Hot { misses } = socket.reading else { return 0 };
        if !self.shard.wants_input(addr) {
            socket.reading = Reading::Paused;
            return 0;
        }
        let misses_max = if self.hot.len() < FEW_HOT_SOCKETS { FEW_HOT_MISSES } else { 2 };
        let (is_last_try, mut count) = (before_sleep || misses >= misses_max, 0);
        self.shard.read(addr, |buffer| {
            let outcome =
                if is_last_try { socket.read_or_watch(buffer) } else { socket.try_read(buffer) };
            outcome.inspect(|&read| count = read)
        });
        if count == 0 && is_last_try {
            socket.reading = Reading::Watched;
        } else {
            socket.reading = Reading::Hot { misses: if count == 0 { misses + 1 } else { 0 } };
            self.hot.push_back(addr);
        }
        count
    }

    /// Looks at what no event reports: the room on the disk, and sockets that are not being read.
    fn inspect(&mut self) {
        self.shard.set_free_disk(self.io.wiring.folder.free_bytes());
        for socket in self
            .io
            .sockets
            .iter()
            .filter(|socket| socket.reading == Reading::Paused && socket.is_dead())
        {
            self.shard.lose_if_blocked(socket.addr);
        }
    }

    async fn sleep(&mut self) {
        let deadline_ms = self.shard.deadline_ms();
        if self.timer.as_ref().is_none_or(|&(at_ms, _)| deadline_ms < at_ms) {
            let mut timer = Box::pin(Timer::new(self.io.wiring.clock.until(deadline_ms)));
            if timer.as_mut().poll(&mut Context::from_waker(&Source::Timer.waker())).is_ready() {
                return;
            }
            self.timer = Some((deadline_ms, timer));
        }
        if self.io.wiring.mailbox.may_sleep() {
            ready::any().await;
        }
        self.io.wiring.mailbox.note_awake();
    }
}
