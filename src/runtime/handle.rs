//! What the admin thread holds of a running broker.

use std::io;
use std::net::SocketAddr;
use std::os::unix::net::UnixListener;
use std::sync::Arc;

use crossbeam_channel::Sender;
use rustix::time::{ClockId, clock_gettime};

use super::catalog_thread::{CatalogInput, Feed};
use super::event_loop::ShardInput;
use super::node::{AdminLink, NodeInput};
use super::suspension::Suspension;
use super::{DataFolder, IoDriver, MailboxSender, control_socket};
use crate::base::ids::{ShardId, Version};
use crate::base::memory::Pool;
use crate::base::settings::Settings;
use crate::command::cluster::Overview;
use crate::command::{AdminRequest, Command, Envelope, Responder, ToCatalog, ToShard};
use crate::session::ApiCall;
use crate::stats::ShardReport;

pub struct Handle {
    pub settings: Settings,
    pub memory: Arc<Pool>,
    /// Each AMQP listener, with RabbitMQ's name for its protocol: `amqp` or `amqp/ssl`.
    pub listeners: Vec<(&'static str, SocketAddr)>,
    pub suspension: Arc<Suspension>,
    /// By shard.
    pub io_drivers: Vec<IoDriver>,
    /// Only a node of a cluster has one.
    pub admin_link: Option<Arc<AdminLink>>,
    pub(super) shards: Arc<[MailboxSender<ShardInput>]>,
    pub(super) catalog: Sender<CatalogInput>,
    pub(super) folder: Arc<DataFolder>,
}

impl Handle {
    pub fn tell_shard(&self, shard: ShardId, command: ToShard) {
        let envelope =
            Envelope::Commands { version: Version(0), commands: vec![Command::Shard(command)] };
        self.shards[shard.index()].send(ShardInput::Envelope(envelope));
    }

    pub fn ask_totals(&self, shard: ShardId, responder: Responder<ShardReport>) {
        // This runs on the shard's thread, so the clock is that thread's.
        let timed = move |report| {
            let busy = clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap_or_default();
            responder.send(ShardReport { busy, ..report });
        };
        self.tell_shard(
            shard,
            ToShard::AdminRequest(AdminRequest::Totals(Responder(Arc::new(timed)))),
        );
    }

    /// Once the catalog has stopped, commands are dropped, and their responders with them.
    pub fn tell_catalog(&self, command: ToCatalog) {
        _ = self.catalog.send(CatalogInput::Commands(vec![command]));
    }

    /// `wake` is called whenever the feed has grown so much that it should be read.
    pub fn watch(&self, responder: Responder<Feed>, wake: Responder<()>) {
        _ = self.catalog.send(CatalogInput::Watch(responder, wake));
    }

    /// Only for a node of a cluster.
    pub fn ask_overview(&self, responder: Responder<Overview>) {
        _ = self.catalog.send(CatalogInput::Node(NodeInput::Overview(responder)));
    }

    pub fn call_api(&self, call: ApiCall) {
        self.shards[call.addr.shard.index()].send(ShardInput::Api(call));
    }

    pub fn listen_to_owner(&self) -> io::Result<UnixListener> {
        self.folder.space().with_reserve(|| control_socket::listen(self.folder.root()))
    }

    pub fn free_disk_bytes(&self) -> u64 {
        self.folder.free_bytes()
    }
}
