//! What ends by itself: an unused queue, an unbound exchange, a silent connection. Each must end,
//! and not too soon.

use std::collections::BTreeSet;
use std::rc::Rc;

use leveret::message::{Table, TableBuf, Value};
use leveret::protocol::amqp091::codec::method::*;

use super::races::{bind, delete, is_routed};
use super::{ClientResult, queue_exists, unless_closed};
use crate::channel::{Addressing, Channel, Mode};
use crate::connection::{ConnectOptions, Connection};
use crate::history::{Confirm, History, Message, Outcome, Subscription};
use crate::sim::{MS, Sim};

pub(super) async fn leave_unused(sim: &Rc<Sim>, name: &str) -> ClientResult {
    let (mut user, mut watcher) = (Channel::connect(sim).await?, Channel::connect(sim).await?);
    let (expires_ms, mut used) = (sim.log_uniform(600), sim.timestamp());
    let arguments = TableBuf::default().with("x-expires", Value::I64(expires_ms as i64));
    let (queue, durable, arguments) = (name.as_bytes(), sim.percent(50), arguments.as_table());
    user.call(&QueueDeclare { queue, durable, arguments, ..Default::default() }).await?;
    let consuming = async {
        user.call(&bind(name)).await?;
        user.consume(name, Subscription::default(), Table::default()).await
    };
    if let Some(subscription) = unless_closed(404, consuming.await)? {
        sim.sleep(sim.log_uniform(2 * expires_ms * MS)).await;
        assert!(
            queue_exists(&user.connection, name).await?,
            "{name} has expired under its consumer"
        );
        used = sim.timestamp();
        user.cancel(subscription).await?;
    }
    // A publish is no use of a queue.
    while is_routed(sim, &mut watcher, name).await? {
        sim.sleep((expires_ms / 4 + 30) * MS).await;
    }
    assert!(sim.timestamp().ms_since(used) >= expires_ms, "{name} has expired too soon");
    assert!(!queue_exists(&watcher.connection, name).await?, "{name} has only lost its binding");
    Ok(())
}

/// An auto-delete exchange that may deduplicate, and goes with its last binding.
pub(super) async fn unbind_exchange(sim: &Rc<Sim>, name: &str) -> ClientResult {
    let (mut owner, mut other) = (Channel::connect(sim).await?, Channel::connect(sim).await?);
    let (queue, exchange, deduplicates) = (name.as_bytes(), name.as_bytes(), sim.percent(60));
    let arguments = TableBuf::default().with("x-message-deduplication", Value::Bool(deduplicates));
    let (kind, arguments) = (&b"fanout"[..], arguments.as_table());
    owner.call(&super::auto_delete_exchange(exchange, kind, arguments)).await?;
    owner.call(&QueueDeclare { queue, exclusive: true, ..Default::default() }).await?;
    owner.call(&QueueBind { queue, exchange, ..Default::default() }).await?;
    owner
        .consume(name, Subscription { no_ack: true, ..Default::default() }, Table::default())
        .await?;

    let (mut expected, mut seen) = (Vec::new(), Vec::new());
    for dedup_id in (0..sim.log_uniform(12)).map(|_| Some(sim.number(0..=4))).chain([None]) {
        let message = Message { is_outside_plan: true, dedup_id, ..Default::default() };
        let id = other.publish(Addressing { exchange: name, ..Default::default() }, message);
        expected.extend((!deduplicates || !seen.contains(&dedup_id)).then_some(id));
        seen.push(dedup_id);
    }
    other.await_confirms().await?;
    owner.listen(None, |it| it.auto_acked.last().map(|it| &it.message) == expected.last()).await?;
    assert_eq!(owner.auto_acked.iter().map(|it| it.message).collect::<Vec<_>>(), expected);

    match sim.number(0..=2) {
        0 => _ = owner.call(&QueueUnbind { queue, exchange, ..Default::default() }).await?,
        1 => _ = owner.call(&delete(name)).await?,
        _ => owner.connection.close().await?,
    }
    let found =
        other.call(&ExchangeDeclare { exchange, passive: true, ..Default::default() }).await;
    assert!(unless_closed(404, found)?.is_none(), "{name} has outlived its last binding");
    Ok(())
}

