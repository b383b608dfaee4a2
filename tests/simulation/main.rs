//! The real shards, catalog and recovery under a seeded schedule of mail, sockets, disk steps,
//! stalls and crashes, with clients that speak AMQP. `scripts/simulate` runs many seeds.

mod boot;
mod channel;
mod clients;
mod disk;
mod history;
mod link;
mod pipe;
mod plan;
mod process;
mod scaling;
mod sim;
mod story;
mod verdict;
mod world;

use std::ops::Range;
use std::time::Instant;

/// How many failures are enough to go on with.
const FAILURES_MAX: usize = 10;

fn run_seeds(seeds: Range<u64>) {
    let (began, mut failures) = (Instant::now(), 0);
    for (count, seed) in (1_u64..).zip(seeds.clone()) {
        if std::panic::catch_unwind(|| story::run(seed)).is_err() {
            eprintln!("seed {seed} failed; to replay it: scripts/simulate --trace {seed}\n");
            failures += 1;
            assert!(failures < FAILURES_MAX, "{failures} of {count} seeds failed");
        }
        if count.is_multiple_of(1000) {
            eprintln!("{count} seeds in {:.0?}, {failures} failed", began.elapsed());
        }
    }
    assert!(failures == 0, "{failures} of the seeds {seeds:?} failed");
}

#[test]
fn the_broker_keeps_its_promises_through_faults() {
    run_seeds(0..100);
}

#[test]
#[ignore = "scripts/simulate runs it"]
fn the_broker_keeps_its_promises_for_the_seeds_asked_for() {
    let number = |name| std::env::var(name).expect(name).parse::<u64>().expect(name);
    let first = number("SIMULATION_FIRST");
    run_seeds(first..first + number("SIMULATION_COUNT"));
}

#[test]
fn a_seed_gives_the_same_run_every_time() {
    let digests = || (0..6).map(story::run).collect::<Vec<_>>();
    let first = digests();
    assert_eq!(first, digests());
    assert_ne!(first[0], first[1]);
}
