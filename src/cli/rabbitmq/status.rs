//! Reports on the node and the cluster.

use std::collections::BTreeMap;
use std::fmt;
use std::net::IpAddr;

use anyhow::Result;
use clap::{Args, Subcommand, ValueEnum};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::node::Node;
use super::output::{Output, text};
use crate::cli::manage::api::Path;
use crate::cli::manage::output::items;
use crate::protocol::amqp091::server::RABBITMQ_LEVEL;

#[derive(Clone, Copy, ValueEnum)]
enum Unit {
    Bytes,
    #[value(alias = "megabytes")]
    Mb,
    #[value(alias = "gigabytes")]
    Gb,
}

#[derive(Args)]
pub(super) struct Sizes {
    #[arg(long, default_value = "gb", ignore_case = true)]
    unit: Unit,
}

#[derive(Subcommand)]
#[command(rename_all = "snake_case")]
pub(super) enum Command {
    /// Show the node's versions, resources, totals and listeners
    Status(Sizes),
    /// Show the nodes, their alarms and their listeners
    ClusterStatus,
    /// List the node's listeners
    Listeners,
    /// Show what the node's memory is used for
    MemoryBreakdown(Sizes),
    /// Print the version of RabbitMQ whose behaviour this program has
    Version,
    /// The same for the running broker
    ServerVersion,
}

#[derive(Deserialize, Serialize)]
pub(super) struct Listener {
    node: String,
    #[serde(alias = "ip_address")]
    pub interface: IpAddr,
    pub port: u16,
    protocol: String,
    #[serde(default)]
    purpose: String,
}

impl Listener {
    /// Those of the node that take connections.
    pub(super) fn of(node: &Node) -> Result<Vec<Self>> {
        let (own, name) = (node.own_state()?, node.name()?);
        // The overview waits for every node, which a probe of this one must not.
        let source =
            if own["name"] == name { own } else { node.api()?.get(Path::new("overview"))? };
        Self::of_node(node, &source, name)
    }

    fn of_node(node: &Node, overview: &Value, name: &str) -> Result<Vec<Self>> {
        let own = node.own_state()?;
        let is_suspended = own["name"] == name && own["listeners_suspended"] == true;
        let mut listeners = Vec::<Self>::deserialize(&overview["listeners"])?;
        listeners
            .retain(|it| it.node == name && !(is_suspended && it.protocol.starts_with("amqp")));
        for it in &mut listeners {
            it.purpose = String::from(match &*it.protocol {
                "amqp" => "AMQP 0-9-1",
                "amqp/ssl" => "AMQP 0-9-1 over TLS",
                "http" => "HTTP API",
                "https" => "HTTP API over TLS (HTTPS)",
                "http/prometheus" => "Prometheus exporter API over HTTP",
                "https/prometheus" => "Prometheus exporter API over TLS (HTTPS)",
                other => other,
            });
        }
        Ok(listeners)
    }

    fn line(&self, start: &str) -> String {
        let Self { interface, port, protocol, purpose, .. } = self;
        let interface =
            if interface.is_ipv6() { format!("[{interface}]") } else { interface.to_string() };
        format!("{start}: {interface}, port: {port}, protocol: {protocol}, purpose: {purpose}")
    }
}

#[derive(Serialize)]
pub(super) struct Alarm {
    node: String,
    resource: &'static str,
    #[serde(rename = "type")]
    kind: &'static str,
}

impl Alarm {
    pub(super) fn of(nodes: &[Value]) -> Vec<Self> {
        let pairs = nodes
            .iter()
            .flat_map(|node| [(node, "mem_alarm", "memory"), (node, "disk_free_alarm", "disk")]);
        let raised = pairs.filter(|(node, field, _)| node[field] == true);
        raised
            .map(|(node, _, resource)| Self {
                node: text(&node["name"]),
                resource,
                kind: "resource_limit",
            })
            .collect()
    }
}

impl fmt::Display for Alarm {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let what = if self.resource == "disk" { "Free disk space" } else { "Memory" };
        write!(f, "{what} alarm on node {}", self.node)
    }
}

impl Sizes {
    fn show(&self, bytes: &Value) -> String {
        let bytes = bytes.as_f64().unwrap_or(0.0);
        let rounded = |unit_bytes: f64| (bytes / unit_bytes * 1e4).round() / 1e4;
        match self.unit {
            Unit::Bytes => format!("{bytes} bytes"),
            Unit::Mb => format!("{:?} mb", rounded(1e6)),
            Unit::Gb => format!("{:?} gb", rounded(1e9)),
        }
    }

    /// The largest use comes first.
    fn breakdown(&self, memory: &Value) -> Vec<String> {
        let uses = memory
            .as_object()
            .into_iter()
            .flatten()
            .filter_map(|(name, it)| Some((name, it.as_u64()?)));
        let (mut uses, total) =
            (Vec::from_iter(uses), memory["total"]["rss"].as_f64().unwrap_or(0.0).max(1.0));
        uses.sort_by_key(|(_, bytes)| std::cmp::Reverse(*bytes));
        let line = |(name, bytes): (_, u64)| {
            format!("{name}: {} ({:.2}%)", self.show(&bytes.into()), bytes as f64 / total * 100.0)
        };
        uses.into_iter().map(line).collect()
    }
}

