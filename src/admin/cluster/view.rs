//! Which nodes run, and where each queue is, as this node sees it at one moment.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::base::ids::{GroupId, Incarnation, NodeId, ShardId};
use crate::command::cluster::{GroupStatus, Overview};
use crate::raft::Reign;
use crate::topology::Copies;
use crate::topology::roster::{Duty, GroupDef, Roster};

pub(in crate::admin) struct Node {
    pub id: NodeId,
    /// Such as `rabbit@mq1`.
    pub name: String,
    /// Set if it serves, and this node hears from it.
    pub running: Option<Incarnation>,
    pub duty: Duty,
}

/// Where the queues of one group are, or the catalog.
#[derive(Default)]
pub(in crate::admin) struct Placement {
    /// The node that runs the queues now.
    pub leader: Option<NodeId>,
    /// `None` for queues with one copy, and while no node leads.
    pub reign: Option<Reign>,
    /// The nodes that have a copy or are getting one. The first leads if it can.
    pub members: Vec<NodeId>,
    pub voters: Vec<NodeId>,
    /// The voters that run and are up to date.
    pub online: Vec<NodeId>,
    pub is_replicated: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::admin) enum Health {
    Sound,
    LacksCopy,
    LacksLeader,
}

impl Placement {
    fn one_copy(node: NodeId, is_running: bool) -> Self {
        let leader = is_running.then_some(node);
        let (members, voters, online) = (vec![node], vec![node], Vec::from_iter(leader));
        Self { leader, members, voters, online, ..Self::default() }
    }

    /// `led` is what its leader says, if a running node leads it.
    fn replicated(
        copies: &Copies,
        led: Option<(NodeId, &GroupStatus)>,
        is_running: impl Fn(&NodeId) -> bool,
    ) -> Self {
        let mut members = copies.members().to_vec();
        let (voters, mut online) = match led {
            Some((_, status)) => (status.voters.clone(), status.online.clone()),
            // While members change, only a leader knows which of them can vote.
            None if copies.unsettled_epoch().is_some() => (members.clone(), Vec::new()),
            None => (members.clone(), members.clone()),
        };
        online.retain(is_running);
        members.extend(voters.iter().filter(|it| !copies.members().contains(it)));
        let led = led.filter(|(_, status)| status.is_serving);
        let (leader, reign) = led.map(|(node, status)| (node, status.reign)).unzip();
        let mut placement = Self { leader, reign, members, voters, online, is_replicated: true };
        // A leader takes a moment to notice that it has lost its majority.
        placement.leader = leader.filter(|_| placement.has_majority());
        placement
    }

    /// The leader, or else the node that should be it.
    pub(in crate::admin) fn home(&self) -> Option<NodeId> {
        self.leader.or(self.members.first().copied())
    }

    pub(in crate::admin) fn has_majority(&self) -> bool {
        2 * self.online.len() > self.voters.len()
    }

    /// Whether it has several copies, and would have no majority without this node.
    pub(in crate::admin) fn depends_on(&self, node: NodeId) -> bool {
        self.is_replicated
            && self.voters.len() > 1
            && self.online.contains(&node)
            && 2 * (self.online.len() - 1) <= self.voters.len()
    }

    pub(in crate::admin) fn health(&self) -> Health {
        match self.leader {
            None => Health::LacksLeader,
            Some(_) if self.members.iter().all(|it| self.online.contains(it)) => Health::Sound,
            Some(_) => Health::LacksCopy,
        }
    }
}

pub(in crate::admin) struct View {
    own: NodeId,
    has_lease: bool,
    /// In the order of their names.
    nodes: Vec<Node>,
    /// `None` on a single broker.
    roster: Option<Arc<Roster>>,
    groups: BTreeMap<GroupId, Placement>,
    /// Of the queues on this node's own cores.
    local: Placement,
    /// Of a group that is too new or too old for the roster.
    nowhere: Placement,
    catalog: Placement,
}

