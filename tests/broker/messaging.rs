//! Publishing, routing and consuming, with clients and queues on different shards.

use crate::harness::{Broker, text};

#[test]
fn confirmed_message_reaches_a_consumer_on_every_shard() {
    let broker = Broker::start();
    let publisher = broker.client();
    publisher.queue("jobs");
    for round in 0..broker.cores {
        publisher.send("jobs", round.to_string());
        let client = broker.client();
        let delivery = client.take(&mut client.consume("jobs", 0), 1).remove(0);
        assert_eq!(text(&delivery), round.to_string());
        client.ack(&delivery);
        client.close();
    }
    assert_eq!(publisher.count("jobs"), Some(0));
    assert_eq!(publisher.count("no such queue"), None);
}

#[test]
fn body_of_many_frames_arrives_whole_after_a_restart() {
    let mut broker = Broker::start();
    let body: Vec<u8> = (0..1_000_000_u32).map(|index| (index % 251) as u8).collect();
    let publisher = broker.client();
    publisher.queue("large");
    publisher.send("large", &body);
    broker.stop();
    broker.restart(2);
    let mut consumer = broker.raw();
    consumer.consume("large", true);
    assert!(consumer.delivery().body == body);
}
