//! Every feature at once, under a low memory limit and through a kill.
//!
//! With `LEVERET_CGROUP` naming an empty memory cgroup, the broker runs in that under the same limit.
//! `LEVERET_MIXED=90/4` gives the random case that limit in MiB, and those cores.

use std::fs;
use std::io::{Read, Write};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use leveret::base::limits::{KIB, MIB};
use leveret::base::settings::Settings;
use leveret::base::shares::{largest_message_bytes, limit_min_bytes, overhead_bytes};
use leveret::message::{Properties, TableBuf, Value};
use leveret::protocol::amqp091::codec::method::*;

use crate::harness::{Broker, Raw, encoded};

const ROUND: Duration = Duration::from_secs(25);
const FANOUT_QUEUES: usize = 200;
/// From a message that shares its batch with thousands to the largest there can be.
const SIZES: [usize; 9] =
    [16, 1000, 20 * KIB, 100 * KIB, 400 * KIB, MIB, 4 * MIB, 8 * MIB, 16 * MIB];

/// One step of a client, with its own connection and the number of the step.
type Step = fn(&Broker, &mut Raw, usize);

fn table<'a>(entries: impl IntoIterator<Item = (&'a str, Value<'a>)>) -> TableBuf {
    entries.into_iter().fold(TableBuf::default(), |all, (name, value)| all.with(name, value))
}

fn declare(broker: &Broker) {
    let (mut raw, word, number) = (broker.raw().for_bulk(), Value::String, Value::I64);
    let bounded = ("x-max-length-bytes", number(200 * MIB as i64));
    let dies =
        [("x-dead-letter-exchange", word(b"")), ("x-dead-letter-routing-key", word(b"dead"))];
    for name in ["backlog", "work", "slow", "stalled", "dead", "gets", "committed", "delayed"] {
        raw.queue(name, &table([bounded]));
    }
    raw.queue("expiring", &table(dies.into_iter().chain([("x-message-ttl", number(300))])));
    raw.queue("ranked", &table([bounded, ("x-max-priority", number(5))]));
    raw.queue("once", &table([bounded, ("x-message-deduplication", Value::Bool(true))]));
    raw.queue("log", &table([bounded, ("x-queue-type", word(b"stream"))]));
    let retries = [("x-delayed-retry-type", word(b"all")), ("x-delayed-retry-min", number(200))];
    let quorum = [bounded, ("x-queue-type", word(b"quorum")), ("x-delivery-limit", number(2))];
    raw.queue("retried", &table(quorum.into_iter().chain(retries).chain(dies)));
    raw.must(ExchangeDeclare {
        exchange: b"later",
        kind: b"x-delayed-message",
        durable: true,
        arguments: table([("x-delayed-type", word(b"fanout"))]).as_table(),
        ..Default::default()
    });
    raw.bind("delayed", "later", "");
    let short = table([("x-max-length-bytes", number(20 * MIB as i64))]);
    let model = QueueDeclare { durable: true, arguments: short.as_table(), ..Default::default() };
    raw.queues(FANOUT_QUEUES, model).unwrap();
    raw.bindings(FANOUT_QUEUES, "amq.fanout", |it| (format!("q{it}"), String::new())).unwrap();
}

/// Publishes one message of the step's size, or as many as make up 200 KiB.
fn publish(raw: &mut Raw, exchange: &str, key: &str, mut properties: Properties, step: usize) {
    let body = vec![step as u8; SIZES[step % SIZES.len()]];
    properties.delivery_mode = Some(if step.is_multiple_of(3) { 1 } else { 2 });
    let frames = Raw::publish_frames(exchange, key, properties, &body);
    raw.write(&frames.repeat((200 * KIB).div_ceil(frames.len())));
}

fn feed(raw: &mut Raw, queue: &str, step: usize) {
    publish(raw, "", queue, Properties::default(), step);
    raw.ready(queue);
}

/// Takes a delivery if one comes soon. It subscribes in its first step.
fn receive(raw: &mut Raw, queue: &str, step: usize) -> Option<u64> {
    if step == 0 {
        raw.must(BasicQos { prefetch_count: 200, ..Default::default() });
        let first = table([("x-stream-offset", Value::String(b"first"))]);
        let arguments = if queue == "log" { first.as_table() } else { Default::default() };
        raw.must(BasicConsume { queue: queue.as_bytes(), arguments, ..Default::default() });
    }
    let delivered = raw.has_input(Duration::from_millis(100)).then(|| raw.delivery())?;
    assert!(
        delivered.body.first() == delivered.body.last() && SIZES.contains(&delivered.body.len())
    );
    Some(delivered.tag)
}

