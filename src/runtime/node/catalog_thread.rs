//! The thread that runs the catalog of a node in a cluster.

use std::sync::Arc;
use std::thread;

use anyhow::Result;
use crossbeam_channel::{Receiver, Sender};

use super::storing::Job;
use super::{Node, NodeInput, NodeLinks, storing};
use crate::base::ids::ShardId;
use crate::base::memory::Charge;
use crate::base::settings::Settings;
use crate::catalog::Write;
use crate::catalog::cluster::{Driver, Member, Standing};
use crate::command::cluster::{Packet, Process, Route};
use crate::command::{Envelope, Responder};
use crate::runtime::MailboxSender;
use crate::runtime::backup::Cut;
use crate::runtime::catalog_thread::{CatalogInput, Watcher};
use crate::runtime::clock::ClockRecorder;
use crate::runtime::database::Database;
use crate::runtime::event_loop::ShardInput;
use crate::topology::roster::Roster;

struct Io {
    own: Process,
    shards: Arc<[MailboxSender<ShardInput>]>,
    links: NodeLinks,
    commits: Sender<Job>,
    watcher: Option<Watcher>,
}

impl Io {
    /// The thread that commits makes it, so that this one goes on renewing the lease.
    fn cut(&self, responder: Responder<Result<Cut>>) {
        let shards = self.shards.clone();
        let make = move |database: &mut Database| {
            let send = |shard: ShardId, it| shards[shard.index()].send(ShardInput::Envelope(it));
            responder.send(Cut::make(shards.len() as u16, send, database));
        };
        self.commits
            .send(Job::Use(Box::new(make)))
            .expect("the storing thread ends after this one");
    }
}

impl Driver for Io {
    fn send(&mut self, shard: ShardId, envelope: Envelope) {
        self.watcher.iter_mut().for_each(|it| it.observe(shard, &envelope));
        self.shards[shard.index()].send(ShardInput::Envelope(envelope));
    }

    fn send_to_node(&mut self, route: Route, packet: Packet) {
        self.links.send(route, packet);
    }

    fn commit(&mut self, writes: Vec<Write>) {
        self.commits.send(Job::Commit(writes)).expect("the storing thread ends after this one");
    }

    fn follow_roster(&mut self, old: &Roster, new: &Roster) {
        let others = new.nodes.iter().filter(|(node, _)| **node != self.own.node);
        others.for_each(|(_, def)| self.links.0.dial(&def.address));
        for gone in Process::all_serving(old).filter(|it| !it.serves_in(new)) {
            self.links.0.forget(gone.incarnation);
            if gone.node != self.own.node {
                tracing::warn!("node {:?} is gone", old.nodes[&gone.node].name);
            }
        }
        // The first roster is the stored one, whose processes may be long gone.
        for new_one in
            Process::all_serving(new).filter(|it| !it.serves_in(old) && !old.nodes.is_empty())
        {
            tracing::info!("node {:?} serves", new.nodes[&new_one.node].name);
        }
    }
}

pub(in crate::runtime) struct CatalogThread {
    pub node: Node,
    pub database: Database,
    pub recorder: ClockRecorder,
    pub settings: Settings,
    pub shards: Arc<[MailboxSender<ShardInput>]>,
    /// The two ends of its own inputs.
    pub to_self: Sender<CatalogInput>,
    pub inputs: Receiver<CatalogInput>,
}

impl CatalogThread {
    /// Serves until it is told to stop. It calls `report` with each new standing, and has
    /// `maintain` called once a second.
    pub(in crate::runtime) fn run(
        self,
        mut charge: Charge,
        report: impl Fn(Standing),
        maintain: impl Fn() + Send + 'static,
    ) -> Result<()> {
        let Self { node, database, recorder, settings, shards, to_self, inputs } = self;
        let (Node { formation, links, link_events, .. }, clock) = (node, recorder.clock());
        let (commits, jobs) = crossbeam_channel::unbounded();
        let done = move || _ = to_self.send(CatalogInput::Node(NodeInput::Committed));
        let store = move || storing::run(database, recorder, &jobs, done, maintain);
        let storing = thread::Builder::new().name("catalog-disk".into()).spawn(store)?;
        let mut io = Io { own: formation.process(), shards, links, commits, watcher: None };
        let mut member =
            Member::start(formation, settings.definitions_bytes(), clock.now_ms(), &mut io)?;
        member.set_connection_limit(settings.connection_limit);
        link_events.into_iter().for_each(|event| member.note_link(event, &mut io));
        let (mut standing, mut watch, mut is_stopping) = (Standing::default(), None, false);
        while !is_stopping {
            let first = inputs.recv_timeout(clock.until(member.deadline_ms())).ok();
            member.set_time(clock.now_ms());
            for input in first.into_iter().chain(inputs.try_iter().take(inputs.len())) {
                match input {
                    CatalogInput::Commands(commands) => {
                        commands.into_iter().for_each(|it| member.handle(it))
                    }
                    CatalogInput::Watch(responder, wake) => watch = Some((responder, wake)),
                    CatalogInput::Cut { responder, .. } => io.cut(responder),
                    CatalogInput::Stop => is_stopping = true,
                    CatalogInput::Node(NodeInput::Link(event)) => {
                        if standing == Standing::Joining {
                            io.links.dial_leader(&event);
                        }
                        member.note_link(*event, &mut io)
                    }
                    CatalogInput::Node(NodeInput::Committed) => member.finish_commit(&mut io),
                    CatalogInput::Node(NodeInput::Overview(responder)) => {
                        responder.send(member.overview())
                    }
                    CatalogInput::Node(NodeInput::Leave) => member.begin_leaving(),
                }
            }
            if let Some(snapshot) = watch.as_ref().and_then(|_| member.snapshot()) {
                io.watcher =
                    watch.take().map(|(responder, wake)| Watcher::new(snapshot, responder, wake));
            }
            member.turn(&mut io);
            charge.set(member.weight_bytes());
            if standing != *member.standing() {
                standing = member.standing().clone();
                report(standing.clone());
            }
        }
        drop(io);
        storing.join().expect("a panic aborts");
        Ok(())
    }
}
