//! A leveret or a relay that is started here for one run.

use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, bail};
use percent_encoding::{NON_ALPHANUMERIC, percent_encode};
use rustix::process::{Signal, set_parent_process_death_signal};
use tempfile::TempDir;

use crate::cli::config;
use crate::cpus;
use crate::load::Workload;
use crate::protocol::amqp091::client::Address;

/// How a server is reached, and what it logs as it starts.
struct Startup {
    scheme: &'static str,
    /// The words before its address.
    listening: &'static str,
    ready: &'static str,
}

const RELAY: Startup =
    Startup { scheme: "relay", listening: "relaying on ", ready: "relaying on " };
const AMQP: Startup = Startup {
    scheme: "amqp",
    listening: "listening for AMQP on ",
    ready: "Server startup complete",
};
const AMQPS: Startup = Startup { scheme: "amqps", listening: "listening for AMQPS on ", ..AMQP };

/// A server for one run. It is killed when dropped.
pub struct Server {
    child: Child,
    endpoint: String,
    scheme: &'static str,
    /// The URI's options, with their `?`.
    query: String,
    /// Dropped after the child has gone.
    _data: Option<TempDir>,
}

impl Server {
    pub fn relay(cpus: &[usize], workload: &Workload) -> Result<Self> {
        let mut command = Command::new(std::env::current_exe()?);
        command.args(["perf", "relay"]).args(workload.spin.then_some("--spin"));
        Self::start(command, cpus, RELAY, None)
    }

    pub fn leveret(
        binary: &Path,
        options: &[String],
        cpus: &[usize],
        folder: &Path,
        workload: &Workload,
    ) -> Result<Self> {
        let data = TempDir::with_prefix_in("leveret-perf-", folder)
            .with_context(|| format!("cannot write in {}", folder.display()))?;
        let list = cpus.iter().map(usize::to_string).collect::<Vec<_>>().join(",");
        let mut command = Command::new(binary);
        command.args(["serve", "--cores", &cpus.len().to_string(), "--cpus", &list]);
        // Only `options` configure the server. They can override a variable, but not a flag.
        config::variables().iter().for_each(|(name, _)| _ = command.env_remove(name));
        command.env("LEVERET_HTTP", "127.0.0.1:0");
        command.arg("--data-dir").arg(data.path().join("data")).args(options);
        if !workload.tls {
            return Self::start(command, cpus, AMQP, Some(data));
        }
        let made = rcgen::generate_simple_self_signed(["127.0.0.1".into()])?;
        let [cert, key] = ["cert.pem", "key.pem"].map(|name| data.path().join(name));
        std::fs::write(&cert, made.cert.pem())?;
        std::fs::write(&key, made.signing_key.serialize_pem())?;
        command.args(["--tls-listen", "127.0.0.1:0", "--tls-cert"]).arg(&cert);
        command.arg("--tls-key").arg(key);
        let mut server = Self::start(command, cpus, AMQPS, Some(data))?;
        let path = percent_encode(cert.as_os_str().as_encoded_bytes(), NON_ALPHANUMERIC);
        server.query = format!("?cacertfile={path}");
        Ok(server)
    }

    /// Returns once the server is ready.
    fn start(
        mut command: Command,
        cpus: &[usize],
        Startup { scheme, listening, ready }: Startup,
        data: Option<TempDir>,
    ) -> Result<Self> {
        // A process group of its own spares the server Ctrl-C, so an interrupted run can drain.
        command.args(["--listen", "127.0.0.1:0"]).stderr(Stdio::piped()).process_group(0);
        let cpus = cpus.to_vec();
        let prepare = move || {
            set_parent_process_death_signal(Some(Signal::KILL))?;
            cpus::confine(&cpus)
        };
        // SAFETY: the closure makes two system calls. It neither allocates nor takes a lock.
        let mut child = unsafe { command.pre_exec(prepare) }
            .spawn()
            .with_context(|| format!("cannot start {:?}", command.get_program()))?;
        let mut lines = BufReader::new(child.stderr.take().context("no log")?).lines();
        let mut server =
            Self { child, endpoint: String::new(), scheme, query: String::new(), _data: data };
        let mut log = String::new();
        while let Some(line) = lines.next().transpose()? {
            if let Some((_, rest)) = line.split_once(listening) {
                server.endpoint = rest.split_whitespace().next().unwrap_or_default().into();
            }
            if line.contains(ready) {
                let is_error = |line: &String| line.contains("ERROR") || line.contains("panicked");
                let rest = lines.map_while(Result::ok).skip_while(move |line| !is_error(line));
                std::thread::spawn(|| rest.for_each(|line| eprintln!("server: {line}")));
                return Ok(server);
            }
            log = log + "\n" + &line;
        }
        bail!("the server did not start:{log}")
    }

    pub fn address(&self) -> Result<Address> {
        Address::parse(&format!("{}://{}{}", self.scheme, self.endpoint, self.query))
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        // Both fail only if it has gone already.
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}
