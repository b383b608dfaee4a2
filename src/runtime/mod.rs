//! Threads, executors, sockets and files: all that drives the shards and the catalog for real.

mod catalog_thread;
mod clock;
mod crew;
mod data_folder;
mod disk;
mod disk_space;
mod event_loop;
mod executor;
mod files;
mod folder_lock;
mod handle;
mod heap;
pub mod host;
mod inputs;
mod listener;
mod lobby;
pub mod log;
mod mailbox;
mod open_files;
mod patience;
pub mod proxy_header;
mod ready;
mod socket;
mod sockets;

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use sd_notify::NotifyState;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use self::crew::Crew;
pub use self::data_folder::DataFolder;
pub use self::handle::{Feed, Handle};
pub use self::listener::{Address, bind};
use self::lobby::Formalities;
pub use self::mailbox::{Mailbox, MailboxSender, mailbox};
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
    settings.disk_floor_bytes = settings.disk_floor_bytes.min(folder.space().capacity_bytes()? / 4);
    let crew = Crew::start(&folder, &settings, defaults, &cpus)?;
    tracing::info!("leveret {} keeps its data in {:?}", env!("CARGO_PKG_VERSION"), data_dir);
    let place = if cpus.is_empty() { "any CPU".into() } else { format!("CPUs {cpus:?}") };
    tracing::info!(
        "using {} cores on {place} and at most {} MiB",
        settings.shards,
        settings.memory_limit_bytes >> 20
    );
    let dealer = listener::Dealer::new(crew.shards.clone(), settings.connections_max());
    prepare(Handle {
        settings,
        listeners: listeners.iter().map(|(_, named, ..)| *named).collect(),
        shards: crew.shards.clone(),
        catalog: crew.catalog.clone(),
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
    crew.stop()
}
