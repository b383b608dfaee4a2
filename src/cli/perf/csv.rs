//! A line for each interval, in PerfTest's columns.

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;

use crate::load::{Interval, Latencies, Measurements};

const QUANTILES: [(&str, f64); 5] =
    [("min", 0.0), ("median", 0.5), ("75th p.", 0.75), ("95th p.", 0.95), ("99th p.", 0.99)];

pub struct IntervalCsv {
    file: File,
    unit_nanos: u64,
}

impl IntervalCsv {
    pub fn create(path: &Path, in_millis: bool) -> io::Result<Self> {
        let (unit, unit_nanos) = if in_millis { ("ms", 1_000_000) } else { ("µs", 1000) };
        let rates = ["published", "returned", "confirmed", "nacked", "received"]
            .map(|it| format!("{it} (msg/s)"));
        let latencies = |kind| QUANTILES.map(|(name, _)| format!("{name} {kind} latency ({unit})"));
        let mut file = File::create(path)?;
        writeln!(
            file,
            "id,time (s),{}",
            [rates, latencies("consumer"), latencies("confirm")].concat().join(",")
        )?;
        Ok(Self { file, unit_nanos })
    }

    pub fn add(&mut self, id: &str, interval: &Interval, it: &Measurements) -> io::Result<()> {
        let rates = [it.published, it.returned, it.confirmed, it.nacked, it.delivered];
        let rates = rates.map(|count| format!("{:.0}", count as f64 / interval.seconds));
        let latencies = |Latencies(histogram): &Latencies| {
            QUANTILES.map(|(_, quantile)| match histogram.is_empty() {
                true => String::new(),
                false => (histogram.value_at_quantile(quantile) / self.unit_nanos).to_string(),
            })
        };
        let cells = [rates, latencies(&it.delivery), latencies(&it.confirm)].concat().join(",");
        let id = if id.contains([',', '"', '\n', '\r']) {
            format!("\"{}\"", id.replace('"', "\"\""))
        } else {
            id.into()
        };
        writeln!(self.file, "{id},{:.3},{cells}", interval.start + interval.seconds)
    }
}
