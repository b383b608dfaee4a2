//! How much can be defined, and how much work routing one message may be.

use leveret::base::limits::*;
use leveret::message::{ArrayBuf, Properties, TableBuf, Value};
use leveret::protocol::amqp091::codec::method::*;
use serde_json::json;

use super::refused;
use crate::harness::*;

/// Runs `define` until it is refused, which must take at least `least` definitions.
fn fill(broker: Broker, least: usize, define: impl Fn(&mut Raw) -> Result<(), (usize, Refusal)>) {
    broker.withstands(|broker| {
        let mut owner = broker.raw();
        owner.queue("q", &TableBuf::default());
        let spare = TableBuf::default().with("note", Value::Bytes(&[0; 100 * KIB]));
        (0..8).for_each(|index| owner.queue(&format!("spare{index}"), &spare));
        let mut raw = broker.raw().for_bulk();
        let (granted, refusal) = define(&mut raw).unwrap_err();
        print!("[{granted} granted] ");
        refused(Err(refusal), 406, "that memory-limit gives them");
        assert!(granted >= least);
        // What exists can be declared again, and deleting makes room.
        owner.queue("q", &TableBuf::default());
        for index in 0..8 {
            owner.must(QueueDelete {
                queue: format!("spare{index}").as_bytes(),
                ..Default::default()
            });
        }
        until("room", || broker.raw().attempt(QueueDeclare::default()).is_ok());
    });
}

#[test]
fn large_arguments_count_against_the_room_for_definitions() {
    let large = TableBuf::default().with("note", Value::Bytes(&[0; 100 * KIB]));
    let model = QueueDeclare { arguments: large.as_table(), ..Default::default() };
    fill(capped(), 180, |raw| raw.queues(10_000, model));
}

#[test]
#[ignore = "scripts/endurance limits"]
fn memory_limit_bounds_queues() {
    fill(capped(), 40_000, |raw| raw.queues(1 << 20, QueueDeclare::default()));
}

#[test]
#[ignore = "scripts/endurance limits"]
fn memory_limit_bounds_exchanges() {
    fill(capped(), 56_000, |raw| exchanges(raw, 1 << 20, "topic"));
}

#[test]
#[ignore = "scripts/endurance limits"]
fn memory_limit_bounds_bindings() {
    let keyed = |key: String| {
        move |raw: &mut Raw| {
            raw.bindings(1 << 20, "amq.topic", |it| ("q".into(), format!("{it}{key}")))
        }
    };
    fill(capped(), 105_000, keyed(".created".into()));
    fill(capped(), 3400, keyed(".#".repeat(120)));
    let mut terms = TableBuf::default().with("x-match", "any");
    (0..5000).for_each(|term| terms.push(term.to_string(), Value::Bool(true)));
    fill(capped(), 25, |raw| {
        let (exchange, arguments) = (&b"amq.headers"[..], terms.as_table());
        raw.bulk(1000, |index, channel| {
            let key = index.to_string();
            let routing_key = key.as_bytes();
            encoded(
                channel,
                QueueBind { queue: b"q", exchange, routing_key, arguments, no_wait: false },
            )
        })
    });
}

/// Declares `x0`, `x1` and so on.
fn exchanges(raw: &mut Raw, count: usize, kind: &str) -> Result<(), (usize, Refusal)> {
    raw.bulk(count, |index, channel| {
        let (name, kind) = (format!("x{index}"), kind.as_bytes());
        encoded(channel, ExchangeDeclare { exchange: name.as_bytes(), kind, ..Default::default() })
    })
}

/// A ring of exchanges, of which the last also leads to `q`.
fn ring(broker: &Broker, count: usize) -> Raw {
    let mut raw = broker.raw().for_bulk();
    exchanges(&mut raw, count, "direct").unwrap();
    let link = |index: usize, channel| {
        let ends = [index, (index + 1) % count].map(|it| format!("x{it}"));
        let [source, destination] = ends.each_ref().map(|it| it.as_bytes());
        encoded(channel, ExchangeBind { source, destination, ..Default::default() })
    };
    raw.bulk(count, link).unwrap();
    raw.queue("q", &TableBuf::default());
    raw.bind("q", &format!("x{}", count - 1), "");
    raw
}

