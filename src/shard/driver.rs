//! What a shard needs of whatever runs it: the event loop, or the simulator.

use std::io::IoSlice;

use super::MigratingConnection;
use crate::base::ids::{ConnectionAddr, ShardId};
use crate::command::cluster::{Packet, Route};
use crate::command::{Envelope, ToCatalog};
use crate::store::Job;

/// Where a shard's output goes. No call blocks.
pub trait Driver {
    /// Returns how many bytes the socket took, or `None` if it is broken. If it took only some,
    /// the driver calls [`super::Shard::writable`] once it can take more.
    fn write(&mut self, connection: ConnectionAddr, slices: &[IoSlice]) -> Option<usize>;
    /// The memory that the socket takes itself, as with TLS.
    fn held_bytes(&self, _connection: ConnectionAddr) -> usize {
        0
    }
    /// How much the socket keeps that its client has yet to take.
    fn queued_bytes(&self, _connection: ConnectionAddr) -> usize {
        0
    }
    /// The connection reads again, after [`super::Shard::wants_input`] had said that it does not.
    fn resume_reading(&mut self, connection: ConnectionAddr);
    /// The connection is over, and its address means nothing from now on.
    fn close(&mut self, connection: ConnectionAddr);
    /// The connection goes on with [`super::Shard::adopt`] there. Its address here means nothing more.
    fn hand_over(
        &mut self,
        connection: ConnectionAddr,
        shard: ShardId,
        migrating: MigratingConnection,
    );
    fn send(&mut self, shard: ShardId, envelope: Envelope);
    /// Only a shard that has joined a cluster calls this.
    fn send_to_node(&mut self, route: Route, _packet: Packet) {
        unreachable!("this driver has no {route:?}");
    }
    fn tell_catalog(&mut self, commands: Vec<ToCatalog>);
    /// The driver answers with [`super::Shard::complete`].
    fn start(&mut self, job: Job);
}
