//! Judges, once a run is over, whether the broker kept what the workload guarantees.

use serde::{Deserialize, Serialize};

use super::board::Board;
use super::plan::{Plan, Waiver};
use super::tally::Tally;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", tag = "verdict")]
pub enum Verdict {
    Passed,
    Breached { messages: u64 },
    NotApplied { reason: String },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Check {
    /// What must not happen to a message.
    pub name: String,
    #[serde(flatten)]
    pub verdict: Verdict,
}

/// `published` has each publisher's count for each flow. `cut_short` says why not every message
/// was waited for, if so.
pub fn judge(
    plan: &Plan,
    board: &Board,
    published: &[Vec<u64>],
    total: &Tally,
    cut_short: Waiver,
) -> Vec<Check> {
    let (workload, outlets) = (&plan.workload, plan.outlets());
    let refused = (total.nacked + total.returned) * plan.copies();
    let expected = total.published * plan.copies();

    let (mut missing, mut rightful) = (0, 0);
    for (publisher, counts) in published.iter().enumerate() {
        for (flow, count) in counts.iter().enumerate() {
            for outlet in plan.outlets_of(publisher, flow) {
                let id = plan.flow_id(publisher, flow);
                let seen = board.ledger(outlet).flows.get(&id).map_or(0, |seen| seen.count);
                missing += count.saturating_sub(seen);
                rightful += seen.min(*count);
            }
        }
    }
    let (mut ours, mut gaps, mut repeated, mut reordered) = (0, 0, 0, 0);
    for (index, ledger) in board.ledgers().enumerate() {
        if index < outlets {
            let own = ledger.flows.iter().filter(|(id, _)| plan.publisher_of(**id).is_some());
            ours += own.map(|(_, seen)| seen.count).sum::<u64>();
            gaps += ledger.flows.values().map(|seen| seen.gaps()).sum::<u64>();
            reordered += ledger.reordered;
        }
        // Each copy of a request is answered, so those replies repeat by right.
        repeated += if index < outlets || plan.copies() == 1 { ledger.repeated } else { 0 };
    }
    if !plan.is_stamped() {
        missing = expected.saturating_sub(total.delivered);
    }
    let mut loss_waiver = plan.loss_waiver();
    if workload.rpc && workload.producers > 0 {
        missing = expected.saturating_sub(total.replies);
        loss_waiver = loss_waiver.filter(|_| workload.consumers > 0);
    }

    let mut loss_waiver = loss_waiver.or(cut_short).map(String::from);
    if let (Some(reason), 0, None) = (&mut loss_waiver, workload.producers, plan.body_waiver()) {
        *reason += &format!(" ({gaps} missing between the first and the last that arrived)");
    }
    let route_waiver = (plan.body_waiver())
        .or((workload.producers == 0).then_some("the publishers are elsewhere"))
        .or((!plan.routes.is_predictable() || workload.skip_binding_queues)
            .then_some("the routing is not known"));
    let confirm_waiver = (workload.unconfirmed_max().is_none() || workload.producers == 0)
        .then_some("confirms are off");
    let unconfirmed = total.published.saturating_sub(total.confirmed + total.nacked);
    vec![
        check("lost", loss_waiver, missing.saturating_sub(refused)),
        check("repeated", plan.repeat_waiver(), repeated),
        check("reordered", plan.order_waiver(), reordered),
        check("corrupt", plan.body_waiver(), total.corrupt),
        check("misrouted", route_waiver, ours - rightful),
        check("unconfirmed", confirm_waiver.or(cut_short), unconfirmed),
    ]
}

fn check(name: &str, waiver: Option<impl Into<String>>, messages: u64) -> Check {
    let verdict = match waiver {
        Some(reason) => Verdict::NotApplied { reason: reason.into() },
        None if messages == 0 => Verdict::Passed,
        None => Verdict::Breached { messages },
    };
    Check { name: name.into(), verdict }
}
