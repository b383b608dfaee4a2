//! The node that a command is for, and the flags that all commands take.

use std::cell::OnceCell;
use std::fmt::Display;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::exit::Code;
use super::output::{Format, Output, Printer};
use crate::cli::config::rabbitmq::Installation;
use crate::cli::config::{Config, Layers};
use crate::cli::manage::api::{Api, Path};
use crate::cli::manage::arguments::name;
use crate::runtime::control_socket::{self, Phase};

const DEFAULT_TIMEOUT_SECONDS: u64 = 60;
/// A longer timeout is as good as none.
const TIMEOUT_MAX_SECONDS: u64 = 1 << 30;
const POLL_INTERVAL: Duration = Duration::from_millis(50);

#[derive(clap::Args)]
#[command(next_help_heading = "For all commands")]
pub(super) struct CommonOptions {
    /// Fail unless the broker is or knows this node, such as rabbit or rabbit@mq1
    #[arg(long, short, global = true)]
    node: Option<String>,
    #[arg(long, short = 'p', default_value = "/", value_parser = name, global = true)]
    vhost: String,
    /// Do not say what is being done
    #[arg(long, short, global = true)]
    quiet: bool,
    /// Neither that, nor a table's heading
    #[arg(long, short, global = true)]
    silent: bool,
    #[arg(long, global = true)]
    no_table_headers: bool,
    #[arg(long, global = true, hide = true)]
    table_headers: bool,
    #[arg(long, default_value = "table", global = true)]
    formatter: Format,
    /// How long to wait. A negative one is for ever
    #[arg(long, short, value_name = "SECONDS", allow_negative_numbers = true, global = true)]
    timeout: Option<i64>,
    // These two are for Erlang's distribution, in whose place is the socket.
    #[arg(long, short, global = true, hide = true)]
    longnames: bool,
    #[arg(long, global = true, hide = true)]
    erlang_cookie: Option<String>,
}

pub(super) struct Node {
    options: CommonOptions,
    printer: Printer,
    /// Without what is in RabbitMQ's files, so that a mistake there does not fail a probe.
    config: Config,
    api: Api,
    /// Set once the broker has answered, and has turned out to be the one that was meant.
    name: OnceCell<String>,
}

/// Whether `asked` is the node's name, with or without the host. `localhost` is the broker's own.
fn is_named(node: &str, asked: &str, own: &str) -> bool {
    let short = |name: &str| {
        name.split_once('@').map(|(prefix, host)| {
            (prefix.to_owned(), host.split('.').next().unwrap_or_default().to_ascii_lowercase())
        })
    };
    let prefix = node.split('@').next();
    match asked.split_once('@') {
        None => node == own && prefix == Some(asked),
        Some((asked, "localhost" | "127.0.0.1")) => node == own && prefix == Some(asked),
        Some((_, host)) if host.parse::<std::net::IpAddr>().is_ok() => node == asked,
        Some(_) => short(node) == short(asked),
    }
}

impl CommonOptions {
    fn timeout(&self, default_seconds: u64) -> Duration {
        let seconds = self.timeout.map_or(default_seconds, |it| it.try_into().unwrap_or(u64::MAX));
        Duration::from_secs(seconds.clamp(1, TIMEOUT_MAX_SECONDS))
    }
}

impl Node {
    pub(super) fn new(options: CommonOptions) -> Result<Self> {
        let config = Layers::of_rabbitmq_command()?.parse()?;
        let printer = Printer {
            format: options.formatter,
            is_quiet: options.quiet || options.silent,
            has_headings: !options.silent && !options.no_table_headers,
        };
        let api = Api::local(config.data_dir()?, options.timeout(DEFAULT_TIMEOUT_SECONDS));
        Ok(Self { options, printer, config, api, name: OnceCell::new() })
    }

    pub(super) fn config(&self) -> &Config {
        &self.config
    }

    pub(super) fn installation(&self) -> Result<Installation> {
        Installation::new(self.config.rabbitmq_dir.clone())
    }

    pub(super) fn vhost(&self) -> &str {
        &self.options.vhost
    }

    pub(super) fn timeout(&self, default_seconds: u64) -> Duration {
        self.options.timeout(default_seconds)
    }

    /// Whether the node that is meant is there, and does not serve yet.
    pub(super) fn is_starting(&self) -> bool {
        let own = self.configured_name();
        self.options.node.as_ref().is_none_or(|asked| is_named(&own, asked, &own))
            && self.config.data_dir().is_ok_and(|it| control_socket::phase(&it) == Phase::Starting)
    }

    /// Returns once the node serves or has ended.
    pub(super) fn outwait_start(&self) -> Result<()> {
        self.retry(DEFAULT_TIMEOUT_SECONDS, || match self.is_starting() {
            true => Err(Code::TimedOut.because("the broker is still starting")),
            false => Ok(()),
        })
    }

    /// The broker's own name, its listeners, and whether those are suspended.
    pub(super) fn own_state(&self) -> Result<Value> {
        self.api.get(Path::new("control/node"))
    }

