//! Asking the catalog and the shards, and keeping the management database up to date.

use std::borrow::Cow;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::sync::{Notify, OnceCell, mpsc};
use tokio::time::MissedTickBehavior;

use super::cluster::{FigureRounds, Peers, Question, View};
use super::failure::Failure;
use super::login_counts::LoginCounts;
use super::login_tokens::LoginTokens;
use super::memory_budget::{MemoryBudget, Reservation};
use super::open_taps::OpenTaps;
use super::shared_answers::SharedAnswers;
use super::slots::{SlotUse, Slots};
use super::stats::{ManagementDb, NodeTotals};
use crate::base::ids::{ConnectionAddr, Name, NodeId, QueueAddr, QueueId, ShardId};
use crate::base::limits::{
    HISTORY_MAX_BYTES, HISTORY_SHARE_DIVISOR, HTTP_CONNECTION_BYTES, HTTP_CONNECTIONS_MIN,
    RATE_INTERVAL_MS, REPORT_ROWS,
};
use crate::base::memory::Use;
use crate::command::cluster::NodeEdit;
use crate::command::{AdminRequest, Edit, EditRefusal, Responder, ToCatalog, ToShard};
use crate::runtime::Handle;
use crate::runtime::host::Usage;
use crate::runtime::host::open_files_hard_limit;
use crate::tls::Acceptor;
use crate::topology::{EVENT_EXCHANGE, Entity, ExchangeDef, LoginThrottle, ParameterDef, VhostDef};

pub(super) const VERSION: &str = env!("CARGO_PKG_VERSION");
/// The global parameter that holds the cluster's name.
pub(super) const CLUSTER_NAME: &str = "cluster_name";

/// A refresh of more pages than this is costly, so it serves all requests of the next second too.
const LONG_REFRESH_PAGES: usize = 16;
/// A queue may have to read from disk to learn the age of its oldest message. While any does, the
/// refresh is repeated after each of these pauses.
const AGE_RETRY_PAUSES_MS: [u64; 5] = [5, 10, 20, 60, 150];

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Listener {
    /// As RabbitMQ names it, such as `amqp/ssl`.
    pub protocol: Cow<'static, str>,
    pub address: SocketAddr,
    /// Empty, or what its HTTP paths begin with.
    pub path_prefix: String,
}

impl Listener {
    pub(super) fn new(protocol: &'static str, address: SocketAddr, path_prefix: &str) -> Self {
        Self { protocol: protocol.into(), address, path_prefix: path_prefix.into() }
    }

    /// As the API shows it.
    pub(super) fn json(&self, node: &str) -> Value {
        let Self { protocol, address, .. } = self;
        json!({"node": node, "protocol": protocol, "ip_address": address.ip(), "port": address.port(), "tls": self.is_tls(), "socket_opts": {}})
    }

    pub(super) fn is_tls(&self) -> bool {
        self.protocol.ends_with("ssl") || self.protocol.starts_with("https")
    }
}

/// The admin thread's way to the rest of the broker, and the state that its requests share.
pub(super) struct Broker {
    pub handle: Handle,
    /// The node's name, such as `rabbit@host`.
    pub node: String,
    /// Whether the node is in maintenance mode.
    pub is_drained: AtomicBool,
    /// The listeners for AMQP and for HTTP.
    pub listeners: Vec<Listener>,
    pub tls: Option<Arc<Acceptor>>,
    pub started: Instant,
    pub login_tokens: LoginTokens,
    pub login_counts: LoginCounts,
    /// Counts the wrong passwords that come over HTTP.
    login_throttle: Mutex<LoginThrottle>,
    /// How long after the start the throttle's clock was last advanced.
    throttle_clock_ms: AtomicU64,
    pub slots: Arc<Slots>,
    pub memory_budget: Arc<MemoryBudget>,
    pub shared_answers: SharedAnswers,
    /// Only a node of a cluster has these.
    pub peers: Option<Arc<Peers>>,
    figure_rounds: FigureRounds,
    pub taps: OpenTaps,
    /// Held from reading a definition until its replacement is made.
    pub edit_lock: tokio::sync::Mutex<()>,
    /// Made for the first request, so a broker that nobody monitors pays nothing for it.
    db: OnceCell<Mutex<ManagementDb>>,
    /// Locked during a refresh. The next refresh is not due before this time.
    next_refresh: tokio::sync::Mutex<Instant>,
}

