//! `kill -9` under confirmed load, again and again, with changing cores.

use std::io::Write;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread;

use leveret::base::ranges::Ranges;
use leveret::protocol::amqp091::codec::Encode;
use leveret::protocol::amqp091::codec::method::BasicAck;

use crate::harness::{Broker, Feed, Raw, number_of, until};

const BODY_BYTES: [usize; 4] = [16, 1024, 9000, 150_000];

/// What has come out of one queue.
#[derive(Default)]
struct Received {
    numbers: Ranges,
    highest: Option<u64>,
    repeats: u64,
}

impl Received {
    fn note(&mut self, number: u64, redelivered: bool) {
        if self.numbers.overlaps(number..number + 1) {
            assert!(redelivered, "message {number} came again without its flag");
            self.repeats += 1;
        } else {
            assert!(self.highest.replace(number) < Some(number), "message {number} came late");
            self.numbers.insert(number..number + 1);
        }
    }

    fn consume(&mut self, mut raw: Raw) {
        let mut previous = None;
        while let Some(delivered) = raw.try_delivery() {
            let number = number_of(&delivered.body);
            assert!(previous.replace(number) < Some(number), "message {number} is out of order");
            self.note(number, delivered.redelivered);
            let mut ack = Vec::new();
            BasicAck { delivery_tag: delivered.tag, multiple: false }.encode(1, &mut ack);
            _ = raw.socket().write_all(&ack);
        }
    }
}

/// One publisher, whose fanout feeds a queue that is always consumed and one that backs up.
#[derive(Default)]
struct Flow {
    next: u64,
    confirmed: Ranges,
    received: [Received; 2],
}

fn queue_name(flow: usize, backs_up: usize) -> String {
    format!("queue-{flow}-{backs_up}")
}

fn publish(mut feed: Feed, next: &mut u64, confirmed: &mut Ranges, total_bytes: &AtomicU64) {
    let (first, step) = (*next, (100_000 / (feed.body_bytes as u64 + 200)).max(1));
    let mut go_on = || {
        *next += step;
        feed.send(*next - step..*next)?;
        while feed.unconfirmed() > 4 * step {
            feed.read_confirm()?;
        }
        Some(total_bytes.fetch_add(100_000, Relaxed))
    };
    while go_on().is_some() {}
    while feed.read_confirm().is_some() {}
    confirmed.insert(first..first + feed.confirmed());
}

fn crash_repeatedly(rounds: u32, round_bytes_max: u64) {
    let mut rng = fastrand::Rng::with_seed(rounds.into());
    let mut broker = Broker::stopped().flags(&["--memory-limit", "64MiB"]).started();
    let client = broker.client();
    for flow in 0..BODY_BYTES.len() {
        client.exchange(&flow.to_string(), "fanout");
        for queue in [0, 1].map(|backs_up| queue_name(flow, backs_up)) {
            client.queue(&queue);
            client.bind(&queue, &flow.to_string(), "");
        }
    }
    client.close();

    let mut flows: [Flow; BODY_BYTES.len()] = Default::default();
    for round in 0..rounds {
        let total_bytes = &AtomicU64::new(0);
        thread::scope(|scope| {
            // Owned here, so that a failure kills it and so ends the threads.
            let running = std::mem::replace(&mut broker, Broker::stopped());
            for (index, Flow { next, confirmed, received }) in flows.iter_mut().enumerate() {
                let feed = Feed::through(&running, &index.to_string(), BODY_BYTES[index]);
                scope.spawn(move || publish(feed, next, confirmed, total_bytes));
                let consumed = if round % 4 == 3 { 2 } else { 1 };
                for (backs_up, received) in received.iter_mut().enumerate().take(consumed) {
                    let mut raw = running.raw();
                    raw.consume(&queue_name(index, backs_up), false);
                    scope.spawn(move || received.consume(raw));
                }
            }
            let wanted_bytes = rng.u64(..round_bytes_max);
            until("the round's load", || total_bytes.load(Relaxed) > wanted_bytes);
            broker = running;
            broker.kill();
        });
        // A second crash comes while the first is still being put right.
        if round % 3 == 1 {
            broker.restart(rng.u16(1..=4));
            broker.kill();
        }
        broker.restart(rng.u16(1..=4));
    }

    let (mut confirmed, mut repeats) = (0, 0);
    for (index, flow) in flows.iter_mut().enumerate() {
        confirmed += flow.confirmed.count();
        for (backs_up, received) in flow.received.iter_mut().enumerate() {
            let queue = queue_name(index, backs_up);
            broker.drain_numbered(&queue).into_iter().for_each(|it| received.note(it.0, it.1));
            let mut lost = flow.confirmed.clone();
            received.numbers.iter().for_each(|(numbers, ())| lost.remove(numbers));
            assert!(lost.is_empty(), "{queue} lost {lost:?}");
            repeats += received.repeats;
        }
    }
    assert!(confirmed > 0);
    println!("{rounds} rounds: {confirmed} confirmed, none lost, {repeats} repeats, all flagged");
}

#[test]
pub fn nothing_confirmed_is_lost_in_a_few_crashes() {
    crash_repeatedly(5, 20_000_000);
}

#[test]
#[ignore = "scripts/endurance crashes"]
fn nothing_confirmed_is_lost_in_fifty_crashes() {
    crash_repeatedly(50, 80_000_000);
}
