//! What the machine and the process's limits allow.

use std::backtrace::{Backtrace, BacktraceStatus};
use std::io;
use std::path::Path;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use sd_notify::NotifyState;
use sysinfo::{Pid, Process, ProcessRefreshKind, ProcessesToUpdate, System};

/// The CPUs of the process's affinity mask, or none if the kernel does not tell.
pub fn cpus() -> Vec<usize> {
    crate::cpus::allowed().unwrap_or_default()
}

/// How many CPUs the affinity mask and the cgroup's quota let the process keep busy.
pub fn parallelism() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

/// The machine's memory, or less if a cgroup kills or throttles the process at less.
pub fn memory_bytes() -> anyhow::Result<u64> {
    let (mut system, pid) = (System::new()?, Pid::from_u32(std::process::id()));
    system.refresh_memory();
    system.refresh_processes_specifics(
        ProcessesToUpdate::Some(&[pid]),
        false,
        ProcessRefreshKind::nothing(),
    );
    let cgroup = system.process(pid).and_then(Process::cgroup_limits);
    let hard_bytes = cgroup.map_or(system.total_memory(), |cgroup| cgroup.total_memory);
    let groups = std::fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    Ok(memory_high_bytes(&groups, Path::new("/sys/fs/cgroup"))
        .map_or(hard_bytes, |it| it.min(hard_bytes)))
}

/// The lowest `memory.high` of the process's cgroup and those above it, which `sysinfo` does not
/// read. Only version 2 has that, and `groups` names its cgroup in the line `0::PATH`.
fn memory_high_bytes(groups: &str, mount: &Path) -> Option<u64> {
    let group = groups.lines().find_map(|line| line.strip_prefix("0::/"))?;
    let read = |it: &Path| std::fs::read_to_string(mount.join(it).join("memory.high")).ok();
    Path::new(group).ancestors().filter_map(|it| read(it)?.trim().parse().ok()).min()
}

/// What the process has, and may have, of the machine.
pub struct Usage {
    pub resident_bytes: u64,
    pub open_files: u64,
    pub open_files_max: u64,
    pub threads: u64,
    pub threads_max: u32,
}

impl Usage {
    /// Without `/proc`, the resident bytes, the open files and the threads are zero.
    pub fn now() -> Self {
        let pages = std::fs::read_to_string("/proc/self/statm").ok();
        let pages = pages.and_then(|it| it.split(' ').nth(1)?.parse::<u64>().ok());
        // Since Linux 6.2 the folder's size is the count, which spares a walk over every socket.
        let size = std::fs::metadata("/proc/self/fd").map(|it| it.len()).ok().filter(|&it| it > 0);
        let count = || std::fs::read_dir("/proc/self/fd").map_or(0, |it| it.count() as u64);
        Self {
            resident_bytes: pages.unwrap_or(0) * rustix::param::page_size() as u64,
            open_files: size.unwrap_or_else(count),
            open_files_max: getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX),
            threads: std::fs::read_dir("/proc/self/task").map_or(0, |it| it.count() as u64),
            threads_max: getrlimit(Resource::Nproc)
                .current
                .and_then(|it| it.try_into().ok())
                .unwrap_or(u32::MAX),
        }
    }
}

/// How many files the process may have open once it has raised its limits.
pub fn open_files_hard_limit() -> u64 {
    getrlimit(Resource::Nofile).maximum.unwrap_or(u64::MAX)
}

/// Raises the soft limits, which are often low, to the hard ones.
pub(super) fn raise_limits() {
    for (resource, what) in [(Resource::Nofile, "open files"), (Resource::Memlock, "locked memory")]
    {
        let Rlimit { maximum, .. } = getrlimit(resource);
        if let Err(error) = setrlimit(resource, Rlimit { current: maximum, maximum }) {
            tracing::warn!("cannot raise the limit on {what}: {error}");
        }
    }
}

/// Tells systemd of a change of state, if it has asked to be told.
pub(super) fn notify(state: NotifyState) {
    if let Err(error) = sd_notify::notify(&[state]) {
        tracing::warn!("cannot reach the service manager at NOTIFY_SOCKET: {error}");
    }
}

/// Makes a panic abort the process. Otherwise it would end one thread and leave the others
/// waiting for it.
pub(super) fn abort_on_panic() {
    std::panic::set_hook(Box::new(|panic| {
        // Through the log, as a stderr that is full would keep the process from ending.
        let thread = std::thread::current();
        tracing::error!("thread {} {panic}", thread.name().unwrap_or_default());
        let trace = Backtrace::capture();
        if trace.status() == BacktraceStatus::Captured {
            trace.to_string().lines().for_each(|line| tracing::error!("{line}"));
        }
        super::log::flush();
        std::process::abort();
    }));
}

pub fn random<const N: usize>() -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    // A request of up to 256 bytes is never cut short.
    rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty())?;
    Ok(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lowest_memory_high_above_the_process_counts() {
        let mount = tempfile::tempdir().unwrap();
        for (group, high) in
            [("a", "3000\n"), ("a/b", "5000\n"), ("a/b/c", "max\n"), ("d", "max\n")]
        {
            std::fs::create_dir(mount.path().join(group)).unwrap();
            std::fs::write(mount.path().join(group).join("memory.high"), high).unwrap();
        }
        let high = |groups| memory_high_bytes(groups, mount.path());
        assert_eq!(["4:memory:/d\n0::/a/b/c\n", "0::/d\n", ""].map(high), [Some(3000), None, None]);
    }
}
