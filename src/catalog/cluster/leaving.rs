//! Making a node's catalog that of a single broker again.

use anyhow::{Result, bail, ensure};

use super::state::Membership;
use crate::base::encoding::decode;
use crate::base::ids::ShardId;
use crate::catalog::definitions::{Definitions, Found};
use crate::catalog::{Storage, Write, delete, stored};
use crate::topology::roster::GroupDef;
use crate::topology::{Entity, QueueDef, QueueKind};

/// The change that takes a stopped node out of its cluster, before it is made.
pub struct Leaving {
    /// The durable queues of which the node has no copy. They will be empty.
    pub lacking: Vec<QueueDef>,
    writes: Vec<Write>,
}

impl Leaving {
    pub fn prepare(storage: &mut impl Storage) -> Result<Self> {
        let mut definitions = Definitions::of_cluster(1, QueueKind::Classic);
        let Found::Member(bytes) = definitions.load(storage)? else {
            bail!("it belongs to no cluster")
        };
        let membership: Membership = decode(&bytes)?;
        let (own, (_, state)) = (membership.node, membership.applied()?);
        ensure!(state.roster.id != 0, "it has never been filled; take another node's folder");
        let queues = Vec::from_iter(
            definitions
                .entities()
                .filter_map(|it| if let Entity::Queue(def) = it { Some(def) } else { None }),
        );
        let exclusive = queues.iter().filter(|def| def.owner.is_some()).map(|def| def.id);
        delete::queues(&mut definitions, exclusive.collect());
        let mut writes = definitions.take_writes();
        for entity in definitions.entities() {
            let value =
                stored::is_durable(&entity, definitions.topology()).then(|| match &entity {
                    Entity::Queue(def) => stored::to_value(&Entity::Queue(
                        QueueDef { shard: ShardId(0), ..(**def).clone() }.into(),
                    )),
                    other => stored::to_value(other),
                });
            writes.push(Write { key: stored::key_of(&entity), value });
        }
        writes.push(Write { value: None, ..membership.to_write() });
        let has_copy =
            |def: &QueueDef| match def.shard.group().and_then(|id| state.roster.group(id)) {
                Some(GroupDef::Core { node, .. }) => *node == own,
                Some(GroupDef::Replicated(copies)) => copies.is_held_by(own),
                None => false,
            };
        let lacking = queues
            .iter()
            .filter(|def| def.is_stored() && !has_copy(def))
            .map(|def| (**def).clone())
            .collect();
        Ok(Self { lacking, writes })
    }

    pub fn commit(self, storage: &mut impl Storage) -> std::io::Result<()> {
        storage.commit(&self.writes)
    }
}
