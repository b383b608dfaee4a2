//! What the broker makes of its data folder, and which folders it refuses.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use serde_json::json;

use crate::damage::CATALOG;
use crate::harness::{Broker, Exit, leveret, run, snapshot};

/// Stopped, with a message in a queue on each of its shards.
fn used_broker(cores: u16) -> Broker {
    let mut broker = Broker::stopped().cores(cores).started();
    let client = broker.client();
    for queue in (0..cores).map(|shard| shard.to_string()) {
        client.queue(&queue);
        client.send(&queue, "kept");
    }
    broker.kill();
    broker
}

/// Runs a subcommand on the broker's data folder.
fn on_folder(broker: &Broker, words: &[&str]) -> Exit {
    let mut command = leveret();
    command.args(words).arg("--data-dir").arg(broker.data_dir());
    run(command.env("LEVERET_NEW_PASSWORD", "new"))
}

#[test]
fn folder_and_all_in_it_are_private() {
    let broker = used_broker(2);
    let files = snapshot(&broker.data_dir()).into_keys();
    for path in files.chain([broker.data_dir(), broker.data_dir().join("messages")]) {
        assert_eq!(path.metadata().unwrap().permissions().mode() & 0o077, 0, "{path:?}");
    }
}

#[test]
fn default_folder_is_in_the_xdg_data_home_and_is_logged() {
    let mut broker = Broker::stopped();
    let mut command = crate::harness::leveret();
    let given = broker.command();
    command.arg("serve").args(given.get_args().skip(3)).env("XDG_DATA_HOME", broker.path("home"));
    broker.launch(command).unwrap();
    assert!(broker.logged("keeps its data in").contains("home/leveret"));
    assert!(broker.path("home/leveret/format").exists());
}

#[test]
fn second_broker_is_locked_out() {
    let broker = Broker::start();
    let second = run(&mut broker.command());
    assert_eq!(second.status.code(), Some(1));
    assert!(second.output.contains("another leveret is using it"), "{second:?}");
    broker.client().queue("still served");
}

/// Over NFS other hosts see only the lock on the file, and 0.1.0 takes only that on the folder.
#[test]
fn folder_and_lock_file_are_both_held_and_either_keeps_everybody_out() {
    let mut broker = used_broker(1);
    for path in [broker.data_dir(), broker.data_dir().join("lock")] {
        let holder = fs::File::open(&path).unwrap();
        broker.restart(1);
        assert!(matches!(holder.try_lock_shared(), Err(fs::TryLockError::WouldBlock)), "{path:?}");
        broker.kill();
        holder.try_lock().unwrap();
        assert!(broker.refusal().contains("another leveret is using it"));
        for words in [&["check"][..], &["check", "--repair"], &["reset-password", "guest"]] {
            assert!(on_folder(&broker, words).output.contains("another leveret is using it"));
        }
        holder.unlock().unwrap();
    }
}

#[test]
fn check_of_a_folder_without_a_lock_file_makes_none() {
    let broker = used_broker(1);
    let lock = broker.data_dir().join("lock");
    fs::remove_file(&lock).unwrap();
    assert!(on_folder(&broker, &["check"]).status.success());
    assert!(!lock.exists());
}

#[test]
fn newer_format_is_refused_untouched() {
    let mut broker = used_broker(1);
    fs::write(broker.data_dir().join("format"), "3\n").unwrap();
    let before = snapshot(&broker.data_dir());
    assert!(broker.refusal().contains("it has format 3"));
    assert!(snapshot(&broker.data_dir()) == before);
}

#[test]
fn older_format_is_raised_by_a_start_or_a_repair_and_not_by_a_check() {
    let mut broker = used_broker(1);
    let format = broker.data_dir().join("format");
    fs::write(&format, "1\n").unwrap();
    assert!(on_folder(&broker, &["check", "--repair"]).status.success());
    assert_eq!(fs::read(&format).unwrap(), b"1\n", "there was nothing to repair");
    broker.restart(1);
    assert_eq!(broker.client().count("0"), Some(1));
    assert_eq!(fs::read(&format).unwrap(), b"2\n");

    broker.stop();
    fs::write(&format, "1\n").unwrap();
    broker.files(".journal").iter().for_each(|journal| fs::remove_file(journal).unwrap());
    on_folder(&broker, &["check", "--repair"]);
    assert_eq!(fs::read(&format).unwrap(), b"2\n");
}

#[test]
fn older_format_is_refused_untouched_if_a_policy_would_now_drop_its_messages() {
    let mut broker = Broker::start();
    let arguments = json!({"x-queue-type": "stream", "x-max-age": "1Y"});
    broker.api().put("queues/%2F/log", json!({"durable": true, "arguments": arguments}));
    broker.api().put("policies/%2F/brief", json!({"pattern": "", "definition": {"max-age": "1s"}}));
    broker.stop();
    let format = broker.data_dir().join("format");
    fs::write(&format, "1\n").unwrap();
    let before = snapshot(&broker.data_dir());
    for said in [broker.refusal(), on_folder(&broker, &["reset-password", "guest"]).output] {
        assert!(said.contains("queue 'log' in vhost '/': max-age (policy 'brief')"), "{said}");
    }
    assert!(snapshot(&broker.data_dir()) == before);
    fs::write(&format, "2\n").unwrap();
    broker.restart(1);
}

#[test]
fn missing_catalog_is_refused_and_costs_no_message() {
    let mut broker = used_broker(1);
    CATALOG.iter().for_each(|it| fs::rename(broker.data_dir().join(it), broker.path(it)).unwrap());
    assert!(broker.refusal().contains("both copies of the catalog"));
    CATALOG.iter().for_each(|it| fs::rename(broker.path(it), broker.data_dir().join(it)).unwrap());
    broker.restart(1);
    assert_eq!(broker.client().count("0"), Some(1));
}

#[test]
fn catalog_older_than_the_messages_is_refused() {
    let mut broker = used_broker(1);
    let old = CATALOG.map(|it| broker.data_dir().join(it)).map(|it| (fs::read(&it).unwrap(), it));
    broker.restart(1);
    let client = broker.client();
    client.queue("newer");
    client.send("newer", "kept");
    broker.stop();
    old.iter().for_each(|(bytes, path)| fs::write(path, bytes).unwrap());
    assert!(broker.refusal().contains("older than the messages"));
}

#[test]
fn loss_of_any_shards_journal_stops_the_start() {
    for shard in 0..3 {
        let mut broker = used_broker(3);
        let journal = broker.files(".journal").remove(shard);
        fs::remove_file(&journal).unwrap();
        let refusal = broker.refusal();
        assert!(refusal.contains(journal.file_name().unwrap().to_str().unwrap()), "{refusal}");
        assert!(refusal.contains("is missing"), "{refusal}");
    }
}

#[test]
fn root_may_check_another_users_folder_but_not_write_in_it() {
    // Nobody else can give a file away, or write in another's private folder.
    if !rustix::process::geteuid().is_root() {
        return;
    }
    let mut broker = used_broker(1);
    std::os::unix::fs::chown(broker.data_dir().join("format"), Some(4321), None).unwrap();
    let before = snapshot(&broker.data_dir());
    assert!(broker.refusal().contains("sudo -u '#4321'"));
    assert!(on_folder(&broker, &["check"]).status.success());
    for words in [["check", "--repair"], ["reset-password", "guest"]] {
        assert!(on_folder(&broker, &words).output.contains("sudo -u '#4321'"));
    }
    assert!(snapshot(&broker.data_dir()) == before);
}
