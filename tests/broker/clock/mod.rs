//! A broker whose machine has the wrong time of day at one start, and the right one at another.

use std::process::Command;
use std::time::SystemTime;

use lapin::options::{ExchangeDeclareOptions, QueueDeclareOptions};
use lapin::types::AMQPValue;

use crate::harness::*;

const HOUR_MS: i64 = 3_600_000;

/// From the next start.
fn shift_clock(broker: &mut Broker, seconds: i64) {
    let library = broker.path(&format!("shifted{seconds}.so"));
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/broker/clock/shifted.rs");
    let mut rustc = Command::new("rustc");
    rustc.args(["--edition=2024", "--crate-type=cdylib", source, "-o"]).arg(&library);
    let built = run(rustc.env("SHIFT_SECONDS", seconds.to_string()));
    assert!(built.status.success(), "{built:?}");
    broker.environment = vec![("LD_PRELOAD".into(), library.display().to_string())];
}

#[test]
fn a_step_of_the_clock_neither_expires_a_message_nor_ends_its_delay() {
    let mut broker = Broker::stopped();
    shift_clock(&mut broker, -7200);
    broker.restart(2);
    let client = broker.client();
    ["jobs", "later"].iter().for_each(|name| client.queue(name));
    let (kind, durable) = (lapin::ExchangeKind::Custom("x-delayed-message".into()), true);
    let entries = arguments([("x-delayed-type", AMQPValue::LongString("fanout".into()))]);
    let options = ExchangeDeclareOptions { durable, ..Default::default() };
    wait(client.channel.exchange_declare("late".into(), kind, options, entries)).unwrap();
    client.bind("later", "late", "");
    let delayed = |ms: i64| persistent().with_headers(arguments([("x-delay", ms.into())]));
    client.publish("late", "", delayed(HOUR_MS), ["in an hour"]);
    client.publish("", "jobs", persistent().with_expiration(HOUR_MS.to_string().into()), ["kept"]);

    broker.kill();
    shift_clock(&mut broker, 7200);
    broker.restart(1);
    let client = broker.client();
    assert_eq!(client.count("jobs"), Some(1));
    client.publish("late", "", delayed(20), ["soon"]);
    assert_eq!(text(&poll("a delayed message", || client.get("later"))), "soon");
}

#[test]
fn a_stream_finds_a_message_by_the_time_of_day_at_which_it_came() {
    let mut broker = Broker::stopped();
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs();
    for (hours, body) in [(-4, "early"), (0, "middle"), (4, "late")] {
        shift_clock(&mut broker, hours * 3600);
        broker.restart(1);
        let client = broker.client();
        let kind = arguments([("x-queue-type", AMQPValue::LongString("stream".into()))]);
        client.queue_with("log", QueueDeclareOptions::durable(), kind);
        client.send("log", body);
        broker.stop();
    }
    shift_clock(&mut broker, -8 * 3600);
    broker.restart(2);
    for (since, first) in [(now - 6 * 3600, "early"), (now - 7200, "middle"), (now + 7200, "late")]
    {
        let (client, from) = (broker.client(), [("x-stream-offset", AMQPValue::Timestamp(since))]);
        wait(client.channel.basic_qos(10, Default::default())).unwrap();
        let reader = client.channel.basic_consume(
            "log".into(),
            "".into(),
            Default::default(),
            arguments(from),
        );
        assert_eq!(text(&client.take(&mut wait(reader).unwrap(), 1)[0]), first);
    }
}
