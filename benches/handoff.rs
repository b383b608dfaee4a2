//! What a message costs without sockets: on one shard, across two, and on two cores at once.

#[path = "../tests/allocation/rig.rs"]
mod rig;

use std::io::Read;
use std::sync::Barrier;
use std::thread;

use divan::Bencher;
use divan::counter::ItemsCount;
use leveret::protocol::amqp091::codec::method::BasicConsume;
use leveret::runtime::{Mailbox, mailbox};
use rig::{Rig, publishes};

const MESSAGES: usize = 300_000;

fn main() {
    divan::main();
}

/// Sends a batch from the first shard to a consumer on the last, `per_read` messages at a time.
fn flow(shards: u16, per_read: usize) -> impl FnMut() {
    let mut rig = Rig::new(shards);
    rig.subscriber(
        usize::from(shards - 1),
        Some(BasicConsume { no_ack: true, ..Default::default() }),
    );
    let (publisher, read) = (rig.connect(0), publishes(per_read, 16));
    move || (0..MESSAGES / per_read).for_each(|_| assert!(rig.send(publisher, &read) > 0))
}

#[divan::bench(args = [1, 30, 3000], sample_count = 10)]
fn one_shard(bencher: Bencher, per_read: usize) {
    bencher.counter(ItemsCount::new(MESSAGES)).bench_local(flow(1, per_read));
}

/// Both shards run on this thread, so this is the work of a handoff without its cache misses.
#[divan::bench(args = [1, 30, 3000], sample_count = 10)]
fn across_two_shards(bencher: Bencher, per_read: usize) {
    bencher.counter(ItemsCount::new(MESSAGES)).bench_local(flow(2, per_read));
}

/// Each core runs a shard with a flow of its own. With perfect scaling the time stays the same.
#[divan::bench(args = [1, 2], sample_count = 10)]
fn independent_cores(bencher: Bencher, cores: usize) {
    const ROUNDS: usize = 20;
    bencher.counter(ItemsCount::new(cores * ROUNDS * MESSAGES)).bench_local(|| {
        let start = Barrier::new(cores);
        thread::scope(|scope| {
            for core in leveret::cpus::allowed().unwrap().into_iter().cycle().take(cores) {
                let start = &start;
                scope.spawn(move || {
                    leveret::cpus::pin(core).unwrap();
                    let mut flow = flow(1, 3000);
                    start.wait();
                    (0..ROUNDS).for_each(|_| flow());
                });
            }
        });
    });
}

/// The time to pass a batch from one thread to another that is awake.
#[divan::bench(sample_count = 10)]
fn mailbox_between_threads(bencher: Bencher) {
    let (sender, mailbox) = mailbox().unwrap();
    bencher.counter(ItemsCount::new(MESSAGES)).bench_local(|| {
        thread::scope(|scope| {
            scope.spawn(|| (0..MESSAGES).for_each(|batch| sender.send(batch)));
            std::iter::repeat_with(|| mailbox.try_receive()).flatten().take(MESSAGES).count()
        })
    });
}

/// Takes the next item, polling for it or asleep until the bell rings.
fn receive(mailbox: &Mailbox<bool>, sleeps: bool) -> bool {
    loop {
        if let Some(item) = mailbox.try_receive() {
            return item;
        }
        if sleeps {
            if mailbox.may_sleep() {
                assert!((&mailbox.bell).read(&mut [0; 64]).unwrap() > 0);
            }
            mailbox.note_awake();
        }
    }
}

/// The time to another core and back, which is two handoffs. The argument is whether the threads
/// sleep.
#[divan::bench(args = [false, true], sample_count = 100, sample_size = 100)]
fn round_trip_between_cores(bencher: Bencher, sleeps: bool) {
    let ((there, far), (back, near)) = (mailbox().unwrap(), mailbox().unwrap());
    thread::scope(|scope| {
        scope.spawn(|| {
            leveret::cpus::pin(leveret::cpus::allowed().unwrap()[1]).unwrap();
            while receive(&far, sleeps) {
                back.send(true);
            }
        });
        bencher.bench_local(|| {
            there.send(true);
            receive(&near, sleeps)
        });
        there.send(false);
    });
}
