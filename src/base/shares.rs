//! How the memory limit is divided. The parts never overlap, and add up to no more than the limit.
//!
//! ```text
//! the program and its threads | the allocator's slack | large messages | overdraft | lasting | passing
//! ```
//!
//! *Lasting* uses hold their memory for as long as clients like: definitions, connections, indexes.
//! *Passing* uses hold messages, which move on or spill by themselves. The *overdraft* is room for one more
//! large message, and is lent to nothing else. So whatever must have that room to go on, such as the copy that
//! dead-letters a message, finds it however full all else is.

use super::limits::{CORE_BYTES, MIB, PROGRAM_BYTES, TRANSACTION_MAX_BYTES, WORKING_MIN_BYTES};

/// What memory is for. Each use has its own answer when room is short.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Use {
    /// Queued messages, other than large ones.
    Messages,
    /// Each large message, wherever it is. See [`super::lease`].
    LargeMessages,
    /// Publishes that no queue has taken yet.
    Publishing,
    /// Unfinished messages and open transactions.
    Staging,
    /// What has been read for connections that are paused.
    Input,
    /// Deliveries and replies that sockets have yet to take.
    Output,
    /// Queues, exchanges, bindings, users and all else that the catalog defines.
    Definitions,
    /// What queues know of their messages: lanes, ranges and indexes.
    Indexes,
    /// Connections, channels and consumers.
    Clients,
    /// The records of unacknowledged deliveries.
    Tracking,
    /// The times of delayed retries.
    Retries,
    /// The ids that deduplicating queues and exchanges remember.
    Deduplication,
    /// HTTP requests and answers, and the figures that the API keeps.
    Http,
}

/// A use's part of its group, in hundredths.
#[derive(Clone, Copy)]
enum Part {
    Large,
    Lasting(usize),
    Passing(usize),
}

/// Each use in the order of the enum, with its name in the metrics.
const USES: [(Use, &str, Part); Use::COUNT] = [
    (Use::Messages, "messages", Part::Passing(32)),
    (Use::LargeMessages, "large_messages", Part::Large),
    (Use::Publishing, "publishing", Part::Passing(10)),
    (Use::Staging, "staging", Part::Passing(10)),
    (Use::Input, "input", Part::Passing(6)),
    (Use::Output, "output", Part::Passing(24)),
    (Use::Definitions, "definitions", Part::Lasting(44)),
    (Use::Indexes, "indexes", Part::Lasting(16)),
    (Use::Clients, "clients", Part::Lasting(14)),
    (Use::Tracking, "tracking", Part::Lasting(4)),
    (Use::Retries, "retries", Part::Lasting(4)),
    (Use::Deduplication, "deduplication", Part::Lasting(8)),
    (Use::Http, "http", Part::Lasting(10)),
];

/// The passing part that is left for buffers on their way to the disk or to other queues. Each
/// shard has an even part of it, as no disk is faster for being given more.
const BUFFERS_PERCENT: usize = 18;

/// With this much, passing uses can spare some.
const PASSING_AMPLE_BYTES: usize = 16 * MIB;

impl Use {
    pub const COUNT: usize = Self::Http as usize + 1;

    pub fn all() -> [Self; Self::COUNT] {
        USES.map(|(usage, ..)| usage)
    }

    pub fn name(self) -> &'static str {
        USES[self as usize].1
    }

    pub(super) fn is_passing(self) -> bool {
        matches!(USES[self as usize].2, Part::Passing(_))
    }
}

/// What the program and so many shards take before any client comes.
pub fn overhead_bytes(shards: u16) -> usize {
    PROGRAM_BYTES + usize::from(shards) * CORE_BYTES
}

/// How many copies of a message a node of a cluster may hold, in its logs and on its links.
pub const MESSAGE_COPIES: usize = 10;

/// What a node of a cluster adds to its overhead: Raft's logs, and what is on its way between nodes.
pub fn cluster_bytes(limit_bytes: usize) -> usize {
    (limit_bytes / 5).min(1024 * MIB)
}

/// The working memory is at least so many largest messages: one, its overdraft, and three for all else.
const WORKING_MESSAGES_MIN: usize = 5;

/// The largest message that so much working memory has room for.
pub fn largest_message_bytes(working_bytes: usize) -> usize {
    working_bytes / WORKING_MESSAGES_MIN
}