fn memory(node: &Node) -> Result<Value> {
    Ok(node.api()?.get::<Value>(Path::new("nodes").name(node.name()?).name("memory"))?["memory"]
        .take())
}

/// Each is a heading and its lines.
fn sections<const N: usize>(sections: [(&str, Vec<String>); N]) -> Vec<String> {
    let section = |(heading, lines): (&str, Vec<String>)| {
        let lines = if lines.is_empty() { vec!["(none)".into()] } else { lines };
        [String::new(), heading.into(), String::new()].into_iter().chain(lines)
    };
    sections.into_iter().flat_map(section).skip(1).collect()
}

fn status(node: &Node, sizes: &Sizes) -> Result<Output> {
    let (name, record, memory) = (node.name()?, node.record()?, memory(node)?);
    let overview: Value = node.api()?.get(Path::new("overview"))?;
    let (listeners, alarms) =
        (Listener::of_node(node, &overview, name)?, Alarm::of(std::slice::from_ref(&record)));
    let (installation, totals) = (node.installation()?, &overview["object_totals"]);
    let files = installation.files().unwrap_or_default();
    let it = json!({
        "pid": text(&record["os_pid"]).parse::<u32>().ok(),
        "os": "Linux",
        "uptime": record["uptime"].as_u64().map(|ms| ms / 1000),
        "is_under_maintenance": record["being_drained"],
        "rabbitmq_version": overview["rabbitmq_version"],
        "product_name": overview["product_name"],
        "product_version": overview["product_version"],
        "erlang_version": overview["erlang_full_version"],
        "enabled_plugin_file": installation.plugins_file(node.config())?.to_string_lossy(),
        "active_plugins": record["enabled_plugins"],
        "data_directory": node.config().data_dir()?.to_string_lossy(),
        "config_files": Vec::from_iter(files.iter().map(|it| it.to_string_lossy())),
        "log_files": ["<stderr>"],
        "alarms": alarms,
        "memory": memory,
        "vm_memory_calculation_strategy": "rss",
        "vm_memory_high_watermark_setting": {"absolute": record["mem_limit"]},
        "vm_memory_high_watermark_limit": record["mem_limit"],
        "file_descriptors": {"total_used": record["fd_used"], "total_limit": record["fd_total"]},
        "disk_free_limit": record["disk_free_limit"],
        "disk_free": record["disk_free"],
        "totals": {
            "connection_count": totals["connections"],
            "queue_count": totals["queues"],
            "virtual_host_count": node.list(Path::new("vhosts").query("columns", "name"))?.len(),
        },
        "listeners": listeners,
    });
    let line = |label: &str, value: &Value| format!("{label}: {}", text(value));
    let size = |label: &str, bytes: &Value| format!("{label}: {}", sizes.show(bytes));
    let bullets =
        |list: &Value| Vec::from_iter(items(list).iter().map(|it| format!(" * {}", text(it))));
    let runtime = vec![
        line("OS PID", &it["pid"]),
        line("OS", &it["os"]),
        line("Uptime (seconds)", &it["uptime"]),
        line("Is under maintenance?", &it["is_under_maintenance"]),
        line("Product name", &it["product_name"]),
        line("Product version", &it["product_version"]),
        line("RabbitMQ version", &it["rabbitmq_version"]),
        format!("Node name: {name}"),
    ];
    let plugins = vec![
        line("Enabled plugin file", &it["enabled_plugin_file"]),
        "Enabled plugins:".into(),
        String::new(),
    ];
    let limits = vec![
        size("Total memory used", &record["mem_used"]),
        line("Calculation strategy", &it["vm_memory_calculation_strategy"]),
        size("Memory high watermark setting", &record["mem_limit"]),
        String::new(),
    ];
    let lines = sections([
        ("Runtime", runtime),
        ("Plugins", [plugins, bullets(&it["active_plugins"])].concat()),
        ("Data directory", vec![line("Node data directory", &it["data_directory"])]),
        ("Config files", bullets(&it["config_files"])),
        ("Log file(s)", bullets(&it["log_files"])),
        ("Alarms", alarms.iter().map(Alarm::to_string).collect()),
        ("Memory", [limits, sizes.breakdown(&memory)].concat()),
        (
            "File Descriptors",
            vec![format!("Total: {}, limit: {}", record["fd_used"], record["fd_total"])],
        ),
        (
            "Free Disk Space",
            vec![
                size("Low free disk space watermark", &it["disk_free_limit"]),
                size("Free disk space", &it["disk_free"]),
            ],
        ),
        (
            "Totals",
            vec![
                line("Connection count", &totals["connections"]),
                line("Queue count", &totals["queues"]),
                line("Virtual host count", &it["totals"]["virtual_host_count"]),
            ],
        ),
        ("Listeners", listeners.iter().map(|it| it.line("Interface")).collect()),
    ]);
    Ok(Output::Report(lines, it))
}

