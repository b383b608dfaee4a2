//! Which CPUs a thread may run on.

use std::io;

use anyhow::{Context, Result, ensure};
use core_affinity::CoreId;
use rustix::thread::{CpuSet, sched_setaffinity};

/// The CPUs of the affinity mask.
pub fn allowed() -> Result<Vec<usize>> {
    let cores = core_affinity::get_core_ids().context("cannot read the CPU affinity")?;
    Ok(cores.into_iter().map(|core| core.id).collect())
}

/// Keeps this thread on one CPU.
pub fn pin(cpu: usize) -> Result<()> {
    // core_affinity panics on a number that no mask has room for.
    let is_pinned = cpu < CpuSet::MAX_CPU && core_affinity::set_for_current(CoreId { id: cpu });
    ensure!(is_pinned, "cannot run on CPU {cpu}");
    Ok(())
}

/// Keeps this thread, and whatever it starts from now on, to CPUs that [`pin`] takes. It does not
/// allocate, so a child may call it before `exec`.
pub fn confine(cpus: &[usize]) -> io::Result<()> {
    let mut set = CpuSet::new();
    cpus.iter().for_each(|&cpu| set.set(cpu));
    Ok(sched_setaffinity(None, &set)?)
}

/// A list of CPUs as the kernel writes it, such as `0,2-5`.
#[derive(Clone)]
pub struct Cpus(pub Vec<usize>);

impl std::str::FromStr for Cpus {
    type Err = anyhow::Error;

    fn from_str(list: &str) -> Result<Self> {
        let mut cpus = Vec::new();
        for range in list.split(',') {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            let (first, last): (u16, u16) = (first.trim().parse()?, last.trim().parse()?);
            ensure!(first <= last, "{range} is empty");
            cpus.extend((first..=last).map(usize::from));
        }
        Ok(Self(cpus))
    }
}
