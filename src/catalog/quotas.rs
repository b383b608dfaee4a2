//! Counting connections and channels over all shards and nodes, for the users and vhosts that have limits.

use std::collections::{BTreeMap, BTreeSet};

use hashbrown::HashMap;

use crate::base::error::{Error, ErrorKind};
use crate::base::ids::{ConnectionAddr, IdMap};
use crate::command::Quota;
use crate::command::cluster::{Holder, Process, Usage};
use crate::topology::Topology;

fn holders(quota: &Quota) -> [Holder; 2] {
    [Holder::User(quota.user.clone()), Holder::Vhost(quota.vhost.clone())]
}

#[derive(Default)]
pub(super) struct Quotas {
    by_connection: IdMap<ConnectionAddr, Quota>,
    /// The sums of those quotas. An entry is removed with its last connection.
    sums: HashMap<Holder, Usage>,
    /// Those of the other nodes. Two nodes may give away a holder's last place in the same moment.
    elsewhere: BTreeMap<Process, HashMap<Holder, Usage>>,
    /// In a cluster: the sums that the other nodes have yet to hear.
    changed: Option<BTreeSet<Holder>>,
    /// The limit on all connections together. While there is one, every connection is counted.
    connection_limit: Option<u64>,
}

impl Quotas {
    pub(super) fn in_cluster() -> Self {
        Self { changed: Some(BTreeSet::new()), ..Self::default() }
    }

    pub(super) fn set_connection_limit(&mut self, limit: Option<u64>) {
        self.connection_limit = limit;
    }

    /// Grants a new connection its quota, or a known one more channels, if the limits allow it.
    pub(super) fn reserve(
        &mut self,
        connection: ConnectionAddr,
        quota: &Quota,
        topology: &Topology,
    ) -> Result<(), Error> {
        let Quota { user, vhost, channels } = quota;
        let [of_user, of_vhost] = holders(quota).map(|holder| self.total(&holder));
        let exceeded = |limit: Option<u64>, wanted: u64| limit.filter(|&limit| wanted > limit);
        let user_def = topology.user(user);
        let refusal = if let Some(held) = self.by_connection.get(&connection) {
            let limit = user_def.and_then(|it| it.max_channels);
            exceeded(limit, of_user.channels - held.channels + channels).map(|limit| {
                format!("number of channels opened for user '{user}' has reached the maximum allowed user limit of ({limit})")
            })
        } else if let Some(limit) =
            exceeded(self.connection_limit, self.by_connection.len() as u64 + 1)
        {
            Some(format!("connection refused: node connection limit ({limit}) is reached"))
        } else {
            let limit = topology.vhost(vhost).and_then(|it| it.def.max_connections);
            let by_vhost = exceeded(limit, of_vhost.connections + 1).map(|limit| {
                format!("access to vhost '{vhost}' refused for user '{user}': connection limit ({limit}) is reached")
            });
            let limit = user_def.and_then(|it| it.max_connections);
            by_vhost.or(exceeded(limit, of_user.connections + 1).map(|limit| {
                format!("connection refused for user '{user}': user connection limit ({limit}) is reached")
            }))
        };
        if let Some(reason) = refusal {
            return Err(ErrorKind::NotAllowed.because(reason));
        }
        self.record(connection, quota);
        Ok(())
    }

    fn total(&self, holder: &Holder) -> Usage {
        let parts = self.elsewhere.values().chain([&self.sums]).filter_map(|it| it.get(holder));
        parts.fold(Usage::default(), |sum, part| Usage {
            connections: sum.connections + part.connections,
            channels: sum.channels + part.channels,
        })
    }

    /// Sets a connection's quota without checking any limit.
    pub(super) fn record(&mut self, connection: ConnectionAddr, quota: &Quota) {
        self.release(connection);
        self.changed.iter_mut().for_each(|it| it.extend(holders(quota)));
        for holder in holders(quota) {
            let usage = self.sums.entry(holder).or_default();
            usage.connections += 1;
            usage.channels += quota.channels;
        }
        self.by_connection.insert(connection, quota.clone());
    }

