//! Frames, bodies, tables, keys and transactions.

use std::time::Instant;

use leveret::base::limits::*;
use leveret::message::{ArrayBuf, Properties, TableBuf, Value, frame};
use leveret::protocol::amqp091::codec::method::*;

use super::{refused, timed_out};
use crate::harness::*;

const FRAME_MAX: usize = 128 * KIB;
const BODY_MAX: usize = 16 * MIB;
/// Of a broker with one core and 256 MiB.
const STAGING_MAX: usize = BODY_MAX + MIB;

fn with_queue(broker: &Broker) -> Raw {
    let mut raw = broker.raw();
    raw.queue("q", &TableBuf::default());
    raw
}

/// Whether the broker takes these frames on a connection of their own.
fn offer(broker: &Broker, frames: &[u8]) -> Result<(), Refusal> {
    let mut raw = broker.raw();
    raw.write(frames);
    raw.attempt(BasicQos::default())
}

fn with_headers(headers: &TableBuf) -> Vec<u8> {
    let properties = Properties { headers: Some(headers.as_table()), ..Default::default() };
    Raw::publish_frames("", "q", properties, b"")
}

/// The beginning of a message that declares one size and has another so far.
fn partial(channel: u16, declared_bytes: usize, sent_bytes: usize) -> Vec<u8> {
    let mut out = encoded(channel, BasicPublish { routing_key: b"q", ..Default::default() });
    frame::write_header(&mut out, channel, declared_bytes, |out| Properties::default().encode(out));
    frame::write_body(&mut out, channel, &vec![0; sent_bytes], FRAME_MAX);
    out
}

#[test]
fn body_is_refused_at_its_header_if_it_is_too_large_and_at_the_excess_if_it_is_too_long() {
    capped().withstands(|broker| {
        let mut raw = with_queue(broker);
        offer(broker, &partial(1, BODY_MAX, BODY_MAX)).unwrap();
        for declared_bytes in [BODY_MAX + 1, 1 << 30, usize::MAX] {
            refused(offer(broker, &partial(1, declared_bytes, 0)), 406, "larger than configured");
        }
        for declared_bytes in [1, MIB] {
            let frames = partial(1, declared_bytes, declared_bytes + 1);
            refused(offer(broker, &frames), 501, "longer than its header declared");
        }
        assert_eq!(raw.ready("q"), 1);
    });
}

#[test]
fn frame_may_have_frame_max_and_no_more() {
    capped().withstands(|broker| {
        let in_one_frame = |bytes: usize| {
            let mut frames = partial(1, bytes, 0);
            frame::write(&mut frames, frame::BODY, 1, |out| out.resize(out.len() + bytes, 0));
            frames
        };
        offer(broker, &in_one_frame(FRAME_MAX - frame::OVERHEAD_BYTES)).unwrap();
        refused(offer(broker, &in_one_frame(FRAME_MAX + 1)), 501, "frame");
        refused(offer(broker, &frame::head(frame::BODY, 1, u32::MAX as usize)), 501, "frame");
    });
}

#[test]
fn tables_nest_only_so_deep() {
    let nested = |depth: usize| {
        let wrap =
            |inner: TableBuf, _| TableBuf::default().with("", Value::Table(inner.as_table()));
        (1..depth).fold(TableBuf::default(), wrap)
    };
    capped().withstands(|broker| {
        let declaring = |table: &TableBuf| {
            encoded(1, QueueDeclare { arguments: table.as_table(), ..Default::default() })
        };
        for carrying in [with_headers, declaring] {
            offer(broker, &carrying(&nested(FIELD_DEPTH_MAX))).unwrap();
            for depth in [FIELD_DEPTH_MAX + 1, 20_000] {
                refused(offer(broker, &carrying(&nested(depth))), 501, "nest deeper");
            }
        }
    });
}

#[test]
fn message_has_only_so_many_routing_keys() {
    capped().withstands(|broker| {
        let mut raw = with_queue(broker);
        let copied = |count: usize| {
            let mut keys = ArrayBuf::default();
            (0..count).for_each(|_| keys.push("q"));
            with_headers(&TableBuf::default().with("CC", Value::Array(keys.as_array())))
        };
        offer(broker, &copied(ROUTING_KEYS_MAX - 1)).unwrap();
        refused(offer(broker, &copied(ROUTING_KEYS_MAX)), 406, "routing keys");
        assert_eq!(raw.ready("q"), 1);
    });
}

