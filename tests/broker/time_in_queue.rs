//! The age of a queue's oldest message, and the histogram of its deliveries.
//!
//! An age is checked against the test's own clock, read before and after, so no machine is too slow.

use std::ops::Range;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::harness::{Broker, Feed, leveret, persistent, poll, run, transient, until};

/// Clocks show whole milliseconds, and each start of the broker reads the time of day anew.
const ROUNDING: Duration = Duration::from_millis(20);

/// When `act` began and ended. What comes next is clearly later.
fn timed(act: impl FnOnce()) -> Range<Instant> {
    let began = Instant::now();
    act();
    let span = began..Instant::now();
    std::thread::sleep(Duration::from_millis(300));
    span
}

fn age(broker: &Broker) -> Duration {
    Duration::from_millis(
        broker.api().get("queues/%2F/q")["oldest_message_age_ms"].as_u64().unwrap(),
    )
}

/// While the disk is slow to say, an age may be too low, but it is never too high.
#[track_caller]
fn expect_oldest(broker: &Broker, came: &Range<Instant>) {
    let age = poll("the age to be known", || {
        let least = came.end.elapsed();
        Some(age(broker)).filter(|&age| age + ROUNDING >= least)
    });
    assert!(age <= came.start.elapsed() + ROUNDING, "{age:?}");
}

#[test]
fn the_oldest_message_is_the_first_of_any_lane_until_it_is_acknowledged() {
    let broker = Broker::start();
    let client = broker.client();
    client.queue("q");
    assert_eq!(age(&broker), Duration::ZERO);
    let first = timed(|| client.publish("", "q", transient(), ["first"]));
    let second = timed(|| client.publish("", "q", persistent(), ["second"]));
    let held = client.get("q").unwrap();
    expect_oldest(&broker, &first);
    client.ack(&held);
    let held = client.get("q").unwrap();
    expect_oldest(&broker, &second);
    client.ack(&held);
    until("the queue to have no age", || age(&broker).is_zero());
}

#[test]
fn a_spilled_or_recovered_backlog_has_the_age_of_its_very_first_message() {
    let mut broker = Broker::stopped().cores(1).flags(&["--memory-limit", "256MiB"]).started();
    let client = broker.client();
    client.queue("q");
    let [first, second] = ["first", "second"].map(|body| timed(|| client.send("q", body)));
    Feed::to(&broker, "q", 16 << 10).publish(0..3000);
    until("a spill", || !broker.files(".segment").is_empty());
    expect_oldest(&broker, &first);
    client.ack(&client.get("q").unwrap());
    client.close();
    broker.stop();
    broker.restart(2);
    expect_oldest(&broker, &second);
}

#[test]
fn each_delivery_is_counted_with_its_wait() {
    let broker = Broker::start();
    let (api, client) = (broker.api(), broker.client());
    client.queue("q");
    client.queue("idle");
    let came = timed(|| client.publish("", "q", persistent(), ["1", "2", "3", "4"]));
    assert_eq!(api.get("queues/%2F/q")["time_in_queue"]["count"], 0);
    client.get("q").unwrap();
    client.take(&mut client.consume("q", 2), 2);
    let waits = &api.get("queues/%2F/q")["time_in_queue"];
    let mean = Duration::from_millis(waits["sum_ms"].as_u64().unwrap() / 3);
    assert!((Duration::from_millis(299)..came.start.elapsed() + ROUNDING).contains(&mean));
    let buckets = waits["buckets"].as_array().unwrap().iter();
    let slow = buckets.filter(|it| it["le_ms"].as_u64().is_none_or(|ms| ms > 250));
    assert_eq!(slow.map(|it| it["count"].as_u64().unwrap()).sum::<u64>(), 3);
    assert_eq!(waits["count"], 3);

    let scrape = |path| broker.anonymous("metrics").send("GET", path, b"").1;
    let value = |text: &str, series: &str| {
        let prefix = format!("leveret_queue_{series} ");
        text.lines().find_map(|line| line.strip_prefix(&prefix)?.parse::<f64>().ok())
    };
    let each = scrape("/metrics/per-object");
    assert_eq!(value(&each, r#"time_in_queue_seconds_count{vhost="/",queue="q"}"#), Some(3.0));
    assert_eq!(value(&each, r#"time_in_queue_seconds_count{vhost="/",queue="idle"}"#), None);
    assert!(value(&each, r#"oldest_message_age_seconds{vhost="/",queue="q"}"#) >= Some(0.299));
    assert!(value(&scrape("/metrics"), "oldest_message_age_seconds") >= Some(0.299));

    let url = format!("http://{}", api.address);
    let shown = run(leveret().args(["queues", "show", "q", "--url", &url])).output;
    assert!(shown.contains("3 delivered; mean ") && shown.contains(" ##########"), "{shown}");
    client.delete("q");
    let all = scrape("/metrics");
    assert_eq!(value(&all, "time_in_queue_seconds_count"), Some(3.0), "{all}");
}

#[test]
fn a_node_shows_the_load_of_each_core() {
    let broker = Broker::stopped().cores(2).started();
    let (api, client) = (broker.api(), broker.client());
    client.queue("q");
    let cores = poll("a core to have been busy", || {
        client.publish("", "q", transient(), ["body"; 50]);
        let cores = api.get("nodes")[0]["cores"].as_array().unwrap().clone();
        cores.iter().any(|it| it["busy"].as_f64() > Some(0.0)).then_some(cores)
    });
    let sum = |field| cores.iter().map(|it| it[field].as_u64().unwrap()).sum::<u64>();
    assert_eq!(cores.iter().map(|it| it["core"].clone()).collect::<Value>(), json!([0, 1]));
    assert!(cores.iter().all(|it| it["busy"].as_f64() <= Some(1.0)));
    assert!(sum("connections") == 1 && sum("memory_bytes") > 0);
}
