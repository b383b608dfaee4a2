//! What the vhosts that have a `max-stored-bytes` hold, on all shards together.

use std::collections::BTreeMap;

use crate::base::ids::Name;
use crate::stats::{ShardReport, StorageQuotaReport};

pub(in crate::admin) type StorageQuotas = BTreeMap<Name, StorageQuotaReport>;

pub(in crate::admin) fn storage_quotas(shards: &[ShardReport]) -> StorageQuotas {
    let mut sums = StorageQuotas::new();
    for part in shards.iter().flat_map(|shard| &shard.storage_quotas) {
        let add = |sum: &mut StorageQuotaReport| {
            sum.stored_bytes += part.stored_bytes;
            sum.is_blocked |= part.is_blocked;
        };
        sums.entry(part.vhost.clone()).and_modify(add).or_insert_with(|| part.clone());
    }
    sums
}
