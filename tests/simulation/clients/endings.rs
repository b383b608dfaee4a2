//! Publishes that race with the delete of a durable queue that has dead letters.

use std::rc::Rc;

use leveret::message::{Table, TableBuf};
use leveret::protocol::amqp091::codec::method::*;

use super::races::delete;
use super::{ClientResult, publish_outside_plan, queue_exists};
use crate::channel::Channel;
use crate::history::{Confirm, EndingQueue, Outcome, Subscription};
use crate::sim::{MS, Sim};

fn dead_letter_queue(name: &str) -> String {
    format!("{name}-dead")
}

/// Notes what is confirmed while the queue ends, for [`inspect`] to judge after any crash. Once the
/// end has begun, a confirm shows that the queue has left routing, so the next publish is returned.
pub(super) async fn publish_during_delete(sim: &Rc<Sim>, name: &str) -> ClientResult {
    let (mut worker, mut other) = (Channel::connect(sim).await?, Channel::connect(sim).await?);
    let dlq = dead_letter_queue(name);
    sim.history.borrow_mut().race_queues.push(dlq.clone());
    let arguments = TableBuf::default()
        .with("x-dead-letter-exchange", "")
        .with("x-dead-letter-routing-key", &dlq[..]);
    for (queue, arguments) in [(&dlq[..], Table::default()), (name, arguments.as_table())] {
        let queue = queue.as_bytes();
        worker
            .call(&QueueDeclare { queue, durable: true, arguments, ..Default::default() })
            .await?;
    }
    let subscription = worker.consume(name, Subscription::default(), Table::default()).await?;
    let rejected = sim.log_uniform(100) as usize;
    (0..rejected).for_each(|_| _ = publish_outside_plan(sim, &mut worker, name));
    worker.await_confirms().await?;
    worker.listen(None, |it| it.unacked.len() == rejected).await?;
    worker.cancel(subscription).await?;
    worker.settle_all(Outcome::Discard);
    sim.history
        .borrow_mut()
        .ending_queues
        .insert(name.into(), EndingQueue { rejected, confirmed: 0 });

    let awaits_end = sim.percent(50);
    if awaits_end {
        other.consume(name, Subscription::default(), Table::default()).await?;
    }
    let resignations = sim.history.borrow().resignations;
    worker.send(&delete(name));
    other.listen(Some(10_000 * MS), |it| !it.has_consumers()).await?;
    // A consumer timeout may have closed the worker's channel before its delete.
    let has_reply = other.has_consumers() && worker.reply().await.map(|_| true)?;
    other.listen(None, |it| !it.has_consumers()).await?;
    for round in 0..20 {
        let id = publish_outside_plan(sim, &mut other, name);
        // A new leader cannot tell what became of a publish that an ending queue was holding.
        sim.history.borrow_mut().messages[id].may_be_refused |= sim.plan.has_failovers();
        other.await_confirms().await?;
        let history = &mut *sim.history.borrow_mut();
        let has_one_leader = history.resignations == resignations;
        if history.messages[id].confirm == Confirm::Nack && !has_one_leader {
            continue;
        }
        if history.messages[id].was_returned {
            break;
        }
        assert_eq!(history.messages[id].confirm, Confirm::Ack, "{name} has refused a publish");
        assert!(
            !awaits_end || round == 0 || !has_one_leader,
            "{name} goes on swallowing publishes after its end"
        );
        history.ending_queues.get_mut(name).expect("it was just noted").confirmed += 1;
    }
    if !has_reply {
        worker.reply().await?;
    }
    Ok(())
}

/// A queue that a crash has kept has all that was confirmed. One that is gone has left all its
/// dead letters. On a full disk the end waits for neither.
pub(super) async fn inspect(sim: &Rc<Sim>) -> ClientResult {
    let mut channel = Channel::connect(sim).await?;
    let queues = sim.history.borrow().ending_queues.clone();
    for (name, EndingQueue { rejected, confirmed }) in queues {
        if sim.history.borrow().disk_has_failed {
            break;
        }
        if queue_exists(&channel.connection, &name).await? {
            let count = channel.count(&name).await?;
            assert!(count >= confirmed, "{name} is back with {count} of {confirmed} confirmed");
            continue;
        }
        while channel.count(&dead_letter_queue(&name)).await? < rejected {
            sim.sleep(100 * MS).await;
        }
    }
    Ok(())
}
