//! Queues: what a declaration says, and when two agree.

use serde::{Deserialize, Serialize};

use super::arguments::{self, QUEUE_ARGUMENTS, of_kind};
use super::exchange::DELAYED_TYPE_ARGUMENT;
use super::settings::{QueueSettings, SharedSettings};
use super::{ExchangeDef, Policies, QueueKind, Resource};
use crate::base::error::{Error, ErrorKind};
use crate::base::ids::{ConnectionAddr, ExchangeId, Name, QueueAddr, QueueId, ShardId};
use crate::message::{Table, TableBuf, Value};

/// Who has chosen a queue's name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NamedBy {
    Client,
    Server,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct QueueDef {
    /// Assigned by the catalog.
    pub id: QueueId,
    pub vhost: Name,
    pub name: Name,
    pub kind: QueueKind,
    pub durable: bool,
    pub auto_delete: bool,
    pub arguments: TableBuf,
    /// The exchange whose hidden queue this is. No client can name such a queue.
    pub hidden_queue_of: Option<ExchangeId>,
    /// The connection to which it is exclusive.
    #[serde(skip)]
    pub owner: Option<ConnectionAddr>,
    /// The shard that runs the queue. The catalog chooses it anew at each start.
    #[serde(skip)]
    pub shard: ShardId,
    /// The policies that apply. The catalog matches them anew at each start.
    #[serde(skip)]
    pub policies: Policies,
    /// What the arguments and the policies say together. See [`Self::with_policies`].
    #[serde(skip)]
    pub settings: SharedSettings,
    /// When the queue ended, if it has been retired: it has lost its name and its bindings, and
    /// stays only until its dead letters have arrived. The catalog stores this after the rest.
    #[serde(skip)]
    pub retired_ms: Option<u64>,
}

/// What a client asks for when it declares a queue.
#[derive(Clone, Copy, Debug, Default)]
pub struct QueueSpec<'a> {
    pub name: &'a [u8],
    pub durable: bool,
    pub exclusive: bool,
    pub auto_delete: bool,
    pub arguments: Table<'a>,
}

impl QueueDef {
    /// The queue that `connection` declares. Its name is empty if the server is to choose one.
    pub fn declared(
        vhost: Name,
        spec: &QueueSpec,
        connection: ConnectionAddr,
    ) -> Result<Self, Error> {
        let resource = Resource::queue(&vhost, spec.name);
        let kind = spec.arguments.get("x-queue-type").and_then(Value::as_string);
        let kind = kind.and_then(QueueKind::from_name).unwrap_or_default();
        arguments::check(of_kind(QUEUE_ARGUMENTS, kind), spec.arguments, resource)?;
        Ok(Self {
            name: spec.name.into(),
            kind,
            durable: spec.durable,
            auto_delete: spec.auto_delete,
            arguments: spec.arguments.into(),
            owner: spec.exclusive.then_some(connection),
            vhost,
            ..Self::default()
        })
    }

    /// The same queue under these policies, with the settings that follow from them.
    pub fn with_policies(self, policies: Policies) -> Self {
        let arguments = policies.arguments(self.kind, self.arguments.as_table());
        let settings = match self.hidden_queue_of {
            Some(_) => QueueSettings::of_hidden_queue(arguments.as_table()),
            None => QueueSettings::new(self.kind, arguments.as_table()),
        };
        Self { policies, settings: settings.into(), ..self }
    }

    /// The same queue, retired. What its policies say becomes its arguments, since policies are
    /// matched by a name that it no longer has.
    pub fn retired(&self, at_ms: u64) -> Self {
        let arguments = self.policies.arguments(self.kind, self.arguments.as_table());
        Self { arguments, retired_ms: Some(at_ms), ..self.clone() }
            .with_policies(Policies::default())
    }

    pub fn is_retired(&self) -> bool {
        self.retired_ms.is_some()
    }

    /// Whether clients and policies can reach it by its name.
    pub fn is_listed(&self) -> bool {
        self.hidden_queue_of.is_none() && !self.is_retired()
    }

