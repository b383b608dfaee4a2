//! The races between the topology and the traffic, each on queues outside the plan.

use std::future::poll_fn;
use std::pin::pin;
use std::rc::Rc;
use std::task::Poll;

use leveret::command::Edit;
use leveret::message::Table;
use leveret::protocol::amqp091::codec::method::*;

use super::{
    ClientResult, admin, copies, endings, expect_justified_close, lifetimes, queue_exists,
    unless_closed, vhosts,
};
use crate::channel::{Addressing, Channel, Mode};
use crate::connection::{ClientError, Connection};
use crate::history::{Message, Subscription};
use crate::sim::{MS, Sim};

/// The queue names that all race clients use at once. Each is bound to `amq.direct` with its own
/// name as the key.
pub const SHARED_NAMES: [&str; 2] = ["contested-0", "contested-1"];
const REPLY_TO: &str = "amq.rabbitmq.reply-to";

pub async fn race(sim: Rc<Sim>) -> ClientResult {
    for _ in 0..sim.log_uniform(8) {
        let name = format!("race-{}", sim.serial());
        sim.history.borrow_mut().race_queues.push(name.clone());
        let outcome = match sim.number(0..=18) {
            _ if !sim.is_load_on.get() => break,
            0 => publish_during_creation(&sim, &name).await,
            1 => cancel_last_consumer(&sim, &name).await,
            2 => until_stop(&sim, end_with_exclusive_queue(&sim, &name)).await,
            3 => reply_directly(&sim, &name).await,
            4 => lifetimes::leave_unused(&sim, &name).await,
            5 => until_stop(&sim, lifetimes::unbind_exchange(&sim, &name)).await,
            6 => lifetimes::fall_silent(&sim, &name).await,
            7 => vhosts::create_use_and_delete(&sim, &name).await,
            8 | 9 => until_stop(&sim, lifetimes::end_with_dead_letters(&sim, &name)).await,
            10 => until_stop(&sim, lifetimes::fill_through_exchange(&sim, &name)).await,
            11..=13 => endings::publish_during_delete(&sim, &name).await,
            14 => until_stop(&sim, copies::refuse_in_part(&sim, &name)).await,
            _ => race_on_shared_names(&sim).await,
        };
        expect_justified_close(&sim, outcome);
    }
    Ok(())
}

/// Abandons a race when the broker exits. This is for races that rely on an exclusive queue, whose
/// owner a stopping broker may disconnect first.
async fn until_stop(sim: &Sim, race: impl Future<Output = ClientResult>) -> ClientResult {
    let mut race = pin!(race);
    poll_fn(|cx| {
        if sim.is_broker_exiting.get() {
            Poll::Ready(Err(ClientError::ConnectionLost))
        } else {
            race.as_mut().poll(cx)
        }
    })
    .await
}

fn publish(sim: &Sim, channel: &mut Channel, addressing: Addressing) -> usize {
    let persistent = sim.percent(50);
    channel.publish(
        addressing,
        Message { is_outside_plan: true, mandatory: true, persistent, ..Default::default() },
    )
}

/// Whether `amq.direct` has a binding for the key.
pub(super) async fn is_routed(
    sim: &Sim,
    channel: &mut Channel,
    key: &str,
) -> Result<bool, ClientError> {
    let id = publish(
        sim,
        channel,
        Addressing { exchange: "amq.direct", key: key.as_bytes(), ..Default::default() },
    );
    channel.await_confirms().await?;
    Ok(!sim.history.borrow().messages[id].was_returned)
}

pub(super) fn bind(name: &str) -> QueueBind<'_> {
    let name = name.as_bytes();
    QueueBind { queue: name, exchange: b"amq.direct", routing_key: name, ..Default::default() }
}

pub(super) fn delete(name: &str) -> QueueDelete<'_> {
    QueueDelete { queue: name.as_bytes(), ..Default::default() }
}

