//! The data folders of releases, which every later version must open whole.
//!
//! A committed folder never changes. To add a release's, copy what `cargo test stored_data` has
//! left in `target/tmp/stored_data` to `folders`. Nothing here depends on today's date.

mod writer;

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use lapin::message::Delivery;
use lapin::types::AMQPValue;
use serde_json::Value;

use self::writer::{COPIES, definitions, every_property, numbered, with_id};
use crate::cluster::nodes::Nodes;
use crate::damage::{KINDS, records};
use crate::harness::*;

fn released() -> Vec<PathBuf> {
    let folders = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/broker/stored_data/folders");
    let found: Vec<_> = fs::read_dir(folders).unwrap().map(|it| it.unwrap().path()).collect();
    assert!(!found.is_empty());
    found
}

fn copy(from: &Path, to: &Path) {
    fs::create_dir_all(to.join("messages")).unwrap();
    for (path, bytes) in snapshot(from) {
        fs::write(to.join(path.strip_prefix(from).unwrap()), bytes).unwrap();
    }
}

fn broker_on(folder: &Path) -> Broker {
    let broker = Broker::stopped();
    copy(folder, &broker.data_dir());
    broker
}

#[test]
fn released_folder_opens_whole() {
    released().iter().for_each(|folder| examine(broker_on(folder), false));
}

/// Without the files that follow a sealed journal, that one is replayed instead.
#[test]
fn released_folder_opens_whole_as_a_crash_would_have_left_it() {
    for broker in released().iter().map(|folder| broker_on(folder)) {
        let [successor] = &broker.files("1.journal")[..] else { panic!("one journal is sealed") };
        let spare = broker.files("2.journal");
        spare.iter().chain([successor]).for_each(|file| fs::remove_file(file).unwrap());
        examine(broker, true);
    }
}

#[test]
fn format_1_folder_founds_a_cluster_that_has_it_whole_without_its_first_node() {
    let nodes = Nodes::stopped(3);
    copy(&released().into_iter().min().unwrap(), &nodes[0].data_dir());
    let mut nodes = nodes.started();
    nodes[0].kill();
    examine_messages(&nodes[1].client(), 1, false, false);
}

#[test]
fn format_1_folder_that_cannot_be_upgraded_is_left_as_it_was() {
    let mut broker = broker_on(&released().into_iter().min().unwrap());
    let journal = broker.files(".journal").pop().unwrap();
    let mut bytes = fs::read(&journal).unwrap();
    bytes[30] ^= 1;
    fs::write(journal, bytes).unwrap();
    let before = snapshot(&broker.data_dir());
    assert!(broker.refusal().contains("nothing was changed"));
    assert!(snapshot(&broker.data_dir()) == before);
}

#[test]
fn folder_of_this_version_has_every_kind_of_record_and_opens_whole() {
    let written = writer::write();
    let kinds = written.files("").into_iter().flat_map(|file| records(&file)).map(|it| it.0);
    assert_eq!(kinds.collect::<BTreeSet<_>>(), KINDS.into());
    assert!(!written.files(".segment").is_empty());

    let kept = Path::new(env!("CARGO_TARGET_TMPDIR")).join("stored_data");
    let kept = kept.join(env!("CARGO_PKG_VERSION"));
    _ = fs::remove_dir_all(&kept);
    copy(&written.data_dir(), &kept);
    examine(broker_on(&kept), false);
}

fn examine(broker: Broker, has_crashed: bool) {
    // What is delayed or has a TTL may be due by now, so it is counted before the broker runs.
    let report = run(leveret().arg("check").arg("--data-dir").arg(broker.data_dir()));
    assert!(report.status.success(), "{report:?}");
    for name in ["later", "timed"] {
        let line = format!("{name:?} in vhost \"/\": 1 message\n");
        assert!(report.output.contains(&line), "{report:?}");
    }

    let format =
        fs::read_to_string(broker.data_dir().join("format")).unwrap().trim().parse().unwrap();
    let broker = broker.started();
    let (api, client) = (broker.api(), broker.client());
    let exported = api.get("definitions");
    for (section, entries) in definitions().as_object().unwrap() {
        for entry in entries.as_array().unwrap() {
            let found = exported[section].as_array().unwrap().iter().any(|it| covers(it, entry));
            assert!(found, "{entry} is not among {}", exported[section]);
        }
    }
    for user in ["sha256", "sha512", "md5"] {
        assert_eq!(api.user(user, "secret").get("whoami")["name"], user);
    }
    assert_eq!(client.count("deleted"), None);
    examine_messages(&client, format, has_crashed, report.output.contains("wide-0"));
}

