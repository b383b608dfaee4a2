//! Asks the shards about their connections: all of them, or the few that a request is about.

use std::net::SocketAddr;
use std::time::{Duration, Instant, SystemTime};

use hashbrown::{HashMap, HashSet};
use smallvec::SmallVec;

use super::broker::Broker;
use super::failure::Failure;
use super::meter::Meter;
use crate::base::ids::{ConnectionAddr, IdMap, QueueId, SessionAddr, ShardId};
use crate::command::AdminRequest;
use crate::stats::{ConnectionReport, EVENTS};

/// Each costs a slice of reports, so past this many a whole census is hardly dearer.
const VISITS_MAX: usize = 16;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Subject {
    /// A connection's remote and local ends.
    Ends(SocketAddr, SocketAddr),
    /// A queue's consumers.
    Consumers(QueueId),
}

/// What is known of the connections that were there when all were last asked for.
#[derive(Default)]
pub(super) struct Census {
    /// Of bytes read and written.
    pub connection_meters: IdMap<ConnectionAddr, Meter<2>>,
    pub channel_meters: IdMap<SessionAddr, Meter<EVENTS>>,
    whereabouts: HashMap<Subject, SmallVec<[ConnectionAddr; 1]>>,
}

/// A queue comes once for each of its consumers.
fn subjects(connection: &ConnectionReport) -> impl Iterator<Item = Subject> {
    let consumers = connection.channels.iter().flat_map(|it| &it.consumers);
    let ends = Subject::Ends(connection.peer.remote, connection.peer.local);
    consumers.map(|it| Subject::Consumers(it.queue)).chain([ends])
}

impl Census {
    fn observe(&mut self, connection: &ConnectionReport, now: Instant) {
        let began = || {
            let since = SystemTime::UNIX_EPOCH + Duration::from_millis(connection.since_ms);
            now.checked_sub(since.elapsed().unwrap_or_default()).unwrap_or(now)
        };
        let meter = self.connection_meters.entry(connection.addr);
        let meter = meter.or_insert_with(|| Meter::new(began()));
        meter.totals = [connection.bytes.read, connection.bytes.written];
        meter.roll(now);
        for channel in &connection.channels {
            let meter = self.channel_meters.entry(channel.addr);
            let meter = meter.or_insert_with(|| Meter::new(began()));
            meter.totals = channel.counts.0;
            meter.roll(now);
        }
    }

    /// Keeps the meters of those that are still there, and forgets the others.
    fn renew(&mut self, all: &[ConnectionReport]) {
        let (old, now) = (std::mem::take(self), Instant::now());
        for connection in all {
            let addr = connection.addr;
            self.connection_meters.extend(old.connection_meters.get(&addr).map(|it| (addr, *it)));
            let channels = connection.channels.iter();
            self.channel_meters.extend(
                channels.filter_map(|it| Some((it.addr, *old.channel_meters.get(&it.addr)?))),
            );
            self.observe(connection, now);
            for subject in subjects(connection) {
                let places = self.whereabouts.entry(subject).or_default();
                places.extend((places.last() != Some(&addr)).then_some(addr));
            }
        }
    }

    /// Only a whole census may add meters, since nothing else drops them.
    fn has_metered(&self, connection: &ConnectionReport) -> bool {
        connection.channels.iter().all(|it| self.channel_meters.contains_key(&it.addr))
            && self.connection_meters.contains_key(&connection.addr)
    }
}

impl Broker {
    async fn slice(&self, shard: ShardId, from: u32) -> Result<Vec<ConnectionReport>, Failure> {
        self.inquire(shard, |responder| AdminRequest::Connections(from, responder)).await
    }

    /// All that are open. Their meters are in the view afterwards.
    pub(super) async fn connections(&self) -> Result<Vec<ConnectionReport>, Failure> {
        let mut all = Vec::new();
        for shard in self.shards() {
            let mut next = Some(0);
            while let Some(from) = next {
                let some = self.slice(shard, from).await?;
                next = some.last().map(|last| last.addr.slot + 1);
                all.extend(some);
            }
        }
        // One that has moved to a later shard meanwhile has been seen twice.
        let mut seen = HashSet::with_capacity(all.len());
        all.retain(|it| seen.insert((it.peer.remote, it.peer.local, it.since_ms)));
        self.view().census.renew(&all);
        Ok(all)
    }

    /// Connections among which are the `count` that a subject has. They are looked for where the
    /// last census found them, and only if any is missing there does a new one follow.
    pub(super) async fn connections_with(
        &self,
        subject: Subject,
        count: usize,
    ) -> Result<Vec<ConnectionReport>, Failure> {
        let places = self.view().census.whereabouts.get(&subject).cloned();
        let mut found = Vec::new();
        for addr in places.filter(|it| it.len() <= VISITS_MAX).unwrap_or_default() {
            let slice = self.slice(addr.shard, addr.slot).await?;
            found.extend(slice.into_iter().next().filter(|it| it.addr == addr));
        }
        let count_in = |all: &[ConnectionReport]| {
            all.iter().flat_map(subjects).filter(|it| *it == subject).count()
        };
        if count_in(&found) != count || !found.iter().all(|it| self.view().census.has_metered(it)) {
            let all = self.connections().await?;
            // A connection that was between two shards has arrived by the next census. None that
            // has a consumer moves.
            let may_have_moved = matches!(subject, Subject::Ends(..)) && count_in(&all) < count;
            return if may_have_moved { self.connections().await } else { Ok(all) };
        }
        found.iter().for_each(|it| self.view().census.observe(it, Instant::now()));
        Ok(found)
    }
}
