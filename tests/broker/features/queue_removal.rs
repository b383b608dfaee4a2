//! What becomes of a queue's dead letters when it is deleted or purged.

use lapin::options::{BasicNackOptions, QueueDeleteOptions};
use leveret::protocol::amqp091::codec::method::{BasicAck, ChannelClose};

use super::dead_letters::at_least_once;
use super::*;
use crate::harness::{encoded, until};

/// Their 5 MB are more than a queue forwards in a turn.
const COUNT: u32 = 5000;

/// Fills "jobs", and rejects all that it has. Returns the consumer's tag.
fn reject_all(worker: &Client) -> String {
    worker.publish("", "jobs", persistent(), (0..COUNT).map(|_| [0; 1024]));
    let mut consumer = worker.consume("jobs", 0);
    let last = worker.take(&mut consumer, COUNT as usize).pop().unwrap();
    let all = BasicNackOptions { multiple: true, requeue: false };
    wait(worker.channel.basic_nack(last.delivery_tag, all)).unwrap();
    let tag = consumer.tag().to_string();
    // Dropping it would cancel it.
    std::mem::forget(consumer);
    tag
}

fn to_dead() -> FieldTable {
    arguments([("x-dead-letter-exchange", word("")), ("x-dead-letter-routing-key", word("dead"))])
}

#[test]
fn dead_letters_have_arrived_once_their_queue_is_gone() {
    let broker = Broker::start();
    let watcher = broker.client();
    watcher.queue("dead");
    for ending in ["delete", "at-least-once", "auto-delete", "exclusive", "expires"] {
        let (worker, mut entries) = (broker.client(), to_dead());
        let [kind, overflow, strategy, ..] = at_least_once("");
        let more = match ending {
            "at-least-once" => vec![kind, overflow, strategy],

            _ => vec![],
        };
        more.into_iter().for_each(|(name, value)| _ = entries.insert(name.into(), value));
        let (auto_delete, exclusive) = (ending == "auto-delete", ending == "exclusive");
        let options =
            QueueDeclareOptions { auto_delete, exclusive, ..QueueDeclareOptions::durable() };
        worker.queue_with("jobs", options, entries);
        let tag = reject_all(&worker);
        if ending == "expires" {
            broker.api().put(
                "policies/%2F/brief",
                json!({"pattern": "^jobs$", "definition": {"expires": 1}}),
            );
            wait(worker.channel.basic_cancel(tag.into(), Default::default())).unwrap();
            until("its end", || broker.api().status("GET", "queues/%2F/jobs") == 404);
        } else if !auto_delete && !exclusive {
            let if_empty = QueueDeleteOptions { if_empty: true, ..Default::default() };
            wait(worker.channel.queue_delete("jobs".into(), if_empty)).unwrap();
        }
        worker.close();
        assert_eq!((watcher.count("jobs"), watcher.purge("dead")), (None, COUNT), "{ending}");
    }
}

#[test]
fn a_purge_or_delete_takes_nothing_that_was_due_to_be_dead_lettered() {
    with_little_memory(|client| {
        for is_purge in [true, false] {
            client.declare_with_dead_letters("jobs", []);
            client.send("jobs", "head");
            client.publish("", "jobs", persistent().with_expiration("0".into()), large(0..BACKLOG));
            client.ack(&client.get("jobs").unwrap());
            if is_purge {
                client.purge("jobs")
            } else {
                client.delete("jobs")
            };
            client.await_count("dead", BACKLOG);
            client.purge("dead");
        }
    });
}

#[test]
fn dead_letters_that_nobody_takes_keep_their_queue_from_expiring_and_from_counting_as_empty() {
    let broker = Broker::start();
    let (client, api) = (broker.client(), broker.api());
    client.declare("jobs", at_least_once("later"));
    client.send("jobs", "stuck");
    assert_eq!(api.status("DELETE", "queues/%2F/jobs?if-empty=true"), 400);
    api.put("policies/%2F/brief", json!({"pattern": "^jobs$", "definition": {"expires": 1}}));
    let set = Instant::now();
    until("it to be unused", || has_passed(set, 50));
    client.exchange_into_queue("later", "fanout", arguments([]));
    client.await_count("later", 1);
    until("its end", || api.status("GET", "queues/%2F/jobs") == 404);
}

#[test]
fn a_stop_sends_on_the_dead_letters_of_a_transient_queue() {
    let mut broker = Broker::stopped().cores(1).started();
    let worker = broker.client();
    worker.queue("dead");
    worker.queue_with("jobs", Default::default(), to_dead());
    reject_all(&worker);
    wait(worker.channel.basic_qos(0, Default::default())).unwrap();
    broker.stop();
    broker.restart(2);
    assert_eq!(broker.client().count("dead"), Some(COUNT));
}

#[test]
fn dead_letters_outlast_the_policy_that_named_their_exchange() {
    let broker = Broker::start();
    let (worker, api) = (broker.client(), broker.api());
    let definition = json!({"dead-letter-exchange": "", "dead-letter-routing-key": "dead"});
    api.put("policies/%2F/mortal", json!({"pattern": "^jobs$", "definition": definition}));
    ["jobs", "dead"].iter().for_each(|name| worker.queue(name));
    reject_all(&worker);
    worker.sync("jobs");
    assert_eq!(api.status("DELETE", "policies/%2F/mortal"), 204);
    worker.await_count("dead", COUNT);
}

#[test]
fn a_purge_of_a_queue_in_many_pieces_counts_and_removes_all() {
    const PIECES: u64 = 20_000;
    let mut broker = Broker::start();
    let (client, mut raw) = (broker.client(), broker.raw());
    client.declare("jobs", [("x-queue-type", word("quorum"))]);
    raw.flood("", "jobs", 2 * PIECES as usize);
    raw.consume("jobs", false);
    (0..2 * PIECES).for_each(|_| _ = raw.delivery());
    let ack = |n| encoded(1, BasicAck { delivery_tag: 2 * n, multiple: false });
    raw.write(&(1..=PIECES).flat_map(ack).collect::<Vec<_>>());
    raw.must(ChannelClose::default());
    assert_eq!(u64::from(client.purge("jobs")), PIECES);
    assert_eq!(broker.crash().count("jobs"), Some(0));
}
