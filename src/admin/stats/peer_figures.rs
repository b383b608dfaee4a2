//! The figures that nodes send each other, and what is remembered of each sender.

use serde::{Deserialize, Serialize};

use super::node_totals::{CHURN, NodeTotals};
use super::rates::Growth;
use crate::admin::broker::Listener;
use crate::admin::cluster::View;
use crate::base::ids::{ExchangeId, GroupId, IdMap, Incarnation, NodeId, QueueId, ShardId};
use crate::raft::Reign;
use crate::stats::{Counts, QueueReport, QueueTimes};

#[derive(Serialize, Deserialize)]
pub(super) enum Figure {
    Queue(QueueId, Reign, Box<QueueReport>, Option<Box<QueueTimes>>),
    /// What the sender's own clients have published to it, and the copies of that.
    Exchange(ExchangeId, [u64; 2]),
}

/// A page of what has changed on a node, each with its serial.
#[derive(Serialize, Deserialize)]
pub(in crate::admin) struct Changes(pub(super) Vec<(u64, Figure)>);

impl Changes {
    /// What has changed since the summary was made can wait for the next round.
    pub(in crate::admin) fn is_last(&self, summary: &Summary) -> bool {
        self.0.last().is_none_or(|it| it.0 >= summary.serial)
    }
}

/// A node's counters, which the overview sums.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct Counters {
    pub messages: Counts,
    pub churn: [u64; CHURN.len()],
}

impl Counters {
    pub(super) fn of(totals: &NodeTotals) -> Self {
        Self { messages: totals.messages(), churn: totals.churn() }
    }
}

/// A node as a whole.
#[derive(Serialize, Deserialize)]
pub(in crate::admin) struct Summary {
    /// That of its latest change.
    pub(super) serial: u64,
    /// The groups whose queues it has reported on.
    pub(super) reigns: Vec<(GroupId, Reign)>,
    pub(super) counters: Counters,
    /// Its connections, channels and consumers.
    pub clients: [u64; 3],
    /// Why it blocks publishers, if it does.
    pub alarm: Option<String>,
    pub listeners: Vec<Listener>,
}

/// Whose figures a queue has. Those with one copy have no reign.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Source {
    pub node: NodeId,
    pub reign: Reign,
}

/// One round of pages from one node.
pub(in crate::admin) struct Fetch {
    pub(super) node: NodeId,
    pub(super) incarnation: Incarnation,
    pub(super) growth: Growth,
    serial: u64,
    /// Where the next round begins, if that is not where this one ends.
    resume_serial: Option<u64>,
}

impl Fetch {
    pub(in crate::admin) fn serial(&self) -> u64 {
        self.serial
    }

    /// A figure of something that this node does not know yet is fetched again.
    pub(super) fn advance(&mut self, serial: u64, is_known: bool) {
        if !is_known {
            self.resume_serial.get_or_insert(self.serial);
        }
        self.serial = serial;
    }
}

#[derive(Default)]
struct Sender {
    incarnation: Incarnation,
    serial: u64,
    /// `None` while it does not answer.
    summary: Option<Summary>,
    /// What has been added to the cluster's sums of it. That stays there when it falls silent.
    counted: Counters,
    counted_exchanges: IdMap<ExchangeId, [u64; 2]>,
}

#[derive(Default)]
pub(super) struct Senders {
    nodes: IdMap<NodeId, Sender>,
    /// The latest reign of each group whose figures have come, from this node's shards too.
    reported: IdMap<GroupId, Source>,
}

impl Senders {
    /// Returns the nodes whose figures no longer hold.
    pub(super) fn follow(&mut self, view: &View) -> Vec<NodeId> {
        let mut ended = Vec::new();
        self.nodes.retain(|&id, sender| {
            let running = view.node(id).map(|it| it.running);
            let is_replaced =
                running.is_none_or(|it| it.is_some_and(|it| it != sender.incarnation));
            if is_replaced || running == Some(None) && sender.summary.is_some() {
                ended.push(id);
            }
            !is_replaced
        });
        for node in view.running_peers() {
            let incarnation = node.running.unwrap_or_default();
            self.nodes
                .entry(node.id)
                .or_insert_with(|| Sender { incarnation, ..Sender::default() });
        }
        ended
    }

    /// When it answers again, it is asked for everything.
    pub(super) fn note_silent(&mut self, node: NodeId) {
        self.nodes.entry(node).and_modify(|it| (it.serial, it.summary) = (0, None));
        self.reported.retain(|_, it| it.node != node);
    }

    pub(super) fn begin_fetch(&self, node: NodeId) -> Option<Fetch> {
        let Sender { incarnation, serial, ref summary, .. } = *self.nodes.get(&node)?;
        let growth = if summary.is_some() { Growth::Recent } else { Growth::Past };
        Some(Fetch { node, incarnation, growth, serial, resume_serial: None })
    }

    /// Whether nothing that the round builds on has been dropped meanwhile.
    pub(super) fn is_current(&self, fetch: &Fetch, view: &View) -> bool {
        view.running_peers().any(|it| it.id == fetch.node)
            && self.nodes.get(&fetch.node).is_some_and(|it| {
                it.incarnation == fetch.incarnation
                    && it.summary.is_some() == (fetch.growth == Growth::Recent)
            })
    }

    fn sender(&mut self, fetch: &Fetch) -> &mut Sender {
        self.nodes.get_mut(&fetch.node).expect("the fetch is current")
    }

    /// Returns the counts that had been taken before.
    pub(super) fn count_exchange(
        &mut self,
        fetch: &Fetch,
        exchange: ExchangeId,
        counts: [u64; 2],
    ) -> [u64; 2] {
        self.sender(fetch).counted_exchanges.insert(exchange, counts).unwrap_or_default()
    }

    /// Returns the counters that had been taken before.
    pub(super) fn finish_fetch(&mut self, fetch: &Fetch, summary: Summary) -> Counters {
        summary.reigns.iter().for_each(|&(group, reign)| {
            self.note_reported(group, Source { node: fetch.node, reign })
        });
        let sender = self.sender(fetch);
        sender.serial = fetch.resume_serial.unwrap_or(fetch.serial);
        std::mem::replace(&mut sender.counted, sender.summary.insert(summary).counters)
    }

    pub(super) fn note_reported(&mut self, group: GroupId, source: Source) {
        let known = self.reported.entry(group).or_insert(source);
        if known.reign < source.reign {
            *known = source;
        }
    }

    pub(super) fn reigns_of(&self, node: NodeId) -> Vec<(GroupId, Reign)> {
        let own = self.reported.iter().filter(|(_, it)| it.node == node);
        own.map(|(&group, it)| (group, it.reign)).collect()
    }

    /// Whether the queues of this shard have a leader, and its figures have come.
    pub(super) fn have_reported(&self, shard: ShardId, view: &View) -> bool {
        let placement = view.placement(shard);
        let reported = shard.group().and_then(|it| self.reported.get(&it)).map(|it| it.reign);
        placement.leader.is_some_and(|it| it == view.own() || self.summary(it).is_some())
            && reported >= placement.reign
    }

    pub(super) fn summary(&self, node: NodeId) -> Option<&Summary> {
        self.nodes.get(&node)?.summary.as_ref()
    }

    pub(super) fn forget_exchange(&mut self, exchange: ExchangeId) {
        self.nodes.values_mut().for_each(|it| _ = it.counted_exchanges.remove(&exchange));
    }

    pub(super) fn bytes(&self) -> usize {
        self.nodes.values().map(|it| it.counted_exchanges.allocation_size()).sum()
    }
}
