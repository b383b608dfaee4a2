//! A node's memory, in the categories that RabbitMQ's tools expect.

use serde_json::{Value, json};

use super::node_facts::{self, Fact};
use crate::admin::broker::Broker;
use crate::admin::call::Call;
use crate::admin::failure::Outcome;
use crate::admin::json::merged;
use crate::base::memory::Use;
use crate::runtime::host::Usage;

/// Each of RabbitMQ's categories, with the uses that come closest to it.
const CATEGORIES: &[(&str, &[Use])] = &[
    ("binary", &[Use::Messages, Use::LargeMessages]),
    ("connection_readers", &[Use::Input, Use::Staging, Use::Publishing]),
    ("connection_writers", &[Use::Output]),
    ("connection_channels", &[Use::Tracking]),
    ("connection_other", &[Use::Clients]),
    ("queue_procs", &[Use::Retries, Use::Deduplication]),
    ("msg_index", &[Use::Indexes]),
    ("metadata_store", &[Use::Definitions]),
    ("mgmt_db", &[Use::Http]),
];

/// The parts of Erlang's runtime. Tools refuse an answer that lacks them.
const ERLANG_CATEGORIES: &[&str] = &[
    "allocated_unused",
    "atom",
    "code",
    "metadata_store_ets",
    "metrics",
    "mnesia",
    "other_ets",
    "other_proc",
    "plugins",
    "quorum_ets",
    "quorum_queue_dlx_procs",
    "quorum_queue_procs",
    "reserved_unallocated",
    "stream_queue_coordinator_procs",
    "stream_queue_procs",
    "stream_queue_replica_reader_procs",
];

/// The bytes of each category. `other_system` is what the process holds beyond all the others.
fn categories(broker: &Broker, resident_bytes: u64) -> Vec<(&'static str, u64)> {
    let bytes =
        |uses: &[Use]| uses.iter().map(|&it| broker.handle.memory.lent_bytes(it) as u64).sum();
    let mut all: Vec<_> = CATEGORIES.iter().map(|&(name, uses)| (name, bytes(uses))).collect();
    all.push(("other_system", resident_bytes.saturating_sub(all.iter().map(|it| it.1).sum())));
    all.extend(ERLANG_CATEGORIES.iter().map(|&name| (name, 0)));
    all
}

pub(super) fn breakdown(broker: &Broker) -> Value {
    let resident_bytes = Usage::now().resident_bytes;
    let all = categories(broker, resident_bytes);
    let sum: u64 = all.iter().map(|it| it.1).sum();
    let total = json!({"rss": resident_bytes, "allocated": sum, "erlang": sum});
    merged(all.into_iter().collect(), json!({"strategy": "rss", "total": total}))
}

/// In hundredths, rounded up.
pub(super) fn shares(broker: &Broker) -> Value {
    let all = categories(broker, Usage::now().resident_bytes);
    let sum = all.iter().map(|it| it.1).sum::<u64>().max(1);
    let shares = all.into_iter().map(|(name, bytes)| (name, (100 * bytes).div_ceil(sum)));
    merged(shares.collect(), json!({"total": 100}))
}

pub(super) async fn absolute(call: Call) -> Outcome {
    call.one(Some(json!({"memory": node_facts::of_named(&call, Fact::Memory).await?})))
}

pub(super) async fn relative(call: Call) -> Outcome {
    call.one(Some(json!({"memory": node_facts::of_named(&call, Fact::RelativeMemory).await?})))
}
