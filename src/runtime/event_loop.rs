//! The one task that drives a shard.

use std::io::{IoSlice, Read};
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::Waker;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::backstop::{Backstop, ResidentMeter};
use super::catalog_thread::CatalogInput;
use super::clock::{self, Clock};
use super::disk::Disk;
use super::executor::{IoDriver, Parker, Waiter};
use super::file_io::FileIo;
use super::file_threads::FileThreads;
use super::handshakes::Client;
use super::heap::HeapTrimmer;
use super::node::NodeLinks;
use super::socket::Socket;
use super::sockets::{ReadQueue, Sockets};
use super::spin::SpinPolicy;
use super::wakeups::{self, WakeSource};
use super::yields::YieldPolicy;
use super::{DataFolder, Mailbox, MailboxSender};
use crate::base::ids::{ConnectionAddr, ShardId};
use crate::base::limits::{LIGHT_READ_BYTES, SOCKET_BATCH_BYTES, TICK_MS};
use crate::base::time_history::TimeHistory;
use crate::command::cluster::{Packet, Route};
use crate::command::{Envelope, ToCatalog};
use crate::session::ApiCall;
use crate::shard::{Driver, MigratingConnection, Shard};
use crate::store::Job;

/// How often a shard with disk jobs gives way to them: while it has work, and while it spins. That
/// takes a few microseconds.
const BUSY_WAY_INTERVAL: Duration = Duration::from_micros(200);
const IDLE_WAY_INTERVAL: Duration = Duration::from_micros(30);
/// How often a shard with none does so. A ring closes dropped files only then.
const SPARE_WAY_INTERVAL: Duration = Duration::from_millis(TICK_MS);
/// When more light sockets than this are readable, each gets only a short read, as they may all
/// have begun to stream.
const FEW_SOCKETS: usize = 16;

pub(super) enum ShardInput {
    Envelope(Envelope),
    Client(Client),
    Moved(MigratingConnection, Socket),
    Api(ApiCall),
    TimeHistory(TimeHistory),
    /// From a file thread whose call has ended.
    Wake(Waker),
}

/// What a shard is given to reach the rest of the process.
pub(super) struct ShardResources {
    pub id: ShardId,
    pub mailbox: Mailbox<ShardInput>,
    pub peers: Arc<[MailboxSender<ShardInput>]>,
    pub catalog: crossbeam_channel::Sender<CatalogInput>,
    pub links: Option<NodeLinks>,
    pub folder: Arc<DataFolder>,
    pub clock: Clock,
    pub disk_piece_bytes: usize,
    pub resident: Arc<ResidentMeter>,
    /// Whether the shard spins instead of ever parking.
    pub busy_poll: bool,
    /// A shard sets this for as long as its stop is sending dead letters on.
    pub stop_has_progressed: Arc<AtomicBool>,
}

struct Io {
    resources: ShardResources,
    sockets: Sockets,
    disk: Disk,
}

impl Driver for Io {
    fn write(&mut self, connection: ConnectionAddr, slices: &[IoSlice]) -> Option<usize> {
        self.sockets.write(connection, slices)
    }

    fn held_bytes(&self, connection: ConnectionAddr) -> usize {
        self.sockets.held_bytes(connection)
    }

    fn queued_bytes(&self, connection: ConnectionAddr) -> usize {
        self.sockets.queued_bytes(connection)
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
        migrating: MigratingConnection,
    ) {
        let socket = self.sockets.remove(connection);
        self.resources.peers[shard.index()].send(ShardInput::Moved(migrating, socket));
    }

    fn send(&mut self, shard: ShardId, envelope: Envelope) {
        self.resources.peers[shard.index()].send(ShardInput::Envelope(envelope));
    }

    fn send_to_node(&mut self, route: Route, packet: Packet) {
        self.resources.links.as_ref().expect("a node has links").send(route, packet);
    }

    fn tell_catalog(&mut self, commands: Vec<ToCatalog>) {
        // The catalog stops only after every shard has.
        _ = self.resources.catalog.send(CatalogInput::Commands(commands));
    }

    fn start(&mut self, job: Job) {
        self.disk.start(job);
    }
}

