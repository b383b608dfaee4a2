//! Where each connection was when all were last listed, and the rates of each.

use std::net::SocketAddr;
use std::time::{Duration, Instant, SystemTime};

use hashbrown::HashMap;
use smallvec::SmallVec;

use super::rates::RateCounters;
use crate::base::ids::{ConnectionAddr, IdMap, QueueId, SessionAddr};
use crate::stats::{ConnectionReport, EVENTS};

/// What connections can be looked up by.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(in crate::admin) enum ConnectionKey {
    Socket { remote: SocketAddr, local: SocketAddr },
    ConsumesFrom(QueueId),
}

/// A queue's key comes once for each consumer that the connection has on it.
fn keys(connection: &ConnectionReport) -> impl Iterator<Item = ConnectionKey> {
    let consumers = connection.channels.iter().flat_map(|it| &it.consumers);
    let (remote, local) = (connection.peer.remote, connection.peer.local);
    let queues = consumers.map(|it| ConnectionKey::ConsumesFrom(it.queue));
    queues.chain([ConnectionKey::Socket { remote, local }])
}

/// How many sockets or consumers among `connections` have this key.
pub(in crate::admin) fn count_with_key(
    connections: &[ConnectionReport],
    key: ConnectionKey,
) -> usize {
    connections.iter().flat_map(keys).filter(|it| *it == key).count()
}

/// It is made anew at each listing, since nothing else would drop the entries of closed connections.
#[derive(Default)]
pub(in crate::admin) struct ConnectionIndex {
    /// The bytes that each connection has read and written.
    traffic: IdMap<ConnectionAddr, RateCounters<2>>,
    channel_events: IdMap<SessionAddr, Box<RateCounters<EVENTS>>>,
    addresses: HashMap<ConnectionKey, SmallVec<[ConnectionAddr; 1]>>,
}

impl ConnectionIndex {
    pub(in crate::admin) fn traffic(&self, connection: ConnectionAddr) -> Option<&RateCounters<2>> {
        self.traffic.get(&connection)
    }

    pub(in crate::admin) fn channel_events(
        &self,
        channel: SessionAddr,
    ) -> Option<RateCounters<EVENTS>> {
        self.channel_events.get(&channel).map(|it| **it)
    }

    /// Where the connections with this key were at the last listing.
    pub(in crate::admin) fn addresses(&self, key: ConnectionKey) -> &[ConnectionAddr] {
        self.addresses.get(&key).map_or(&[], |it| it)
    }

    /// Adds a connection to an index that is being made anew. Its rates carry on from the `old` one.
    pub(in crate::admin) fn add(&mut self, connection: &ConnectionReport, old: &Self) {
        let addr = connection.addr;
        self.traffic.extend(old.traffic(addr).map(|it| (addr, *it)));
        let channels = connection.channels.iter();
        self.channel_events
            .extend(channels.filter_map(|it| Some((it.addr, old.channel_events(it.addr)?.into()))));
        self.record(connection, Instant::now());
        for key in keys(connection) {
            let addresses = self.addresses.entry(key).or_default();
            addresses.extend((addresses.last() != Some(&addr)).then_some(addr));
        }
    }

    /// About how much memory it takes.
    pub(super) fn bytes(&self) -> usize {
        self.traffic.allocation_size()
            + self.channel_events.allocation_size()
            + self.channel_events.len() * size_of::<RateCounters<EVENTS>>()
            + self.addresses.allocation_size()
    }

    /// Updates the rates of a few connections. If any of them or of their channels is new, this
    /// does nothing and returns false.
    pub(in crate::admin) fn try_update(&mut self, some: &[ConnectionReport]) -> bool {
        let are_known = some.iter().all(|connection| {
            connection.channels.iter().all(|it| self.channel_events.contains_key(&it.addr))
                && self.traffic.contains_key(&connection.addr)
        });
        if are_known {
            some.iter().for_each(|connection| self.record(connection, Instant::now()));
        }
        are_known
    }

    fn record(&mut self, connection: &ConnectionReport, now: Instant) {
        let opened = || {
            let since = SystemTime::UNIX_EPOCH + Duration::from_millis(connection.since_ms);
            now.checked_sub(since.elapsed().unwrap_or_default()).unwrap_or(now)
        };
        let traffic =
            self.traffic.entry(connection.addr).or_insert_with(|| RateCounters::new(opened()));
        traffic.set_totals([connection.bytes.read, connection.bytes.written]);
        traffic.end_interval(now);
        for channel in &connection.channels {
            let events = self.channel_events.entry(channel.addr);
            let events = events.or_insert_with(|| RateCounters::new(opened()).into());
            events.set_totals(channel.counts.0);
            events.end_interval(now);
        }
    }
}
