//! Damaged files: what the broker says, what `leveret check` finds, and what a repair keeps.

use std::collections::BTreeSet;
use std::fs;
use std::ops::Range;
use std::path::{Path, PathBuf};

use lapin::options::QueueDeclareOptions;
use lapin::types::AMQPValue;
use leveret::protocol::amqp091::codec::method::{BasicAck, BasicConsume, BasicGet, Method};

use crate::harness::*;

/// By the first byte of a record's body.
pub const KINDS: [&str; 25] = [
    "Synced",
    "Enqueued",
    "EnqueuedAgain",
    "Copied",
    "Settled",
    "Returned",
    "State",
    "Seen",
    "Checkpointed",
    "EpochsRetired",
    "Sealed",
    "Closed",
    "Opened",
    "Died",
    "Ttls",
    "Refused",
    "Shared",
    "Referenced",
    "SharingState",
    "SeenPart",
    "Delivering",
    "IndexShare",
    "EnqueuedWidely",
    "Listed",
    "Holders",
];
pub const CATALOG: [&str; 2] = ["catalog.redb", "catalog.log"];
const HEAD_BYTES: usize = 12;
const QUEUES: [(&str, Range<u64>); 4] =
    [("backlog", 5..2500), ("small", 1..10), ("left", 0..5), ("right", 0..5)];

pub fn records(path: &Path) -> Vec<(&'static str, Range<usize>)> {
    let (bytes, mut found, mut at) = (fs::read(path).unwrap(), Vec::new(), 0);
    // The salt that each head shows is the first one's, up to the zeros or old records behind the end.
    let salt = |at: usize| {
        let (fields, check) = bytes[at..].first_chunk::<HEAD_BYTES>()?.split_last_chunk()?;
        Some(crc32fast::hash(fields) ^ u32::from_le_bytes(*check))
    };
    while at < bytes.len() && salt(at) == salt(0) {
        let end =
            at + HEAD_BYTES + u32::from_le_bytes(*bytes[at..].first_chunk().unwrap()) as usize;
        found.push((KINDS[usize::from(bytes[at + HEAD_BYTES])], at..end));
        at = end;
    }
    found
}

fn first(path: &Path, kind: &str) -> Range<usize> {
    records(path).into_iter().find(|record| record.0 == kind).expect(kind).1
}

pub fn corrupt(path: &Path, offsets: Range<usize>) {
    let mut bytes = fs::read(path).unwrap();
    bytes[offsets].iter_mut().for_each(|byte| *byte = !*byte);
    fs::write(path, bytes).unwrap();
}

fn name(path: &Path) -> &str {
    path.file_name().unwrap().to_str().unwrap()
}

fn place(path: &Path, offset: usize) -> String {
    format!("{} is damaged at offset {offset}:", name(path))
}

fn check(broker: &Broker, flags: &[&str]) -> Exit {
    run(leveret().arg("check").arg("--data-dir").arg(broker.data_dir()).args(flags))
}

fn small_broker() -> Broker {
    Broker::stopped().cores(1).flags(&["--memory-limit", "35MiB"]).started()
}

fn take(broker: &Broker, queue: &str, count: u64) {
    let mut raw = broker.raw();
    for _ in 0..count {
        raw.send(1, BasicGet { queue: queue.as_bytes(), no_ack: false });
        raw.delivery();
    }
    raw.send(1, BasicAck { delivery_tag: count, multiple: true });
    raw.call(1, leveret::protocol::amqp091::codec::method::ChannelClose::default());
}

fn is_small_copy((kind, offsets): &(&str, Range<usize>)) -> bool {
    *kind == "Copied" && offsets.len() < 4096
}

