//! What a client is sent, in what order, and what happens if it does not read.

use leveret::message::frame::HEARTBEAT_FRAME;
use leveret::message::{Properties, TableBuf};
use leveret::protocol::amqp091::codec::method::*;

use crate::harness::*;

const MIB: usize = 1 << 20;

#[test]
fn a_no_ack_consumer_that_closes_has_read_all_that_its_queue_lacks() {
    const COUNT: usize = 200_000;
    let broker = Broker::stopped().cores(2).flags(&["--fixed-connections"]).started();
    let mut watcher = broker.raw();
    watcher.queue("jobs", &TableBuf::default());
    for _ in 0..4 {
        let before = watcher.ready("jobs");
        watcher.flood("", "jobs", COUNT - before);
        assert_eq!(watcher.ready("jobs"), COUNT);
        let (mut consumer, mut read) = (broker.raw(), 0);
        consumer.consume("jobs", true);
        consumer.send(1, ChannelClose::default());
        while !matches!(consumer.method(), Method::ChannelCloseOk(_)) {
            read += 1;
        }
        assert_eq!(read + watcher.ready("jobs"), COUNT);
    }
}

#[test]
fn a_no_ack_message_goes_back_if_its_connection_dies_before_it_is_written() {
    let broker = Broker::start();
    let client = broker.client();
    client.queue("jobs");
    client.send("jobs", vec![0; 16 * MIB]);
    for is_get in [false, true] {
        let mut consumer = broker.raw();
        socket2::SockRef::from(consumer.socket()).set_recv_buffer_size(4096).unwrap();
        match is_get {
            true => consumer.send(1, BasicGet { queue: b"jobs", no_ack: true }),
            false => consumer.consume("jobs", true),
        }
        assert!(matches!(consumer.method(), Method::BasicDeliver(_) | Method::BasicGetOk(_)));
        drop(consumer);
        client.await_count("jobs", 1);
    }
}

#[test]
fn a_no_ack_consumer_waits_while_its_channels_prefetch_is_used_up() {
    let broker = Broker::start();
    let (client, mut raw) = (broker.client(), broker.raw());
    for queue in ["held", "free"] {
        client.queue(queue);
        client.publish("", queue, transient(), [queue]);
    }
    raw.must(BasicQos { prefetch_count: 1, global: true, prefetch_size: 0 });
    raw.consume("held", false);
    let delivery_tag = raw.delivery().tag;
    raw.consume("free", true);
    assert_eq!(raw.ready("free"), 1);
    raw.send(1, BasicAck { delivery_tag, multiple: false });
    assert_eq!(raw.delivery().body, b"free");
}

#[test]
fn an_unroutable_publish_is_confirmed_before_a_later_one_is_returned() {
    let broker = Broker::start();
    let mut raw = broker.raw();
    raw.must(ConfirmSelect { no_wait: false });
    raw.write(&[false, true].map(|mandatory| publish("nowhere", mandatory)).concat());
    assert!(matches!(raw.method(), Method::BasicAck(BasicAck { delivery_tag: 1, .. })));
    assert!(matches!(raw.method(), Method::BasicReturn(_)));
}

fn publish(key: &str, mandatory: bool) -> Vec<u8> {
    let mut frames =
        encoded(1, BasicPublish { routing_key: key.as_bytes(), mandatory, ..Default::default() });
    leveret::message::frame::write_header(&mut frames, 1, 0, |out| {
        Properties::default().encode(out)
    });
    frames
}

#[test]
fn a_reply_address_has_rabbitmqs_form_and_a_malformed_one_is_unroutable() {
    let broker = Broker::start();
    let mut raw = broker.raw();
    let address = raw.reply_address();
    assert!(address.split('.').count() == 5 && address.ends_with("=="), "{address}");
    raw.write(&publish("amq.rabbitmq.reply-to.nonsense", true));
    assert!(matches!(raw.method(), Method::BasicReturn(_)));
}

#[test]
fn a_copy_reaches_a_direct_reply_address() {
    let broker = Broker::start();
    let mut requester = broker.raw();
    let copies = vec![lapin::types::AMQPValue::LongString(requester.reply_address().into())];
    let headers = arguments([("BCC", lapin::types::AMQPValue::FieldArray(copies.into()))]);
    broker.client().publish("", "nowhere", transient().with_headers(headers), ["copy"]);
    assert_eq!(requester.delivery().body, b"copy");
}

#[test]
fn a_requester_that_keeps_reading_gets_every_reply_however_far_behind_it_is() {
    const REPLIES: usize = 100;
    let broker = Broker::stopped().flags(&["--memory-limit", "128MiB"]).started();
    let (mut replier, mut requester) = (broker.raw(), broker.raw());
    let reply =
        Raw::publish_frames("", &requester.reply_address(), Default::default(), &vec![0; MIB]);
    std::thread::scope(|scope| {
        scope.spawn(|| (0..REPLIES).for_each(|_| replier.write(&reply)));
        assert!((0..REPLIES).all(|_| requester.delivery().body.len() == MIB));
    });
}

#[test]
fn heartbeats_end_a_client_that_freezes_with_output_unread() {
    let broker = Broker::start();
    let client = broker.client();
    client.queue("jobs");
    for last_words in [HEARTBEAT_FRAME.to_vec(), encoded(1, BasicQos::default())] {
        client.send("jobs", vec![0; 16 * MIB]);
        let before = client.count("jobs").unwrap();
        let mut frozen = Raw::with_heartbeat(broker.address(), 1);
        socket2::SockRef::from(frozen.socket()).set_recv_buffer_size(4096).unwrap();
        frozen.must(BasicGet { queue: b"jobs", no_ack: false });
        frozen.write(&last_words);
        client.await_count("jobs", before);
    }
}
