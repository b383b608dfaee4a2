//! Threads, executors, sockets and files: all that drives the shards and the catalog for real.

mod catalog_thread;
mod clock;
mod data_folder;
mod disk;
mod event_loop;
mod executor;
mod handle;
mod heap;
pub mod host;
mod inputs;
mod listener;
mod lobby;
pub mod log;
mod mailbox;
mod patience;
mod proxy_header;
mod ready;
mod socket;
mod sockets;

use std::path::PathBuf;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use sd_notify::NotifyState;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use self::clock::Clock;
pub use self::data_folder::DataFolder;
use self::event_loop::{Envelope, EventLoop, Wiring};
pub use self::handle::{Feed, Handle};
pub use self::listener::{Address, bind};
use self::lobby::Formalities;
pub use self::mailbox::{Mailbox, Postbox, mailbox};
use crate::catalog::{Catalog, Defaults};
use crate::config::Settings;
use crate::ids::{ShardId, Version};
use crate::letter::{Letter, Mail, ToShard};
use crate::shard::{Shard, Start};
use crate::store;
use crate::tls::Acceptor;
use crate::topology::UserDef;

/// How long a stop may take. Only a disk that takes no writes makes it last this long.
const STOP_TIMEOUT: Duration = Duration::from_secs(20);

pub struct Options {
    pub listen: Vec<Address>,
    /// Empty unless there is `tls`.
    pub tls_listen: Vec<Address>,
    pub tls: Option<Arc<Acceptor>>,
    pub proxy_protocol: bool,
    pub data_dir: PathBuf,
    /// Shards are pinned to these in turn. With none, the kernel places them.
    pub cpus: Vec<usize>,
    pub settings: Settings,
    pub defaults: Defaults,
}

