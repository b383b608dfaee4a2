//! The places for HTTP connections, and which connection gives way when places or memory are short.
//!
//! Connections that the slots' own memory cannot hold borrow what the rest of the broker leaves idle.
//! A connection gives way only while it waits: for its client, or for memory. So clients that are
//! slow or silent delay others by a second or two, and keep nobody out.
//!
//! Logins that wait because of wrong passwords have further places. When those or memory run out, the
//! login with the longest wait ahead gives way at once, as all who come later would wait behind it.

use std::cmp::Reverse;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use futures_lite::future::or;
use slab::Slab;
use tokio::sync::{Notify, watch};
use tokio::time::{sleep_until, timeout};

use crate::base::limits::{
    HTTP_CONNECTIONS_MAX, HTTP_CROWDED_MS, HTTP_DELAYED_LOGINS_MAX, HTTP_DISPLACE_MS, HTTP_SLOW_MS,
    HTTP_STALLED_MS,
};
use crate::base::memory::{Pool, Use};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Activity {
    /// It awaits a request, or the rest of one that is refused.
    Idle,
    /// The broker is at work on a request.
    Working,
    /// The broker delays its login until then.
    AwaitingLogin(Instant),
    AwaitingMemory,
    /// The client sends a body or reads an answer, for which memory is reserved.
    Transferring,
}

struct Occupant {
    bytes: usize,
    activity: Activity,
    since: Instant,
    /// When the activity began, or the client last sent or took a part of a body.
    progressed: Instant,
    must_leave: watch::Sender<bool>,
}

impl Occupant {
    fn login_end(&self) -> Option<Instant> {
        match self.activity {
            Activity::AwaitingLogin(end) => Some(end),
            _ => None,
        }
    }

    fn may_lose_slot(&self, now: Instant) -> bool {
        !matches!(self.activity, Activity::Working | Activity::AwaitingLogin(_))
            && now - self.since >= Duration::from_millis(HTTP_CROWDED_MS)
    }

    fn may_lose_memory(&self, now: Instant) -> bool {
        self.activity == Activity::Transferring
            && (now - self.progressed >= Duration::from_millis(HTTP_STALLED_MS)
                || now - self.since >= Duration::from_millis(HTTP_SLOW_MS))
    }
}

/// The slots of all listeners.
pub(super) struct Slots {
    pool: Arc<Pool>,
    own_bytes: usize,
    /// So many delayed logins do not count as connections.
    login_places: usize,
    freed: Notify,
    borrowed: Notify,
    occupants: Mutex<Slab<Occupant>>,
    /// Locked by the listener whose connection is the next to get a slot.
    line: tokio::sync::Mutex<()>,
}

/// One connection's place.
pub(super) struct Slot {
    slots: Arc<Slots>,
    key: usize,
    must_leave: watch::Receiver<bool>,
}

/// One request's use of its connection, which is idle again when this is dropped.
pub(super) struct SlotUse(Arc<Slot>);

impl Slots {
    pub(super) fn new(pool: Arc<Pool>, own_bytes: usize, open_files_max: usize) -> Arc<Self> {
        // Most descriptors are left to AMQP clients.
        let login_places =
            (open_files_max.saturating_sub(HTTP_CONNECTIONS_MAX) / 4).min(HTTP_DELAYED_LOGINS_MAX);
        let (freed, borrowed, occupants, line) = Default::default();
        Arc::new(Self { pool, own_bytes, login_places, freed, borrowed, occupants, line })
    }

    /// What would be borrowed if connections took so much more.
    fn excess_bytes(&self, more_bytes: usize) -> usize {
        let bytes: usize = self.occupants().iter().map(|(_, it)| it.bytes).sum();
        (bytes + more_bytes).saturating_sub(self.own_bytes)
    }

    /// A loan leaves at least as much idle as it takes.
    fn has_memory(&self, bytes: usize) -> bool {
        self.excess_bytes(bytes) <= self.pool.free_bytes().saturating_sub(bytes)
    }

    fn delayed_logins(&self) -> usize {
        self.occupants().iter().filter_map(|(_, it)| it.login_end()).count()
    }

    fn has_room(&self, bytes: usize) -> bool {
        let further = self.delayed_logins().min(self.login_places);
        self.has_memory(bytes) && self.occupants().len() < HTTP_CONNECTIONS_MAX + further
    }

