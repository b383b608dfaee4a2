//! Full load, from `leveret perf`.

use std::process::{Child, Command, Stdio};

use super::{Broker, leveret, run};

impl Broker {
    fn perf_command(&self, flags: &str) -> Command {
        let mut command = leveret();
        command.args(["perf", "--uri", &self.url()]).args(flags.split_whitespace());
        command
    }

    /// Runs a load to its end. Every check of its messages must pass.
    #[track_caller]
    pub fn perf(&self, flags: &str) {
        let exit = run(&mut self.perf_command(flags));
        assert!(exit.status.success(), "{}", exit.output);
    }

    /// Starts a load that runs beside the test.
    pub fn load(&self, flags: &str) -> Load {
        Load(self.perf_command(flags).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap())
    }

    /// The most memory that it has had resident.
    pub fn peak_bytes(&self) -> u64 {
        self.status_bytes("VmHWM:")
    }

    /// What it has resident now, without the pages of its program.
    pub fn resident_bytes(&self) -> u64 {
        self.status_bytes("RssAnon:")
    }

    /// What it has resident of its program.
    pub fn code_bytes(&self) -> u64 {
        self.status_bytes("RssFile:")
    }

    fn status_bytes(&self, field: &str) -> u64 {
        let status = format!("/proc/{}/status", self.pid().as_raw_nonzero());
        let status = std::fs::read_to_string(status).unwrap();
        let kibibytes = status.split_once(field).unwrap().1.split_whitespace().next();
        kibibytes.unwrap().parse::<u64>().unwrap() << 10
    }
}

/// Killed when dropped.
pub struct Load(Child);

impl Load {
    /// Ends it as Ctrl-C does. It must still be running, and every check must pass.
    pub fn finish(mut self) {
        use rustix::process::{Pid, Signal, kill_process};
        assert_eq!(self.0.try_wait().unwrap(), None, "the load ended early");
        kill_process(Pid::from_child(&self.0), Signal::INT).unwrap();
        assert!(self.0.wait().unwrap().success());
    }
}

impl Drop for Load {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}
