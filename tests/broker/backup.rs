//! `leveret backup` and `leveret restore`. The simulator tests the cut under every schedule.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::Path;
use std::process::{Child, Command, Stdio};

use lapin::types::AMQPValue;
use leveret::message::Properties;
use leveret::protocol::amqp091::codec::method::*;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;

use crate::harness::commands::*;
use crate::harness::*;

const BODY_BYTES: usize = 64 << 10;
/// So many are more than sockets and pipes hold, so a backup of them waits for its reader.
const BACKLOG: u64 = 640;

/// Restores into the folder of a broker that has not run yet.
pub fn restore(file: &Path, target: &Broker) -> Command {
    let mut command = leveret();
    command.arg("restore").arg(file).arg("--data-dir").arg(target.data_dir());
    command
}

pub fn restored(file: &Path, cores: u16) -> Broker {
    let target = Broker::stopped().cores(cores);
    done(&mut restore(file, &target));
    target.started()
}

fn with_backlog(count: u64) -> Broker {
    let broker = Broker::stopped().cores(2).flags(&["--memory-limit", "64MiB"]).started();
    broker.client().queue("jobs");
    Feed::to(&broker, "jobs", BODY_BYTES).publish(0..count);
    broker
}

/// A backup into a pipe, which is not read until [`Self::finish`].
pub struct StalledBackup(Child, Vec<u8>);

impl StalledBackup {
    pub fn of(broker: &Broker) -> Self {
        let mut backup = command(broker, "backup -");
        let mut child = backup.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        // That much reaches into the messages.
        let mut read = vec![0; 128 << 10];
        child.stdout.as_mut().unwrap().read_exact(&mut read).unwrap();
        Self(child, read)
    }

    /// Reads the rest into a file. Gives what the command says if it fails.
    pub fn finish(self, file: &Path) -> Result<(), String> {
        let ended = self.0.wait_with_output().unwrap();
        fs::write(file, [self.1, ended.stdout].concat()).unwrap();
        ended.status.success().then_some(()).ok_or(String::from_utf8(ended.stderr).unwrap())
    }
}

fn mode(path: &Path) -> u32 {
    path.metadata().unwrap().permissions().mode() & 0o777
}

pub fn names_in(folder: &Path) -> BTreeSet<String> {
    fs::read_dir(folder).unwrap().map(|it| it.unwrap().file_name().into_string().unwrap()).collect()
}

#[test]
fn a_restore_on_other_cores_has_the_definitions_and_what_was_not_settled() {
    let mut broker = with_backlog(100);
    let (api, client) = (broker.api(), broker.client());
    api.put("vhosts/shop", json!({}));
    api.add_user("orders", "management", "shop");
    api.put("policies/shop/cap", json!({"pattern": "", "definition": {"max-length": 5}}));
    let delayed = json!({"type": "x-delayed-message", "arguments": {"x-delayed-type": "fanout"}});
    api.put("exchanges/%2f/later", delayed);
    client.bind("jobs", "later", "");
    let headers = arguments([("x-delay", AMQPValue::LongLongInt(3_600_000))]);
    client.publish("later", "", persistent().with_headers(headers), ["delayed"]);
    // Segments of an earlier start are then shared by the cores.
    broker.stop();
    broker.restart(3);
    let (api, client) = (broker.api(), broker.client());
    Feed::to(&broker, "jobs", BODY_BYTES).publish(100..110);
    (0..5).for_each(|_| client.ack(&client.get("jobs").unwrap()));
    assert_eq!(client.count("jobs"), Some(105));

    assert_eq!(ok(&broker, "backup copy.tar"), "");
    assert_eq!(mode(&broker.path("copy.tar")), 0o600);
    for cores in [1, 4] {
        let target = Broker::stopped().cores(cores);
        let report = done(&mut restore(&broker.path("copy.tar"), &target));
        assert!(report.contains("exchange \"later\" in vhost \"/\": 1 message\n"), "{report}");
        assert_eq!(mode(&target.data_dir()), 0o700);
        assert!(snapshot(&target.data_dir()).keys().all(|path| mode(path) == 0o600));
        let target = target.started();
        assert!(!target.log().contains("WARN"), "{}", target.log());
        assert_eq!(target.api().get("definitions"), api.get("definitions"));
        target.client_as("orders", "secret", "shop").unwrap();
        target.expect_numbered("jobs", 5..110);
    }
}