/// Runs the broker until SIGTERM or SIGINT. `prepare` runs before the first client is accepted.
pub fn serve(options: Options, prepare: impl FnOnce(Handle) -> Result<()>) -> Result<()> {
    let Options { listen, tls_listen, tls, proxy_protocol, data_dir, cpus, mut settings, defaults } =
        options;
    host::abort_on_panic();
    host::raise_limits();
    heap::return_free_pages_promptly();
    let mut signals = Signals::new([SIGTERM, SIGINT, SIGHUP])?;
    let mut listeners = Vec::new();
    for (what, protocol, addresses, tls) in
        [("AMQP", "amqp", listen, None), ("AMQPS", "amqp/ssl", tls_listen, tls.clone())]
    {
        let formalities = Formalities { has_proxy_header: proxy_protocol, tls };
        for listener in bind(what, &addresses)? {
            listeners.push((
                what,
                (protocol, listener.local_addr()?),
                listener,
                formalities.clone(),
            ));
        }
    }

    let folder = Arc::new(DataFolder::open(&data_dir)?);
    settings.disk_floor_bytes = settings.disk_floor_bytes.min(folder.capacity_bytes()? / 4);
    let shards = settings.shards;
    let mut storage = folder.catalog()?;
    let (mut catalog, topology) =
        Catalog::open(&mut storage, shards, &Defaults { salt: host::random()?, ..defaults })
            .with_context(|| format!("cannot load the catalog in {}", data_dir.display()))?;
    catalog.set_weight_max(settings.definitions_bytes());
    if settings.admits_remote_guest && catalog.has_user(UserDef::GUEST.as_bytes()) {
        tracing::warn!(
            "guest may log in from other machines, and is the first name that anybody tries"
        );
    }
    let recovered = store::recover(&mut &*folder, shards, |queue| catalog.fate(queue))
        .with_context(|| {
            format!(
                "cannot recover {0}; `leveret check --data-dir {0}` says more",
                data_dir.display()
            )
        })?;
    folder.keep_reserve(settings.disk_floor_bytes);

    let (to_catalog, catalog_letters) = crossbeam_channel::unbounded();
    let (postboxes, mailboxes): (Vec<_>, Vec<_>) =
        (0..shards).map(|_| mailbox()).collect::<Result<_, _>>()?;
    let postboxes: Arc<[_]> = postboxes.into();
    let (topology, clock) = (Arc::new(topology), Clock::start());
    let (report, reports) = crossbeam_channel::unbounded();
    for ((index, mailbox), recovered) in mailboxes.into_iter().enumerate().zip(recovered) {
        let (id, seed) = (ShardId(index as u16), host::random()?);
        let cpu = cpus.iter().copied().cycle().nth(index);
        let wiring = Wiring {
            mailbox,
            peers: postboxes.clone(),
            catalog: to_catalog.clone(),
            folder: folder.clone(),
            clock,
            busy_poll: settings.busy_poll,
        };
        let (settings, topology, report) = (settings.clone(), topology.clone(), report.clone());
        thread::Builder::new().name(format!("shard-{index}")).spawn(move || {
            // The main thread hears once when the shard is up, and once when it has stopped.
            let report = |outcome| _ = report.send(outcome);
            let executor = match executor::new(cpu) {
                Ok(executor) => executor,
                Err(error) => return report(Err(error)),
            };
            let shard = Shard::new(Start {
                id,
                settings,
                topology: &topology,
                recovered,
                seed,
                now_ms: clock.now_ms(),
            });
            drop(topology);
            report(Ok(()));
            executor.run(async { report(EventLoop::run(shard, wiring).await) });
        })?;
    }
    drop(topology);
    (0..shards).try_for_each(|_| reports.recv()?)?;

    let (peers, catalog_folder, floor_bytes) =
        (postboxes.clone(), folder.clone(), settings.disk_floor_bytes);
    let catalog_thread = thread::Builder::new().name("catalog".into()).spawn(move || {
        catalog_thread::run(catalog, storage, &catalog_letters, &peers, || {
            catalog_folder.keep_reserve(floor_bytes)
        });
    })?;
    tracing::info!("leveret {} keeps its data in {:?}", env!("CARGO_PKG_VERSION"), data_dir);
    let place = if cpus.is_empty() { "any CPU".into() } else { format!("CPUs {cpus:?}") };
    tracing::info!(
        "using {shards} cores on {place} and at most {} MiB",
        settings.memory_limit_bytes >> 20
    );
    let dealer = listener::Dealer::new(postboxes.clone(), settings.connections_max());
    prepare(Handle {
        settings,
        listeners: listeners.iter().map(|(_, named, ..)| *named).collect(),
        shards: postboxes.clone(),
        catalog: to_catalog.clone(),
        folder,
    })?;
    for (what, (_, address), listener, formalities) in listeners {
        listener::start(listener, formalities, dealer.clone())?;
        tracing::info!("listening for {what} on {address}");
    }
    tracing::info!("Server startup complete");
    host::notify(NotifyState::Ready);

    for _ in signals.forever().take_while(|&signal| signal == SIGHUP) {
        match tls.as_ref().map(|tls| tls.reload()) {
            Some(Ok(())) => tracing::info!("reloaded the TLS files"),
            Some(Err(error)) => tracing::error!("keeping the old TLS files: {error:#}"),
            None => tracing::info!("SIGHUP reloads only TLS files, and there are none"),
        }
    }
    tracing::info!("stopping");
    host::notify(NotifyState::Stopping);
    let stop = Mail::Letters { version: Version(0), letters: vec![Letter::Shard(ToShard::Stop)] };
    postboxes[0].send(Envelope::Mail(stop));
    for _ in 0..shards {
        let Ok(outcome) = reports.recv_timeout(STOP_TIMEOUT) else {
            bail!(
                "the journals could not be closed; the next start recovers them as after a crash"
            );
        };
        outcome?;
    }
    _ = to_catalog.send(catalog_thread::Order::Stop);
    catalog_thread.join().expect("a panic aborts");
    Ok(())
}
