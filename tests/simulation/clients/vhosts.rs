//! A vhost's short life, in which policies must take effect by the time they are confirmed.

use std::rc::Rc;

use leveret::command::Edit;
use leveret::message::{Table, TableBuf, Value};
use leveret::protocol::amqp091::codec::method::*;
use leveret::topology::{Entity, PermissionDef, VhostDef};

use super::{Done, admin, unless};
use crate::channel::{Addressing, Channel, Mode};
use crate::history::{Message, Subscription};
use crate::link::{Link, Terms};
use crate::sim::Sim;

const QUEUE: &str = "jobs";

pub(super) fn vhost(name: &str) -> Entity {
    Entity::Vhost(VhostDef { name: name.into(), ..VhostDef::default() }.into())
}

fn publish(sim: &Sim, channel: &mut Channel, count: usize) {
    for _ in 0..count {
        let message = Message { is_stray: true, persistent: sim.percent(70), ..Default::default() };
        channel.publish(Addressing { key: QUEUE.as_bytes(), ..Default::default() }, message);
    }
}

async fn set_policy(sim: &Sim, vhost: &str, key: &str, value: u64) -> Done {
    let definition = TableBuf::default().with(key, Value::I64(value as i64));
    admin::edit(sim, [Edit::Put(admin::policy(vhost, ".*", definition))]).await
}

pub(super) async fn stay(sim: &Rc<Sim>, name: &str) -> Done {
    sim.history.borrow_mut().vhosts.push(name.into());
    let permission = Entity::Permission(PermissionDef::full(name.into(), "guest".into()).into());
    admin::edit(sim, [vhost(name), permission].map(Edit::Put)).await?;
    let link = Link::with(sim, Terms { vhost: name, ..Terms::default() }).await?;
    let mut channel = Channel::open(&link, Mode::Confirms).await?;
    channel
        .call(&QueueDeclare { queue: QUEUE.as_bytes(), durable: true, ..Default::default() })
        .await?;
    publish(sim, &mut channel, 8);
    channel.await_confirms().await?;

    let (mut slow, timeout_ms) = (Channel::open(&link, Mode::Plain).await?, sim.scale(300));
    let terms = Subscription { prefetch: 1, timeout_ms: Some(timeout_ms), ..Default::default() };
    slow.consume(QUEUE, terms, Table::default()).await?;
    slow.listen(None, |it| !it.held.is_empty()).await?;
    set_policy(sim, name, "max-length", 3).await?;
    assert_eq!(channel.count(QUEUE).await?, 3, "a policy has not limited the queue");
    set_policy(sim, name, "consumer-timeout", timeout_ms).await?;
    unless(406, slow.listen(None, |_| false).await)?;
    publish(sim, &mut channel, 5);
    assert!(channel.count(QUEUE).await? >= 8, "a limit has outlived its policy");

    publish(sim, &mut channel, 5);
    admin::edit(sim, [Edit::Delete(vhost(name))]).await?;
    channel.listen(None, |_| false).await
}
