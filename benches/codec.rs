//! The time to read and write the frames that every message needs.

use divan::{Bencher, black_box};
use leveret::message::frame::{self, ContentHeader, Frame};
use leveret::message::{Properties, TableBuf};
use leveret::protocol::amqp091::codec::method::{BasicAck, BasicDeliver, BasicPublish};
use leveret::protocol::amqp091::codec::{Encode, Method, MethodId};

const FRAME_MAX: usize = 131_072;

fn main() {
    divan::main();
}

fn write_message(out: &mut Vec<u8>, method: impl Encode, properties: &Properties, body: &[u8]) {
    method.encode(1, out);
    frame::write_header(out, 1, body.len(), |out| properties.encode(out));
    frame::write_body(out, 1, body, FRAME_MAX);
}

#[inline(always)]
fn next_payload<'a>(bytes: &mut &'a [u8]) -> &'a [u8] {
    let frame = Frame::parse(bytes, FRAME_MAX).unwrap().unwrap();
    *bytes = &bytes[frame.wire_bytes()..];
    frame.payload
}

#[divan::bench(args = [0, 2, 20], sample_size = 10_000)]
fn read_publish_with_headers(bencher: Bencher, count: usize) {
    let mut headers = TableBuf::default();
    (0..count).for_each(|n| headers.push(format!("header-{n}"), "some value"));
    let headers = (count > 0).then(|| headers.as_table());
    let publish =
        BasicPublish { exchange: b"orders", routing_key: b"eu.new", ..Default::default() };
    let mut bytes = Vec::new();
    write_message(&mut bytes, publish, &Properties { headers, ..Default::default() }, &[0; 16]);
    bencher.bench_local(|| {
        let mut rest = black_box(&bytes[..]);
        let (_, fields) = MethodId::split(next_payload(&mut rest)).unwrap();
        black_box(&BasicPublish::decode(fields).unwrap());
        let header = ContentHeader::decode(next_payload(&mut rest)).unwrap();
        black_box(&Properties::decode(header.properties).unwrap());
        next_payload(&mut rest)
    });
}

#[divan::bench(sample_size = 10_000)]
fn read_ack(bencher: Bencher) {
    let mut bytes = Vec::new();
    BasicAck { delivery_tag: 7, multiple: false }.encode(1, &mut bytes);
    bencher.bench_local(|| Method::decode(next_payload(&mut black_box(&bytes[..]))).unwrap());
}

#[divan::bench(args = [16, 1024], sample_size = 10_000)]
fn write_delivery_of_bytes(bencher: Bencher, body_bytes: usize) {
    let deliver = BasicDeliver {
        consumer_tag: b"consumer-1",
        delivery_tag: 7,
        redelivered: false,
        exchange: b"orders",
        routing_key: b"eu.new",
    };
    let (properties, body, mut out) = (Properties::default(), vec![0; body_bytes], Vec::new());
    bencher.bench_local(|| {
        out.clear();
        write_message(black_box(&mut out), black_box(deliver), black_box(&properties), &body);
    });
}
