//! A disk that fills. `LEVERET_SMALL_DISK` names an empty file system of 256 MiB.

use std::fs::{self, File};
use std::io::Write;
use std::path::PathBuf;

use leveret::protocol::amqp091::codec::method::*;
use tempfile::TempDir;

use crate::backup::{StalledBackup, names_in, restore, restored};
use crate::harness::commands::{command, failed, ok};
use crate::harness::{Broker, Feed, number_of, until};

const BODY_BYTES: usize = 4096;

/// The part of the small disk that one test uses.
struct Disk(TempDir);

impl Disk {
    fn with_broker(cores: u16) -> (Self, Broker) {
        let disk = TempDir::new_in(std::env::var_os("LEVERET_SMALL_DISK").unwrap()).unwrap();
        let broker = Broker::stopped().cores(cores).flags(&["--memory-limit", "128MiB"]);
        fs::create_dir(disk.path().join("data")).unwrap();
        std::os::unix::fs::symlink(disk.path().join("data"), broker.data_dir()).unwrap();
        let broker = broker.started();
        broker.client().queue("jobs");
        (Self(disk), broker)
    }

    fn ballast(&self) -> PathBuf {
        self.0.path().join("ballast")
    }

    /// Takes every free byte, as another program might.
    fn fill(&self) {
        let mut file = File::options().create(true).append(true).open(self.ballast()).unwrap();
        while file.write_all(&[0; 1 << 16]).is_ok() {}
        assert_eq!(self.free_bytes(), 0);
    }

    fn free_bytes(&self) -> u64 {
        let stats = rustix::fs::statvfs(self.0.path()).unwrap();
        stats.f_bavail * stats.f_frsize
    }
}

/// Publishes from `next` on until the broker blocks the connection. Returns the number after.
fn publish_until_blocked(feed: &mut Feed, mut next: u64) -> u64 {
    loop {
        feed.send(next..next + 8).unwrap();
        next += 8;
        while feed.unconfirmed() > 8 {
            if feed.read_confirm().unwrap() {
                return next;
            }
        }
    }
}

#[test]
#[ignore = "scripts/endurance full_disk"]
fn disk_that_fills_gradually_blocks_publishers_while_consumers_drain() {
    for (cores, is_persistent) in [(1, true), (4, true), (1, false), (4, false)] {
        let (disk, mut broker) = Disk::with_broker(cores);
        let mut feed = Feed::to(&broker, "jobs", BODY_BYTES).persistent(is_persistent);
        let mut consumer = broker.raw();
        let (mut sent, mut taken) = (0, 0);
        for _ in 0..3 {
            sent = publish_until_blocked(&mut feed, sent);
            let blocked_bytes = disk.free_bytes();
            // Once unblocked, it confirms the rest.
            let (taken_before, mut probe) = (taken, broker.log().matches("unblocked").count());
            probe += 1;
            while broker.log().matches("unblocked").count() < probe {
                consumer.send(1, BasicGet { queue: b"jobs", no_ack: false });
                let delivered = consumer.delivery();
                assert_eq!(number_of(&delivered.body), taken);
                consumer.send(1, BasicAck { delivery_tag: delivered.tag, multiple: false });
                taken += 1;
            }
            let unblocked_bytes = disk.free_bytes();
            println!(
                "--cores {cores}: blocked with {} MB free, unblocked with {} MB after {} acks",
                blocked_bytes / 1_000_000,
                unblocked_bytes / 1_000_000,
                taken - taken_before
            );
            assert!(blocked_bytes > 0 && unblocked_bytes > 55_000_000);
            while feed.unconfirmed() > 0 {
                feed.read_confirm().unwrap();
            }
        }
        assert!(!broker.log().contains("ERROR"));
        consumer.call(1, ChannelClose::default());
        broker.expect_numbered("jobs", taken..sent);
        broker.stop();
    }
}

#[test]
#[ignore = "scripts/endurance full_disk"]
fn disk_that_fills_at_once_works_again_when_there_is_room() {
    for cores in [1, 4] {
        let (disk, mut broker) = Disk::with_broker(cores);
        let mut feed = Feed::to(&broker, "jobs", BODY_BYTES);
        feed.publish(0..10_000);
        // Without its reserve, the journal itself meets the full disk.
        fs::remove_file(broker.data_dir().join("reserve")).unwrap();
        disk.fill();
        let sent = publish_until_blocked(&mut feed, 10_000);
        fs::remove_file(disk.ballast()).unwrap();
        feed.publish(sent..sent + 10_000);
        broker.client().queue("later");
        broker.kill();
        broker.restart(2);
        broker.expect_numbered("jobs", 0..sent + 10_000);
    }
}

#[test]
#[ignore = "scripts/endurance full_disk"]
fn disk_that_fills_under_load_holds_all_that_was_confirmed() {
    for round in 0..12 {
        let (disk, mut broker) = Disk::with_broker(1 + round % 4);
        let mut feed = Feed::to(&broker, "jobs", BODY_BYTES);
        feed.publish(0..1000 * u64::from(round));
        if round % 2 == 0 {
            fs::remove_file(broker.data_dir().join("reserve")).unwrap();
        }
        std::thread::scope(|scope| {
            scope.spawn(|| {
                File::create(disk.ballast()).map(
                    |mut file| {
                        while file.write_all(&[0; 1 << 20]).is_ok() {}
                    },
                )
            });
            publish_until_blocked(&mut feed, 1000 * u64::from(round));
        });
        broker.kill();
        while feed.read_confirm().is_some() {}
        fs::remove_file(disk.ballast()).unwrap();
        broker.restart(2);
        let stored = broker.client().count("jobs").unwrap().into();
        assert!(stored >= feed.confirmed());
        broker.expect_numbered("jobs", 0..stored);
    }
}