    /// The hidden queue of an exchange that delays or deduplicates.
    pub fn holding_for(exchange: &ExchangeDef) -> Self {
        let mut arguments = TableBuf::default();
        arguments.extend(
            exchange
                .arguments
                .as_table()
                .iter()
                .filter(|(name, _)| exchange.delayed || *name != DELAYED_TYPE_ARGUMENT.as_bytes()),
        );
        Self {
            vhost: exchange.vhost.clone(),
            name: exchange.name.clone(),
            durable: exchange.durable,
            arguments,
            hidden_queue_of: Some(exchange.id),
            ..Self::default()
        }
    }

    /// Whether it is the hidden queue of a delayed exchange.
    pub fn delays(&self) -> bool {
        self.hidden_queue_of.is_some()
            && self.arguments.as_table().get(DELAYED_TYPE_ARGUMENT).is_some()
    }

    /// Whether its vhost's default decides its type. Only a classic queue can be temporary.
    pub fn takes_default_kind(&self) -> bool {
        self.is_stored()
            && !self.auto_delete
            && self.arguments.as_table().get("x-queue-type").is_none()
    }

    pub fn addr(&self) -> QueueAddr {
        QueueAddr::new(self.shard, self.id)
    }

    pub fn resource(&self) -> Resource<'_> {
        Resource::queue(&self.vhost, &self.name)
    }

    /// Whether it survives a restart. An exclusive queue cannot outlive its connection.
    pub fn is_stored(&self) -> bool {
        self.durable && self.owner.is_none()
    }

    /// For the shard that runs it: whether a Raft group has it.
    pub fn is_replicated(&self) -> bool {
        !self.shard.is_local()
    }

    /// Whether a cluster is asked to keep just one copy of it, under these policies. An argument wins.
    pub fn asks_for_one_copy(&self, policies: &Policies) -> bool {
        let (arguments, policy) = (self.arguments.as_table(), policies.definition());
        let sizes = ["x-quorum-initial-group-size", "x-initial-cluster-size"];
        let size = sizes.iter().find_map(|name| arguments.get(name));
        size.or(policy.as_table().get("replicas")).and_then(Value::as_integer) == Some(1)
    }

    /// Refuses what the queue's type does not have.
    pub fn check_new(&self, named_by: NamedBy) -> Result<(), Error> {
        let refuse = |reason| Err(ErrorKind::PreconditionFailed.because(reason));
        let (resource, kind) = (self.resource(), self.kind.name());
        // The vhost may have given it another type than it was declared with.
        arguments::check(of_kind(QUEUE_ARGUMENTS, self.kind), self.arguments.as_table(), resource)?;
        if self.kind != QueueKind::Classic {
            if named_by == NamedBy::Server {
                return refuse(format!(
                    "Cannot declare a server-named queue for type rabbit_{kind}_queue"
                ));
            }
            let flags = [
                (self.auto_delete, "auto-delete"),
                (self.owner.is_some(), "exclusive-owner"),
                (!self.durable, "non-durable"),
            ];
            if let Some((_, flag)) = flags.iter().find(|(is_set, _)| *is_set) {
                return refuse(format!("invalid property '{flag}' for {resource}"));
            }
        }
        arguments::refuse_foreign(QUEUE_ARGUMENTS, self.arguments.as_table(), self.kind, resource)
    }

    pub fn check_access(&self, connection: ConnectionAddr) -> Result<(), Error> {
        if self.owner.is_some_and(|owner| owner != connection) {
            Err(self.locked())
        } else {
            Ok(())
        }
    }

    pub fn check_redeclared(&self, again: &Self) -> Result<(), Error> {
        let resource = self.resource();
        if again.owner != self.owner {
            return Err(self.locked());
        }
        resource.check_same("durable", again.is_stored(), self.is_stored())?;
        resource.check_same("auto_delete", again.auto_delete, self.auto_delete)?;
        resource.check_same("x-queue-type", again.kind.name(), self.kind.name())?;
        arguments::check_same(
            of_kind(QUEUE_ARGUMENTS, self.kind),
            &again.arguments,
            &self.arguments,
            resource,
        )
    }

    pub fn locked(&self) -> Error {
        ErrorKind::ResourceLocked.because(format_args!(
            "cannot obtain exclusive access to locked {}. It could be originally declared on \
             another connection or the exclusive property value does not match that of the \
             original declaration.",
            self.resource()
        ))
    }
}
