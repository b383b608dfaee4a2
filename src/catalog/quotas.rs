//! Counting connections and channels over all shards, for the users and vhosts that have limits.

use hashbrown::HashMap;

use crate::base::error::{Error, ErrorKind};
use crate::base::ids::{ConnectionAddr, IdMap, Name};
use crate::command::Quota;
use crate::topology::Topology;

#[derive(Clone, Copy, Default)]
struct Usage {
    connections: u64,
    channels: u64,
}

#[derive(Default)]
pub(super) struct Quotas {
    by_connection: IdMap<ConnectionAddr, Quota>,
    /// The sums of those quotas. An entry is removed with its last connection.
    by_user: HashMap<Name, Usage>,
    by_vhost: HashMap<Name, Usage>,
    /// The limit on all connections together. While there is one, every connection is counted.
    connection_limit: Option<u64>,
}

impl Quotas {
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
        let of_user = self.by_user.get(user).copied().unwrap_or_default();
        let of_vhost = self.by_vhost.get(vhost).copied().unwrap_or_default();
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

    /// Sets a connection's quota without checking any limit.
    pub(super) fn record(&mut self, connection: ConnectionAddr, quota: &Quota) {
        self.release(connection);
        for (sums, name) in [(&mut self.by_user, &quota.user), (&mut self.by_vhost, &quota.vhost)] {
            let usage = sums.entry(name.clone()).or_default();
            usage.connections += 1;
            usage.channels += quota.channels;
        }
        self.by_connection.insert(connection, quota.clone());
    }

    pub(super) fn release(&mut self, connection: ConnectionAddr) {
        let Some(quota) = self.by_connection.remove(&connection) else { return };
        for (sums, name) in [(&mut self.by_user, &quota.user), (&mut self.by_vhost, &quota.vhost)] {
            let usage = sums.get_mut(name).expect("every quota is counted");
            usage.connections -= 1;
            usage.channels -= quota.channels;
            if usage.connections == 0 {
                assert_eq!(usage.channels, 0, "channels are counted with their connection");
                sums.remove(name);
            }
        }
    }

    /// Follows a connection that has migrated to another shard.
    pub(super) fn readdress(&mut self, from: ConnectionAddr, to: ConnectionAddr) {
        if let Some(quota) = self.by_connection.remove(&from) {
            self.by_connection.insert(to, quota);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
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
    fn a_migrated_connection_releases_its_quota_under_its_new_address() {
        let quotas = &mut Quotas::default();
        assert!(reserve(quotas, 0, 0));
        quotas.readdress(connection(0), connection(7));
        quotas.release(connection(7));
        assert!(quotas.by_user.is_empty() && quotas.by_vhost.is_empty());
    }
}
