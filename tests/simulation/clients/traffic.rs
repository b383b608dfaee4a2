//! Publishers and consumers that share the plan's queues, and behave as badly as real ones.

use std::rc::Rc;

use leveret::message::{ArrayBuf, TableBuf, Value};
use leveret::protocol::amqp091::codec::method::*;

use super::{Done, excuse, unless};
use crate::channel::{Addressing, Channel, Mode};
use crate::history::{Message, Outcome, Purge, Subscription};
use crate::link::Link;
use crate::plan::{DELAYED_EXCHANGE, KEYS, Kind, Role, headers_of};
use crate::sim::{MS, SECOND, Sim};

const FILTER_VALUES: [&str; 2] = ["red", "blue"];

/// Has sessions, one after another and often under one channel number.
pub async fn attend(sim: Rc<Sim>, session: impl AsyncFn(&Rc<Sim>, &Rc<Link>) -> Done) -> Done {
    let mut link = Link::shared(&sim).await?;
    for _ in 0..sim.scale(6) {
        let outcome = session(&sim, &link).await;
        let is_lost = outcome.is_err();
        excuse(outcome);
        if !sim.is_busy.get() {
            break;
        }
        if is_lost || sim.percent(20) {
            link = Link::shared(&sim).await?;
        }
    }
    Ok(())
}

/// Ends a channel in one of the ways that there are.
async fn leave(sim: &Sim, mut channel: Channel) -> Done {
    match sim.number(0..=5) {
        0 => Ok(()),
        1 => unless(404, channel.count("missing").await).map(drop),
        _ => channel.close().await,
    }
}

pub async fn publish(sim: &Rc<Sim>, link: &Rc<Link>) -> Done {
    let mode = sim.pick(&[
        Mode::Confirms,
        Mode::Confirms,
        Mode::Confirms,
        Mode::Transactions,
        Mode::Plain,
    ]);
    let mut channel = Channel::open(link, mode).await?;
    let persistent_percent = sim.pick(&[0, 50, 90, 100, 100]);
    for _ in 0..sim.scale(12) {
        for _ in 0..sim.scale(4) {
            publish_alike(sim, &mut channel, sim.percent(persistent_percent));
        }
        match mode {
            Mode::Transactions if sim.percent(20) => channel.roll_back().await?,
            Mode::Transactions => channel.commit().await?,
            Mode::Confirms if sim.percent(50) => channel.await_confirms().await?,
            _ => {}
        }
        if !sim.is_busy.get() {
            break;
        }
        channel.listen(Some(sim.scale(100 * MS)), |_| false).await?;
    }
    if sim.percent(70) {
        channel.await_confirms().await?;
    }
    leave(sim, channel).await
}