/// A publish that is not returned is in the queue, however new that is.
async fn publish_during_creation(sim: &Rc<Sim>, name: &str) -> ClientResult {
    let (mut declarer, mut publisher) =
        (Channel::connect(sim).await?, Channel::connect(sim).await?);
    declarer.send(&QueueDeclare { queue: name.as_bytes(), no_wait: true, ..Default::default() });
    declarer.send(&bind(name));
    let mut ids = Vec::new();
    for _ in 0..12 {
        ids.push(publish(
            sim,
            &mut publisher,
            Addressing { key: name.as_bytes(), ..Default::default() },
        ));
        sim.sleep(sim.latency()).await;
    }
    declarer.reply().await?;
    assert!(is_routed(sim, &mut publisher, name).await?, "a binding is missing after bind-ok");
    ids.retain(|&id| !sim.history.borrow().messages[id].was_returned);
    for id in ids {
        let received = declarer.get(name, Subscription::default()).await?;
        assert_eq!(received.map(|it| it.message), Some(id), "a publish overtook its queue");
    }
    declarer.call(&delete(name)).await?;
    assert!(!is_routed(sim, &mut publisher, name).await?, "a binding has outlived its queue");
    Ok(())
}

async fn cancel_last_consumer(sim: &Rc<Sim>, name: &str) -> ClientResult {
    let (mut consumer, mut other) = (Channel::connect(sim).await?, Channel::connect(sim).await?);
    let (queue, durable) = (name.as_bytes(), sim.percent(50));
    consumer
        .call(&QueueDeclare { queue, durable, auto_delete: true, ..Default::default() })
        .await?;
    consumer.call(&bind(name)).await?;
    let options = Subscription { is_exclusive: sim.percent(50), ..Default::default() };
    let is_exclusive = options.is_exclusive;
    let subscription = consumer.consume(name, options, Table::default()).await?;
    if is_exclusive {
        let mut rival = Channel::open(&consumer.connection, Mode::Plain).await?;
        let granted = rival.consume(name, Subscription::default(), Table::default()).await;
        assert_eq!(unless_closed(403, granted)?, None, "{name} has two exclusive consumers");
    }
    for _ in 0..8 {
        let addressing = Addressing { key: queue, ..Default::default() };
        other.publish(addressing, Message { is_outside_plan: true, ..Default::default() });
    }
    consumer.cancel(subscription).await?;
    let (exists, is_routed) =
        (queue_exists(&other.connection, name).await?, is_routed(sim, &mut other, name).await?);
    assert!(
        !exists && !is_routed || !sim.is_load_on.get(),
        "{name} is there after its last cancel-ok"
    );
    Ok(())
}

async fn end_with_exclusive_queue(sim: &Rc<Sim>, name: &str) -> ClientResult {
    let (mut owner, mut other) = (Channel::connect(sim).await?, Channel::connect(sim).await?);
    let (queue, durable) = (name.as_bytes(), sim.percent(50));
    sim.history.borrow_mut().exclusive_queues.push(name.into());
    owner.send(&QueueDeclare {
        queue,
        durable,
        exclusive: true,
        no_wait: true,
        ..Default::default()
    });
    owner.send(&bind(name));
    if sim.percent(50) {
        sim.sleep(sim.latency()).await;
        return Ok(());
    }
    owner.reply().await?;
    assert_eq!(
        unless_closed(405, queue_exists(&other.connection, name).await)?,
        None,
        "{name} is not locked"
    );
    assert!(is_routed(sim, &mut other, name).await?, "a binding is missing after bind-ok");
    owner.connection.close().await?;
    assert!(!queue_exists(&other.connection, name).await?, "{name} is there after close-ok");
    assert!(!is_routed(sim, &mut other, name).await?, "a binding has outlived its queue");
    Ok(())
}

