//! The commands that manage a broker.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{PermissionsExt, symlink};

use serde_json::Value;

use crate::harness::commands::*;
use crate::harness::*;

/// A table's rows, with one space between cells.
fn rows(broker: &Broker, words: &str) -> Vec<String> {
    let table = ok(broker, words);
    table.lines().skip(1).map(|row| row.split_whitespace().collect::<Vec<_>>().join(" ")).collect()
}

fn stdin(broker: &Broker, text: &str) -> File {
    fs::write(broker.path("stdin"), text).unwrap();
    File::open(broker.path("stdin")).unwrap()
}

fn connect(broker: &Broker, login: &str, vhost: &str) -> lapin::Result<Client> {
    Client::connect(&format!("amqp://{login}@{}/{vhost}", broker.address()))
}

#[test]
fn health_and_status_follow_the_broker() {
    let mut broker = Broker::start();
    assert_eq!(ok(&broker, "health"), "ok\n");
    let _client = broker.client();
    until("the connection", || rows(&broker, "status").contains(&"connections 1".into()));
    broker.stop();
    assert!(failed(&mut command(&broker, "health")).contains("no answer from http://127.0.0.1:"));
}

#[test]
fn queue_is_declared_bound_listed_purged_and_deleted() {
    let broker = Broker::start();
    ok(&broker, "queues declare a/b?é --type quorum --arg x-max-length=5");
    ok(&broker, "exchanges declare x --type topic");
    ok(&broker, "bindings add x a/b?é k.#");
    ok(&broker, "policies set cap ^a message-ttl=600000 --apply-to queues");
    let client = broker.client();
    client.publish("x", "k.1", persistent(), ["1", "2"]);
    until("the count and an age", || {
        let rows = rows(&broker, "queues list");
        matches!(&rows[..], [row] if row.starts_with("/ a/b?é quorum 2 0 0 ") && row.ends_with("s true cap"))
    });
    let listed: Value = serde_json::from_str(&ok(&broker, "queues list --json")).unwrap();
    assert_eq!(listed[0]["arguments"]["x-max-length"], 5);
    assert!(failed(&mut command(&broker, "queues delete a/b?é --if-empty")).contains("not empty"));
    ok(&broker, "bindings delete x a/b?é k.#");
    ok(&broker, "queues purge a/b?é");
    client.publish("x", "k.1", persistent(), ["3"]);
    assert_eq!(client.count("a/b?é"), Some(0));
    ok(&broker, "queues delete a/b?é");
    assert_eq!(client.count("a/b?é"), None);
    assert!(failed(&mut command(&broker, "queues show a/b?é")).contains("404"));
}

#[test]
fn name_cannot_command_the_terminal() {
    let broker = Broker::start();
    broker.client().queue("a\x1b[2J\u{9b}b");
    assert!(rows(&broker, "queues list")[0].starts_with(r"/ a\u{1b}[2J\u{9b}b classic"));
}

#[test]
fn user_keeps_its_password_when_its_tags_change_and_its_tags_when_its_password_does() {
    let broker = Broker::start();
    ok(&broker, "vhosts add shop --description sells");
    done(command(&broker, "users add ann").stdin(stdin(&broker, "first\r\n")));
    assert!(
        failed(command(&broker, "users add ann").stdin(stdin(&broker, "x"))).contains("exists")
    );
    assert!(failed(&mut command(&broker, "users add bob")).contains("none was given"));
    ok(&broker, "permissions set ann -p shop .* .* ^$");
    ok(&broker, "users set-tags ann management,monitoring");
    connect(&broker, "ann:first", "shop").unwrap().close();

    let mut change = command(&broker, "users set-password ann --user guest");
    done(change.stdin(stdin(&broker, "guest\nsecond\n")));
    assert!(rows(&broker, "users list").contains(&"ann management,monitoring".into()));
    assert!(rows(&broker, "permissions list -p shop").contains(&"shop ann .* .* ^$".into()));
    done(command(&broker, "queues list -u ann").env("LEVERET_PASSWORD", "second"));
    assert!(
        failed(command(&broker, "queues list -u ann").env("LEVERET_PASSWORD", "first"))
            .contains("401")
    );
    ok(&broker, "permissions delete ann -p shop");
    assert!(connect(&broker, "ann:second", "shop").is_err());
}