fn work(raw: &mut Raw, queue: &str, step: usize) {
    if let Some(delivery_tag) = receive(raw, queue, step) {
        raw.send(1, BasicAck { delivery_tag, multiple: false });
    }
}

/// A consumer of its own connection that reads so much every tenth of a second, for three seconds.
fn read_slowly(broker: &Broker, queue: &str, bytes: usize) {
    let mut raw = broker.raw();
    socket2::SockRef::from(raw.socket()).set_recv_buffer_size(64 * KIB).unwrap();
    raw.consume(queue, false);
    raw.socket().set_nonblocking(true).unwrap();
    for _ in 0..30 {
        _ = raw.socket().read(&mut vec![0; bytes]);
        thread::sleep(Duration::from_millis(100));
    }
}

/// Each with its name, and how many there are of it.
const CLIENTS: &[(&str, usize, Step)] = &[
    ("feeds", 4, |_, raw, step| {
        let queues = ["backlog", "work", "slow", "stalled", "gets", "expiring", "log", "retried"];
        feed(raw, queues[fastrand::usize(..queues.len())], step);
    }),
    ("floods", 20, |_, raw, step| feed(raw, "work", step % 4)),
    ("fanouts", 1, |_, raw, step| {
        publish(raw, "amq.fanout", "", Properties::default(), step);
        raw.ready("q0");
    }),
    ("priorities", 1, |_, raw, step| {
        let priority = Some(fastrand::u8(..6));
        publish(raw, "", "ranked", Properties { priority, ..Default::default() }, step);
        raw.ready("ranked");
    }),
    ("delays", 1, |_, raw, step| {
        let headers = table([("x-delay", Value::I64(fastrand::i64(1..3000)))]);
        let properties = Properties { headers: Some(headers.as_table()), ..Default::default() };
        publish(raw, "later", "", properties, step);
        raw.ready("delayed");
    }),
    ("ids", 1, |_, raw, _| {
        let frames = (0..1000).flat_map(|_| {
            let headers = table([("x-deduplication-header", Value::I64(fastrand::i64(..)))]);
            let properties = Properties { headers: Some(headers.as_table()), ..Default::default() };
            Raw::publish_frames("", "once", properties, &[0; SIZES[0]])
        });
        raw.write(&Vec::from_iter(frames));
        raw.ready("once");
    }),
    ("commits", 2, |_, raw, step| {
        raw.must(TxSelect {});
        (0..4).for_each(|more| {
            publish(raw, "", "committed", Properties::default(), (step + more) % 7)
        });
        raw.must(TxCommit {});
    }),
    ("direct replies", 1, |broker, raw, step| {
        let mut requester = broker.raw();
        let (address, body) = (requester.reply_address(), vec![0; SIZES[step % SIZES.len()]]);
        raw.publish("", &address, Properties::default(), &body);
        assert_eq!(requester.delivery().body.len(), body.len());
        requester.call(0, ConnectionClose::default());
    }),
    ("gets", 2, |_, raw, step| {
        match raw.call(1, BasicGet { queue: b"gets", no_ack: false }) {
            Method::BasicGetOk(_) => _ = raw.body(),
            // It has been refused for all that it and the others have yet to acknowledge.
            Method::ChannelClose(_) => {
                raw.send(1, ChannelCloseOk {});
                raw.must(ChannelOpen {});
            }
            _ => {}
        }
        if step % 500 == 499 {
            raw.send(1, BasicAck { delivery_tag: 0, multiple: true });
        }
    }),
    ("work", 3, |_, raw, step| work(raw, "work", step)),
    ("dead letters", 1, |_, raw, step| work(raw, "dead", step)),
    ("ranked work", 1, |_, raw, step| work(raw, "ranked", step)),
    ("delayed work", 1, |_, raw, step| work(raw, "delayed", step)),
    ("listeners", 1, |_, raw, step| work(raw, "q7", step)),
    ("stream reads", 2, |_, raw, step| work(raw, "log", step)),
    ("retries", 1, |_, raw, step| {
        if let Some(delivery_tag) = receive(raw, "retried", step) {
            raw.write(&encoded(1, BasicReject { delivery_tag, requeue: true }));
        }
    }),
    ("slow consumers", 10, |broker, _, _| read_slowly(broker, "slow", 64 * KIB)),
    ("stalled consumers", 10, |broker, _, _| read_slowly(broker, "stalled", 0)),
    ("scrapes", 2, |broker, _, _| {
        ["queues", "channels", "overview"].iter().for_each(|path| _ = broker.api().get(path));
        assert_eq!(broker.anonymous("metrics").status("GET", "/metrics/per-object"), 200);
        thread::sleep(Duration::from_millis(100));
    }),
];