    pub(super) fn release(&mut self, connection: ConnectionAddr) {
        let Some(quota) = self.by_connection.remove(&connection) else { return };
        self.changed.iter_mut().for_each(|it| it.extend(holders(&quota)));
        for holder in holders(&quota) {
            let usage = self.sums.get_mut(&holder).expect("every quota is counted");
            usage.connections -= 1;
            usage.channels -= quota.channels;
            if usage.connections == 0 {
                assert_eq!(usage.channels, 0, "channels are counted with their connection");
                self.sums.remove(&holder);
            }
        }
    }

    /// Follows a connection that has migrated to another shard.
    pub(super) fn readdress(&mut self, from: ConnectionAddr, to: ConnectionAddr) {
        if let Some(quota) = self.by_connection.remove(&from) {
            self.by_connection.insert(to, quota);
        }
    }

    /// This node's sums, for one that has heard none.
    pub(super) fn usage(&self) -> Vec<(Holder, Usage)> {
        self.sums.iter().map(|(holder, &usage)| (holder.clone(), usage)).collect()
    }

    /// Those that have changed since the last call.
    pub(super) fn take_changed_usage(&mut self) -> Vec<(Holder, Usage)> {
        let changed = self.changed.as_mut().map(std::mem::take).unwrap_or_default();
        let usage = |holder: &Holder| self.sums.get(holder).copied().unwrap_or_default();
        changed.into_iter().map(|holder| (holder.clone(), usage(&holder))).collect()
    }

    pub(super) fn note_elsewhere(&mut self, process: Process, usage: Vec<(Holder, Usage)>) {
        let sums = self.elsewhere.entry(process).or_default();
        for (holder, usage) in usage {
            _ = match usage.connections {
                0 => sums.remove(&holder),
                _ => sums.insert(holder, usage),
            };
        }
    }

    /// Forgets the sums of the processes that have gone.
    pub(super) fn retain_processes(&mut self, is_there: impl Fn(Process) -> bool) {
        self.elsewhere.retain(|&process, _| is_there(process));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::ids::{Incarnation, Name, NodeId};
    use crate::topology::{Change, Entity, UserDef};

    fn connection(slot: u32) -> ConnectionAddr {
        ConnectionAddr { slot, ..ConnectionAddr::OPERATOR }
    }

    /// Reserves for a user who may have two connections and five channels.
    fn reserve(quotas: &mut Quotas, slot: u32, channels: u64) -> bool {
        let user =
            UserDef { max_connections: Some(2), max_channels: Some(5), ..Default::default() };
        let mut topology = Topology::default();
        topology.apply(&Change::Add(Entity::User(user.into())));
        let quota = Quota { user: Name::default(), vhost: Name::default(), channels };
        quotas.reserve(connection(slot), &quota, &topology).is_ok()
    }

    #[test]
    fn a_users_limits_count_all_of_its_connections() {
        let quotas = &mut Quotas::default();
        assert!(reserve(quotas, 0, 0) && reserve(quotas, 1, 0) && !reserve(quotas, 2, 0));
        assert!(reserve(quotas, 0, 3) && !reserve(quotas, 1, 3) && reserve(quotas, 1, 2));
        quotas.release(connection(0));
        assert!(reserve(quotas, 2, 0) && reserve(quotas, 1, 5));
    }

    #[test]
    fn another_nodes_connections_count_until_they_close_or_it_is_gone() {
        let (here, there) = (&mut Quotas::in_cluster(), &mut Quotas::in_cluster());
        let process = Process { node: NodeId(1), incarnation: Incarnation(1) };
        assert!(reserve(there, 0, 0) && reserve(there, 1, 0));
        here.note_elsewhere(process, there.take_changed_usage());
        assert!(!reserve(here, 0, 0));
        there.release(connection(0));
        here.note_elsewhere(process, there.take_changed_usage());
        assert!(reserve(here, 0, 0) && !reserve(here, 1, 0));
        here.retain_processes(|_| false);
        assert!(reserve(here, 1, 0));
    }

    #[test]
    fn a_migrated_connection_releases_its_quota_under_its_new_address() {
        let quotas = &mut Quotas::default();
        assert!(reserve(quotas, 0, 0));
        quotas.readdress(connection(0), connection(7));
        quotas.release(connection(7));
        assert!(quotas.sums.is_empty());
    }
}
