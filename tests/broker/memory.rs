//! Peak resident memory stays under `--memory-limit`, and the disk is given back afterwards.

use std::io::Write;
use std::thread;

use leveret::message::Properties;

use crate::harness::{Broker, Feed, Raw, until};

const MIB: u64 = 1 << 20;
const GIB: u64 = 1 << 30;

/// Runs `scenario` on one core and on four. It must leave the queues all but empty.
fn stays_under_the_limit(scenario: impl Fn(&mut Broker)) {
    let peaks = [1, 4].map(|cores| {
        let mut broker =
            Broker::stopped().cores(cores).flags(&["--memory-limit", "256MiB"]).started();
        scenario(&mut broker);
        until("the disk to be given back", || broker.stored_bytes() < 8 * MIB);
        let (peak, left) = (broker.peak_bytes(), broker.stored_bytes());
        print!("[--cores {cores}: peak {} MiB, {} KiB left on disk] ", peak / MIB, left >> 10);
        broker.stop();
        peak
    });
    assert!(peaks.iter().all(|&peak| peak < 256 * MIB));
}

fn backlog(is_persistent: bool, body_bytes: u64) {
    stays_under_the_limit(|broker| {
        broker.client().queue("backlog");
        let count = 2 * GIB / (body_bytes + 48);
        let flags = format!("-p -u backlog -s {body_bytes}");
        let mode = if is_persistent { "-f persistent" } else { "" };
        broker.perf(&format!("{flags} -y 0 -C {count} {mode}"));
        broker.client().await_count("backlog", count as u32);
        assert!(broker.stored_bytes() > GIB);
        broker.perf(&format!("{flags} -x 0 -D {count} -q 5000 -A 100"));
        assert_eq!(broker.client().count("backlog"), Some(0));
    });
}

#[test]
#[ignore = "scripts/endurance memory"]
fn persistent_backlog_of_2_gib() {
    backlog(true, 1024);
}

#[test]
#[ignore = "scripts/endurance memory"]
fn transient_backlog_of_2_gib() {
    backlog(false, 1024);
}

#[test]
#[ignore = "scripts/endurance memory"]
fn backlog_of_2_gib_in_tiny_messages() {
    backlog(true, 16);
}

#[test]
#[ignore = "scripts/endurance memory"]
fn two_stalled_consumers_on_a_fanout() {
    stays_under_the_limit(|broker| {
        let client = broker.client();
        let stalled = [("acks", false), ("no acks", true)].map(|(queue, no_ack)| {
            client.queue(queue);
            client.bind(queue, "amq.fanout", "");
            let mut raw = broker.raw();
            raw.consume(queue, no_ack);
            raw
        });
        let count = GIB / 4096;
        Feed::through(broker, "amq.fanout", 4096).persistent(false).publish(0..count);
        drop(stalled);
        client.await_count("acks", count as u32);
        broker.expect_numbered("acks", 0..count);
        assert!(broker.drain_numbered("no acks").len() as u64 > count / 2);
    });
}

#[test]
#[ignore = "scripts/endurance memory"]
fn two_competing_consumers_that_never_ack() {
    stays_under_the_limit(|broker| {
        let (client, count) = (broker.client(), 2 * GIB / 1024);
        client.queue("work");
        let sockets = [0, 1].map(|_| {
            let mut raw = broker.raw();
            raw.consume("work", false);
            let mut socket = raw.socket().try_clone().unwrap();
            thread::spawn(move || std::io::copy(&mut socket, &mut std::io::sink()));
            raw
        });
        broker.perf(&format!("-p -u work -y 0 -s 1024 -c 2000 -f persistent -C {count}"));
        sockets.iter().for_each(|raw| raw.socket().shutdown(std::net::Shutdown::Both).unwrap());
        client.await_count("work", count as u32);
        broker.perf(&format!("-p -u work -x 0 -s 1024 -D {count} -q 5000 -A 100"));
    });
}

#[test]
#[ignore = "scripts/endurance memory"]
fn one_message_held_unacked_under_full_load() {
    stays_under_the_limit(|broker| {
        let client = broker.client();
        client.queue("busy");
        client.send("busy", "held");
        client.get("busy").unwrap();
        broker.perf("-p -u busy -s 1024 -f persistent -c 2000 -q 2000 -A 100 -C 2000000");
        broker.perf("-p -u busy -q 2000 -A 100 -C 20000000");
        until("the held message to pin nothing", || broker.stored_bytes() < 8 * MIB);
        client.close();
        assert_eq!(broker.client().drain("busy")[0].data, b"held");
    });
}

#[test]
#[ignore = "scripts/endurance memory"]
fn thousand_queues_that_all_back_up() {
    stays_under_the_limit(|broker| {
        let client = broker.client();
        let queues: Vec<_> = (0..1000).map(|index| format!("queue-{index}")).collect();
        queues.iter().for_each(|queue| client.queue(queue));
        let mut feed = Feed::to(broker, "", 4096);
        for start in (0..256).step_by(4) {
            for queue in &queues {
                feed.key.clone_from(queue);
                feed.send(start..start + 4).unwrap();
            }
        }
        queues.iter().for_each(|queue| client.await_count(queue, 256));
        thread::scope(|scope| {
            for queue in &queues {
                let broker = &*broker;
                scope.spawn(move || broker.expect_numbered(queue, 0..256));
            }
        });
    });
}

/// Has many publishers write to a few queues as fast as the broker reads.
fn flood(publishers: usize, body_bytes: usize, total_bytes: u64) {
    stays_under_the_limit(|broker| {
        let client = broker.client();
        let queues = ["a", "b", "c", "d"];
        queues.iter().for_each(|queue| client.queue(queue));
        let batch = (256 << 10) / body_bytes + 1;
        let batches = total_bytes as usize / (publishers * batch * body_bytes);
        let frames = [(0, 1), (1, 1), (2, 2), (3, 2)].map(|(queue, mode)| {
            let properties = Properties { delivery_mode: Some(mode), ..Default::default() };
            Raw::publish_frames("", queues[queue], properties, &vec![0; body_bytes]).repeat(batch)
        });
        let connections: Vec<_> = (0..publishers).map(|_| broker.raw()).collect();
        thread::scope(|scope| {
            for (index, raw) in connections.iter().enumerate() {
                let frames = &frames[index / (publishers / 4)];
                scope.spawn(|| (0..batches).for_each(|_| raw.socket().write_all(frames).unwrap()));
            }
        });
        let count = publishers / 4 * batches * batch;
        queues.iter().for_each(|queue| client.await_count(queue, count as u32));
        thread::scope(|scope| {
            for queue in queues {
                let broker = &*broker;
                scope.spawn(move || assert_eq!(broker.drain_numbered(queue).len(), count));
            }
        });
    });
}

#[test]
#[ignore = "scripts/endurance memory"]
fn five_hundred_flooding_publishers() {
    flood(500, 4096, GIB);
}

#[test]
#[ignore = "scripts/endurance memory"]
fn hundred_publishers_of_2_mib_messages() {
    flood(100, 2 << 20, GIB);
}

#[test]
#[ignore = "scripts/endurance memory"]
fn sixteen_publishers_of_16_mib_messages() {
    flood(16, 16 << 20, GIB);
}