/// Runs all the clients for a round, and prints how many steps each kind has made.
fn run_clients(broker: &Broker, largest_bytes: usize) {
    let is_over = &AtomicBool::new(false);
    thread::scope(|scope| {
        let start = |step: Step| {
            let mut raw = broker.raw();
            raw.socket().set_read_timeout(Some(8 * ROUND)).unwrap();
            raw.socket().set_write_timeout(Some(8 * ROUND)).unwrap();
            let steps = (0..).filter(move |it| SIZES[it % SIZES.len()] <= largest_bytes);
            let steps = steps.take_while(|_| !is_over.load(Relaxed));
            scope.spawn(move || steps.map(|number| step(broker, &mut raw, number)).count())
        };
        let kinds = CLIENTS
            .iter()
            .map(|&(name, count, step)| (name, Vec::from_iter((0..count).map(|_| start(step)))));
        let kinds = Vec::from_iter(kinds);
        thread::sleep(ROUND);
        is_over.store(true, Relaxed);
        for (name, clients) in kinds {
            print!("{name} {}, ", clients.into_iter().map(|it| it.join().unwrap()).sum::<usize>());
        }
    });
}

fn launch(broker: &mut Broker, limit_bytes: usize) {
    let mut command = broker.command();
    if let Some(cgroup) = std::env::var_os("LEVERET_CGROUP").map(PathBuf::from) {
        let files = ["memory.max", "memory.limit_in_bytes"].map(|it| cgroup.join(it));
        let limit = files.iter().find(|it| it.exists()).expect("a memory cgroup");
        fs::write(limit, limit_bytes.to_string()).unwrap();
        let mut members =
            fs::File::options().write(true).open(cgroup.join("cgroup.procs")).unwrap();
        // SAFETY: the closure makes one system call, and allocates nothing.
        unsafe { command.pre_exec(move || members.write_all(b"0")) };
    }
    broker.launch(command).unwrap();
}

/// Messages are up to the `max-message-size` that follows from the limit.
fn stays_under(limit_mib: usize, cores: u16) {
    let room_bytes = largest_message_bytes(limit_mib * MIB - overhead_bytes(cores));
    let largest_bytes = (1 << room_bytes.ilog2()).min(Settings::default().message_max_bytes);
    let limit = format!("{limit_mib}MiB");
    let mut broker = Broker::stopped().cores(cores).flags(&["--memory-limit", &limit]);
    let peaks_mib = [true, false].map(|is_first| {
        launch(&mut broker, limit_mib * MIB);
        if is_first {
            declare(&broker);
        }
        run_clients(&broker, largest_bytes);
        let peak_mib = broker.peak_bytes() as usize / MIB;
        println!("peak {peak_mib} of {limit_mib} MiB");
        broker.kill();
        peak_mib
    });
    assert!(peaks_mib.iter().all(|&it| it < limit_mib));
}

#[test]
#[ignore = "scripts/endurance mixed_load"]
fn two_cores_stay_under_64_mib() {
    stays_under(64, 2);
}

#[test]
#[ignore = "scripts/endurance mixed_load"]
fn two_cores_stay_under_104_mib() {
    stays_under(104, 2);
}

#[test]
#[ignore = "scripts/endurance mixed_load"]
fn sixteen_cores_stay_under_400_mib() {
    stays_under(400, 16);
}

#[test]
#[ignore = "scripts/endurance mixed_load"]
fn sixteen_cores_stay_under_146_mib() {
    stays_under(146, 16);
}

#[test]
#[ignore = "scripts/endurance mixed_load"]
fn random_cores_stay_under_a_random_low_limit() {
    let given = std::env::var("LEVERET_MIXED").ok().map(|it| {
        let (limit_mib, cores) = it.split_once('/').expect("a limit and cores, such as 90/4");
        (limit_mib.parse().unwrap(), cores.parse().unwrap())
    });
    let (limit_mib, cores) = given.unwrap_or_else(|| {
        let cores = fastrand::u16(1..=16);
        (limit_min_bytes(cores, 8 * MIB) / MIB + fastrand::usize(..100), cores)
    });
    println!("LEVERET_MIXED={limit_mib}/{cores}");
    stays_under(limit_mib, cores);
}
