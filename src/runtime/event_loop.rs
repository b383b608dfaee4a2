//! The one task that drives a shard.

use std::io::{self, IoSlice, Read};
use std::pin::Pin;
use std::sync::Arc;
use std::task::Context;
use std::time::{Duration, Instant};

use glommio::timer::Timer;

use super::catalog_thread::Order;
use super::clock::{self, Clock};
use super::disk::Disk;
use super::heap::Heap;
use super::listener::Client;
use super::patience::Patience;
use super::ready::{self, Source};
use super::socket::{Loose, Socket};
use super::sockets::{Line, Sockets};
use super::{DataFolder, Mailbox, MailboxSender, executor};
use crate::base::ids::{ConnectionAddr, ShardId};
use crate::base::limits::{LIGHT_READ_BYTES, SOCKET_BATCH_BYTES, TICK_MS};
use crate::command::{Envelope, ToCatalog};
use crate::session::ApiCall;
use crate::shard::{Driver, MigratingConnection, Shard};
use crate::store::Job;

/// How long a shard that waits for the ring goes on before it asks the reactor: while it has work,
/// and while it only polls. Asking takes a few microseconds.
const BUSY_REACTOR_INTERVAL: Duration = Duration::from_micros(200);
const IDLE_REACTOR_INTERVAL: Duration = Duration::from_micros(30);
/// The same when it waits for nothing. glommio closes dropped files in its reactor's turns.
const SPARE_REACTOR_INTERVAL: Duration = Duration::from_millis(TICK_MS);
/// Of more light sockets than this, each is read only lightly. They may all have begun to stream.
const FEW_SOCKETS: usize = 16;

pub(super) enum ShardInput {
    Envelope(Envelope),
    Client(Client),
    Moved(MigratingConnection, Loose),
    Api(ApiCall),
}

/// A shard's ties to the rest of the process.
pub(super) struct Wiring {
    pub mailbox: Mailbox<ShardInput>,
    pub peers: Arc<[MailboxSender<ShardInput>]>,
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

impl Io {
    fn awaits_ring(&self) -> bool {
        self.disk.is_busy() || self.sockets.any_is_full()
    }
}

impl Driver for Io {
    fn write(&mut self, connection: ConnectionAddr, slices: &[IoSlice]) -> Option<usize> {
        self.sockets.write(connection, slices)
    }

    fn resume_reading(&mut self, connection: ConnectionAddr) {
        self.sockets.resume(connection);
    }

    fn close(&mut self, connection: ConnectionAddr) {
        self.sockets.remove(connection).close();
    }

    fn hand_over(
        &mut self,
        connection: ConnectionAddr,
        shard: ShardId,
        connection_in_transit: MigratingConnection,
    ) {
        let socket = self.sockets.remove(connection).loosen();
        self.wiring.peers[shard.index()].send(ShardInput::Moved(connection_in_transit, socket));
    }

    fn send(&mut self, shard: ShardId, mail: Envelope) {
        self.wiring.peers[shard.index()].send(ShardInput::Envelope(mail));
    }

    fn tell_catalog(&mut self, commands: Vec<ToCatalog>) {
        // The catalog stops only after every shard has.
        _ = self.wiring.catalog.send(Order::Handle(commands));
    }

    fn start(&mut self, job: Job) {
        self.disk.start(job);
    }
}

pub(super) struct EventLoop {
    shard: Shard,
    io: Io,
    /// The shard's one timer and when it is due. glommio scans all pending timers in every turn.
    timer: Option<(u64, Pin<Box<Timer>>)>,
    /// When a socket or the mailbox last had input.
    input_ms: u64,
    next_inspection_ms: u64,
    asked_reactor: Instant,
    heap: Heap,
}

impl EventLoop {
    /// It must be made inside its executor.
    pub(super) fn new(shard: Shard, wiring: Wiring) -> io::Result<Self> {
        wiring.mailbox.bell.set_nonblocking(true)?;
        let (sockets, disk) =
            (Sockets::new(&wiring.mailbox.bell)?, Disk::new(wiring.folder.clone()));
        Ok(Self {
            shard,
            io: Io { wiring, sockets, disk },
            timer: None,
            input_ms: 0,
            next_inspection_ms: 0,
            asked_reactor: Instant::now(),
            heap: Heap::default(),
        })
    }

    /// Returns once the shard has stopped.
    pub(super) async fn run(mut self) {
        let mut patience = Patience::new(self.io.wiring.busy_poll);
        while !self.shard.has_stopped() {
            let now = Instant::now();
            let now_ms = self.io.wiring.clock.now_ms();
            let had_work = self.step(now_ms);
            if had_work {
                patience.note_work();
            }
            if self.needs_reactor(now, had_work) {
                executor::poll_reactor().await;
                self.asked_reactor = Instant::now();
            } else if !had_work && !patience.keeps_polling(now) {
                self.sleep(now_ms).await;
            }
        }
    }

    fn needs_reactor(&mut self, now: Instant, had_work: bool) -> bool {
        let interval = match (self.io.awaits_ring(), had_work) {
            (true, true) => BUSY_REACTOR_INTERVAL,
            (true, false) => IDLE_REACTOR_INTERVAL,
            (false, _) => SPARE_REACTOR_INTERVAL,
        };
        self.io.disk.take_news() | self.io.sockets.take_news()
            || now.saturating_duration_since(self.asked_reactor) > interval
    }