/// The lowest limit for so many shards and such messages, in whole mebibytes.
pub fn limit_min_bytes(shards: u16, message_max_bytes: usize) -> usize {
    let working_bytes = WORKING_MIN_BYTES.max(message_max_bytes * WORKING_MESSAGES_MIN);
    (overhead_bytes(shards) + working_bytes).next_multiple_of(MIB)
}

#[derive(Clone, Copy, Debug)]
pub struct Shares {
    large_bytes: usize,
    /// What the unfinished messages and open transactions of one connection may take.
    connection_staging_bytes: usize,
    lasting_bytes: usize,
    passing_bytes: usize,
    /// What large messages may borrow beyond their share.
    loan_max_bytes: usize,
}

impl Shares {
    /// `working_bytes` is the limit less the overhead.
    pub(super) fn new(working_bytes: usize, message_max_bytes: usize) -> Self {
        let largest_bytes = message_max_bytes.min(largest_message_bytes(working_bytes));
        // The allocator rounds sizes up by as much, and a page stays while one block of it is used.
        let pool_bytes = working_bytes - working_bytes / 8;
        let large_bytes = largest_bytes.max(pool_bytes / 8);
        let connection_staging_bytes =
            (large_bytes / 2).min(TRANSACTION_MAX_BYTES).max(message_max_bytes + MIB);
        let rest_bytes = pool_bytes - large_bytes - connection_staging_bytes.min(large_bytes);
        // Passing uses only get slower with less, where lasting ones refuse. So they give the overdraft
        // its room, unless they have little.
        let lasting_part = |bytes: usize| bytes / 100 * 76;
        let lasting_bytes = rest_bytes
            .saturating_sub(PASSING_AMPLE_BYTES)
            .clamp(lasting_part(rest_bytes), lasting_part(pool_bytes - large_bytes));
        let passing_bytes = rest_bytes - lasting_bytes;
        // A loan cannot be called in. So it is no more than passing uses free by halving their
        // shares, and they give none while they have less than one largest message.
        let loan_max_bytes =
            (passing_bytes / 5 * 2).min(passing_bytes.saturating_sub(largest_bytes));
        Self { large_bytes, connection_staging_bytes, lasting_bytes, passing_bytes, loan_max_bytes }
    }

    /// All the shares together. The overdraft is none of them.
    pub(super) fn total_bytes(&self) -> usize {
        self.large_bytes + self.lasting_bytes + self.passing_bytes
    }

    /// The most that one lease goes beyond the share for large messages: a message, or a transaction's reserve.
    pub fn overdraft_bytes(&self) -> usize {
        self.connection_staging_bytes.min(self.large_bytes)
    }

    pub(super) fn connection_staging_bytes(&self) -> usize {
        self.connection_staging_bytes
    }

    pub fn bytes(&self, usage: Use) -> usize {
        match USES[usage as usize].2 {
            Part::Large => self.large_bytes,
            Part::Lasting(percent) => self.lasting_bytes / 100 * percent,
            Part::Passing(percent) => self.passing_bytes / 100 * percent,
        }
    }

    pub(super) fn loan_max_bytes(&self) -> usize {
        self.loan_max_bytes
    }

    pub(super) fn passing_bytes(&self) -> usize {
        self.passing_bytes
    }

    pub(super) fn buffers_bytes(&self) -> usize {
        self.passing_bytes / 100 * BUFFERS_PERCENT
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_table_has_each_use_in_its_place() {
        assert!(Use::all().iter().enumerate().all(|(index, &usage)| index == usage as usize));
    }

    #[test]
    fn the_shares_leave_the_allocator_its_part_and_hold_a_largest_message_and_its_copy() {
        for (shards, message_bytes) in [(1, 1), (2, 16 * MIB), (16, 16 * MIB), (64, 512 * MIB)] {
            for factor in [1, 2, 100] {
                let limit_bytes = factor * limit_min_bytes(shards, message_bytes);
                let working_bytes = limit_bytes - overhead_bytes(shards);
                let shares = Shares::new(working_bytes, message_bytes);
                let bytes: usize = Use::all().map(|it| shares.bytes(it)).iter().sum();
                assert!(bytes + shares.buffers_bytes() <= shares.total_bytes());
                assert!(
                    shares.total_bytes() + shares.overdraft_bytes()
                        <= working_bytes.div_ceil(8) * 7
                );
                assert!(shares.bytes(Use::LargeMessages) >= message_bytes);
                assert!(shares.overdraft_bytes() >= message_bytes);
            }
        }
    }
}
