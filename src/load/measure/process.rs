//! What another process has used of the machine.

#[derive(Clone, Copy)]
pub struct ProcessUsage {
    pub cpu_seconds: f64,
    pub resident_bytes: u64,
}

impl ProcessUsage {
    /// `None` if there is no such process.
    pub fn of(pid: u32) -> Option<Self> {
        let statm = std::fs::read_to_string(format!("/proc/{pid}/statm")).ok()?;
        let pages: u64 = statm.split(' ').nth(1)?.parse().ok()?;
        let resident_bytes = pages * rustix::param::page_size() as u64;
        Some(Self { cpu_seconds: cpu_seconds(pid.try_into().ok()?)?, resident_bytes })
    }
}

/// From the process's CPU clock. `/proc` counts hundredths of a second, too few for a short run.
fn cpu_seconds(pid: libc::pid_t) -> Option<f64> {
    let (mut clock, mut time) = (0, libc::timespec { tv_sec: 0, tv_nsec: 0 });
    // SAFETY: each call only writes to the one local variable that it is lent.
    let is_read = unsafe {
        libc::clock_getcpuclockid(pid, &mut clock) == 0
            && libc::clock_gettime(clock, &mut time) == 0
    };
    is_read.then_some(time.tv_sec as f64 + time.tv_nsec as f64 / 1e9)
}
