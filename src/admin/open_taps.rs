//! The taps that are open, each with the messages that its reader has yet to fetch.

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use axum::http::StatusCode;
use futures_lite::future::zip;
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;

use super::failure::Failure;
use super::memory_budget::Reservation;
use crate::base::ids::{IdMap, Name};
use crate::base::limits::{KIB, TAP_LEASE_MS, TAP_LEFT_MS, TAP_PROPERTIES_MAX_BYTES, TAPS_MAX};
use crate::command::{Responder, Tap, TapPoint, Tapped};

const SECOND: Duration = Duration::from_secs(1);

/// What a user has asked for. In a cluster, every node opens a tap with it.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct TapOrder {
    pub id: u64,
    pub user: Name,
    pub point: TapPoint,
    pub rate: usize,
    pub body_max_bytes: usize,
}

struct Reader {
    messages: mpsc::Receiver<Tapped>,
    /// Each shard keeps to the rate by itself, so this does for all together: how many more may be
    /// shown until `refill`.
    allowance: usize,
    refill: Instant,
    /// When the last read ended.
    since: Instant,
}

pub(super) struct OpenTap {
    pub terms: Tap,
    pub order: TapOrder,
    reader: tokio::sync::Mutex<Reader>,
    /// For as many messages as may wait.
    _memory: Reservation,
}

impl OpenTap {
    /// The messages that have passed since the last call. It waits up to a second for one, and for
    /// those of `other_nodes`.
    pub(super) async fn read(&self, other_nodes: impl Future<Output = Vec<Tapped>>) -> Vec<Tapped> {
        let (mut reader, mut passed) = (self.reader.lock().await, Vec::new());
        let waiting = reader.messages.recv_many(&mut passed, self.terms.rate);
        let (_, others) = zip(tokio::time::timeout(SECOND, waiting), other_nodes).await;
        passed.extend(others);
        passed.sort_by_key(|it| it.at_ms);
        if Instant::now() >= reader.refill {
            (reader.allowance, reader.refill) = (self.terms.rate, Instant::now() + SECOND);
        }
        passed.truncate(reader.allowance);
        reader.allowance -= passed.len();
        reader.since = Instant::now();
        passed
    }

    /// Whether its reader seems to have gone, as one that is interrupted does without a word.
    fn is_left(&self) -> bool {
        let is_long_ago = |since: Instant| since.elapsed() >= Duration::from_millis(TAP_LEFT_MS);
        self.reader.try_lock().is_ok_and(|reader| is_long_ago(reader.since))
    }
}

/// Each tap by its id, with when it was last read.
#[derive(Default)]
pub(super) struct OpenTaps(Mutex<IdMap<u64, (Arc<OpenTap>, Instant)>>);

impl OpenTaps {
    fn all(&self) -> MutexGuard<'_, IdMap<u64, (Arc<OpenTap>, Instant)>> {
        self.0.lock().expect("a panic aborts")
    }

    /// The shards have yet to be sent its terms.
    pub(super) fn open(
        &self,
        order: TapOrder,
        memory: &Reservation,
    ) -> Result<Arc<OpenTap>, Failure> {
        let TapOrder { id, point, rate, body_max_bytes, .. } = order;
        self.close_unread();
        if self.all().len() >= TAPS_MAX {
            return Err(Failure::new(
                StatusCode::TOO_MANY_REQUESTS,
                format_args!("{TAPS_MAX} taps are open"),
            ));
        }
        let bytes = rate * (body_max_bytes + TAP_PROPERTIES_MAX_BYTES + KIB);
        memory.take(bytes)?;
        let (sender, messages) = mpsc::channel(rate);
        let sink = Responder(Arc::new(move |tapped| _ = sender.try_send(tapped)));
        let terms = Tap { id, point, rate, body_max_bytes, sink };
        let now = Instant::now();
        let reader = Reader { messages, allowance: 0, refill: now, since: now }.into();
        let tap = Arc::new(OpenTap { terms, order, reader, _memory: memory.split_off(bytes) });
        self.all().insert(id, (tap.clone(), now));
        Ok(tap)
    }

    /// The user's tap of that point, which counts as read from now.
    pub(super) fn renew(&self, id: u64, user: &Name, point: TapPoint) -> Option<Arc<OpenTap>> {
        let mut all = self.all();
        let (tap, last_read) =
            all.get_mut(&id).filter(|(it, _)| it.order.user == *user && it.terms.point == point)?;
        *last_read = Instant::now();
        Some(tap.clone())
    }

    /// Returns their terms, which the shards still have.
    pub(super) fn close_left_by(&self, user: &Name) -> Vec<Tap> {
        let mut all = self.all();
        let left = all.extract_if(|_, (tap, _)| tap.order.user == *user && tap.is_left());
        left.map(|(_, (tap, _))| tap.terms.clone()).collect()
    }

    pub(super) fn close_unread(&self) {
        self.all()
            .retain(|_, (_, last_read)| last_read.elapsed() < Duration::from_millis(TAP_LEASE_MS));
    }
}
