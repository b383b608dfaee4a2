//! What all the sessions of a shard work with.

use std::collections::VecDeque;

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use sha2::{Digest, Sha256};

use super::client::Gauges;
use super::event::Event;
use super::observation::{Notices, Observer};
use super::storage_quotas::StorageQuotas;
use crate::base::ids::{Name, ShardId};
use crate::base::memory::Account;
use crate::base::settings::{Budget, Settings};
use crate::base::time_history::TimeHistory;
use crate::command::batcher::Batcher;
use crate::command::outbox::Outbox;
use crate::stats::{Counters, ExchangeCounts, Unroutable};
use crate::topology::{LoginThrottle, Routes, RoutingTable};

pub struct Context {
    /// The broker's own time.
    pub now_ms: u64,
    /// How far the time of day is ahead of that.
    pub wall_lead_ms: i64,
    pub time_history: TimeHistory,
    pub settings: Settings,
    pub budget: Budget,
    pub account: Account,
    pub routing: RoutingTable,
    /// The queues of the message that was routed last.
    pub routes: Routes,
    /// It holds the messages of one publisher at a time.
    pub batcher: Batcher,
    pub outbox: Outbox,
    /// How any shard of the cluster reaches this one.
    pub public_shard: ShardId,
    /// Those of the session that was called last. Its protocol takes them at once.
    pub events: VecDeque<Event>,
    pub entropy: Entropy,
    pub login_throttle: LoginThrottle,
    pub gauges: Gauges,
    pub storage_quotas: StorageQuotas,
    pub observer: Observer,
    pub notices: Notices,
    pub counters: Counters,
    /// These two are since the last report to the admin thread.
    pub exchange_counts: ExchangeCounts,
    pub unroutable: Unroutable,
}

impl Context {
    pub fn is_in_cluster(&self) -> bool {
        !self.public_shard.is_local()
    }

    /// `seed` is random, unless this is a simulation.
    pub fn new(
        shard: ShardId,
        settings: Settings,
        account: Account,
        seed: [u8; 32],
        now_ms: u64,
    ) -> Self {
        let budget = settings.budget();
        // What an exchange chooses shows, so it must tell nothing of the seed.
        let chance =
            u64::from_le_bytes(*Sha256::digest(seed).first_chunk().expect("a digest has 32 bytes"));
        Self {
            now_ms,
            wall_lead_ms: 0,
            time_history: TimeHistory::default(),
            account,
            routing: RoutingTable::default(),
            routes: Routes::with_seed(chance),
            observer: Observer::default(),
            notices: Notices::new(&budget, !chance),
            batcher: Batcher::new(budget.large_bytes),
            budget,
            outbox: Outbox::new(shard, settings.shards),
            public_shard: shard,
            events: VecDeque::new(),
            entropy: Entropy { seed, draws: 0 },
            login_throttle: LoginThrottle::new(settings.shards),
            gauges: Gauges::default(),
            storage_quotas: StorageQuotas::new(shard, settings.shards),
            counters: Counters::default(),
            exchange_counts: ExchangeCounts::default(),
            unroutable: Unroutable::default(),
            settings,
        }
    }

    /// Whether the broker publishes to `amq.rabbitmq.event`.
    #[inline]
    pub fn has_events(&self) -> bool {
        self.settings.event_vhost.is_some()
    }

    /// The time of day, for whatever people and clients see.
    pub fn wall_ms(&self) -> u64 {
        self.now_ms.saturating_add_signed(self.wall_lead_ms)
    }
}

/// Values that no client can predict, and that a simulation can replay.
pub struct Entropy {
    seed: [u8; 32],
    draws: u64,
}

impl Entropy {
    pub(super) fn secret(&mut self) -> [u8; 16] {
        self.draws += 1;
        let digest = Sha256::new().chain_update(self.seed).chain_update(self.draws.to_le_bytes());
        *digest.finalize().first_chunk().expect("a digest has 32 bytes")
    }

    /// A name for a queue or a consumer whose client gave none.
    pub(super) fn name(&mut self, prefix: &str) -> Name {
        format!("{prefix}{}", BASE64_URL_SAFE_NO_PAD.encode(self.secret())).as_str().into()
    }
}
