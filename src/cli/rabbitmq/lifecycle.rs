//! Waiting for the broker, taking it out of service, and stopping it.

use std::io;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::Subcommand;
use rustix::process::{Pid, test_kill_process};
use serde_json::{Value, json};

use super::exit::Code;
use super::node::Node;
use super::output::Output;
use super::queues::close_connections;
use crate::cli::manage::api::{Path, Refusal};
use crate::cli::manage::arguments::name;
use crate::runtime::control_socket;

#[derive(Subcommand)]
#[command(rename_all = "snake_case")]
pub(super) enum Command {
    /// Wait for a pid file, and then until clients are served
    Wait {
        #[arg(required_unless_present = "pid")]
        pid_file: Option<PathBuf>,
        #[arg(long, short = 'P', conflicts_with = "pid_file")]
        pid: Option<i32>,
    },
    /// Wait until clients are served
    AwaitStartup,
    /// Wait until so many nodes are running
    AwaitOnlineNodes { count: usize },
    /// Wait until no queue would lose its quorum with this node
    #[command(alias = "await_online_synchronized_mirror")]
    AwaitOnlineQuorumPlusOne,
    /// Succeed if the broker is running
    StartApp,
    /// Stop the broker, and wait until it has ended
    Stop {
        pid_file: Option<PathBuf>,
        /// Succeed if it is not running
        #[arg(long)]
        idempotent: bool,
    },
    /// The same as stop
    Shutdown {
        #[arg(long = "no-wait")]
        no_wait: bool,
        #[arg(long, hide = true)]
        wait: bool,
    },
    /// Refuse new AMQP connections
    SuspendListeners,
    /// Accept them again
    ResumeListeners,
    /// Enter maintenance mode: refuse new AMQP connections, and close those that are open
    Drain,
    /// Leave maintenance mode, as a restart does too
    Revive,
    /// Change the log's level until the next start
    SetLogLevel { level: String },
    /// Succeed for `all`, and for a flag that leveret has
    EnableFeatureFlag {
        #[arg(value_parser = name)]
        flag: String,
        #[arg(long = "opt-in", alias = "experimental", hide = true)]
        opt_in: bool,
    },
}

fn timed_out(node: &Node, operation: &str, cause: &anyhow::Error) -> anyhow::Error {
    Code::TimedOut.because(format_args!(
        "operation {operation} on node {} timed out: {cause:#}",
        node.expected_name()
    ))
}

fn wait(node: &Node, pid_file: Option<PathBuf>, pid: Option<i32>) -> Result<()> {
    if let Some(file) = &pid_file {
        node.announce(format_args!("Waiting for pid file '{}' to appear", file.display()))?;
    }
    let read_pid = || -> Result<Option<i32>> {
        let Some(file) = &pid_file else { return Ok(pid) };
        // RabbitMQ writes one that is named after the node unasked, and leveret does not.
        let is_usual = file.file_name().is_some_and(|it| it.as_encoded_bytes().contains(&b'@'));
        match std::fs::read_to_string(file) {
            Err(_) if is_usual => Ok(None),
            text => Ok(Some(text.context("there is no pid file")?.trim().parse()?)),
        }
    };
    // A file may be left from an earlier run, so only a pid that was given is known to have ended.
    let has_ended = || {
        pid.and_then(Pid::from_raw)
            .is_some_and(|it| test_kill_process(it) == Err(rustix::io::Errno::SRCH))
    };
    let attempt =
        || if has_ended() { Ok(None) } else { read_pid().and_then(|_| node.name()).map(Some) };
    let name = node.retry(10, attempt).map_err(|cause| timed_out(node, "wait", &cause))?;
    let name = name.context("process_not_running")?;
    node.announce(format_args!("Applications 'rabbit_and_plugins' are running on node '{name}'"))
}

fn stop(node: &Node, waits: bool) -> Result<()> {
    let data_dir = node.config().data_dir()?;
    let api = node.own_api()?;
    let mut watch = control_socket::connect(&data_dir);
    match api.post(Path::new("control/stop"), json!({})) {
        // The process may end before its answer is written.
        Err(error) if error.is::<Refusal>() => return Err(error),
        _ if !waits => return Ok(()),
        _ => {}
    }
    // A connection ends with the process, or earlier because it has been idle.
    while let Ok(mut stream) = watch {
        _ = io::copy(&mut stream, &mut io::sink());
        watch = control_socket::connect(&data_dir);
    }
    Ok(())
}

