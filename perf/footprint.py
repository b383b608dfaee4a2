#!/usr/bin/env python3
"""Measures what is not a message rate: memory, start-up, recovery, binds and connections.

  perf/footprint [idle] [objects] [churn] [backlog] [restart]

The default is all. LEVERET names the binary (default: target/release/leveret). Data goes under
TMPDIR (default: /var/tmp), where `backlog` needs 8 GB.
"""

import os
import re
import resource
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from wire import LEVERET, Client

# Longer than the broker takes to give back memory that it no longer needs.
SETTLE_SECONDS = 4


class Broker:
    def __init__(self, data: str) -> None:
        self.data = data
        self.start()

    def start(self) -> None:
        """Sets start_ms to the time from launch until a client has a channel."""
        began = time.monotonic()
        options = ["--listen", "127.0.0.1:0", "--http", "127.0.0.1:0", "--cores", "2"]
        self.process = subprocess.Popen(
            [LEVERET, "serve", *options, "--data-dir", self.data], stderr=subprocess.PIPE, text=True
        )
        log = self.process.stderr or ()
        ports = (re.search(r"listening for AMQP on .*:(\d+)", line) for line in log)
        self.port = int((next(filter(None, ports), None) or sys.exit("the broker did not start"))[1])
        threading.Thread(target=lambda: sum(1 for _ in log), daemon=True).start()
        self.client = Client(self.port)
        self.start_ms = (time.monotonic() - began) * 1000

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def resting_mib(self) -> float:
        time.sleep(SETTLE_SECONDS)
        pages = Path(f"/proc/{self.process.pid}/statm").read_text().split()[1]
        return int(pages) * resource.getpagesize() / 2**20

    def cpu_seconds(self) -> float:
        threads = Path(f"/proc/{self.process.pid}/task").glob("*/schedstat")
        return sum(int(thread.read_text().split()[0]) for thread in threads) / 1e9

    def fill(self, count: int) -> None:
        uri = f"amqp://127.0.0.1:{self.port}"
        flags = ["-y", "0", "-u", "backlog", "-C", str(count), "-f", "persistent", "-c", "50000"]
        subprocess.run([LEVERET, "perf", "--uri", uri, *flags], check=True, capture_output=True)


@contextmanager
def fresh() -> Iterator[Broker]:
    with tempfile.TemporaryDirectory(dir=os.environ.get("TMPDIR", "/var/tmp")) as data:
        broker = Broker(data)
        try:
            yield broker
        finally:
            broker.kill()


def idle() -> None:
    with fresh() as broker:
        mib, before = broker.resting_mib(), broker.cpu_seconds()
        time.sleep(5)
        share = (broker.cpu_seconds() - before) / 5
        print(f"idle: {mib:.1f} MiB, {share:.2%} of a CPU, serving {broker.start_ms:.0f} ms after launch")


def objects() -> None:
    kinds: dict[str, Callable[[Broker, int], object]] = {
        "connections": lambda broker, _: Client(broker.port),
        "queues": lambda broker, n: broker.client.declare(f"queue-{n}"),
        "bindings": lambda broker, n: broker.client.bind("bound", "amq.topic", f"user.{n}.#"),
    }
    for kind, make in kinds.items():
        with fresh() as broker:
            broker.client.declare("bound")
            before = broker.resting_mib()
            kept: list[object] = []
            for thousands in (1, 10):
                kept += [make(broker, n) for n in range(len(kept), thousands * 1000)]
                each = (broker.resting_mib() - before) / thousands
                print(f"{kind}, at {thousands},000: {each:.2f} MiB for each 1,000")


def churn() -> None:
    with fresh() as broker:
        broker.client.declare("transient")
        broker.client.declare("durable", durable=True)
        kinds: dict[str, Callable[[int], None]] = {
            "transient binds": lambda n: broker.client.bind("transient", "amq.direct", str(n)),
            "durable binds": lambda n: broker.client.bind("durable", "amq.direct", str(n)),
            "connections opened and closed": lambda _: Client(broker.port).close(),
        }
        for kind, act in kinds.items():
            began = time.monotonic()
            for n in range(5000):
                act(n)
            print(f"{kind}: {5000 / (time.monotonic() - began):,.0f} a second")


def backlog() -> None:
    with fresh() as broker:
        before = broker.resting_mib()
        broker.fill(100_000_000)
        above = broker.resting_mib() - before
        print(f"{broker.client.declare('backlog', True):,} messages at rest: {above:.1f} MiB above idle")


def restart() -> None:
    with fresh() as broker:
        broker.fill(10_000_000)
        broker.kill()
        broker.start()
        stored = broker.client.declare("backlog", True)
        print(f"after kill -9 with {stored:,} stored: serving {broker.start_ms:.0f} ms after launch")


if __name__ == "__main__":
    rows = {row.__name__: row for row in (idle, objects, churn, backlog, restart)}
    if not set(sys.argv[1:]) <= set(rows):
        sys.exit(__doc__)
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    for name in sys.argv[1:] or rows:
        rows[name]()
