//! The seeds of the `connection` target: a short conversation for each feature.

use leveret::base::limits::{FIELD_DEPTH_MAX, MIGRATE_AFTER_ROUTES};
use leveret::message::{ArrayBuf, LongStr, Properties, TableBuf, Value, frame};
use leveret::protocol::amqp091::codec::PROTOCOL_HEADER;
use leveret::protocol::amqp091::codec::method::*;

use crate::broker::handshake;
use crate::connection::{Action, Exit};
use crate::frames::{every_property, nested};
use crate::script::Script;

fn new() -> Script {
    Script::default()
}

fn plain<'a>() -> Properties<'a> {
    Properties::default()
}

fn handshakes() -> Vec<Script> {
    let bare = || new().action(Action::HangUp, 1, &[]);
    let login = TableBuf::default().with("LOGIN", "guest").with("PASSWORD", "guest");
    let response = LongStr(login.as_table().as_bytes());
    vec![
        bare()
            .action(Action::Cut, 0, &[0, 3, 9, 40])
            .action(Action::Raw, 0, &handshake(4096, 1))
            .wait(10),
        (bare().action(Action::Raw, 0, PROTOCOL_HEADER))
            .on(0, ConnectionStartOk { mechanism: b"AMQPLAIN", response, ..Default::default() })
            .on(0, ConnectionTuneOk::default())
            .on(0, ConnectionOpen { vhost: b"/" })
            .call(ChannelOpen {})
            .call(AccessRequest::default())
            .call(ChannelFlow { active: true })
            .on(0, ConnectionUpdateSecret::default())
            .action(Action::Frame, 0, &[frame::HEARTBEAT])
            .call(ChannelClose::default())
            .on(0, ConnectionClose::default()),
    ]
}

fn basics() -> Vec<Script> {
    let queue = || new().queue("q");
    let header = [&[frame::HEADER, 0, 60][..], &[0; 9], &[2, 0, 0]].concat();
    let reply_to = Some(&b"amq.rabbitmq.reply-to"[..]);
    vec![
        (queue().call(ConfirmSelect::default()).properties(every_property()))
            .publish("", "q", 5, 3)
            .publish("", "nowhere", 1, 0)
            .get("q")
            .reject(1, true)
            .prefetch(2, false)
            .consume("q", false)
            .ack(3, true)
            .call(BasicNack { delivery_tag: 5, multiple: true, requeue: true })
            .call(BasicRecover { requeue: true })
            .call(BasicCancel { consumer_tag: b"q", no_wait: false })
            .call(QueuePurge { queue: b"q", no_wait: false })
            .call(QueueDelete { queue: b"q", ..Default::default() }),
        (queue().consume("q", true).without_waiting())
            .call(BasicPublish { routing_key: b"q", ..Default::default() })
            .action(Action::Frame, 1, &header)
            .action(Action::Frame, 1, &[frame::BODY, 1])
            .on(2, BasicGet { queue: b"q", no_ack: true })
            .action(Action::Frame, 1, &[frame::BODY, 2]),
        (queue().call(TxSelect {}).persistent(plain()).publish("", "q", 3, 2))
            .call(TxCommit {})
            .get("q")
            .ack(1, false)
            .publish("", "q", 1, 70)
            .call(TxRollback {})
            .reject(1, false)
            .call(TxCommit {}),
        (queue().queue("r").prefetch(3, true).consume("q", false).consume("r", false))
            .by(1)
            .publish("", "q", 4, 1)
            .publish("", "r", 4, 1)
            .by(0)
            .ack(2, false)
            .action(Action::HangUp, 0, &[]),
        // One of each pair is on another shard than the queue, and moves there.
        (0..2 * MIGRATE_AFTER_ROUTES + 4)
            .fold(queue(), |it, n| it.by(n as u8 % 2).publish("", "q", 1, 0))
            .by(2)
            .consume("q", false)
            .by(3)
            .consume("q", true),
        (queue().consume("amq.rabbitmq.reply-to", true))
            .properties(Properties { reply_to, ..plain() })
            .publish("", "q", 1, 1)
            .by(1)
            .get("q")
            .properties(plain())
            .action(Action::Reply, 1, b"answer")
            .by(0)
            .call(BasicCancel { consumer_tag: b"amq.rabbitmq.reply-to", no_wait: false }),
        (queue().publish("", "q", 1, 1).number("x-consumer-timeout", 1000).consume("q", false))
            .wait(8)
            .wait(8),
        (new().number("x-expires", 100))
            .call(QueueDeclare { queue: b"q", auto_delete: true, ..Default::default() })
            .consume("q", true)
            .by(1)
            .call(QueueDeclare { queue: b"mine", exclusive: true, ..Default::default() })
            .call(QueueDelete { queue: b"q", ..Default::default() })
            .wait(8),
    ]
}

