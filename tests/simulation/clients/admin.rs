//! What the admin thread does, by the commands that it sends: policies, browsing and redriving.

use std::rc::Rc;
use std::sync::{Arc, mpsc};

use leveret::command::{
    AdminRequest, Edit, MessageState, PageRequest, RedriveCommand, RedriveProgress, RedriveRequest,
    RedriveState, Responder, ToCatalog,
};
use leveret::message::TableBuf;
use leveret::topology::{ApplyTo, Entity, Pattern, PolicyDef, VhostDef};

use super::ClientResult;
use crate::connection::ClientError;
use crate::history::id_of;
use crate::sim::{BrokerEvent, Event, MS, Sim};

/// A broker that ends drops the responder.
async fn ask<T: Send + 'static>(
    sim: &Sim,
    event: impl FnOnce(Responder<T>) -> BrokerEvent,
) -> Result<T, ClientError> {
    let (sender, receiver) = mpsc::channel();
    sim.soon(Event::Broker(event(Responder(Arc::new(move |answer| _ = sender.send(answer))))));
    let mut pause = 100;
    loop {
        sim.sleep(pause).await;
        match receiver.try_recv() {
            Err(mpsc::TryRecvError::Empty) => pause = (2 * pause).min(100 * MS),
            answer => return answer.map_err(|_| ClientError::ConnectionLost),
        }
    }
}

pub async fn edit(sim: &Sim, edits: impl IntoIterator<Item = Edit>) -> ClientResult {
    let edits = edits.into_iter().collect();
    let outcome =
        ask(sim, |responder| BrokerEvent::ToCatalog(vec![ToCatalog::Edit(edits, responder)]))
            .await?;
    outcome.map_err(|refusal| {
        assert!(refusal.index.is_none() && sim.history.borrow().disk_has_failed, "{refusal:?}");
        ClientError::ConnectionLost
    })
}

pub fn policy(vhost: &str, pattern: &str, definition: TableBuf) -> Entity {
    let def = PolicyDef {
        vhost: vhost.into(),
        name: "policy".into(),
        is_operator: false,
        pattern: Pattern::new(pattern).expect("a sound pattern"),
        apply_to: ApplyTo::Queues,
        priority: 0,
        definition,
    };
    Entity::Policy(def.into())
}

/// Gives a queue its limits and lifts them again, under load.
pub async fn toggle_policy(sim: Rc<Sim>, queue: usize) -> ClientResult {
    let spec = &sim.plan.queues[queue];
    let policy = policy("/", &format!("{}$", spec.name), spec.declaration(&sim.plan.queues).policy);
    for round in 0..sim.log_uniform(12) {
        if !sim.is_load_on.get() {
            break;
        }
        let change = if round % 2 == 0 { Edit::Put } else { Edit::Delete };
        let has_policy =
            sim.history.borrow().policy_periods.last().is_some_and(|it| it.end == u64::MAX);
        if !has_policy {
            sim.history.borrow_mut().policy_periods.push(sim.serial()..u64::MAX);
        }
        edit(&sim, [change(policy.clone())]).await?;
        if round % 2 == 1 {
            sim.history.borrow_mut().policy_periods.last_mut().expect("it has begun").end =
                sim.serial();
        }
        sim.sleep(sim.log_uniform(400 * MS)).await;
    }
    Ok(())
}

/// Gives the vhost of the plan a `max-stored-bytes`, or none.
pub async fn set_quota(sim: Rc<Sim>, max_stored_bytes: Option<u64>) -> ClientResult {
    sim.history.borrow_mut().has_had_quota = true;
    let def = VhostDef { name: "/".into(), max_stored_bytes, ..VhostDef::default() };
    edit(&sim, [Edit::Put(Entity::Vhost(def.into()))]).await
}

/// Sets, raises, lowers and clears that quota, under load.
pub async fn vary_quota(sim: Rc<Sim>) -> ClientResult {
    while sim.is_load_on.get() {
        let bytes = sim.percent(80).then(|| sim.log_uniform(1 << 22) - 1);
        set_quota(sim.clone(), bytes).await?;
        sim.sleep(sim.log_uniform(400 * MS)).await;
    }
    Ok(())
}

/// The ids of a page of a queue's ready messages, and whether each has been delivered before.
pub async fn browse(
    sim: &Sim,
    queue: &str,
    offset: usize,
    count: usize,
) -> Result<Vec<(usize, bool)>, ClientError> {
    let request = PageRequest {
        state: Some(MessageState::Ready),
        offset: offset as u64,
        count,
        bytes_max: usize::MAX,
    };
    let page = ask(sim, |responder| {
        BrokerEvent::AdminRequest(
            queue.into(),
            Box::new(move |id| AdminRequest::Browse(id, request, responder)),
        )
    });
    let items = page.await?.items;
    let messages =
        items.iter().flat_map(|item| item.batch.messages().map(|it| (it, item.redelivered)));
    Ok(messages.map(|(it, redelivered)| (id_of(it.body()), redelivered)).collect())
}

async fn command_redrive(
    sim: &Sim,
    queue: &str,
    command: RedriveCommand,
) -> Result<RedriveProgress, ClientError> {
    let progress = ask(sim, |responder| {
        BrokerEvent::AdminRequest(
            queue.into(),
            Box::new(|id| AdminRequest::Redrive(id, command, responder)),
        )
    });
    Ok(progress.await?.expect("each redrive begins after the last has ended"))
}

/// Sends a queue's dead letters back to it, while consumers take them from both.
pub async fn redrive(sim: Rc<Sim>, queue: usize) -> ClientResult {
    let dlq = &sim.plan.queues[sim.plan.queues[queue].dlqs[0]].name;
    for _ in 0..sim.log_uniform(8) {
        sim.sleep(sim.log_uniform(500 * MS)).await;
        if !sim.is_load_on.get() {
            break;
        }
        let (count, dry_run) = (sim.percent(30).then(|| sim.log_uniform(30)), sim.percent(10));
        let reason = sim.percent(30).then(|| sim.pick(&["rejected", "expired", "maxlen"]).into());
        let request = RedriveRequest { count, dry_run, reason, ..Default::default() };
        let mut progress =
            command_redrive(&sim, dlq, RedriveCommand::Start(request.into())).await?;
        while progress.state == RedriveState::Running {
            sim.sleep(sim.log_uniform(100 * MS)).await;
            let next =
                if sim.percent(10) { RedriveCommand::Cancel } else { RedriveCommand::Report };
            progress = command_redrive(&sim, dlq, next).await?;
        }
        let RedriveProgress { matched, moved, failed, .. } = progress;
        let sent = if dry_run { 0 } else { matched };
        assert!(moved + failed == sent && count.is_none_or(|it| matched <= it), "{progress:?}");
    }
    Ok(())
}
