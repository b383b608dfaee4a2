//! How a node comes to belong to a cluster, before it starts anything else.
//!
//! A node that belongs to none joins the first cluster that it hears of and that has a leader. If every listed node has
//! said that it belongs to none, one of them founds it: the one with data, or else the first by name.

use std::collections::BTreeMap;
use std::io;

use anyhow::{Result, ensure};

use super::local::LocalView;
use super::state::{Membership, State};
use crate::base::encoding::decode;
use crate::base::ids::{Incarnation, NodeId, QueueId, ShardId};
use crate::catalog::definitions::{Definitions, Found};
use crate::catalog::{Defaults, Storage, edit};
use crate::command::cluster::{Process, Status};
use crate::store::Placement;
use crate::topology::roster::{NodeDef, Roster};
use crate::topology::{Change, Entity, NamedBy, QueueDef};

/// What the operator and the machine say of a node.
pub struct Profile {
    pub name: String,
    pub address: String,
    pub cores: u16,
    /// The names of the nodes that a new cluster begins with.
    pub listed: Vec<String>,
    pub copies: usize,
    /// For the ids that the node makes. It is random, except in a simulation.
    pub seed: u64,
}

/// A node's catalog from the opening of its folder until it runs as a [`super::Member`].
pub struct Formation {
    pub(super) profile: Profile,
    pub(super) process: Process,
    pub(super) definitions: Definitions,
    pub(super) membership: Option<Membership>,
    pub(super) random: fastrand::Rng,
    defaults: Defaults,
    has_data: bool,
    /// By name, the nodes that belong to no cluster.
    unattached: BTreeMap<String, (NodeId, Status)>,
    /// A cluster that it has heard of. One without a majority may have to be founded anew, and then
    /// this node's folder must still be empty.
    cluster: Option<u64>,
}

impl Formation {
    pub fn open(
        storage: &mut impl Storage,
        profile: Profile,
        defaults: Defaults,
    ) -> io::Result<Self> {
        let mut definitions = Definitions::of_cluster(profile.cores, defaults.queue_type);
        definitions.set_vhost_defaults(defaults.of_vhosts.clone());
        let found = definitions.load(storage)?;
        definitions.take_changes();
        let membership: Option<Membership> =
            if let Found::Member(bytes) = &found { Some(decode(bytes)?) } else { None };
        let mut random = fastrand::Rng::with_seed(profile.seed);
        let node = membership.as_ref().map_or(NodeId(random.u64(..)), |it| it.node);
        let process = Process { node, incarnation: Incarnation(random.u64(..)) };
        let (has_data, unattached) = (matches!(found, Found::Single), BTreeMap::new());
        Ok(Self {
            profile,
            process,
            definitions,
            membership,
            random,
            defaults,
            has_data,
            unattached,
            cluster: None,
        })
    }

    pub fn process(&self) -> Process {
        self.process
    }

    /// What the node tells the others, again and again.
    pub fn status(&self) -> Status {
        let Profile { name, address, cores, .. } = &self.profile;
        let (name, address, cluster) =
            (name.clone(), address.clone(), self.membership.as_ref().map(|it| it.cluster));
        Status {
            name,
            address,
            cores: *cores,
            cluster,
            has_data: self.has_data,
            ..Status::default()
        }
    }

    pub fn receive(&mut self, from: NodeId, status: Status) {
        match status.cluster {
            Some(cluster) => {
                self.unattached.remove(&status.name);
                self.cluster = status.leader_address.and(Some(cluster)).or(self.cluster);
            }
            None => _ = self.unattached.insert(status.name.clone(), (from, status)),
        }
    }

    /// The listed nodes that have not said that they belong to no cluster.
    pub fn awaited(&self) -> Vec<&str> {
        let others = self.profile.listed.iter().filter(|&name| *name != self.profile.name);
        others.filter(|&name| !self.unattached.contains_key(name)).map(String::as_str).collect()
    }

    /// Joins or founds a cluster if it can. Returns whether the node now belongs to one. After an
    /// error, the folder is as it was.
    pub fn advance(&mut self, storage: &mut impl Storage) -> Result<bool> {
        if self.membership.is_some() {
            return Ok(true);
        }
        let (own, has_data) = (&self.profile.name, self.has_data);
        let with_data =
            self.unattached.iter().find(|(_, (_, status))| status.has_data).map(|(name, _)| name);
        if let Some(other) = with_data {
            ensure!(
                !has_data,
                "this node and {other:?} both have a single broker's data, and only one can bring data into a cluster; start the other with an empty folder"
            );
        }
        let is_founder =
            has_data || with_data.is_none() && self.profile.listed.iter().min() == Some(own);
        let membership = if let Some(cluster) = self.cluster {
            ensure!(
                !has_data,
                "the cluster exists already, and this folder has a single broker's data; keep it, and either found a new cluster from it beside empty nodes, or join with another folder and bring the messages with `leveret move`"
            );
            Membership::joining(self.process.node, cluster)
        } else if is_founder && self.awaited().is_empty() {
            self.found()
        } else {
            return Ok(false);
        };
        let mut writes = self.definitions.take_writes();
        writes.push(membership.to_write());
        storage.commit(&writes)?;
        self.definitions.take_changes();
        (self.membership, self.has_data) = (Some(membership), false);
        Ok(true)
    }

    fn found(&mut self) -> Membership {
        let (own, mut roster) =
            (self.process.node, Roster::new(self.random.u64(1..), self.profile.copies));
        let own_status = (own, self.status());
        self.unattached.insert(self.profile.name.clone(), own_status);
        let listed = self.profile.listed.iter().map(|name| &self.unattached[name]);
        roster.nodes.extend(listed.map(|(node, status)| (*node, NodeDef::from(status))));
        roster.complete_groups(Some(own));
        let founded = roster.replicated_groups().filter(|(_, it)| it.founder() == Some(own));
        let founded = founded.map(|(id, _)| ShardId::of_group(id)).collect();
        let mut placed = Definitions::of_cluster(self.profile.cores, self.defaults.queue_type);
        placed.homes_mut().offer(founded, roster.core_shards(own).collect());
        placed.set_vhost_defaults(self.defaults.of_vhosts.clone());
        placed.raise_next_id(self.definitions.next_id());
        for entity in self.definitions.entities() {
            let entity = match entity {
                Entity::Queue(def) => Entity::Queue(
                    QueueDef { shard: placed.place(&def, NamedBy::Client), ..(*def).clone() }
                        .into(),
                ),
                other => other,
            };
            placed.put(entity);
        }
        if !self.has_data {
            edit::seed(&mut placed, &self.defaults);
        }
        self.definitions = placed;
        Membership::founding(own, &State::new(roster))
    }

    /// What the node's shards and its recovery start from, once it belongs to a cluster.
    pub fn beginning(&self) -> io::Result<(Vec<Change>, impl Fn(QueueId) -> Placement)> {
        let (_, state) = self.membership.as_ref().expect("it belongs to one").applied()?;
        let view = LocalView::new(state.roster, self.process.node, self.profile.cores);
        let topology = view.localise_all(self.definitions.snapshot());
        let placement = move |queue| match self.definitions.topology().queue(queue) {
            Some(def) => view.shard_with_copy(def.shard).map_or(Placement::Deleted, Placement::On),
            None => self.definitions.placement(queue),
        };
        Ok((topology, placement))
    }
}

impl From<&Status> for NodeDef {
    fn from(status: &Status) -> Self {
        let Status { name, address, cores, .. } = status;
        Self { name: name.clone(), address: address.clone(), cores: *cores, ..Self::default() }
    }
}
