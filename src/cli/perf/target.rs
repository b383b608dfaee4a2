//! What a workload runs against: a broker at a URI, or something started here for one run.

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
use crate::protocol::amqp091::client::Address;

#[derive(Clone)]
pub enum Kind {
    Remote { nodes: Vec<Address>, pid: Option<u32> },
    Leveret,
    Relay,
    Disk,
}

#[derive(Clone)]
pub struct Target {
    /// Without one, the broker's own name is used.
    pub name: Option<String>,
    pub kind: Kind,
}

impl Target {
    /// A URI takes the next of `pids`.
    pub fn parse(text: &str, pids: &mut impl Iterator<Item = u32>) -> Result<Self> {
        let named = text.split_once('=').filter(|(name, _)| !name.contains([':', '/', '@']));
        let (name, text) = named.map_or((None, text), |(name, text)| (Some(name), text));
        let kind = match text {
            "leveret" => Kind::Leveret,
            "relay" => Kind::Relay,
            "disk" => Kind::Disk,
            uris => Kind::Remote { nodes: Address::parse_list(uris)?, pid: pids.next() },
        };
        let is_remote = matches!(kind, Kind::Remote { .. });
        Ok(Self { name: name.or((!is_remote).then_some(text)).map(String::from), kind })
    }
}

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
    pub fn relay(cpus: &[usize], spin: bool) -> Result<Self> {
        let mut command = Command::new(std::env::current_exe()?);
        command.args(["perf", "relay"]).args(spin.then_some("--spin"));
        Self::start(command, cpus, "relay", ["relaying on ", "relaying on "], None)
    }

    pub fn leveret(
        binary: &Path,
        options: &[String],
        cpus: &[usize],
        folder: &Path,
        is_tls: bool,
    ) -> Result<Self> {
        let data = TempDir::with_prefix_in("leveret-perf-", folder)
            .with_context(|| format!("cannot write in {}", folder.display()))?;
        let list = cpus.iter().map(usize::to_string).collect::<Vec<_>>().join(",");
        let mut command = Command::new(binary);
        command.args(["serve", "--cores", &cpus.len().to_string(), "--cpus", &list]);
        // Only `options` configure it, and they may move the API, which is why that is no flag.
        config::variables().iter().for_each(|(name, _)| _ = command.env_remove(name));
        command.env("LEVERET_HTTP", "127.0.0.1:0");
        command.arg("--data-dir").arg(data.path().join("data")).args(options);
        let ready = "Server startup complete";
        if !is_tls {
            return Self::start(
                command,
                cpus,
                "amqp",
                ["listening for AMQP on ", ready],
                Some(data),
            );
        }
        let made = rcgen::generate_simple_self_signed(["127.0.0.1".into()])?;
        let [cert, key] = ["cert.pem", "key.pem"].map(|name| data.path().join(name));
        std::fs::write(&cert, made.cert.pem())?;
        std::fs::write(&key, made.signing_key.serialize_pem())?;
        command.args(["--tls-listen", "127.0.0.1:0", "--tls-cert"]).arg(&cert);
        command.arg("--tls-key").arg(key);
        let signs = ["listening for AMQPS on ", ready];
        let mut server = Self::start(command, cpus, "amqps", signs, Some(data))?;
        let path = percent_encode(cert.as_os_str().as_encoded_bytes(), NON_ALPHANUMERIC);
        server.query = format!("?cacertfile={path}");
        Ok(server)
    }

    /// The server logs its address after the first sign, and is ready at the second.
    fn start(
        mut command: Command,
        cpus: &[usize],
        scheme: &'static str,
        [listening, ready]: [&str; 2],
        data: Option<TempDir>,
    ) -> Result<Self> {
        // Its own group keeps Ctrl-C from it, so that an interrupted run can still drain.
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
                let is_grave = |line: &String| line.contains("ERROR") || line.contains("panicked");
                let rest = lines.map_while(Result::ok).skip_while(move |line| !is_grave(line));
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
