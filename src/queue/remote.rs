//! Sessions that reach a queue through a stream, and so outlive its leader or die before it.

use std::collections::BTreeMap;

use super::Context;
use super::common::Common;
use super::machine::Machine;
use super::requests::Requests;
use super::split::ByteSplit;
use crate::base::ids::{ConsumerAddr, ConsumerId, SessionAddr};
use crate::command::cluster::{Claim, Claimed};
use crate::command::{Settlement, ToSession};
use crate::topology::StreamOffset;

/// Consumers come back in the order in which they first came, so the same one is active.
pub(super) fn restore(
    claims: Vec<Claim>,
    machine: &mut Machine,
    common: &mut Common,
    cx: &mut Context,
) {
    let mut consumers = Vec::new();
    for Claim { session, claimed, .. } in claims {
        match claimed {
            Claimed::Consumer(consumer) => consumers.push((session, consumer)),
            Claimed::Deliveries { lane, seqs, body_bytes } if common.lanes.find(lane).is_some() => {
                common.lanes.get(lane).claim(session, &seqs, body_bytes)
            }
            Claimed::Deliveries { .. } => {}
        }
    }
    consumers.sort_by_key(|(_, consumer)| consumer.seniority);
    for (session, consumer) in consumers {
        let addr = ConsumerAddr { session, id: consumer.terms.id };
        if common.lifecycle.is_open()
            && machine.add_consumer(session, consumer.terms, common, cx.store).is_ok()
        {
            machine.update_credit(addr, |it| it.restore(consumer.unacked, consumer.window_bytes));
        } else {
            cx.outbox.to_session(session, ToSession::Cancelled(addr.id));
        }
    }
}

/// Settles as much as the session holds. Its consumer gets credit for all.
pub(super) fn settle(
    session: SessionAddr,
    settlement: Settlement,
    machine: &mut Machine,
    common: &mut Common,
    cx: &mut Context,
) {
    let Settlement { consumer, range, outcome } = &settlement;
    let held = common.lanes.find(range.lane).and_then(|lane| lane.unacked().of(session));
    if held.is_some_and(|it| it.count_within(range.seqs.clone()) == range.count())
        || matches!(machine, Machine::Stream(_))
    {
        return machine.settle(session, settlement, common, cx);
    }
    let (parts, mut split) =
        (held.into_iter().flat_map(|it| it.within(range.seqs.clone())), ByteSplit::of(range));
    for range in Vec::from_iter(parts.map(|(seqs, ())| split.take(seqs))) {
        machine.settle(
            session,
            Settlement { consumer: None, range, outcome: *outcome },
            common,
            cx,
        );
    }
    if let &Some(id) = consumer {
        machine.update_credit(ConsumerAddr { session, id }, |it| it.settle(range.count()));
    }
}

/// Every session that the queue knows, with its consumers.
pub(super) fn sessions(
    machine: &Machine,
    common: &Common,
    requests: &Requests,
) -> BTreeMap<SessionAddr, Vec<ConsumerId>> {
    let holders = common.lanes.iter().flat_map(|lane| lane.unacked().sessions());
    let mut sessions =
        BTreeMap::from_iter(holders.chain(requests.getters()).map(|it| (it, Vec::new())));
    machine.for_each_consumer(|addr, _| sessions.entry(addr.session).or_default().push(addr.id));
    sessions
}

pub(super) fn offset(consumer: ConsumerAddr, machine: &Machine) -> Option<StreamOffset> {
    match machine {
        Machine::Work(work) => {
            work.consumers().set().get(consumer).map(|_| StreamOffset::default())
        }
        Machine::Stream(stream) => stream.consumers().get(consumer).map(|it| it.state.offset()),
        Machine::Delay(_) => None,
    }
}
