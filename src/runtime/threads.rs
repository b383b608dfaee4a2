//! The threads of the shards and the catalog, from recovery to a clean stop.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use crossbeam_channel::{Receiver, RecvTimeoutError, Sender};

use super::catalog_thread::{self, CatalogInput};
use super::clock::ClockRecorder;
use super::event_loop::{EventLoop, ShardInput, ShardResources};
use super::{DataFolder, MailboxSender, executor, host, mailbox};
use crate::base::ids::{ShardId, Version};
use crate::base::memory::Pool;
use crate::base::settings::Settings;
use crate::catalog::{Catalog, Defaults};
use crate::command::{Command, Envelope, ToShard};
use crate::shard::{Shard, Start};
use crate::store;
use crate::topology::UserDef;

/// How long a stop may take once no dead letters move. Only a disk that takes no writes makes it
/// last this long.
const STOP_TIMEOUT: Duration = Duration::from_secs(20);

pub(super) struct Threads {
    pub shards: Arc<[MailboxSender<ShardInput>]>,
    pub catalog: Sender<CatalogInput>,
    /// Each shard reports once when it is up, and once when it has stopped.
    reports: Receiver<Result<()>>,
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
        for ((id, mailbox), recovered) in (0..).map(ShardId).zip(mailboxes).zip(recovered) {
            let resources = ShardResources {
                mailbox,
                peers: shards.clone(),
                catalog: to_catalog.clone(),
                folder: folder.clone(),
                clock,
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
        (0..settings.shards).try_for_each(|_| reports.recv()?)?;

        let (peers, folder) = (shards.clone(), folder.clone());
        let send = move |shard: ShardId, envelope| {
            peers[shard.index()].send(ShardInput::Envelope(envelope))
        };
        let maintain = move || folder.space().keep_reserve(floor_bytes);
        let run = move || catalog_thread::run(catalog, storage, recorder, &inputs, send, maintain);
        let catalog_thread = thread::Builder::new().name("catalog".into()).spawn(run)?;
        Ok(Self { shards, catalog: to_catalog, reports, stop_has_progressed, catalog_thread })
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

    fn await_stopped_shard(&self) -> Result<Result<()>, RecvTimeoutError> {
        loop {
            let report = self.reports.recv_timeout(STOP_TIMEOUT);
            if report.is_ok() || !self.stop_has_progressed.swap(false, Relaxed) {
                return report;
            }
        }
    }
}

/// The shard is made on its own thread, so that its memory is near its core.
fn run_shard(
    cpu: Option<usize>,
    make: impl FnOnce() -> Shard,
    resources: ShardResources,
    report: impl Fn(Result<()>),
) {
    match executor::new(cpu) {
        Ok(executor) => executor.run(async {
            match EventLoop::new(make(), resources) {
                Ok(event_loop) => {
                    report(Ok(()));
                    event_loop.run().await;
                    report(Ok(()));
                }
                Err(error) => report(Err(error).context("cannot watch sockets")),
            }
        }),
        Err(error) => report(Err(error)),
    }
}
