//! Asking the catalog and the shards, and keeping the view up with their answers.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use tokio::sync::{OnceCell, mpsc};

use super::console::sessions::Sessions;
use super::failure::Failure;
use super::meter::Meter;
use super::room::Room;
use super::totals::Totals;
use super::view::View;
use crate::base::ids::{ConnectionAddr, QueueAddr, QueueId, ShardId};
use crate::base::limits::{RATE_INTERVAL_MS, REPORT_ROWS};
use crate::command::{AdminRequest, Edit, EditRefusal, Responder, ToCatalog, ToShard};
use crate::runtime::Handle;
use crate::topology::LoginThrottle;

/// A sweep of more slices than this serves all requests of the next second too.
const LONG_SWEEP_SLICES: usize = 16;
/// A sweep is made again after each of these, while queues read to date their oldest message.
const DATING_PAUSES_MS: [u64; 5] = [5, 10, 20, 60, 150];

pub(super) struct Broker {
    pub handle: Handle,
    /// Such as `leveret@host`.
    pub node: String,
    /// Each protocol and address, of AMQP and of HTTP.
    pub listeners: Vec<(&'static str, std::net::SocketAddr)>,
    pub started: Instant,
    pub sessions: Sessions,
    /// Those over HTTP, and how long after the start they were last advanced.
    guesses: Mutex<LoginThrottle>,
    guesses_ms: AtomicU64,
    pub room: Room,
    /// Held from reading a definition until its replacement is made.
    pub editing: tokio::sync::Mutex<()>,
    /// Made for the first request, so a broker that nobody watches pays nothing for it.
    view: OnceCell<Mutex<View>>,
    /// Held during a sweep. No other is due before this time.
    next_sweep: tokio::sync::Mutex<Instant>,
}

/// Fails if the responder is dropped unanswered, as it is when the broker stops.
pub(super) async fn ask<T: Send + 'static>(send: impl FnOnce(Responder<T>)) -> Result<T, Failure> {
    let (sender, mut answers) = mpsc::channel(1);
    send(Responder(Arc::new(move |answer| _ = sender.try_send(answer))));
    answers.recv().await.ok_or_else(|| Failure::unavailable("the broker is stopping"))
}

impl Broker {
    pub(super) fn new(
        handle: Handle,
        http: impl Iterator<Item = (&'static str, std::net::SocketAddr)>,
    ) -> Self {
        let started = Instant::now();
        Self {
            node: format!("leveret@{}", rustix::system::uname().nodename().to_string_lossy()),
            listeners: handle.listeners.iter().copied().chain(http).collect(),
            room: Room::new(handle.settings.http_bytes()),
            handle,
            started,
            sessions: Sessions::default(),
            guesses: LoginThrottle::new(1).into(),
            guesses_ms: 0.into(),
            editing: Default::default(),
            view: OnceCell::new(),
            next_sweep: started.into(),
        }
    }

    /// Must have succeeded once before the view is used.
    pub(super) async fn watch(self: &Arc<Self>) -> Result<(), Failure> {
        let subscribe = async || {
            let feed = ask(|responder| self.handle.watch(responder)).await?;
            tokio::spawn(self.clone().keep_rates());
            Ok(Mutex::new(View::new(feed, self.started)))
        };
        self.view.get_or_try_init(subscribe).await.map(drop)
    }

    pub(super) fn view(&self) -> MutexGuard<'_, View> {
        let mut view = self.view.get().expect("it is watched").lock().expect("a panic aborts");
        view.catch_up();
        view
    }

