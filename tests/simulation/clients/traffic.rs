//! Publishers and consumers that share the plan's queues, and behave as badly as real ones.

use std::rc::Rc;

use leveret::message::{ArrayBuf, TableBuf, Value};
use leveret::protocol::amqp091::codec::method::*;

use super::{ClientResult, expect_justified_close, unless_closed};
use crate::channel::{Addressing, Channel, Mode};
use crate::connection::Connection;
use crate::history::{Message, Outcome, Purge, Subscription};
use crate::plan::{DELAYED_EXCHANGE, KEYS, Kind, Role, headers_of, route};
use crate::sim::{MS, SECOND, Sim};

const FILTER_VALUES: [&str; 2] = ["red", "blue"];

/// Runs `session` several times in a row, often with the same channel number.
pub async fn repeat_sessions(
    sim: Rc<Sim>,
    session: impl AsyncFn(&Rc<Sim>, &Rc<Connection>) -> ClientResult,
) -> ClientResult {
    let mut connection = Connection::shared(&sim).await?;
    for _ in 0..sim.log_uniform(6) {
        let outcome = session(&sim, &connection).await;
        let is_lost = outcome.is_err();
        expect_justified_close(&sim, outcome);
        if !sim.is_load_on.get() {
            break;
        }
        if is_lost || sim.percent(20) {
            connection = Connection::shared(&sim).await?;
        }
    }
    Ok(())
}

/// Ends a channel in one of the ways that there are.
async fn end_channel(sim: &Sim, mut channel: Channel) -> ClientResult {
    match sim.number(0..=5) {
        0 => Ok(()),
        1 => unless_closed(404, channel.count("missing").await).map(drop),
        _ => channel.close().await,
    }
}

pub async fn publish(sim: &Rc<Sim>, connection: &Rc<Connection>) -> ClientResult {
    let mode = sim.pick(&[
        Mode::Confirms,
        Mode::Confirms,
        Mode::Confirms,
        Mode::Transactions,
        Mode::Plain,
    ]);
    let mut channel = Channel::open(connection, mode).await?;
    let persistent_percent = sim.pick(&[0, 50, 90, 100, 100]);
    for _ in 0..sim.log_uniform(12) {
        for _ in 0..sim.log_uniform(4) {
            publish_batch(sim, &mut channel, sim.percent(persistent_percent));
        }
        match mode {
            Mode::Transactions if sim.percent(20) => channel.roll_back().await?,
            Mode::Transactions => channel.commit().await?,
            Mode::Confirms if sim.percent(50) => channel.await_confirms().await?,
            _ => {}
        }
        if !sim.is_load_on.get() {
            break;
        }
        channel.listen(Some(sim.log_uniform(100 * MS)), |_| false).await?;
    }
    if sim.percent(70) {
        channel.await_confirms().await?;
    }
    end_channel(sim, channel).await
}

/// Publishes messages that differ only in their bodies, and so travel as one batch.
fn publish_batch(sim: &Sim, channel: &mut Channel, persistent: bool) {
    let plan = &sim.plan;
    let mut message = Message {
        persistent,
        priority: if sim.percent(30) { sim.number(0..=9) as u8 } else { 0 },
        ttl_ms: sim.percent(5).then(|| sim.log_uniform(500) - 1),
        ..Message::default()
    };
    let (mut addressing, mut headers) = (Addressing::default(), TableBuf::default());
    if sim.percent(30) {
        let queue = sim.pick(&plan.queues_where(|it| it.role == Role::Shared));
        (addressing.key, message.queues) = (plan.queues[queue].name.as_bytes(), [queue].into());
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
        (addressing.exchange, addressing.key) =
            (&plan.exchanges[exchange].name, keys[0].as_bytes());
        message.queues =
            route(&plan.exchanges, &plan.queues, exchange, &keys[..=usize::from(has_copy)]);
        message.delay_ms = (addressing.exchange == DELAYED_EXCHANGE).then(|| sim.log_uniform(1200));
        message.mandatory = sim.percent(30);
    }
    let has_dedup_id =
        message.queues.iter().any(|&it| plan.queues[it].deduplicates) && sim.percent(60);
    let is_streamed = message.queues.iter().any(|&it| plan.queues[it].kind == Kind::Stream);
    for _ in 0..sim.log_uniform(24) {
        message.filter_value = (is_streamed && sim.percent(60)).then(|| sim.pick(&FILTER_VALUES));
        // Duplicates are all persistent or all transient, so that it does not matter which one is
        // kept.
        let dedup_id = has_dedup_id.then(|| 2 * sim.number(0..=40) + u64::from(persistent));
        let padding_bytes = sim.log_uniform(plan.body_bytes_max) as usize;
        let addressing = Addressing { headers: headers.as_table(), ..addressing };
        channel.publish(addressing, Message { dedup_id, padding_bytes, ..message.clone() });
    }
}