/// What one round of reports from all shards was like.
#[derive(Default)]
struct Round {
    full_pages: usize,
    /// Whether some queue did not know the age of its oldest message yet.
    lacks_ages: bool,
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
        tls: Option<Arc<Acceptor>>,
        http: impl Iterator<Item = Listener>,
    ) -> Self {
        let started = Instant::now();
        // Half of the share is for connections, and the rest for what their requests take.
        let half_bytes = handle.memory.share_bytes(Use::Http) / 2;
        let slots_bytes = half_bytes.max(HTTP_CONNECTIONS_MIN * HTTP_CONNECTION_BYTES);
        let open_files_max = open_files_hard_limit().try_into().unwrap_or(usize::MAX);
        Self {
            node: handle.settings.node.clone(),
            is_drained: false.into(),
            listeners: handle
                .listeners
                .iter()
                .map(|&(protocol, address)| Listener::new(protocol, address, ""))
                .chain(http)
                .collect(),
            slots: Slots::new(handle.memory.clone(), slots_bytes, open_files_max),
            memory_budget: MemoryBudget::new(handle.memory.clone(), half_bytes),
            shared_answers: SharedAnswers::default(),
            peers: handle.admin_link.clone().map(|link| Peers::new(link).into()),
            figure_rounds: FigureRounds::default(),
            taps: OpenTaps::default(),
            handle,
            tls,
            started,
            login_counts: LoginCounts::default(),
            login_tokens: LoginTokens::default(),
            login_throttle: LoginThrottle::new(1).into(),
            throttle_clock_ms: 0.into(),
            edit_lock: Default::default(),
            db: OnceCell::new(),
            next_refresh: started.into(),
        }
    }

    /// Starts to follow the catalog's changes. This must have succeeded before [`Self::db`].
    pub(super) async fn subscribe(self: &Arc<Self>) -> Result<(), Failure> {
        let subscribe = async || {
            let is_behind = Arc::new(Notify::new());
            let notify = is_behind.clone();
            let wake = Responder(Arc::new(move |()| notify.notify_one()));
            let view = self.fetch_view().await?;
            let feed = ask(|responder| self.handle.watch(responder, wake)).await?;
            let this = self.clone();
            tokio::spawn(async move {
                loop {
                    is_behind.notified().await;
                    drop(this.db());
                }
            });
            tokio::spawn(self.clone().update_rates_periodically());
            let history_bytes = self.handle.memory.share_bytes(Use::Http) / HISTORY_SHARE_DIVISOR;
            Ok(Mutex::new(ManagementDb::new(
                feed,
                view.into(),
                self.started,
                history_bytes.min(HISTORY_MAX_BYTES),
            )))
        };
        self.db.get_or_try_init(subscribe).await.map(drop)
    }

    pub(super) fn db(&self) -> MutexGuard<'_, ManagementDb> {
        let mut db = self.db.get().expect("it has subscribed").lock().expect("a panic aborts");
        db.catch_up();
        db
    }

    pub(super) async fn fetch_view(&self) -> Result<View, Failure> {
        Ok(match self.peers {
            Some(_) => View::of(ask(|it| self.handle.ask_overview(it)).await?, &self.node),
            None => View::single(&self.node),
        })
    }

    /// The latest that was fetched.
    pub(super) fn view(&self) -> Arc<View> {
        self.db().view().clone()
    }

    pub(super) async fn refresh_view(&self) -> Result<Arc<View>, Failure> {
        let view = Arc::new(self.fetch_view().await?);
        self.db().set_view(view.clone());
        Ok(view)
    }

    /// For another node of the view.
    pub(super) async fn ask_node<T: DeserializeOwned>(
        &self,
        node: NodeId,
        question: Question,
    ) -> Result<T, Failure> {
        let view = self.view();
        let (peers, node) =
            self.peers.as_ref().zip(view.node(node)).ok_or_else(Failure::not_found)?;
        peers.ask(node, question).await
    }

    pub(super) async fn reserve(
        &self,
        bytes: usize,
        usage: &SlotUse,
    ) -> Result<Reservation, Failure> {
        self.memory_budget.reserve(bytes, &self.slots, usage).await
    }

    /// The present values of the [`super::stats::RESOURCE_FIELDS`].
    pub(super) fn resources(&self, process: &Usage) -> [u64; 3] {
        [process.resident_bytes, process.open_files, self.handle.free_disk_bytes()]
    }

    pub(super) fn login_throttle(&self) -> MutexGuard<'_, LoginThrottle> {
        let mut login_throttle = self.login_throttle.lock().expect("a panic aborts");
        let now_ms = self.started.elapsed().as_millis() as u64;
        login_throttle.advance(now_ms - self.throttle_clock_ms.swap(now_ms, Ordering::Relaxed));
        login_throttle
    }

    /// The inner error is the catalog's refusal, and the outer one that the broker is stopping.
    pub(super) async fn edit(&self, edits: Vec<Edit>) -> Result<Result<(), EditRefusal>, Failure> {
        ask(|responder| self.handle.tell_catalog(ToCatalog::Edit(edits, responder))).await
    }

    /// Only for a node of a cluster.
    pub(super) async fn edit_nodes(&self, edit: NodeEdit) -> Result<(), Failure> {
        let outcome = ask(|it| self.handle.tell_catalog(ToCatalog::EditNodes(edit, it))).await?;
        outcome.map_err(|refusal| refusal.cause.into())
    }

    /// As [`Self::edit`], for a user's edits, whose events name that user.
    pub(super) async fn edit_as(
        &self,
        user: Option<&Name>,
        mut edits: Vec<Edit>,
    ) -> Result<Result<(), EditRefusal>, Failure> {
        let author = user.filter(|_| self.handle.settings.event_vhost.is_some());
        edits.extend(author.cloned().map(Edit::Author));
        self.edit(edits).await
    }

    /// Makes `amq.rabbitmq.event`, and its vhost if there is none of that name.
    pub(super) async fn open_event_exchange(self: &Arc<Self>, vhost: Name) -> Result<(), Failure> {
        self.subscribe().await?;
        let is_new = self.db().topology.vhost(&vhost).is_none();
        let exchange = Entity::Exchange(ExchangeDef::of_broker(&vhost, EVENT_EXCHANGE).into());
        let vhost =
            is_new.then(|| Entity::Vhost(VhostDef { name: vhost, ..Default::default() }.into()));
        let edits = vhost.into_iter().chain([exchange]).map(Edit::Put).collect();
        self.edit(edits).await?.map_err(|refusal| refusal.cause.into())
    }

    pub(super) async fn set_text_parameter(&self, name: &str, text: String) -> Result<(), Failure> {
        let def = ParameterDef { name: name.into(), json: Value::from(text).to_string() };
        let outcome = self.edit(vec![Edit::Put(Entity::Parameter(def.into()))]).await?;
        outcome.map_err(|refusal| refusal.cause.into())
    }

    /// The name that an operator has set, or else the first node's.
    pub(super) fn cluster_name(&self, db: &ManagementDb) -> String {
        let first = || db.view().nodes().first().map_or(&self.node, |it| &it.name).clone();
        db.text_parameter(CLUSTER_NAME).unwrap_or_else(first)
    }

    pub(super) fn shards(&self) -> impl Iterator<Item = ShardId> + use<> {
        (0..self.handle.settings.shards).map(ShardId)
    }

    pub(super) async fn request_shard<T: Send + 'static>(
        &self,
        shard: ShardId,
        request: impl FnOnce(Responder<T>) -> AdminRequest,
    ) -> Result<T, Failure> {
        ask(|responder| self.handle.tell_shard(shard, ToShard::AdminRequest(request(responder))))
            .await
    }

    /// For a queue that this node runs.
    pub(super) async fn request_queue<T: Send + 'static>(
        &self,
        queue: QueueAddr,
        request: impl FnOnce(Responder<T>) -> AdminRequest,
    ) -> Result<T, Failure> {
        let shard = queue
            .shard()
            .group()
            .map_or(queue.shard(), |it| it.shard_among(self.handle.settings.shards));
        let answer = self.request_shard(shard, request).await;
        answer.map_err(|_| {
            Failure::unavailable("the queue has just been deleted or moved, or is stopped")
        })
    }

    async fn update_rates_periodically(self: Arc<Self>) {
        let period = Duration::from_millis(RATE_INTERVAL_MS);
        let mut rounds = tokio::time::interval(period);
        rounds.set_missed_tick_behavior(MissedTickBehavior::Skip);
        loop {
            rounds.tick().await;
            if self.refresh_stats().await.is_err() || self.totals().await.is_err() {
                return;
            }
            self.db().end_rate_interval(Instant::now());
            // The history's times are whole periods, so that its samples lie evenly.
            let now_s = self.started.elapsed().as_secs() / period.as_secs() * period.as_secs();
            self.db().extend_history(now_s, self.resources(&Usage::now()));
            self.taps.close_unread();
            self.memory_budget.set_kept(self.db().bytes());
            // An answer may hold a large message whose room a publisher needs.
            if self.handle.memory.has_waiting_leases() {
                self.slots.displace_for_memory();
            }
        }
    }

    /// Brings the view up to date, and the statistics of all nodes that answer.
    pub(super) async fn refresh_stats(self: &Arc<Self>) -> Result<(), Failure> {
        let (this, came) = (self.clone(), Instant::now());
        self.refresh_own_stats().await?;
        if self.peers.is_some() {
            let fetch = async move { this.figure_rounds.fetch(&this, came).await };
            tokio::spawn(fetch).await.expect("a panic aborts");
        }
        Ok(())
    }

    /// Brings the view up to date, and the statistics of this node's queues and exchanges.
    pub(super) async fn refresh_own_stats(self: &Arc<Self>) -> Result<(), Failure> {
        self.refresh_view().await?;
        // A shard reports a change once, so the refresh is a task of its own, which goes on
        // if the HTTP request is dropped.
        let this = self.clone();
        tokio::spawn(async move { this.refresh_if_due().await }).await.expect("a panic aborts")
    }

    async fn refresh_if_due(&self) -> Result<(), Failure> {
        let mut next_refresh = self.next_refresh.lock().await;
        if Instant::now() < *next_refresh {
            return Ok(());
        }
        let mut pauses_ms = AGE_RETRY_PAUSES_MS.into_iter();
        loop {
            let round = self.fetch_reports().await?;
            if round.full_pages > LONG_REFRESH_PAGES {
                *next_refresh = Instant::now() + Duration::from_secs(1);
                return Ok(());
            }
            let Some(pause_ms) = pauses_ms.next().filter(|_| round.lacks_ages) else {
                return Ok(());
            };
            tokio::time::sleep(Duration::from_millis(pause_ms)).await;
        }
    }

    async fn fetch_reports(&self) -> Result<Round, Failure> {
        let mut round = Round::default();
        for shard in self.shards() {
            let mut next = Some(QueueId(0));
            while let Some(from) = next {
                let activity = self
                    .request_shard(shard, |responder| AdminRequest::Activity(from, responder))
                    .await?;
                next = activity.queues.get(REPORT_ROWS - 1).map(|(last, _)| QueueId(last.0 + 1));
                round.full_pages += usize::from(next.is_some());
                round.lacks_ages |= activity.lacks_oldest_times;
                self.db().record(activity);
            }
        }
        Ok(round)
    }

    pub(super) async fn shard_totals(&self) -> Result<NodeTotals, Failure> {
        let mut shards = Vec::new();
        for shard in self.shards() {
            shards.push(ask(|responder| self.handle.ask_totals(shard, responder)).await?);
        }
        Ok(NodeTotals::new(shards))
    }

    /// The same, and the database takes them too.
    pub(super) async fn totals(&self) -> Result<NodeTotals, Failure> {
        let totals = self.shard_totals().await?;
        self.db().record_totals(&totals, self.started);
        Ok(totals)
    }

    /// Closes a connection. Returns whether it was still at that address.
    pub(super) async fn close(
        &self,
        connection: ConnectionAddr,
        reason: &str,
    ) -> Result<bool, Failure> {
        let reason = reason.into();
        self.request_shard(connection.shard, |done| AdminRequest::Close {
            connection,
            reason,
            done,
        })
        .await
    }
}
