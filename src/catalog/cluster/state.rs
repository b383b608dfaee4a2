//! What the catalog's Raft group replicates, and what a node stores of it.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::Arc;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::generations::Generations;
use super::requests::Answer;
use crate::base::encoding::{decode, encode};
use crate::base::ids::{Name, NodeId};
use crate::base::raft_log::{LogWrite, RaftLog};
use crate::catalog::definitions::Definitions;
use crate::catalog::{Write, edit, stored};
use crate::command::cluster::Process;
use crate::raft::Applied;
use crate::topology::roster::Roster;
use crate::topology::{Change, Entity};

/// A change as it travels. Each copy knows the entity that it replaces, and its policies.
#[derive(Serialize, Deserialize)]
pub(super) enum Step {
    Put(Bytes),
    Remove(Bytes),
    Author(Option<Name>),
}

impl From<&Change> for Step {
    fn from(change: &Change) -> Self {
        match change {
            Change::Add(new) | Change::Replace { new, .. } => {
                Self::Put(stored::to_value(new).into())
            }
            Change::Author(user) => Self::Author(user.clone()),
            Change::Remove(old) => Self::Remove(stored::to_value(old).into()),
            Change::DecidedHere(_) => unreachable!("only applying a decision makes that"),
        }
    }
}

/// One entry of the log.
#[derive(Serialize, Deserialize)]
pub(super) struct Decision {
    /// The node that has proposed it.
    pub leader: NodeId,
    pub roster: Option<Arc<Roster>>,
    pub steps: Vec<Step>,
    pub next_id: u64,
    /// Each is for the next request of its process.
    pub answers: Vec<(Process, Answer)>,
}

/// All but the definitions.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct State {
    pub roster: Arc<Roster>,
    /// How many requests of each serving process have been answered.
    positions: BTreeMap<Process, u64>,
}

#[derive(Serialize, Deserialize)]
struct Snapshot {
    state: State,
    next_id: u64,
    /// Each after those that it refers to.
    entities: Vec<Bytes>,
}

impl State {
    pub(super) fn new(roster: Roster) -> Self {
        Self { roster: roster.into(), positions: BTreeMap::new() }
    }

    pub(super) fn position(&self, process: Process) -> u64 {
        self.positions.get(&process).copied().unwrap_or(0)
    }

    /// Returns the decision's answers.
    pub(super) fn apply(
        &mut self,
        decision: &[u8],
        own: NodeId,
        definitions: &mut Definitions,
    ) -> io::Result<Vec<(Process, Answer)>> {
        let Decision { leader, roster, steps, next_id, answers } = decode(decision)?;
        if let Some(roster) = roster {
            self.positions.retain(|process, _| process.serves_in(&roster));
            self.roster = roster;
        }
        let is_own = leader == own && !steps.is_empty();
        if is_own {
            definitions.change(Change::DecidedHere(true));
        }
        for step in steps {
            match step {
                Step::Author(user) => definitions.change(Change::Author(user)),
                Step::Put(value) => definitions.put(stored::from_value(&value)?),
                Step::Remove(value) => {
                    let old = definitions.current(&stored::from_value(&value)?);
                    definitions
                        .change(Change::Remove(old.expect("every copy has what the leader had")));
                }
            }
        }
        if is_own {
            definitions.change(Change::DecidedHere(false));
        }
        definitions.raise_next_id(next_id);
        answers.iter().for_each(|(process, _)| *self.positions.entry(*process).or_default() += 1);
        Ok(answers)
    }

    pub(super) fn to_snapshot(&self, definitions: &Definitions) -> Bytes {
        let entities = definitions.entities().map(|it| stored::to_value(&it).into()).collect();
        encode(&Snapshot { state: self.clone(), next_id: definitions.next_id(), entities })
    }

    /// Changes only what differs, so the queues that remain keep their messages.
    pub(super) fn install(
        &mut self,
        snapshot: &[u8],
        definitions: &mut Definitions,
    ) -> io::Result<()> {
        let Snapshot { state, next_id, entities } = decode(snapshot)?;
        let mut wanted =
            entities.iter().map(|it| stored::from_value(it)).collect::<io::Result<Vec<_>>>()?;
        let keys = BTreeSet::from_iter(wanted.iter().map(stored::key_of));
        let gone =
            Vec::from_iter(definitions.entities().filter(|it| !keys.contains(&stored::key_of(it))));
        gone.into_iter().rev().for_each(|entity| definitions.change(Change::Remove(entity)));
        // A queue that has been retired gives up its name before another takes it.
        wanted.sort_by_cached_key(|it| (stored::key_of(it)[0], definitions.current(it).is_none()));
        for entity in wanted {
            if definitions
                .current(&entity)
                .is_none_or(|old| stored::to_value(&old) != stored::to_value(&entity))
            {
                definitions.put(entity);
            }
        }
        for entity in
            Vec::from_iter(definitions.entities().take_while(|it| matches!(it, Entity::Vhost(_))))
        {
            if let Entity::Vhost(def) = entity {
                edit::apply_policies(definitions, &def.name);
            }
        }
        definitions.raise_next_id(next_id);
        *self = state;
        Ok(())
    }
}

/// It is stored whole with each commit. The log has only entries that are not applied, so it is short.
#[derive(Serialize, Deserialize)]
pub(super) struct Membership {
    pub node: NodeId,
    /// See [`Roster::id`].
    pub cluster: u64,
    pub is_founder: bool,
    pub log: RaftLog,
    pub generations: Generations,
}

impl Membership {
    pub(super) fn joining(node: NodeId, cluster: u64) -> Self {
        let (log, generations) = Default::default();
        Self { node, cluster, is_founder: false, log, generations }
    }

    pub(super) fn founding(node: NodeId, state: &State) -> Self {
        let mut membership = Self { is_founder: true, ..Self::joining(node, state.roster.id) };
        membership.set_applied(&Applied::default(), state);
        membership
    }

    pub(super) fn applied(&self) -> io::Result<(Applied, State)> {
        self.log.state().map_or_else(|| Ok(Default::default()), |it| decode(it))
    }

    pub(super) fn set_applied(&mut self, applied: &Applied, state: &State) {
        self.log.apply(LogWrite::Applied {
            next_index: applied.next_index(),
            state: encode(&(applied, state)),
        });
    }

    pub(super) fn to_write(&self) -> Write {
        stored::write_membership(&encode(self))
    }
}
