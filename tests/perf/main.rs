//! `leveret perf`, run as a user runs it.

mod brokers;
mod faults;
mod files;
mod host_check;
mod outputs;
mod perftest;
mod proxy;

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

use serde_json::Value;
use tempfile::TempDir;

fn leveret() -> Command {
    Command::new(env!("CARGO_BIN_EXE_leveret"))
}

struct Finished {
    is_success: bool,
    /// Standard output, then standard error.
    text: String,
    /// The JSON file, or null if none was written.
    results: Value,
}

impl Finished {
    fn run(&self) -> &Value {
        &self.results["runs"][0]
    }

    /// Each check with that verdict.
    fn checks(&self, verdict: &str) -> Vec<&Value> {
        let checks = self.run()["checks"].as_array().unwrap_or_else(|| panic!("{}", self.text));
        checks.iter().filter(|check| check["verdict"] == verdict).collect()
    }

    fn breaches(&self) -> Vec<(&str, u64)> {
        let breaches = self.checks("breached").into_iter();
        breaches.map(|c| (c["name"].as_str().unwrap(), c["messages"].as_u64().unwrap())).collect()
    }
}

/// Runs `leveret perf` in the repository's root, with arguments that hold no spaces.
fn perf(arguments: &str) -> Finished {
    let folder = TempDir::new().unwrap();
    let json = folder.path().join("results.json");
    let mut command = leveret();
    command.current_dir(env!("CARGO_MANIFEST_DIR")).arg("perf").args(arguments.split_whitespace());
    let output = command.arg("--json").arg(&json).output().unwrap();
    Finished {
        is_success: output.status.success(),
        text: String::from_utf8([output.stdout, output.stderr].concat()).unwrap(),
        results: serde_json::from_slice(&std::fs::read(json).unwrap_or_default())
            .unwrap_or_default(),
    }
}

/// A broker that outlives one run.
struct Server {
    child: Child,
    port: u16,
    _data: TempDir,
}

impl Server {
    fn start() -> Self {
        let data = TempDir::new().unwrap();
        let mut command = leveret();
        command
            .args(["serve", "--http", "127.0.0.1:0"])
            .args(["--cores", "1", "--listen", "127.0.0.1:0", "--data-dir"])
            .arg(data.path());
        let mut child = command.stderr(Stdio::piped()).spawn().unwrap();
        let mut log = BufReader::new(child.stderr.take().unwrap()).lines().map(Result::unwrap);
        let line = log.find(|line| line.contains("listening for AMQP on")).unwrap();
        log.find(|line| line.contains("Server startup complete")).unwrap();
        std::thread::spawn(|| log.for_each(drop));
        Self { child, port: line.rsplit_once(':').unwrap().1.parse().unwrap(), _data: data }
    }

    fn perf(&self, options: &str) -> Finished {
        perf(&format!("-h amqp://127.0.0.1:{} {options}", self.port))
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.child.kill().and_then(|()| self.child.wait()).unwrap();
    }
}
