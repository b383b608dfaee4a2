//! The `storage` target: any journals and segments, beside a sound catalog.
//!
//! A start may refuse them only if `leveret check` finds damage. A repair must leave none, and
//! keep what the check counted. The broker must then deliver just those messages, well formed.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::LazyLock;

use leveret::base::ids::{QueueId, ShardId};
use leveret::base::limits::KIB;
use leveret::catalog::{Catalog, Defaults};
use leveret::message::{Properties, TableBuf, Value};
use leveret::protocol::amqp091::codec::method::*;
use leveret::store::{self, FileKind, FileName, Findings, LogKey, RecoveryError};
use leveret::topology::{Change, Entity};

use crate::broker::Broker;
use crate::connection::{Exit, Player, settings};
use crate::disk::Disk;
use crate::script::Script;
use crate::steps;

/// The memory is so small that a few small messages make segments and checkpoints.
const SHARD_MEMORY_BYTES: usize = 16 * KIB;
const HEAD_BYTES: usize = 12;
/// The other queues dead-letter to the first, so their messages are delivered either way.
const COUNTED_QUEUES: [&str; 4] = ["graveyard", "classic", "priority", "quorum"];
/// Only a delayed exchange looks at higher ones.
const PRIORITY_LANES: u16 = 512;

/// A step's first byte. This one begins a file, and the second byte is 0 for a journal. The rest
/// is its epoch, its shard and its number.
const FILE: u8 = 0;
/// The body of a record, which is given a sound head.
const RECORD: u8 = 1;
/// A record as for `RECORD`, in which the byte at the offset that the second byte gives is changed.
const DAMAGED_RECORD: u8 = 2;
/// Bytes as they are.
const RAW: u8 = 3;

/// The catalog, and the ids of the counted queues in their order.
pub static DECLARED: LazyLock<(Disk, Vec<QueueId>)> = LazyLock::new(|| {
    let mut disk = Disk { files: BTreeMap::new(), ..play(declarations()) };
    let (_, topology) = Catalog::open(&mut disk, 1, &Defaults::default()).unwrap();
    let is_counted = |name: &[u8]| COUNTED_QUEUES.iter().any(|it| it.as_bytes() == name);
    let counted = topology.iter().filter_map(|change| match change {
        Change::Add(Entity::Queue(def)) if is_counted(&def.name) => Some(def.id),
        _ => None,
    });
    (disk, counted.collect())
});

pub fn run(input: &[u8]) {
    examine(Disk { files: files(input), ..DECLARED.0.clone() });
}

pub fn examine(mut disk: Disk) {
    let findings = match check(&mut disk) {
        Err(RecoveryError::StaleCatalog(_)) => return assert!(start(disk).is_err()),
        findings => findings.expect("damage is a finding"),
    };
    let sound = counts(&findings);
    if !findings.faults.is_empty() {
        let broker = start(disk.clone());
        assert_eq!(broker.is_err(), findings.has_journal_damage && !disk.files.is_empty());
        // A running broker takes a segment's messages on the word of their checksum, and a
        // broken head can hide malformed ones from the check.
        let may_be_forged = |cause: &str| cause.contains("malformed") || cause.contains("head");
        if !findings.faults.iter().any(|fault| may_be_forged(fault.damage.cause)) {
            broker.into_iter().for_each(|broker| _ = drain(broker));
        }
        store::repair(&mut disk, findings, "").unwrap();
        assert_eq!(sound_counts(&mut disk), sound, "a repair keeps what was counted");
    }
    let (mut disk, delivered) = drain(start(disk).expect("a sound folder starts"));
    assert!(due(&sound).contains(&delivered), "{delivered} were delivered of {sound:?}");
    assert_eq!(*due(&sound_counts(&mut disk)).start(), 0, "what was delivered is gone");
}

fn files(input: &[u8]) -> BTreeMap<FileName, Vec<u8>> {
    let (mut files, mut name) = (BTreeMap::new(), FileName::first_journal(1, ShardId(0)));
    for ([step, n], rest) in steps::split(input) {
        let bytes = match (step % 4, rest) {
            (FILE, &[epoch, shard, number]) => {
                let kind = if n == 0 { FileKind::Journal } else { FileKind::Segment };
                let shard = ShardId(shard.into());
                name = FileName { kind, epoch: epoch.into(), shard, number: number.into() };
                Vec::new()
            }
            (RECORD, _) => record(rest),
            (DAMAGED_RECORD, _) => {
                let mut bytes = record(rest);
                bytes[usize::from(n) % (HEAD_BYTES + rest.len())] ^= 1;
                bytes
            }
            (RAW, _) => rest.into(),
            _ => continue,
        };
        files.entry(name).or_insert_with(Vec::new).extend(bytes);
    }
    files
}

pub fn record(body: &[u8]) -> Vec<u8> {
    let head = [body.len() as u32, crc32fast::hash(body)].map(u32::to_le_bytes).concat();
    [&head[..], &crc32fast::hash(&head).to_le_bytes(), body].concat()
}

pub fn check(disk: &mut Disk) -> Result<Findings, RecoveryError> {
    let (catalog, _) = Catalog::open(disk, 1, &Defaults::default())?;
    store::check(disk, |queue| catalog.placement(queue))
}

fn counts(findings: &Findings) -> BTreeMap<LogKey, u64> {
    findings.tallies().filter(|it| it.sound > 0).map(|it| (it.log, it.sound)).collect()
}

/// The counts of a folder that must have no damage.
#[track_caller]
fn sound_counts(disk: &mut Disk) -> BTreeMap<LogKey, u64> {
    let findings = check(disk).unwrap();
    assert_eq!(findings.faults.first().map(|fault| &fault.damage), None);
    counts(&findings)
}

