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
/// Each lasts a quarter of the time, which gives a leak minutes to show. The cores change too.
const LIVES: [(u16, End); 4] =
    [(2, Broker::kill), (1, Broker::stop), (3, Broker::kill), (2, Broker::kill)];
const BEAT: Duration = Duration::from_millis(20);

/// Numbered messages that go in by `exchange` and `key`, and must all come out of `queue`.
#[derive(Clone, Copy)]
struct Way {
    exchange: &'static str,
    key: &'static str,
    queue: &'static str,
    body_bytes: usize,
    each_beat: u64,
}

const WAYS: [Way; 6] = [
    Way { exchange: "", key: "plain", queue: "plain", body_bytes: 16, each_beat: 500 },
    Way { exchange: "soak", key: "a.quorum", queue: "voted", body_bytes: 1024, each_beat: 20 },
    Way { exchange: "", key: "expiring", queue: "dead", body_bytes: 256, each_beat: 20 },
    Way { exchange: "later", key: "", queue: "late", body_bytes: 256, each_beat: 20 },
    Way { exchange: "", key: "retried", queue: "retried", body_bytes: 64, each_beat: 20 },
    // Its consumer rests half of the time, so that it spills.
    Way { exchange: "", key: "tidal", queue: "tidal", body_bytes: 140_000, each_beat: 1 },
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
struct Ledger {
    next: u64,
    confirmed: Ranges,
    received: Ranges,
}

impl Way {
    /// Until the broker hangs up.
    fn publish(self, mut raw: Raw, next: &mut u64, confirmed: &mut Ranges) -> Option<()> {
        let headers = TableBuf::default().with("x-delay", Value::I64(300));
        let (delivery_mode, headers) = (Some(Properties::PERSISTENT), Some(headers.as_table()));
        let properties = Properties { delivery_mode, headers, ..Default::default() };
        let (first, mut answered) = (*next, 0);
        loop {
            let frames = (*next..*next + self.each_beat).map(|number| {
                let body = number.to_be_bytes().repeat(self.body_bytes / 8);
                Raw::publish_frames(self.exchange, self.key, properties, &body)
            });
            let frames = frames.collect::<Vec<_>>().concat();
            *next += self.each_beat;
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
            thread::sleep(BEAT);
        }
    }

    /// The same. It hands one in a hundred back at first.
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
            if unacked >= self.each_beat / 10 {
                unacked = 0;
                raw.socket()
                    .write_all(&encoded(1, BasicAck { delivery_tag, multiple: true }))
                    .ok()?;
            }
            while self.queue == "tidal" && start.elapsed().as_secs() % 6 >= 3 {
                thread::sleep(BEAT);
            }
        }
    }
}

/// Visitors, and an operator who watches and changes things.
fn churn(visitors: &Visitors, api: &Api, seed: u64, is_over: &AtomicBool) -> u64 {
    let (mut rng, mut visits) = (fastrand::Rng::with_seed(seed), 0);
    while !is_over.load(Relaxed) {
        visitors.send_one(&mut rng);
        visits += 1;
        if visits % 50 == 0 {
            let vhost = format!("vhosts/{visits}");
            api.put(&vhost, json!({}));
            api.put(&format!("queues/{visits}/q"), json!({"durable": true}));
            assert_eq!(api.status("DELETE", &vhost), 204);
            let definition = json!({"max-length": rng.u8(1..8)});
            api.put("policies/%2F/p", json!({"pattern": "^classic$", "definition": definition}));
            ["overview", "queues", "connections", "queues/%2F/tidal/browse?count=1"]
                .into_iter()
                .for_each(|path| _ = api.get(path));
        }
        thread::sleep(BEAT / 5);
    }
    visits
}