#[test]
fn export_is_private_and_imports_elsewhere_with_what_is_left_out_named() {
    let (from, to) = (Broker::start(), Broker::start());
    from.client().queue("q");
    ok(&from, "export all.json");
    assert_eq!(fs::metadata(from.path("all.json")).unwrap().permissions().mode() & 0o777, 0o600);
    done(command(&to, "import -").stdin(File::open(from.path("all.json")).unwrap()));
    assert_eq!(to.client().count("q"), Some(0));
    let shovel =
        r#"{"parameters": [{"vhost": "/", "component": "shovel", "name": "mover", "value": {}}]}"#;
    assert!(done(command(&to, "import -").stdin(stdin(&to, shovel))).contains("mover"));
}

#[test]
fn export_replaces_the_file_behind_a_link_without_writing_into_it() {
    let broker = Broker::start();
    let (file, link) = (broker.path("old.json"), broker.path("link.json"));
    fs::write(&file, "old").unwrap();
    symlink(&file, &link).unwrap();
    let opened_before = File::open(&file).unwrap();
    ok(&broker, "export link.json");
    assert_eq!(io::read_to_string(opened_before).unwrap(), "old");
    assert!(link.is_symlink() && fs::read_to_string(&file).unwrap().contains("password_hash"));
    assert_eq!(fs::metadata(&file).unwrap().permissions().mode() & 0o777, 0o600);
    assert!(failed(&mut command(&broker, "export missing/all.json")).contains("cannot write"));
}

#[test]
fn value_that_would_be_altered_is_refused_by_the_command() {
    let broker = Broker::start();
    let mut declare = command(&broker, "queues declare q --arg id=98765432109876543210");
    assert!(failed(&mut declare).contains("put it in quotes"));
    ok(&broker, "queues declare q --arg at=1798896510.8296065 --arg one=1.0");
    assert!(ok(&broker, "queues show q").contains("at=1798896510.8296065 one=1.0"));
}

#[test]
fn dry_run_into_a_full_queue_succeeds_and_says_what_would_stay() {
    let broker = Broker::start();
    let client = broker.client();
    client.queue("dead");
    let to_dead = "--arg x-dead-letter-exchange= --arg x-dead-letter-routing-key=dead";
    ok(&broker, &format!("queues declare work --arg x-max-length=1 {to_dead}"));
    client.publish("", "work", persistent(), ["1", "2", "3"]);
    client.await_count("dead", 2);
    assert!(ok(&broker, "redrive dead --dry-run").contains("2 would stay"));
    assert!(failed(&mut command(&broker, "redrive dead")).contains("2 stay"));
}

#[test]
fn lost_password_is_reset_on_the_stopped_broker_and_nothing_else_changes() {
    let mut broker =
        Broker::stopped().flags(&["--default-user", "ann", "--default-pass", "lost"]).started();
    let client = connect(&broker, "ann:lost", "%2f").unwrap();
    client.queue("q");
    client.send("q", "kept");
    let reset = |broker: &Broker, user: &str, folder: &str| {
        let mut command = command(broker, &format!("reset-password {user} --data-dir {folder}"));
        run(command.env("LEVERET_NEW_PASSWORD", "found"))
    };
    assert!(reset(&broker, "ann", "data").output.contains("another leveret is using it"));
    broker.stop();
    assert!(!reset(&broker, "ann", "typo").status.success() && !broker.path("typo").exists());
    assert!(["ann", "bob"].iter().all(|user| reset(&broker, user, "data").status.success()));
    broker.restart(2);
    assert!(connect(&broker, "ann:lost", "%2f").is_err());
    assert_eq!(text(&connect(&broker, "ann:found", "%2f").unwrap().get("q").unwrap()), "kept");
    done(command(&broker, "users list -u bob").env("LEVERET_PASSWORD", "found"));
}

#[test]
fn completions_know_the_commands() {
    for shell in ["bash", "zsh", "fish"] {
        assert!(done(leveret().args(["completions", shell])).contains("set-password"));
    }
}

