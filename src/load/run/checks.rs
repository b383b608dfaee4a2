//! Judges, once a run is over, whether the broker kept what the workload guarantees.

use crate::load::measure::measurements::Measurements;
use crate::load::measure::outcome::{Check, Verdict};
use crate::load::traffic::connection::LoadConnection;
use crate::load::traffic::shared::SharedState;
use crate::load::workload::plan::{RunPlan, SkipReason};

/// `cut_short` says why not every message was waited for, if so.
pub fn judge(
    plan: &RunPlan,
    shared: &SharedState,
    connections: &[LoadConnection],
    total: &Measurements,
    cut_short: SkipReason,
) -> Vec<Check> {
    let (workload, destinations) = (&plan.workload, plan.destinations());
    let refused = (total.refused + total.returned) * plan.copies();
    let expected = total.published * plan.copies();

    let lost = || connections.iter().filter(|connection| connection.first_loss().is_some());
    let may_repeat = lost().next().is_some()
        || total.resent > 0
        || shared.all_arrivals().any(|arrivals| arrivals.allowed_repeats() > 0);

    let (mut missing, mut well_routed) = (0, 0);
    for publisher in connections.iter().flat_map(LoadConnection::publishers) {
        let (counts, publisher) = (publisher.messages().counts(), publisher.index());
        for (flow, count) in counts.iter().enumerate() {
            for destination in plan.destinations_of(publisher, flow) {
                let id = plan.flow_id(publisher, flow);
                let seen = shared.arrivals(destination).count_of(id);
                missing += count.saturating_sub(seen);
                well_routed += seen.min(*count);
            }
        }
    }
    let (mut ours, mut gaps, mut repeated, mut reordered) = (0, 0, 0, 0);
    for (index, arrivals) in shared.all_arrivals().enumerate() {
        if index < destinations {
            let own = arrivals.flows().filter(|id| plan.publisher_of(*id).is_some());
            ours += own.map(|id| arrivals.count_of(id)).sum::<u64>();
            gaps += arrivals.gaps();
            reordered += arrivals.reordered();
        }
        // Each copy of a request is answered, so those replies are meant to repeat.
        let is_unique = index < destinations || plan.copies() == 1 && !may_repeat;
        repeated += if is_unique { arrivals.repeated() } else { 0 };
    }
    if !plan.has_preamble() {
        missing = expected.saturating_sub(total.delivered);
    }
    let mut loss_skip_reason = plan.loss_skip_reason();
    if workload.rpc && workload.producers > 0 {
        missing = expected.saturating_sub(total.replies);
        loss_skip_reason = loss_skip_reason.filter(|_| workload.consumers > 0);
    }

    let is_only_counted = !plan.has_preamble() || workload.rpc;
    let loss_skip_reason = loss_skip_reason
        .or(lost().find_map(|connection| connection.loss_skip_reason(plan)))
        .or((is_only_counted && may_repeat).then_some("repeats may hide a loss from a count"));
    // Without confirms, what a publisher sent before it moved may still be under way.
    let is_unordered =
        workload.unconfirmed_max().is_none() && lost().any(LoadConnection::is_publishing);
    let order_skip_reason =
        plan.order_skip_reason().or(plan.lost_with_publisher().filter(|_| is_unordered));

    let mut loss_skip_reason = loss_skip_reason.or(cut_short).map(String::from);
    if let (Some(reason), 0, None) =
        (&mut loss_skip_reason, workload.producers, plan.body_skip_reason())
    {
        *reason += &format!(" ({gaps} missing between the first and the last that arrived)");
    }
    let route_skip_reason = (plan.body_skip_reason())
        .or((workload.producers == 0).then_some("the publishers are elsewhere"))
        .or((!plan.routes.is_predictable() || workload.skip_binding_queues)
            .then_some("the routing is not known"));
    let confirm_skip_reason = (workload.unconfirmed_max().is_none() || workload.producers == 0)
        .then_some("confirms are off");
    let unconfirmed = total.published.saturating_sub(total.confirmed + total.refused);
    vec![
        check("lost", loss_skip_reason, missing.saturating_sub(refused)),
        check("repeated", plan.repeat_skip_reason(), repeated),
        check("reordered", order_skip_reason, reordered),
        check("corrupt", plan.body_skip_reason(), total.corrupt),
        check("misrouted", route_skip_reason, ours - well_routed),
        check("unconfirmed", confirm_skip_reason.or(cut_short), unconfirmed),
    ]
}

fn check(name: &str, skip_reason: Option<impl Into<String>>, messages: u64) -> Check {
    let verdict = match skip_reason {
        Some(reason) => Verdict::NotApplied { reason: reason.into() },
        None if messages == 0 => Verdict::Passed,
        None => Verdict::Breached { messages },
    };
    Check { name: name.into(), verdict }
}
