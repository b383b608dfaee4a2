//! Threads, executors, sockets and files: everything that drives the shards and the catalog in the
//! real broker. The simulator replaces this whole module.

mod backstop;
pub mod backup;
mod catalog_thread;
mod clock;
pub mod control_socket;
mod data_folder;
mod database;
mod disk;
mod disk_space;
mod event_loop;
mod executor;
mod file_io;
mod file_threads;
mod files;
mod folder_lock;
mod handle;
mod handshakes;
mod heap;
pub mod host;
mod journal_writer;
pub mod links;
mod listener;
pub mod log;
mod mailbox;
mod node;
mod open_files;
mod poller;
pub mod proxy_header;
mod socket;
mod sockets;
mod spin;
mod stop_signal;
mod suspension;
mod threads;
mod upgrade;
mod wakeups;
mod yields;

use std::net::{SocketAddr, TcpListener};
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};
use sd_notify::NotifyState;

use self::catalog_thread::CatalogInput;
pub use self::catalog_thread::Feed;
pub use self::data_folder::DataFolder;
pub use self::executor::IoDriver;
pub use self::handle::Handle;
use self::handshakes::ListenerOptions;
pub use self::listener::{Address, bind};
pub use self::mailbox::{Mailbox, MailboxSender, mailbox};
pub use self::node::{AdminLink, ClusterOptions, has_served};
use self::node::{NodeInput, StandingWatch};
use self::stop_signal::StopSignal;
use self::suspension::Suspension;
use self::threads::{Joining, Threads};
use crate::base::memory::Pool;
use crate::base::settings::Settings;
use crate::catalog::Defaults;
use crate::tls::Acceptor;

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
    pub cluster: Option<ClusterOptions>,
}

/// An AMQP listener that has its address, and does not accept yet.
struct BoundListener {
    /// The protocol's name in the log.
    label: &'static str,
    /// The protocol's name in RabbitMQ's HTTP API.
    protocol: &'static str,
    address: SocketAddr,
    socket: TcpListener,
    options: ListenerOptions,
}

/// Runs the broker until SIGTERM or SIGINT. `prepare` runs before the first client is accepted.
pub fn serve(options: Options, prepare: impl FnOnce(Handle) -> Result<()>) -> Result<()> {
    let Options {
        listen,
        tls_listen,
        tls,
        proxy_protocol,
        data_dir,
        cpus,
        mut settings,
        defaults,
        cluster,
    } = options;
    host::abort_on_panic();
    host::raise_limits();
    heap::return_free_pages_promptly(settings.memory_limit_bytes);
    let mut signal = StopSignal::register()?;
    let bind_all = || bind_listeners(&listen, &tls_listen, tls.as_ref(), proxy_protocol);
    // A node that does not serve yet refuses connections, so that clients go to another.
    let listeners = Some(bind_all()?).filter(|_| cluster.is_none());

    upgrade::rehearse(&data_dir, &settings)?;
    let folder = Arc::new(DataFolder::open(&data_dir)?);
    let _presence = control_socket::Presence::announce(folder.root());
    settings.disk_floor_bytes = settings.disk_floor_bytes.min(folder.space().capacity_bytes()? / 4);
    let memory = Pool::of(&settings);
    if cluster.is_some() {
        node::restore_name();
        if folder.has_left_cluster() {
            let threads = Threads::start(&folder, &settings, &memory, defaults, &cpus, None)?;
            return end_old_cluster(threads, &folder, &mut signal);
        }
    }
    let (mut watch, report) = cluster.as_ref().map(|_| StandingWatch::new(&signal)).unzip();
    let mut is_signalled = || signal.has_come();
    let joining = cluster.zip(report).map(|(options, report)| Joining {
        options,
        must_stop: &mut is_signalled,
        report: Box::new(report),
    });
    let threads = Threads::start(&folder, &settings, &memory, defaults, &cpus, joining)?;
    tracing::info!("leveret {} keeps its data in {:?}", env!("CARGO_PKG_VERSION"), data_dir);
    let place = if cpus.is_empty() { "any CPU".into() } else { format!("CPUs {cpus:?}") };
    tracing::info!(
        "using {} cores on {place} and at most {} MiB",
        settings.shards,
        settings.memory_limit_bytes >> 20
    );
    if watch.as_mut().is_some_and(|it| !it.await_serving(&mut signal)) {
        return stop(threads, watch, &folder, &mut signal, false);
    }
    let listeners = listeners.map_or_else(bind_all, Ok)?;
    let round_robin = listener::RoundRobin::new(threads.shards.clone(), settings.connections_max());
    let suspension = Arc::new(Suspension::of(listeners.iter().map(|it| &it.socket))?);
    prepare(Handle {
        suspension: suspension.clone(),
        settings,
        memory,
        listeners: listeners.iter().map(|it| (it.protocol, it.address)).collect(),
        io_drivers: threads.io_drivers.clone(),
        admin_link: threads.admin_link.clone(),
        shards: threads.shards.clone(),
        catalog: threads.catalog.clone(),
        folder: folder.clone(),
    })?;
    for BoundListener { label, address, socket, options, .. } in listeners {
        listener::start(socket, options, round_robin.clone(), suspension.subscribe())?;
        tracing::info!("listening for {label} on {address}");
    }
    tracing::info!(target: log::ALWAYS, "Server startup complete");
    host::notify(NotifyState::Ready);

    signal.wait(|| match tls.as_ref().map(|tls| tls.reload()) {
        Some(Ok(())) => tracing::info!("reloaded the TLS files"),
        Some(Err(error)) => tracing::error!("keeping the old TLS files: {error:#}"),
        None => tracing::info!("SIGHUP reloads only TLS files, and there are none"),
    });
    stop(threads, watch, &folder, &mut signal, true)
}

