//! The broker's promises, checked against a run's history.
//!
//! A client can read a delivery long after the broker has closed its channel and sent the message
//! to another. So a delivery proves who holds a message only as far as its channel is known to have
//! been open.

mod loss;
mod order;
mod redelivery;
mod run;
mod validity;

pub use self::loss::check_nothing_is_lost;
pub use self::run::Run;

/// What must hold at any time.
pub fn check_safety(run: &Run) {
    for (&(queue, id), deliveries) in &run.deliveries {
        for (index, delivery) in deliveries.iter().enumerate() {
            let fault = validity::why_invalid(run, queue, delivery)
                .or_else(|| validity::why_mistimed(run, queue, delivery));
            let mut earlier = deliveries[..index].iter();
            let fault = fault.or_else(|| {
                earlier.find_map(|it| redelivery::why_invalid(run, queue, it, delivery))
            });
            if let Some(fault) = fault {
                run.fail(queue, id, fault);
            }
        }
    }
    order::check_order(run);
    order::check_offsets(run);
    redelivery::check_duplicates(run);
    redelivery::check_acked_once(run);
    order::check_single_active(run);
}
