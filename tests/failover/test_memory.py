"""Loads in which each group or consumer gets a copy of its own. The fixture checks every node's peak."""

import socket

import pytest
from machines import eventually

from load import connect


def fan_out(cluster, queue_count, message_count, body_bytes):
    for index in range(3):
        cluster.start(index)
    cluster.await_whole()
    queues = [f"q{it}" for it in range(queue_count)]
    with connect(0) as connection:
        channel = connection.channel()
        for queue in queues:
            channel.queue_declare(queue, durable=True)
            channel.queue_bind(queue, "amq.fanout")
        channel.confirm_delivery()
        for number in range(message_count):
            channel.basic_publish("amq.fanout", "", str(number).ljust(body_bytes))
    return queues


def expect_all(queues, message_count):
    with connect(0) as connection:
        channel, got = connection.channel(), {queue: [] for queue in queues}
        for queue in queues:
            channel.basic_consume(queue, lambda *it, queue=queue: got[queue].append(int(it[3])), auto_ack=True)
        eventually(lambda: connection.sleep(0.1) or min(map(len, got.values())) >= message_count, "all messages")
    assert all(it == list(range(message_count)) for it in got.values())


def test_the_largest_messages_fan_out_to_all_groups(idle):
    idle.cores, idle.memory_mebibytes = 6, 256
    expect_all(fan_out(idle, 18, 4, 4_000_000), 4)


@pytest.mark.parametrize(("message_count", "body_bytes"), [(3, 2_000_000), (40, 100_000)])
def test_consumers_of_other_nodes_queues_stop_reading(idle, message_count, body_bytes):
    idle.memory_mebibytes = 128
    queues = fan_out(idle, 100, message_count, body_bytes)
    connections = [connect(0) for _ in queues]
    for queue, channel in zip(queues, [it.channel() for it in connections], strict=True):
        channel.connection._impl._transport._sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        # Nothing is read after this, not even the reply.
        channel._impl.basic_consume(queue, print)
        channel.connection._flush_output()
    eventually(lambda: idle.get(0, "overview")["object_totals"]["consumers"] == len(queues), "the consumers")
    connect(1).sleep(3)
    for connection in connections:
        connection._impl._transport._sock.close()
    eventually(lambda: idle.get(0, "overview")["object_totals"]["consumers"] == 0, "their end")
    expect_all(queues, message_count)
