//! Publishing, routing and consuming, with clients and queues on different shards.

use lapin::options::BasicPublishOptions;
use leveret::message::Properties;
use leveret::protocol::amqp091::codec::Method;
use leveret::protocol::amqp091::codec::method::*;

use crate::harness::*;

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
pub fn body_of_many_frames_arrives_whole_after_a_restart() {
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

#[test]
fn each_exchange_type_routes_to_queues_on_every_shard() {
    let broker = Broker::start();
    let (binder, publisher) = (broker.client(), broker.client());
    let queues = ["a", "b", "c"];
    for (queue, pattern) in queues.into_iter().zip(["x.*", "#.y", "z"]) {
        binder.queue(queue);
        binder.bind(queue, "amq.direct", queue);
        binder.bind(queue, "amq.fanout", "");
        binder.bind(queue, "amq.topic", pattern);
        let (options, wanted) = (Default::default(), arguments([(queue, true.into())]));
        let (queue, exchange) = (queue.into(), "amq.headers".into());
        wait(binder.channel.queue_bind(queue, exchange, "".into(), options, wanted)).unwrap();
    }
    publisher.publish("amq.direct", "b", transient(), ["direct"]);
    publisher.publish("amq.fanout", "", persistent(), ["fanout"]);
    publisher.publish("amq.topic", "x.y", transient(), ["topic"]);
    let headers = transient().with_headers(arguments([("c", true.into())]));
    publisher.publish("amq.headers", "", headers, ["headers"]);
    let bodies = queues.map(|queue| binder.drain(queue).iter().map(text).collect::<Vec<_>>());
    assert_eq!(
        bodies.map(|it| it.join(" ")),
        ["fanout topic", "direct fanout topic", "fanout headers"]
    );
}

#[test]
fn unroutable_mandatory_message_is_returned_and_confirmed() {
    let broker = Broker::start();
    let client = broker.client();
    let options = BasicPublishOptions { mandatory: true, ..Default::default() };
    let sent =
        client.channel.basic_publish("".into(), "nowhere".into(), options, b"back", persistent());
    let confirm = wait(wait(sent).unwrap()).unwrap();
    assert!(confirm.is_ack());
    let returned = confirm.take_message().unwrap();
    assert_eq!((returned.reply_code, text(&returned)), (312, "back".into()));
}

#[test]
fn messages_of_a_lost_consumer_return_to_their_places() {
    let broker = Broker::start();
    broker.client().queue("jobs");
    Feed::to(&broker, "jobs", 16).publish(0..100);
    let client = broker.client();
    client.ack(&client.take(&mut client.consume("jobs", 10), 10)[4]);
    client.close();
    let taken = broker.drain_numbered("jobs");
    assert!(taken.iter().map(|it| it.0).eq((0..100).filter(|&number| number != 4)));
    assert!(taken[..9].iter().all(|it| it.1) && !taken[10..].iter().any(|it| it.1));
}

#[test]
pub fn publishers_and_consumers_on_all_shards_lose_and_reorder_nothing() {
    Broker::start().perf("-x 3 -y 3 -t fanout -C 5000 -c 200 -q 100 -f persistent");
}

#[test]
fn what_follows_a_channel_close_is_discarded_and_spares_the_connection() {
    let broker = Broker::start();
    let (client, mut raw) = (broker.client(), broker.raw());
    client.queue("q");
    let mut frames = Vec::new();
    ChannelClose::default().encode(1, &mut frames);
    BasicAck { delivery_tag: 1, multiple: false }.encode(1, &mut frames);
    frames.extend(Raw::publish_frames("", "q", Properties::default(), b"late"));
    ChannelClose::default().encode(1, &mut frames);
    raw.write(&frames);
    for _ in 0..2 {
        assert_eq!(raw.method(), Method::ChannelCloseOk(ChannelCloseOk {}));
    }
    assert_eq!(raw.call(1, ChannelOpen {}), Method::ChannelOpenOk(ChannelOpenOk {}));
    assert_eq!(client.count("q"), Some(0));
}

#[test]
pub fn client_that_shuts_its_side_with_a_full_socket_still_gets_all_its_answers() {
    let broker = Broker::start();
    let publisher = broker.client();
    publisher.queue("q");
    publisher.publish("", "q", transient(), vec![vec![7; 1 << 20]; 12]);
    let mut slow = broker.raw();
    (0..12).for_each(|_| slow.send(1, BasicGet { queue: b"q", no_ack: true }));
    slow.socket().shutdown(std::net::Shutdown::Write).unwrap();
    let mut answers = 0;
    while let Some((kind, ..)) = slow.frame() {
        answers += usize::from(kind == leveret::message::frame::METHOD);
    }
    assert_eq!(answers, 12);
}

#[test]
fn tags_are_free_after_a_delete_that_ends_thousands_of_the_channels_consumers() {
    let broker = Broker::start();
    let (operator, mut client) = (broker.client(), broker.raw());
    for _ in 0..2 {
        operator.queue("q");
        for tag in 0..5000 {
            let tag = tag.to_string();
            let consumer_tag = tag.as_bytes();
            client.send(
                1,
                BasicConsume { queue: b"q", consumer_tag, no_wait: true, ..Default::default() },
            );
        }
        let answer = client.call(1, QueueDelete { queue: b"q", ..Default::default() });
        assert!(matches!(answer, Method::QueueDeleteOk(_)), "{answer:?}");
        // All were sent with that answer, so none comes after the next.
        client.send(1, BasicQos::default());
        let is_cancel = |_: &u32| matches!(client.method(), Method::BasicCancel(_));
        assert_eq!((0..).take_while(is_cancel).count(), 5000);
    }
}
