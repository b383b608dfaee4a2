//! The value of the flags that name CPUs.

use anyhow::{Result, ensure};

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
