//! The threads of the shards and the catalog, from recovery to a clean stop.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use crossbeam_channel::{Receiver, RecvTimeoutError, Sender};

use super::backstop::ResidentMeter;
use super::catalog_thread::{self, CatalogInput};
use super::clock::ClockRecorder;
use super::event_loop::{EventLoop, ShardInput, ShardResources};
use super::executor::{Executor, IoDriver};
use super::{DataFolder, MailboxSender, host, mailbox};
use crate::base::ids::{ShardId, Version};
use crate::base::memory::{Account, Pool, Use};
use crate::base::settings::Settings;
use crate::catalog::{Catalog, Defaults};
use crate::command::{Command, Envelope, ToShard};
use crate::shard::{Shard, Start};
use crate::store;
use crate::topology::UserDef;

/// How long a stop may take once no dead letters move. Only a disk that takes no writes makes it
/// last this long.
const STOP_TIMEOUT: Duration = Duration::from_secs(20);

/// Each shard reports once when it is up, and once when it has stopped.
type Report = Result<ShardState>;

#[derive(Clone)]
struct ShardState {
    id: ShardId,
    driver: IoDriver,
    why_no_ring: Option<String>,
}

pub(super) struct Threads {
    pub shards: Arc<[MailboxSender<ShardInput>]>,
    pub catalog: Sender<CatalogInput>,
    /// By shard.
    pub io_drivers: Vec<IoDriver>,
    reports: Receiver<Report>,
    /// See [`ShardResources::stop_has_progressed`].
    stop_has_progressed: Arc<AtomicBool>,
    catalog_thread: JoinHandle<()>,
}

impl Threads {
    /// Recovers the folder, and returns once every shard is running.
    /// Shards are pinned to `cpus` in turn, if there are any.
    pub(super) fn start(
        folder: &Arc<DataFolder>,
        settings: &Settings,
        memory: &Arc<Pool>,
        defaults: Defaults,
        cpus: &[usize],
    ) -> Result<Self> {
        let (path, floor_bytes) = (folder.root().display(), settings.disk_floor_bytes);
        let (mut storage, defaults) =
            (folder.catalog()?, Defaults { salt: host::random()?, ..defaults });
        let (mut catalog, topology) = Catalog::open(&mut storage, settings.shards, &defaults)
            .with_context(|| format!("cannot load the catalog in {path}"))?;
        catalog.set_memory_limit(settings.definitions_bytes());
        catalog.set_connection_limit(settings.connection_limit);
        if settings.admits_remote_guest && catalog.has_user(UserDef::GUEST.as_bytes()) {
            tracing::warn!(
                "guest may log in from other machines, and is the first name that anybody tries"
            );
        }
        let recovered = store::recover(&mut &**folder, settings, |queue| catalog.placement(queue))
            .with_context(|| {
                format!("cannot recover {path}; `leveret check --data-dir {path}` says more")
            })?;
        folder.space().keep_reserve(floor_bytes);

        let (to_catalog, inputs) = crossbeam_channel::unbounded();
        let (senders, mailboxes): (Vec<_>, Vec<_>) =
            (0..settings.shards).map(|_| mailbox()).collect::<Result<_, _>>()?;
        let (shards, topology) = (Arc::<[_]>::from(senders), Arc::new(topology));
        let recorder = ClockRecorder::start(&mut storage, shards.clone())?;
        let clock = recorder.clock();
        let (report, reports) = crossbeam_channel::unbounded();
        let stop_has_progressed = Arc::<AtomicBool>::default();
        let resident = ResidentMeter::new(settings, memory.clone());
        for ((id, mailbox), recovered) in (0..).map(ShardId).zip(mailboxes).zip(recovered) {
            let resources = ShardResources {
                id,
                mailbox,
                peers: shards.clone(),
                catalog: to_catalog.clone(),
                folder: folder.clone(),
                clock,
                disk_piece_bytes: 4 * settings.budget().read_bytes,
                resident: resident.clone(),
                busy_poll: settings.busy_poll,
                stop_has_progressed: stop_has_progressed.clone(),
            };
            let (settings, topology, seed) = (settings.clone(), topology.clone(), host::random()?);
            let memory = memory.clone();
            let make = move || {
                let (topology, now_ms) = (&topology, clock.now_ms());
                Shard::new(Start { id, settings, memory, topology, recovered, seed, now_ms })
            };
            let (cpu, report) = (cpus.iter().copied().cycle().nth(id.index()), report.clone());
            let run = move || run_shard(cpu, make, resources, |outcome| _ = report.send(outcome));
            thread::Builder::new().name(format!("shard-{}", id.0)).spawn(run)?;
        }
        drop(topology);
        let io_drivers = await_start(&reports, shards.len())?;

        let (peers, folder) = (shards.clone(), folder.clone());
        let send = move |shard: ShardId, envelope| {
            peers[shard.index()].send(ShardInput::Envelope(envelope))
        };
        let maintain = move || folder.space().keep_reserve(floor_bytes);
        let memory = memory.clone();
        let run = move || {
            let charge = Account::new(memory).charge(Use::Definitions);
            catalog_thread::run(catalog, storage, recorder, charge, &inputs, send, maintain)
        };
        let catalog_thread = thread::Builder::new().name("catalog".into()).spawn(run)?;
        Ok(Self {
            shards,
            catalog: to_catalog,
            io_drivers,
            reports,
            stop_has_progressed,
            catalog_thread,
        })
    }