async fn reply_directly(sim: &Rc<Sim>, name: &str) -> ClientResult {
    let (mut requester, mut server) = (Channel::connect(sim).await?, Channel::connect(sim).await?);
    server
        .call(&QueueDeclare { queue: name.as_bytes(), exclusive: true, ..Default::default() })
        .await?;
    let no_ack = || Subscription { no_ack: true, ..Default::default() };
    server.consume(name, no_ack(), Table::default()).await?;
    requester.consume(REPLY_TO, no_ack(), Table::default()).await?;
    let request = Addressing {
        key: name.as_bytes(),
        reply_to: Some(REPLY_TO.as_bytes()),
        ..Default::default()
    };
    publish(sim, &mut requester, request);
    let mut replies = Vec::new();
    while server.auto_acked.is_empty() {
        server.listen(Some(100 * MS), |it| !it.auto_acked.is_empty()).await?;
        requester.call(&ChannelFlow { active: true }).await?;
    }
    let address = server.auto_acked[0].reply_to.clone().expect("a request has an address");
    let reply = Addressing { key: &address, ..Default::default() };
    (0..3).for_each(|_| replies.push(publish(sim, &mut server, reply)));
    while requester.auto_acked.len() < replies.len() {
        requester.listen(Some(100 * MS), |it| it.auto_acked.len() == replies.len()).await?;
        server.call(&ChannelFlow { active: true }).await?;
    }
    assert_eq!(requester.auto_acked.iter().map(|it| it.message).collect::<Vec<_>>(), replies);

    // The next channel of that number must not get the last one's replies.
    let connection = requester.connection.clone();
    requester.close().await?;
    let mut successor = Channel::open(&connection, Mode::Plain).await?;
    successor.consume(REPLY_TO, no_ack(), Table::default()).await?;
    publish(sim, &mut server, reply);
    server.await_confirms().await?;
    successor.listen(Some(10 * MS), |_| false).await?;
    assert!(successor.auto_acked.is_empty(), "a reply reached a later channel");
    Ok(())
}

/// A declare succeeds whatever is happening to its queue. All else may find it gone.
async fn race_on_shared_names(sim: &Rc<Sim>) -> ClientResult {
    let connection = Connection::shared(sim).await?;
    // A change that the disk refuses ends the connection.
    connection.socket.is_well_behaved.update(|it| it && !sim.plan.fills_disk);
    for _ in 0..sim.log_uniform(10) {
        let (mut channel, index) =
            (Channel::open(&connection, Mode::Confirms).await?, sim.index(0..2));
        let name = SHARED_NAMES[index];
        let (queue, durable) = (name.as_bytes(), index == 0);
        channel
            .call(&QueueDeclare { queue, durable, auto_delete: true, ..Default::default() })
            .await?;
        let used = async {
            for _ in 0..sim.log_uniform(4) {
                match sim.number(0..=5) {
                    0 => _ = channel.call(&bind(name)).await?,
                    1 => _ = channel.call(&delete(name)).await?,
                    2 => _ = channel.get(name, Subscription::default()).await?,
                    3 => {
                        _ = publish(
                            sim,
                            &mut channel,
                            Addressing { key: queue, ..Default::default() },
                        )
                    }
                    _ => {
                        _ = channel.consume(name, Subscription::default(), Table::default()).await?
                    }
                }
            }
            channel.await_confirms().await?;
            channel.close().await
        };
        unless_closed(404, used.await)?;
    }
    Ok(())
}

/// Once all is quiet: shards agree, and no queue or binding has outlived what it depended on.
pub async fn inspect(sim: Rc<Sim>) -> ClientResult {
    endings::inspect(&sim).await?;
    let mut views = Vec::new();
    for shard in [0, sim.index(0..sim.shards.get()), sim.shards.get() - 1] {
        let connection = Connection::to_shard(&sim, shard).await?;
        let (mut channel, mut view) =
            (Channel::open(&connection, Mode::Confirms).await?, Vec::new());
        let exclusive_queues = sim.history.borrow().exclusive_queues.clone();
        for name in exclusive_queues.iter().map(String::as_str).chain(SHARED_NAMES) {
            let (exists, is_routed) = (
                queue_exists(&connection, name).await?,
                is_routed(&sim, &mut channel, name).await?,
            );
            assert!(!exists || SHARED_NAMES.contains(&name), "{name} has outlived its connection");
            assert!(exists || !is_routed, "a binding has outlived {name}");
            view.push((exists, is_routed));
        }
        views.push(view);
    }
    assert!(views.iter().all(|view| *view == views[0]), "the shards disagree: {views:?}");
    Ok(())
}

/// Deletes what races have left.
pub async fn clean_up(sim: Rc<Sim>) -> ClientResult {
    let vhosts = sim.history.borrow().vhosts.clone();
    admin::edit(&sim, vhosts.iter().map(|name| Edit::Delete(vhosts::vhost(name)))).await?;
    let (mut channel, names) =
        (Channel::connect(&sim).await?, sim.history.borrow().race_queues.clone());
    for name in names.iter().map(String::as_str).chain(SHARED_NAMES) {
        channel.call(&delete(name)).await?;
    }
    channel.close().await
}