#[test]
#[ignore = "scripts/endurance full_disk"]
fn broker_starts_and_drains_on_a_full_disk() {
    for (cores, count, is_clean) in [(1, 20_000, true), (4, 20_000, false), (2, 1000, false)] {
        let (disk, mut broker) = Disk::with_broker(3);
        Feed::to(&broker, "jobs", BODY_BYTES).publish(0..count);
        if is_clean {
            broker.stop()
        } else {
            broker.kill()
        }
        // The second start finds the reserve spent.
        disk.fill();
        broker.restart(cores);
        broker.stop();
        disk.fill();
        broker.restart(cores);
        broker.expect_numbered("jobs", 0..count);
        crate::harness::until("the disk to be given back", || broker.stored_bytes() < 2 << 20);
        broker.stop();
        broker.restart(cores);
        assert_eq!(broker.client().count("jobs"), Some(0));
    }
}

#[test]
#[ignore = "scripts/endurance full_disk"]
fn full_disk_is_backed_up_and_a_stalled_backup_does_not_keep_it_from_draining() {
    let (disk, broker) = Disk::with_broker(2);
    Feed::to(&broker, "jobs", BODY_BYTES).publish(0..30_000);
    disk.fill();
    ok(&broker, "backup copy");
    restored(&broker.path("copy"), 1).expect_numbered("jobs", 0..30_000);

    let backup = StalledBackup::of(&broker);
    broker.expect_numbered("jobs", 0..30_000);
    until("the room to come back", || disk.free_bytes() > 110 << 20);
    let said = backup.finish(&broker.path("part")).unwrap_err();
    assert!(said.contains("given up by the broker: its disk is nearly full"), "{said}");
    assert!(failed(&mut restore(&broker.path("part"), &Broker::stopped())).contains("given up"));
}

#[test]
#[ignore = "scripts/endurance full_disk"]
fn stalled_backup_is_given_up_before_it_blocks_publishers() {
    let (_disk, broker) = Disk::with_broker(2);
    let mut feed = Feed::to(&broker, "jobs", BODY_BYTES);
    feed.publish(0..30_000);
    let backup = StalledBackup::of(&broker);
    broker.expect_numbered("jobs", 0..30_000);
    feed.publish(0..30_000);
    assert!(!broker.log().contains("publishers are blocked"));
    assert!(backup.finish(&broker.path("part")).unwrap_err().contains("given up"));
}

#[test]
#[ignore = "scripts/endurance full_disk"]
fn backup_or_restore_that_finds_no_room_fails_and_leaves_nothing() {
    let (broker, target) = (Broker::start(), Broker::stopped());
    broker.client().queue("jobs");
    Feed::to(&broker, "jobs", BODY_BYTES).publish(0..5000);
    ok(&broker, "backup copy");
    let disk = Disk(TempDir::new_in(std::env::var_os("LEVERET_SMALL_DISK").unwrap()).unwrap());
    let (last, data) = (disk.0.path().join("last"), disk.0.path().join("data"));
    fs::write(&last, "the last backup").and_then(|()| fs::create_dir(&data)).unwrap();
    std::os::unix::fs::symlink(&data, target.data_dir()).unwrap();
    disk.fill();
    let ballast = File::options().write(true).open(disk.ballast()).unwrap();
    ballast.set_len(ballast.metadata().unwrap().len() - (8 << 20)).unwrap();
    let names = names_in(disk.0.path());
    for command in
        [command(&broker, "backup").arg(&last), &mut restore(&broker.path("copy"), &target)]
    {
        let said = failed(command);
        assert!(said.contains("cannot write") && said.contains("No space left"), "{said}");
        assert!(names_in(disk.0.path()) == names && names_in(&data).is_empty());
    }
    assert_eq!(fs::read(last).unwrap(), b"the last backup");
}

#[test]
#[ignore = "scripts/endurance full_disk"]
fn a_traced_vhost_drains_a_full_disk_and_a_reader_of_its_traces_gets_all() {
    const COUNT: u64 = 30_000;
    for has_reader in [true, false] {
        let (disk, broker) = Disk::with_broker(2);
        let mut feed = Feed::to(&broker, "jobs", BODY_BYTES);
        for first in (0..COUNT).step_by(100) {
            feed.send(first..first + 100).unwrap();
            while feed.unconfirmed() > 0 {
                feed.read_confirm().unwrap();
            }
        }
        let (mut reader, mut consumer) = (broker.raw(), broker.raw());
        reader.queue("traces", &Default::default());
        reader.bind("traces", "amq.rabbitmq.trace", "#");
        broker.api().put("vhosts/%2F", serde_json::json!({"tracing": true}));
        disk.fill();
        until("the alarm", || broker.log().contains("publishers are blocked"));
        std::thread::scope(|scope| {
            if has_reader {
                reader.consume("traces", true);
                scope.spawn(|| (0..COUNT).for_each(|_| _ = reader.delivery()));
            }
            consumer.consume("jobs", true);
            (0..COUNT).for_each(|it| assert_eq!(number_of(&consumer.delivery().body), it));
        });
        assert!(broker.peak_bytes() - broker.code_bytes() < 128 << 20);
    }
}