/// Only a single broker takes in what an old cluster's logs have. They end with its first
/// checkpoints, and the process then starts again as a node.
fn end_old_cluster(threads: Threads, folder: &DataFolder, signal: &mut StopSignal) -> Result<()> {
    tracing::info!("taking in the logs of the cluster that this folder has left");
    while folder.has_earlier_journals()? {
        if signal.has_come() {
            return threads.stop();
        }
        std::thread::sleep(std::time::Duration::from_millis(20));
    }
    threads.stop()?;
    folder.set_left_cluster(false)?;
    if signal.has_come() { Ok(()) } else { Err(node::start_again(false)) }
}

/// A node that the cluster has dropped then starts again.
fn stop(
    threads: Threads,
    watch: Option<StandingWatch>,
    folder: &DataFolder,
    signal: &mut StopSignal,
    has_served: bool,
) -> Result<()> {
    if watch.is_some() {
        _ = threads.catalog.send(CatalogInput::Node(NodeInput::Leave));
    }
    match watch.map_or(Ok(None), |it| it.rejoining(signal)) {
        Ok(Some(rejoining)) => {
            threads.stop().unwrap_or_else(|error| tracing::warn!("{error:#}"));
            if rejoining == node::Rejoining::Empty {
                folder.set_all_aside().context("cannot move the outdated files aside")?;
            }
            if signal.has_come() { Ok(()) } else { Err(node::start_again(has_served)) }
        }
        refusal => {
            tracing::info!("stopping");
            host::notify(NotifyState::Stopping);
            threads.stop().and(refusal.map(drop))
        }
    }
}

fn bind_listeners(
    listen: &[Address],
    tls_listen: &[Address],
    tls: Option<&Arc<Acceptor>>,
    proxy_protocol: bool,
) -> Result<Vec<BoundListener>> {
    let mut listeners = Vec::new();
    for (label, protocol, addresses, tls) in
        [("AMQP", "amqp", listen, None), ("AMQPS", "amqp/ssl", tls_listen, tls.cloned())]
    {
        let options = ListenerOptions { has_proxy_header: proxy_protocol, tls };
        for socket in bind(label, addresses)? {
            let (address, options) = (socket.local_addr()?, options.clone());
            listeners.push(BoundListener { label, protocol, address, socket, options });
        }
    }

    Ok(listeners)
}