pub(super) struct EventLoop {
    shard: Shard,
    io: Io,
    waiter: Waiter,
    /// When a socket or the mailbox last had input, or a full socket room.
    input_ms: u64,
    next_inspection_ms: u64,
    gave_way: Instant,
    heap: HeapTrimmer,
    backstop: Backstop,
}

impl EventLoop {
    /// Must be called inside the shard's executor.
    pub(super) fn new(shard: Shard, resources: ShardResources, driver: IoDriver) -> Result<Self> {
        resources.mailbox.bell.set_nonblocking(true)?;
        let mut sockets = Sockets::new(&resources.mailbox.bell).context("cannot watch sockets")?;
        let (file_io, waiter) = match driver {
            IoDriver::IoUring => {
                (FileIo::Ring, Waiter::Ring(Parker::new(sockets.poller().as_raw_fd())?))
            }
            IoDriver::Epoll => {
                let (peers, own) = (resources.peers.clone(), resources.id.index());
                let threads = FileThreads::start(move |it| peers[own].send(ShardInput::Wake(it)));
                let threads = threads.context("cannot start a file thread")?;
                (FileIo::Threads(threads.into()), Waiter::Threads(YieldPolicy::default()))
            }
        };
        let disk = Disk::new(file_io, resources.folder.clone(), resources.disk_piece_bytes);
        Ok(Self {
            shard,
            backstop: Backstop::new(resources.resident.clone()),
            io: Io { resources, sockets, disk },
            waiter,
            input_ms: 0,
            next_inspection_ms: 0,
            gave_way: Instant::now(),
            heap: HeapTrimmer::default(),
        })
    }

    /// Returns once the shard has stopped.
    pub(super) async fn run(mut self) {
        let mut spin =
            if self.io.resources.busy_poll { SpinPolicy::always() } else { SpinPolicy::adaptive() };
        // In a cluster a commit also waits for the links' threads, which need the core meanwhile.
        let polls_disk = self.io.resources.links.is_none();
        while !self.shard.has_stopped() {
            let now = Instant::now();
            let now_ms = self.io.resources.clock.now_ms();
            let had_work = self.step(now_ms);
            if had_work {
                spin.note_work();
                if self.shard.is_forwarding_at_stop() {
                    self.io.resources.stop_has_progressed.store(true, Relaxed);
                }
            }
            if self.must_give_way(now, had_work)
                || !had_work && polls_disk && self.io.disk.is_about_to_commit(now)
            {
                self.waiter.give_way().await;
                self.gave_way = Instant::now();
            } else if !had_work && !spin.keeps_spinning(now) {
                self.sleep(now_ms).await;
            }
        }
        self.io.disk.finish().await;
    }

    fn must_give_way(&mut self, now: Instant, had_work: bool) -> bool {
        let interval = match (self.io.disk.is_busy(), had_work) {
            (true, true) => BUSY_WAY_INTERVAL,
            (true, false) => IDLE_WAY_INTERVAL,
            (false, _) => SPARE_WAY_INTERVAL,
        };
        self.io.disk.take_begun_operation()
            || now.saturating_duration_since(self.gave_way) > interval
    }

    /// Feeds the shard all that is ready, and gives it a turn if it needs one. Returns whether it
    /// did.
    fn step(&mut self, now_ms: u64) -> bool {
        self.shard.set_time(now_ms);
        let polled = self.io.sockets.poll(|addr| self.shard.writable(addr));
        if polled.has_rung {
            // If this leaves bytes in the doorbell, the next poll reports it again.
            _ = (&self.io.resources.mailbox.bell).read(&mut [0; 64]);
        }
        if now_ms >= self.next_inspection_ms {
            self.next_inspection_ms = now_ms + TICK_MS;
            self.inspect();
        }
        let has_input = self.drain_mailbox() | self.read_sockets() | polled.has_found_room;
        if has_input {
            self.input_ms = now_ms;
        }
        self.handle_wakeups();
        let needs_turn =
            self.io.disk.report(&mut self.shard) | has_input || self.shard.deadline_ms() <= now_ms;
        if needs_turn {
            self.shard.turn(&mut self.io);
            // This begins the turn's disk jobs.
            self.handle_wakeups();
            self.heap.note_turn();
            self.backstop.check_if_due(now_ms);
        }
        needs_turn
    }

