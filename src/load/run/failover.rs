//! Sums up what lost connections and nacks did to a run.

use crate::load::clock::Nanos;
use crate::load::measure::measurements::Measurements;
use crate::load::measure::outcome::{Failover, Pauses};
use crate::load::traffic::connection::LoadConnection;
use crate::load::traffic::consumer::Consumer;
use crate::load::traffic::publisher::Publisher;
use crate::load::traffic::shared::SharedState;

pub fn sum_up(
    connections: &[LoadConnection],
    shared: &SharedState,
    total: &Measurements,
) -> Failover {
    let (moved, stayed): (Vec<_>, Vec<_>) =
        connections.iter().partition(|connection| connection.first_loss().is_some());
    let first_loss =
        connections.iter().filter_map(LoadConnection::first_loss).min_by_key(|it| it.at);
    Failover {
        reconnections: connections.iter().map(LoadConnection::reconnections).sum(),
        first_cause: first_loss.map(|loss| loss.cause.clone()),
        resent: total.resent,
        repeated: shared.all_arrivals().map(|arrivals| arrivals.allowed_repeats()).sum(),
        late: shared.all_arrivals().map(|arrivals| arrivals.allowed_late()).sum(),
        stayed: pauses(&stayed),
        moved: pauses(&moved),
    }
}

fn pauses(connections: &[&LoadConnection]) -> Pauses {
    let publishers = connections.iter().flat_map(|connection| connection.publishers());
    let consumers = connections.iter().flat_map(|connection| connection.consumers());
    let micros = |pause: Nanos| pause as f64 / 1e3;
    Pauses {
        connections: connections.len(),
        confirms: publishers.filter_map(Publisher::longest_pause).max().map(micros),
        deliveries: consumers.filter_map(Consumer::longest_pause).max().map(micros),
    }
}
