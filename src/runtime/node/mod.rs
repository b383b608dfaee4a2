//! What a node of a cluster runs beside its shards: its links, and its copy of the catalog.

mod admin_link;
mod catalog_thread;
mod standing;
mod storing;

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use crossbeam_channel::{Receiver, Sender};
use tokio::sync::mpsc;

pub use self::admin_link::AdminLink;
pub(super) use self::catalog_thread::CatalogThread;
pub use self::standing::has_served;
pub(super) use self::standing::{Rejoining, StandingWatch, restore_name, start_again};
use super::catalog_thread::CatalogInput;
use super::database::Database;
use super::event_loop::ShardInput;
use super::links::{Channel, Event, Identity, Links};
use super::{Address, MailboxSender, host};
use crate::base::ids::NodeId;
use crate::base::limits::{MIB, PEER_PACKETS_MAX};
use crate::catalog::Defaults;
use crate::catalog::cluster::{Formation, Profile, STATUS_MS};
use crate::command::cluster::{CatalogPacket, LinkEvent, News, Overview, Packet, Process, Route};
use crate::command::{Envelope, Responder};

/// Above the largest message and the most definitions.
const PACKET_MAX_BYTES: usize = 2047 * MIB;
/// How often a node that waits for others says so.
const WAIT_NOTICE_INTERVAL: Duration = Duration::from_secs(5);

pub struct ClusterOptions {
    /// This node's name.
    pub name: String,
    /// The name and `HOST:PORT` of each node, this one too.
    pub peers: Vec<(String, String)>,
    pub listen: Address,
    pub key: Vec<u8>,
    /// How many copies a durable queue has.
    pub copies: usize,
}

pub(super) enum NodeInput {
    Link(Box<LinkEvent>),
    Committed,
    Overview(Responder<Overview>),
    /// The node has begun to stop.
    Leave,
}

#[derive(Clone)]
pub(super) struct NodeLinks(Arc<Links<Packet>>);

impl NodeLinks {
    /// A new node's list may have just one of the others.
    fn dial_leader(&self, event: &LinkEvent) {
        if let LinkEvent::Received(_, CatalogPacket::Status(status)) = event {
            status.leader_address.iter().for_each(|address| self.0.dial(address));
        }
    }

    pub(super) fn send(&self, route: Route, packet: Packet) {
        match route {
            Route::Control(node) => self.0.send(node, Channel::Control, packet),
            Route::Bulk(node) => self.0.send(node, Channel::Bulk, packet),
            Route::Reliable(to) => self.0.send_reliably(to.node, to.incarnation, packet),
        }
    }
}

/// A node that belongs to a cluster, and whose catalog does not run yet.
pub(super) struct Node {
    pub formation: Formation,
    pub links: NodeLinks,
    pub admin_link: Arc<AdminLink>,
    /// Which links have come and gone so far.
    link_events: Vec<LinkEvent>,
}

impl Node {
    /// Opens the links, and waits until the node belongs to a cluster or `must_stop`.
    pub(super) fn form(
        options: ClusterOptions,
        database: &mut Database,
        defaults: Defaults,
        shards: Arc<[MailboxSender<ShardInput>]>,
        (to_catalog, inputs): (Sender<CatalogInput>, &Receiver<CatalogInput>),
        must_stop: &mut dyn FnMut() -> bool,
    ) -> Result<Self> {
        let ClusterOptions { name, peers, listen, key, copies } = options;
        let (_, address) =
            peers.iter().find(|it| it.0 == name).cloned().context("the list lacks this node")?;
        let (listed, seed) =
            (peers.iter().map(|it| it.0.clone()).collect(), u64::from_le_bytes(host::random()?));
        let profile = Profile {
            name: name.clone(),
            address: address.clone(),
            cores: shards.len() as u16,
            listed,
            copies,
            seed,
        };
        let formation =
            Formation::open(database, profile, defaults).context("cannot load the catalog")?;
        let Process { node, incarnation } = formation.process();
        let listener =
            super::bind("the cluster", &[listen])?.pop().context("the cluster has no address")?;
        tracing::info!("listening for the cluster on {} as {name:?}", listener.local_addr()?);
        if peers.len() == 2 {
            tracing::warn!(
                "a cluster of two nodes tolerates no failure: it stops when either does"
            );
        }
        let (to_admin, for_admin) = mpsc::channel(PEER_PACKETS_MAX);
        let deliver = move |event| deliver(event, &shards, &to_catalog, &to_admin);
        let own = Identity { name, address: address.clone(), node, incarnation };
        let links = Links::start(own, listener, &key, PACKET_MAX_BYTES, deliver)?;
        peers.iter().filter(|it| it.1 != address).for_each(|(_, address)| links.dial(address));
        let links = NodeLinks(links);
        let admin_link = AdminLink::new(links.clone(), for_admin).into();
        let mut node = Self { formation, links, admin_link, link_events: Vec::new() };
        node.await_cluster(database, inputs, must_stop)?;
        Ok(node)
    }

