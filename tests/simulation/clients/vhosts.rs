//! Creates, uses and deletes a vhost. Its policies must take effect by the time they are confirmed.

use std::rc::Rc;

use leveret::command::Edit;
use leveret::message::{Table, TableBuf, Value};
use leveret::protocol::amqp091::codec::method::*;
use leveret::topology::{Entity, PermissionDef, VhostDef};

use super::{ClientResult, admin, unless_closed};
use crate::channel::{Addressing, Channel, Mode};
use crate::connection::{ConnectOptions, Connection};
use crate::history::{Message, Subscription};
use crate::sim::Sim;

const QUEUE: &str = "jobs";

pub(super) fn vhost(name: &str) -> Entity {
    Entity::Vhost(VhostDef { name: name.into(), ..VhostDef::default() }.into())
}

fn publish(sim: &Sim, channel: &mut Channel, count: usize) {
    for _ in 0..count {
        let message =
            Message { is_outside_plan: true, persistent: sim.percent(70), ..Default::default() };
        channel.publish(Addressing { key: QUEUE.as_bytes(), ..Default::default() }, message);
    }
}

async fn set_policy(sim: &Sim, vhost: &str, key: &str, value: u64) -> ClientResult {
    let definition = TableBuf::default().with(key, Value::I64(value as i64));
    admin::edit(sim, [Edit::Put(admin::policy(vhost, ".*", definition))]).await
}

pub(super) async fn create_use_and_delete(sim: &Rc<Sim>, name: &str) -> ClientResult {
    sim.history.borrow_mut().vhosts.push(name.into());
    let permission = Entity::Permission(PermissionDef::full(name.into(), "guest".into()).into());
    admin::edit(sim, [vhost(name), permission].map(Edit::Put)).await?;
    let connection =
        Connection::with_options(sim, ConnectOptions { vhost: name, ..ConnectOptions::default() })
            .await?;
    let mut channel = Channel::open(&connection, Mode::Confirms).await?;
    channel
        .call(&QueueDeclare { queue: QUEUE.as_bytes(), durable: true, ..Default::default() })
        .await?;
    publish(sim, &mut channel, 8);
    channel.await_confirms().await?;

    let (mut slow, timeout_ms) =
        (Channel::open(&connection, Mode::Plain).await?, sim.log_uniform(300));
    let options = Subscription { prefetch: 1, timeout_ms: Some(timeout_ms), ..Default::default() };
    slow.consume(QUEUE, options, Table::default()).await?;
    slow.listen(None, |it| !it.unacked.is_empty()).await?;
    set_policy(sim, name, "max-length", 3).await?;
    assert_eq!(channel.count(QUEUE).await?, 3, "a policy has not limited the queue");
    set_policy(sim, name, "consumer-timeout", timeout_ms).await?;
    unless_closed(406, slow.listen(None, |_| false).await)?;
    publish(sim, &mut channel, 5);
    assert!(channel.count(QUEUE).await? >= 8, "a limit has outlived its policy");

    publish(sim, &mut channel, 5);
    admin::edit(sim, [Edit::Delete(vhost(name))]).await?;
    channel.listen(None, |_| false).await
}
