//! The real binary, on a free port and a data folder of its own.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::net::SocketAddr;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};

use rustix::process::{Pid, Signal, kill_process, set_parent_process_death_signal};
use tempfile::TempDir;

use super::{Client, Raw, poll};

/// This build's binary, unless `LEVERET_BIN` names another.
pub fn leveret() -> Command {
    Command::new(std::env::var_os("LEVERET_BIN").unwrap_or(env!("CARGO_BIN_EXE_leveret").into()))
}

/// How a process ended, and all that it wrote to either stream.
#[derive(Debug)]
pub struct Exit {
    pub status: ExitStatus,
    pub output: String,
}

/// Runs a command that ends by itself.
pub fn run(command: &mut Command) -> Exit {
    let ended = command.output().unwrap();
    let output = String::from_utf8_lossy(&[ended.stdout, ended.stderr].concat()).into_owned();
    Exit { status: ended.status, output }
}

/// Killed when dropped, or when the thread that started it ends.
pub struct Broker {
    /// These three apply from the next start.
    pub cores: u16,
    pub flags: Vec<String>,
    pub environment: Vec<(String, String)>,
    scratch: TempDir,
    child: Option<Child>,
}

impl Broker {
    /// A running broker with three shards.
    pub fn start() -> Self {
        Self::stopped().started()
    }

    /// One to set up first: `Broker::stopped().cores(1).flags(&["--x", "y"]).started()`.
    pub fn stopped() -> Self {
        let scratch = TempDir::new().unwrap();
        Self { cores: 3, flags: Vec::new(), environment: Vec::new(), scratch, child: None }
    }

    pub fn cores(mut self, cores: u16) -> Self {
        self.cores = cores;
        self
    }

    pub fn flags(mut self, flags: &[&str]) -> Self {
        self.flags.extend(flags.iter().map(ToString::to_string));
        self
    }

    pub fn env(mut self, name: &str, value: &str) -> Self {
        self.environment.push((name.into(), value.into()));
        self
    }

    pub fn started(mut self) -> Self {
        self.restart(self.cores);
        self
    }

    /// Starts on the same folder and a new port, after `stop` or `kill`.
    pub fn restart(&mut self, cores: u16) {
        self.cores = cores;
        if let Err(exit) = self.launch(self.command()) {
            panic!("the broker did not start: {exit:?}");
        }
    }

    /// What a start that must fail says.
    pub fn refusal(&mut self) -> String {
        let exit = self.launch(self.command()).expect_err("the broker started");
        assert_eq!(exit.status.code(), Some(1), "{exit:?}");
        exit.output
    }

    /// The command that a start runs. `flags` may replace the listening addresses.
    pub fn command(&self) -> Command {
        let mut command = leveret();
        command.arg("serve").arg("--data-dir").arg(self.data_dir());
        command.args(["--cores", &self.cores.to_string()]).args(&self.flags);
        for listener in LISTENERS {
            if !self.flags.iter().any(|flag| flag == listener) {
                command.args([listener, "127.0.0.1:0"]);
            }
        }
        command.envs(self.environment.iter().cloned());
        command
    }

    /// Starts it and does not wait, as a node waits for the others.
    pub fn begin(&mut self) {
        self.spawn(self.command());
    }

