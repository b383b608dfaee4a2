//! Shows a run while it lasts, and keeps its histograms for the interval log.

use std::fs::File;
use std::time::{Duration, SystemTime};

use anyhow::{Result, anyhow};
use hdrhistogram::serialization::V2DeflateSerializer;
use hdrhistogram::serialization::interval_log::{IntervalLogWriterBuilder, Tag};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use super::units::{micros, rate};
use crate::load::{Interval, Measurements, Workload};

/// What is shown when there is no terminal to draw a progress bar on.
#[derive(Clone, Copy, PartialEq)]
pub enum WithoutTerminal {
    PrintIntervals,
    PrintNothing,
}

pub struct LiveDisplay<'a> {
    workload: &'a Workload,
    bar: ProgressBar,
    without_terminal: WithoutTerminal,
    /// When the first interval began.
    start: Option<SystemTime>,
    /// Lines of the interval log. Encoded, a histogram takes a hundredth of the memory.
    log: Result<Vec<u8>>,
}

impl<'a> LiveDisplay<'a> {
    pub fn new(workload: &'a Workload, without_terminal: WithoutTerminal) -> Self {
        let millis = workload.time.map(|time| ((time + workload.warmup_seconds()) * 1e3) as u64);
        let sent = workload.pmessages.map(|count| count.saturating_mul(workload.producers as u64));
        let got = workload.cmessages.map(|count| count.saturating_mul(workload.consumers as u64));
        let (bar, template) = match millis.or(sent.filter(|count| *count > 0)).or(got) {
            Some(length) => (ProgressBar::new(length), "{prefix} {bar:10} {wide_msg}"),
            None => (ProgressBar::no_length(), "{prefix} {elapsed} {wide_msg}"),
        };
        let style = ProgressStyle::with_template(template).expect("the template is valid");
        let bar = bar.with_style(style).with_prefix(workload.name().to_owned());
        let bar = bar.with_finish(ProgressFinish::AndClear);
        Self { workload, bar, without_terminal, start: None, log: Ok(Vec::new()) }
    }

    /// Keeps an interval for the log, unless it is part of the warm-up.
    pub fn log(&mut self, interval: &Interval, measurements: &Measurements) {
        let (workload, end) = (self.workload, interval.start + interval.seconds);
        if interval.start >= workload.warmup_seconds() {
            self.start.get_or_insert_with(|| SystemTime::now() - Duration::from_secs_f64(end));
            if let Err(error) = self.log_interval(interval, measurements) {
                self.log = Err(error);
            }
        }
    }

    pub fn show(&mut self, interval: &Interval) {
        let (workload, end) = (self.workload, interval.start + interval.seconds);
        let is_warmup = interval.start < workload.warmup_seconds();
        if !interval.is_measured && !is_warmup {
            return;
        }
        let is_churn = workload.churn.is_some();
        let counts = [
            ("published", interval.published, workload.producers > 0 && !is_churn),
            ("confirmed", interval.confirmed, workload.unconfirmed_max().is_some()),
            ("delivered", interval.delivered, workload.consumers > 0 && !is_churn),
            ("operations", interval.operations, is_churn),
        ];
        let mut parts: Vec<_> = (counts.iter().filter(|(.., applies)| *applies))
            .map(|(name, count, _)| format!("{name} {}/s", rate(*count as f64 / interval.seconds)))
            .collect();
        let latency = |(p50, p99)| format!("p50 {}, p99 {}", micros(p50), micros(p99));
        parts.extend(interval.p50_and_p99.map(latency));
        let remark = if is_warmup { " (warm-up)" } else { "" };
        if self.bar.is_hidden() && self.without_terminal == WithoutTerminal::PrintIntervals {
            eprintln!("{end:7.1} s  {}{remark}", parts.join(", "));
        }
        // The last two parts fit 80 columns.
        self.bar.set_message(parts[parts.len().saturating_sub(2)..].join(", ") + remark);
        match (workload.time, workload.pmessages) {
            (Some(_), _) => self.bar.set_position((end * 1e3) as u64),
            (None, Some(_)) if workload.producers > 0 => self.bar.inc(interval.published),
            (None, _) => self.bar.inc(interval.delivered),
        }
    }

    fn log_interval(&mut self, interval: &Interval, measurements: &Measurements) -> Result<()> {
        let (Ok(log), Some(start)) = (&mut self.log, self.start) else { return Ok(()) };
        let mut builder = IntervalLogWriterBuilder::new();
        if log.is_empty() {
            builder
                .add_comment("Latencies in nanoseconds; each interval's maximum in milliseconds");
            builder.with_start_time(start).with_base_time(start);
        }
        let mut serializer = V2DeflateSerializer::new();
        let mut writer =
            builder.with_max_value_divisor(1e6).begin_log_with(log, &mut serializer)?;
        let [start, length] = [interval.start, interval.seconds].map(Duration::from_secs_f64);
        let kinds = [&measurements.delivery, &measurements.confirm, &measurements.round_trip]
            .map(|kind| &kind.0);
        for (tag, histogram) in ["delivery", "confirm", "round-trip"].into_iter().zip(kinds) {
            if !histogram.is_empty() {
                let written = writer.write_histogram(histogram, start, length, Tag::new(tag));
                written.map_err(|error| anyhow!("{error}"))?;
            }
        }
        Ok(())
    }

    pub fn write_log(self, file: &mut File) -> Result<()> {
        Ok(std::io::Write::write_all(file, &self.log?)?)
    }
}
