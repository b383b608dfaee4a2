"""Measures memory, start-up and recovery with two cores. Each function gives figures by their names in goals.ini."""

import resource
import time
from collections.abc import Callable
from pathlib import Path

from lib import harness
from lib.amqp import Client

TWO_CORES = ("--cores", "2")
# Longer than the broker takes to give back memory that it no longer needs.
SETTLE_SECONDS = 4

MAKERS: dict[str, Callable[[harness.Leveret, int], object]] = {
    "connections": lambda broker, _: Client(broker.port),
    "queues": lambda broker, n: broker.client.declare(f"queue-{n}"),
    "bindings": lambda broker, n: broker.client.bind("bound", "amq.topic", f"user.{n}.#"),
}


def resting_mib(broker: harness.Broker) -> float:
    time.sleep(SETTLE_SECONDS)
    pages = Path(f"/proc/{broker.pid}/statm").read_text().split()[1]
    return int(pages) * resource.getpagesize() / 2**20


def fill(broker: harness.Leveret, count: int) -> None:
    harness.generate(*broker.flags(), "-y", 0, "-u", "backlog", "-C", count, "-f", "persistent", "-c", 50000)


def check_holds(broker: harness.Leveret, count: int) -> None:
    if (stored := broker.client.declare("backlog", durable=True)) != count:
        raise SystemExit(f"the queue has {stored:,} messages, not {count:,}")


def idle() -> dict[str, float]:
    with harness.leveret(*TWO_CORES) as broker:
        mib, before = resting_mib(broker), harness.cpu_seconds(broker.pid)
        time.sleep(5)
        return {"Idle, MiB": mib, "Idle, % of a CPU": (harness.cpu_seconds(broker.pid) - before) / 5 * 100}


def objects(kind: str) -> dict[str, float]:
    with harness.leveret(*TWO_CORES) as broker:
        broker.client.declare("bound")
        before, figures = resting_mib(broker), {}
        kept: list[object] = []
        for count in 1000, 10_000:
            kept += [MAKERS[kind](broker, n) for n in range(len(kept), count)]
            figures[f"MiB for each 1,000 {kind}, at {count:,}"] = (resting_mib(broker) - before) * 1000 / count
        return figures


def backlog() -> dict[str, float]:
    with harness.leveret(*TWO_CORES) as broker:
        before = resting_mib(broker)
        fill(broker, 100_000_000)
        check_holds(broker, 100_000_000)
        return {"100 million small messages at rest, MiB above idle": resting_mib(broker) - before}


def launches() -> dict[str, float]:
    with harness.leveret(*TWO_CORES) as broker:
        fresh_ms = broker.start_ms
        fill(broker, 10_000_000)
        broker.kill()
        broker.start()
        check_holds(broker, 10_000_000)
        crashed = "Launch until serving after a crash with 10 million stored, ms"
        return {"Launch until serving, ms": fresh_ms, crashed: broker.start_ms}
