"""What the measuring scripts share: brokers to start, runs of the generator, and figures as text."""

import json
import os
import re
import resource
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lib.amqp import Client

PERF = Path(__file__).resolve().parents[1]
LEVERET = os.environ.get("LEVERET", str(PERF.parent / "target/release/leveret"))
SCRATCH = os.environ.get("TMPDIR", "/var/tmp")
# As `leveret perf` places them.
BROKER_CPU, CLIENT_CPU = min(os.sched_getaffinity(0)), max(os.sched_getaffinity(0))


def open_files_freely() -> None:
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def cpu_seconds(pid: int) -> float:
    # The id of a process's CPU clock, as clock_getcpuclockid(3) makes it.
    return time.clock_gettime(~pid << 3 | 2)


@dataclass
class Run:
    """One run, as `leveret perf --json` gives it."""

    fields: dict[str, Any]

    @property
    def rate(self) -> float:
        workload = self.fields["workload"]
        kind = "operation" if workload["churn"] else "delivery" if workload["consumers"] else "publish"
        return float(self.fields[f"{kind}_rate"])

    @property
    def cpu(self) -> float:
        """The broker's share of a core."""
        return float(self.fields["broker_cpu"])

    @property
    def nanos_each(self) -> float:
        return self.cpu * 1e9 / self.rate

    @property
    def latency(self) -> dict[str, Any]:
        return dict(self.fields["round_trip_latency"] or self.fields["delivery_latency"])


class RunFailed(SystemExit):
    """A run failed or breached a check. Unless it is caught, it ends the script with the cause."""


def generate(*arguments: object, generator: str = LEVERET) -> Run:
    """Runs `leveret perf`."""
    with tempfile.NamedTemporaryFile() as results:
        place = ["--cpus", str(CLIENT_CPU), "--scratch", SCRATCH]
        command = [generator, "perf", *map(str, arguments), *place, "--json", results.name]
        ended = subprocess.run(command, capture_output=True, text=True, check=False)
        if ended.returncode:
            raise RunFailed(f"{' '.join(command)}\n{ended.stdout}{ended.stderr}")
        run = Run(json.load(results)["runs"][0])
        if not run.rate:
            raise RunFailed(f"{' '.join(command)}\nNothing moved in the measured time.")
        return run


@dataclass
class Broker:
    pid: int
    port: int
    http_port: int
    metrics_port: int

    def flags(self, uri: str = "") -> list[str]:
        """How `leveret perf` reaches it and records its CPU."""
        return ["--uri", uri or f"amqp://127.0.0.1:{self.port}", "--broker-pid", str(self.pid)]

    def calm(self) -> None:
        """Waits until it has finished tidying up, which would slow the next broker on its CPU."""
        for _ in range(300):
            before = cpu_seconds(self.pid)
            time.sleep(0.05)
            if cpu_seconds(self.pid) - before < 0.005:
                return


class Leveret(Broker):
    def __init__(self, data: str, options: Sequence[str]) -> None:
        places = [word for name in ("listen", "http", "metrics") for word in (f"--{name}", "127.0.0.1:0")]
        self.command = [LEVERET, "serve", *places, "--data-dir", data, *options]
        self.start()

    def start(self) -> None:
        """Sets start_ms to the time from launch until a client has a channel."""
        began = time.monotonic()
        self.process = subprocess.Popen(self.command, stderr=subprocess.PIPE, text=True)
        log, lines = self.process.stderr or (), ""
        for line in log:
            lines += line
            if "Server startup complete" in line:
                break
        else:
            sys.exit(f"the broker did not start:\n{lines}")
        threading.Thread(target=lambda: sum(1 for _ in log), daemon=True).start()
        ports = {what: int(port) for what, port in re.findall(r"listening for (\w+) on .*:(\d+)", lines)}
        super().__init__(self.process.pid, ports["AMQP"], ports["HTTP"], ports["metrics"])
        self.client = Client(self.port)
        self.start_ms = (time.monotonic() - began) * 1000

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()


@contextmanager
def leveret(*options: str) -> Iterator[Leveret]:
    """A fresh leveret, by default on one core."""
    with tempfile.TemporaryDirectory(dir=SCRATCH) as data:
        broker = Leveret(data, options or ["--cores", "1", "--cpus", str(BROKER_CPU)])
        try:
            yield broker
        finally:
            broker.kill()


@contextmanager
def rabbitmq(port: int, has_management: bool = False, settings: str = "") -> Iterator[Broker]:
    """A fresh RabbitMQ on the broker's CPU. Its metrics come with its management API."""
    environment = {**os.environ, "CPUS": str(BROKER_CPU), "MANAGEMENT": str(int(has_management))}

    def script(verb: str) -> str:
        command = [str(PERF.parent / "scripts/rabbitmq"), verb, str(port)]
        ended = subprocess.run(command, env={**environment, "EXTRA_CONF": settings}, stdout=subprocess.PIPE, text=True)
        return ended.stdout

    if script("pid"):
        sys.exit(f"a RabbitMQ runs on port {port} already: choose another with --port")
    try:
        if not script("start"):
            sys.exit("RabbitMQ did not start")
        yield Broker(int(script("pid")), port, port + 10000, port + 10001)
    finally:
        script("wipe")


def digits(value: float) -> str:
    """Three significant digits."""
    return f"{value:,.0f}" if value >= 99.95 else f"{value:.1f}" if value >= 9.995 else f"{value:.2f}"


def scaled(value: float, units: Sequence[str] = ("", "k", "M", "G")) -> str:
    if value >= 999.5 and len(units) > 1:
        return scaled(value / 1000, units[1:])
    return f"{digits(value)} {units[0]}".strip()


def duration(nanos: float) -> str:
    return scaled(nanos, ("ns", "µs", "ms", "s"))


def table(rows: Sequence[dict[str, str]]) -> str:
    """Markdown, with a column for each key that any row has. The first holds names."""
    head = list(dict.fromkeys(key for row in rows for key in row))
    head = [key for key in head if any(row.get(key) for row in rows)]
    lines = [f"| {' | '.join(cells)} |" for cells in [head, *([row.get(key, "") for key in head] for row in rows)]]
    return "\n".join([lines[0], "|---|" + "--:|" * (len(head) - 1), *lines[1:]])
