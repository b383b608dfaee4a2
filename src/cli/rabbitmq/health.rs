//! Health checks. One that fails exits with 69.

use std::net::{IpAddr, TcpStream};

use anyhow::{Context, Result, ensure};
use clap::Subcommand;
use serde_json::{Value, json};

use super::node::Node;
use super::output::Output;
use super::status::{Alarm, Listener};
use crate::cli::manage::api::Path;
use crate::cli::manage::arguments::name;

#[derive(Subcommand)]
#[command(rename_all = "snake_case")]
pub(super) enum Command {
    /// Succeed if the broker is starting, or every core answers
    Ping,
    /// Succeed if the broker has started, and every core answers
    #[command(visible_aliases = ["is_running", "node_health_check"])]
    CheckRunning,
    /// Say whether the broker is starting
    IsBooting,
    /// List the alarms, which block publishers
    Alarms,
    /// Fail if any node has an alarm
    CheckAlarms,
    /// Fail if this node has one
    CheckLocalAlarms,
    /// Connect to every listener
    CheckPortConnectivity {
        /// [default: each listener's own]
        #[arg(long)]
        address: Option<IpAddr>,
    },
    /// Fail unless something listens on this port
    CheckPortListener { port: u16 },
    /// Fail unless something listens for this protocol
    CheckProtocolListener {
        #[arg(value_parser = name)]
        protocol: String,
    },
    /// Fail if a queue is stopped by damaged files
    CheckVirtualHosts,
    /// Fail if the broker's certificate expires soon
    CheckCertificateExpiration {
        #[arg(long, default_value_t = 4)]
        within: u32,
        #[arg(long, default_value = "weeks", value_parser = ["days", "weeks", "months", "years"])]
        unit: String,
    },
    /// Fail until the definitions are loaded
    #[command(alias = "check_if_metadata_store_is_initialized_with_data")]
    CheckIfMetadataStoreIsInitialized,
    /// Fail if a queue would lose its quorum with this node
    #[command(alias = "check_if_node_is_mirror_sync_critical")]
    CheckIfNodeIsQuorumCritical,
    /// Fail if a quorum queue has no leader
    CheckForQuorumQueuesWithoutAnElectedLeader {
        #[arg(default_value = ".*", value_parser = name)]
        pattern: String,
        #[arg(long = "across-all-vhosts")]
        across_all_vhosts: bool,
    },
}

fn ask(node: &Node, check: Path) -> Result<()> {
    node.own_api()?.get::<Value>(check).map(drop)
}

fn check(name: &str) -> Path {
    Path::new(&format!("health/checks/{name}"))
}

fn connect_to_all(node: &Node, address: Option<IpAddr>) -> Result<String> {
    let name = node.name()?;
    node.announce(format_args!(
        "Testing TCP connections to all active listeners on node {name} ..."
    ))?;
    let listeners = Listener::of(node)?;
    for Listener { interface, port, .. } in &listeners {
        // The kernel takes an unspecified address for loopback.
        let address = (address.unwrap_or(*interface), *port).into();
        TcpStream::connect_timeout(&address, node.timeout(30))
            .with_context(|| format!("Connection to port {port} on node {name} failed"))?;
    }
    Ok(format!("Successfully connected to ports {} on node {name}", ports(&listeners)))
}

fn ports(listeners: &[Listener]) -> String {
    let ports = std::collections::BTreeSet::from_iter(listeners.iter().map(|it| it.port));
    Vec::from_iter(ports.iter().map(u16::to_string)).join(", ")
}

fn check_alarms(nodes: &[Value], verdict: String) -> Result<String> {
    let alarms = Vec::from_iter(Alarm::of(nodes).iter().map(Alarm::to_string));
    ensure!(alarms.is_empty(), "{}", alarms.join("\n"));
    Ok(verdict)
}

