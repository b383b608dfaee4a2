//! Which vhosts have reached their `max-stored-bytes`, as one shard knows it.
//!
//! Each shard measures its own queues, and reports its part of a vhost's bytes to all the others.
//! Such a report travels with the windows that it gives back, so a publisher has heard of the bytes
//! before it can send many more.
//!
//! Every shard blocks as soon as the parts add up to the limit. The first shard also holds the
//! block until a tenth of the limit is free again. Shards hear the reports in different orders, so
//! if each did that for itself, some could stay blocked while others went on.
//!
//! In a cluster the reports go to the other nodes' shards too, and each node has its own hold.

use std::collections::{BTreeMap, BTreeSet};

use crate::base::ids::{Name, ShardId};
use crate::command::cluster::Core;
use crate::command::outbox::Outbox;
use crate::command::{Command, Holdings, StoredBytes, ToShard};
use crate::stats::StorageQuotaReport;
use crate::topology::roster::Roster;

/// A block is held until this part of the limit is free, so that it does not flap.
const FREE_DIVISOR: u64 = 10;
/// What all shards together have not yet reported is at most this part of the limit.
const UNREPORTED_DIVISOR: u64 = 32;
/// When a hold ends, a shard is open for this many turns, even if others have filled the vhost again
/// by then: one to resume its publishers, and one to read from them. Otherwise the quickest shard's
/// publishers would take all the room each time.
const RELEASE_TURNS: u8 = 2;
/// A vhost that stays at its limit is blocked again and again, and must not flood the log.
const LOG_INTERVAL_MS: u64 = 60_000;

/// Whether a vhost's publishers may go on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Admission {
    Open,
    /// The limit is new, or the broker has just started, and some shard has yet to report.
    Unknown,
    Blocked {
        limit_bytes: u64,
    },
}

impl Admission {
    /// What clients are told if they are blocked.
    pub fn reason(self) -> Option<String> {
        let Self::Blocked { limit_bytes } = self else { return None };
        Some(format!("the vhost has reached its max-stored-bytes of {limit_bytes}"))
    }
}

struct Quota {
    limit_bytes: u64,
    own: Holdings,
    /// The last report of each shard, this one's too.
    reported: Vec<Option<Holdings>>,
    /// Those of the other nodes' shards.
    elsewhere: BTreeMap<Core, Holdings>,
    /// The first shard decides this.
    is_held: bool,
    /// How many of the [`RELEASE_TURNS`] are left.
    open_turns: u8,
    /// Whether the others must be told, however little has changed.
    must_report: bool,
    next_log_ms: u64,
}

impl Quota {
    fn total(&self, own: ShardId, part: impl Fn(Holdings) -> u64) -> Option<u64> {
        let others = self.reported.iter().enumerate().filter(|it| it.0 != own.index());
        let known = self.elsewhere.values().copied().chain([self.own]);
        others.map(|it| *it.1).chain(known.map(Some)).map(|it| it.map(&part)).sum()
    }

    fn total_bytes(&self, own: ShardId) -> Option<u64> {
        self.total(own, |it| it.bytes)
    }

    fn admission(&self, own: ShardId) -> Admission {
        match self.total_bytes(own) {
            None => Admission::Unknown,
            Some(bytes) if bytes < self.limit_bytes && !self.is_held => Admission::Open,
            Some(_) => Admission::Blocked { limit_bytes: self.limit_bytes },
        }
    }

    fn set_held(&mut self, is_held: bool) {
        if std::mem::replace(&mut self.is_held, is_held) && !is_held {
            self.open_turns = RELEASE_TURNS;
        }
    }

    /// Begins or ends the hold, as the first shard.
    fn decide(&mut self, vhost: &Name, now_ms: u64) {
        let margin_bytes = if self.is_held { self.limit_bytes / FREE_DIVISOR } else { 0 };
        let is_held =
            self.total_bytes(ShardId(0)).is_some_and(|it| it >= self.limit_bytes - margin_bytes);
        self.must_report |= self.is_held != is_held;
        self.set_held(is_held);
        if is_held && self.must_report && now_ms >= self.next_log_ms {
            self.next_log_ms = now_ms + LOG_INTERVAL_MS;
            let limit = self.limit_bytes;
            tracing::warn!(
                "the vhost {vhost:?} has reached its max-stored-bytes of {limit}: its publishers are blocked"
            );
        }
    }

    fn unreported_bytes(&self, own: ShardId) -> u64 {
        let Holdings { bytes, consumable_bytes } = self.reported[own.index()].unwrap_or_default();
        self.own.bytes.abs_diff(bytes).max(self.own.consumable_bytes.abs_diff(consumable_bytes))
    }
}

