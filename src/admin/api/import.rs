//! Importing definitions. A file is taken whole or not at all, and adds to what there is.

use std::collections::BTreeMap;
use std::sync::Arc;

use hashbrown::HashSet;
use serde::de::DeserializeOwned;

use serde_json::value::RawValue;

use super::bindings::BindingEntry;
use super::exchanges::ExchangeEntry;
use super::parameters::{GlobalEntry, LIMITS, OPERATOR_POLICY, ParameterEntry};
use super::permissions::{PermissionEntry, TopicEntry};
use super::policies::{CheckedPolicy, PolicyEntry, PolicyKind};
use super::queues::QueueEntry;
use super::users::UserEntry;
use super::vhosts::VhostEntry;
use crate::admin::broker::Broker;
use crate::admin::call::Call;
use crate::admin::failure::{Failure, Outcome};
use crate::admin::json::{Object, for_each_element, parse, text, tree_bytes, typed};
use crate::admin::memory_budget::Reservation;
use crate::admin::response::no_content;
use crate::base::ids::{ConnectionAddr, Name};
use crate::command::{BindingRequest, Edit};
use crate::topology::{Entity, ExchangeDef, QueueDef, Topology, UserDef, VhostDef};

/// The exchange types of RabbitMQ and its plugins that leveret lacks. Any other is a mistake.
const FOREIGN_TYPES: &[&str] = &[
    "x-random",
    "x-local-random",
    "x-recent-history",
    "x-modulus-hash",
    "x-jms-topic",
    "x-federation-upstream",
    "x-message-deduplication",
    "x-lvc",
    "x-rtopic",
];
/// The fields that RabbitMQ writes beside the sections. They only describe the export.
const HEADER_FIELDS: &[&str] = &[
    "rabbit_version",
    "rabbitmq_version",
    "lavinmq_version",
    "product_name",
    "product_version",
    "rabbitmq_definition_format",
    "original_cluster_name",
    "original_vhost_name",
    "explanation",
    "description",
    "metadata",
    "limits",
];

/// What is done for one entry of the file.
#[derive(Default)]
struct Action {
    edit: Option<Edit>,
    /// Why all or part of the entry cannot be honoured.
    unsupported: Option<String>,
}

impl Action {
    fn skip(reason: String) -> Result<Self, Failure> {
        Ok(Self { edit: None, unsupported: Some(reason) })
    }
}

impl From<Entity> for Action {
    fn from(entity: Entity) -> Self {
        Self { edit: Some(Edit::Put(entity)), unsupported: None }
    }
}

impl From<CheckedPolicy> for Action {
    fn from(CheckedPolicy { entity, unsupported }: CheckedPolicy) -> Self {
        Self { unsupported, ..entity.into() }
    }
}

/// The edits that a file comes to. All are worked out before any is made.
struct Plan<'a> {
    /// The sections that are yet to be read.
    file: BTreeMap<String, &'a RawValue>,
    /// Where every entry goes, if the file is one vhost's.
    vhost: Option<&'a Name>,
    edits: Vec<Edit>,
    /// The entry of each edit.
    entries: Vec<Entry<'a>>,
    skipped: Vec<String>,
    /// `None` at the start, when no client has taken any memory yet.
    memory: Option<&'a Reservation>,
}

/// What an edit takes beside its entry's text: a definition, and its places in the plan. The
/// catalog's copies are part of each definition's weight.
const EDIT_BYTES: usize = size_of::<QueueDef>() + 2 * (size_of::<Edit>() + size_of::<Entry>());

struct Entry<'a> {
    section: &'static str,
    index: usize,
    json: &'a RawValue,
}

impl Entry<'_> {
    fn object(&self, vhost: Option<&Name>) -> Option<Object> {
        let mut object: Object = serde_json::from_str(self.json.get()).ok()?;
        object.extend(vhost.map(|vhost| ("vhost".into(), text(vhost))));
        Some(object)
    }

    /// How a message names it.
    fn label(&self, vhost: Option<&Name>) -> String {
        let (Self { section, index, .. }, object) = (self, self.object(vhost).unwrap_or_default());
        let keys = ["component", "name", "user", "source", "destination", "vhost"].into_iter();
        let names: Vec<_> =
            keys.filter_map(|key| Some(format!("{key} {}", object.get(key)?))).collect();
        format!("{section}[{index}] ({})", names.join(", "))
    }
}