    /// Tells the first shard to stop, which tells the others. The catalog stops last, as the shards
    /// need it until then.
    pub(super) fn stop(self) -> Result<()> {
        let commands = vec![Command::Shard(ToShard::Stop)];
        self.shards[0]
            .send(ShardInput::Envelope(Envelope::Commands { version: Version(0), commands }));
        for _ in 0..self.shards.len() {
            let Ok(outcome) = self.await_stopped_shard() else {
                bail!(
                    "the journals could not be closed; the next start recovers them as after a crash"
                );
            };
            outcome?;
        }
        _ = self.catalog.send(CatalogInput::Stop);
        self.catalog_thread.join().expect("a panic aborts");
        Ok(())
    }

    fn await_stopped_shard(&self) -> Result<Report, RecvTimeoutError> {
        loop {
            let report = self.reports.recv_timeout(STOP_TIMEOUT);
            if report.is_ok() || !self.stop_has_progressed.swap(false, Relaxed) {
                return report;
            }
        }
    }
}

/// Returns each shard's driver, and logs why if that is not io_uring for all.
fn await_start(reports: &Receiver<Report>, shards: usize) -> Result<Vec<IoDriver>> {
    let mut states = (0..shards).map(|_| reports.recv()?).collect::<Result<Vec<_>>>()?;
    states.sort_by_key(|it| it.id.index());
    let causes: Vec<_> = states.iter().filter_map(|it| it.why_no_ring.as_ref()).collect();
    if let Some(cause) = causes.first() {
        let count = causes.len();
        tracing::info!("using epoll instead of io_uring on {count} of {shards} cores: {cause}");
    }
    Ok(states.iter().map(|it| it.driver).collect())
}

/// The shard is made on its own thread, so that its memory is near its core.
fn run_shard(
    cpu: Option<usize>,
    make: impl FnOnce() -> Shard,
    resources: ShardResources,
    report: impl Fn(Report),
) {
    let stopped = cpu.map_or(Ok(()), crate::cpus::pin).and_then(|()| {
        let executor = Executor::new();
        let (id, driver) = (resources.id, executor.driver());
        let state = ShardState { id, driver, why_no_ring: executor.why_no_ring() };
        executor.run(async {
            let event_loop = EventLoop::new(make(), resources, driver)?;
            report(Ok(state.clone()));
            event_loop.run().await;
            Ok(state)
        })
    });
    report(stopped);
}