pub async fn consume(sim: &Rc<Sim>, connection: &Rc<Connection>) -> ClientResult {
    let plan = &sim.plan;
    let mode = if sim.percent(25) { Mode::Transactions } else { Mode::Plain };
    let mut channel = Channel::open(connection, mode).await?;
    let draw_prefetch = || sim.log_uniform(50) as u16;
    let common_prefetch = sim.percent(25).then(draw_prefetch);
    if let Some(each) = common_prefetch {
        channel.share_prefetch(each, sim.log_uniform(30) as u16).await?;
    }
    let mut subscriptions = Vec::new();
    for _ in 0..sim.log_uniform(3) {
        let queue = sim.pick(&plan.queues_where(|it| it.role != Role::Private));
        let (spec, mut arguments) = (&plan.queues[queue], TableBuf::default());
        let is_stream = spec.kind == Kind::Stream;
        let mut options = Subscription {
            queue: Some(queue),
            no_ack: spec.is_lossy && sim.percent(40),
            prefetch: common_prefetch
                .or((is_stream || sim.percent(60)).then(draw_prefetch))
                .unwrap_or(0),
            ..Subscription::default()
        };
        if is_stream {
            arguments = draw_stream_arguments(sim, &mut options);
        } else if !spec.single_active {
            arguments.push("x-priority", Value::I64(sim.pick(&[0, 0, 1])));
        }
        subscriptions
            .push((channel.consume(&spec.name, options, arguments.as_table()).await?, spec));
    }

    // Some deliveries stay unacked for long, which leaves old messages scattered through the files.
    let kept_one_in = sim.pick(&[0, 0, 5, 12]);
    let is_relay = mode == Mode::Transactions && sim.percent(70);
    for _ in 0..sim.log_uniform(60) {
        if !sim.is_load_on.get() {
            break;
        }
        let before = channel.unacked.len();
        channel
            .listen(Some(sim.log_uniform(300 * MS)), |it| it.unacked.len() > before + 20)
            .await?;
        settle_some(sim, &mut channel, kept_one_in);
        if is_relay && sim.percent(60) {
            publish_batch(sim, &mut channel, true);
        }
        match sim.number(0..=19) {
            0 => sim.sleep(sim.log_uniform(2 * SECOND)).await,
            1 | 2 => poll_or_purge(sim, &mut channel).await?,
            3 if mode == Mode::Transactions => channel.roll_back().await?,
            _ if mode == Mode::Transactions => channel.commit().await?,
            3..10 => _ = channel.call(&ChannelFlow { active: true }).await?,
            _ => {}
        }
    }

    // Once faults have stopped, a consumer that acknowledges gets all that there is.
    if sim.is_fault_free.get() && sim.percent(50) {
        for &(subscription, spec) in &subscriptions {
            let is_open = spec.kind != Kind::Stream && !spec.single_active;
            while is_open
                && channel.is_consuming(subscription)
                && channel.count(&spec.name).await? > 0
            {
                channel.listen(Some(20 * MS), |it| !it.unacked.is_empty()).await?;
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
    end_channel(sim, channel).await
}

/// Where a stream's reader begins, and what it wants.
fn draw_stream_arguments(sim: &Sim, options: &mut Subscription) -> TableBuf {
    let number = Value::I64(sim.log_uniform(200) as i64);
    let offset = sim.pick(&["first".into(), "last".into(), "next".into(), "1s".into(), number]);
    options.offset = if offset == "first".into() { Some(0) } else { offset.as_integer() };
    options.filter = sim.percent(50).then(|| (sim.pick(&FILTER_VALUES), sim.percent(50)));
    let mut arguments = TableBuf::default().with("x-stream-offset", offset);
    if let Some((value, unfiltered)) = options.filter {
        arguments.push("x-stream-filter", value);
        arguments.push("x-stream-match-unfiltered", Value::Bool(unfiltered));
    }
    arguments
}

fn settle_some(sim: &Sim, channel: &mut Channel, kept_one_in: u64) {
    use Outcome::{Ack, Discard, Requeue};
    let outcome = || sim.pick(&[Ack, Ack, Ack, Ack, Ack, Requeue, Discard]);
    if kept_one_in > 0 {
        for index in (0..channel.unacked.len()).rev() {
            if !channel.unacked[index].tag.is_multiple_of(kept_one_in) {
                channel.settle(index, false, outcome());
            }
        }
        return;
    }
    while !channel.unacked.is_empty() && sim.percent(85) {
        channel.settle(sim.index(0..channel.unacked.len()), sim.percent(40), outcome());
    }
}

async fn poll_or_purge(sim: &Sim, channel: &mut Channel) -> ClientResult {
    let queue = sim.index(0..sim.plan.queues.len());
    let spec = &sim.plan.queues[queue];
    let has_get = spec.kind == Kind::Classic || spec.kind == Kind::Quorum && !spec.single_active;
    if spec.is_lossy && sim.percent(30) {
        purge(sim, channel, queue, &QueuePurge { queue: spec.name.as_bytes(), no_wait: false }, [])
            .await?;
    } else if spec.role != Role::Private && has_get {
        let no_ack = spec.is_lossy && sim.percent(50);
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
) -> Result<usize, crate::connection::ClientError> {
    let purge = Purge {
        queue,
        asked: sim.timestamp(),
        answered_tick: None,
        removed: removed.into_iter().collect(),
        unacked: channel.unacked.iter().map(|it| it.message).collect(),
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
