//! Inputs that once showed a fault, and what must come of each.

use leveret::base::ids::{LaneId, ShardId};
use leveret::base::ranges::Ranges;
use leveret::message::{self, BatchMeta, Properties};
use leveret::store::{FileKind, FileName, LogKey, Stamp};
use serde::Serialize;

use crate::disk::Disk;
use crate::storage::{DECLARED, check, examine, record};

/// The first byte of a record's body.
const SYNCED: u8 = 0;
const ENQUEUED: u8 = 1;
const COPIED: u8 = 3;
const SETTLED: u8 = 4;
const STATE: u8 = 6;

const JOURNAL: FileName =
    FileName { kind: FileKind::Journal, epoch: 1, shard: ShardId(0), number: 0 };
const SEGMENT: FileName = FileName { kind: FileKind::Segment, ..JOURNAL };

fn log(index: usize) -> LogKey {
    LogKey { queue: DECLARED.1[index], lane: LaneId(510) }
}

fn record_of(fields: impl Serialize, frames: &[u8]) -> Vec<u8> {
    record(&[&postcard::to_stdvec(&fields).unwrap(), frames].concat())
}

fn frames(body: &[u8]) -> Vec<u8> {
    let mut frames = Vec::new();
    message::write(&mut frames, b"", b"key", &Properties::default(), body);
    frames
}

fn messages(kind: u8, log: LogKey, seq: u64, frames: &[u8]) -> Vec<u8> {
    record_of((kind, log, seq, Stamp::default(), BatchMeta::default()), frames)
}

/// The state of a log whose first `count` messages are live, and in these bytes of the segment.
fn state(log: LogKey, count: u64, next_seq: u64, offset: usize, bytes: usize) -> Vec<u8> {
    let mut live = Ranges::default();
    live.insert(0..count);
    let state = (next_seq, live, 0_u64, Ranges::<()>::default(), false);
    let extent = (0..count, SEGMENT, offset, bytes, count, 0_u32, 0_u64);
    record_of((STATE, log, state, vec![extent]), &[])
}

/// Puts the files through the `storage` target, and gives the causes that a check names.
fn causes<const N: usize>(files: [(FileName, Vec<u8>); N]) -> Vec<&'static str> {
    let mut disk = Disk { files: files.into(), ..DECLARED.0.clone() };
    examine(disk.clone());
    check(&mut disk).unwrap().faults.iter().map(|fault| fault.damage.cause).collect()
}

#[test]
fn impossible_numbers_under_a_sound_checksum_are_damage() {
    for record in [
        messages(ENQUEUED, log(0), u64::MAX, &frames(b"")),
        messages(ENQUEUED, LogKey { lane: LaneId(u16::MAX - 1), ..log(0) }, 0, &frames(b"")),
        record_of((SETTLED, log(0), u64::MAX..u64::MAX, 0_u64), &[]),
        state(log(0), 2, 1, 0, 1),
    ] {
        assert_eq!(causes([(JOURNAL, record)]), ["a record holds impossible numbers"]);
    }
}

#[test]
fn malformed_message_under_a_sound_checksum_is_damage() {
    let sound = frames(b"body");
    // The length of the exchange's name, the property flags, and the body frame's end.
    for at in [13, sound.len() - 15, sound.len() - 1] {
        let mut frames = sound.clone();
        frames[at] = 0xFF;
        let journal = messages(ENQUEUED, log(0), 0, &frames);
        assert_eq!(causes([(JOURNAL, journal)]), ["a record's messages are malformed"]);
    }
}

#[test]
fn whole_record_that_cannot_be_read_is_never_cut_off_as_a_torn_tail() {
    assert_eq!(causes([(JOURNAL, record(&[99]))]), ["an unknown record"]);
}

#[test]
fn messages_of_an_unknown_format_are_not_taken_for_frames_of_a_known_one() {
    let meta = (2_u8, 0_u8, None::<u64>, false, false);
    let journal = record_of((ENQUEUED, log(0), 0_u64, Stamp::default(), meta), &frames(b""));
    assert_eq!(causes([(JOURNAL, journal)]), ["an unknown record"]);
}

#[test]
fn torn_message_that_holds_a_journals_mark_is_still_a_torn_tail() {
    let mark = |offset: usize| record_of((SYNCED, JOURNAL, offset), &[]);
    let enqueued = |body: &[u8]| messages(ENQUEUED, log(0), 0, &frames(body));
    let body_at = enqueued(&mark(0)).len() - 1 - mark(0).len();
    let mut journal = enqueued(&mark(body_at));
    journal.pop();
    assert_eq!(journal[body_at..], mark(body_at));
    assert_eq!(causes([(JOURNAL, journal)]), [""; 0]);
}

#[test]
fn numbers_that_go_back_are_not_given_out_again() {
    let journal = [5, 0].map(|seq| messages(ENQUEUED, log(0), seq, &frames(b""))).concat();
    let dead_lettering = record_of(
        (
            ENQUEUED,
            log(1),
            0_u64,
            Stamp::default(),
            BatchMeta { ttl_ms: Some(1), ..BatchMeta::default() },
        ),
        &frames(b"").repeat(6),
    );
    assert_eq!(causes([(JOURNAL, [journal, dead_lettering].concat())]), [""; 0]);
}

#[test]
fn segment_that_is_newer_than_every_journal_is_damage() {
    let files = [(JOURNAL, Vec::new()), (FileName { epoch: 2, ..SEGMENT }, Vec::new())];
    assert_eq!(causes(files), ["there is no journal for it"]);
}

#[test]
fn segment_that_lacks_a_message_of_its_index_is_damage() {
    let segment = messages(COPIED, log(0), 1, &frames(b""));
    let journal = state(log(0), 2, 2, 0, segment.len());
    let causes = causes([(JOURNAL, journal), (SEGMENT, segment)]);
    assert_eq!(causes, ["a record is not the one that the index names"]);
}

#[test]
fn segment_with_messages_of_two_queues_serves_both() {
    let [one, other] = [1, 2].map(|queue| messages(COPIED, log(queue), 0, &frames(b"")));
    let states = [state(log(1), 1, 1, 0, one.len()), state(log(2), 1, 1, one.len(), other.len())];
    let files = [(JOURNAL, states.concat()), (SEGMENT, [one, other].concat())];
    assert_eq!(causes(files), [""; 0]);
}

#[test]
fn transient_lane_in_a_journal_is_dropped() {
    let transient = LogKey { lane: LaneId(511), ..log(1) };
    assert_eq!(causes([(JOURNAL, messages(ENQUEUED, transient, 0, &frames(b"")))]), [""; 0]);
}