    /// Displaces connections whenever the broker comes to need the memory that they have borrowed.
    pub(super) async fn repay_loans(self: Arc<Self>) {
        loop {
            match self.excess_bytes(0) {
                0 => self.borrowed.notified().await,
                excess_bytes => {
                    if self.pool.free_bytes() < excess_bytes / 2 {
                        self.free_slot(true, Instant::now());
                    }
                    _ = timeout(Duration::from_millis(HTTP_DISPLACE_MS), self.freed.notified())
                        .await;
                }
            }
        }
    }

    fn occupants(&self) -> MutexGuard<'_, Slab<Occupant>> {
        self.occupants.lock().expect("a panic aborts")
    }

    /// Waits for room for a connection that takes `bytes`, and displaces others to make it.
    pub(super) async fn admit(self: &Arc<Self>, bytes: usize) -> Arc<Slot> {
        let _first = self.line.lock().await;
        while !self.has_room(bytes) {
            self.free_slot(!self.has_memory(bytes), Instant::now());
            _ = timeout(Duration::from_millis(HTTP_DISPLACE_MS), self.freed.notified()).await;
        }
        self.borrowed.notify_one();
        self.pool.lend(Use::Http, 0, bytes);
        let (now, (sender, must_leave)) = (Instant::now(), watch::channel(false));
        let occupant = Occupant {
            bytes,
            activity: Activity::Idle,
            since: now,
            progressed: now,
            must_leave: sender,
        };
        let key = self.occupants().insert(occupant);
        Arc::new(Slot { slots: self.clone(), key, must_leave })
    }

    /// Whether a connection waits for a slot.
    pub(super) fn is_crowded(&self) -> bool {
        self.line.try_lock().is_err()
    }

    /// Ends one connection whose client is slow to use the memory that it holds, if there is one.
    pub(super) fn displace_for_memory(&self) {
        self.displace(Occupant::may_lose_memory, Instant::now());
    }

    /// Displaces a connection that has had its time, or else a delayed login that is in the way.
    fn free_slot(&self, lacks_memory: bool, now: Instant) {
        if !self.displace(Occupant::may_lose_slot, now)
            && (lacks_memory || self.delayed_logins() > self.login_places)
        {
            let soon = now + Duration::from_millis(HTTP_CROWDED_MS);
            self.displace_highest(|it| it.login_end().filter(|&end| end > soon));
        }
    }

    /// Of those that may be displaced, the one that has been still for the longest must leave.
    fn displace(&self, may_be: fn(&Occupant, Instant) -> bool, now: Instant) -> bool {
        self.displace_highest(|it| may_be(it, now).then_some(Reverse(it.progressed)))
    }

    /// Returns false if no connection that stays has a rank.
    fn displace_highest<R: Ord>(&self, rank: impl Fn(&Occupant) -> Option<R>) -> bool {
        let occupants = self.occupants();
        let ranked = occupants.iter().filter_map(|(key, it)| Some((rank(it)?, key)));
        let highest = ranked.filter(|&(_, key)| !*occupants[key].must_leave.borrow()).max();
        highest.map(|(_, key)| occupants[key].must_leave.send_replace(true)).is_some()
    }
}

impl Slot {
    pub(super) fn begin_request(self: Arc<Self>) -> SlotUse {
        let usage = SlotUse(self);
        usage.set(Activity::Working);
        usage
    }

    /// Returns when the connection must give way.
    pub(super) async fn displaced(&self) {
        self.must_leave.clone().wait_for(|&it| it).await.expect("the sender goes with the slot");
    }

    /// Whether a request is in hand, and has come a step further lately.
    pub(super) fn has_progressed_within(&self, time: Duration) -> bool {
        let occupant = &self.slots.occupants()[self.key];
        occupant.activity != Activity::Idle && occupant.progressed.elapsed() < time
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        let Occupant { bytes, .. } = self.slots.occupants().remove(self.key);
        self.slots.pool.lend(Use::Http, bytes, 0);
        self.slots.freed.notify_waiters();
    }
}

impl SlotUse {
    pub(super) fn slot(&self) -> &Slot {
        &self.0
    }

    pub(super) fn set(&self, activity: Activity) {
        let (occupant, now) = (&mut self.0.slots.occupants()[self.0.key], Instant::now());
        (occupant.activity, occupant.since, occupant.progressed) = (activity, now, now);
    }