    pub(super) fn guesses(&self) -> MutexGuard<'_, LoginThrottle> {
        let mut guesses = self.guesses.lock().expect("a panic aborts");
        let now_ms = self.started.elapsed().as_millis() as u64;
        guesses.advance(now_ms - self.guesses_ms.swap(now_ms, Ordering::Relaxed));
        guesses
    }

    /// The outer error is that the broker is stopping.
    pub(super) async fn edit(&self, edits: Vec<Edit>) -> Result<Result<(), EditRefusal>, Failure> {
        ask(|responder| self.handle.tell_catalog(ToCatalog::Edit(edits, responder))).await
    }

    pub(super) fn shards(&self) -> impl Iterator<Item = ShardId> + use<> {
        (0..self.handle.settings.shards).map(ShardId)
    }

    pub(super) async fn inquire<T: Send + 'static>(
        &self,
        shard: ShardId,
        inquiry: impl FnOnce(Responder<T>) -> AdminRequest,
    ) -> Result<T, Failure> {
        ask(|responder| self.handle.tell_shard(shard, ToShard::AdminRequest(inquiry(responder))))
            .await
    }

    pub(super) async fn inspect<T: Send + 'static>(
        &self,
        queue: QueueAddr,
        inquiry: impl FnOnce(Responder<T>) -> AdminRequest,
    ) -> Result<T, Failure> {
        let answer = self.inquire(queue.shard(), inquiry).await;
        answer.map_err(|_| Failure::unavailable("the queue has just been deleted, or is stopped"))
    }

    async fn keep_rates(self: Arc<Self>) {
        while self.sweep().await.is_ok() && self.totals().await.is_ok() {
            self.view().roll_meters(Instant::now());
            tokio::time::sleep(Duration::from_millis(RATE_INTERVAL_MS)).await;
        }
    }

    /// Brings the figures of queues and exchanges up to date.
    pub(super) async fn sweep(self: &Arc<Self>) -> Result<(), Failure> {
        // A shard reports a change once, so a request that is given up must not drop a slice.
        let this = self.clone();
        tokio::spawn(async move { this.sweep_shards().await }).await.expect("a panic aborts")
    }

    async fn sweep_shards(&self) -> Result<(), Failure> {
        let mut next_sweep = self.next_sweep.lock().await;
        if Instant::now() < *next_sweep {
            return Ok(());
        }
        let mut pauses_ms = DATING_PAUSES_MS.into_iter();
        loop {
            let (full_slices, has_undated) = self.sweep_once().await?;
            if full_slices > LONG_SWEEP_SLICES {
                *next_sweep = Instant::now() + Duration::from_secs(1);
                return Ok(());
            }
            let Some(pause_ms) = pauses_ms.next().filter(|_| has_undated) else { return Ok(()) };
            tokio::time::sleep(Duration::from_millis(pause_ms)).await;
        }
    }

    /// Returns how many slices were full, and whether any had an undated queue.
    async fn sweep_once(&self) -> Result<(usize, bool), Failure> {
        let (mut full_slices, mut has_undated) = (0, false);
        for shard in self.shards() {
            let mut next = Some(QueueId(0));
            while let Some(from) = next {
                let activity = self
                    .inquire(shard, |responder| AdminRequest::Activity(from, responder))
                    .await?;
                next = activity.queues.get(REPORT_ROWS - 1).map(|(last, _)| QueueId(last.0 + 1));
                full_slices += usize::from(next.is_some());
                has_undated |= activity.has_undated;
                self.view().record(activity);
            }
        }
        Ok((full_slices, has_undated))
    }

    pub(super) async fn totals(&self) -> Result<Totals, Failure> {
        let mut shards = Vec::new();
        for shard in self.shards() {
            shards.push(ask(|responder| self.handle.ask_totals(shard, responder)).await?);
        }
        let (totals, mut view) = (Totals(shards), self.view());
        (view.messages.totals, view.churn.totals) = (totals.messages().0, totals.churn());
        view.busy.resize(totals.0.len(), Meter::new(self.started));
        for (meter, shard) in view.busy.iter_mut().zip(&totals.0) {
            meter.totals = [shard.busy.as_millis() as u64];
        }
        Ok(totals)
    }

    /// Returns whether it was at that address.
    pub(super) async fn close(
        &self,
        connection: ConnectionAddr,
        reason: &str,
    ) -> Result<bool, Failure> {
        let reason = reason.into();
        self.inquire(connection.shard, |done| AdminRequest::Close { connection, reason, done })
            .await
    }
}