#[test]
fn a_backup_goes_through_a_pipe_into_a_restore() {
    let (broker, target) = (with_backlog(50), Broker::stopped());
    let mut backup = command(&broker, "backup -").stdout(Stdio::piped()).spawn().unwrap();
    done(restore("-".as_ref(), &target).stdin(backup.stdout.take().unwrap()));
    assert!(backup.wait().unwrap().success());
    target.started().expect_numbered("jobs", 0..50);
}

#[test]
fn a_slow_backup_keeps_what_is_consumed_meanwhile_and_its_room_comes_back_afterwards() {
    let broker = with_backlog(BACKLOG);
    let backup = StalledBackup::of(&broker);
    assert!(failed(&mut command(&broker, "backup second")).contains("another backup is under way"));
    broker.expect_numbered("jobs", 0..BACKLOG);
    Feed::to(&broker, "jobs", BODY_BYTES).publish(0..BACKLOG);
    broker.client().purge("jobs");
    backup.finish(&broker.path("copy")).unwrap();
    restored(&broker.path("copy"), 3).expect_numbered("jobs", 0..BACKLOG);
    until("the segments to go", || broker.files(".segment").is_empty());
}

#[test]
fn a_reader_that_vanishes_leaves_nothing_pinned() {
    let broker = with_backlog(BACKLOG);
    let StalledBackup(mut child, _) = StalledBackup::of(&broker);
    broker.client().purge("jobs");
    drop(child.stdout.take());
    let ended = child.wait_with_output().unwrap();
    let said = String::from_utf8(ended.stderr).unwrap();
    assert!(
        !ended.status.success() && said.contains("cannot write the backup to stdout"),
        "{said}"
    );
    assert_eq!(broker.logged("the backup has failed: "), "its reader has gone: broken pipe");
    until("the segments to go", || broker.files(".segment").is_empty());
    ok(&broker, "backup next");
}

#[test]
fn messages_that_go_round_between_cores_are_in_every_backup() {
    const COUNT: u64 = 200;
    let broker = Broker::start();
    let api = broker.api();
    // Messages expire from "a" to "b" and on to "c", from where a transaction relays them to "a".
    for (queue, next) in [("a", "b"), ("b", "c")] {
        let arguments = json!({"x-message-ttl": 1, "x-dead-letter-exchange": "", "x-dead-letter-routing-key": next});
        api.put(&format!("queues/%2f/{queue}"), json!({"durable": true, "arguments": arguments}));
    }
    broker.client().queue("c");
    Feed::to(&broker, "a", 16).publish(0..COUNT);
    let mut relay = broker.raw();
    let relay = std::thread::spawn(move || -> Option<()> {
        let delivery_mode = Some(Properties::PERSISTENT);

        relay.must(TxSelect {});
        relay.consume("c", false);
        loop {
            let Method::BasicDeliver(BasicDeliver { delivery_tag, .. }) = relay.try_method()?
            else {
                continue;
            };
            let properties = Properties { delivery_mode, ..Default::default() };
            let publish = Raw::publish_frames("", "a", properties, &relay.body()?);

            let ack = encoded(1, BasicAck { delivery_tag, multiple: false });
            relay.socket().write_all(&[publish, ack, encoded(1, TxCommit {})].concat()).ok()?;
        }
    });
    let files: Vec<_> = (0..4).map(|number| format!("copy-{number}")).collect();
    files.iter().for_each(|file| _ = ok(&broker, &format!("backup {file}")));
    assert!(!relay.is_finished());
    for file in files {
        let (target, mut missing) =
            (restored(&broker.path(&file), 2), BTreeSet::from_iter(0..COUNT));
        let mut consumer = target.raw();
        consumer.consume("c", true);
        while !missing.is_empty() {
            missing.remove(&number_of(&consumer.delivery().body));
        }
    }
}

#[test]
fn a_backup_that_is_cut_off_or_damaged_is_refused_by_name_and_leaves_nothing() {
    let (broker, target) = (with_backlog(20), Broker::stopped());
    ok(&broker, "backup whole");
    let whole = fs::read(broker.path("whole")).unwrap();
    let mut flipped = whole.clone();
    flipped[whole.len() / 2] ^= 1;
    for (bytes, fault) in [
        (&whole[..whole.len() / 2], "bad is cut off in messages/000001-"),
        (&whole[..whole.len() - 1], "bad is cut off after manifest.json"),
        (&flipped[..], "bad is damaged: messages/000001-"),
        (b"{}", "bad does not begin with backup.json"),
        (b"", "bad is empty"),
    ] {
        fs::write(broker.path("bad"), bytes).unwrap();
        let said = failed(&mut restore(&broker.path("bad"), &target));
        assert!(said.contains(fault) && !target.data_dir().exists(), "{said}");
    }
}