/// Stopped, with [`QUEUES`] in segments and in one journal that has most kinds of record.
fn filled_broker() -> Broker {
    let mut broker = small_broker();
    let client = broker.client();
    QUEUES.iter().for_each(|(queue, _)| client.queue(queue));
    ["left", "right"].iter().for_each(|queue| client.bind(queue, "amq.fanout", ""));
    Feed::to(&broker, "backlog", 4096).publish(0..2500);
    // These are too few for a compaction, whose checkpoint would come at any time.
    take(&broker, "backlog", 5);
    // So would that for a segment's dead end, which a restart makes of a spill that no checkpoint records.
    let is_short = |path: &PathBuf| fs::metadata(path).is_ok_and(|it| it.len() < 256 << 10);
    until(
        "the journal to hold too little for a spill",
        || matches!(&broker.files(".journal")[..], [journal] if is_short(journal)),
    );
    broker.stop();

    broker.restart(1);
    until("the old journals to go", || broker.files(".journal").len() == 1);
    // The checkpoint of a quiet journal copies forward what is being consumed.
    let mut small = Feed::to(&broker, "small", 100);
    (0..10).for_each(|number| small.publish(number..number + 1));
    take(&broker, "small", 1);
    let retired = broker.files(".journal").remove(0);
    let client = broker.client();
    client.queue("churn");
    client.publish("", "churn", persistent(), [vec![0; 1 << 20]]);
    client.delete("churn");
    until("the quiet journal to be retired", || !retired.exists());
    let (client, mut fanout) = (broker.client(), Feed::through(&broker, "amq.fanout", 100));
    (0..5).for_each(|number| fanout.publish(number..number + 1));
    client.get("small").unwrap();
    let deduplicating = arguments([("x-message-deduplication", true.into())]);
    client.queue_with("once", QueueDeclareOptions::durable(), deduplicating);
    let id = arguments([("x-deduplication-header", AMQPValue::LongString("id".into()))]);
    client.publish("", "once", persistent().with_headers(id), ["once"]);
    broker.stop();
    broker
}

/// Checks and repairs a damaged folder, starts on it, and returns the report.
fn repair(broker: &mut Broker) -> String {
    let before = snapshot(&broker.data_dir());
    let found = check(broker, &[]);
    assert_eq!(found.status.code(), Some(1), "{}", found.output);
    assert!(snapshot(&broker.data_dir()) == before, "a check changed the folder");
    let repaired = check(broker, &["--repair"]);
    assert!(repaired.status.success(), "{}", repaired.output);
    assert!(repaired.output.starts_with(found.output.split("Nothing was changed").next().unwrap()));
    let after = snapshot(&broker.data_dir());
    assert!(before.iter().all(|(path, bytes)| after[path] == *bytes), "a repair changed a file");
    let again = check(broker, &[]);
    assert!(again.status.success(), "{}", again.output);
    broker.restart(2);
    repaired.output
}

/// Of a queue's `numbers`, those that the report does not call lost.
fn kept(report: &str, queue: &str, numbers: Range<u64>) -> Vec<u64> {
    let lines = report.split_once(&format!("queue {queue:?}")).unwrap().1.lines().skip(1);
    let mut lost = BTreeSet::new();
    for line in lines.take_while(|line| line.starts_with(' ')) {
        if let [_, from, to] = line.split(' ').flat_map(str::parse).collect::<Vec<u64>>()[..] {
            lost.extend(from..=to);
        }
    }
    (1..).zip(numbers).filter(|(place, _)| !lost.contains(place)).map(|it| it.1).collect()
}

/// The queues must hold exactly what the report leaves them. Returns how many each has lost.
fn losses(broker: &Broker, report: &str) -> [usize; 4] {
    QUEUES.map(|(queue, numbers)| {
        let kept = kept(report, queue, numbers.clone());
        let line = format!("queue {queue:?} in vhost \"/\": {} message", kept.len());
        assert!(report.contains(&line), "{line}\n{report}");
        broker.expect_numbered(queue, kept.iter().copied());
        numbers.count() - kept.len()
    })
}

#[test]
fn check_lists_the_queues_and_changes_nothing_even_after_a_crash() {
    let mut broker = filled_broker();
    broker.restart(3);
    broker.client().queue("empty");
    assert!(check(&broker, &[]).output.contains("another leveret is using it"));
    broker.kill();
    let before = snapshot(&broker.data_dir());
    for flags in [&[][..], &["--repair"]] {
        let exit = check(&broker, flags);
        assert!(exit.status.success());
        let counts = "backlog 2495,empty 0,left 5,once 1,right 5,small 9".split(',');
        let lines = counts.map(|it| it.split_once(' ').unwrap()).map(|(queue, count)| {
            let plural = if count == "1" { "" } else { "s" };
            format!("queue {queue:?} in vhost \"/\": {count} message{plural}\n")
        });
        assert_eq!(exit.output, lines.collect::<String>() + "No damage found.\n");
        assert!(snapshot(&broker.data_dir()) == before);
    }
}

#[test]
fn check_makes_no_folder() {
    let broker = Broker::stopped();
    assert_eq!(check(&broker, &["--repair"]).status.code(), Some(1));
    assert!(!broker.data_dir().exists());
    fs::create_dir(broker.data_dir()).unwrap();
    assert!(check(&broker, &[]).output.contains("no leveret has used it"));
    assert_eq!(fs::read_dir(broker.data_dir()).unwrap().count(), 0);
}

