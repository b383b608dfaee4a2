//! However often a message is offered again, each queue gets one copy.

use std::rc::Rc;

use leveret::message::{TableBuf, Value};
use leveret::protocol::amqp091::codec::method::*;

use super::ClientResult;
use crate::channel::{Addressing, Channel};
use crate::history::{Message, Subscription};
use crate::sim::{MS, Sim};

/// Messages reach a deduplicating fanout, which has a queue with room and one that takes a single
/// message. They come from a delayed exchange, or from a publisher that sends each id many times.
pub(super) async fn refuse_in_part(sim: &Rc<Sim>, name: &str) -> ClientResult {
    let (mut owner, mut other) = (Channel::connect(sim).await?, Channel::connect(sim).await?);
    let (full, late, is_delayed) =
        (format!("{name}-full"), format!("{name}-late"), sim.percent(50));
    let deduplicating = TableBuf::default().with("x-message-deduplication", Value::Bool(true));
    let delaying = TableBuf::default().with("x-delayed-type", "fanout");
    for (exchange, kind, arguments) in
        [(name, "fanout", deduplicating), (&late, "x-delayed-message", delaying)]
    {
        let (exchange, kind, arguments) =
            (exchange.as_bytes(), kind.as_bytes(), arguments.as_table());
        owner.call(&super::auto_delete_exchange(exchange, kind, arguments)).await?;
    }
    let limit = TableBuf::default()
        .with("x-max-length", Value::I64(1))
        .with("x-overflow", "reject-publish");
    let exchange = name.as_bytes();
    for (queue, arguments) in [(name, TableBuf::default()), (&full, limit)] {
        let (queue, arguments) = (queue.as_bytes(), arguments.as_table());
        owner
            .call(&QueueDeclare { queue, exclusive: true, arguments, ..Default::default() })
            .await?;
        owner.call(&QueueBind { queue, exchange, ..Default::default() }).await?;
    }
    owner
        .call(&ExchangeBind {
            destination: exchange,
            source: late.as_bytes(),
            ..Default::default()
        })
        .await?;

    // As at a restart, an exchange's next leader does not know who has taken a nacked message.
    let resignations = sim.history.borrow().resignations;
    let has_one_leader = || sim.history.borrow().resignations == resignations;
    let count = 1 + sim.log_uniform(4);
    let (mut taken, mut is_first) = (0, true);
    while taken < count {
        for id in (0..count).filter(|_| is_first || !is_delayed) {
            let message = Message {
                is_outside_plan: true,
                may_be_refused: true,
                dedup_id: Some(id).filter(|_| !is_delayed || sim.percent(50)),
                delay_ms: is_delayed.then_some(1),
                ..Default::default()
            };
            let exchange = if is_delayed { &late } else { name };
            other.publish(Addressing { exchange, ..Default::default() }, message);
        }
        is_first = false;
        other.await_confirms().await?;
        sim.sleep(sim.log_uniform(200) * MS).await;
        let options = Subscription { no_ack: true, ..Default::default() };
        taken += u64::from(owner.get(&full, options).await?.is_some());
        let copies = owner.count(name).await? as u64;
        if !has_one_leader() {
            return Ok(());
        }
        assert!(copies <= count, "{name} has {copies} copies of {count} messages");
    }
    while (owner.count(name).await? as u64) < count {
        sim.sleep(10 * MS).await;
    }
    let left = owner.count(&full).await?;
    assert!(left == 0 || !has_one_leader(), "{full} has a message twice");
    Ok(())
}