fn cluster_status(node: &Node) -> Result<Output> {
    let (nodes, flags) = (node.nodes()?, node.list(Path::new("feature-flags"))?);
    let overview: Value = node.api()?.get(Path::new("overview"))?;
    let running = BTreeMap::from_iter(
        nodes.iter().filter(|it| it["running"] == true).map(|it| (text(&it["name"]), it)),
    );
    let each = |make: &dyn Fn(&Value) -> Value| {
        BTreeMap::from_iter(running.iter().map(|(name, it)| (name, make(it))))
    };
    let maintenance = each(&|it| {
        if it["being_drained"] == true { "marked for maintenance" } else { "not under maintenance" }
            .into()
    });
    let cores = each(&|it| it["processors"].clone());
    let mut partitions = each(&|it| it["partitions"].clone());
    partitions.retain(|_, unreachable| !items(unreachable).is_empty());
    let listeners =
        running.keys().map(|name| Ok((name, Listener::of_node(node, &overview, name)?)));
    let (listeners, alarms) = (listeners.collect::<Result<BTreeMap<_, _>>>()?, Alarm::of(&nodes));
    let names = Vec::from_iter(nodes.iter().map(|it| text(&it["name"])));
    let [level, product, version] =
        ["rabbitmq_version", "product_name", "product_version"].map(|it| text(&overview[it]));
    let by_node = |label: &str, values: &BTreeMap<&String, Value>| {
        Vec::from_iter(
            values.iter().map(|(name, value)| format!("Node: {name}, {label}: {}", text(value))),
        )
    };
    let all_cores: u64 = cores.values().filter_map(Value::as_u64).sum();
    let lines = sections([
        (
            "Basics",
            vec![
                format!("Cluster name: {}", text(&overview["cluster_name"])),
                format!("Total CPU cores available cluster-wide: {all_cores}"),
            ],
        ),
        ("Disk Nodes", names.clone()),
        ("Running Nodes", running.keys().cloned().collect()),
        (
            "Versions",
            running
                .keys()
                .map(|name| format!("{name}: RabbitMQ {level} as {product} {version}"))
                .collect(),
        ),
        ("CPU Cores", by_node("available CPU cores", &cores)),
        ("Maintenance status", by_node("status", &maintenance)),
        ("Alarms", alarms.iter().map(Alarm::to_string).collect()),
        ("Network Partitions", by_node("cannot communicate with", &partitions)),
        (
            "Listeners",
            listeners
                .values()
                .flatten()
                .map(|it| it.line(&format!("Node: {}, interface", it.node)))
                .collect(),
        ),
        (
            "Feature flags",
            flags
                .iter()
                .map(|it| format!("Flag: {}, state: {}", text(&it["name"]), text(&it["state"])))
                .collect(),
        ),
    ]);
    let json = json!({
        "cluster_name": overview["cluster_name"],
        "disk_nodes": names,
        "ram_nodes": [],
        "running_nodes": Vec::from_iter(running.keys()),
        "versions": each(&|_| json!({"rabbitmq_name": product, "rabbitmq_version": level, "erlang_version": overview["erlang_version"]})),
        "cpu_cores": cores,
        "maintenance_status": maintenance,
        "alarms": alarms,
        "partitions": partitions,
        "listeners": listeners,
        "feature_flags": flags,
    });
    Ok(Output::Report(lines, json))
}

impl Command {
    pub(super) fn run(self, node: &Node) -> Result<Output> {
        let version = |level: String| {
            Output::Report(vec![level.clone()], json!({"result": "ok", "value": level}))
        };
        match self {
            Self::Status(sizes) => {
                node.announce(format_args!("Status of node {} ...", node.name()?))?;
                status(node, &sizes)
            }
            Self::ClusterStatus => {
                node.announce(format_args!("Cluster status of node {} ...", node.name()?))?;
                cluster_status(node)
            }
            Self::Listeners => {
                let (name, listeners) = (node.name()?, Listener::of(node)?);
                node.announce(format_args!(
                    "Asking node {name} to report its protocol listeners ..."
                ))?;
                let lines = listeners.iter().map(|it| it.line("Interface")).collect();
                Ok(Output::Report(
                    lines,
                    json!({"result": "ok", "node": name, "listeners": listeners}),
                ))
            }
            Self::MemoryBreakdown(sizes) => {
                node.announce(format_args!(
                    "Reporting memory breakdown on node {}...",
                    node.name()?
                ))?;
                memory(node).map(|memory| Output::Report(sizes.breakdown(&memory), memory))
            }
            Self::Version => Ok(version(RABBITMQ_LEVEL.into())),
            Self::ServerVersion => {
                node.announce(format_args!(
                    "Asking node {} for its RabbitMQ version...",
                    node.name()?
                ))?;
                Ok(version(text(
                    &node.api()?.get::<Value>(Path::new("overview"))?["rabbitmq_version"],
                )))
            }
        }
    }
}
