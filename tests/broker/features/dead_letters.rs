//! Dead-lettering.

use std::collections::BTreeSet;

use lapin::options::BasicNackOptions;

use super::*;
use crate::harness::{poll, until};

pub(super) fn at_least_once(exchange: &str) -> [(&str, AMQPValue); 5] {
    [
        ("x-queue-type", word("quorum")),
        ("x-overflow", word("reject-publish")),
        ("x-dead-letter-strategy", word("at-least-once")),
        ("x-dead-letter-exchange", word(exchange)),
        ("x-message-ttl", number(0)),
    ]
}

#[test]
fn crash_between_a_queue_and_its_target_loses_nothing() {
    const COUNT: usize = 3000;
    let mut broker = Broker::start();
    let client = broker.client();
    client.declare_with_dead_letters("jobs", []);
    client.publish("", "jobs", persistent(), (0..COUNT).map(|number| number.to_string()));
    let last = client.take(&mut client.consume("jobs", 0), COUNT).pop().unwrap();
    let all = BasicNackOptions { multiple: true, requeue: false };
    wait(client.channel.basic_nack(last.delivery_tag, all)).unwrap();
    until("the first dead letter", || client.count("dead") > Some(0));

    let client = broker.crash();
    let [mut source, mut target] = ["jobs", "dead"].map(|queue| {
        let count = client.count(queue).unwrap();
        BTreeSet::from_iter(client.read(client.consume(queue, 0), count, text))
    });
    source.append(&mut target);
    assert_eq!(source.len(), COUNT);
}

#[test]
fn history_and_blind_copies_outlast_a_crash() {
    let mut broker = Broker::start();
    let client = broker.client();
    client.declare(
        "first",
        [("x-message-ttl", number(0)), ("x-dead-letter-exchange", word("amq.direct"))],
    );
    client.declare("second", [("x-dead-letter-exchange", word("amq.topic"))]);
    client.queue("third");
    client.bind("second", "amq.direct", "blind");
    client.bind("third", "amq.topic", "blind");
    client.publish("", "first", with_headers([("BCC", words(&["blind"]))]), ["x"]);
    client.await_count("second", 1);
    client.sync("second");

    let client = broker.crash();
    client.reject(&client.get("second").unwrap(), false);
    let dead = poll("the dead letter", || client.get("third"));
    assert_eq!(header(&dead, "x-first-death-queue"), Some(word("first")));
    assert_eq!(header(&dead, "x-last-death-queue"), Some(word("second")));
    assert_eq!(header(&dead, "BCC"), None);
}

#[test]
fn at_least_once_waits_through_a_crash_for_its_target() {
    let mut broker = Broker::start();
    let client = broker.client();
    client.declare("jobs", at_least_once("later"));
    client.publish("", "jobs", persistent(), ["a", "b"]);

    let client = broker.crash();
    client.exchange_into_queue("later", "fanout", arguments([]));
    assert_eq!(client.read(client.consume("later", 0), 2, text), ["a", "b"]);
}

#[test]
fn rejected_message_is_not_ready_again_after_a_restart() {
    let mut broker = Broker::start();
    let client = broker.client();
    let [kind, overflow, strategy, exchange, _] = at_least_once("later");
    client.declare("jobs", [kind, overflow, strategy, exchange]);
    client.send("jobs", "dead");
    client.reject(&client.get("jobs").unwrap(), false);
    client.sync("jobs");

    broker.crash();
    broker.stop();
    broker.restart(2);
    let client = broker.client();
    assert_eq!(texts(&client.drain("jobs")), ["sync"]);
    client.exchange_into_queue("later", "fanout", arguments([]));
    let dead = poll("the dead letter", || client.get("later"));
    assert_eq!(text(&dead), "dead");
    assert_eq!(header(&dead, "x-last-death-reason"), Some(word("rejected")));
}

#[test]
fn at_least_once_offers_again_only_to_the_queue_that_refused() {
    let broker = Broker::start();
    let client = broker.client();
    client.exchange_into_queue("roomy", "fanout", arguments([]));
    client.declare("full", [("x-max-length", number(1)), ("x-overflow", word("reject-publish"))]);
    client.bind("full", "roomy", "");
    client.declare("jobs", at_least_once("roomy"));
    client.publish("", "jobs", persistent(), ["a", "b"]);
    client.await_count("full", 1);
    assert_eq!(client.read(client.consume("full", 0), 2, text), ["a", "b"]);
    client.publish("", "jobs", persistent(), ["c"]);
    assert_eq!(client.read(client.consume("roomy", 0), 3, text), ["a", "b", "c"]);
}