impl View {
    pub(in crate::admin) fn single(name: &str) -> Self {
        let (own, running) = (NodeId::default(), Some(Incarnation::default()));
        Self {
            own,
            has_lease: true,
            nodes: vec![Node { id: own, name: name.into(), running, duty: Duty::Full }],
            roster: None,
            groups: BTreeMap::new(),
            local: Placement::one_copy(own, true),
            nowhere: Placement::default(),
            catalog: Placement::one_copy(own, true),
        }
    }

    /// The other nodes' names get the prefix that `own_name` has.
    pub(in crate::admin) fn of(overview: Overview, own_name: &str) -> Self {
        let Overview { own, is_serving, roster, catalog_leader, catalog_voters, statuses } =
            overview;
        let prefix = own_name.split_once('@').map_or(own_name, |it| it.0);
        let running = || statuses.iter().filter(|(process, _)| process.serves_in(&roster));
        let incarnation = |node: NodeId| match node == own.node {
            true => Some(own.incarnation),
            false => running().find(|it| it.0.node == node).map(|it| it.0.incarnation),
        };
        let is_running = |node: &NodeId| incarnation(*node).is_some();
        let mut nodes = Vec::from_iter(roster.nodes.iter().map(|(&id, def)| {
            let name = format!("{prefix}@{}", def.name);
            Node { id, name, running: incarnation(id), duty: def.duty }
        }));
        nodes.sort_by(|one, other| one.name.cmp(&other.name));

        let mut led = Vec::from_iter(running().flat_map(|(process, status)| {
            status.groups.iter().map(|group| (group.id, (process.node, group)))
        }));
        // Of two that claim a group, the later reign stays in the map.
        led.sort_by_key(|(_, (_, status))| status.reign);
        let mut leaders = BTreeMap::new();
        leaders.extend(led);
        let replicated = roster.replicated_groups().map(|(id, copies)| {
            (id, Placement::replicated(copies, leaders.get(&id).copied(), is_running))
        });
        let cores = roster.groups().filter_map(|(id, def)| match def {
            GroupDef::Core { node, .. } => Some((id, Placement::one_copy(*node, is_running(node)))),
            GroupDef::Replicated(_) => None,
        });
        let catalog = Placement {
            leader: catalog_leader.filter(is_running),
            reign: None,
            members: catalog_voters.clone(),
            online: catalog_voters.iter().copied().filter(is_running).collect(),
            voters: catalog_voters,
            is_replicated: true,
        };
        Self {
            own: own.node,
            has_lease: is_serving,
            nodes,
            groups: replicated.chain(cores).collect(),
            local: Placement::one_copy(own.node, true),
            nowhere: Placement::default(),
            catalog,
            roster: Some(roster),
        }
    }

    pub(in crate::admin) fn own(&self) -> NodeId {
        self.own
    }

    pub(in crate::admin) fn has_lease(&self) -> bool {
        self.has_lease
    }

    pub(in crate::admin) fn roster(&self) -> Option<&Roster> {
        self.roster.as_deref()
    }

    pub(in crate::admin) fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    pub(in crate::admin) fn node(&self, id: NodeId) -> Option<&Node> {
        self.nodes.iter().find(|it| it.id == id)
    }

    pub(in crate::admin) fn name_of(&self, id: NodeId) -> Option<&str> {
        self.node(id).map(|it| &*it.name)
    }

    /// In the order of the names.
    pub(in crate::admin) fn names_of(&self, ids: &[NodeId]) -> Vec<&str> {
        self.nodes.iter().filter(|it| ids.contains(&it.id)).map(|it| &*it.name).collect()
    }

    pub(in crate::admin) fn running_peers(&self) -> impl Iterator<Item = &Node> {
        self.nodes.iter().filter(|it| it.id != self.own && it.running.is_some())
    }

    /// For a queue's shard, as this node's topology has it.
    pub(in crate::admin) fn placement(&self, shard: ShardId) -> &Placement {
        shard.group().map_or(&self.local, |id| self.groups.get(&id).unwrap_or(&self.nowhere))
    }

