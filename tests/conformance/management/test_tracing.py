"""The firehose, which a vhost's `tracing` turns on."""

from kit.api import has

TRACE = "amq.rabbitmq.trace"


def test_a_traced_vhost_has_a_copy_of_each_publish_and_delivery(broker, api):
    vhost = api.vhost()
    api.put(f"vhosts/{vhost}", {"tracing": True})
    api.await_fields(f"vhosts/{vhost}", {"tracing": True})
    ch = broker.channel(vhost=vhost).confirming()
    q = ch.bound("amq.topic", "a.*")
    publishes, deliveries = ch.bound(TRACE, "publish.amq.topic"), ch.bound(TRACE, f"deliver.{q}")
    ch.publish("amq.topic", "a.b", "first", message_id="m", priority=3, headers={"n": 1})
    ch.publish("amq.topic", "nowhere", "second")
    ch.next(q)

    common = {
        "exchange_name": "amq.topic",
        "routing_keys": ["a.b"],
        "properties": {"message_id": "m", "priority": 3, "headers": {"n": 1}},
        "vhost": vhost,
        "user": "guest",
        "channel": ch.channel_number,
    }
    routed, lost, delivered = ch.next(publishes), ch.next(publishes), ch.next(deliveries)
    assert [m.text for m in (routed, lost, delivered)] == ["first", "second", "first"]
    assert (routed.exchange, routed.routing_key) == (TRACE, "publish.amq.topic")
    has(routed.headers, routed_queues=[q], **common)
    has(lost.headers, routed_queues=[], routing_keys=["nowhere"])
    has(delivered.headers, redelivered=0, **common)
    assert " -> " in routed.headers["connection"] and "@" in routed.headers["node"]


def test_reading_traces_makes_no_traces(broker, api):
    vhost = api.vhost()
    api.put(f"vhosts/{vhost}", {"tracing": True})
    ch = broker.channel(vhost=vhost).confirming()
    inbox = ch.subscribe(ch.bound(TRACE, "#"), auto_ack=True)
    ch.publish("amq.direct", "k")
    inbox.exactly(1)
