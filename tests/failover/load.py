"""Publishers and consumers on every node, and the verdict on what they have seen."""

import collections
import contextlib
import itertools
import threading
import time

import pika
from machines import PASSWORD, USER, eventually, host

QUEUES = {f"q{number}": kind for number, kind in enumerate(["quorum", "classic"] * 3)}


def connect(index, **more):
    login = pika.PlainCredentials(USER, PASSWORD)
    options = pika.ConnectionParameters(host(index), credentials=login, heartbeat=10, stack_timeout=3, **more)
    return pika.BlockingConnection(options)


class Client(threading.Thread):
    """It uses its own node whenever that answers, and otherwise the next."""

    def __init__(self, node, nodes, work):
        super().__init__(daemon=True)
        self.node, self.nodes, self.work = node, nodes, work
        self.is_on, self.losses, self.longest_pause, self.last = True, 0, 0.0, None
        self.start()

    def note_progress(self):
        now = time.monotonic()
        self.longest_pause, self.last = max(self.longest_pause, now - (self.last or now)), now

    def run(self):
        while self.is_on:
            for node in [self.node, *self.nodes]:
                try:
                    connection = connect(node)
                except (
                    OSError,
                    pika.exceptions.AMQPError,
                    pika.adapters.utils.connection_workflow.AMQPConnectorException,
                ):
                    time.sleep(0.1)
                    continue
                try:
                    self.work(self, connection)
                except pika.exceptions.AMQPError:
                    self.losses += 1
                with contextlib.suppress(pika.exceptions.AMQPError):
                    connection.close()
                break


class Load:
    """Each node has a publisher that goes round all queues, and the one consumer of two of them."""

    def __init__(self, nodes=range(3)):
        with connect(nodes[0]) as connection:
            channel = connection.channel()
            for queue, kind in QUEUES.items():
                channel.queue_declare(queue, durable=True, arguments={"x-queue-type": kind})
        self.confirmed, self.nacks = set(), collections.Counter()
        self.numbers, self.arrivals = itertools.count(), collections.defaultdict(list)
        self.consumed = {node: list(QUEUES)[at :: len(nodes)] for at, node in enumerate(nodes)}
        self.publishers = [Client(node, nodes, self.publish) for node in nodes]
        self.consumers = [Client(node, nodes, self.consume) for node in nodes]
        self.await_progress()

    def publish(self, client, connection):
        channel, flow = connection.channel(), next(self.numbers)
        channel.confirm_delivery()
        for queue in itertools.takewhile(lambda _: client.is_on, itertools.cycle(QUEUES)):
            message = (queue, flow, next(self.numbers))
            body = f"{flow} {message[2]}".ljust(1000)
            try:
                channel.basic_publish("", queue, body, pika.BasicProperties(delivery_mode=2), True)
            except pika.exceptions.NackError:
                self.nacks[client.node] += 1
            else:
                self.confirmed.add(message)
                client.note_progress()
            connection.sleep(0.003)

    def consume(self, client, connection):
        def take(channel, method, _, body):
            flow, number = map(int, body.split())
            self.arrivals[method.routing_key].append((flow, number, method.redelivered))
            channel.basic_ack(method.delivery_tag)
            client.note_progress()

        channel = connection.channel()
        channel.basic_qos(prefetch_count=50)
        for queue in self.consumed[client.node]:
            channel.basic_consume(queue, take)
        while client.is_on:
            connection.process_data_events(0.2)

    def await_progress(self):
        since = time.monotonic() + 0.5
        clients = self.publishers + self.consumers
        eventually(lambda: all((it.last or 0) > since for it in clients), "every client to go on")

    def missing(self):
        queues = list(self.arrivals.items())
        return self.confirmed - {(queue, *it[:2]) for queue, rows in queues for it in list(rows)}

    def finish(self, unharmed=()):
        """The clients of the `unharmed` nodes must have seen nothing but a pause."""
        self.await_progress()
        others = [it for it in self.publishers + self.consumers if it.node in unharmed]
        pause = max((it.longest_pause for it in others), default=0)
        for client in self.publishers:
            client.is_on = False
            client.join(60)
        eventually(lambda: not self.missing(), "confirmed messages")
        for client in self.consumers:
            client.is_on = False
            client.join(60)
        repeats = 0
        for queue, rows in self.arrivals.items():
            seen, last = set(), {}
            for flow, number, is_redelivered in rows:
                if number in seen:
                    assert is_redelivered, f"{queue} repeated {number} without the flag"
                    repeats += 1
                else:
                    assert number > last.get(flow, -1), f"{queue} gave {number} after {last[flow]}"
                    last[flow] = number
                seen.add(number)
        assert [(it.losses, self.nacks[it.node]) for it in others] == [(0, 0)] * len(others)
        pause = f", longest pause on the other nodes {pause:.3f} s" if others else ""
        print(f" {len(self.confirmed)} confirmed, {repeats} repeated{pause} ", end="")