/// Publishes messages that differ only in their bodies, and so travel as a run.
fn publish_alike(sim: &Sim, channel: &mut Channel, persistent: bool) {
    let plan = &sim.plan;
    let mut message = Message {
        persistent,
        priority: if sim.percent(30) { sim.number(0..=9) as u8 } else { 0 },
        ttl_ms: sim.percent(5).then(|| sim.scale(500) - 1),
        ..Message::default()
    };
    let (mut envelope, mut headers) = (Addressing::default(), TableBuf::default());
    if sim.percent(30) {
        let queue = sim.pick(&plan.queues_where(|it| it.role == Role::Shared));
        (envelope.key, message.queues) = (plan.queues[queue].name.as_bytes(), [queue].into());
    } else {
        let public = plan.exchanges.iter().take_while(|it| !it.is_internal).count();
        let (exchange, keys) = (sim.index(0..public), [sim.pick(&KEYS), sim.pick(&KEYS)]);
        if plan.exchanges.iter().any(|it| it.kind == "headers") {
            headers = headers_of(keys[0]);
        }
        let has_copy = sim.percent(20);
        if has_copy {
            let mut copies = ArrayBuf::default();
            copies.push(keys[1]);
            headers.push(sim.pick(&["CC", "BCC"]), Value::Array(copies.as_array()));
        }
        (envelope.exchange, envelope.key) = (&plan.exchanges[exchange].name, keys[0].as_bytes());
        message.queues = plan.route(exchange, &keys[..=usize::from(has_copy)]);
        message.delay_ms = (envelope.exchange == DELAYED_EXCHANGE).then(|| sim.scale(1200));
        message.mandatory = sim.percent(30);
    }
    let has_identity =
        message.queues.iter().any(|&it| plan.queues[it].deduplicates) && sim.percent(60);
    let is_streamed = message.queues.iter().any(|&it| plan.queues[it].kind == Kind::Stream);
    for _ in 0..sim.scale(24) {
        message.filter_value = (is_streamed && sim.percent(60)).then(|| sim.pick(&FILTER_VALUES));
        // Twins are alike in what they survive, so that it does not matter which one is kept.
        let identity = has_identity.then(|| 2 * sim.number(0..=40) + u64::from(persistent));
        let padding_bytes = sim.scale(plan.body_bytes_max) as usize;
        let envelope = Addressing { headers: headers.as_table(), ..envelope };
        channel.publish(envelope, Message { identity, padding_bytes, ..message.clone() });
    }
}

pub async fn consume(sim: &Rc<Sim>, link: &Rc<Link>) -> Done {
    let plan = &sim.plan;
    let mode = if sim.percent(25) { Mode::Transactions } else { Mode::Plain };
    let mut channel = Channel::open(link, mode).await?;
    let draw_prefetch = || sim.scale(50) as u16;
    let common_prefetch = sim.percent(25).then(draw_prefetch);
    if let Some(each) = common_prefetch {
        channel.share_prefetch(each, sim.scale(30) as u16).await?;
    }
    let mut subscriptions = Vec::new();
    for _ in 0..sim.scale(3) {
        let queue = sim.pick(&plan.queues_where(|it| it.role != Role::Private));
        let (spec, mut arguments) = (&plan.queues[queue], TableBuf::default());
        let is_stream = spec.kind == Kind::Stream;
        let mut terms = Subscription {
            queue: Some(queue),
            no_ack: spec.is_leaky && sim.percent(40),
            prefetch: common_prefetch
                .or((is_stream || sim.percent(60)).then(draw_prefetch))
                .unwrap_or(0),
            ..Subscription::default()
        };
        if is_stream {
            arguments = draw_reading(sim, &mut terms);
        } else if !spec.single_active {
            arguments.push("x-priority", Value::I64(sim.pick(&[0, 0, 1])));
        }
        subscriptions.push((channel.consume(&spec.name, terms, arguments.as_table()).await?, spec));
    }

    // Some deliveries are held for long, which leaves old messages scattered through the files.
    let kept_one_in = sim.pick(&[0, 0, 5, 12]);
    let is_relay = mode == Mode::Transactions && sim.percent(70);
    for _ in 0..sim.scale(60) {
        if !sim.is_busy.get() {
            break;
        }
        let before = channel.held.len();
        channel.listen(Some(sim.scale(300 * MS)), |it| it.held.len() > before + 20).await?;
        settle_some(sim, &mut channel, kept_one_in);
        if is_relay && sim.percent(60) {
            publish_alike(sim, &mut channel, true);
        }
        match sim.number(0..=19) {
            0 => sim.sleep(sim.scale(2 * SECOND)).await,
            1 | 2 => poll_or_purge(sim, &mut channel).await?,
            3 if mode == Mode::Transactions => channel.roll_back().await?,
            _ if mode == Mode::Transactions => channel.commit().await?,
            3..10 => _ = channel.call(&ChannelFlow { active: true }).await?,
            _ => {}
        }
    }

    // Once faults have stopped, a consumer that acknowledges gets all that there is.
    if sim.is_calm.get() && sim.percent(50) {
        for (_, spec) in &subscriptions {
            let is_open = spec.kind != Kind::Stream && !spec.single_active;
            while is_open && channel.count(&spec.name).await? > 0 {
                channel.listen(Some(20 * MS), |it| !it.held.is_empty()).await?;
                channel.settle_all(Outcome::Ack);
                if mode == Mode::Transactions {
                    channel.commit().await?;
                }
            }
        }
    }
    for (subscription, _) in subscriptions {
        if sim.percent(60) {
            channel.cancel(subscription).await?;
        }
    }
    leave(sim, channel).await
}

