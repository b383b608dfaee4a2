//! `x-delayed-retry-*`, after RabbitMQ 4.3's quorum queues.

use lapin::options::BasicNackOptions;

use super::*;

fn retrying(kind: &str, when: &str, min_ms: i64, max_ms: i64) -> [(&'static str, AMQPValue); 4] {
    [
        ("x-queue-type", word(kind)),
        ("x-delayed-retry-type", word(when)),
        ("x-delayed-retry-min", number(min_ms)),
        ("x-delayed-retry-max", number(max_ms)),
    ]
}

#[test]
fn each_failure_adds_the_minimum_to_the_wait() {
    let broker = Broker::start();
    let client = broker.client();
    for kind in ["classic", "quorum"] {
        client.declare(kind, retrying(kind, "all", 60, 180));
        client.send(kind, "x");
        let mut consumer = client.consume(kind, 0);
        let mut delivery = client.next(&mut consumer);
        for wait_ms in [60, 120, 180, 180] {
            let rejected = Instant::now();
            client.reject(&delivery, true);
            delivery = client.next(&mut consumer);
            assert!(has_passed(rejected, wait_ms) && delivery.redelivered);
        }
    }
}

#[test]
fn type_says_whether_a_reject_or_a_nack_waits() {
    let broker = Broker::start();
    let client = broker.client();
    for (when, ready) in [
        ("all", &["next"][..]),
        ("failed", &["nacked", "next"]),
        ("returned", &["rejected", "next"]),
        ("disabled", &["rejected", "nacked", "next"]),
    ] {
        client.declare(when, retrying("quorum", when, HOUR_MS, HOUR_MS));
        client.publish("", when, persistent(), ["rejected", "nacked", "next"]);
        let [rejected, nacked] = [(); 2].map(|()| client.get(when).unwrap());
        client.reject(&rejected, true);
        let requeue = BasicNackOptions { multiple: false, requeue: true };
        wait(client.channel.basic_nack(nacked.delivery_tag, requeue)).unwrap();
        assert_eq!(texts(&client.drain(when)), ready, "{when}");
        assert_eq!(client.purge(when) as usize, 3 - ready.len(), "{when}");
    }
}

#[test]
fn lost_consumer_is_a_failure() {
    let broker = Broker::start();
    let (client, lost) = (broker.client(), broker.client());
    client.declare("jobs", retrying("classic", "failed", HOUR_MS, HOUR_MS));
    client.send("jobs", "x");
    lost.get("jobs").unwrap();
    lost.close();
    assert!(client.get("jobs").is_none());
    assert_eq!(client.purge("jobs"), 1);
}

#[test]
fn delivery_limit_ends_the_retries() {
    let broker = Broker::start();
    let client = broker.client();
    let [kind, when, min, max] = retrying("quorum", "all", 10, 10);
    client
        .declare_with_dead_letters("jobs", [kind, when, min, max, ("x-delivery-limit", number(2))]);
    client.send("jobs", "poison");
    let mut consumer = client.consume("jobs", 0);
    (0..3).for_each(|_| client.reject(&client.next(&mut consumer), true));
    let dead = client.next(&mut client.consume("dead", 0));
    assert_eq!(header(&dead, "x-first-death-reason"), Some(word("delivery_limit")));
}

#[test]
fn waiting_message_still_waits_after_a_crash() {
    let mut broker = Broker::start();
    let client = broker.client();
    for (queue, wait_ms) in [("long", HOUR_MS), ("short", 300)] {
        client.declare(queue, retrying("quorum", "all", wait_ms, wait_ms));
        client.send(queue, "waiting");
        client.reject(&client.get(queue).unwrap(), true);
        // A get travels behind the rejection, which a publish might overtake.
        client.get(queue);
        client.sync(queue);
    }

    let client = broker.crash();
    assert_eq!(texts(&client.drain("long")), ["sync"]);
    let both = client.take(&mut client.consume("short", 0), 2);
    let retried = both.iter().find(|it| text(it) == "waiting").unwrap();
    assert_eq!(header(retried, "x-delivery-count"), Some(number(1)));
}

#[test]
fn bounds_that_make_no_sense_are_refused() {
    let broker = Broker::start();
    let [_, without_min, ..] = retrying("quorum", "all", 1, 1);
    for entries in [
        arguments([without_min]),
        arguments(retrying("quorum", "sometimes", 1, 1)),
        arguments(retrying("quorum", "all", 0, 1)),
        arguments(retrying("quorum", "all", 2, 1)),
        arguments(retrying("stream", "all", 1, 1)),
    ] {
        let (client, options) = (broker.client(), QueueDeclareOptions::durable());
        let refusal = wait(client.channel.queue_declare("q".into(), options, entries)).unwrap_err();
        assert!(refusal.to_string().contains("invalid arg 'x-delayed-retry-"), "{refusal}");
    }
}
