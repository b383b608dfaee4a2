//! A long, paced mix of traffic, churn and restarts. Memory and disk stay flat, and nothing that
//! was confirmed is lost.

use std::io::Write;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use leveret::base::ranges::Ranges;
use leveret::message::{Properties, TableBuf, Value};
use leveret::protocol::amqp091::codec::method::*;
use serde_json::json;

use crate::harness::*;

type End = fn(&mut Broker);

const MIB: u64 = 1 << 20;
/// Each run of the broker lasts a quarter of the time, which gives a leak minutes to show. The
/// cores change too.
const RUNS: [(u16, End); 4] =
    [(2, Broker::kill), (1, Broker::stop), (3, Broker::kill), (2, Broker::kill)];
const PUBLISH_INTERVAL: Duration = Duration::from_millis(20);

/// Numbered messages that go in by `exchange` and `key`, and must all come out of `queue`.
#[derive(Clone, Copy)]
struct Flow {
    exchange: &'static str,
    key: &'static str,
    queue: &'static str,
    body_bytes: usize,
    batch_size: u64,
}

const FLOWS: [Flow; 6] = [
    Flow { exchange: "", key: "plain", queue: "plain", body_bytes: 16, batch_size: 500 },
    Flow { exchange: "soak", key: "a.quorum", queue: "voted", body_bytes: 1024, batch_size: 20 },
    Flow { exchange: "", key: "expiring", queue: "dead", body_bytes: 256, batch_size: 20 },
    Flow { exchange: "later", key: "", queue: "late", body_bytes: 256, batch_size: 20 },
    Flow { exchange: "", key: "retried", queue: "retried", body_bytes: 64, batch_size: 20 },
    // Its consumer rests half of the time, so that it spills.
    Flow { exchange: "", key: "tidal", queue: "tidal", body_bytes: 140_000, batch_size: 1 },
];

fn define(raw: &mut Raw) {
    let quorum = || TableBuf::default().with("x-queue-type", "quorum");
    for queue in ["plain", "dead", "late", "tidal"] {
        raw.queue(queue, &TableBuf::default());
    }
    raw.queue("voted", &quorum());
    let retrying = quorum().with("x-delayed-retry-type", "all");
    raw.queue("retried", &retrying.with("x-delayed-retry-min", Value::I64(100)));
    let expiring = quorum()
        .with("x-message-ttl", Value::I64(200))
        .with("x-dead-letter-exchange", "")
        .with("x-dead-letter-routing-key", "dead");
    raw.queue("expiring", &expiring);
    raw.exchange("soak", "topic");
    raw.bind("voted", "soak", "*.quorum.#");
    let delaying = TableBuf::default().with("x-delayed-type", "fanout");
    let (kind, arguments) = (&b"x-delayed-message"[..], delaying.as_table());
    raw.must(ExchangeDeclare {
        exchange: b"later",
        kind,
        durable: true,
        arguments,
        ..Default::default()
    });
    raw.bind("late", "later", "");
}

#[derive(Default)]
struct Progress {
    next: u64,
    confirmed: Ranges,
    received: Ranges,
}

impl Flow {
    /// Publishes until the broker hangs up.
    fn publish(self, mut raw: Raw, next: &mut u64, confirmed: &mut Ranges) -> Option<()> {
        let headers = TableBuf::default().with("x-delay", Value::I64(300));
        let (delivery_mode, headers) = (Some(Properties::PERSISTENT), Some(headers.as_table()));
        let properties = Properties { delivery_mode, headers, ..Default::default() };
        let (first, mut answered) = (*next, 0);
        loop {
            let frames = (*next..*next + self.batch_size).map(|number| {
                let body = number.to_be_bytes().repeat(self.body_bytes / 8);
                Raw::publish_frames(self.exchange, self.key, properties, &body)
            });
            let frames = frames.collect::<Vec<_>>().concat();
            *next += self.batch_size;
            raw.socket().write_all(&frames).ok()?;
            while first + answered < *next {
                match raw.try_method()? {
                    Method::BasicAck(BasicAck { delivery_tag, multiple }) => {
                        let from = if multiple { 0 } else { delivery_tag - 1 };
                        confirmed.insert(first + from..first + delivery_tag);
                        answered = confirmed.count_within(first..*next);
                    }
                    Method::ConnectionClose(close) if close.reply_code == 320 => return None,
                    other => panic!("expected a confirm, got {other:?}"),
                }
            }
            thread::sleep(PUBLISH_INTERVAL);
        }
    }

    /// Consumes until the broker hangs up. One message in a hundred is requeued first.
    fn consume(self, mut raw: Raw, received: &mut Ranges) -> Option<()> {
        let (start, mut unacked) = (Instant::now(), 0);
        loop {
            let (delivery_tag, redelivered) = match raw.try_method()? {
                Method::BasicDeliver(it) => (it.delivery_tag, it.redelivered),
                Method::ConnectionClose(close) if close.reply_code == 320 => return None,
                other => panic!("expected a delivery, got {other:?}"),
            };
            let number = number_of(&raw.body()?);
            if number.is_multiple_of(100) && !redelivered {
                raw.socket()
                    .write_all(&encoded(1, BasicReject { delivery_tag, requeue: true }))
                    .ok()?;
                continue;
            }
            received.insert(number..number + 1);
            unacked += 1;
            if unacked >= self.batch_size / 10 {
                unacked = 0;
                raw.socket()
                    .write_all(&encoded(1, BasicAck { delivery_tag, multiple: true }))
                    .ok()?;
            }
            while self.queue == "tidal" && start.elapsed().as_secs() % 6 >= 3 {
                thread::sleep(PUBLISH_INTERVAL);
            }
        }
    }
}