/// Where a stream's reader begins, and what it wants.
fn draw_reading(sim: &Sim, terms: &mut Subscription) -> TableBuf {
    let number = Value::I64(sim.scale(200) as i64);
    let offset = sim.pick(&["first".into(), "last".into(), "next".into(), "1s".into(), number]);
    terms.offset = if offset == "first".into() { Some(0) } else { offset.as_integer() };
    terms.filter = sim.percent(50).then(|| (sim.pick(&FILTER_VALUES), sim.percent(50)));
    let mut arguments = TableBuf::default().with("x-stream-offset", offset);
    if let Some((value, unfiltered)) = terms.filter {
        arguments.push("x-stream-filter", value);
        arguments.push("x-stream-match-unfiltered", Value::Bool(unfiltered));
    }
    arguments
}

fn settle_some(sim: &Sim, channel: &mut Channel, kept_one_in: u64) {
    use Outcome::{Ack, Discard, Requeue};
    let outcome = || sim.pick(&[Ack, Ack, Ack, Ack, Ack, Requeue, Discard]);
    if kept_one_in > 0 {
        for index in (0..channel.held.len()).rev() {
            if !channel.held[index].tag.is_multiple_of(kept_one_in) {
                channel.settle(index, false, outcome());
            }
        }
        return;
    }
    while !channel.held.is_empty() && sim.percent(85) {
        channel.settle(sim.index(0..channel.held.len()), sim.percent(40), outcome());
    }
}

async fn poll_or_purge(sim: &Sim, channel: &mut Channel) -> Done {
    let queue = sim.index(0..sim.plan.queues.len());
    let spec = &sim.plan.queues[queue];
    let has_get = spec.kind == Kind::Classic || spec.kind == Kind::Quorum && !spec.single_active;
    if spec.is_leaky && sim.percent(30) {
        purge(sim, channel, queue, &QueuePurge { queue: spec.name.as_bytes(), no_wait: false }, [])
            .await?;
    } else if spec.role != Role::Private && has_get {
        let no_ack = spec.is_leaky && sim.percent(50);
        channel
            .get(&spec.name, Subscription { queue: Some(queue), no_ack, ..Default::default() })
            .await?;
    }
    Ok(())
}

/// Purges or deletes a queue that has at least the messages `removed`. Returns the broker's count.
pub async fn purge(
    sim: &Sim,
    channel: &mut Channel,
    queue: usize,
    method: &(impl Encode + std::fmt::Debug),
    removed: impl IntoIterator<Item = usize>,
) -> Result<usize, crate::link::Ended> {
    let purge = Purge {
        queue,
        asked: sim.moment(),
        answered_tick: None,
        removed: removed.into_iter().collect(),
        held: channel.held.iter().map(|it| it.message).collect(),
    };
    let index = sim.history.borrow().purges.len();
    sim.history.borrow_mut().purges.push(purge);
    let reply = channel.call(method).await?;
    sim.history.borrow_mut().purges[index].answered_tick = Some(sim.serial());
    match reply.method() {
        Method::QueuePurgeOk(QueuePurgeOk { message_count })
        | Method::QueueDeleteOk(QueueDeleteOk { message_count }) => Ok(message_count as usize),
        other => panic!("{method:?} was answered with {other:?}"),
    }
}
