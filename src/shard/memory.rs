//! A shard's dealings with the memory account, once in each turn.
//!
//! Its connections and its store count their bytes in plain numbers. At the end of a turn those are
//! charged to the account, and the budgets for the next follow from what the other shards hold.

use crate::base::limits::ROOM_POLL_MAX_MS;
use crate::base::memory::{Account, Charge, Use};
use crate::session::Context;
use crate::store::Store;

/// Something waits for room that another shard may free.
#[derive(Clone, Copy)]
struct Wait {
    /// A number that changes when any such wait gets on, and when it last did.
    progress: u64,
    since_ms: u64,
    /// The time of the last turn.
    last_ms: u64,
}

pub(super) struct Memory {
    /// By use.
    charges: [Charge; Use::COUNT],
    wait: Option<Wait>,
}

impl Memory {
    pub(super) fn new(account: &Account) -> Self {
        Self { charges: Use::all().map(|usage| account.charge(usage)), wait: None }
    }

    pub(super) fn end_turn(&mut self, awaits_leases: bool, store: &mut Store, cx: &mut Context) {
        let Context { account, budget, gauges, outbox, .. } = cx;
        self.charges[Use::Messages as usize].set(store.held_bytes());
        for (usage, bytes) in gauges.by_use() {
            self.charges[usage as usize].set(bytes);
        }
        budget.set_limits(|usage| account.limit_bytes(usage));
        store.set_cache_limits(budget);
        let room = &mut outbox.delivery_room;
        room.end_turn(account);
        self.wait = (awaits_leases || store.awaits_large_room() || room.is_awaited()).then(|| {
            let progress = account.pool().lease_changes() + room.served_count();
            let same = self.wait.filter(|it| it.progress == progress);
            Wait {
                progress,
                since_ms: same.map_or(cx.now_ms, |it| it.since_ms),
                last_ms: cx.now_ms,
            }
        });
    }

    /// When to look again for room that something waits for.
    pub(super) fn deadline_ms(&self) -> Option<u64> {
        let Wait { since_ms, last_ms, .. } = self.wait?;
        Some(last_ms + ((last_ms - since_ms) / 8).clamp(1, ROOM_POLL_MAX_MS))
    }
}
