//! Taps: a live sample of what passes a queue or an exchange. A `POST` opens one, and each `GET`
//! fetches what has passed and keeps it open.

use std::sync::Arc;

use serde::Deserialize;
use serde_json::json;

use super::exchanges::{self, amqp_name};
use super::messages::{Encoding, ShownMessages};
use super::queues;
use crate::admin::broker::Broker;
use crate::admin::call::Call;
use crate::admin::cluster::{Question, ask_each};
use crate::admin::failure::{Failure, Outcome};
use crate::admin::json::lenient;
use crate::admin::memory_budget::Reservation;
use crate::admin::open_taps::{OpenTap, TapOrder};
use crate::admin::response::reply;
use crate::base::limits::{TAP_BODY_MAX_BYTES, TAP_RATE_MAX};
use crate::command::{AdminRequest, Tap, TapPoint, Tapped, ToShard};
use crate::topology::{Resource, Right};

const DEFAULT_RATE: usize = 10;
const DEFAULT_BODY_BYTES: usize = 1024;

#[derive(Deserialize)]
struct Terms {
    #[serde(default, deserialize_with = "lenient")]
    rate: Option<usize>,
    #[serde(default, deserialize_with = "lenient")]
    truncate: Option<usize>,
}

/// What the path names, if the user could consume from it or bind a queue to all of it.
fn point(call: &Call) -> Result<TapPoint, Failure> {
    if call.path.starts_with("queues") {
        return queues::find_usable(call, Right::Read).map(|def| TapPoint::Queue(def.id));
    }
    let name = amqp_name(call.part("name"));
    call.check_right(Right::Read, Resource::exchange(call.part("vhost"), name))?;
    if name.is_empty() {
        return Err(Failure::bad("the default exchange cannot be tapped: tap the queue"));
    }
    let def = exchanges::find(call)?;
    if def.is_of_broker() {
        return Err(Failure::bad("the broker's own exchanges cannot be tapped: bind a queue"));
    }
    if let Some(topics) = call.db().topology.topic_permission(&call.user.name, &def) {
        topics.check(Right::Read, b"#").map_err(|refusal| Failure::unauthorised(refusal.reason))?;
    }
    Ok(TapPoint::Exchange(def.id))
}

fn tell_shards(broker: &Broker, terms: &Tap) {
    for shard in broker.shards() {
        broker.handle.tell_shard(shard, ToShard::AdminRequest(AdminRequest::Tap(terms.clone())));
    }
}

/// Opens this node's tap for the order, or keeps it open.
pub(in crate::admin) async fn keep_open(
    broker: &Broker,
    order: TapOrder,
    memory: &Reservation,
) -> Result<Arc<OpenTap>, Failure> {
    let known = broker.taps.renew(order.id, &order.user, order.point);
    let tap = match known.or_else(|| broker.taps.open(order.clone(), memory).ok()) {
        Some(tap) => tap,
        None => {
            for terms in broker.taps.close_left_by(&order.user) {
                tell_shards(broker, &Tap { rate: 0, ..terms });
            }
            broker.taps.open(order, memory)?
        }
    };
    tell_shards(broker, &tap.terms);
    // Each shard has the tap once it has answered a later request.
    broker.shard_totals().await?;
    Ok(tap)
}

pub(super) async fn open(call: Call) -> Outcome {
    let (point, Terms { rate, truncate }) = (point(&call)?, call.entry()?);
    let (rate, body_bytes) = (rate.unwrap_or(DEFAULT_RATE), truncate.unwrap_or(DEFAULT_BODY_BYTES));
    if !(1..=TAP_RATE_MAX).contains(&rate) {
        return Err(Failure::bad(format_args!("rate: from 1 to {TAP_RATE_MAX}")));
    } else if body_bytes > TAP_BODY_MAX_BYTES {
        return Err(Failure::bad(format_args!("truncate: at most {TAP_BODY_MAX_BYTES}")));
    }
    // JSON's numbers are exact up to 53 bits.
    let (id, user) = (fastrand::u64(..1 << 53), call.user.name.clone());
    let order = TapOrder { id, user, point, rate, body_max_bytes: body_bytes };
    keep_open(&call.broker, order.clone(), &call.memory).await?;
    call.broker.refresh_view().await?;
    ask_each::<()>(&call.broker, || Question::OpenTap(order.clone())).await;
    let (user, name, vhost) = (&call.user.name, call.part("name"), call.part("vhost"));
    tracing::info!("the user {user:?} taps {name:?} in {vhost:?}");
    Ok(reply(&json!({"id": id})))
}

pub(super) async fn read(call: Call) -> Outcome {
    let (point, id) = (point(&call)?, call.part("id").to_string().parse().ok());
    let tap = id.and_then(|id| call.broker.taps.renew(id, &call.user.name, point));
    let tap = tap.ok_or_else(Failure::not_found)?;
    tell_shards(&call.broker, &tap.terms);
    call.broker.refresh_view().await?;
    let asked = ask_each::<Vec<Tapped>>(&call.broker, || Question::ReadTap(tap.order.clone()));
    let passed = tap.read(async { asked.await.into_values().flatten().collect() }).await;
    let mut shown = ShownMessages::new(&call, r#"{"items":"#, Encoding::String, None);
    for Tapped { batch, body_bytes, lacks_headers, at_ms } in passed {
        let more = json!({"payload_bytes": body_bytes, "headers_left_out": lacks_headers, "time_ms": at_ms});
        batch.messages().for_each(|message| shown.push(&batch, message, more.clone()));
    }
    shown.finish("}")
}
