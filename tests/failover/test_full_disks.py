"""A disk that fills stops publishers, but never the consumers that make room."""

import contextlib
import itertools
import subprocess

import pika
import pytest
from machines import eventually

from load import connect

QUEUES, DEAD = ["a", "b", "c"], ["dead0", "dead1", "dead2"]


@pytest.fixture(params=[[2], [0, 1, 2]], ids=["one disk", "all disks"])
def small(request, idle):
    for index in request.param:
        idle.data(index).mkdir()
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=120m", "small", idle.data(index)], check=True)
    for index in range(3):
        idle.start(index)
    idle.await_whole()
    yield idle
    for index in request.param:
        subprocess.run(["umount", "--lazy", idle.data(index)], check=True)


def publish_until_blocked(body_bytes):
    """Returns the numbers that were confirmed."""
    channel, confirmed = connect(1, blocked_connection_timeout=2).channel(), set()
    channel.confirm_delivery()
    with contextlib.suppress(pika.exceptions.ConnectionBlockedTimeout):
        for number, queue in enumerate(itertools.cycle(QUEUES)):
            channel.basic_publish("", queue, str(number).ljust(body_bytes))
            confirmed.add(number)
    return confirmed


def consume(queues, wanted, settle):
    # It is not closed after a failure, as a broker that has stalled would never answer.
    connection = connect(0)
    channel, missing = connection.channel(), {(queue, it) for queue in queues for it in wanted(queue)}
    channel.basic_qos(prefetch_count=20)
    for queue in queues:

        def take(_, method, __, body, queue=queue):
            missing.discard((queue, int(body)))
            settle(channel, method.delivery_tag)

        channel.basic_consume(queue, take)
    eventually(lambda: connection.sleep(0.1) or not missing, f"the messages of {queues}")
    connection.close()


def share_of(confirmed):
    return lambda queue: {it for it in confirmed if QUEUES[it % len(QUEUES)] == queue}


def await_room(cluster):
    eventually(lambda: not any(it["disk_free_alarm"] for it in cluster.get(0, "nodes")), "room")
    cluster.await_whole()


@pytest.mark.parametrize("body_bytes", [20_000, 1_000_000])
def test_dead_letters_that_fan_out_move_as_their_queues_are_consumed(small, body_bytes):
    with connect(0) as connection:
        channel = connection.channel()
        for queue, dead in zip(QUEUES, DEAD, strict=True):
            channel.queue_declare(queue, durable=True, arguments={"x-dead-letter-exchange": "amq.fanout"})
            channel.queue_declare(dead, durable=True)
            channel.queue_bind(dead, "amq.fanout")
    confirmed = publish_until_blocked(body_bytes)
    consume(QUEUES, share_of(confirmed), lambda channel, tag: channel.basic_reject(tag, requeue=False))
    consume(DEAD, lambda _: confirmed, lambda channel, tag: channel.basic_ack(tag))
    await_room(small)


def test_consumers_go_on_although_nobody_takes_their_traces(small):
    small.put(0, "vhosts/%2F", {"tracing": True})
    with connect(0) as connection:
        channel = connection.channel()
        for queue in [*QUEUES, "traces"]:
            channel.queue_declare(queue, durable=True)
        channel.queue_bind("traces", "amq.rabbitmq.trace", "#")
    confirmed = publish_until_blocked(100_000)
    consume(QUEUES, share_of(confirmed), lambda channel, tag: channel.basic_ack(tag))
    with connect(0) as connection:
        connection.channel().queue_delete("traces")
    await_room(small)


def test_a_node_is_drained_although_a_disk_is_full(small):
    with connect(0) as connection:
        channel = connection.channel()
        for queue in QUEUES:
            channel.queue_declare(queue, durable=True)
    publish_until_blocked(100_000)
    leader = small.get(0, "queues")[0]["leader"]
    small.request(0, "POST", f"cluster/nodes/{leader}/drain")
    eventually(lambda: {it.get("leader", leader) for it in small.get(0, "queues")}.isdisjoint([leader]), "others")