#[test]
fn exchanges_passed_times_keys_is_bounded() {
    capped().withstands(|broker| {
        let mut raw = ring(broker, 256);
        let mut publish = |keys: usize| {
            let mut copies = ArrayBuf::default();
            (1..keys).for_each(|_| copies.push("other"));
            let headers = TableBuf::default().with("CC", Value::Array(copies.as_array()));
            let properties = Properties { headers: Some(headers.as_table()), ..Default::default() };
            raw.publish("x0", "", properties, b"");
            raw.attempt(BasicQos::default())
        };
        let keys_max = ROUTE_STEPS_MAX / 16 / 256;
        publish(keys_max - 4).unwrap();
        refused(publish(keys_max - 3), 406, "too many exchanges and bindings");
        assert_eq!(broker.raw().ready("q"), 1);
    });
}

/// Publishes a message with too many keys for the ring to the exchange `in`, which `entrance` declares.
fn waits_for_a_shorter_route(entrance: impl Fn(&mut Raw), holder: &str) {
    let broker = capped().started();
    let mut raw = ring(&broker, 256);
    entrance(&mut raw);
    let mut copies = ArrayBuf::default();
    (1..ROUTING_KEYS_MAX).for_each(|_| copies.push("other"));
    let headers = TableBuf::default()
        .with("CC", Value::Array(copies.as_array()))
        .with("x-delay", Value::I32(1));
    raw.publish(
        "in",
        "",
        Properties { headers: Some(headers.as_table()), ..Default::default() },
        b"",
    );
    until("the warning", || broker.log().contains("cannot send messages on"));
    assert!(broker.log().contains(&format!("{holder:?} in vhost")));
    raw.bind("q", "x0", "");
    raw.must(ExchangeUnbind { source: b"x0", destination: b"x1", ..Default::default() });
    until("the message", || raw.ready("q") == 1);
}

#[test]
fn dead_letter_or_delayed_message_waits_while_its_route_is_too_long() {
    let declare = |raw: &mut Raw, name: &str, kind: &str, arguments: TableBuf| {
        let (exchange, kind, arguments) = (name.as_bytes(), kind.as_bytes(), arguments.as_table());
        raw.must(ExchangeDeclare { exchange, kind, arguments, ..Default::default() });
        raw.must(ExchangeBind { source: exchange, destination: b"x0", ..Default::default() });
    };
    let dying = |raw: &mut Raw, exchange: &str| {
        let expiring = TableBuf::default().with("x-message-ttl", Value::I32(0));
        raw.queue("dying", &expiring.with("x-dead-letter-exchange", exchange));
        raw.exchange("in", "fanout");
        raw.bind("dying", "in", "");
    };
    waits_for_a_shorter_route(|raw| dying(raw, "x0"), "dying");
    let delayed = || TableBuf::default().with("x-delayed-type", "fanout");
    waits_for_a_shorter_route(|raw| declare(raw, "in", "x-delayed-message", delayed()), "in");
    let deduplicated = |raw: &mut Raw| {
        let arguments = TableBuf::default().with("x-message-deduplication", Value::Bool(true));
        declare(raw, "once", "fanout", arguments);
        dying(raw, "once");
    };
    waits_for_a_shorter_route(deduplicated, "once");
}

/// Publishes messages that each differ from the one before, so that each is routed.
fn publish_unlike(raw: &mut Raw, exchange: &str, key: &str, count: usize) {
    let two = [0, 1].map(|priority| {
        let properties = Properties { priority: Some(priority), ..Default::default() };
        Raw::publish_frames(exchange, key, properties, b"")
    });
    raw.write(&two.concat().repeat(count / 2));
}

