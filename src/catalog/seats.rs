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
pub(super) struct Seats {
    taken: IdMap<ConnectionAddr, Quota>,
    /// No entry is zero.
    by_user: HashMap<Name, Usage>,
    by_vhost: HashMap<Name, Usage>,
}

impl Seats {
    /// Records what a connection has, or with `None` that it has gone.
    pub(super) fn set(&mut self, connection: ConnectionAddr, seat: Option<&Quota>) {
        if let Some(old) = self.taken.remove(&connection) {
            for (all, name) in [(&mut self.by_user, &old.user), (&mut self.by_vhost, &old.vhost)] {
                let usage = all.get_mut(name).expect("a seat is counted");
                usage.connections -= 1;
                usage.channels -= old.channels;
                if usage.connections == 0 {
                    all.remove(name);
                }
            }
        }
        if let Some(new) = seat {
            for (all, name) in [(&mut self.by_user, &new.user), (&mut self.by_vhost, &new.vhost)] {
                let usage = all.entry(name.clone()).or_default();
                usage.connections += 1;
                usage.channels += new.channels;
            }
            self.taken.insert(connection, new.clone());
        }
    }

    pub(super) fn readdress(&mut self, from: ConnectionAddr, to: ConnectionAddr) {
        if let Some(seat) = self.taken.remove(&from) {
            self.taken.insert(to, seat);
        }
    }

    /// Grants a seat, or more channels on one, if the limits allow it.
    pub(super) fn ask(
        &mut self,
        connection: ConnectionAddr,
        seat: &Quota,
        topology: &Topology,
    ) -> Result<(), Error> {
        let Quota { user, vhost, channels } = seat;
        let (of_user, of_vhost) = (self.by_user.get(user), self.by_vhost.get(vhost));
        let [of_user, of_vhost] = [of_user, of_vhost].map(|it| it.copied().unwrap_or_default());
        let passed = |limit: Option<u64>, wanted: u64| limit.filter(|&limit| wanted > limit);
        let user_def = topology.user(user);
        let objection = if let Some(held) = self.taken.get(&connection) {
            let limit = user_def.and_then(|it| it.max_channels);
            passed(limit, of_user.channels - held.channels + channels).map(|limit| {
                format!("number of channels opened for user '{user}' has reached the maximum allowed user limit of ({limit})")
            })
        } else {
            let limit = topology.vhost(vhost).and_then(|it| it.def.max_connections);
            let by_vhost = passed(limit, of_vhost.connections + 1).map(|limit| {
                format!("access to vhost '{vhost}' refused for user '{user}': connection limit ({limit}) is reached")
            });
            let limit = user_def.and_then(|it| it.max_connections);
            by_vhost.or(passed(limit, of_user.connections + 1).map(|limit| {
                format!("connection refused for user '{user}': user connection limit ({limit}) is reached")
            }))
        };
        match objection {
            Some(reason) => return Err(ErrorKind::NotAllowed.because(reason)),
            None => self.set(connection, Some(seat)),
        }
        Ok(())
    }
}
