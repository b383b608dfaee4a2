//! What the admin thread holds of a running broker.

use std::io;
use std::net::SocketAddr;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use crossbeam_channel::{Receiver, Sender};
use rustix::time::{ClockId, clock_gettime};

use super::catalog_thread::Order;
use super::event_loop::Envelope;
use super::{DataFolder, Postbox};
use crate::config::Settings;
use crate::ids::{Name, ShardId, Version};
use crate::letter::{Inquiry, Letter, Mail, Slip, ToCatalog, ToShard};
use crate::stats::ShardReport;
use crate::topology::Change;

/// The topology's changes, from nothing on. Each batch is here before any shard has it.
pub type Feed = Receiver<Arc<[Change]>>;

pub struct Handle {
    pub settings: Settings,
    /// Each AMQP listener, with RabbitMQ's name for its protocol: `amqp` or `amqp/ssl`.
    pub listeners: Vec<(&'static str, SocketAddr)>,
    pub(super) shards: Arc<[Postbox<Envelope>]>,
    pub(super) catalog: Sender<Order>,
    pub(super) folder: Arc<DataFolder>,
}

impl Handle {
    pub fn tell_shard(&self, shard: ShardId, letter: ToShard) {
        let mail = Mail::Letters { version: Version(0), letters: vec![Letter::Shard(letter)] };
        self.shards[shard.index()].send(Envelope::Mail(mail));
    }

    pub fn ask_totals(&self, shard: ShardId, slip: Slip<ShardReport>) {
        // This runs on the shard's thread, so the clock is that thread's.
        let timed = move |report| {
            let busy = clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap_or_default();
            slip.send(ShardReport { busy, ..report });
        };
        self.tell_shard(shard, ToShard::Inquiry(Inquiry::Totals(Slip(Arc::new(timed)))));
    }

    /// Once the catalog has stopped, letters are dropped, and their slips with them.
    pub fn tell_catalog(&self, letter: ToCatalog) {
        _ = self.catalog.send(Order::Handle(vec![letter]));
    }

    pub fn watch(&self, slip: Slip<Feed>) {
        _ = self.catalog.send(Order::Watch(slip));
    }

    /// An AMQP connection that is open already, for a user whom the caller has logged in.
    pub fn connect(&self, shard: ShardId, user: Name, vhost: Name) -> io::Result<UnixStream> {
        let (ours, theirs) = UnixStream::pair()?;
        ours.set_nonblocking(true)?;
        theirs.set_nonblocking(true)?;
        self.shards[shard.index()].send(Envelope::Inside { socket: theirs.into(), user, vhost });
        Ok(ours)
    }

    pub fn free_disk_bytes(&self) -> u64 {
        self.folder.free_bytes()
    }
}