#[test]
fn numbers_in_arguments_and_properties_have_their_ranges() {
    capped().withstands(|broker| {
        for (name, max) in [
            ("x-message-ttl", DURATION_MAX_MS),
            ("x-expires", DURATION_MAX_MS),
            ("x-cache-size", DEDUPLICATION_CACHE_MAX),
            ("x-max-priority", 255),
        ] {
            let declare = |value: u64| {
                let table = TableBuf::default().with(name, Value::I64(value as i64));
                broker
                    .raw()
                    .attempt(QueueDeclare { arguments: table.as_table(), ..Default::default() })
            };
            declare(max).unwrap();
            refused(declare(max + 1), 406, name);
        }
        let expiring = |ms: u64| {
            let text = ms.to_string();
            let properties = Properties { expiration: Some(text.as_bytes()), ..Default::default() };
            offer(broker, &Raw::publish_frames("", "q", properties, b""))
        };
        expiring(DURATION_MAX_MS).unwrap();
        refused(expiring(DURATION_MAX_MS + 1), 406, "expiration");
    });
}

#[test]
fn partial_bodies_on_every_channel_count_by_what_has_come() {
    capped().withstands(|broker| {
        let mut raw = with_queue(broker);
        raw.open_channels(2..=2047).unwrap();
        // The first has room set aside for all that it declares.
        let each_bytes = (STAGING_MAX - MIB) / 2048 - 64;
        (1..=2047).for_each(|channel| raw.write(&partial(channel, MIB, each_bytes)));
        raw.send(0, ConnectionUpdateSecret::default());
        raw.outcome().unwrap();
        let mut more = Vec::new();
        (1..=2047).for_each(|channel| frame::write_body(&mut more, channel, &[0; 64], FRAME_MAX));
        raw.write(&more);
        refused(raw.outcome(), 506, "unfinished messages");
        assert_eq!(broker.raw().ready("q"), 0);
    });
}

#[test]
fn transaction_holds_only_so_much() {
    capped().withstands(|broker| {
        let mut raw = with_queue(broker);
        raw.must(TxSelect {});
        let mebibyte = partial(1, 4000, 4000).repeat(MIB / 4096);
        (0..STAGING_MAX / MIB - 1).for_each(|_| raw.write(&mebibyte));
        raw.must(TxCommit {});
        let committed = raw.ready("q");
        assert_eq!(committed, (STAGING_MAX - MIB) / 4096);
        (0..STAGING_MAX / MIB + 1).for_each(|_| raw.write(&mebibyte));
        refused(raw.attempt(TxCommit {}), 506, "open transactions");
        assert_eq!(broker.raw().ready("q"), committed);
    });
}

/// Two consumers take turns, so each holds every other message.
#[test]
fn settling_and_requeueing_that_take_several_turns_lose_and_repeat_nothing() {
    let count = 3 * TURN_SPANS as u64;
    // Each delivery has a record of its own, and none is acknowledged before all have come.
    with_memory(2048).withstands(|broker| {
        let mut feed = with_queue(broker);
        let mut consumers = [(); 4].map(|()| broker.raw());
        consumers[3].must(TxSelect {});
        consumers.iter_mut().for_each(|raw| raw.consume("q", false));
        Feed::to(broker, "q", 8).publish(0..4 * count);
        let held = consumers
            .each_mut()
            .map(|raw| (0..count).map(|_| number_of(&raw.delivery().body)).collect::<Vec<_>>());
        let [acks, recovers, closes, commits] = &mut consumers;
        acks.send(1, BasicAck { delivery_tag: count - 1, multiple: true });
        commits.send(1, BasicAck { delivery_tag: 0, multiple: true });
        commits.must(TxCommit {});
        // Its deliveries go to the others too, and so come back once more.
        recovers.send(1, BasicRecoverAsync { requeue: true });
        for raw in [closes, recovers, acks, commits] {
            raw.send(1, ChannelClose::default());
            while !matches!(raw.method(), Method::ChannelCloseOk(_)) {}
        }
        let mut left = [&held[0][count as usize - 1..], &held[1], &held[2]].concat();
        left.sort_unstable();
        assert_eq!(feed.ready("q"), left.len());
        broker.expect_numbered("q", left);
    });
}

#[test]
#[ignore = "scripts/endurance limits"]
fn stalled_body_makes_room_when_another_needs_it() {
    capped().withstands(|broker| {
        let mut stalled = [(); 3].map(|()| with_queue(broker));
        let start = Instant::now();
        stalled.iter_mut().for_each(|raw| raw.write(&partial(1, BODY_MAX, 12 * MIB)));
        offer(broker, &partial(1, BODY_MAX, BODY_MAX)).unwrap();
        timed_out(start, STALL_MS);
        refused(stalled[0].outcome(), 506, "have stalled");
    });
}

#[test]
fn a_requester_that_reads_no_direct_replies_is_closed_and_its_replier_goes_on() {
    capped().withstands(|broker| {
        let (mut replier, mut requester) = (with_queue(broker), broker.raw());
        let address = requester.reply_address();
        let reply = Raw::publish_frames("", &address, Properties::default(), &vec![0; MIB]);
        (0..300).for_each(|_| replier.write(&reply));
        replier.ready("q");
        let (code, text) = requester.close_reason();
        assert!(code == 506 && text.contains("direct replies are unread"), "{code} {text}");
    });
}
