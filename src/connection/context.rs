//! What all connections of a shard work with.

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use sha2::{Digest, Sha256};

use super::flow::Gauges;
use crate::base::ids::Name;
use crate::base::settings::{Budget, Settings};
use crate::command::batcher::Batcher;
use crate::command::outbox::Outbox;
use crate::stats::{Counters, ExchangeCounts, Unroutable};
use crate::topology::{LoginThrottle, Routes, RoutingTable};

pub struct Context {
    pub now_ms: u64,
    /// How far the time of day is ahead of that.
    pub wall_lead_ms: i64,
    pub settings: Settings,
    pub budget: Budget,
    pub routing: RoutingTable,
    pub routes: Routes,
    pub batcher: Batcher,
    pub outbox: Outbox,
    pub entropy: Entropy,
    pub guesses: LoginThrottle,
    pub gauges: Gauges,
    pub counters: Counters,
    pub exchange_counts: ExchangeCounts,
    /// Since the last report.
    pub unroutable: Unroutable,
}

impl Context {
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
    pub fn new(seed: [u8; 32]) -> Self {
        Self { seed, draws: 0 }
    }

    pub(super) fn secret(&mut self) -> [u8; 16] {
        self.draws += 1;
        let digest = Sha256::new().chain_update(self.seed).chain_update(self.draws.to_le_bytes());
        *digest.finalize().first_chunk().expect("a digest has 32 bytes")
    }

    pub(super) fn name(&mut self, prefix: &str) -> Name {
        format!("{prefix}{}", BASE64_URL_SAFE_NO_PAD.encode(self.secret())).as_str().into()
    }
}