fn corrupt_queue_name(broker: &Broker, copy: &str) {
    let path = broker.data_dir().join(copy);
    let bytes = fs::read(&path).unwrap();
    for at in (0..bytes.len()).filter(|&at| bytes[at..].starts_with(b"backlog")) {
        corrupt(&path, at..at + 1);
    }
}

fn broker_with_a_message() -> Broker {
    let mut broker = small_broker();
    let client = broker.client();
    client.queue("backlog");
    client.send("backlog", "kept");
    broker.kill();
    broker
}

#[test]
fn start_mends_either_copy_of_the_catalog_and_says_so() {
    let mut broker = broker_with_a_message();
    for copy in CATALOG {
        corrupt_queue_name(&broker, copy);
        broker.restart(1);
        assert!(broker.logged(&format!("{copy} is damaged")).contains("mended"));
        assert_eq!(broker.client().count("backlog"), Some(1));
        broker.kill();
    }
    assert!(check(&broker, &[]).status.success());
}

#[test]
fn check_reports_either_copy_of_the_catalog_and_a_repair_mends_it() {
    let broker = broker_with_a_message();
    for copy in CATALOG {
        corrupt_queue_name(&broker, copy);
        let (before, exit) = (snapshot(&broker.data_dir()), check(&broker, &[]));
        assert!(!exit.status.success() && exit.output.contains(copy), "{exit:?}");
        assert!(snapshot(&broker.data_dir()) == before);
        assert!(check(&broker, &["--repair"]).status.success());
        assert!(broker.data_dir().join("damaged").join(copy).exists());
        let exit = check(&broker, &[]);
        assert!(exit.status.success() && exit.output.contains(": 1 message"), "{exit:?}");
    }
}

#[test]
fn damage_to_both_copies_of_the_catalog_is_refused_and_nothing_is_repaired() {
    let mut broker = broker_with_a_message();
    CATALOG.iter().for_each(|copy| corrupt_queue_name(&broker, copy));
    let before = snapshot(&broker.data_dir());
    let exit = check(&broker, &["--repair"]);
    assert!(!exit.status.success() && exit.output.contains("catalog.redb"), "{exit:?}");
    assert!(snapshot(&broker.data_dir()) == before);
    assert!(broker.refusal().contains("restore the whole folder from a backup"));
}

#[test]
fn damage_to_any_kind_of_record_costs_only_what_the_report_says() {
    let mut broker = filled_broker();
    let (journal, sound) = (broker.files(".journal").remove(0), snapshot(&broker.data_dir()));
    let mut cases = records(&journal);
    // The last write is covered by the test of torn tails.
    cases.truncate(cases.iter().rposition(|it| it.0 == "Synced").unwrap());
    // The last copy of one small message stands for its kind.
    let copy = cases.iter().rfind(|it| is_small_copy(it)).unwrap().clone();
    cases.insert(0, copy);
    let mut seen = BTreeSet::new();
    cases.retain(|it| !["Settled", "State"].contains(&it.0) && seen.insert(it.0));
    assert_eq!(cases.len(), 12, "{cases:?}");
    for (kind, offsets) in cases {
        let Range { start, end } = offsets;
        for corrupted in [start..start + 1, end - 1..end, offsets] {
            put_back(&broker, &sound);
            corrupt(&journal, corrupted);
            assert!(broker.refusal().contains(&place(&journal, start)), "{kind}");
            let damaged = fs::read(&journal).unwrap();
            let report = repair(&mut broker);
            assert!(report.contains(&place(&journal, start)), "{kind}: {report}");
            let aside = broker.data_dir().join(format!("damaged/{}.{start}", name(&journal)));
            assert_eq!(fs::read(aside).unwrap(), damaged[start..end]);
            let mut lost = losses(&broker, &report);
            lost[2..].sort();
            match kind {
                "Enqueued" => assert_eq!(lost, [0, 0, 1, 1]),
                "EnqueuedAgain" => assert_eq!(lost, [0, 0, 0, 1]),
                "Copied" => assert_eq!(lost, [0, 1, 0, 0]),
                _ => assert_eq!(lost, [0; 4], "{kind}"),
            }
            broker.kill();
        }
    }
}

