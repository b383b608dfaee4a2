//! What the sessions of one connection share: who it is, and what it may take of its shard.

mod flow;
mod footprint;
mod gauges;
mod login;
mod migration;
mod quota;
mod reserve;
mod staging;
mod unread_replies;

use self::flow::Flow;
pub use self::flow::Pause;
use self::footprint::Footprint;
pub use self::footprint::Holdings;
pub use self::gauges::Gauges;
pub use self::login::{Credentials, Login};
use self::migration::Migration;
pub use self::quota::OpenRequest;
use self::quota::QuotaUse;
use self::staging::Staging;
use self::unread_replies::UnreadReplies;
use super::{Admission, Context};
use crate::base::error::{Error, ErrorKind};
use crate::base::ids::{ConnectionAddr, Name, QueueAddr, ShardId};
use crate::base::peer::{ConnectionName, Peer};
use crate::command::{Author, Quota, ToCatalog};
use crate::topology::{Resource, Right, UserDef};

pub struct Client {
    addr: ConnectionAddr,
    /// Each is empty until the handshake has settled it.
    user: Name,
    vhost: Name,
    /// A request to the management API has none.
    name: Option<ConnectionName>,
    pub flow: Flow,
    pub staging: Staging,
    pub footprint: Footprint,
    pub unread_replies: UnreadReplies,
    quota: QuotaUse,
    migration: Migration,
    /// Whether the catalog may have queues that are exclusive to this connection.
    may_own_queues: bool,
}

impl Client {
    pub fn new(addr: ConnectionAddr) -> Self {
        Self {
            addr,
            user: Name::default(),
            vhost: Name::default(),
            name: None,
            flow: Flow::default(),
            staging: Staging::new(addr),
            footprint: Footprint::default(),
            unread_replies: UnreadReplies::default(),
            quota: QuotaUse::default(),
            migration: Migration::default(),
            may_own_queues: false,
        }
    }

    pub fn connected(addr: ConnectionAddr, peer: &Peer) -> Self {
        Self { name: Some(peer.connection_name()), ..Self::new(addr) }
    }

    /// One whose user the management API has logged in. It counts against no quota, and never moves.
    pub(super) fn for_api(addr: ConnectionAddr, user: Name, vhost: Name) -> Self {
        let mut client = Self { user, vhost, ..Self::new(addr) };
        client.migration.stay();
        client
    }

    pub fn addr(&self) -> ConnectionAddr {
        self.addr
    }

    pub fn user(&self) -> &Name {
        &self.user
    }

    pub fn vhost(&self) -> &Name {
        &self.vhost
    }

    pub(super) fn connection_name(&self) -> String {
        self.name.map_or("management API".into(), |name| name.to_string())
    }

    pub(super) fn as_author(&self, cx: &Context) -> Author {
        cx.has_events().then(|| self.user.clone())
    }

    /// For a user whose [`Login`] has succeeded.
    pub fn set_user(&mut self, user: Name) {
        self.user = user;
    }

    pub fn enter_vhost(&mut self, name: &[u8], cx: &Context) -> Result<(), Error> {
        self.vhost = cx.routing.topology.open_vhost(&self.user, name)?.def.name.clone();
        Ok(())
    }

    /// Fails if its user or its vhost has been deleted.
    pub fn check_exists(&self, cx: &Context) -> Result<(), Error> {
        let topology = &cx.routing.topology;
        let reason = if topology.user(&self.user).is_none() && *self.user != *UserDef::OWNER {
            format!("user '{}' is deleted", self.user)
        } else if topology.vhost(&self.vhost).is_none() {
            format!("vhost '{}' is deleted", self.vhost)
        } else {
            return Ok(());
        };
        Err(ErrorKind::ConnectionForced.because(reason))
    }

    #[inline]
    pub fn admit_by_quota(&self, cx: &Context) -> Result<(), Pause> {
        match cx.storage_quotas.admission(&self.vhost) {
            Admission::Open => Ok(()),
            Admission::Unknown | Admission::Blocked { .. } => Err(Pause::StorageQuota),
        }
    }

    /// Whether its publishes must wait for consumers or an operator, and so perhaps for ever.
    #[inline]
    pub fn is_blocked(&self, cx: &Context) -> bool {
        cx.gauges.is_store_full()
            || matches!(cx.storage_quotas.admission(&self.vhost), Admission::Blocked { .. })
    }

    /// The cause of [`Client::is_blocked`].
    pub fn block_reason(&self, cx: &Context) -> String {
        let lacking = if cx.gauges.is_disk_full() { "low on disk" } else { "low on memory" };
        cx.storage_quotas.admission(&self.vhost).reason().unwrap_or_else(|| lacking.into())
    }

    pub(super) fn check_queue(&self, right: Right, name: &[u8], cx: &Context) -> Result<(), Error> {
        cx.routing.topology.check_right(&self.user, right, Resource::queue(&self.vhost, name))
    }

    pub(super) fn check_exchange(
        &self,
        right: Right,
        name: &[u8],
        cx: &Context,
    ) -> Result<(), Error> {
        cx.routing.topology.check_right(&self.user, right, Resource::exchange(&self.vhost, name))
    }

    pub(super) fn no_queue(&self, name: &[u8]) -> Error {
        Resource::queue(&self.vhost, name).not_found()
    }