    fn spawn(&mut self, mut command: Command) {
        assert!(self.child.is_none(), "the broker is running");
        let log = File::create(self.path("log")).unwrap();
        command.stdin(Stdio::null()).stdout(log.try_clone().unwrap()).stderr(log);
        // SAFETY: the closure makes one system call, and allocates nothing.
        unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?)) };
        self.child = Some(command.spawn().unwrap());
    }

    /// Runs `command` until it is up, or has ended.
    pub fn launch(&mut self, command: Command) -> Result<(), Exit> {
        self.spawn(command);
        poll("the broker to start", || match self.exit() {
            Some(exit) => Some(Err(exit)),
            None => self.log().contains("Server startup complete").then_some(Ok(())),
        })
    }

    /// A place for a file of the test's own, beside the data folder.
    pub fn path(&self, name: &str) -> PathBuf {
        self.scratch.path().join(name)
    }

    pub fn data_dir(&self) -> PathBuf {
        self.path("data")
    }

    /// The journals and segments whose names end in `suffix`, in the order of their names.
    pub fn files(&self, suffix: &str) -> Vec<PathBuf> {
        let entries = fs::read_dir(self.data_dir().join("messages")).unwrap();
        let mut files: Vec<_> = entries.map(|entry| entry.unwrap().path()).collect();
        files.retain(|path| path.to_string_lossy().ends_with(suffix));
        files.sort();
        files
    }

    /// The size of all journals and segments.
    pub fn stored_bytes(&self) -> u64 {
        self.files("").iter().filter_map(|path| path.metadata().ok()).map(|it| it.len()).sum()
    }

    /// All that the latest start has written.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.path("log")).unwrap_or_default()).into_owned()
    }

    /// Waits for a whole line with `words` in the log, and returns what follows them.
    pub fn logged(&self, words: &str) -> String {
        poll(&format!("{words:?} in the log"), || {
            Some(self.log().split_once(words)?.1.split_once('\n')?.0.to_owned())
        })
    }

    pub fn address(&self) -> SocketAddr {
        self.logged("listening for AMQP on ").parse().unwrap()
    }

    pub fn url(&self) -> String {
        format!("amqp://guest:guest@{}/%2f", self.address())
    }

    /// Connections are assigned to the shards in turn, so two in a row are on different ones.
    pub fn client(&self) -> Client {
        Client::connect(&self.url()).unwrap()
    }

    /// Logged in as guest, with channel 1 open.
    pub fn raw(&self) -> Raw {
        Raw::open(self.address())
    }

    pub fn pid(&self) -> Pid {
        Pid::from_child(self.child.as_ref().expect("the broker is not running"))
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(self.pid(), signal).unwrap();
    }

    pub fn wait(&mut self) -> Exit {
        poll("the broker to end", || self.exit())
    }

    /// SIGTERM, which must end it with status 0.
    pub fn stop(&mut self) {
        self.signal(Signal::TERM);
        let exit = self.wait();
        assert!(exit.status.success(), "{exit:?}");
    }

    /// `kill -9`.
    pub fn kill(&mut self) {
        self.signal(Signal::KILL);
        self.wait();
    }

    fn exit(&mut self) -> Option<Exit> {
        let status = self.child.as_mut().expect("the broker is not running").try_wait().unwrap()?;
        self.child = None;
        Some(Exit { status, output: self.log() })
    }
}

/// Every flag whose default is a fixed port, which brokers side by side cannot share.
const LISTENERS: &[&str] = &["--listen", "--http"];

impl Drop for Broker {
    fn drop(&mut self) {
        if let Some(mut child) = self.child.take() {
            _ = child.kill();
            _ = child.wait();
        }
        if std::thread::panicking() {
            eprintln!("the broker's log:\n{}", self.log());
        }
    }
}

/// Every file under a folder, with its content.
pub fn snapshot(folder: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let mut files = BTreeMap::new();
    for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        match path.is_dir() {
            true => files.append(&mut snapshot(&path)),
            false if path.ends_with(leveret::runtime::control_socket::FILE) => {}
            false => files.extend([(path.clone(), fs::read(path).unwrap())]),
        }
    }
    files
}

/// Puts a [`snapshot`] of its data folder back.
pub fn put_back(broker: &Broker, files: &BTreeMap<PathBuf, Vec<u8>>) {
    snapshot(&broker.data_dir()).keys().for_each(|path| fs::remove_file(path).unwrap());
    files.iter().for_each(|(path, bytes)| fs::write(path, bytes).unwrap());
}