#[test]
#[ignore = "scripts/endurance limits"]
fn way_through_exchanges_is_only_so_long() {
    let depth_max = ROUTE_STEPS_MAX / 66;
    capped().withstands(|broker| {
        let mut raw = ring(broker, depth_max - 1);
        broker.end_phase("defining");
        publish_unlike(&mut raw, "x0", "", 100);
        assert_eq!(raw.ready("q"), 100);
        for name in ["more", "and more", "and yet more"] {
            raw.exchange(name, "direct");
            raw.must(ExchangeBind {
                source: b"x0",
                destination: name.as_bytes(),
                ..Default::default()
            });
        }
        publish_unlike(&mut raw, "x0", "", 2);
        refused(raw.outcome(), 406, "too many exchanges and bindings");
    });
}

#[test]
fn sixty_hashes_in_a_pattern_take_no_long_search() {
    capped().withstands(|broker| {
        let mut raw = broker.raw();
        raw.queue("q", &TableBuf::default());
        raw.bind("q", "amq.topic", &("#.a.".repeat(60) + "z"));
        raw.bind("q", "amq.topic", &("#.".repeat(60) + "z"));
        let words = "a.".repeat(126);
        publish_unlike(&mut raw, "amq.topic", &format!("{words}y"), 200);
        publish_unlike(&mut raw, "amq.topic", &format!("{words}z"), 200);
        assert_eq!(raw.ready("q"), 200);
    });
}

#[test]
fn patterns_that_all_match_for_long_are_bounded_together() {
    capped().withstands(|broker| {
        let mut raw = broker.raw().for_bulk();
        raw.queue("q", &TableBuf::default());
        let pattern = |index: usize| {
            let head = (0..10).map(|bit| if index >> bit & 1 == 0 { "a." } else { "*." });
            ("q".into(), head.collect::<String>() + &"#.".repeat(60) + "z")
        };
        let key = "a.".repeat(126) + "z";
        raw.bindings(32, "amq.topic", pattern).unwrap();
        publish_unlike(&mut raw, "amq.topic", &key, 10);
        assert_eq!(raw.ready("q"), 10);
        raw.bindings(1024, "amq.topic", pattern).unwrap();
        publish_unlike(&mut raw, "amq.topic", &key, 2);
        refused(raw.outcome(), 406, "too many exchanges and bindings");
    });
}

#[test]
#[ignore = "scripts/endurance limits"]
fn unlike_messages_to_a_wide_fanout_wait_for_their_turns() {
    capped().withstands(|broker| {
        let mut raw = broker.raw().for_bulk();
        let short = TableBuf::default().with("x-max-length", Value::I64(1));
        raw.queues(10_000, QueueDeclare { arguments: short.as_table(), ..Default::default() })
            .unwrap();
        raw.bindings(10_000, "amq.fanout", |index| (format!("q{index}"), String::new())).unwrap();
        broker.end_phase("defining");
        publish_unlike(&mut raw, "amq.fanout", "", 2000);
        assert_eq!(raw.ready("q9999"), 1);
    });
}

#[test]
fn regular_expression_is_bounded_in_length_and_in_backtracking() {
    capped().withstands(|broker| {
        let api = broker.api();
        let permit = |configure: &str| {
            let rights = json!({"configure": configure, "write": ".*", "read": ".*"});
            api.send("PUT", "permissions/%2F/guest", rights.to_string().as_bytes()).0
        };
        assert_eq!(permit(&"a".repeat(PATTERN_MAX_BYTES)), 204);
        assert_eq!(permit(&"a".repeat(PATTERN_MAX_BYTES + 1)), 400);
        assert_eq!(permit(r"((\w{1000}){1000}){1000}"), 400);
        assert_eq!(permit(r"^((a|aa)(?!x))+b|c$"), 204);
        let declare = |length: usize| {
            let name = "a".repeat(length) + "c";
            broker.raw().attempt(QueueDeclare { queue: name.as_bytes(), ..Default::default() })
        };
        declare(8).unwrap();
        refused(declare(100), 403, "configure access");
    });
}