/// Whether `found` has all that `expected` has. A later version may add fields.
fn covers(found: &Value, expected: &Value) -> bool {
    match expected.as_object() {
        Some(fields) => fields.iter().all(|(name, value)| covers(&found[name], value)),
        None => found == expected,
    }
}

fn header<'a>(delivery: &'a Delivery, name: &str) -> &'a AMQPValue {
    &delivery.properties.headers().as_ref().unwrap().inner()[name]
}

fn examine_messages(client: &Client, format: u32, has_crashed: bool, has_wide_fanout: bool) {
    let texts = |deliveries: &[Delivery]| deliveries.iter().map(text).collect::<Vec<_>>();

    let backlog = client.drain("backlog");
    assert_eq!(texts(&backlog), numbered([1].into_iter().chain(3..100)));
    let flagged = backlog.iter().take_while(|it| it.redelivered).count();
    // Format 1 has no delivery marks.
    let after_crash = if format == 1 { backlog.len() } else { 63 };
    assert_eq!(flagged, if has_crashed { after_crash } else { 1 });

    let priority = client.drain("priority");
    assert_eq!(texts(&priority), ["high", "low"]);
    assert_eq!(priority[0].properties, every_property());

    let quorum = client.drain("quorum");
    assert_eq!(texts(&quorum), ["rejected", "fresh"]);
    assert_eq!(*header(&quorum[0], "x-delivery-count"), AMQPValue::LongLongInt(1));

    let dead = client.drain("dead");
    assert_eq!(texts(&dead), ["mortal"]);
    assert_eq!(*header(&dead[0], "x-first-death-reason"), AMQPValue::LongString("rejected".into()));
    assert_eq!((client.count("mortal"), client.count("once")), (Some(0), Some(0)));

    // This dead letter waits for its exchange to exist.
    assert_eq!(client.count("waiting"), Some(0));
    client.exchange("absent", "fanout");
    client.bind("dead", "absent", "");
    assert_eq!(text(&poll("the dead letter", || client.get("dead"))), "waiting");

    for queue in COPIES.map(|index| format!("copy-{index}")) {
        let copies = client.drain(&queue);
        assert_eq!(texts(&copies), ["copied"]);
        assert!(copies[0].properties.headers().as_ref().is_none_or(|it| !it.contains_key("BCC")));
    }

    // Format 1 has no ids in parts, no partly taken dead letter, and no shared batch in a segment.
    if format > 1 {
        ["0", "1024", "new"]
            .into_iter()
            .for_each(|id| client.publish("", "many", with_id(id), [id]));
        assert_eq!(texts(&client.drain("many")), ["new"]);
        assert_eq!(text(&client.get("refuser").unwrap()), "in the way");
        assert_eq!(text(&poll("the refused dead letter", || client.get("refuser"))), "partly");
        assert_eq!(texts(&client.drain("taker")), ["partly"]);
        COPIES.for_each(|it| assert_eq!(texts(&client.drain(&format!("shared-{it}"))), ["shared"]));
    }

    if has_wide_fanout {
        for queue in writer::WIDE.map(|index| format!("wide-{index}")) {
            assert_eq!(texts(&client.drain(&queue)), ["listed", "journalled"]);
        }
    }

    client.publish("", "once", with_id("seen"), ["again"]);
    client.publish("", "once", with_id("unseen"), ["new"]);
    assert_eq!(texts(&client.drain("once")), ["new"]);

    let from_second = arguments([("x-stream-offset", AMQPValue::LongLongInt(1))]);
    wait(client.channel.basic_qos(10, Default::default())).unwrap();
    let reader =
        client.channel.basic_consume("stream".into(), "".into(), Default::default(), from_second);
    assert_eq!(texts(&client.take(&mut wait(reader).unwrap(), 2)), ["b", "c"]);
}