impl Command {
    pub(super) fn run(self, node: &Node) -> Result<Output> {
        let is_starting = matches!(self, Self::Ping | Self::IsBooting) && node.is_starting();
        let name = &if is_starting { node.expected_name() } else { node.name()?.into() };
        let no_alarms = format!("Node {name} reported no alarms, local or clusterwide");
        let verdict = match self {
            Self::Ping => {
                node.announce(format_args!(
                    "Will ping {name}. Timeout: {} ms.",
                    node.timeout(60).as_millis()
                ))?;
                if !is_starting {
                    node.ping()?;
                }
                "Ping succeeded".into()
            }
            Self::CheckRunning => {
                node.announce(format_args!("Checking if RabbitMQ is running on node {name} ..."))?;
                node.record()
                    .map(|_| format!("RabbitMQ on node {name} is fully booted and running"))?
            }
            Self::IsBooting => {
                node.announce(format_args!("Asking node {name} for its boot status ..."))?;
                let state = match is_starting {
                    true => "booting",
                    false => {
                        "fully booted (check with is_running), stopped or has not started booting yet"
                    }
                };
                format!("RabbitMQ on node {name} is {state}")
            }
            Self::Alarms => {
                node.announce(format_args!(
                    "Asking node {name} to report any known resource alarms ..."
                ))?;
                let alarms = Alarm::of(&node.nodes()?);
                let mut lines = Vec::from_iter(alarms.iter().map(Alarm::to_string));
                lines.extend(alarms.is_empty().then_some(no_alarms));
                return Ok(Output::Report(
                    lines,
                    json!({"result": "ok", "node": name, "alarms": alarms}),
                ));
            }
            Self::CheckAlarms => {
                node.announce(format_args!(
                    "Asking node {name} to report any local resource alarms ..."
                ))?;
                check_alarms(&node.nodes()?, no_alarms)?
            }
            Self::CheckLocalAlarms => {
                node.announce(format_args!(
                    "Asking node {name} to report any local resource alarms ..."
                ))?;
                check_alarms(&[node.record()?], format!("Node {name} reported no local alarms"))?
            }
            Self::CheckPortConnectivity { address } => connect_to_all(node, address)?,
            Self::CheckPortListener { port } => {
                node.announce(format_args!(
                    "Asking node {name} if there's an active listener on port {port} ..."
                ))?;
                let listeners = Listener::of(node)?;
                ensure!(
                    listeners.iter().any(|it| it.port == port),
                    "No listener for port {port} is active on node {name}. Found listeners that use the following ports: {}",
                    ports(&listeners)
                );
                format!("A listener for port {port} is running on node {name}.")
            }
            Self::CheckProtocolListener { protocol } => {
                node.announce(format_args!(
                    "Asking node {name} if there's an active listener for protocol {protocol} ..."
                ))?;
                let is_suspended = protocol.to_lowercase().starts_with("amqp")
                    && node.own_state()?["listeners_suspended"] == true;
                ensure!(!is_suspended, "The listeners of node {name} are suspended");
                ask(node, check("protocol-listener").name(&protocol))?;
                format!("A listener for protocol {protocol} is running on node {name}.")
            }
            Self::CheckVirtualHosts => {
                node.announce(format_args!(
                    "Checking if all vhosts are running on node {name} ..."
                ))?;
                ask(node, check("virtual-hosts"))?;
                format!("Node {name} reported all vhosts as running")
            }
            Self::CheckCertificateExpiration { within, unit } => {
                node.announce(format_args!(
                    "Checking certificate expiration for all certificates on node {name} ..."
                ))?;
                ask(node, check("certificate-expiration").name(&within.to_string()).name(&unit))?;
                format!("No certificates are expiring within {within} {unit}.")
            }
            Self::CheckIfMetadataStoreIsInitialized => {
                node.announce(format_args!(
                    "Checking if metadata store on node {name} has finished initializing ..."
                ))?;
                ask(node, check("metadata-store/initialized"))?;
                format!("Metadata store on node {name} has completed its initialization")
            }
            Self::CheckIfNodeIsQuorumCritical => {
                node.announce(format_args!(
                    "Checking if node {name} is critical for quorum of any queues/streams ..."
                ))?;
                ask(node, check("node-is-quorum-critical"))?;
                match node.nodes()?.len() {
                    1 => format!(
                        "Node {name} seems to be the only one in a single node cluster, the check does not apply"
                    ),
                    _ => format!("Node {name} reported no queues/streams with minimum quorum"),
                }
            }
            Self::CheckForQuorumQueuesWithoutAnElectedLeader { pattern, across_all_vhosts } => {
                let (all, vhost) = (check("quorum-queues-without-elected-leaders"), node.vhost());
                let (path, place) = match across_all_vhosts {
                    true => (all.name("all-vhosts"), "across all vhosts".into()),
                    false => (all.name("vhost").name(vhost), format!("in vhost {vhost}")),
                };
                node.announce(format_args!(
                    "Checking leader replicas of quorum queues matching '{pattern}' {place} ..."
                ))?;
                ask(node, path.name("pattern").name(&pattern))?;
                format!(
                    "Node {name} reported all quorum queue as having responsive leader replicas"
                )
            }
        };
        Ok(Output::Message(verdict))
    }
}
