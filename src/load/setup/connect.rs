//! Opens a blocking connection with a workload's settings.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

use anyhow::Result;

use crate::load::threads::redial::FIRST_TIMEOUT;
use crate::load::workload::settings::Workload;
use crate::protocol::amqp091::client::{Address, Connection, Options, WhenBlocked};

/// A reply that takes longer than this is not much delayed by our waking up.
const SPIN: Duration = Duration::from_millis(100);

pub fn connect(address: &Address, workload: &Workload, name: &str) -> Result<Connection> {
    connect_within(address, workload, name, patience(workload))
}

pub fn patience(workload: &Workload) -> Duration {
    Duration::from_secs_f64(workload.patience)
}

fn answers(node: &Address, workload: &Workload) -> bool {
    connect_within(node, workload, "probe", FIRST_TIMEOUT).and_then(|mut it| it.close()).is_ok()
}

/// Waits for `--servers-startup-timeout`. What is still wrong then is for the run to report.
pub fn await_nodes(nodes: &[Address], workload: &Workload, interrupt: &AtomicBool) {
    let timeout = Duration::from_secs(workload.servers_startup_timeout.unwrap_or(0).into());
    let began = Instant::now();
    for node in nodes {
        while began.elapsed() < timeout && !interrupt.load(SeqCst) && !answers(node, workload) {
            std::thread::sleep(Duration::from_millis(200));
        }
    }
}

/// The first node that lets us in promptly, or else the first.
pub fn answering_node<'a>(nodes: &'a [Address], workload: &Workload) -> &'a Address {
    match nodes {
        [only] => only,
        _ => nodes.iter().find(|it| answers(it, workload)).unwrap_or(&nodes[0]),
    }
}

pub fn connect_within(
    address: &Address,
    workload: &Workload,
    name: &str,
    timeout: Duration,
) -> Result<Connection> {
    let options = Options {
        product: "leveret perf",
        name: format!("perf {name}"),
        timeout,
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