    /// Fails unless the broker answers, and `--node` is in its cluster.
    pub(super) fn name(&self) -> Result<&str> {
        if let Some(name) = self.name.get() {
            return Ok(name);
        }
        let mut name = self.own_state()?["name"].as_str().context("it has no name")?.to_owned();
        // Listing the nodes waits for any that is frozen, which must not slow a probe of this one.
        if let Some(asked) = self.options.node.as_ref().filter(|it| !is_named(&name, it, &name)) {
            let nodes: Vec<Value> = self.api.get(Path::new("nodes"))?;
            let mut names = nodes.iter().filter_map(|it| it["name"].as_str());
            let found = names.find(|it| is_named(it, asked, &name));
            let found = found.with_context(|| {
                format!("unable to perform an operation on node '{asked}': this is {name}")
            })?;
            name = found.into();
        }
        Ok(self.name.get_or_init(|| name))
    }

    /// The name as far as it is known without the broker.
    pub(super) fn expected_name(&self) -> String {
        let known = self.name.get().or(self.options.node.as_ref()).cloned();
        known.unwrap_or_else(|| self.configured_name())
    }

    fn configured_name(&self) -> String {
        match self.installation().ok().and_then(|it| it.variable("NODENAME")) {
            Some(given) if given.contains('@') => given,
            Some(prefix) => format!("{prefix}@{}", self.config.node_name()),
            None => self.config.full_node_name(),
        }
    }

    pub(super) fn api(&self) -> Result<&Api> {
        self.name().map(|_| &self.api)
    }

    /// For what acts on one process, which must be the one behind the socket.
    pub(super) fn own_api(&self) -> Result<&Api> {
        let name = self.name()?;
        ensure!(self.own_state()?["name"] == name, "run this on the machine of {name}");
        Ok(&self.api)
    }

    pub(super) fn list(&self, path: Path) -> Result<Vec<Value>> {
        self.api()?.get(path)
    }

    pub(super) fn nodes(&self) -> Result<Vec<Value>> {
        self.list(Path::new("nodes"))
    }

    /// Its entry among [`Self::nodes`].
    pub(super) fn record(&self) -> Result<Value> {
        let name = self.name()?;
        let found =
            self.api.find(Path::new("nodes").name(name))?.filter(|it| it["running"] == true);
        found.with_context(|| format!("RabbitMQ is not running on node {name}"))
    }

    /// Fails unless the node answers. The broker itself is asked only whether its cores do, so this
    /// passes while it does not reach its cluster.
    pub(super) fn ping(&self) -> Result<()> {
        match self.own_state()?["name"] == self.name()? {
            true => self.api.get::<Value>(Path::new("control/ping")).map(drop),
            false => self.record().map(drop),
        }
    }

    /// A path that ends with `--vhost`, which must exist.
    pub(super) fn in_vhost(&self, kind: &str) -> Result<Path> {
        self.require_vhost(self.vhost(), Code::BadData).map(|()| Path::new(kind).name(self.vhost()))
    }

    pub(super) fn require_vhost(&self, vhost: &str, code: Code) -> Result<()> {
        // Unlike the vhost itself, this needs no statistics.
        let found = self.api()?.find(Path::new("vhost-limits").name(vhost))?;
        found
            .map(drop)
            .ok_or_else(|| code.because(format_args!("Virtual host '{vhost}' does not exist")))
    }

    pub(super) fn require_user(&self, user: &str, code: Code) -> Result<Value> {
        let found = self.api()?.find(Path::new("users").name(user))?;
        found.ok_or_else(|| code.because(format_args!("User \"{user}\" does not exist")))
    }

    /// Repeats `attempt` until it succeeds, and gives its last error once the time is up.
    pub(super) fn retry<T>(
        &self,
        default_seconds: u64,
        mut attempt: impl FnMut() -> Result<T>,
    ) -> Result<T> {
        let deadline = Instant::now() + self.timeout(default_seconds);
        loop {
            match attempt() {
                Err(_) if Instant::now() < deadline => std::thread::sleep(POLL_INTERVAL),
                outcome => return outcome,
            }
        }
    }

    /// Says what is being done.
    pub(super) fn announce(&self, text: impl Display) -> Result<()> {
        self.printer.announce(&text.to_string())
    }

    pub(super) fn print(&self, output: Output) -> Result<()> {
        self.printer.print(output, &self.expected_name())
    }
}

#[cfg(test)]
mod tests {
    use super::is_named;

    #[test]
    fn a_name_without_a_host_is_only_the_brokers_own() {
        let is_meant =
            |asked| ["rabbit@a", "rabbit@b"].map(|node| is_named(node, asked, "rabbit@a"));
        assert_eq!(
            ["rabbit", "rabbit@localhost", "rabbit@A.example.com"].map(is_meant),
            [[true, false]; 3]
        );
        assert_eq!(is_meant("rabbit@b"), [false, true]);
        assert_eq!(["hare", "hare@a", "rabbit@c"].map(is_meant), [[false; 2]; 3]);
    }
}
