"""What operators and their tools do to a cluster, and the manual's steps after a bad loss."""

import json
import shutil
import signal
import subprocess

import pika
import pytest
from machines import LEVERET, PASSWORD, USER, eventually, host

from load import Load, connect


@pytest.mark.parametrize("name", ["n2", "n3"])
def test_a_copy_of_a_running_nodes_folder_harms_nobody(cluster, name):
    cluster.end(2, signal.SIGTERM)
    shutil.copytree(cluster.data(2), cluster.data(3), ignore=shutil.ignore_patterns("*.sock*"))
    cluster.start(2)
    cluster.await_whole()
    load = Load()
    cluster.start(3, listed=range(2), name=name)
    eventually(lambda: "copy of the folder of a node that is running" in cluster.log(0), "the warning")
    load.await_progress()
    cluster.end(3)
    load.finish(range(3))


def test_a_node_that_is_about_to_rejoin_stops_at_sigterm(cluster):
    # The node waits a moment for this client, which never answers its close.
    connection = connect(2)
    cluster.end(0)
    cluster.end(1)
    eventually(lambda: "starts again" in cluster.log(2), "the node to give up")
    cluster.end(2, signal.SIGTERM)
    with pytest.raises(pika.exceptions.AMQPConnectionError):
        connection.sleep(1)


def queues(cluster, node):
    return {it["name"]: it for it in cluster.get(node, "queues")}


def number(name):
    return int(name.removeprefix("rabbit@n"))


def test_an_auto_delete_queue_ends_when_its_last_consumer_dies_with_its_leader(cluster):
    channel = connect(0).channel()
    for queue in ["consumed", "unused"]:
        channel.queue_declare(queue, durable=True, auto_delete=True)
    leader = number(queues(cluster, 0)["consumed"]["leader"])
    consumer = connect(leader).channel()
    consumer.basic_consume("consumed", print)
    # Its answer shows that the other copies know of the consumer.
    consumer.queue_declare("consumed", passive=True)
    cluster.end(leader)
    eventually(lambda: list(queues(cluster, (leader + 1) % 3)) == ["unused"], "the queue to end")


def test_a_queue_that_has_lost_two_of_three_disks_gets_its_messages_back(idle):
    for index in range(5):
        idle.start(index, listed=range(5))
    idle.await_whole()
    with connect(0) as connection:
        channel = connection.channel()
        channel.queue_declare("q", durable=True)
        channel.confirm_delivery()
        for body in range(100):
            channel.basic_publish("", "q", str(body))
    survivor, *lost = map(number, queues(idle, 0)["q"]["members"])
    for index in lost:
        idle.end(index)
        idle.wipe(index)
    for index in lost:
        idle.start(index, listed=range(5))
    eventually(lambda: all(idle.serves(it) for it in range(5)), "the empty nodes to serve")

    idle.end(survivor, signal.SIGTERM)
    shutil.copytree(idle.data(survivor), idle.data(5))
    idle.start(survivor, listed=range(5))
    subprocess.run([LEVERET, "leave-cluster", "--yes", "--data-dir", idle.data(5)], check=True)
    idle.start(5, listed=())
    eventually(lambda: idle.serves(5) and idle.serves(survivor), "both to serve")
    with connect(survivor) as connection:
        channel = connection.channel()
        channel.queue_delete("q")
        channel.queue_declare("q", durable=True)
    source, target = (f"amqp://{USER}:{PASSWORD}@{host(it)}" for it in [5, survivor])
    definitions = json.dumps(idle.get(5, "definitions")).encode()
    subprocess.run([LEVERET, "move", "-", "--from", source, "--to", target], input=definitions, check=True)
    idle.end(5, signal.SIGTERM)

    idle.await_whole()
    with connect(lost[0]) as connection:
        channel = connection.channel()
        assert [int(channel.basic_get("q", True)[2]) for _ in range(100)] == list(range(100))


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGTERM])
def test_the_events_of_a_nodes_end_reach_the_queues_that_it_has_led(idle, ending):
    idle.options += ["--event-exchange", "/"]
    for index in range(3):
        idle.start(index)
    idle.await_whole()
    names = [f"events{it}" for it in range(6)]
    channel = connect(0).channel()
    for name in names:
        channel.queue_declare(name, durable=True)
        channel.queue_bind(name, "amq.rabbitmq.event", "queue.deleted")
    assert 2 in {number(it["leader"]) for it in queues(idle, 0).values()}
    owner = connect(2).channel()
    owned = sorted(owner.queue_declare("", exclusive=True).method.queue for _ in range(5))
    idle.end(2, ending)
    for name in names:
        eventually(lambda it=name: channel.queue_declare(it, passive=True).method.message_count >= 5, name)
        assert sorted(channel.basic_get(name, True)[1].headers["name"] for _ in owned) == owned
        assert channel.basic_get(name)[0] is None