fn routing() -> Vec<Script> {
    let mut keys = ArrayBuf::default();
    keys.push("a.b");
    let keys = Value::Array(keys.as_array());
    let (queue, exchange, source) = (&b"q"[..], &b"x"[..], &b"amq.topic"[..]);
    let through = |kind, key: &str| {
        let routing_key = key.as_bytes();
        (new().queue("q").with("alternate-exchange", "amq.fanout").exchange("x", kind))
            .with("x-match", "any")
            .with("colour", "red")
            .bind("q", "x", key)
            .call(ExchangeBind { destination: exchange, source, ..Default::default() })
            .with("colour", "red")
            .with("CC", keys)
            .with("BCC", keys)
            .publish("x", "a.b", 2, 1)
            .publish("amq.topic", "", 1, 1)
            .consume("q", true)
            .call(QueueUnbind { queue, exchange, routing_key, ..Default::default() })
            .call(ExchangeUnbind { destination: exchange, source, ..Default::default() })
            .call(ExchangeDelete { exchange, ..Default::default() })
    };
    let kinds = [("direct", "a.b"), ("fanout", ""), ("topic", "#.*.b.#"), ("headers", "")];
    let mut scripts: Vec<_> = kinds.map(|(kind, key)| through(kind, key)).into();
    scripts.push(through("x-consistent-hash", "10"));
    scripts.push(
        (new().queue("q").with("x-delayed-type", "direct").exchange("x", "x-delayed-message"))
            .bind("q", "x", "")
            .number("x-delay", 0x123)
            .publish("x", "", 2, 1)
            .wait(8)
            .restart(Exit::Stop, 1)
            .wait(8)
            .consume("q", true),
    );
    scripts
}

fn dead_lettering() -> Vec<Script> {
    let with_dlx = || {
        (new().queue("d").consume("d", true))
            .with("x-dead-letter-exchange", "")
            .with("x-dead-letter-routing-key", "d")
    };
    let deepest = nested(FIELD_DEPTH_MAX - 1);
    let mut deaths = ArrayBuf::default();
    let death = TableBuf::default().with("queue", "q").with("reason", "expired");
    deaths.push(Value::Table(death.with("count", Value::I64(i64::MAX)).as_table()));
    vec![
        (with_dlx().number("x-message-ttl", 50).queue("q"))
            .properties(Properties { expiration: Some(b"9"), ..plain() })
            .with("x-death", Value::Array(deaths.as_array()))
            .with("deep", Value::Table(deepest.as_table()))
            .publish("", "q", 2, 1)
            .wait(6),
        (with_dlx().number("x-max-length", 2).number("x-max-length-bytes", 20))
            .with("x-overflow", "reject-publish-dlx")
            .queue("q")
            .call(ConfirmSelect::default())
            .publish("", "q", 4, 2),
        (with_dlx().with("x-queue-type", "quorum").number("x-delivery-limit", 1))
            .with("x-dead-letter-strategy", "at-least-once")
            .with("x-overflow", "reject-publish")
            .with("x-delayed-retry-type", "all")
            .number("x-delayed-retry-min", 10)
            .number("x-delayed-retry-max", 20)
            .queue("q")
            .publish("", "q", 1, 1)
            .get("q")
            .reject(1, true)
            .wait(5)
            .get("q")
            .reject(2, true),
        (new().with("x-dead-letter-exchange", "").number("x-max-length", 1).queue("q"))
            .publish("", "q", 3, 1)
            .get("q")
            .reject(1, false),
    ]
}

fn queue_kinds() -> Vec<Script> {
    let stream = || {
        (new().with("x-queue-type", "stream").with("x-max-age", "1s"))
            .number("x-max-length-bytes", 90_000)
            .queue("s")
            .with("x-stream-filter-value", "v")
            .publish("", "s", 9, 90)
            .prefetch(4, false)
    };
    vec![
        (new().number("x-max-priority", 9).with("x-single-active-consumer", Value::Bool(true)))
            .queue("q")
            .publish("", "q", 2, 1)
            .persistent(Properties { priority: Some(7), ..plain() })
            .publish("", "q", 2, 1)
            .number("x-consumer-timeout", 100)
            .consume("q", false)
            .by(1)
            .number("x-priority", 5)
            .consume("q", false)
            .ack(0, true),
        (new().with("x-message-deduplication", Value::Bool(true)).number("x-cache-size", 2))
            .number("x-cache-ttl", 100)
            .queue("q")
            .with("x-deduplication-header", "id")
            .publish("", "q", 2, 1)
            .wait(7),
        stream().with("x-stream-offset", "first").consume("s", false).ack(4, true).wait(11),
        stream().wait(11).with("x-stream-offset", "last").consume("s", false),
        stream().with("x-stream-offset", Value::Timestamp(1)).consume("s", false),
        (stream().number("x-stream-offset", 3).with("x-stream-filter", "v"))
            .with("x-stream-match-unfiltered", Value::Bool(true))
            .consume("s", false),
    ]
}

fn pressure() -> Vec<Script> {
    let backlog = || new().queue("q").persistent(plain()).publish("", "q", 40, 50);
    vec![
        backlog()
            .by(1)
            .action(Action::Stall, 9, &[])
            .consume("q", false)
            .wait(10)
            .restart(Exit::Kill, 3),
        backlog()
            .restart(Exit::Stop, 1)
            .consume("q", false)
            .ack(30, true)
            .wait(10)
            .wait(10)
            .wait(10),
        (backlog().call(ConfirmSelect::default()).action(Action::FillDisk, 1, &[]))
            .publish("", "q", 2, 201)
            .wait(8)
            .action(Action::FillDisk, 0, &[])
            .wait(8),
        new().action(Action::Stall, 0, &[]).publish("", "nowhere", 9, 200),
    ]
}

fn scripts() -> impl Iterator<Item = Script> {
    [handshakes(), basics(), routing(), dead_lettering(), queue_kinds(), pressure()]
        .into_iter()
        .flatten()
}

pub fn seeds() -> Vec<Vec<u8>> {
    scripts().map(|script| script.bytes).collect()
}

#[test]
fn no_seed_is_cut_short_by_a_refusal() {
    for (index, script) in scripts().enumerate() {
        let mut player = crate::connection::Player::new(1 << 20);
        player.play(&script.bytes);
        assert_eq!(player.refusals(), [""; 0], "seed {index}");
    }
}