/// How many messages the counted queues must deliver, and how many they may.
fn due(counts: &BTreeMap<LogKey, u64>) -> RangeInclusive<u64> {
    let sum = |queues: &[QueueId], lanes: u16| {
        let logs = counts.iter().filter(|it| queues.contains(&it.0.queue) && it.0.lane.0 < lanes);
        logs.map(|(_, count)| count).sum()
    };
    sum(&DECLARED.1[1..], PRIORITY_LANES)..=sum(&DECLARED.1, u16::MAX)
}

fn start(disk: Disk) -> Result<Broker, RecoveryError> {
    Broker::start(disk, &settings(1, SHARD_MEMORY_BYTES), Broker::EPOCH_MS + 60_000)
}

/// Reads every queue, and stops. Returns how many messages the counted queues had.
fn drain(mut broker: Broker) -> (Disk, u64) {
    let (consumer, reader) = (broker.connect(4096), broker.connect(4096));
    for queue in COUNTED_QUEUES.map(str::as_bytes) {
        broker.call(consumer, 1, BasicConsume { queue, no_ack: true, ..Default::default() });
    }
    let from_first = TableBuf::default().with("x-stream-offset", "first");
    let arguments = from_first.as_table();
    broker.call(reader, 1, BasicQos { prefetch_count: 1000, ..Default::default() });
    broker.call(reader, 1, BasicConsume { queue: b"stream", arguments, ..Default::default() });
    broker.settle();
    broker.wait(1000);
    broker.stop();
    let delivered = broker.socket(consumer).output.deliveries;
    (broker.disk, delivered)
}

fn declarations() -> Script {
    let with_dlx = |script: Script| script.with("x-dead-letter-exchange", "amq.fanout");
    let script = Script::default().queue("graveyard").bind("graveyard", "amq.fanout", "");
    let script = with_dlx(script).queue("classic").bind("classic", "amq.direct", "");
    let script = with_dlx(script).number("x-max-priority", 3).queue("priority");
    (with_dlx(script).with("x-queue-type", "quorum").queue("quorum"))
        .bind("quorum", "amq.direct", "")
        .with("x-queue-type", "stream")
        .with("x-message-deduplication", Value::Bool(true))
        .queue("stream")
        .with("x-delayed-type", "fanout")
        .exchange("later", "x-delayed-message")
        .bind("stream", "later", "")
        .queue("deleted")
        .call(QueueDelete { queue: b"deleted", ..Default::default() })
}

fn play(script: Script) -> Disk {
    let mut player = Player::new(SHARD_MEMORY_BYTES);
    player.play(&script.bytes);
    player.broker.disk
}

/// What the checksum of the head that `bytes` begin with is salted by.
fn salt_of(bytes: &[u8]) -> Option<u32> {
    let (fields, check) = bytes.first_chunk::<HEAD_BYTES>()?.split_last_chunk()?;
    Some(crc32fast::hash(fields) ^ u32::from_le_bytes(*check))
}

fn encode(disk: &Disk, damaged: Option<usize>) -> Vec<u8> {
    let (mut input, mut records) = (Vec::new(), 0..);
    for (name, mut bytes) in disk.files.iter().map(|(name, bytes)| (name, &bytes[..])) {
        let place = [name.epoch as u8, name.shard.0 as u8, name.number as u8];
        steps::push(&mut input, [FILE, name.kind as u8], &place);
        let salt = salt_of(bytes);
        // A spare, and the end of a recycled journal, have records of an older one.
        while let Some(length) = bytes.first_chunk().map(|it| u32::from_le_bytes(*it) as usize)
            && salt_of(bytes) == salt
        {
            let step = if records.next() == damaged { DAMAGED_RECORD } else { RECORD };
            let record = bytes.split_off(..HEAD_BYTES + length).expect("a record is whole");
            steps::push(&mut input, [step, length as u8], &record[HEAD_BYTES..]);
        }
    }
    input
}

/// Folders that the broker has written, and each again with a few of its records damaged.
pub fn seeds() -> Vec<Vec<u8>> {
    let persistent = || declarations().persistent(Properties::default());
    let mixed = (persistent().publish("amq.direct", "", 3, 1).get("quorum").reject(1, true))
        .get("classic")
        .reject(2, false)
        .with("x-deduplication-header", "id")
        .publish("", "stream", 1, 1)
        .number("x-delay", 30_000)
        .publish("later", "", 1, 1)
        .persistent(Properties {
            priority: Some(2),
            expiration: Some(b"9999"),
            ..Default::default()
        })
        .publish("", "priority", 2, 1)
        .wait(8);
    let backlog = |queue| (0..10).fold(persistent(), |it, _| it.publish("", queue, 2, 6).wait(5));
    let scripts = [
        mixed.clone(),
        mixed.restart(Exit::Stop, 1).wait(8),
        backlog("classic").get("classic").get("classic").ack(2, false).wait(10).wait(10),
        backlog("stream").restart(Exit::Kill, 2).wait(8),
    ];
    let variants = |disk| [None, Some(1), Some(3), Some(8), Some(14)].map(|it| encode(&disk, it));
    scripts.map(play).map(variants).concat()
}

#[test]
fn seeds_have_every_kind_of_file_and_reach_the_repair() {
    let disks = seeds().into_iter().map(|seed| Disk { files: files(&seed), ..DECLARED.0.clone() });
    let faults = disks.flat_map(|mut disk| check(&mut disk).unwrap().faults);
    let kinds: std::collections::BTreeSet<_> = faults.map(|it| it.damage.file.kind).collect();
    assert_eq!(kinds, [FileKind::Journal, FileKind::Segment].into());
}