pub struct StorageQuotas {
    own: ShardId,
    shards: u16,
    quotas: BTreeMap<Name, Quota>,
    /// The vhosts whose publishers must wait.
    closed: BTreeMap<Name, Admission>,
    /// The vhosts that [`Self::update`] has to look at.
    changed: BTreeSet<Name>,
    /// Set by a tick, after which even a small change is reported.
    reports_all: bool,
    /// In a cluster: the reports that the other nodes have yet to be sent.
    for_nodes: Option<Vec<(Name, Holdings)>>,
}

impl StorageQuotas {
    pub(super) fn new(own: ShardId, shards: u16) -> Self {
        let (quotas, closed, changed) = Default::default();
        Self { own, shards, quotas, closed, changed, reports_all: false, for_nodes: None }
    }

    /// While no vhost is blocked, this looks at nothing but an empty map.
    #[inline]
    pub fn admission(&self, vhost: &Name) -> Admission {
        self.closed.get(vhost).copied().unwrap_or(Admission::Open)
    }

    pub fn is_limited(&self, vhost: &Name) -> bool {
        self.quotas.contains_key(vhost)
    }

    /// Whether the vhost holds more than twice its limit. Only consumers can end that, so it also takes
    /// more than the limit in messages that they can get.
    pub fn is_overfull(&self, vhost: &Name) -> bool {
        self.quotas.get(vhost).is_some_and(|quota| {
            quota.total_bytes(self.own) > Some(quota.limit_bytes.saturating_mul(2))
                && quota.total(self.own, |it| it.consumable_bytes) > Some(quota.limit_bytes)
        })
    }

    /// A vhost that had no limit counts from zero. Its queues must be measured before the next
    /// [`Self::update`].
    pub fn set_limit(&mut self, vhost: &Name, limit_bytes: Option<u64>) {
        self.changed.insert(vhost.clone());
        let Some(limit_bytes) = limit_bytes else { return drop(self.quotas.remove(vhost)) };
        let (own, reported, elsewhere) = match self.quotas.remove(vhost) {
            Some(old) => (old.own, old.reported, old.elsewhere),
            None => {
                self.closed.insert(vhost.clone(), Admission::Unknown);
                (Holdings::default(), vec![None; self.shards.into()], BTreeMap::new())
            }
        };
        let quota = Quota {
            limit_bytes,
            own,
            reported,
            elsewhere,
            is_held: false,
            open_turns: 0,
            must_report: true,
            next_log_ms: 0,
        };
        self.quotas.insert(vhost.clone(), quota);
    }

    /// One of the shard's queues has been measured again.
    pub fn note_queue(&mut self, vhost: &Name, old: Holdings, new: Holdings) {
        let quota = self.quotas.get_mut(vhost).expect("only limited vhosts are measured");
        let Holdings { bytes, consumable_bytes } = &mut quota.own;
        *bytes = bytes.strict_sub(old.bytes) + new.bytes;
        *consumable_bytes =
            consumable_bytes.strict_sub(old.consumable_bytes) + new.consumable_bytes;
        self.changed.insert(vhost.clone());
    }

    /// A report for a limit that has been cleared since is ignored.
    pub fn receive(&mut self, StoredBytes { vhost, from, holdings, is_held }: StoredBytes) {
        let Some(quota) = self.quotas.get_mut(&vhost) else { return };
        quota.reported[from.index()] = Some(holdings);
        if from == ShardId(0) {
            quota.set_held(is_held);
        }
        self.changed.insert(vhost);
    }

    pub fn receive_from_node(&mut self, from: Core, vhost: Name, holdings: Holdings) {
        let Some(quota) = self.quotas.get_mut(&vhost) else { return };
        quota.elsewhere.insert(from, holdings);
        self.changed.insert(vhost);
    }

    /// Other nodes have come or gone. Those that serve now are told everything.
    pub fn follow_roster(&mut self, roster: &Roster) {
        self.for_nodes.get_or_insert_default();
        for (vhost, quota) in &mut self.quotas {
            quota.elsewhere.retain(|core, _| core.process.serves_in(roster));
            quota.must_report = true;
            self.changed.insert(vhost.clone());
        }
    }

    pub fn take_reports_for_nodes(&mut self) -> Vec<(Name, Holdings)> {
        self.for_nodes.as_mut().map(std::mem::take).unwrap_or_default()
    }

    pub fn tick(&mut self) {
        let unreported = self.quotas.iter().filter(|it| it.1.unreported_bytes(self.own) > 0);
        self.changed.extend(unreported.map(|it| it.0.clone()));
        self.reports_all = !self.changed.is_empty();
    }