#[test]
fn lost_acks_and_states_bring_flagged_repeats_and_no_loss() {
    let mut broker = filled_broker();
    let journal = broker.files(".journal").remove(0);
    for (_, offsets) in
        records(&journal).into_iter().filter(|it| ["Settled", "State"].contains(&it.0))
    {
        corrupt(&journal, offsets);
    }
    let report = repair(&mut broker);
    assert!(report.contains("the index is lost") && !report.contains("  lost"), "{report}");
    for (queue, numbers) in QUEUES {
        let taken = broker.drain_numbered(queue);
        let from = taken[0].0.min(numbers.start);
        assert!(taken.into_iter().eq((from..numbers.end).map(|number| (number, true))), "{queue}");
    }
}

#[test]
fn damaged_seal_costs_nothing() {
    let mut broker = small_broker();
    let (sealed, copy) = (broker.files(".journal").remove(0), broker.path("sealed"));
    fs::hard_link(&sealed, &copy).unwrap();
    broker.client().queue("jobs");
    Feed::to(&broker, "jobs", 4096).publish(0..200);
    until("the quiet journal to be retired", || !sealed.exists());
    broker.kill();
    // As after a crash just before the checkpoint's end.
    let next = broker.files(".journal").remove(0);
    let before_end = &fs::read(&next).unwrap()[..first(&next, "Checkpointed").start];
    fs::write(&next, before_end).unwrap();
    fs::rename(copy, &sealed).unwrap();
    let seal = first(&sealed, "Sealed");
    corrupt(&sealed, seal.clone());
    assert!(repair(&mut broker).contains(&place(&sealed, seal.start)));
    broker.expect_numbered("jobs", 0..200);
}

#[test]
fn damage_to_the_last_write_is_a_torn_tail_and_counts_as_a_crash() {
    let mut broker = filled_broker();
    let journal = broker.files(".journal").remove(0);
    corrupt(&journal, first(&journal, "Closed"));
    assert!(check(&broker, &[]).status.success());
    broker.restart(1);
    assert!(broker.drain_numbered("small").into_iter().eq((1..10).map(|number| (number, true))));
}

#[test]
fn damaged_segment_stops_its_queue_alone_until_it_is_repaired() {
    let mut broker = filled_broker();
    let segment = broker.files(".segment").remove(0);
    let all = records(&segment);
    let corrupted = [all[all.len() / 2].1.clone(), all[all.len() - 1].1.clone()];
    corrupt(&segment, corrupted[0].start + 100..corrupted[0].start + 101);
    corrupt(&segment, corrupted[1].start..corrupted[1].start + 512);
    let damaged = snapshot(&broker.data_dir());

    broker.restart(1);
    let mut raw = broker.raw();
    raw.send(1, BasicConsume { queue: b"backlog", no_ack: true, ..Default::default() });
    while !matches!(raw.method(), Method::BasicCancel(_)) {}
    broker.logged(&place(&segment, corrupted[0].start));
    let mut raw = broker.raw();
    raw.send(1, BasicGet { queue: b"backlog", no_ack: false });
    assert!(raw.close_reason().1.contains("leveret check --repair"));
    broker.expect_numbered("left", 0..5);
    broker.kill();

    put_back(&broker, &damaged);
    let report = repair(&mut broker);
    assert!(corrupted.iter().all(|it| report.contains(&place(&segment, it.start))), "{report}");
    let client = broker.client();
    assert!(!client.get("left").unwrap().redelivered && client.get("small").unwrap().redelivered);
    client.close();
    let lost = corrupted.iter().map(|offsets| offsets.len() / 4096).sum();
    assert_eq!(losses(&broker, &report), [lost, 0, 0, 0]);
}

#[test]
fn damage_to_a_shared_segment_costs_only_the_messages_that_it_touches() {
    let mut broker = filled_broker();
    // This start's checkpoint moves what `left` and `right` share into a segment.
    broker.restart(1);
    until("the old journals to go", || broker.files(".journal").len() == 1);
    broker.stop();
    let sound = snapshot(&broker.data_dir());
    for (kind, expected) in [("Shared", [0, 0, 1, 1]), ("Referenced", [0, 0, 0, 1])] {
        put_back(&broker, &sound);
        let has_kind = |path: &PathBuf| records(path).iter().any(|it| it.0 == kind);
        let segment = broker.files(".segment").into_iter().find(has_kind).unwrap();
        let Range { start, end } = first(&segment, kind);
        corrupt(&segment, end - 1..end);
        let report = repair(&mut broker);
        assert!(report.contains(&place(&segment, start)), "{report}");
        let mut lost = losses(&broker, &report);
        lost[2..].sort();
        assert_eq!(lost, expected, "{kind}");
        broker.kill();
    }
}

