//! Opens a blocking connection with a workload's settings.

use std::time::Duration;

use anyhow::Result;

use crate::load::workload::settings::Workload;
use crate::protocol::amqp091::client::{Address, Connection, Options, WhenBlocked};

/// A reply that takes longer than this is not much delayed by our waking up.
const SPIN: Duration = Duration::from_millis(100);

pub fn connect(address: &Address, workload: &Workload, name: &str) -> Result<Connection> {
    let options = Options {
        product: "leveret perf",
        name: format!("perf {name}"),
        timeout: Duration::from_secs_f64(workload.patience),
        timeout_hint: " (see --patience)",
        error_prefix: None,
        spin: if workload.spin && workload.churn.is_some() { SPIN } else { Duration::ZERO },
        heartbeat_seconds: workload.heartbeat,
        frame_max: workload.framemax,
        // Churning channels uses a second one.
        channel_max: workload.publishers_each().max(workload.consumers_each()).max(2),
        when_blocked: WhenBlocked::Wait,
    };
    Connection::open(address, options)
}
