import signal
import subprocess
import time

import pytest
from machines import LEVERET, OLD_LEVERET, PASSWORD, USER, eventually, host

from load import Load, connect

# Every node leads some queues, and the first leads the catalog too.
each_node = pytest.mark.parametrize("victim", [0, 2])


def others(victim):
    return set(range(3)) - {victim}


@each_node
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM], ids=["kill", "term"])
def test_a_node_ends_and_comes_back(cluster, victim, number):
    load = Load()
    cluster.end(victim, number)
    load.await_progress()
    cluster.start(victim)
    cluster.await_whole()
    load.finish(others(victim))


def test_all_nodes_are_killed_at_once(cluster):
    load = Load()
    for index in range(3):
        cluster.send(index, signal.SIGKILL)
    for index in range(3):
        cluster.end(index)
        cluster.start(index)
    load.finish()


@each_node
def test_a_node_freezes(cluster, victim):
    load = Load()
    cluster.send(victim, signal.SIGSTOP)
    time.sleep(5)
    cluster.send(victim, signal.SIGCONT)
    cluster.await_whole()
    load.finish(others(victim))


@each_node
@pytest.mark.parametrize("ways", ["both", "in", "out"])
def test_a_node_is_cut_off(cluster, victim, ways):
    load = Load()
    for other in others(victim):
        if ways != "out":
            cluster.drop_packets(victim, other)
        if ways != "in":
            cluster.drop_packets(other, victim)
    eventually(lambda: load.publishers[victim].losses, "the node to close its clients")
    load.await_progress()
    cluster.heal()
    cluster.await_whole()
    load.finish(others(victim))


@pytest.mark.parametrize("pair", [(0, 1), (1, 2)])
def test_two_nodes_cannot_talk(cluster, pair):
    load = Load()
    cluster.drop_packets(*pair)
    cluster.drop_packets(*reversed(pair))
    time.sleep(5)
    load.await_progress()
    cluster.heal()
    cluster.await_whole()
    load.finish(set(range(3)) - set(pair))


def test_every_disk_is_wiped_in_turn(cluster):
    load = Load()
    for index in range(3):
        cluster.end(index)
        cluster.wipe(index)
        cluster.start(index)
        cluster.await_whole()
    load.finish()


def test_a_rolling_restart(cluster):
    load = Load()
    for index in range(3):
        cluster.end(index, signal.SIGTERM)
        cluster.start(index)
        cluster.await_whole()
    load.finish()


def perf(node, flags):
    uri = f"amqp://{USER}:{PASSWORD}@{host(node)}"
    command = f"{LEVERET} perf --uri {uri} --queue backlog --quorum-queue --size 16384 {flags}"
    subprocess.run(command.split(), check=True, stdout=subprocess.DEVNULL)


def test_a_follower_misses_ten_times_its_memory(cluster):
    count, load = 10 * 64 * cluster.memory_mebibytes, Load()
    cluster.end(2)
    perf(0, f"--consumers 0 --confirm 200 --pmessages {count}")
    cluster.start(2)
    cluster.await_whole(300)
    # The only copy that has not been through a transfer goes.
    cluster.end(0)
    cluster.wipe(0)
    cluster.end(1, signal.SIGTERM)
    cluster.start(1)
    load.finish()
    with connect(2) as connection:
        assert connection.channel().queue_declare("backlog", passive=True).method.message_count == count
    perf(2, f"--producers 0 --qos 200 --cmessages {count}")


def test_a_single_broker_grows_to_three_nodes_and_five_and_shrinks(idle):
    idle.start(0, listed=(), binary=OLD_LEVERET)
    idle.await_whole()
    perf(0, "--consumers 0 --confirm 200 --pmessages 2000")
    load = Load([0])
    idle.end(0, signal.SIGTERM)
    for nodes in [range(3), range(3, 5)]:
        for index in nodes:
            idle.start(index)
        idle.await_whole()
    load.finish()
    load = Load([2, 3, 4])
    for index in range(2):
        command = f"{LEVERET} cluster remove n{index} --yes --url http://{host(4)}:15672 --user {USER}"
        subprocess.run(command.split(), check=True, env={"LEVERET_PASSWORD": PASSWORD})
        assert idle.processes.pop(index).wait(30) == 1
        idle.await_whole()
    load.finish([2, 3, 4])
    perf(4, "--producers 0 --qos 200 --cmessages 2000")