impl Command {
    /// Whether it waits for the start by itself, with a time limit of its own.
    pub(super) fn awaits_start(&self) -> bool {
        matches!(self, Self::Wait { .. } | Self::AwaitStartup | Self::AwaitOnlineNodes { .. })
    }

    pub(super) fn run(self, node: &Node) -> Result<Output> {
        let control = |what| Path::new("control").name(what);
        match self {
            Self::Wait { pid_file, pid } => wait(node, pid_file, pid)?,
            Self::AwaitStartup => _ = node.retry(300, || node.name())?,
            Self::AwaitOnlineNodes { count } => {
                let (name, seconds) = (node.expected_name(), node.timeout(300).as_secs());
                if !node.is_starting() {
                    node.name()?;
                }
                node.announce(format_args!(
                    "Will wait for at least {count} nodes to join the cluster of {name}. Timeout: {seconds} seconds."
                ))?;
                let attempt = || {
                    ensure!(
                        node.nodes()?.iter().filter(|it| it["running"] == true).count() >= count
                    );
                    Ok(())
                };
                node.retry(300, attempt).map_err(|_| {
                    Code::Software.because(format_args!(
                        "Error: timed out while waiting. Not enough nodes joined {name}'s cluster."
                    ))
                })?;
            }
            Self::AwaitOnlineQuorumPlusOne => {
                let (api, seconds) = (node.own_api()?, node.timeout(120).as_secs());
                node.announce(format_args!(
                    "Will wait for a quorum + 1 of nodes to be online for all quorum queues and streams for {seconds} seconds..."
                ))?;
                node.retry(120, || {
                    api.get::<Value>(Path::new("health/checks/node-is-quorum-critical"))
                })?;
            }
            Self::StartApp => node.announce(format_args!("Starting node {} ...", node.name()?))?,
            Self::Stop { idempotent: true, .. } if node.own_state().is_err() => {}
            Self::Stop { .. } => {
                node.announce(format_args!("Stopping and halting node {} ...", node.name()?))?;
                stop(node, true)?;
            }
            Self::Shutdown { no_wait, .. } => {
                node.announce(format_args!("Shutting down RabbitMQ node {} ...", node.name()?))?;
                stop(node, !no_wait)?;
            }
            Self::SuspendListeners => {
                node.announce(format_args!(
                    "Will suspend client connection listeners on node {}. The node will no longer accept client connections!",
                    node.name()?
                ))?;
                node.own_api()?.put(control("suspension"), json!({}))?;
            }
            Self::ResumeListeners => {
                node.announce(format_args!(
                    "Will resume client connection listeners on node {}. The node will now accept client connections",
                    node.name()?
                ))?;
                node.own_api()?.delete(control("suspension"))?;
            }
            Self::Drain => {
                let name = node.name()?;
                node.announce(format_args!(
                    "Will put node {name} into maintenance mode. The node will no longer serve any client traffic!"
                ))?;
                node.own_api()?.put(control("maintenance"), json!({}))?;
                close_connections(node, "Node was put into maintenance mode", |it| {
                    it["node"] == name
                })?;
            }
            Self::Revive => {
                node.announce(format_args!(
                    "Will put node {} back into regular operating mode. The node will again serve client traffic and host primary queue replicas.",
                    node.name()?
                ))?;
                node.own_api()?.delete(control("maintenance"))?;
            }
            Self::SetLogLevel { level } => {
                node.announce(format_args!("Setting log level to \"{level}\" ..."))?;
                let level = crate::cli::config::rabbitmq::level(&level)?;
                let level =
                    level.parse::<tracing::Level>().map_err(|it| Code::BadData.because(it))?;
                node.own_api()?.put(control("log-level").name(level.as_str()), json!({}))?;
            }
            Self::EnableFeatureFlag { flag, .. } => {
                let flags = node.list(Path::new("feature-flags"))?;
                let which = if flag == "all" {
                    "all feature flags".into()
                } else {
                    format!("feature flag \"{flag}\"")
                };
                node.announce(format_args!("Enabling {which} ..."))?;
                if flag != "all" && flags.iter().all(|it| it["name"] != flag) {
                    return Err(Code::Usage.because(format_args!(
                        "This feature flag is not supported by node {}",
                        node.name()?
                    )));
                }
            }
        }
        Ok(Output::Nothing)
    }
}
