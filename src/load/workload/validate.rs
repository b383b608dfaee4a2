//! Refuses a workload whose settings are out of range, or contradict each other.

use anyhow::{Result, ensure};

use super::settings::Workload;
use crate::base::limits::LOAD_OBJECTS_MAX;
use crate::load::clock::Stage;

/// The reason of the first case that holds.
pub(super) fn first_reason<const N: usize>(
    cases: [(bool, &'static str); N],
) -> Option<&'static str> {
    cases.into_iter().find_map(|(holds, reason)| holds.then_some(reason))
}

pub(super) fn validate(workload: &Workload) -> Result<()> {
    let w = workload;
    let positive = [
        ("time", w.time),
        ("interval", Some(w.interval)),
        ("patience", Some(w.patience)),
        ("rate", w.rate),
        ("publishing-interval", w.publishing_interval),
        ("consumer-rate", w.consumer_rate),
        ("consumer-latency", w.consumer_latency),
        ("confirm", w.confirm.map(|n| n as f64)),
        ("ptxsize", w.ptxsize.map(|n| n as f64)),
        ("ctxsize", w.ctxsize.map(|n| n as f64)),
        ("channels", Some(w.channels.into())),
        ("publisher-channels", w.publisher_channels.map(f64::from)),
        ("consumer-channels", w.consumer_channels.map(f64::from)),
        ("variable-rate", Stage::mean(&w.variable_rate)),
        ("body-count", w.body_count.map(f64::from)),
        ("body-field-count", w.body_field_count.map(f64::from)),
        ("shuffle-acks", w.shuffle_acks.map(f64::from)),
        ("multi-ack-every", Some(w.multi_ack_every as f64)),
        ("in-flight-bytes", Some(w.in_flight_bytes as f64)),
        ("priorities", w.priorities.map(f64::from)),
        ("queues", w.queues.map(|n| n as f64)),
        ("keys", w.keys.map(|n| n as f64)),
    ];
    for (name, value) in positive {
        ensure!(value.is_none_or(|n| n > 0.0 && n <= 1e9), "--{name} must be above 0, up to 10^9");
    }
    let counts = [Some(w.producers), Some(w.consumers), Some(w.idle), w.queues, w.bindings, w.keys];
    ensure!(
        counts.into_iter().flatten().all(|count| count <= LOAD_OBJECTS_MAX),
        "a run may have at most {LOAD_OBJECTS_MAX} of each: clients, queues, bindings, keys"
    );
    let unsettled_max = w.ctxsize.unwrap_or(1).next_multiple_of(w.settled_together());
    let body_kinds =
        [!w.sizes.is_empty(), !w.variable_size.is_empty(), !w.body.is_empty(), w.json_body];
    let fault = first_reason([
        (
            body_kinds.iter().filter(|it| **it).count() > 1,
            "give one of --sizes, --variable-size, --body and --json-body",
        ),
        (
            !w.json_body && w.body_count.or(w.body_field_count).is_some(),
            "--body-count and --body-field-count need --json-body",
        ),
        (w.rpc && (w.json_body || !w.body.is_empty()), "--rpc excludes --body and --json-body"),
        (
            !w.variable_rate.is_empty() && w.rate.or(w.publishing_interval).is_some(),
            "--variable-rate excludes another rate",
        ),
        (
            !w.variable_latency.is_empty() && w.consumer_rate.or(w.consumer_latency).is_some(),
            "--variable-latency excludes -R and -L",
        ),
        (
            w.polling && w.stream_consumer_offset.is_some(),
            "--polling excludes --stream-consumer-offset",
        ),
        (w.producers == 0 && w.consumers == 0, "a run needs a publisher or a consumer"),
        (!(0.0..=1e9).contains(&w.warmup_seconds()), "--warmup must be from 0 to 10^9"),
        (w.interval < 0.01, "--interval must be at least 0.01"),
        (w.framemax.is_some_and(|n| n > 0 && n < 4096), "--framemax must be at least 4096"),
        (w.rate.and(w.publishing_interval).is_some(), "--rate excludes --publishing-interval"),
        (w.consumer_rate.and(w.consumer_latency).is_some(), "-R excludes --consumer-latency"),
        (w.quorum_queue && w.stream_queue, "--quorum-queue excludes --stream-queue"),
        (
            w.reconnect && w.disable_connection_recovery,
            "--reconnect excludes --disable-connection-recovery",
        ),
        (
            w.exit_when.is_some() && (w.consumers == 0 || w.producers > 0 && w.pmessages.is_none()),
            "--exit-when needs consumers, and -x 0 or -C",
        ),
        (w.autoack && w.nack, "--autoack excludes --nack"),
        (w.polling && w.consumer_args.is_some(), "--polling excludes --consumer-args"),
        (w.confirm.and(w.ptxsize).is_some(), "--confirm excludes --ptxsize"),
        (w.rpc && w.ptxsize.or(w.ctxsize).is_some(), "--rpc excludes transactions"),
        (w.autoack && w.ctxsize.is_some(), "--autoack excludes --ctxsize"),
        (w.autoack && w.shuffle_acks.is_some(), "--autoack excludes --shuffle-acks"),
        (w.multi_ack_every > 1 && w.shuffle_acks.is_some(), "-A excludes --shuffle-acks"),
        (
            w.consumers_each() > 1 && w.consume_rate().is_some(),
            "--channels excludes slowed consumers, since one would hold up the others",
        ),
        (
            w.in_flight.zip(w.ptxsize).is_some_and(|(most, size)| most > 0 && most < size),
            "--in-flight is below --ptxsize, so no transaction would ever fill",
        ),
        (
            !w.autoack && w.prefetch().is_some_and(|prefetch| unsettled_max > prefetch),
            "-A, --shuffle-acks or --ctxsize is above the prefetch, so no ack would ever be sent",
        ),
    ]);
    fault.map_or(Ok(()), |fault| Err(anyhow::anyhow!(fault)))
}
