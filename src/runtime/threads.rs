//! The threads of the shards and the catalog, from recovery to a clean stop.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use crossbeam_channel::{Receiver, RecvTimeoutError, Sender};

use super::backstop::ResidentMeter;
use super::catalog_thread::{self, CatalogInput};
use super::clock::ClockRecorder;
use super::database::Database;
use super::event_loop::{EventLoop, ShardInput, ShardResources};
use super::executor::{Executor, IoDriver};
use super::node::{AdminLink, CatalogThread, ClusterOptions, Node};
use super::{DataFolder, MailboxSender, host, mailbox};
use crate::base::ids::{QueueId, ShardId, Version};
use crate::base::memory::{Account, Pool, Use};
use crate::base::settings::Settings;
use crate::catalog::cluster::Standing;
use crate::catalog::{Catalog, Defaults};
use crate::command::{Command, Envelope, ToShard};
use crate::shard::{Shard, Start};
use crate::store::{self, Placement, Recovered};
use crate::topology::{Change, Entity, UserDef};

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

/// What makes the broker a node of a cluster.
pub(super) struct Joining<'a> {
    pub options: ClusterOptions,
    /// Asked while the node waits for the others.
    pub must_stop: &'a mut dyn FnMut() -> bool,
    pub report: StandingReport,
}

type StandingReport = Box<dyn Fn(Standing) + Send>;

/// Who decides on the topology.
enum Authority {
    Single(Box<Catalog>),
    Member(Box<Node>, StandingReport),
}

pub(super) struct Threads {
    pub shards: Arc<[MailboxSender<ShardInput>]>,
    pub catalog: Sender<CatalogInput>,
    /// By shard.
    pub io_drivers: Vec<IoDriver>,
    pub admin_link: Option<Arc<AdminLink>>,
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
        cluster: Option<Joining>,
    ) -> Result<Self> {
        let floor_bytes = settings.disk_floor_bytes;
        let (mut storage, defaults) =
            (folder.catalog()?, Defaults { salt: host::random()?, ..defaults });
        let (to_catalog, inputs) = crossbeam_channel::unbounded();
        let (senders, mailboxes): (Vec<_>, Vec<_>) =
            (0..settings.shards).map(|_| mailbox()).collect::<Result<_, _>>()?;
        let shards = Arc::<[_]>::from(senders);
        let (authority, topology, recovered) = match cluster {
            Some(Joining { options, must_stop, report }) => {
                let channel = (to_catalog.clone(), &inputs);
                let node = Node::form(
                    options,
                    &mut storage,
                    defaults,
                    shards.clone(),
                    channel,
                    must_stop,
                )?;
                let (topology, placement) = node.formation.beginning()?;
                let recovered = recover(folder, settings, placement)?;
                (Authority::Member(node.into(), report), topology, recovered)
            }
            None => {
                let (catalog, topology) = open_catalog(folder, &mut storage, settings, &defaults)?;
                let mut recovered = recover(folder, settings, |queue| catalog.placement(queue))?;
                Recovered::end_groups(&mut recovered);
                (Authority::Single(catalog.into()), topology, recovered)
            }
        };
        let is_guest = |it: &Change| matches!(it, Change::Add(Entity::User(def)) if *def.name == *UserDef::GUEST.as_bytes());
        if settings.admits_remote_guest && topology.iter().any(is_guest) {
            tracing::warn!(
                "guest may log in from other machines, and is the first name that anybody tries"
            );
        }
        folder.space().keep_reserve(floor_bytes);

        let node = if let Authority::Member(node, _) = &authority { Some(node) } else { None };
        let (topology, process) = (Arc::new(topology), node.map(|it| it.formation.process()));
        let admin_link = node.map(|it| it.admin_link.clone());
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
                links: node.map(|it| it.links.clone()),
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
                let mut shard =
                    Shard::new(Start { id, settings, memory, topology, recovered, seed, now_ms });
                process
                    .into_iter()
                    .for_each(|process| shard.join_cluster(process, fastrand::u64(..)));
                shard
            };
            let (cpu, report) = (cpus.iter().copied().cycle().nth(id.index()), report.clone());
            let run = move || run_shard(cpu, make, resources, |outcome| _ = report.send(outcome));
            thread::Builder::new().name(format!("shard-{}", id.0)).spawn(run)?;
        }
        drop(topology);
        let io_drivers = await_start(&reports, shards.len())?;

        let (peers, folder, to_self) = (shards.clone(), folder.clone(), to_catalog.clone());
        let maintain = move || folder.space().keep_reserve(floor_bytes);
        let (memory, settings) = (memory.clone(), settings.clone());
        let run = move || {
            let charge = Account::new(memory).charge(Use::Definitions);
            match authority {
                Authority::Single(catalog) => {
                    let send = |shard: ShardId, envelope| {
                        peers[shard.index()].send(ShardInput::Envelope(envelope))
                    };
                    catalog_thread::run(
                        *catalog, storage, recorder, charge, &inputs, send, maintain,
                    )
                }
                Authority::Member(node, report) => {
                    let thread = CatalogThread {
                        node: *node,
                        database: storage,
                        recorder,
                        settings,
                        shards: peers,
                        to_self,
                        inputs,
                    };
                    if let Err(error) = thread.run(charge, &report, maintain) {
                        panic!("cannot run the catalog: {error:#}");
                    }
                }
            }
        };
        let catalog_thread = thread::Builder::new().name("catalog".into()).spawn(run)?;
        Ok(Self {
            shards,
            catalog: to_catalog,
            io_drivers,
            admin_link,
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

fn open_catalog(
    folder: &DataFolder,
    storage: &mut Database,
    settings: &Settings,
    defaults: &Defaults,
) -> Result<(Catalog, Vec<Change>)> {
    let path = folder.root().display();
    let (mut catalog, topology) = Catalog::open(storage, settings.shards, defaults)
        .with_context(|| format!("cannot load the catalog in {path}"))?;
    ensure!(
        !catalog.is_member(),
        "{path} belongs to a node of a cluster; start it with --cluster, or see `leveret leave-cluster --help`"
    );
    catalog.set_memory_limit(settings.definitions_bytes());
    catalog.set_connection_limit(settings.connection_limit);
    Ok((catalog, topology))
}

fn recover(
    mut folder: &DataFolder,
    settings: &Settings,
    placement: impl Fn(QueueId) -> Placement,
) -> Result<Vec<Recovered>> {
    let path = folder.root().display();
    store::recover(&mut folder, settings, placement).with_context(|| {
        format!("cannot recover {path}; `leveret check --data-dir {path}` says more")
    })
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