    /// Returns whether the mailbox had anything.
    fn drain_mailbox(&mut self) -> bool {
        let mut had_any = false;
        while let Some(input) = self.io.resources.mailbox.try_receive() {
            had_any = true;
            let (shard, sockets) = (&mut self.shard, &mut self.io.sockets);
            match input {
                ShardInput::Envelope(envelope) => shard.receive(envelope),
                ShardInput::Client(Client { stream, peer, tls }) => {
                    let addr = shard.accept(peer);
                    sockets.insert(addr, Socket::new(stream, tls));
                }
                ShardInput::Moved(migrating, socket) => {
                    let addr = shard.adopt(migrating);
                    sockets.insert(addr, socket);
                }
                ShardInput::Api(call) => shard.call_api(call),
                ShardInput::TimeHistory(history) => shard.set_time_history(history),
                ShardInput::Wake(waker) => waker.wake(),
            }
        }
        had_any
    }

    /// Reads each queued socket once. Returns whether there were any.
    fn read_sockets(&mut self) -> bool {
        let had_any = self.read_queued(ReadQueue::Light) | self.read_queued(ReadQueue::Heavy);
        while let Some((addr, error)) = self.io.sockets.take_failed() {
            self.shard.hang_up(addr, &format!("its socket cannot be watched: {error}"));
        }
        had_any
    }

    fn read_queued(&mut self, queue: ReadQueue) -> bool {
        let sockets = &mut self.io.sockets;
        let (count, mut read_bytes) = (sockets.queue_length(queue), 0);
        let limits_reads = queue == ReadQueue::Light && count > FEW_SOCKETS;
        for _ in 0..count {
            let Some(addr) = sockets.next_due(queue) else { continue };
            if !self.shard.wants_input(addr) {
                sockets.pause(addr);
                continue;
            }
            self.shard.read(addr, |buffer| {
                let end =
                    if limits_reads { buffer.len().min(LIGHT_READ_BYTES) } else { buffer.len() };
                sockets.read(addr, &mut buffer[..end]).inspect(|n| read_bytes += n)
            });
            // What has been read is delivered while it is still in the processor's cache.
            if read_bytes >= SOCKET_BATCH_BYTES / 2 {
                break;
            }
        }
        count > 0
    }

    fn handle_wakeups(&mut self) {
        while let Some(source) = wakeups::next() {
            match source {
                WakeSource::Poller => {}
                WakeSource::Timer => self.waiter.note_alarm(),
                WakeSource::Disk(track) => self.io.disk.advance(track),
            }
        }
    }

    /// Looks at what no event reports: the time of day, the room on the disk, and sockets that are
    /// not being read.
    fn inspect(&mut self) {
        self.shard.set_wall_clock(clock::wall_ms());
        self.shard.set_free_disk(self.io.resources.folder.free_bytes());
        self.io.sockets.dead().for_each(|addr| self.shard.lose_if_blocked(addr));
        self.heap.tick();
    }

    /// Parking glommio's executor takes ten system calls, one of which interrupts every other shard.
    /// So between messages, unless the ring has work, a shard with a ring blocks in `epoll_wait` too.
    async fn sleep(&mut self, now_ms: u64) {
        let deadline_ms = self.shard.deadline_ms();
        if self.io.resources.mailbox.may_sleep() {
            if let Waiter::Ring(parker) = &mut self.waiter
                && (self.io.disk.is_busy() || now_ms > self.input_ms + TICK_MS)
            {
                parker.park(self.io.resources.clock, deadline_ms).await;
                self.gave_way = Instant::now();
            } else {
                // A wait in whole milliseconds needs no `epoll_pwait2`, which came in Linux 5.11.
                let timeout = Duration::from_millis(deadline_ms.saturating_sub(now_ms));
                self.io.sockets.poller().wait(timeout);
            }
        }
        self.io.resources.mailbox.note_awake();
    }
}