    fn await_cluster(
        &mut self,
        database: &mut Database,
        inputs: &Receiver<CatalogInput>,
        must_stop: &mut dyn FnMut() -> bool,
    ) -> Result<()> {
        let (mut status_at, mut notice_at) =
            (Instant::now(), Instant::now() + WAIT_NOTICE_INTERVAL);
        while !self.formation.advance(database)? {
            ensure!(!must_stop(), "stopped before the cluster was formed");
            match inputs.recv_deadline(status_at) {
                Ok(CatalogInput::Node(NodeInput::Link(event))) => self.note_link(*event)?,
                _ => {
                    status_at = Instant::now() + Duration::from_millis(STATUS_MS);
                    self.send_status();
                }
            }
            if Instant::now() >= notice_at {
                notice_at += WAIT_NOTICE_INTERVAL;
                tracing::info!(
                    "waiting for a cluster that has a majority, or for every listed node to found one; silent or without a majority: {:?}",
                    self.formation.awaited()
                );
            }
        }
        Ok(())
    }

    fn note_link(&mut self, event: LinkEvent) -> Result<()> {
        self.links.dial_leader(&event);
        match event {
            LinkEvent::Received(from, CatalogPacket::Status(status)) => {
                self.formation.receive(from.node, *status);
            }
            LinkEvent::Received(_, CatalogPacket::Refusal { reason, .. }) => {
                bail!(refusal(&reason))
            }
            LinkEvent::Received(..) => {}
            event => {
                self.link_events.push(event);
                self.send_status();
            }
        }
        Ok(())
    }

    fn send_status(&self) {
        for event in &self.link_events {
            if let LinkEvent::Up(to) = event {
                let status = CatalogPacket::Status(self.formation.status().into());
                self.links.send(Route::Control(to.node), Packet::Catalog(status));
            }
        }
    }
}

fn refusal(reason: &str) -> String {
    format!("the cluster refuses this node: {reason}")
}

/// Runs on the links' threads. A shard's packets go straight to it.
fn deliver(
    event: Event<Packet>,
    shards: &[MailboxSender<ShardInput>],
    catalog: &Sender<CatalogInput>,
    admin: &mpsc::Sender<(NodeId, Bytes)>,
) {
    let event = match event {
        Event::Up(Identity { node, incarnation, .. }) => {
            LinkEvent::Up(Process { node, incarnation })
        }
        Event::Down { node, incarnation, is_dead } => {
            LinkEvent::Down { process: Process { node, incarnation }, is_dead }
        }
        Event::Received { node, incarnation, message: Packet::Catalog(packet) } => {
            LinkEvent::Received(Process { node, incarnation }, packet)
        }
        Event::Received { node, message: Packet::Admin(packet), .. } => {
            return drop(admin.try_send((node, packet)));
        }
        Event::Received { node, incarnation, message } => {
            let shard = message.shard_among(shards.len() as u16).expect("it is not the catalog's");
            let news = News::Received(Process { node, incarnation }, message);
            return shards[shard.index()]
                .send(ShardInput::Envelope(Envelope::Cluster(news.into())));
        }
    };
    _ = catalog.send(CatalogInput::Node(NodeInput::Link(event.into())));
}