/// The users that a file defines by itself. Its mistakes are left for the import to report.
pub(in crate::admin) fn users(file: &[u8]) -> impl Iterator<Item = UserDef> {
    #[derive(serde::Deserialize)]
    struct File {
        users: Vec<UserEntry>,
    }
    let entries = serde_json::from_slice::<File>(file).into_iter().flat_map(|file| file.users);
    entries.filter_map(|entry| entry.definition(&Topology::default()).ok())
}

impl Plan<'_> {
    fn section<T: DeserializeOwned>(
        &mut self,
        section: &'static str,
        mut action: impl FnMut(T) -> Result<Action, Failure>,
    ) -> Result<(), Failure> {
        let Some(list) = self.file.remove(section) else { return Ok(()) };
        let (mut indexes, vhost, memory) = (0.., self.vhost, self.memory);
        let take = |bytes| memory.map_or(Ok(()), |memory| memory.take(bytes));
        let outcome = for_each_element(list, |json| {
            let index = indexes.next().expect("it has no end");
            let (entry, tree_bytes) =
                (Entry { section, index, json }, tree_bytes(json.get().as_bytes()));
            take(tree_bytes)?;
            let object = entry.object(vhost).ok_or_else(|| {
                Failure::bad(format_args!("{section}[{index}]: expected an object"))
            })?;
            let Action { edit, unsupported } = typed(object)
                .and_then(&mut action)
                .map_err(|it| labelled(&entry.label(vhost), it))?;
            memory.inspect(|memory| memory.give_back(tree_bytes));
            if let Some(reason) = unsupported {
                let line = format!("{}: {reason}", entry.label(vhost));
                take(2 * line.len())?;
                self.skipped.push(line);
            }
            if let Some(edit) = edit {
                take(match &edit {
                    Edit::Put(entity) => EDIT_BYTES + entity.content_bytes(),
                    _ => EDIT_BYTES + json.get().len(),
                })?;
                self.edits.push(edit);
                self.entries.push(entry);
            }
            Ok(())
        });
        outcome.ok_or_else(|| Failure::bad(format_args!("{section}: expected a list")))?
    }

    /// Each section refers only to those before it.
    fn read(&mut self, topology: &Topology) -> Result<(), Failure> {
        let mut vhosts: BTreeMap<Name, Arc<VhostDef>> =
            topology.vhosts().map(|it| (it.def.name.clone(), it.def.clone())).collect();
        if self.vhost.is_none() {
            self.section("users", |it: UserEntry| {
                Ok(Entity::User(it.definition(topology)?.into()).into())
            })?;
            self.section("vhosts", |it: VhostEntry| {
                let def = Arc::new(it.definition(topology)?);
                vhosts.insert(def.name.clone(), def.clone());
                Ok(Entity::Vhost(def).into())
            })?;
            self.section("permissions", |it: PermissionEntry| Ok(it.entity()?.into()))?;
            self.section("topic_permissions", |it: TopicEntry| Ok(it.entity()?.into()))?;
            self.section("global_parameters", |it: GlobalEntry| {
                // This parameter identifies the exporter, and RabbitMQ does not import it either.
                let is_identity = *it.name.0 == *b"internal_cluster_id";
                Ok(if is_identity { Action::default() } else { it.entity().into() })
            })?;
        }
        self.section("policies", |it: PolicyEntry| Ok(it.checked(PolicyKind::Ordinary)?.into()))?;

        // Exchanges that are left out, and whose bindings must be too.
        let mut missing = HashSet::new();
        self.section("exchanges", |it: ExchangeEntry| {
            let (vhost, name, kind) = (&it.vhost.0, &it.name.0, it.kind.0.to_string());
            if name.is_empty() || ExchangeDef::predeclared(vhost).any(|def| def.name == *name) {
                return Ok(Action::default());
            } else if is_rabbitmqs(name) {
                return Action::skip("leveret does not have this exchange".into());
            } else if FOREIGN_TYPES.contains(&&*kind) {
                missing.insert((vhost.clone(), name.clone()));
                return Action::skip(format!("leveret does not have the type {kind}"));
            }
            check_one_line(name)?;
            Ok(Entity::Exchange(ExchangeDef::declared(vhost.clone(), &it.declaration())?.into())
                .into())
        })?;
        self.section("queues", |mut it: QueueEntry| {
            let def = QueueDef::declared(
                it.vhost.0.clone(),
                &it.declaration()?,
                ConnectionAddr::OPERATOR,
            )?;
            check_one_line(&def.name)?;
            Ok(Entity::Queue(def.into()).into())
        })?;
        self.section("bindings", |it: BindingEntry| {
            let binding = Box::new(BindingRequest::from(it));
            let absent = [&binding.source]
                .into_iter()
                .chain(binding.to_exchange.then_some(&binding.destination))
                .find(|&end| {
                    is_rabbitmqs(end) || missing.contains(&(binding.vhost.clone(), end.clone()))
                });
            match absent {
                Some(end) => Action::skip(format!("the exchange {end:?} is left out")),
                None => Ok(Action { edit: Some(Edit::Bind(binding)), unsupported: None }),
            }
        })?;
        // Parameters come last, as a vhost may hold more queues than its limit now allows.
        self.section("parameters", |it: ParameterEntry| match &*it.component {
            OPERATOR_POLICY => Ok(it.policy()?.checked(PolicyKind::Operator)?.into()),
            LIMITS => {
                let vhost = vhosts
                    .get(&it.vhost.0)
                    .ok_or_else(|| Failure::bad("there is no such vhost"))?;
                Ok(Entity::Vhost(it.with_limits(vhost)?.into()).into())
            }
            _ => Action::skip(it.unsupported()),
        })?;

        let place = if self.vhost.is_some() { "one vhost's definitions" } else { "definitions" };
        let unread = self
            .file
            .iter()
            .filter(|(name, value)| !HEADER_FIELDS.contains(&name.as_str()) && value.get() != "[]");
        self.skipped
            .extend(unread.map(|(name, _)| format!("{name:?}: this is no section of {place}")));
        Ok(())
    }
}

