//! PerfTest's flags that each stand for one argument of a queue.

use std::time::Duration;

use anyhow::{Context, Result};
use bytesize::ByteSize;
use clap::Args;

use crate::load::Workload;

#[derive(Args)]
pub struct QueueFlags {
    /// The queues' x-max-length-bytes, such as 10gb; 0 for none
    #[arg(long, value_name = "SIZE", help_heading = "Topology")]
    max_length_bytes: Option<ByteSize>,
    /// The streams' x-stream-max-segment-size-bytes
    #[arg(long, value_name = "SIZE", help_heading = "Topology")]
    stream_max_segment_size_bytes: Option<ByteSize>,
    /// The streams' x-max-age, such as PT10M30S or P5DT8H
    #[arg(long, value_name = "DURATION", value_parser = iso_duration, help_heading = "Topology")]
    max_age: Option<Duration>,
    /// The queues' x-queue-leader-locator
    #[arg(long, value_name = "WHERE", help_heading = "Topology")]
    #[arg(value_parser = ["client-local", "balanced"])]
    leader_locator: Option<String>,
}

/// Before the `T`, an `M` would be months, which have no one length.
fn iso_duration(text: &str) -> Result<Duration> {
    let text = text.to_ascii_lowercase();
    let parts = text.strip_prefix('p').map(|it| it.split_once('t').unwrap_or((it, "")));
    let parts = parts.filter(|(days, _)| !days.contains(['y', 'm']));
    let duration =
        parts.and_then(|(days, time)| humantime::parse_duration(&[days, time].concat()).ok());
    duration.context("write days, hours, minutes and seconds, as in P5DT8H or PT10M30S")
}

impl QueueFlags {
    pub fn apply(&self, mut workload: Workload) -> Workload {
        let arguments = &mut workload.queue_args;
        for (name, size) in [
            ("x-max-length-bytes", self.max_length_bytes),
            ("x-stream-max-segment-size-bytes", self.stream_max_segment_size_bytes),
        ] {
            if let Some(ByteSize(bytes @ 1..)) = size {
                arguments.get_or_insert_default().set_number(name, bytes);
            }
        }
        let max_age = self.max_age.map(|it| format!("{}s", it.as_secs()));
        for (name, text) in
            [("x-max-age", &max_age), ("x-queue-leader-locator", &self.leader_locator)]
        {
            text.iter().for_each(|text| arguments.get_or_insert_default().set(name, text));
        }
        workload
    }
}

#[cfg(test)]
mod tests {
    use super::iso_duration;

    #[test]
    fn an_age_has_days_and_a_time_but_no_months() {
        let seconds = ["PT10M30S", "P5DT8H", "P1M", "10m", "P"]
            .map(|text| iso_duration(text).ok().map(|it| it.as_secs()));
        assert_eq!(seconds, [Some(630), Some(460_800), None, None, None]);
    }
}
