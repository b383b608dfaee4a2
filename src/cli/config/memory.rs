//! Fitting the memory limit, the cores and the largest message to each other.
//!
//! What the operator has set stays as it is, and the rest follows from it.

use anyhow::{Result, ensure};

use crate::base::limits::{CORE_BYTES, MIB};
use crate::base::settings::Settings;
use crate::base::shares::{
    MESSAGE_COPIES, cluster_bytes, largest_message_bytes, limit_min_bytes, overhead_bytes,
};

/// Below this, a broker has room for too few connections and queues to be of use.
const LIMIT_MIN_BYTES: usize = 32 * MIB;
/// By default, shards take no more of the limit than one part in so many.
const CORES_DIVISOR: usize = 4;

/// The same three as [`Fit`], each if it was set.
#[derive(Clone, Copy, Default)]
pub(super) struct Given {
    pub limit_bytes: Option<usize>,
    pub shards: Option<u16>,
    pub message_max_bytes: Option<usize>,
    pub is_clustered: bool,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) struct Fit {
    pub limit_bytes: usize,
    pub shards: u16,
    pub message_max_bytes: usize,
    pub overhead_bytes: usize,
}

/// The defaults are what the machine has to offer.
pub(super) fn fit(given: Given, default_limit_bytes: usize, default_shards: u16) -> Result<Fit> {
    let message_bytes = given.message_max_bytes.unwrap_or(0);
    let needed_bytes = |shards| {
        let single_bytes = limit_min_bytes(shards, message_bytes).max(LIMIT_MIN_BYTES);
        if given.is_clustered {
            (single_bytes / 4 * 5).max(message_bytes * MESSAGE_COPIES * 5).next_multiple_of(MIB)
        } else {
            single_bytes
        }
    };
    let least_bytes = needed_bytes(given.shards.unwrap_or(1));
    let limit_bytes = given.limit_bytes.unwrap_or(default_limit_bytes.max(least_bytes));
    let is_affordable = |&shards: &u16| {
        needed_bytes(shards) <= limit_bytes
            && usize::from(shards) * CORE_BYTES <= limit_bytes / CORES_DIVISOR
    };
    let shards = given.shards.or_else(|| (1..=default_shards).rfind(is_affordable)).unwrap_or(1);
    let cure = match (needed_bytes(1) <= limit_bytes, limit_min_bytes(shards, 0) <= limit_bytes) {
        _ if limit_bytes < LIMIT_MIN_BYTES => "",
        (true, false) => ", or lower --cores",
        (_, true) => ", or lower --max-message-size",
        (false, false) => ", or lower --cores and --max-message-size",
    };
    let messages = given.message_max_bytes.map(|it| format!(" and messages of {it} bytes"));
    ensure!(
        limit_bytes >= least_bytes,
        "{shards} cores{} need a --memory-limit of at least {}MiB; raise it{cure}",
        messages.unwrap_or_default(),
        least_bytes / MIB
    );
    let (mut overhead_bytes, mut usual_bytes) =
        (overhead_bytes(shards), Settings::default().message_max_bytes);
    if given.is_clustered {
        overhead_bytes += cluster_bytes(limit_bytes).max(message_bytes * MESSAGE_COPIES);
        usual_bytes = usual_bytes.min(1 << (cluster_bytes(limit_bytes) / MESSAGE_COPIES).ilog2());
    }
    let working_bytes = limit_bytes - overhead_bytes;
    let message_max_bytes = match given.message_max_bytes {
        Some(bytes) => bytes,
        None if usual_bytes <= largest_message_bytes(working_bytes) => usual_bytes,
        None => 1 << largest_message_bytes(working_bytes).ilog2(),
    };
    Ok(Fit { limit_bytes, shards, message_max_bytes, overhead_bytes })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_node_of_a_cluster_takes_only_messages_whose_copies_fit() {
        let fit = |limit, message: Option<usize>| {
            let given = Given {
                limit_bytes: Some(limit * MIB),
                shards: Some(1),
                message_max_bytes: message.map(|it| it * MIB),
                is_clustered: true,
            };
            fit(given, 0, 1).map(|it| it.message_max_bytes / MIB).ok()
        };
        assert_eq!([fit(64, None), fit(256, None), fit(1024, None)], [1, 4, 16].map(Some));
        assert_eq!([fit(256, Some(16)), fit(800, Some(16))], [None, Some(16)]);
    }

    /// All three are in mebibytes or cores, on a machine of 1,000 MiB and 64 cores.
    fn fitted(given: [Option<usize>; 3]) -> Result<[usize; 3], String> {
        let [limit, shards, message] = given;
        let given = Given {
            limit_bytes: limit.map(|it| it * MIB),
            shards: shards.map(|it| it as u16),
            message_max_bytes: message.map(|it| it * MIB),
            is_clustered: false,
        };
        let fit = fit(given, 400 * MIB, 64).map_err(|it| it.to_string())?;
        Ok([fit.limit_bytes / MIB, fit.shards.into(), fit.message_max_bytes / MIB])
    }

    #[test]
    fn a_small_limit_lowers_the_largest_message_unless_it_and_its_copy_fit() {
        for (limit, shards, message) in
            [(64, 2, 8), (103, 2, 8), (104, 2, 16), (146, 16, 16), (400, 16, 16)]
        {
            assert_eq!(fitted([Some(limit), Some(shards), None]), Ok([limit, shards, message]));
        }
    }

    #[test]
    fn what_is_not_set_follows_from_what_is() {
        assert_eq!(fitted([None; 3]), Ok([400, 33, 16]));
        assert_eq!(fitted([Some(32), None, None]), Ok([32, 2, 1]));
        assert_eq!(fitted([None, None, Some(512)]), Ok([2581, 1, 512]));
        assert_eq!(fit(Given::default(), MIB, 64).unwrap().limit_bytes, LIMIT_MIN_BYTES);
    }

    #[test]
    fn a_limit_that_is_too_small_is_refused_with_its_cures() {
        let refusal = |given| fitted(given).unwrap_err();
        assert!(refusal([Some(31), None, None]).ends_with("at least 32MiB; raise it"));
        assert!(refusal([Some(40), Some(16), None]).ends_with("74MiB; raise it, or lower --cores"));
        assert!(refusal([Some(64), Some(2), Some(32)]).ends_with("lower --max-message-size"));
    }
}