#[test]
fn every_command_has_a_manual_page() {
    let broker = Broker::stopped();
    done(leveret().arg("man-pages").arg(broker.path("man1")));
    let page = |name: &str| fs::read_to_string(broker.path("man1").join(name)).unwrap();
    assert!(page("leveret.1").contains(r"leveret\-serve(1)"));
    assert!(page("leveret-serve.1").contains(r"\-\-memory\-limit"));
    assert!(page("leveret-queues-declare.1").contains(r"\-\-vhost"));
}

#[test]
fn password_file_of_the_first_user_is_read_only_for_the_default_address() {
    let broker = Broker::start();
    let variable = ("RABBITMQ_DEFAULT_PASS_FILE", broker.path("missing"));
    assert_eq!(done(command(&broker, "health").envs([variable.clone()])), "ok\n");
    assert!(failed(leveret().arg("health").envs([variable])).contains("cannot read"));
}

#[test]
fn the_busiest_publisher_and_queue_are_found_by_sorting() {
    let broker = Broker::start();
    broker.api().add_user("flood", "", "%2F");
    let (quiet, flood) = (broker.client(), broker.client_as("flood", "secret", "%2f").unwrap());
    ["a", "b"].iter().for_each(|name| quiet.queue(name));
    quiet.publish("", "a", transient(), ["1"]);
    flood.publish("", "b", transient(), ["1", "2", "3"]);
    let _consumer = quiet.consume("a", 7);
    assert!(
        rows(&broker, "channels list --sort published --reverse")[0]
            .contains(" / flood running 0 0 0 0 3 ")
    );
    assert!(rows(&broker, "queues list --sort ready --reverse")[0].starts_with("/ b "));
    assert!(rows(&broker, "consumers list -p /")[0].ends_with(" guest true 7 up"));
    assert_eq!(rows(&broker, "connections list --sort in-b/s").len(), 2);
    assert!(failed(&mut command(&broker, "queues list --sort size")).contains("IN/S, OUT/S"));
}

#[test]
fn a_published_body_arrives_byte_for_byte_and_an_unrouted_one_fails() {
    let broker = Broker::start();
    ok(&broker, "queues declare q");
    let mut publish = command(&broker, "publish amq.default q -H n=5 --property priority=3");
    done(publish.stdin(stdin(&broker, "a\r\n\0\n")));
    let page: Value = serde_json::from_str(&ok(&broker, "browse q --json")).unwrap();
    assert_eq!(page["items"][0]["payload"], "a\r\n\0\n");
    let properties = serde_json::json!({"delivery_mode": 2, "priority": 3, "headers": {"n": 5}});
    assert_eq!(page["items"][0]["properties"], properties);
    assert!(
        failed(&mut command(&broker, "publish amq.direct k body")).contains("reached no queue")
    );
}

#[test]
fn the_socket_serves_limits_and_topic_permissions_without_a_login() {
    let broker = Broker::start();
    let local = |words: &str| {
        let mut command = command(&broker, &format!("{words} --local"));
        done(command.env("LEVERET_DATA_DIR", broker.data_dir()).env("LEVERET_PASSWORD", "wrong"))
    };
    local("users set-limit guest max-channels 4");
    local("topic-permissions set guest amq.topic ^a ^b");
    assert_eq!(rows(&broker, "users limits"), ["guest max-channels=4"]);
    assert_eq!(rows(&broker, "topic-permissions list"), ["/ guest amq.topic ^a ^b"]);
    local("users clear-limit guest max-channels");
    local("topic-permissions delete guest amq.topic");
    assert!(
        rows(&broker, "users limits").is_empty()
            && rows(&broker, "topic-permissions list").is_empty()
    );
    local("backup b.tar");
}

#[test]
fn a_load_test_leaves_its_named_queue_to_another_consumer() {
    let broker = Broker::start();
    let (load, client) = (broker.load("--queue q --producers 0"), broker.client());
    until("its queue", || broker.api().status("GET", "queues/%2F/q") == 200);
    let _consumer = client.consume("q", 1);
    load.finish();
    assert!(client.count("q").is_some());
}