    /// Feeds the shard all that is ready, and gives it a turn if it needs one. Returns whether it
    /// did.
    fn step(&mut self, now_ms: u64) -> bool {
        self.shard.set_time(now_ms);
        if self.io.sockets.line_up() {
            // Rings that this leaves are found by the next look.
            _ = (&self.io.wiring.mailbox.bell).read(&mut [0; 64]);
        }
        if now_ms >= self.next_inspection_ms {
            self.next_inspection_ms = now_ms + TICK_MS;
            self.inspect();
        }
        let has_input = self.open_mailbox() | self.read_sockets();
        if has_input {
            self.input_ms = now_ms;
        }
        let needs_turn = self.take_ready() | has_input || self.shard.deadline_ms() <= now_ms;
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
            let (shard, sockets) = (&mut self.shard, &mut self.io.sockets);
            match envelope {
                ShardInput::Envelope(mail) => shard.receive(mail),
                ShardInput::Client(Client { stream, peer, tls }) => {
                    let addr = shard.accept(peer);
                    sockets.insert(addr, Socket::new(addr.slot, stream, tls));
                }
                ShardInput::Moved(connection_in_transit, socket) => {
                    let addr = shard.adopt(connection_in_transit);
                    sockets.insert(addr, Socket::adopt(addr.slot, socket));
                }
                ShardInput::Api(call) => shard.call_api(call),
            }
        }
        had_any
    }

    /// Reads those that are in line, once each. Returns whether there were any.
    fn read_sockets(&mut self) -> bool {
        let had_any = self.read_line(Line::Light) | self.read_line(Line::Heavy);
        while let Some((addr, error)) = self.io.sockets.take_failed() {
            self.shard.hang_up(addr, &format!("its socket cannot be watched: {error}"));
        }
        had_any
    }

    fn read_line(&mut self, line: Line) -> bool {
        let sockets = &mut self.io.sockets;
        let (count, mut read_bytes) = (sockets.line_length(line), 0);
        let is_crowded = line == Line::Light && count > FEW_SOCKETS;
        for _ in 0..count {
            let Some(addr) = sockets.next_due(line) else { continue };
            if !self.shard.wants_input(addr) {
                sockets.pause(addr);
                continue;
            }
            self.shard.read(addr, |buffer| {
                let end =
                    if is_crowded { buffer.len().min(LIGHT_READ_BYTES) } else { buffer.len() };
                sockets.read(addr, &mut buffer[..end]).inspect(|n| read_bytes += n)
            });
            // What has been read is delivered while it is still in the processor's cache.
            if read_bytes >= SOCKET_BATCH_BYTES / 2 {
                break;
            }
        }
        count > 0
    }

    /// Tells the shard what the ring has done. Returns whether there was anything.
    fn take_ready(&mut self) -> bool {
        let mut told_shard = false;
        while let Some(source) = ready::next() {
            match source {
                Source::Inputs => {}
                Source::Timer => self.timer = None,
                Source::Writable(slot) => self
                    .io
                    .sockets
                    .note_room(slot)
                    .into_iter()
                    .for_each(|it| self.shard.writable(it)),
                Source::Disk => {
                    self.io.disk.report(&mut self.shard);
                    told_shard = true;
                }
            }
        }
        told_shard
    }

    /// Looks at what no event reports: the time of day, the room on the disk, and sockets that are
    /// not being read.
    fn inspect(&mut self) {
        self.shard.set_wall_clock(clock::wall_ms());
        self.shard.set_free_disk(self.io.wiring.folder.free_bytes());
        self.io.sockets.dead().for_each(|addr| self.shard.lose_if_blocked(addr));
        self.io.sockets.wake_lingering();
        self.heap.tick();
    }

    /// Parking the executor takes ten system calls, one of which interrupts every other shard. So
    /// between messages, unless the ring has work, a shard waits for its inputs alone.
    async fn sleep(&mut self, now_ms: u64) {
        let deadline_ms = self.shard.deadline_ms();
        if self.io.wiring.mailbox.may_sleep() {
            if self.io.awaits_ring() || now_ms > self.input_ms + TICK_MS {
                self.park(deadline_ms).await;
            } else {
                // A wait in whole milliseconds needs no `epoll_pwait2`, which came in Linux 5.11.
                let patience = Duration::from_millis(deadline_ms.saturating_sub(now_ms));
                self.io.sockets.inputs().look(patience);
            }
        }
        self.io.wiring.mailbox.note_awake();
    }

    async fn park(&mut self, deadline_ms: u64) {
        if self.timer.as_ref().is_none_or(|&(at_ms, _)| deadline_ms < at_ms) {
            let mut timer = Box::pin(Timer::new(self.io.wiring.clock.until(deadline_ms)));
            if timer.as_mut().poll(&mut Context::from_waker(&Source::Timer.waker())).is_ready() {
                return;
            }
            self.timer = Some((deadline_ms, timer));
        }
        self.io.sockets.inputs().leave_to_ring();
        ready::any().await;
        self.asked_reactor = Instant::now();
    }
}