    /// Delays a login. Returns false if it must give way before the end.
    pub(super) async fn await_login(&self, delay: Duration) -> bool {
        let end = Instant::now() + delay;
        self.set(Activity::AwaitingLogin(end));
        or(sleep_until(end.into()), self.0.displaced()).await;
        self.set(Activity::Working);
        Instant::now() >= end
    }

    pub(super) fn note_progress(&self) {
        self.0.slots.occupants()[self.0.key].progressed = Instant::now();
    }
}

impl Drop for SlotUse {
    fn drop(&mut self) {
        self.set(Activity::Idle);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::limits::MIB;

    /// Which of the connections must leave after one displacement, so long after all began.
    fn leaving<const N: usize>(
        activities: [Activity; N],
        may_be: fn(&Occupant, Instant) -> bool,
        after_ms: u64,
    ) -> [bool; N] {
        let after = Duration::from_millis(after_ms);
        leaving_by(activities, |slots, began| _ = slots.displace(may_be, began + after))
    }

    /// The same for any act, with further places for two logins.
    fn leaving_by<const N: usize>(
        activities: [Activity; N],
        act: impl Fn(&Slots, Instant),
    ) -> [bool; N] {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
        let slots = Slots::new(Pool::new(100 * MIB), N, HTTP_CONNECTIONS_MAX + 4 * 2);
        let uses = activities.map(|_| runtime.block_on(slots.admit(1)).begin_request());
        let began = Instant::now();
        for (key, occupant) in slots.occupants().iter_mut() {
            let progressed = began + Duration::from_micros(key as u64);
            (occupant.activity, occupant.since, occupant.progressed) =
                (activities[key], began, progressed);
        }
        act(&slots, began);
        uses.map(|it| *it.0.must_leave.borrow())
    }

    #[test]
    fn the_stillest_connection_that_has_had_its_time_gives_up_its_slot_unless_it_is_being_served() {
        let all = [Activity::Working, Activity::Idle, Activity::Transferring];
        assert_eq!(leaving(all, Occupant::may_lose_slot, HTTP_CROWDED_MS - 1), [false; 3]);
        assert_eq!(leaving(all, Occupant::may_lose_slot, HTTP_CROWDED_MS), [false, true, false]);
    }

    #[test]
    fn the_login_with_the_longest_wait_gives_way_but_only_for_memory_or_beyond_their_places() {
        let now = Instant::now();
        let login = |ms| Activity::AwaitingLogin(now + Duration::from_millis(ms));
        let free = |lacks_memory| move |slots: &Slots, _| slots.free_slot(lacks_memory, now);
        assert_eq!(leaving_by([3000, 4000, 2000].map(login), free(false)), [false, true, false]);
        assert_eq!(leaving_by([3000, 4000].map(login), free(false)), [false; 2]);
        assert_eq!(leaving_by([3000, 4000].map(login), free(true)), [false, true]);
        assert_eq!(leaving_by([HTTP_CROWDED_MS; 3].map(login), free(true)), [false; 3]);
    }

    #[test]
    fn delayed_logins_take_no_place_from_other_connections_while_they_have_their_own() {
        let login = Activity::AwaitingLogin(Instant::now());
        leaving_by([Activity::Working; HTTP_CONNECTIONS_MAX], |slots, _| {
            assert!(!slots.has_room(1));
            slots.occupants()[0].activity = login;
            assert!(slots.has_room(1));
        });
    }

    #[test]
    fn connections_have_their_own_memory_and_at_most_half_of_what_is_idle() {
        let pool = Pool::new(100 * MIB);
        let slots = Slots::new(pool.clone(), MIB, 0);
        pool.lend(Use::Definitions, 0, pool.free_bytes() - 5 * MIB);
        assert!(slots.has_room(3 * MIB) && !slots.has_room(3 * MIB + 1));
        pool.lend(Use::Definitions, 0, 5 * MIB);
        assert!(slots.has_room(MIB) && !slots.has_room(MIB + 1));
    }

    #[test]
    fn only_a_transfer_that_has_stalled_gives_up_its_memory() {
        let all = [Activity::Idle, Activity::AwaitingMemory, Activity::Transferring];
        assert_eq!(leaving(all, Occupant::may_lose_memory, HTTP_STALLED_MS - 1), [false; 3]);
        assert_eq!(
            leaving(all, Occupant::may_lose_memory, HTTP_STALLED_MS + 1),
            [false, false, true]
        );
    }
}