/// Runs one life, and returns the resident and the stored bytes of each of its seconds.
fn live(broker: &mut Broker, ledgers: &mut [Ledger], length: Duration, end: End) -> [Vec<u64>; 2] {
    define(&mut broker.raw());
    let (visitors, api, is_over) = (Visitors::of(broker), broker.api(), AtomicBool::new(false));
    let (seed, mut samples) = (ledgers[0].next, [Vec::new(), Vec::new()]);
    thread::scope(|scope| {
        // Owned here, so that a failure kills it and so ends the threads.
        let mut running = std::mem::replace(broker, Broker::stopped());
        for (way, Ledger { next, confirmed, received }) in WAYS.into_iter().zip(ledgers) {
            let (mut publisher, mut consumer) = (running.raw(), running.raw());
            publisher.must(ConfirmSelect::default());
            consumer.must(BasicQos { prefetch_count: 200, ..Default::default() });
            consumer.consume(way.queue, false);
            scope.spawn(move || way.publish(publisher, next, confirmed));
            scope.spawn(move || way.consume(consumer, received));
        }
        let churning = scope.spawn(|| churn(&visitors, &api, seed, &is_over));
        for _ in 0..length.as_secs() {
            thread::sleep(Duration::from_secs(1));
            samples[0].push(running.resident_bytes());
            samples[1].push(running.stored_bytes());
        }
        is_over.store(true, Relaxed);
        print!("{} visitors, ", churning.join().unwrap());
        assert!(!running.log().contains("ERROR"));
        end(&mut running);
        *broker = running;
    });
    samples
}

/// Buffers and journals fill and empty, but a leak lifts the troughs too. The first third of a
/// life is left out, as tables are still growing.
fn troughs(samples: &[u64]) -> [u64; 2] {
    let third = samples.len() / 3;
    [&samples[third..2 * third], &samples[2 * third..]].map(|it| *it.iter().min().unwrap())
}

#[test]
#[ignore = "scripts/endurance soak"]
fn memory_and_disk_stay_flat_and_nothing_confirmed_is_lost() {
    let minutes = std::env::var("LEVERET_SOAK_MINUTES").map_or(20, |it| it.parse().unwrap());
    assert!(minutes >= 2, "a shorter soak shows no trend");
    let (mut broker, mut ledgers) = (with_memory(128).with_tls(), WAYS.map(|_| Ledger::default()));
    let mut first_stored = None;
    println!();
    for (cores, end) in LIVES {
        broker.restart(cores);
        print!("--cores {cores}: ");
        let length = Duration::from_secs(60 * minutes) / LIVES.len() as u32;
        let [resident, stored] = live(&mut broker, &mut ledgers, length, end);
        let show = |samples: &[u64]| {
            let ([earlier, later], peak) = (troughs(samples), *samples.iter().max().unwrap());
            let [earlier, later, peak] = [earlier, later, peak].map(|it| it as f64 / MIB as f64);
            format!("{earlier:.1} then {later:.1} MiB, peak {peak:.1}")
        };
        println!("memory {}; disk {}", show(&resident), show(&stored));
        let [earlier, later] = troughs(&resident);
        assert!(later < earlier + 6 * MIB, "memory grows");
        assert!(resident.iter().all(|&bytes| bytes < 128 * MIB), "memory passed its limit");
        let [earlier, later] = troughs(&stored);
        assert!(later < *first_stored.get_or_insert(earlier) + 32 * MIB, "the disk grows");
    }
    broker.restart(1);
    for (way, Ledger { confirmed, received, .. }) in WAYS.iter().zip(&mut ledgers) {
        let mut missing = confirmed.clone();
        received.iter().for_each(|(numbers, ())| missing.remove(numbers));
        // Some are still being delayed, or waiting to expire.
        until(&format!("{} messages of {}", missing.count(), way.queue), || {
            let mut raw = broker.raw();
            while let Method::BasicGetOk(_) =
                raw.call(1, BasicGet { queue: way.queue.as_bytes(), no_ack: true })
            {
                let number = number_of(&raw.body().unwrap());
                missing.remove(number..number + 1);
            }
            missing.is_empty()
        });
        assert!(confirmed.count() > way.each_beat * minutes * 100, "{} hardly moved", way.queue);
    }
    println!("{} confirmed, none lost", ledgers.iter().map(|it| it.confirmed.count()).sum::<u64>());
}
