//! The real shards, catalog and recovery under a seeded schedule of commands, sockets, disk steps,
//! stalls and crashes, with clients that speak AMQP. `scripts/simulate` runs many seeds.

mod audit;
mod backup;
mod boot;
mod channel;
mod checker;
mod clients;
mod clock;
mod cluster;
mod connection;
mod disk;
mod faults;
mod full_disk;
mod history;
mod machine;
mod plan;
mod process;
mod scaling;
mod scenario;
mod shard_thread;
mod sim;
mod socket;
mod written;

use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::Instant;

/// After this many failed seeds, no more are started.
const FAILURES_MAX: u64 = 10;

/// On every core that the process may use.
fn run_seeds(seeds: Range<u64>, is_cluster: bool) {
    let (run, flag): (fn(u64) -> u32, _) =
        if is_cluster { (cluster::scenario::run, "--cluster ") } else { (scenario::run, "") };
    let (began, next, failures) = (Instant::now(), AtomicU64::new(seeds.start), AtomicU64::new(0));
    let work = || {
        while let seed = next.fetch_add(1, Relaxed)
            && seed < seeds.end
            && failures.load(Relaxed) < FAILURES_MAX
        {
            if std::panic::catch_unwind(|| run(seed)).is_err() {
                eprintln!(
                    "seed {seed} failed; to replay it: scripts/simulate {flag}--trace {seed}\n"
                );
                failures.fetch_add(1, Relaxed);
            }
            let count = seed + 1 - seeds.start;
            if count.is_multiple_of(1000) {
                eprintln!("{count} seeds in {:.0?}, {failures:?} failed", began.elapsed());
            }
        }
    };
    let cores = thread::available_parallelism().map_or(1, usize::from);
    thread::scope(|scope| (0..cores).for_each(|_| _ = scope.spawn(work)));
    assert!(failures.load(Relaxed) == 0, "{failures:?} of the seeds {seeds:?} failed");
}

#[test]
fn the_broker_keeps_its_promises_through_faults() {
    run_seeds(0..100, false);
}

#[test]
fn a_cluster_keeps_its_promises_through_faults() {
    run_seeds(0..8, true);
}

#[test]
#[ignore = "scripts/simulate runs it"]
fn the_broker_keeps_its_promises_for_the_seeds_asked_for() {
    let number = |name| std::env::var(name).expect(name).parse::<u64>().expect(name);
    let first = number("SIMULATION_FIRST");
    run_seeds(
        first..first + number("SIMULATION_COUNT"),
        std::env::var_os("SIMULATION_CLUSTER").is_some(),
    );
}

#[test]
fn a_seed_gives_the_same_run_every_time() {
    let digests =
        || (0..6).map(scenario::run).chain([cluster::scenario::run(1)]).collect::<Vec<_>>();
    let first = digests();
    assert_eq!(first, digests());
    assert_ne!(first[0], first[1]);
}