/// However a queue ends, its dead letters arrive. Unless the disk fails or the vhost is full, they
/// have done so by the time that whoever ended it is answered.
pub(super) async fn end_with_dead_letters(sim: &Rc<Sim>, name: &str) -> ClientResult {
    let (mut worker, mut watcher) = (Channel::connect(sim).await?, Channel::connect(sim).await?);
    let dlq = format!("{name}-dead");
    watcher
        .call(&QueueDeclare { queue: dlq.as_bytes(), exclusive: true, ..Default::default() })
        .await?;
    let ending = sim.pick(&["delete", "auto-delete", "exclusive", "expires"]);
    let mut arguments = TableBuf::default()
        .with("x-dead-letter-exchange", "")
        .with("x-dead-letter-routing-key", &dlq[..]);
    if ending == "expires" {
        arguments.push("x-expires", Value::I64(sim.log_uniform(600) as i64));
    }
    let declare = QueueDeclare {
        queue: name.as_bytes(),
        durable: sim.percent(50),
        auto_delete: ending == "auto-delete",
        exclusive: ending == "exclusive",
        arguments: arguments.as_table(),
        ..Default::default()
    };
    worker.call(&declare).await?;
    let consuming = async {
        worker.call(&bind(name)).await?;
        worker.consume(name, Subscription::default(), Table::default()).await
    };
    let Some(subscription) = unless_closed(404, consuming.await)? else { return Ok(()) };
    let count = sim.log_uniform(200) as usize;
    for _ in 0..count {
        let padding_bytes = sim.log_uniform(sim.plan.body_bytes_max) as usize;
        let message = Message {
            is_outside_plan: true,
            persistent: sim.percent(80),
            padding_bytes,
            ..Default::default()
        };
        worker.publish(Addressing { key: name.as_bytes(), ..Default::default() }, message);
    }
    worker.listen(None, |it| it.unacked.len() == count).await?;
    worker.settle_all(Outcome::Discard);
    match ending {
        "delete" => _ = worker.call(&delete(name)).await?,
        // A channel that the broker has closed meanwhile has not rejected them.
        "exclusive" => {
            worker.call(&ChannelFlow { active: true }).await?;
            worker.connection.close().await?
        }
        _ => worker.cancel(subscription).await?,
    }
    while ending == "expires" && is_routed(sim, &mut watcher, name).await? {
        sim.sleep(100 * MS).await;
    }
    let may_have_lacked_room =
        |it: &History| it.disk_has_failed || it.has_had_quota || it.has_index_filled_memory;
    let may_be_late = ending == "expires" || may_have_lacked_room(&sim.history.borrow());
    while may_be_late && watcher.count(&dlq).await? < count {
        sim.sleep(100 * MS).await;
    }
    assert_eq!(watcher.count(&dlq).await?, count, "dead letters of {name} after {ending}");
    Ok(())
}

/// An exchange that deduplicates confirms a message only if its queue has one with that id, and
/// takes a refused one when it comes again.
pub(super) async fn fill_through_exchange(sim: &Rc<Sim>, name: &str) -> ClientResult {
    let (mut owner, mut other) = (Channel::connect(sim).await?, Channel::connect(sim).await?);
    let (queue, exchange, limit) = (name.as_bytes(), name.as_bytes(), sim.log_uniform(6) as usize);
    let arguments = TableBuf::default().with("x-message-deduplication", Value::Bool(true));
    let (kind, arguments) = (&b"fanout"[..], arguments.as_table());
    owner.call(&super::auto_delete_exchange(exchange, kind, arguments)).await?;
    let arguments = TableBuf::default()
        .with("x-max-length", Value::I64(limit as i64))
        .with("x-overflow", "reject-publish");
    owner
        .call(&QueueDeclare {
            queue,
            exclusive: true,
            arguments: arguments.as_table(),
            ..Default::default()
        })
        .await?;
    owner.call(&QueueBind { queue, exchange, ..Default::default() }).await?;
    let (mut confirmed, mut doubtful) = (BTreeSet::new(), BTreeSet::new());
    for _ in 0..3 {
        let resignations = sim.history.borrow().resignations;
        let publish = |_| {
            let dedup_id = Some(sim.number(0..=12));
            let message = Message {
                is_outside_plan: true,
                may_be_refused: true,
                dedup_id,
                ..Default::default()
            };
            other.publish(Addressing { exchange: name, ..Default::default() }, message)
        };
        let ids: Vec<_> = (0..sim.log_uniform(20)).map(publish).collect();
        other.await_confirms().await?;
        let options = || Subscription { no_ack: true, ..Default::default() };
        while owner.get(name, options()).await?.is_some() {}
        let messages = &sim.history.borrow().messages;
        let acked = ids.iter().filter(|&&id| messages[id].confirm == Confirm::Ack);
        confirmed.extend(acked.map(|&id| messages[id].dedup_id));
        let mut taken: Vec<_> =
            owner.auto_acked.iter().map(|it| messages[it.message].dedup_id).collect();
        taken.sort_unstable();
        // The exchange's next leader does not know what the last has passed on at its very end.
        if sim.history.borrow().resignations != resignations {
            doubtful.extend(ids.iter().map(|&id| messages[id].dedup_id));
        }
        let is_sure = |id: &&Option<u64>| !doubtful.contains(*id);
        assert!(
            confirmed.iter().filter(is_sure).eq(taken.iter().filter(is_sure))
                && confirmed.iter().all(|it| taken.contains(it)),
            "{name} confirmed {confirmed:?}, and passed {taken:?}"
        );
    }
    Ok(())
}

pub(super) async fn fall_silent(sim: &Rc<Sim>, name: &str) -> ClientResult {
    let connection = Connection::with_options(
        sim,
        ConnectOptions { has_heartbeats: true, ..ConnectOptions::default() },
    )
    .await?;
    let (mut channel, heard) = (Channel::open(&connection, Mode::Plain).await?, sim.timestamp());
    sim.history.borrow_mut().exclusive_queues.push(name.into());
    channel
        .call(&QueueDeclare { queue: name.as_bytes(), exclusive: true, ..Default::default() })
        .await?;
    connection.socket.sends_heartbeats.set(false);
    let outcome = channel.listen(None, |_| false).await;
    if !sim.is_broker_exiting.get() && !connection.socket.has_stalled() {
        assert!(sim.timestamp().ms_since(heard) >= 2000, "two heartbeats were not yet missed");
        assert!(connection.heartbeats_heard.get() > 0, "the broker sent no heartbeat");
    }
    outcome
}
