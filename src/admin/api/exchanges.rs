//! Exchanges.

use std::sync::Arc;

use serde::Deserialize;

use super::queues::{policy_name, yes};
use crate::admin::api_session::check_arguments;
use crate::admin::call::{Call, Outcome, done};
use crate::admin::failure::Failure;
use crate::admin::json::{Fields, Short, lenient, table, text};
use crate::admin::listing::{Record, fields};
use crate::admin::view::View;
use crate::topology::ExchangeSpec;
use crate::topology::{DEFAULT_EXCHANGE, ExchangeDef};

#[derive(Deserialize)]
pub(super) struct ExchangeEntry {
    pub vhost: Short,
    pub name: Short,
    #[serde(rename = "type")]
    pub kind: Short,
    #[serde(default = "yes", deserialize_with = "lenient")]
    durable: bool,
    #[serde(default, deserialize_with = "lenient")]
    auto_delete: bool,
    #[serde(default, deserialize_with = "lenient")]
    internal: bool,
    #[serde(default)]
    arguments: Fields,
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
    pub view: &'a View,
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
        "message_stats" => it.view.exchange_meters.get(&it.def.id).map(|it| it.json(["publish_in", "publish_out"])),
        "messages_delayed" => it.def.holding.filter(|_| it.def.delayed).map(|queue| {
            it.view.queue_figures.get(&queue).map_or(0, |it| it.report.ready + it.report.delayed)
        }),
    }
}

/// Those in the vhosts of the call, by vhost and name.
pub(super) fn all<'a>(call: &'a Call, view: &'a View) -> Vec<&'a Arc<ExchangeDef>> {
    let ids = call.vhosts(&view.topology).flat_map(|it| it.exchange_ids());
    let mut defs: Vec<_> = ids.filter_map(|id| view.topology.exchange(id)).collect();
    defs.sort_unstable_by_key(|&def| (&def.vhost, &def.name));
    defs
}

/// The exchange that the path names.
pub(super) fn find(call: &Call) -> Result<Arc<ExchangeDef>, Failure> {
    let (vhost, name) = (call.part("vhost"), amqp_name(call.part("name")));
    call.view().topology.exchange_named(vhost, name).cloned().map_err(|_| Failure::not_found())
}

pub(super) async fn list(call: Call) -> Outcome {
    call.broker.sweep().await?;
    let view = &*call.view();
    call.list(all(&call, view).into_iter().map(|def| Row { def, view }))
}

pub(super) async fn get(call: Call) -> Outcome {
    call.broker.sweep().await?;
    let def = find(&call)?;
    call.one(Some(Row { def: &def, view: &call.view() }))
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
    Ok(done(false))
}