#[test]
fn a_queue_that_refused_is_still_owed_its_letter_after_a_restart_and_no_other_is() {
    let mut broker = Broker::start();
    let declare_exchange = |client: &Client| {
        let (kind, options) = (ExchangeKind::Fanout, Default::default());
        wait(client.channel.exchange_declare("x".into(), kind, options, Default::default()))
            .unwrap();
        client.bind("roomy", "x", "");
    };
    let client = broker.client();
    client.queue("roomy");
    client.declare("full", [("x-max-length", number(1)), ("x-overflow", word("reject-publish"))]);
    declare_exchange(&client);
    client.bind("full", "x", "");
    client.declare("jobs", at_least_once("x"));
    client.publish("", "jobs", persistent(), ["a", "b"]);
    client.await_count("roomy", 2);
    drop(client);
    broker.stop();
    broker.restart(2);

    let client = broker.client();
    declare_exchange(&client);
    client.bind("full", "x", "");
    assert_eq!(client.read(client.consume("full", 0), 2, text), ["a", "b"]);
    assert_eq!(client.count("roomy"), Some(2));
}

#[test]
fn a_queue_gets_the_letters_that_it_is_owed_though_a_restart_has_taken_the_way_to_it() {
    for (deduplicates, behind) in
        [(false, &["full"][..]), (true, &["full"]), (true, &["full", "beside"])]
    {
        let mut broker = Broker::start();
        let (client, api) = (broker.client(), broker.api());
        client.exchange_into_queue("front", "fanout", arguments([]));
        client.queue("beside");
        client
            .declare("full", [("x-max-length", number(1)), ("x-overflow", word("reject-publish"))]);
        let settings = serde_json::json!({"x-message-deduplication": deduplicates});
        let exchange =
            serde_json::json!({"type": "fanout", "durable": false, "arguments": settings});
        api.put("exchanges/%2F/gone", exchange);
        api.ok("POST", "bindings/%2F/e/front/e/gone", serde_json::json!({}));
        behind.iter().for_each(|queue| client.bind(queue, "gone", ""));
        client.declare("jobs", at_least_once("front"));
        for id in ["a", "b", "c"] {
            client.publish("", "jobs", with_headers([("x-deduplication-header", word(id))]), [id]);
        }
        client.await_count("front", 3);

        broker.stop();
        broker.restart(2);
        let client = broker.client();
        let mut letters = client.read(client.consume("full", 0), 3, text);
        letters.sort();
        assert_eq!(letters, ["a", "b", "c"]);
        assert_eq!(client.count("front"), Some(3));
    }
}

#[test]
fn backlog_larger_than_memory_is_dead_lettered_in_order() {
    with_little_memory(|client| {
        client.declare_with_dead_letters("jobs", []);
        client.send("jobs", "head");
        client.publish("", "jobs", persistent().with_expiration("0".into()), large(0..BACKLOG));
        assert_eq!(client.count("dead"), Some(0));
        assert_eq!(texts(&client.drain("jobs")), ["head"]);
        client.await_count("dead", BACKLOG);
        assert!(client.read_large("dead", BACKLOG).into_iter().eq(0..BACKLOG));
    });
}

#[test]
fn dead_letters_that_wait_for_a_full_queue_are_not_all_offered_again() {
    const COUNT: usize = 100_000;
    let broker = Broker::start();
    let (client, api) = (broker.client(), broker.api());
    client.declare("full", [("x-max-length", number(1)), ("x-overflow", word("reject-publish"))]);
    client.bind("full", "amq.fanout", "");
    client.declare("jobs", at_least_once("amq.fanout"));
    broker.raw().flood("", "jobs", COUNT);
    let offers = || api.get("queues/%2F/full")["message_stats"]["publish"].as_u64().unwrap_or(0);
    until("the first offer of each", || offers() >= COUNT as u64);
    let (before, began) = (offers(), Instant::now());
    until("more offers", || offers() > before && has_passed(began, 1500));
    assert!(
        offers() - before < 20_000 * (1 + began.elapsed().as_secs()),
        "{} offers",
        offers() - before
    );

    client.delete("full");
    client.queue("roomy");
    client.bind("roomy", "amq.fanout", "");
    client.await_count("roomy", COUNT as u32 - 1);
}

