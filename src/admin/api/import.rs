//! Importing definitions. A file is taken whole or not at all, and adds to what there is.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;

use axum::body::Bytes;
use serde::de::DeserializeOwned;

use serde_json::value::RawValue;

use super::import_topology::TopologyImport;
use super::parameters::{GlobalEntry, LIMITS, OPERATOR_POLICY, ParameterEntry};
use super::permissions::{PermissionEntry, TopicEntry};
use super::policies::{CheckedPolicy, PolicyEntry, PolicyKind};
use super::users::UserEntry;
use super::vhosts::VhostEntry;
use crate::admin::broker::Broker;
use crate::admin::call::Call;
use crate::admin::failure::{Failure, Outcome};
use crate::admin::headers::header;
use crate::admin::json::{Object, for_each_element, parse, text, tree_bytes, typed};
use crate::admin::memory_budget::Reservation;
use crate::admin::response::no_content;
use crate::admin::safeguards;
use crate::base::ids::Name;
use crate::command::Edit;
use crate::topology::{Entity, QueueDef, Topology, UserDef, VhostDef};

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
pub(super) struct Action {
    edit: Option<Edit>,
    /// What becomes of an entry that is not imported just as it is.
    remark: Option<String>,
}

impl Action {
    pub(super) fn remark(remark: String) -> Self {
        Self { edit: None, remark: Some(remark) }
    }

    pub(super) fn left_out(reason: &str) -> Self {
        Self::remark(format!("left out: {reason}"))
    }
}

impl From<Edit> for Action {
    fn from(edit: Edit) -> Self {
        Self { edit: Some(edit), remark: None }
    }
}

impl From<Entity> for Action {
    fn from(entity: Entity) -> Self {
        Edit::Put(entity).into()
    }
}

impl From<CheckedPolicy> for Action {
    fn from(CheckedPolicy { entity, unsupported }: CheckedPolicy) -> Self {
        let remark = unsupported.map(|keys| format!("imported, but leveret ignores {keys}"));
        Self { remark, ..entity.into() }
    }
}

/// The version of the RabbitMQ that has exported a file, if one has.
#[derive(Default, serde::Deserialize)]
struct Exporter {
    rabbit_version: Option<String>,
}

impl Exporter {
    fn of(file: &[u8]) -> Self {
        serde_json::from_slice(without_mark(file)).unwrap_or_default()
    }

    fn user(&self, mut entry: UserEntry, topology: &Topology) -> Result<UserDef, Failure> {
        let mut numbers =
            self.rabbit_version.iter().flat_map(|it| it.split('.')).map(str::parse::<u32>);
        if let (Some(Ok(major)), Some(Ok(minor))) = (numbers.next(), numbers.next())
            && (major, minor) < (3, 6)
        {
            entry.assume_md5();
        }
        entry.definition(topology)
    }
}

