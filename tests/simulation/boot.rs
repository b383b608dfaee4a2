//! How the broker's parts are made and introduced to each other, as `runtime::serve` does it.

use std::net::{Ipv4Addr, SocketAddr};

use leveret::base::ids::{ConnectionAddr, QueueId, ShardId, Version};
use leveret::base::memory::Pool;
use leveret::base::peer::Peer;
use leveret::base::settings::Settings;
use leveret::catalog::{Catalog, Defaults};
use leveret::command::{Command, Envelope, ToShard};
use leveret::shard::{Shard, Start};
use leveret::store::{Placement, RecoveryError, recover};
use leveret::topology::Change;

use crate::disk::Disk;
use crate::sim::Sim;

pub const LOGIN: &[u8] = b"\0guest\0guest";

pub fn settings(sim: &Sim) -> Settings {
    Settings {
        shards: sim.shards.get() as u16,
        memory_limit_bytes: sim.shards.get() * sim.plan.shard_memory_bytes,
        disk_floor_bytes: sim.plan.disk_floor_bytes,
        fixed_connections: !sim.plan.moves_connections,
        ..Settings::default()
    }
}

pub fn start(sim: &Sim, disk: &mut Disk) -> Result<(Catalog, Vec<Shard>), RecoveryError> {
    let (catalog, topology) = Catalog::open(disk, settings(sim).shards, &Defaults::default())?;
    let shards = recover_shards(sim, disk, &topology, |queue| catalog.placement(queue))?;
    Ok((catalog, shards))
}

pub fn recover_shards(
    sim: &Sim,
    disk: &mut Disk,
    topology: &[Change],
    placement: impl Fn(QueueId) -> Placement,
) -> Result<Vec<Shard>, RecoveryError> {
    let settings = settings(sim);
    let recovered = recover(disk, &settings, placement)?;
    let memory = Pool::of(&settings);
    let shards = (0..).zip(recovered).map(|(id, recovered)| {
        Shard::new(Start {
            id: ShardId(id),
            settings: settings.clone(),
            topology,
            memory: memory.clone(),
            recovered,
            seed: std::array::from_fn(|_| sim.number(0..=255) as u8),
            now_ms: sim.clock_ms(),
        })
    });
    Ok(shards.collect())
}

pub fn accept(shard: &mut Shard) -> ConnectionAddr {
    let address = SocketAddr::from((Ipv4Addr::LOCALHOST, 5672));
    shard.accept(Peer::plain(address, address))
}

pub fn admin_envelope(command: ToShard) -> Envelope {
    Envelope::Commands { version: Version(0), commands: vec![Command::Shard(command)] }
}

pub fn count_commands(envelope: &Envelope) -> usize {
    if let Envelope::Commands { commands, .. } = envelope { commands.len() } else { 0 }
}