    #[inline]
    pub fn has_changes(&self) -> bool {
        !self.changed.is_empty()
    }

    /// Sends the reports that are due. Returns the vhosts whose [`Admission`] has changed.
    pub fn update(&mut self, now_ms: u64, outbox: &mut Outbox) -> BTreeSet<Name> {
        let mut vhosts = std::mem::take(&mut self.changed);
        vhosts.retain(|vhost| {
            let admission = self.update_quota(vhost, now_ms, outbox);
            let before = match admission {
                Admission::Open => self.closed.remove(vhost),
                _ => self.closed.insert(vhost.clone(), admission),
            };
            before.unwrap_or(Admission::Open) != admission
        });
        self.reports_all = false;
        vhosts
    }

    fn update_quota(&mut self, vhost: &Name, now_ms: u64, outbox: &mut Outbox) -> Admission {
        let (from, Some(quota)) = (self.own, self.quotas.get_mut(vhost)) else {
            return Admission::Open;
        };
        if from == ShardId(0) {
            quota.decide(vhost, now_ms);
        }
        let admission = quota.admission(from);
        // Only the first shard's hold keeps a block from flapping, so it must learn of the cause.
        let has_reached_limit = admission != Admission::Open && !quota.is_held;
        let slack_bytes = match self.reports_all || has_reached_limit {
            true => 0,
            false => quota.limit_bytes / UNREPORTED_DIVISOR / u64::from(self.shards),
        };
        if std::mem::take(&mut quota.must_report) || quota.unreported_bytes(from) > slack_bytes {
            let Quota { own: holdings, is_held, .. } = *quota;
            quota.reported[from.index()] = Some(holdings);
            self.for_nodes.iter_mut().for_each(|it| it.push((vhost.clone(), holdings)));
            for shard in (0..self.shards).map(ShardId).filter(|&shard| shard != from) {
                let report = StoredBytes { vhost: vhost.clone(), from, holdings, is_held };
                outbox.send(shard, Command::Shard(ToShard::StoredBytes(report)));
            }
        }
        if quota.open_turns > 0 && admission != Admission::Unknown {
            quota.open_turns -= 1;
            self.changed.insert(vhost.clone());
            return Admission::Open;
        }
        admission
    }

    pub fn reports(&self) -> Vec<StorageQuotaReport> {
        let report = |(vhost, quota): (&Name, &Quota)| StorageQuotaReport {
            vhost: vhost.clone(),
            limit_bytes: quota.limit_bytes,
            stored_bytes: quota.own.bytes,
            is_blocked: matches!(self.admission(vhost), Admission::Blocked { .. }),
        };
        self.quotas.iter().map(report).collect()
    }

