//! Making system calls fail.

use rustix::io::Errno;
use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};

/// Runs `body` on a thread on which those system calls fail, as they do in all that it starts.
pub fn refusing<T: Send>(calls: &[i64], error: Errno, body: impl FnOnce() -> T + Send) -> T {
    let refusal = SeccompAction::Errno(error.raw_os_error() as u32);
    let architecture = std::env::consts::ARCH.try_into().unwrap();
    let rules = calls.iter().map(|&call| (call, Vec::new())).collect();
    let filter = SeccompFilter::new(rules, SeccompAction::Allow, refusal, architecture).unwrap();
    let confined = || {
        seccompiler::apply_filter(&BpfProgram::try_from(filter).unwrap()).unwrap();
        body()
    };
    std::thread::scope(|scope| scope.spawn(confined).join().unwrap())
}
