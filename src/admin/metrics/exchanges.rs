//! The metrics of exchanges, and the lists of exchanges and vhosts that a detailed scrape can ask for.

use std::fmt;

use super::exposition::{Labels, MetricsWriter, ObjectMetric, object_metrics};
use super::scope::Scope;
use crate::admin::stats::{ManagementDb, NodeTotals};
use crate::stats::{Counts, Event};
use crate::topology::{ExchangeDef, Vhost};

/// What becomes of publishes. The names go on after `exchange_` or `channel_`.
pub(super) const PUBLISH_COUNTERS: &[ObjectMetric<Counts>] = object_metrics! {
    counter "messages_published" "Messages from publishers" |it| it[Event::Publish];
    counter "messages_confirmed" "Publishes answered with an ack or a nack" |it| it[Event::Confirm];
    counter "messages_unroutable_returned" "Unroutable messages returned" |it| it[Event::ReturnUnroutable];
    counter "messages_unroutable_dropped" "Unroutable messages dropped" |it| it[Event::DropUnroutable];
};

fn labels(def: &ExchangeDef) -> Labels {
    vec![("vhost", def.vhost.to_string()), ("exchange", def.name.to_string())]
}

pub(super) fn write(
    db: &ManagementDb,
    totals: &NodeTotals,
    scope: &Scope,
    out: &mut MetricsWriter,
) -> fmt::Result {
    let prefix = format!("{}exchange_", scope.prefix());
    if scope.is_aggregated() {
        return out.sums(&prefix, PUBLISH_COUNTERS, [totals.messages()]);
    }
    let vhosts = || db.topology.vhosts().filter(|it| scope.admits("vhost", &it.def.name));
    let defs = || vhosts().flat_map(Vhost::exchange_ids).filter_map(|id| db.topology.exchange(id));
    if scope.has("exchange_metrics") {
        let used = || {
            defs().filter_map(|def| Some((labels(def), db.exchange_stats.get(&def.id)?.events())))
        };
        out.each(&prefix, PUBLISH_COUNTERS, used)?;
    }
    let typed = |def: &ExchangeDef| [labels(def), vec![("type", def.type_name().into())]].concat();
    let named = || defs().filter(|def| !def.name.is_empty());
    if scope.names("exchange_names") {
        out.gauges(
            "rabbitmq_cluster_exchange_name",
            "The exchanges",
            named().map(|def| (typed(def), 1.0)),
        )?;
    }
    if scope.names("exchange_bindings") {
        let counts = named().map(|def| (typed(def), db.bindings.from(def.id).len() as f64));
        out.gauges("rabbitmq_cluster_exchange_bindings", "The bindings from it", counts)?;
    }
    if scope.names("vhost_status") {
        let running = vhosts().map(|it| (vec![("vhost", it.def.name.to_string())], 1.0));
        out.gauges("rabbitmq_cluster_vhost_status", "The vhosts that are running", running)?;
    }
    Ok(())
}