    /// Its part in `Shard::balances`: every shard knows every other's bytes.
    pub fn balances(&self, note: &mut impl FnMut(&'static str, i64)) {
        for quota in self.quotas.values() {
            let known_bytes = quota.total_bytes(self.own).map_or(-1, |it| it as i64);
            let known_bytes =
                known_bytes - quota.elsewhere.values().map(|it| it.bytes as i64).sum::<i64>();
            let own_bytes = quota.own.bytes as i64;
            note(
                "stored bytes that shards disagree on",
                known_bytes - i64::from(self.shards) * own_bytes,
            );
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIMIT_BYTES: u64 = 9600;
    const BLOCKED: Admission = Admission::Blocked { limit_bytes: LIMIT_BYTES };

    /// Three shards, each with one queue of the vhost.
    struct Shards {
        quotas: [StorageQuotas; 3],
        holdings: [Holdings; 3],
        report_count: usize,
    }

    fn vhost() -> Name {
        "shop".into()
    }

    fn consumable(bytes: u64) -> Holdings {
        Holdings { bytes, consumable_bytes: bytes }
    }

    impl Shards {
        fn new() -> Self {
            let quotas = [0, 1, 2].map(|id| StorageQuotas::new(ShardId(id), 3));
            let mut this = Self { quotas, holdings: Default::default(), report_count: 0 };
            assert_eq!(this.limit(Some(LIMIT_BYTES)), Admission::Open);
            this
        }

        /// Passes reports on until none is left. Returns what all shards then agree on.
        fn settle(&mut self) -> Admission {
            while let Some(index) = self.quotas.iter().position(StorageQuotas::has_changes) {
                let mut outbox = Outbox::new(ShardId(index as u16), 3);
                self.quotas[index].update(0, &mut outbox);
                for (to, mut commands) in outbox.take_envelopes() {
                    let Some(Command::Shard(ToShard::StoredBytes(it))) = commands.pop() else {
                        panic!()
                    };
                    self.quotas[to.index()].receive(it);
                    self.report_count += 1;
                }
            }
            let all = self.quotas.each_ref().map(|it| it.admission(&vhost()));
            assert_eq!(all, [all[0]; 3]);
            all[0]
        }

        fn limit(&mut self, bytes: Option<u64>) -> Admission {
            self.quotas.iter_mut().for_each(|it| it.set_limit(&vhost(), bytes));
            self.settle()
        }

        fn hold(&mut self, shard: usize, bytes: u64) -> Admission {
            self.hold_all(shard, consumable(bytes))
        }

        fn hold_all(&mut self, shard: usize, holdings: Holdings) -> Admission {
            let old = std::mem::replace(&mut self.holdings[shard], holdings);
            self.quotas[shard].note_queue(&vhost(), old, holdings);
            self.settle()
        }
    }

    #[test]
    fn a_vhost_is_blocked_on_all_shards_from_its_limit_until_a_tenth_is_free() {
        let mut shards = Shards::new();
        assert_eq!(
            (shards.hold(1, 5000), shards.hold(2, 4599)),
            (Admission::Open, Admission::Open)
        );
        assert_eq!((shards.hold(2, 4600), shards.hold(2, 3640)), (BLOCKED, BLOCKED));
        assert_eq!(
            (shards.hold(1, 4800), shards.hold(1, 5900)),
            (Admission::Open, Admission::Open)
        );
        assert_eq!(shards.quotas[0].admission(&"other".into()), Admission::Open);
    }

    #[test]
    fn a_vhost_is_overfull_above_twice_its_limit_only_while_consumers_can_change_that() {
        let mut shards = Shards::new();
        for (waiting_bytes, bytes, is_overfull) in [
            (0, 19_200, false),
            (1000, 19_200, true),
            (99_000, 9600, false),
            (99_000, 10_000, true),
        ] {
            shards.hold_all(1, Holdings { bytes: waiting_bytes, consumable_bytes: 0 });
            shards.hold(2, bytes);
            assert!(shards.quotas.iter().all(|it| it.is_overfull(&vhost()) == is_overfull));
        }
    }

    #[test]
    fn a_limit_that_is_raised_or_cleared_unblocks_at_once() {
        for limit_bytes in [Some(LIMIT_BYTES + 1), None] {
            let mut shards = Shards::new();
            assert_eq!(shards.hold(1, LIMIT_BYTES), BLOCKED);
            assert_eq!(shards.limit(limit_bytes), Admission::Open);
        }
    }

    #[test]
    fn nothing_is_admitted_until_every_shard_has_reported() {
        let mut quotas = StorageQuotas::new(ShardId(0), 2);
        let outbox = &mut Outbox::new(ShardId(0), 2);
        quotas.set_limit(&vhost(), Some(LIMIT_BYTES));
        assert!(quotas.update(0, outbox).is_empty());
        assert_eq!(quotas.admission(&vhost()), Admission::Unknown);
        let holdings = consumable(1);
        quotas.receive(StoredBytes { vhost: vhost(), from: ShardId(1), holdings, is_held: false });
        assert_eq!(quotas.update(0, outbox), [vhost()].into());
        assert_eq!(quotas.admission(&vhost()), Admission::Open);
    }

    #[test]
    fn a_shard_that_hears_of_a_release_and_the_next_hold_at_once_still_reads_its_publishers() {
        let mut shards = Shards::new();
        assert_eq!(shards.hold(0, LIMIT_BYTES), BLOCKED);
        let (quotas, outbox) = (&mut shards.quotas[1], &mut Outbox::new(ShardId(1), 3));
        for (bytes, is_held) in [(0, false), (LIMIT_BYTES, true)] {
            let holdings = consumable(bytes);
            quotas.receive(StoredBytes { vhost: vhost(), from: ShardId(0), holdings, is_held });
        }
        for admission in [Admission::Open, Admission::Open, BLOCKED] {
            assert!(quotas.has_changes());
            quotas.update(0, outbox);
            assert_eq!(quotas.admission(&vhost()), admission);
        }
    }

    #[test]
    fn a_small_change_is_reported_only_at_the_next_tick() {
        let mut shards = Shards::new();
        let before = shards.report_count;
        shards.hold(1, 100);
        assert_eq!(shards.report_count, before);
        for _ in 0..2 {
            shards.quotas.iter_mut().for_each(StorageQuotas::tick);
            shards.settle();
            assert_eq!(shards.report_count, before + 2);
        }
    }
}
