//! A shard's outgoing packets.

use crate::base::ids::{GroupId, NodeId, ShardId};
use crate::command::Envelope;
use crate::command::cluster::{Body, Core, News, Packet, Process, Route, ShardPacket};
use crate::raft;
use crate::shard::Driver;

pub(super) struct Post {
    own: Core,
    /// The furthest that the shard may have applied the catalog.
    pub catalog_index: u64,
    pub now_ms: u64,
    packets: Vec<(Route, Packet)>,
}

impl Post {
    pub(super) fn new(own: Core) -> Self {
        Self { own, catalog_index: 0, now_ms: 0, packets: Vec::new() }
    }

    pub(super) fn own(&self) -> Core {
        self.own
    }

    pub(super) fn send(&mut self, to: Core, group: GroupId, body: Body) {
        self.push(to.process, Some(to.shard), group, body);
    }

    /// To whichever shard has the process's copy of the group.
    pub(super) fn send_to_copy(&mut self, to: Process, group: GroupId, body: Body) {
        self.push(to, None, group, body);
    }

    fn push(&mut self, process: Process, to: Option<ShardId>, group: GroupId, body: Body) {
        let (from, catalog_index, sent_ms) = (self.own.shard, self.catalog_index, self.now_ms);
        let packet = ShardPacket { group, from, to, catalog_index, sent_ms, body };
        self.packets.push((Route::Reliable(process), Packet::Shard(packet)));
    }

    pub(super) fn send_raft(&mut self, to: NodeId, group: GroupId, message: raft::Message) {
        self.packets.push((Route::of_raft(to, &message), Packet::Raft(group, message)));
    }

    /// Hands all over. Those for this very shard go to `keep`.
    pub(super) fn flush(
        &mut self,
        shards: u16,
        driver: &mut impl Driver,
        mut keep: impl FnMut(Packet),
    ) {
        for (route, packet) in self.packets.drain(..) {
            match packet.shard_among(shards).filter(|_| route == Route::Reliable(self.own.process))
            {
                Some(shard) if shard == self.own.shard => keep(packet),
                Some(shard) => driver.send(
                    shard,
                    Envelope::Cluster(News::Received(self.own.process, packet).into()),
                ),
                None => driver.send_to_node(route, packet),
            }
        }
    }
}