/// Runs clients that are reset, and an operator who watches and changes things.
fn churn(clients: &ResettingClients, api: &Api, seed: u64, is_over: &AtomicBool) -> u64 {
    let (mut rng, mut connections) = (fastrand::Rng::with_seed(seed), 0);
    while !is_over.load(Relaxed) {
        clients.send_one(&mut rng);
        connections += 1;
        if connections % 50 == 0 {
            let vhost = format!("vhosts/{connections}");
            api.put(&vhost, json!({}));
            api.put(&format!("queues/{connections}/q"), json!({"durable": true}));
            assert_eq!(api.status("DELETE", &vhost), 204);
            let definition = json!({"max-length": rng.u8(1..8)});
            api.put("policies/%2F/p", json!({"pattern": "^classic$", "definition": definition}));
            ["overview", "queues", "connections", "queues/%2F/tidal/browse?count=1"]
                .into_iter()
                .for_each(|path| _ = api.get(path));
        }
        thread::sleep(PUBLISH_INTERVAL / 5);
    }
    connections
}

/// Runs the broker once, and returns the resident and the stored bytes of each of its seconds.
fn run_once(
    broker: &mut Broker,
    progress: &mut [Progress],
    length: Duration,
    end: End,
) -> [Vec<u64>; 2] {
    define(&mut broker.raw());
    let (clients, api, is_over) =
        (ResettingClients::of(broker), broker.api(), AtomicBool::new(false));
    let (seed, mut samples) = (progress[0].next, [Vec::new(), Vec::new()]);
    thread::scope(|scope| {
        // Owned here, so that a failure kills it and so ends the threads.
        let mut running = std::mem::replace(broker, Broker::stopped());
        for (flow, Progress { next, confirmed, received }) in FLOWS.into_iter().zip(progress) {
            let (mut publisher, mut consumer) = (running.raw(), running.raw());
            publisher.must(ConfirmSelect::default());
            consumer.must(BasicQos { prefetch_count: 200, ..Default::default() });
            consumer.consume(flow.queue, false);
            scope.spawn(move || flow.publish(publisher, next, confirmed));
            scope.spawn(move || flow.consume(consumer, received));
        }
        let churning = scope.spawn(|| churn(&clients, &api, seed, &is_over));
        for _ in 0..length.as_secs() {
            thread::sleep(Duration::from_secs(1));
            samples[0].push(running.resident_bytes());
            samples[1].push(running.stored_bytes());
        }
        is_over.store(true, Relaxed);
        print!("{} resets, ", churning.join().unwrap());
        assert!(!running.log().contains("ERROR"));
        end(&mut running);
        *broker = running;
    });
    samples
}

/// Buffers and journals fill and empty, but a leak lifts the minimums too. The first third of a
/// run is left out, as tables are still growing.
fn minimums(samples: &[u64]) -> [u64; 2] {
    let third = samples.len() / 3;
    [&samples[third..2 * third], &samples[2 * third..]].map(|it| *it.iter().min().unwrap())
}

#[test]
#[ignore = "scripts/endurance soak"]
fn memory_and_disk_stay_flat_and_nothing_confirmed_is_lost() {
    let minutes = std::env::var("LEVERET_SOAK_MINUTES").map_or(20, |it| it.parse().unwrap());
    assert!(minutes >= 2, "a shorter soak shows no trend");
    let (mut broker, mut progress) =
        (with_memory(128).with_tls(), FLOWS.map(|_| Progress::default()));
    let mut first_stored = None;
    println!();
    for (cores, end) in RUNS {
        broker.restart(cores);
        print!("--cores {cores}: ");
        let length = Duration::from_secs(60 * minutes) / RUNS.len() as u32;
        let [resident, stored] = run_once(&mut broker, &mut progress, length, end);
        let show = |samples: &[u64]| {
            let ([earlier, later], peak) = (minimums(samples), *samples.iter().max().unwrap());
            let [earlier, later, peak] = [earlier, later, peak].map(|it| it as f64 / MIB as f64);
            format!("{earlier:.1} then {later:.1} MiB, peak {peak:.1}")
        };
        println!("memory {}; disk {}", show(&resident), show(&stored));
        let [earlier, later] = minimums(&resident);
        assert!(later < earlier + 6 * MIB, "memory grows");
        assert!(resident.iter().all(|&bytes| bytes < 128 * MIB), "memory passed its limit");
        let [earlier, later] = minimums(&stored);
        assert!(later < *first_stored.get_or_insert(earlier) + 32 * MIB, "the disk grows");
    }
    broker.restart(1);
    for (flow, Progress { confirmed, received, .. }) in FLOWS.iter().zip(&mut progress) {
        let mut missing = confirmed.clone();
        received.iter().for_each(|(numbers, ())| missing.remove(numbers));
        // Some are still being delayed, or waiting to expire.
        until(&format!("{} messages of {}", missing.count(), flow.queue), || {
            let mut raw = broker.raw();
            while let Method::BasicGetOk(_) =
                raw.call(1, BasicGet { queue: flow.queue.as_bytes(), no_ack: true })
            {
                let number = number_of(&raw.body().unwrap());
                missing.remove(number..number + 1);
            }
            missing.is_empty()
        });
        assert!(confirmed.count() > flow.batch_size * minutes * 100, "{} hardly moved", flow.queue);
    }
    println!(
        "{} confirmed, none lost",
        progress.iter().map(|it| it.confirmed.count()).sum::<u64>()
    );
}
