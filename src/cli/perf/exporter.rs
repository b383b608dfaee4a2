//! The latest interval's figures for Prometheus, under PerfTest's names.

use std::net::{IpAddr, TcpListener};

use anyhow::{Context, Result, ensure};
use clap::Args;

use crate::admin::MetricsPage;
use crate::load::{Interval, Latencies, Measurements};

const QUANTILES: [f64; 4] = [0.5, 0.75, 0.95, 0.99];

#[derive(Args)]
pub struct ExporterOptions {
    /// Serve the latest interval's rates and latencies to Prometheus
    #[arg(long, help_heading = "Metrics")]
    metrics_prometheus: bool,
    /// The address for that. There is no login
    #[arg(long, default_value = "127.0.0.1", value_name = "IP", help_heading = "Metrics")]
    metrics_prometheus_address: IpAddr,
    /// Its port
    #[arg(long, default_value_t = 8080, value_name = "PORT", help_heading = "Metrics")]
    metrics_prometheus_port: u16,
    /// Its path
    #[arg(long, default_value = "/metrics", value_name = "PATH", help_heading = "Metrics")]
    metrics_prometheus_endpoint: String,
    /// What the names begin with
    #[arg(long, default_value = "perftest_", value_parser = name, value_name = "TEXT", help_heading = "Metrics")]
    metrics_prefix: String,
    /// Labels for all of them
    #[arg(long, value_delimiter = ',', value_parser = pair::<String>, value_name = "KEY=VALUE,...")]
    #[arg(help_heading = "Metrics")]
    metrics_tags: Vec<(String, String)>,
    /// Constants to serve with them, such as expected_published=50000
    #[arg(long, value_delimiter = ',', value_parser = pair::<f64>, value_name = "KEY=NUMBER,...")]
    #[arg(help_heading = "Metrics")]
    exposed_metrics: Vec<(String, f64)>,
}

fn name(text: &str) -> Result<String> {
    ensure!(
        text.bytes().all(|it| it.is_ascii_alphanumeric() || it == b'_'),
        "a name has letters, digits and _"
    );
    Ok(text.into())
}

fn pair<T: std::str::FromStr>(text: &str) -> Result<(String, T)> {
    let (key, value) =
        text.split_once('=').filter(|(key, _)| !key.is_empty()).context("expected KEY=VALUE")?;
    Ok((name(key)?, value.parse().ok().context("expected a number")?))
}

pub struct Exporter {
    prefix: String,
    /// Each is `name="value"`.
    labels: Vec<String>,
    constants: Vec<(String, f64)>,
    /// The count and the seconds of all deliveries so far, and then of all confirms.
    totals: [(u64, f64); 2],
    page: MetricsPage,
}

impl ExporterOptions {
    pub fn start(self) -> Result<Option<Exporter>> {
        if !self.metrics_prometheus {
            return Ok(None);
        }
        let address = (self.metrics_prometheus_address, self.metrics_prometheus_port);
        let listener =
            TcpListener::bind(address).context("cannot listen on --metrics-prometheus-port")?;
        let path = format!("/{}", self.metrics_prometheus_endpoint.trim_start_matches('/'));
        eprintln!("metrics at http://{}{path}", listener.local_addr()?);
        let page = MetricsPage::serve(listener, path)?;
        let escaped =
            |text: &str| text.replace('\\', r"\\").replace('"', r#"\""#).replace('\n', r"\n");
        let labels = self
            .metrics_tags
            .iter()
            .map(|(name, value)| format!("{name}=\"{}\"", escaped(value)))
            .collect();
        let (prefix, constants) = (self.metrics_prefix, self.exposed_metrics);
        Ok(Some(Exporter { prefix, labels, constants, totals: Default::default(), page }))
    }
}

impl Exporter {
    fn sample(&self, name: &str, quantile: Option<f64>, value: f64) -> String {
        let labels =
            self.labels.iter().cloned().chain(quantile.map(|it| format!("quantile=\"{it}\"")));
        let labels = Vec::from_iter(labels).join(",");
        format!(
            "{}{name}{} {value}\n",
            self.prefix,
            if labels.is_empty() { labels } else { format!("{{{labels}}}") }
        )
    }

    pub fn update(&mut self, interval: &Interval, it: &Measurements) {
        let counts = [
            ("published", it.published),
            ("returned", it.returned),
            ("confirmed", it.confirmed),
            ("nacked", it.nacked),
            ("consumed", it.delivered),
        ];
        let rates = counts.map(|(name, count)| (name, count as f64 / interval.seconds));
        let mut page = String::new();
        for (name, value) in
            rates.into_iter().chain(self.constants.iter().map(|(name, value)| (&**name, *value)))
        {
            page +=
                &format!("# TYPE {}{name} gauge\n{}", self.prefix, self.sample(name, None, value));
        }
        let kinds = [("latency_seconds", &it.delivery), ("confirm_latency_seconds", &it.confirm)];
        for (index, (name, Latencies(histogram))) in kinds.into_iter().enumerate() {
            let (count, seconds) = self.totals[index];
            let (count, seconds) = (
                count + histogram.len(),
                seconds + histogram.mean() * histogram.len() as f64 / 1e9,
            );
            self.totals[index] = (count, seconds);
            page += &format!("# TYPE {}{name} summary\n", self.prefix);
            page.extend(QUANTILES.map(|it| {
                self.sample(name, Some(it), histogram.value_at_quantile(it) as f64 / 1e9)
            }));
            page += &self.sample(&format!("{name}_count"), None, count as f64);
            page += &self.sample(&format!("{name}_sum"), None, seconds);
        }
        self.page.set(page);
    }
}
