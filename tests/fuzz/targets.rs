//! The fuzz targets. `scripts/fuzz` gives them to libFuzzer, and `cargo test` runs their seeds.

#![cfg_attr(fuzzing, no_main)]

mod broker;
mod connection;
mod conversations;
mod disk;
#[cfg(test)]
mod findings;
mod frames;
mod link;
mod output;
mod proxy;
mod script;
mod steps;
mod storage;

use std::path::Path;
use std::sync::LazyLock;

use leveret::base::limits::MIB;

struct Target {
    name: &'static str,
    /// Panics if the input shows a fault.
    run: fn(&[u8]),
    seeds: fn() -> Vec<Vec<u8>>,
    /// The most that one input may have allocated at a time.
    memory_max_bytes: usize,
}

static TARGETS: [Target; 5] = [
    Target { name: "frames", run: frames::run, seeds: frames::seeds, memory_max_bytes: MIB },
    Target {
        name: "connection",
        run: connection::run,
        seeds: conversations::seeds,
        memory_max_bytes: 64 * MIB,
    },
    Target {
        name: "storage",
        run: storage::run,
        seeds: storage::seeds,
        memory_max_bytes: 16 * MIB,
    },
    Target { name: "link", run: link::run, seeds: link::seeds, memory_max_bytes: 16 * MIB },
    Target { name: "proxy", run: proxy::run, seeds: proxy::seeds, memory_max_bytes: MIB },
];

static CHOSEN: LazyLock<&Target> = LazyLock::new(|| {
    let name = std::env::var("FUZZ_TARGET").expect("FUZZ_TARGET is set");
    TARGETS.iter().find(|target| target.name == name).expect("FUZZ_TARGET names a target")
});

impl Target {
    fn take(&self, input: &[u8]) {
        let peak_bytes = allocation_counter::measure(|| (self.run)(input)).bytes_max as usize;
        assert!(peak_bytes <= self.memory_max_bytes, "{} took {peak_bytes} bytes", self.name);
    }

    fn write_seeds(&self) {
        let Some(corpus) = std::env::var_os("FUZZ_CORPUS") else { return };
        for (index, seed) in (self.seeds)().iter().enumerate() {
            std::fs::write(Path::new(&corpus).join(format!("seed-{index}")), seed).unwrap();
        }
    }
}

libfuzzer_sys::fuzz_target!(init: CHOSEN.write_seeds(), |input: &[u8]| CHOSEN.take(input));

/// Runs the files that are named, in a build that suits a debugger or a coverage tool.
#[cfg(not(fuzzing))]
fn main() {
    std::env::args_os().skip(1).for_each(|path| CHOSEN.take(&std::fs::read(path).unwrap()));
}

#[test]
fn every_seed_passes_its_target() {
    for target in &TARGETS {
        (target.seeds)().iter().for_each(|seed| target.take(seed));
    }
}
