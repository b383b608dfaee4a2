//! The frames of a link between nodes, and the packets in them.

use leveret::base::encoding::{decode, encode};
use leveret::base::ids::{GroupId, Incarnation, ShardId};
use leveret::command::cluster::{Body, CatalogPacket, Packet, ShardPacket, ToHost, TransferStep};
use leveret::runtime::links::frame::{self, Decoder, Kind};

const BODY_MAX_BYTES: usize = 1000;

/// The frames' numbers and packets, up to any garbage.
fn packets(stream: &[u8], piece_bytes: usize) -> Vec<(u64, Option<Vec<u8>>)> {
    let (mut decoder, mut found) = (Decoder::new(BODY_MAX_BYTES), Vec::new());
    for piece in stream.chunks(piece_bytes) {
        decoder.push(piece);
        loop {
            let Ok(frame) = decoder.next_frame() else { return found };
            let Some(frame) = frame else { break };
            // A packet may have hash sets, so its own encoding has no one order.
            let is_packet =
                |body: &&[u8]| decode::<Packet>(body).is_ok_and(|it| !encode(&it).is_empty());
            found.push((frame.number, frame.body.filter(is_packet).map(Vec::from)));
        }
    }
    found
}

/// Nothing panics, and it makes no difference where the stream is cut.
pub fn run(input: &[u8]) {
    let Some((&piece_bytes, stream)) = input.split_first() else { return };
    assert_eq!(packets(stream, usize::from(piece_bytes) + 1), packets(stream, usize::MAX));
}

pub fn seeds() -> Vec<Vec<u8>> {
    let shard = |body| {
        Packet::Shard(ShardPacket {
            group: GroupId(1),
            from: ShardId(0),
            to: None,
            catalog_index: 9,
            sent_ms: 1,
            body,
        })
    };
    let packets = [
        Packet::Catalog(CatalogPacket::Status(Box::default())),
        Packet::Catalog(CatalogPacket::Refusal { to: Incarnation(1), reason: "no".into() }),
        shard(Body::Transfer(7, TransferStep::Part(Default::default()))),
        shard(Body::ToHost(
            Default::default(),
            ToHost::Inputs { inputs: Vec::new(), collected: 3 },
        )),
    ];
    let seed = |packet| {
        let mut stream = [&[3][..], &frame::ack(1)].concat();
        frame::encode(&mut stream, Kind::Reliable, 2, packet, BODY_MAX_BYTES).expect("it is small");
        stream
    };
    packets.iter().map(seed).collect()
}