#[test]
fn a_restore_changes_nothing_in_a_folder_that_is_not_empty() {
    let mut broker = with_backlog(5);
    ok(&broker, "backup copy");
    let mut command = restore(&broker.path("copy"), &broker);
    assert!(failed(&mut command).contains("another leveret is using it"));
    broker.stop();
    let before = snapshot(&broker.data_dir());
    assert!(failed(&mut command).contains("it is not empty"));
    assert!(snapshot(&broker.data_dir()) == before);

    let target = Broker::stopped();
    fs::create_dir_all(target.data_dir().join("lost+found")).unwrap();
    done(&mut restore(&broker.path("copy"), &target));
    target.started().expect_numbered("jobs", 0..5);
}

#[test]
fn no_broker_starts_on_a_restore_that_was_killed_and_the_next_restore_replaces_it() {
    let (broker, mut target) = (with_backlog(20), Broker::stopped());
    ok(&broker, "backup copy");
    let whole = fs::read(broker.path("copy")).unwrap();
    let mut child = restore("-".as_ref(), &target).stdin(Stdio::piped()).spawn().unwrap();
    child.stdin.as_ref().unwrap().write_all(&whole[..whole.len() - 1]).unwrap();
    child.kill().and_then(|()| child.wait()).unwrap();
    assert!(target.refusal().contains("a restore into it has not finished"));
    done(&mut restore(&broker.path("copy"), &target));
    target.started().expect_numbered("jobs", 0..20);
}

#[test]
fn a_backup_whose_broker_is_killed_fails_and_what_it_wrote_is_refused() {
    let mut broker = with_backlog(BACKLOG);
    let backup = StalledBackup::of(&broker);
    broker.kill();
    let said = backup.finish(&broker.path("part")).unwrap_err();
    assert!(said.contains("the backup cannot be read in messages/"), "{said}");
    let said = failed(&mut restore(&broker.path("part"), &Broker::stopped()));
    assert!(said.contains("part is cut off in messages/"), "{said}");
    broker.restart(2);
    let _backup = StalledBackup::of(&broker);
    broker.stop();
    broker.started().expect_numbered("jobs", 0..BACKLOG);
}

#[test]
fn a_backup_that_fails_or_is_interrupted_leaves_the_last_one_as_it_was() {
    let broker = with_backlog(5);
    broker.api().add_user("watcher", "monitoring", "%2f");
    ok(&broker, "backup copy");
    let (before, names) = (fs::read(broker.path("copy")).unwrap(), names_in(&broker.path("")));
    let mut refused = command(&broker, "backup copy --user watcher");
    assert!(failed(refused.env("LEVERET_PASSWORD", "secret")).contains("Not administrator user"));
    broker.signal(Signal::STOP);
    assert!(failed(&mut command(&broker, "backup copy --timeout 50ms")).contains("no answer"));
    let mut child = command(&broker, "backup copy").spawn().unwrap();
    until("its draft", || names_in(&broker.path("")) != names);
    kill_process(Pid::from_child(&child), Signal::TERM).unwrap();
    assert!(!child.wait().unwrap().success());
    assert!(
        names_in(&broker.path("")) == names && fs::read(broker.path("copy")).unwrap() == before
    );
}

#[test]
fn a_backup_of_damaged_files_is_restored_only_with_a_repair() {
    let (broker, target) = (with_backlog(BACKLOG / 2), Broker::stopped());
    let segment = poll("a segment", || {
        // Until a checkpoint, the journal has the messages too.
        let is_retired = broker
            .files(".journal")
            .iter()
            .all(|it| it.metadata().is_ok_and(|it| it.len() < 8 << 20));
        broker.files(".segment").into_iter().next().filter(|_| is_retired)
    });
    File::options().write(true).open(&segment).unwrap().write_all_at(b"rot", 1000).unwrap();
    ok(&broker, "backup copy");
    let mut command = restore(&broker.path("copy"), &target);
    let said = failed(&mut command);
    let name = segment.file_name().unwrap().to_str().unwrap();
    assert!(said.contains(&format!("{name} is damaged")) && !target.data_dir().exists(), "{said}");
    let said = done(command.arg("--repair"));
    assert!(
        said.contains(&format!("are in {}", target.data_dir().join("damaged").display())),
        "{said}"
    );
    let kept = target.started().drain_numbered("jobs");
    assert!(kept[0].0 > 0 && kept.iter().map(|it| it.0).eq(kept[0].0..BACKLOG / 2));
}