    /// Asks to open the connection, or one more session beside `sessions`. Returns true if that may
    /// happen at once. Otherwise a limit covers it, and [`Client::take_open_request`] follows when
    /// the catalog has replied.
    pub fn request_open(
        &mut self,
        request: OpenRequest,
        sessions: usize,
        cx: &mut Context,
    ) -> bool {
        let topology = &cx.routing.topology;
        let (is_limited, sessions) = match request {
            OpenRequest::Connection => {
                let is_limited = cx.settings.connection_limit.is_some()
                    || topology.limits_connections(&self.user, &self.vhost);
                (is_limited, 0)
            }
            OpenRequest::Session(_) => {
                let has_limit =
                    || topology.user(&self.user).is_some_and(|it| it.max_channels.is_some());
                (self.quota.is_counted() && has_limit(), sessions + 1)
            }
        };
        if is_limited {
            self.quota.begin_request(request, sessions);
            cx.outbox.to_catalog(ToCatalog::ReserveQuota(self.addr, self.quota_for(sessions)));
        }
        !is_limited
    }

    pub fn is_opening(&self) -> bool {
        self.quota.is_requesting()
    }

    pub fn take_open_request(&mut self) -> Option<OpenRequest> {
        self.quota.end_request()
    }

    /// A limit that is set later counts the connections that are open, and closes none of them.
    pub fn join_quota_if_limited(&mut self, sessions: usize, cx: &mut Context) {
        if !self.quota.is_counted()
            && cx.routing.topology.limits_connections(&self.user, &self.vhost)
        {
            self.report_quota(sessions, cx);
        }
    }

    /// Tells the catalog if sessions have closed that it still counts.
    #[inline]
    pub fn update_quota(&mut self, sessions: usize, cx: &mut Context) {
        if self.quota.is_outdated(sessions) {
            self.report_quota(sessions, cx);
        }
    }

    fn report_quota(&mut self, sessions: usize, cx: &mut Context) {
        // A report from this shard could be overtaken by the news of the connection's new address.
        if !self.is_migrating() {
            self.quota.note_reported(sessions);
            cx.outbox.to_catalog(ToCatalog::ReportQuota(self.addr, self.quota_for(sessions)));
        }
    }

    fn quota_for(&self, sessions: usize) -> Quota {
        Quota { user: self.user.clone(), vhost: self.vhost.clone(), channels: sessions as u64 }
    }

    /// Looks at the queues that a publish has just been routed to.
    #[inline]
    pub(super) fn note_route(&mut self, cx: &mut Context) {
        if let Some(queue) = self.migration.note_route(&cx.routes.queues) {
            self.request_migration(Some(queue), cx);
        }
    }

    /// Whether the connection has yet to decide on its shard.
    #[inline]
    pub fn may_migrate(&self) -> bool {
        self.migration.is_undecided()
    }

    /// Asks to move to the queue's shard, or else decides to stay.
    pub(super) fn request_migration(&mut self, queue: Option<QueueAddr>, cx: &mut Context) {
        let may_move = !self.may_own_queues && !cx.settings.fixed_connections;
        match queue.filter(|queue| {
            may_move && queue.shard().is_local() && queue.shard() != self.addr.shard
        }) {
            Some(queue) => {
                self.migration.request(queue.shard());
                cx.outbox.to_catalog(ToCatalog::RequestMigration(self.addr, queue));
            }
            None => self.migration.stay(),
        }
    }

    /// While it is, the protocol begins no new request or row of publishes.
    #[inline]
    pub fn is_migrating(&self) -> bool {
        self.migration.is_under_way()
    }

    /// The catalog has replied to the request to move.
    pub fn allow_migration(&mut self, is_allowed: bool, sessions: usize, cx: &mut Context) {
        if self.migration.decide(is_allowed) {
            self.join_quota_if_limited(sessions, cx);
        }
    }

    /// On a full disk its publishes may never be taken, unless the consumer that waits is served.
    pub fn stay_if_disk_is_full(&mut self, sessions: usize, cx: &mut Context) {
        if self.migration.destination().is_some() && cx.gauges.is_store_full() {
            cx.outbox.to_catalog(ToCatalog::MigrationCancelled(self.addr));
            self.migration.stay();
            self.join_quota_if_limited(sessions, cx);
        }
    }

    /// The shard that it is allowed to move to, once queues have taken all its publishes.
    #[inline]
    pub fn destination(&self) -> Option<ShardId> {
        self.migration.destination().filter(|_| self.flow.publishing_bytes() == 0)
    }

    /// Takes what it holds off the gauges of the shard that it leaves.
    pub fn depart(&mut self, cx: &mut Context) {
        assert_eq!(self.flow.publishing_bytes(), 0, "it moves once its publishes are taken");
        self.staging.depart(&mut cx.gauges);
        self.footprint.depart(&mut cx.gauges);
    }

    pub fn arrive(&mut self, addr: ConnectionAddr, cx: &mut Context) {
        cx.outbox.to_catalog(ToCatalog::Migrated { from: self.addr, to: addr });
        self.addr = addr;
        self.migration.arrive();
        self.staging.arrive(addr, &mut cx.gauges);
    }

    pub(super) fn note_exclusive_queue(&mut self) {
        self.may_own_queues = true;
    }

    pub fn may_own_queues(&self) -> bool {
        self.may_own_queues
    }

    /// The connection is ending, so the catalog is to stop counting it. It may be called twice.
    pub fn leave_catalog(&mut self, cx: &mut Context) {
        let was_counted = std::mem::take(&mut self.quota).is_counted();
        if was_counted || self.migration.is_known_to_catalog() {
            cx.outbox.to_catalog(ToCatalog::ConnectionClosed(self.addr));
        }
        self.migration.stay();
    }

    /// [`Client::exclusive_queues_deleted`] follows, if it may have any.
    pub fn delete_exclusive_queues(&self, cx: &mut Context) {
        if self.may_own_queues {
            cx.outbox.to_catalog(ToCatalog::DeleteExclusive(self.addr));
        }
    }

    pub fn exclusive_queues_deleted(&mut self) {
        self.may_own_queues = false;
    }
}