    pub(in crate::admin) fn leads(&self, shard: ShardId) -> bool {
        self.placement(shard).leader == Some(self.own)
    }

    pub(in crate::admin) fn replicated_groups(
        &self,
    ) -> impl Iterator<Item = (GroupId, &Placement)> {
        self.groups.iter().filter(|(_, it)| it.is_replicated).map(|(&id, it)| (id, it))
    }

    pub(in crate::admin) fn catalog(&self) -> &Placement {
        &self.catalog
    }

    /// The node and the core that a shard stands for, unless that is a replicated group.
    pub(in crate::admin) fn core_of(&self, shard: ShardId) -> Option<(NodeId, ShardId)> {
        let Some(id) = shard.group() else { return Some((self.own, shard)) };
        let &GroupDef::Core { node, core } = self.roster()?.group(id)? else { return None };
        Some((node, ShardId(core)))
    }

    /// The id by which all nodes know one of this node's shards. Any other stays as it is.
    pub(in crate::admin) fn public(&self, shard: ShardId) -> ShardId {
        let group = self.roster().and_then(|it| it.core_group(self.own, shard.0));
        group.map_or(shard, ShardId::of_group)
    }

    /// The shards of another node, by those ids.
    pub(in crate::admin) fn shards_of(&self, node: NodeId) -> Vec<ShardId> {
        let of = |roster: &Roster| {
            let cores = roster.nodes.get(&node)?.cores;
            Some(roster.core_shards(node).take(cores.into()).collect())
        };
        self.roster().and_then(of).unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::command::cluster::{Process, Status};
    use crate::topology::roster::NodeDef;

    const GROUP: GroupId = GroupId(0);

    /// Node 0's view of three, of which it hears some. Each claim is a node's, with its reign.
    fn view(heard: &[u64], claims: &[(u64, u64)]) -> View {
        let (mut roster, all) = (Roster::new(1, 3), Vec::from_iter((0..3).map(NodeId)));
        let incarnation = Incarnation(7);
        roster.nodes.extend(all.iter().map(|&node| {
            let (name, incarnation) = (format!("n{}", node.0), Some(incarnation));
            (node, NodeDef { name, cores: 1, incarnation, is_serving: true, ..NodeDef::default() })
        }));
        roster.complete_groups(None);
        roster.settle(GROUP);
        let status = |&node: &u64| {
            let groups = claims.iter().filter(|it| it.0 == node).map(|it| GroupStatus {
                id: GROUP,
                reign: Reign(it.1),
                is_serving: true,
                voters: all.clone(),
                online: all.clone(),
                settled_epoch: None,
            });
            let status = Status { groups: groups.collect(), ..Status::default() };
            (Process { node: NodeId(node), incarnation }, status)
        };
        let overview = Overview {
            own: Process { node: NodeId(0), incarnation },
            is_serving: true,
            roster: roster.into(),
            catalog_leader: None,
            catalog_voters: all.clone(),
            statuses: heard.iter().map(status).collect(),
        };
        View::of(overview, "rabbit@n0")
    }

    #[test]
    fn the_later_of_two_reigns_leads() {
        let view = view(&[0, 1, 2], &[(1, 9), (2, 4)]);
        let leader = view.placement(ShardId::of_group(GROUP)).leader;
        assert_eq!(leader.and_then(|it| view.name_of(it)), Some("rabbit@n1"));
    }

    #[test]
    fn a_silent_node_is_not_online_whatever_the_leader_says() {
        let state = |heard| {
            let view = view(heard, &[(0, 1)]);
            let placement = view.placement(ShardId::of_group(GROUP));
            (placement.health(), placement.depends_on(NodeId(0)))
        };
        assert_eq!(state(&[0, 1, 2]), (Health::Sound, false));
        assert_eq!(state(&[0, 2]), (Health::LacksCopy, true));
        assert_eq!(state(&[0]), (Health::LacksLeader, true));
    }
}
