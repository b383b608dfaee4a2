//! The baseline for a broker that syncs: a bare loop of write and `fdatasync`.

use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use crate::base::limits::LOAD_ENCODED_BYTES_MAX;
use crate::load::clock::{RunClock, nanos, seconds};
use crate::load::measure::measurements::Latencies;
use crate::load::measure::outcome::{Latency, RunOutcome};
use crate::load::workload::plan::{Peer, RunPlan};
use crate::load::workload::settings::Workload;

/// The file starts again at this size, so that a long run cannot fill the disk.
const FILE_BYTES_MAX: u64 = 1 << 30;

/// Whether a broker must sync before it confirms this workload's messages.
pub fn applies_to(workload: &Workload) -> bool {
    workload.is_persistent() && workload.unconfirmed_max().is_some() && workload.producers > 0
}

/// Appends the bodies of as many messages as may be unconfirmed, syncs them, and repeats.
pub fn run(workload: &Workload, folder: &Path) -> Result<RunOutcome> {
    ensure!(applies_to(workload), "the disk loop needs persistent messages and --confirm");
    let time = workload.time.context("the disk loop needs --time")?;
    let plan = RunPlan::new(workload, Peer::Broker)?;
    let messages = workload.unconfirmed_max().unwrap_or(1) * workload.producers as u64;
    let batch_bytes =
        messages.saturating_mul((plan.sizes.iter().sum::<usize>() / plan.sizes.len()) as u64);
    ensure!(batch_bytes <= LOAD_ENCODED_BYTES_MAX as u64, "a batch is too large for the disk loop");
    let batch = plan.filler.body(batch_bytes as usize, 0);
    let file = tempfile::tempfile_in(folder)
        .with_context(|| format!("cannot write in {}", folder.display()))?;

    let (clock, mut latencies) = (RunClock::start(), Latencies::default());
    let measure_from = clock.start + nanos(workload.warmup_seconds());
    let (mut now, mut offset, mut synced, mut spent) = (clock.start, 0, 0, 0);
    while seconds(spent) < time {
        if offset >= FILE_BYTES_MAX {
            file.set_len(0).and_then(|()| file.sync_all())?;
            (now, offset) = (clock.now(), 0);
        }
        file.write_all_at(&batch, offset).and_then(|()| file.sync_data())?;
        offset += batch_bytes;
        let start = std::mem::replace(&mut now, clock.now());
        if start >= measure_from {
            latencies.record(now - start, messages);
            (synced, spent) = (synced + messages, spent + now - start);
        }
    }
    let rate = synced as f64 / seconds(spent);
    Ok(RunOutcome {
        workload: workload.clone(),
        uri: "disk".into(),
        product: "loop of write and fdatasync".into(),
        seconds: seconds(spent),
        publish_rate: rate,
        confirm_rate: rate,
        delivery_rate: rate * plan.copies() as f64,
        published: synced,
        confirmed: synced,
        confirm_latency: Latency::of(&latencies),
        ..RunOutcome::default()
    })
}
