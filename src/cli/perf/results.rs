//! Every run of a command with the machine that it ran on: what the JSON file holds.

use std::path::Path;
use std::time::SystemTime;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::load::RunOutcome;

/// The generator's machine.
#[derive(Serialize, Deserialize)]
pub struct Host {
    pub cpu: Option<String>,
    pub cpus_online: Option<String>,
    pub memory_bytes: u64,
    pub kernel: String,
    pub governor: Option<String>,
    pub isolated_cpus: Option<String>,
    pub congestion_control: Option<String>,
    pub is_virtual: bool,
}

impl Host {
    fn read() -> Self {
        let read = |path: &str| {
            let text = std::fs::read_to_string(path).ok()?;
            Some(text.trim().to_owned()).filter(|text| !text.is_empty())
        };
        let of_cpus = |file: &str| read(&format!("/sys/devices/system/cpu/{file}"));
        let cpuinfo = read("/proc/cpuinfo").unwrap_or_default();
        let model =
            cpuinfo.lines().find_map(|line| line.strip_prefix("model name")?.split_once(": "));
        let (system, memory) = (rustix::system::uname(), rustix::system::sysinfo());
        Self {
            cpu: model.map(|(_, name)| name.to_owned()),
            cpus_online: of_cpus("online"),
            memory_bytes: memory.totalram * u64::from(memory.mem_unit),
            kernel: [system.sysname(), system.release(), system.machine()]
                .map(|part| part.to_string_lossy())
                .join(" "),
            governor: of_cpus("cpu0/cpufreq/scaling_governor"),
            isolated_cpus: of_cpus("isolated"),
            congestion_control: read("/proc/sys/net/ipv4/tcp_congestion_control"),
            is_virtual: cpuinfo.contains(" hypervisor"),
        }
    }
}

/// A run's place in a sweep or a scaling series.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SeriesPoint {
    Rate { offered: f64, p99_limit_micros: f64 },
    Cores(usize),
}

#[derive(Serialize, Deserialize)]
pub struct Run {
    pub broker: String,
    /// Known if the broker was started here.
    pub broker_cpus: Vec<usize>,
    pub step: Option<SeriesPoint>,
    #[serde(flatten)]
    pub outcome: RunOutcome,
}

impl Run {
    /// The rate of a sweep's step, if the broker kept up with it within the limit.
    pub fn held_rate(&self) -> Option<f64> {
        let Some(SeriesPoint::Rate { offered, p99_limit_micros }) = self.step else { return None };
        let is_prompt = self.outcome.latency().is_some_and(|l| l.p99 <= p99_limit_micros);
        (is_prompt && self.outcome.has_kept_pace() && self.outcome.is_sound()).then_some(offered)
    }
}

#[derive(Serialize, Deserialize)]
pub struct Results {
    pub generator: String,
    pub started: String,
    pub host: Host,
    pub runs: Vec<Run>,
}

impl Results {
    pub fn new() -> Self {
        Self {
            generator: concat!("leveret perf ", env!("CARGO_PKG_VERSION")).into(),
            started: humantime::format_rfc3339_seconds(SystemTime::now()).to_string(),
            host: Host::read(),
            runs: Vec::new(),
        }
    }

    pub fn read(path: &Path) -> Result<Self> {
        let read = || anyhow::Ok(serde_json::from_slice(&std::fs::read(path)?)?);
        read().with_context(|| format!("cannot read the results in {}", path.display()))
    }

    /// A broker's own name, with its URI if another broker has that name already.
    pub fn name_for(&self, RunOutcome { product, uri, .. }: &RunOutcome) -> String {
        let is_taken =
            self.runs.iter().any(|run| run.broker == *product && run.outcome.uri != *uri);
        if is_taken || product.is_empty() { format!("{product} {uri}") } else { product.clone() }
    }
}

/// The runs that share each key, in order of first appearance.
pub fn group<'a, K: PartialEq>(
    runs: impl IntoIterator<Item = &'a Run>,
    key: impl Fn(&'a Run) -> K,
) -> Vec<(K, Vec<&'a Run>)> {
    let mut groups: Vec<(K, Vec<&Run>)> = Vec::new();
    for run in runs {
        match groups.iter_mut().find(|(known, _)| *known == key(run)) {
            Some((_, members)) => members.push(run),
            None => groups.push((key(run), vec![run])),
        }
    }
    groups
}

/// The median of a figure over the runs that have it.
pub fn median(runs: &[&Run], figure: impl Fn(&RunOutcome) -> Option<f64>) -> Option<f64> {
    let mut values: Vec<_> = runs.iter().filter_map(|run| figure(&run.outcome)).collect();
    values.sort_by(f64::total_cmp);
    let upper = values.get(values.len() / 2)?;
    Some(upper.midpoint(values[(values.len() - 1) / 2]))
}

/// The run with the median rate.
pub fn median_run<'a>(runs: &[&'a Run]) -> &'a Run {
    let mut runs = runs.to_vec();
    runs.sort_by(|a, b| a.outcome.rate().total_cmp(&b.outcome.rate()));
    runs[runs.len() / 2]
}
