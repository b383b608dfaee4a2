//! Exchanges.

use std::sync::Arc;

use serde::Deserialize;

use super::queues::policy_name;
use super::sampled;
use crate::admin::api_session::check_arguments;
use crate::admin::call::Call;
use crate::admin::failure::{Failure, Outcome};
use crate::admin::json::{FieldTable, ShortText, default_true, lenient, merged, table, text};
use crate::admin::listing::{Record, fields};
use crate::admin::response::{done, no_content};
use crate::admin::stats::{ManagementDb, Subject};
use crate::topology::ExchangeSpec;
use crate::topology::{DEFAULT_EXCHANGE, ExchangeDef};

#[derive(Deserialize)]
pub(super) struct ExchangeEntry {
    pub vhost: ShortText,
    pub name: ShortText,
    #[serde(rename = "type")]
    pub kind: ShortText,
    #[serde(default = "default_true", deserialize_with = "lenient")]
    durable: bool,
    #[serde(default, deserialize_with = "lenient")]
    auto_delete: bool,
    #[serde(default, deserialize_with = "lenient")]
    internal: bool,
    #[serde(default)]
    arguments: FieldTable,
}

impl ExchangeEntry {
    pub(super) fn declaration(&self) -> ExchangeSpec<'_> {
        let Self { durable, auto_delete, internal, .. } = *self;
        let (name, kind, arguments) =
            (amqp_name(&self.name.0), &self.kind.0, self.arguments.0.as_table());
        ExchangeSpec { name, kind, durable, auto_delete, internal, arguments }
    }
}

/// A path cannot have an empty part, so the default exchange goes by another name there.
pub(super) fn amqp_name(name: &[u8]) -> &[u8] {
    if name == DEFAULT_EXCHANGE.as_bytes() { b"" } else { name }
}

pub(super) struct Row<'a> {
    pub def: &'a ExchangeDef,
    pub db: &'a ManagementDb,
}

impl Record for Row<'_> {
    fields! { |it|
        "name" => text(&it.def.name),
        "vhost" => text(&it.def.vhost),
        "type" => it.def.type_name(),
        "durable" => it.def.durable,
        "auto_delete" => it.def.auto_delete,
        "internal" => it.def.internal,
        "arguments" => table(it.def.arguments.as_table()),
        "policy" => policy_name(it.def.policies.policy.as_deref()),
        "alternate_exchange" => it.def.alternate().map(|name| text(&name)),
        "message_stats" => it.db.exchange_stats.get(&it.def.id).map(|it| it.message_stats()),
        "messages_delayed" => it.def.hidden_queue.filter(|&id| {
            it.def.delayed && it.db.topology.queue(id).is_none_or(|def| it.db.has_figures(def))
        }).map(|queue| {
            it.db.queue_stats.get(&queue).map_or(0, |it| it.report.ready + it.report.delayed)
        }),
    }
}

/// The exchanges in the vhosts of the call, sorted by vhost and name.
pub(super) fn all<'a>(call: &'a Call, db: &'a ManagementDb) -> Vec<&'a Arc<ExchangeDef>> {
    let ids = call.vhosts(&db.topology).flat_map(|it| it.exchange_ids());
    let mut defs: Vec<_> = ids.filter_map(|id| db.topology.exchange(id)).collect();
    defs.sort_unstable_by_key(|&def| (&def.vhost, &def.name));
    defs
}

/// The exchange that the path names.
pub(super) fn find(call: &Call) -> Result<Arc<ExchangeDef>, Failure> {
    let (vhost, name) = (call.part("vhost"), amqp_name(call.part("name")));
    call.db().topology.exchange_named(vhost, name).cloned().map_err(|_| Failure::not_found())
}

pub(super) async fn list(call: Call) -> Outcome {
    call.broker.refresh_stats().await?;
    let db = &*call.db();
    let rows = all(&call, db).into_iter().map(|def| Row { def, db });
    sampled::list(&call, db, rows, |it| Subject::Exchange(it.def.id))
}

pub(super) async fn get(call: Call) -> Outcome {
    call.broker.refresh_stats().await?;
    let def = find(&call)?;
    let record = Row { def: &def, db: &call.db() }.to_json();
    let rights = call.rights(def.resource(), (!def.internal).then(|| def.resource()));
    call.one(Some(merged(sampled::one(&call, record, Subject::Exchange(def.id))?, rights)))
}

pub(super) async fn put(call: Call) -> Outcome {
    let (mut session, is_new) = (call.open_session()?, find(&call).is_err());
    let entry: ExchangeEntry = call.entry()?;
    check_arguments(entry.declaration().arguments)?;
    session
        .request(move |session, client, cx| {
            session.declare_exchange(entry.declaration(), client, cx)
        })
        .await?;
    Ok(done(is_new))
}

pub(super) async fn delete(call: Call) -> Outcome {
    let (mut session, def) = (call.open_session()?, find(&call)?);
    let if_unused = call.flag("if-unused");
    session
        .request(move |session, client, cx| {
            session.delete_exchange(&def.name, if_unused, client, cx)
        })
        .await?;
    Ok(no_content())
}