fn without_mark(file: &[u8]) -> &[u8] {
    file.strip_prefix("\u{feff}".as_bytes()).unwrap_or(file)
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
    let exporter = Exporter::of(file);
    let entries =
        serde_json::from_slice::<File>(without_mark(file)).into_iter().flat_map(|file| file.users);
    entries.filter_map(move |entry| exporter.user(entry, &Topology::default()).ok())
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
            let Action { edit, remark } = typed(object)
                .and_then(&mut action)
                .map_err(|it| labelled(&entry.label(vhost), it))?;
            memory.inspect(|memory| memory.give_back(tree_bytes));
            if let Some(remark) = remark {
                let line = format!("{}: {remark}", entry.label(vhost));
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
    fn read(&mut self, exporter: &Exporter, topology: &Topology) -> Result<(), Failure> {
        let mut vhosts: BTreeMap<Name, Arc<VhostDef>> =
            topology.vhosts().map(|it| (it.def.name.clone(), it.def.clone())).collect();
        if self.vhost.is_none() {
            self.section("users", |it: UserEntry| {
                Ok(Entity::User(exporter.user(it, topology)?.into()).into())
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

        let mut import = TopologyImport::new(topology, exporter.rabbit_version.is_some());
        self.section("exchanges", |it| import.exchange(&it))?;
        self.section("queues", |it| import.queue(it))?;
        self.section("bindings", |it| Ok(import.binding(it)))?;
        // Parameters come last, as a vhost may hold more queues than its limit now allows.
        self.section("parameters", |it: ParameterEntry| match &*it.component {
            OPERATOR_POLICY => Ok(it.policy()?.checked(PolicyKind::Operator)?.into()),
            LIMITS => {
                let vhost = vhosts
                    .get(&it.vhost.0)
                    .ok_or_else(|| Failure::bad("there is no such vhost"))?;
                Ok(Entity::Vhost(it.with_limits(vhost)?.into()).into())
            }
            _ => Ok(Action::left_out(&it.unsupported())),
        })?;

        let place = if self.vhost.is_some() { "one vhost's definitions" } else { "definitions" };
        let unread = self
            .file
            .iter()
            .filter(|(name, value)| !HEADER_FIELDS.contains(&name.as_str()) && value.get() != "[]");
        self.skipped.extend(
            unread.map(|(name, _)| format!("{name:?}: left out: this is no section of {place}")),
        );
        Ok(())
    }
}

fn labelled(label: &str, failure: Failure) -> Failure {
    Failure { reason: format!("{label}: {}", failure.reason), ..failure }
}

/// Returns a line for each entry that is not imported just as it is, and logs those lines. There is
/// no `call` at the start.
pub(in crate::admin) async fn import(
    broker: &Broker,
    bytes: &[u8],
    call: Option<&Call>,
) -> Result<Vec<String>, Failure> {
    let (vhost, user) = (call.and_then(|it| it.parameter("vhost")), call.map(|it| &it.user.name));
    let mut plan = Plan {
        file: parse(bytes)?,
        vhost,
        edits: Vec::new(),
        entries: Vec::new(),
        memory: call.map(|it| &it.memory),
        skipped: Vec::new(),
    };
    plan.read(&Exporter::of(bytes), &broker.db().topology)?;
    let Plan { edits, entries, skipped, .. } = plan;
    call.map_or(Ok(()), |call| safeguards::check_administrator(call, &edits))?;
    broker.edit_as(user, edits).await?.map_err(|refusal| match refusal.index {
        Some(index) => labelled(&entries[index].label(vhost), refusal.cause.into()),
        None => refusal.cause.into(),
    })?;
    skipped.iter().for_each(|it| tracing::warn!("in the definitions: {it:?}"));
    tracing::info!("imported {} definitions", entries.len());
    Ok(skipped)
}

/// The file in a request: its body, or the field `file` of a form.
async fn uploaded(call: &Call) -> Result<Bytes, Failure> {
    let boundary = header(&call.headers, "content-type").map(multer::parse_boundary);
    let Some(Ok(boundary)) = boundary else { return Ok(call.body.clone()) };
    // The parser has a copy, and so has the field.
    call.memory.take(2 * call.body.len())?;
    let body = futures_lite::stream::once(Ok::<_, Infallible>(call.body.clone()));
    let mut form = multer::Multipart::new(body, boundary);
    while let Some(field) = form.next_field().await.map_err(Failure::bad)? {
        if field.name() == Some("file") {
            return field.bytes().await.map_err(Failure::bad);
        }
    }
    Err(Failure::bad("the form has no field 'file'"))
}

pub(super) async fn post(call: Call) -> Outcome {
    tracing::info!("the user {:?} imports definitions", call.user.name);
    let file = uploaded(&call).await?;
    let skipped = import(&call.broker, &file, Some(&call)).await?;
    if skipped.is_empty() {
        Ok(no_content())
    } else {
        call.reply(&BTreeMap::from([("skipped", skipped)]))
    }
}
