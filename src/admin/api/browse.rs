//! Looking at the messages of a queue, or at those that a delayed exchange holds.

use serde::Deserialize;
use serde_json::json;

use super::messages::{Encoding, ShownMessages};
use super::{exchanges, queues};
use crate::admin::call::Call;
use crate::admin::cluster;
use crate::admin::failure::{Failure, Outcome};
use crate::admin::json::{lenient, typed};
use crate::base::ids::QueueAddr;
use crate::base::limits::{BROWSE_COUNT_MAX, HTTP_GET_MAX_BYTES};
use crate::command::{BrowsedMessage, MessageState, PageRequest};
use crate::topology::{Resource, Right};

const DEFAULT_COUNT: usize = 50;

#[derive(Deserialize)]
struct PageQuery {
    #[serde(default, deserialize_with = "lenient")]
    offset: u64,
    #[serde(default, deserialize_with = "lenient")]
    count: Option<usize>,
    state: Option<MessageState>,
    #[serde(default)]
    encoding: Encoding,
    #[serde(default, deserialize_with = "lenient")]
    truncate: Option<usize>,
}

pub(super) async fn queue(call: Call) -> Outcome {
    let def = queues::find_usable(&call, Right::Read)?;
    page(&call, def.addr()).await
}

pub(super) async fn exchange(call: Call) -> Outcome {
    call.check_right(Right::Read, Resource::exchange(call.part("vhost"), call.part("name")))?;
    let def = exchanges::find(&call)?;
    let hidden_queue = def.hidden_queue.and_then(|id| Some(call.db().topology.queue(id)?.addr()));
    page(&call, hidden_queue.ok_or_else(|| Failure::bad("this exchange holds no messages"))?).await
}

async fn page(call: &Call, queue: QueueAddr) -> Outcome {
    let given = call.query.iter().filter(|&pair| pair != ("state", "all"));
    let query: PageQuery = typed(given.map(|(name, value)| (name.into(), value.into())).collect())?;
    let (offset, count) = (query.offset, query.count.unwrap_or(DEFAULT_COUNT));
    if count > BROWSE_COUNT_MAX {
        return Err(Failure::bad(format_args!("count: at most {BROWSE_COUNT_MAX}")));
    }
    let bytes_max = call.memory.expectable_bytes().min(HTTP_GET_MAX_BYTES);
    let request = PageRequest { state: query.state, offset, count, bytes_max };
    let page = cluster::browse(&call.broker, queue, request).await?;
    let before = format!(r#"{{"offset":{offset},"total":{},"items":"#, page.total);
    let mut shown = ShownMessages::new(call, &before, query.encoding, query.truncate);
    for (passed, BrowsedMessage { batch, state, redelivered, age_ms, due_in_ms }) in
        (1..).zip(page.items)
    {
        let message_count = page.total.saturating_sub(offset).saturating_sub(passed);
        let more = json!({"redelivered": redelivered, "message_count": message_count, "state": state, "age_ms": age_ms, "due_in_ms": due_in_ms});
        batch.messages().for_each(|message| shown.push(&batch, message, more.clone()));
    }
    shown.finish("}")
}