#[test]
fn missing_or_cut_segment_costs_only_its_messages() {
    let mut broker = filled_broker();
    let (segment, sound) = (broker.files(".segment").remove(0), snapshot(&broker.data_dir()));
    let all = records(&segment);
    let cut = all[all.len() / 2].1.start;
    let mut lost = Vec::new();
    for length in [Some(cut), Some(cut + 50), None] {
        put_back(&broker, &sound);
        match length {
            Some(length) => fs::write(&segment, &sound[&segment][..length]).unwrap(),
            None => fs::remove_file(&segment).unwrap(),
        }
        let report = repair(&mut broker);
        assert!(report.contains(&place(&segment, length.map_or(0, |_| cut))), "{report}");
        lost.push(losses(&broker, &report)[0]);
        broker.kill();
    }
    assert!(0 < lost[0] && lost[0] == lost[1] && lost[1] < lost[2] && lost[2] < 2495, "{lost:?}");
}

#[test]
fn missing_journal_leaves_what_the_segments_and_the_other_journals_hold() {
    let mut broker = Broker::stopped().cores(2).flags(&["--memory-limit", "32MiB"]).started();
    for queue in ["first", "second"] {
        broker.client().queue(queue);
        Feed::to(&broker, queue, 4096).publish(0..2000);
    }
    broker.stop();
    let journal = broker.files(".journal").remove(0);
    let shard = &name(&journal)[..10];
    for path in broker.files(".journal").iter().filter(|path| name(path).starts_with(shard)) {
        fs::remove_file(path).unwrap();
    }
    let report = repair(&mut broker);
    assert!(report.contains("is missing") && report.contains("more messages may be"), "{report}");
    let mut counts = ["first", "second"].map(|queue| {
        let count = broker.client().count(queue).unwrap().into();
        broker.expect_numbered(queue, 0..count);
        count
    });
    counts.sort();
    assert!(counts[0] > 0 && counts[1] == 2000, "{counts:?}");
}

#[test]
fn loss_of_the_only_journal_is_noticed() {
    let mut broker = small_broker();
    broker.client().queue("jobs");
    broker.stop();
    fs::remove_file(broker.files(".journal").remove(0)).unwrap();
    assert!(broker.refusal().contains("are missing"));
    assert!(repair(&mut broker).contains("more messages may be"));
    assert_eq!(broker.client().count("jobs"), Some(0));
}

#[test]
fn interrupted_repair_can_be_run_again() {
    let mut broker = filled_broker();
    let journal = broker.files(".journal").remove(0);
    corrupt(&journal, first(&journal, "Enqueued"));
    let report = check(&broker, &["--repair"]).output;
    // All but its last step, with a part of the new journal written.
    let new = broker.files(".journal").remove(1);
    fs::write(new.with_file_name("draft"), &fs::read(&new).unwrap()[..100]).unwrap();
    fs::remove_file(new).unwrap();
    assert!(broker.refusal().contains(name(&journal)));
    assert_eq!(check(&broker, &["--repair"]).output, report);
    broker.restart(1);
    assert_eq!(losses(&broker, &report), [0, 0, 1, 1]);
}

#[test]
fn journal_that_was_published_as_a_message_is_not_taken_for_records() {
    let mut broker = small_broker();
    let client = broker.client();
    ["jobs", "files"].iter().for_each(|queue| client.queue(queue));
    Feed::to(&broker, "jobs", 100).publish(0..5);
    broker.stop();
    // In a future that does not come to pass, the messages are acked.
    let earlier = snapshot(&broker.data_dir());
    broker.restart(1);
    broker.expect_numbered("jobs", 0..5);
    broker.stop();
    let journal = broker.files(".journal").pop().unwrap();
    let copy = fs::read(&journal).unwrap();
    let ack = copy[first(&journal, "Settled")].to_vec();

    for body in [copy, ack] {
        put_back(&broker, &earlier);
        broker.restart(1);
        broker.client().send("files", body);
        broker.stop();
        let start = first(&journal, "Enqueued").start;
        corrupt(&journal, start..start + HEAD_BYTES);
        let report = repair(&mut broker);
        assert!(kept(&report, "files", 0..1).is_empty(), "{report}");
        broker.expect_numbered("jobs", 0..5);
        broker.kill();
    }
}
