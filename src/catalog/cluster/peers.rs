//! What a node knows of the others from its links and their statuses.

use std::collections::{BTreeMap, BTreeSet};

use crate::base::ids::{Incarnation, NodeId};
use crate::base::limits::{ISOLATION_MS, LEASE_MS};
use crate::command::cluster::{Process, Status};

/// A node that has been silent for this long no longer counts as heard.
const SILENCE_MS: u64 = LEASE_MS / 2;

struct Peer {
    incarnation: Incarnation,
    status: Status,
    /// `None` once a link has broken since.
    heard_ms: Option<u64>,
}

/// The node itself is among them.
#[derive(Default)]
pub(super) struct Peers {
    linked: BTreeSet<Process>,
    known: BTreeMap<NodeId, Peer>,
    dead: BTreeMap<NodeId, Incarnation>,
    /// Those that have started from an outdated folder. They are never heard.
    outdated: BTreeMap<NodeId, Incarnation>,
    /// Those that have had a rival, since when. `None` once that has been reported.
    clones: BTreeMap<NodeId, (Incarnation, Option<u64>)>,
}

impl Peers {
    pub(super) fn note_up(&mut self, process: Process) {
        self.linked.retain(|it| it.node != process.node);
        self.linked.insert(process);
    }

    pub(super) fn note_down(&mut self, process: Process, is_dead: bool) {
        self.linked.remove(&process);
        if let Some(peer) =
            self.known.get_mut(&process.node).filter(|it| it.incarnation == process.incarnation)
        {
            peer.heard_ms = None;
        }
        self.dead.extend(is_dead.then_some((process.node, process.incarnation)));
    }

    pub(super) fn note_status(&mut self, from: Process, status: Status, now_ms: u64) {
        if self.dead.get(&from.node) != Some(&from.incarnation) {
            self.known.insert(
                from.node,
                Peer { incarnation: from.incarnation, status, heard_ms: Some(now_ms) },
            );
        }
    }

    /// Whether another process with its node's id still has links.
    pub(super) fn has_rival(&self, process: Process) -> bool {
        self.linked().any(|it| it.node == process.node && it != process)
    }

    /// Returns true once, when it has had a rival for longer than links outlast a process.
    pub(super) fn note_clone(&mut self, process: Process, now_ms: u64) -> bool {
        let known = self.clones.entry(process.node).or_insert((process.incarnation, Some(now_ms)));
        if known.0 != process.incarnation {
            *known = (process.incarnation, Some(now_ms));
        }
        known.1.take_if(|since_ms| now_ms > *since_ms + ISOLATION_MS).is_some()
    }

    /// Returns whether that is news.
    pub(super) fn note_outdated(&mut self, process: Process) -> bool {
        self.outdated.insert(process.node, process.incarnation) != Some(process.incarnation)
    }

    pub(super) fn outdated(&self) -> impl Iterator<Item = Process> {
        self.linked().filter(|it| self.outdated.get(&it.node) == Some(&it.incarnation))
    }

    pub(super) fn linked(&self) -> impl Iterator<Item = Process> {
        self.linked.iter().copied()
    }

    /// The last that came from the process.
    pub(super) fn status(&self, process: Process) -> Option<&Status> {
        self.known
            .get(&process.node)
            .filter(|it| it.incarnation == process.incarnation)
            .map(|it| &it.status)
    }

    /// Those whose links work in both directions, and that have spoken since `since_ms`.
    fn heard_since(&self, since_ms: u64) -> impl Iterator<Item = (Process, &Status)> {
        let heard = self.known.iter().filter(move |(_, it)| it.heard_ms >= Some(since_ms));
        let heard =
            heard.map(|(&node, it)| (Process { node, incarnation: it.incarnation }, &it.status));
        heard.filter(|(process, _)| self.linked.contains(process))
    }

    pub(super) fn reachable(&self, cluster: u64) -> impl Iterator<Item = Process> {
        self.heard_since(0)
            .filter(move |(_, it)| it.cluster == Some(cluster))
            .map(|(process, _)| process)
    }

    pub(super) fn heard(&self, now_ms: u64) -> impl Iterator<Item = (Process, &Status)> {
        self.heard_since(now_ms.saturating_sub(SILENCE_MS))
    }

    /// Whether the process is known to have ended, or another has taken its place.
    pub(super) fn has_ended(&self, process: Process) -> bool {
        self.dead.get(&process.node) == Some(&process.incarnation)
            || self.known.get(&process.node).is_some_and(|it| it.incarnation != process.incarnation)
    }
}
