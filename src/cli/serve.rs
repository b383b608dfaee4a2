//! `leveret serve`.

use std::net::{SocketAddr, TcpListener};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;

use super::perf::Cpus;
use crate::admin;
use crate::config::{MIB, SHARDS_MAX, Settings};
use crate::runtime::{self, host};

/// The program itself takes about half of this.
const MEMORY_MIN_BYTES: usize = 32 * MIB;
/// A shard's read buffers and scratch space take about half of this.
const SHARD_MEMORY_MIN_BYTES: usize = 4 * MIB;

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// Where to listen for AMQP
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:5672")]
    listen: SocketAddr,
    /// Where to serve the management API; metrics are 20 ports above [default: 127.0.0.1:15672]
    #[arg(long, value_name = "ADDR")]
    http: Option<SocketAddr>,
    #[command(flatten)]
    data: DataDir,
    /// How many shards to run [default: one for each CPU that the process may use]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=SHARDS_MAX as i64))]
    cores: Option<u16>,
    /// The CPUs to pin the shards to, such as 0,2-5
    #[arg(long, value_name = "LIST")]
    cpus: Option<Cpus>,
    /// The most memory to use, such as 256MiB [default: 40% of the machine's or the cgroup's]
    #[arg(long, value_name = "SIZE")]
    memory_limit: Option<ByteSize>,
}

#[derive(clap::Args)]
pub(super) struct DataDir {
    /// Where messages and definitions are kept [default: $XDG_DATA_HOME/leveret]
    #[arg(long, value_name = "DIR")]
    data_dir: Option<PathBuf>,
}

impl DataDir {
    pub(super) fn path(self) -> Result<PathBuf> {
        let default = || dirs::data_dir().map(|home| home.join("leveret"));
        self.data_dir.or_else(default).context("this user has no home folder; give --data-dir")
    }
}

/// An address that the operator did not choose may well be another broker's.
fn bind_http(what: &str, address: SocketAddr, is_chosen: bool) -> Result<Vec<TcpListener>> {
    match TcpListener::bind(address)
        .with_context(|| format!("cannot listen for {what} on {address}"))
    {
        Err(error) if !is_chosen => {
            tracing::warn!("{error:#}; choose another address with --http");
            Ok(Vec::new())
        }
        bound => Ok(vec![bound?]),
    }
}

pub(super) fn run(arguments: Arguments) -> Result<ExitCode> {
    tracing_subscriber::fmt()
        .with_writer(std::io::stderr)
        .with_target(false)
        .log_internal_errors(false)
        .init();
    let (cpus, usable) = match arguments.cpus {
        Some(Cpus(cpus)) => (cpus.clone(), cpus.len()),
        None => (host::cpus(), host::parallelism()),
    };
    let shards = arguments.cores.unwrap_or(usable.min(SHARDS_MAX) as u16);
    let needed_bytes = MEMORY_MIN_BYTES.max(usize::from(shards) * SHARD_MEMORY_MIN_BYTES);
    let memory_limit_bytes = match arguments.memory_limit {
        Some(limit) => limit.as_u64() as usize,
        None => needed_bytes.max((host::memory_bytes()? / 5 * 2) as usize),
    };
    ensure!(
        memory_limit_bytes >= needed_bytes,
        "{shards} cores need a --memory-limit of at least {}MiB",
        needed_bytes / MIB
    );
    let settings = Settings { shards, memory_limit_bytes, ..Settings::default() };
    let http = arguments.http.unwrap_or(([127, 0, 0, 1], 15672).into());
    let metrics_port = match http.port() {
        0 => 0,
        port => port.checked_add(20).context("--http leaves no port for the metrics")?,
    };
    let admin = admin::Options {
        http: bind_http("HTTP", http, arguments.http.is_some())?,
        metrics: bind_http("metrics", (http.ip(), metrics_port).into(), false)?,
        ..Default::default()
    };
    let options = runtime::Options {
        defaults: Default::default(),
        listen: arguments.listen,
        data_dir: arguments.data.path()?,
        cpus,
        settings,
    };
    runtime::serve(options, |broker| admin::start(admin, broker))?;
    Ok(ExitCode::SUCCESS)
}