#[test]
fn dead_letters_reach_a_wide_fanout_whole_and_in_order() {
    // More queues than so little memory lets a batch enter in one turn.
    const QUEUES: usize = 4200;
    let broker = Broker::stopped()
        .cores(1)
        .flags(&["--memory-limit", "64MiB", "--max-message-size", "1MiB"])
        .started();
    let (client, mut raw) = (broker.client(), broker.raw().for_bulk());
    raw.queues(QUEUES, Default::default()).unwrap();
    raw.bindings(QUEUES, "amq.fanout", |index| (format!("q{index}"), String::new())).unwrap();
    client.declare(
        "jobs",
        [("x-message-ttl", number(0)), ("x-dead-letter-exchange", word("amq.fanout"))],
    );
    for body in ["a", "b", "c"] {
        client.publish("", "jobs", BasicProperties::default(), [body]);
    }
    for queue in ["q0", "q4095", "q4199"] {
        client.await_count(queue, 3);
        assert_eq!(texts(&client.drain(queue)), ["a", "b", "c"]);
    }
}

#[test]
fn a_dead_letter_reaches_a_direct_reply_address() {
    let broker = Broker::start();
    let (client, mut requester) = (broker.client(), broker.raw());
    let address = requester.reply_address();
    let route =
        [("x-dead-letter-exchange", word("")), ("x-dead-letter-routing-key", word(&address))];
    client.declare("jobs", route);
    client.send("jobs", "no");
    client.reject(&client.get("jobs").unwrap(), false);
    assert_eq!(requester.delivery().body, b"no");
}

#[test]
fn at_least_once_waits_through_a_restart_without_its_policy() {
    let mut broker = Broker::start();
    let client = broker.client();
    let definition = serde_json::json!({
        "dead-letter-exchange": "later",
        "dead-letter-strategy": "at-least-once",
        "overflow": "reject-publish",
        "message-ttl": 0,
    });
    let policy = serde_json::json!({"pattern": "jobs", "definition": definition});
    broker.api().put("policies/%2F/safe", policy.clone());
    client.declare("jobs", [("x-queue-type", word("quorum"))]);
    client.publish("", "jobs", persistent(), ["a", "b"]);
    assert_eq!(broker.api().status("DELETE", "policies/%2F/safe"), 204);

    broker.stop();
    broker.restart(2);
    let client = broker.client();
    assert_eq!(client.count("jobs"), Some(0));
    broker.api().put("policies/%2F/safe", policy);
    client.exchange_into_queue("later", "fanout", arguments([]));
    client.await_count("later", 2);
}

#[test]
fn at_least_once_waits_for_a_route_behind_a_deduplicating_exchange() {
    let broker = Broker::start();
    let (client, deduplication) = (broker.client(), ("x-message-deduplication", true.into()));
    client.try_exchange("once", "direct", arguments([deduplication])).unwrap();
    client.queue("dead");
    client.declare("jobs", at_least_once("once"));
    client.publish("", "jobs", persistent(), ["a"]);
    // A later dead letter that has a route gives the first the time to find none.
    client.declare("other", at_least_once("once"));
    client.bind("dead", "once", "other");
    client.publish("", "other", persistent(), ["b"]);
    client.await_count("dead", 1);
    client.bind("dead", "once", "jobs");
    client.await_count("dead", 2);
}

#[test]
fn deleted_queue_warns_of_the_kept_dead_letters_that_it_drops() {
    let broker = Broker::start();
    let client = broker.client();
    client.declare("jobs", at_least_once("missing"));
    client.publish("", "jobs", persistent(), ["a", "b"]);
    client.await_count("jobs", 0);
    wait(client.channel.queue_delete("jobs".into(), Default::default())).unwrap();
    assert!(broker.logged("'jobs' in vhost '/'\" ends, and drops ").starts_with("2 at-least-once"));
}