/// Line ends are dropped from the names that a client gives, so a request to purge or delete what
/// had one in its name would reach something else.
fn check_one_line(name: &[u8]) -> Result<(), Failure> {
    if name.iter().any(|byte| b"\r\n".contains(byte)) {
        return Err(Failure::bad("a name cannot have a line end in it"));
    }
    Ok(())
}

/// Whether this is one of RabbitMQ's internal exchanges, such as those for tracing and events.
fn is_rabbitmqs(exchange: &[u8]) -> bool {
    exchange.starts_with(b"amq.rabbitmq.")
}

fn labelled(label: &str, failure: Failure) -> Failure {
    Failure { reason: format!("{label}: {}", failure.reason), ..failure }
}

/// Returns a line for each entry that could not be honoured, and logs those lines.
pub(in crate::admin) async fn import(
    broker: &Broker,
    bytes: &[u8],
    vhost: Option<&Name>,
    memory: Option<&Reservation>,
) -> Result<Vec<String>, Failure> {
    let mut plan = Plan {
        file: parse(bytes)?,
        vhost,
        edits: Vec::new(),
        entries: Vec::new(),
        memory,
        skipped: Vec::new(),
    };
    plan.read(&broker.db().topology)?;
    let Plan { edits, entries, skipped, .. } = plan;
    broker.edit(edits).await?.map_err(|refusal| match refusal.index {
        Some(index) => labelled(&entries[index].label(vhost), refusal.cause.into()),
        None => refusal.cause.into(),
    })?;
    skipped.iter().for_each(|it| tracing::warn!("not imported: {it:?}"));
    tracing::info!("imported {} definitions", entries.len());
    Ok(skipped)
}

pub(super) async fn post(call: Call) -> Outcome {
    tracing::info!("the user {:?} imports definitions", call.user.name);
    let skipped =
        import(&call.broker, &call.body, call.parameter("vhost"), Some(&call.memory)).await?;
    if skipped.is_empty() {
        Ok(no_content())
    } else {
        call.reply(&BTreeMap::from([("skipped", skipped)]))
    }
}
