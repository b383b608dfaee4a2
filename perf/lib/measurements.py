"""Makes the runs behind each part of perf/targets. Brokers take turns, so that noise falls on all alike."""

import subprocess
import sys
import uuid
from collections.abc import Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import quote

from lib import footprint, harness

# The runs of each workload against each side, and each footprint's values.
Runs = dict[str, dict[str, list[harness.Run]]]
Values = dict[str, list[float]]

# On one CPU, so that the generator keeps the other to itself.
TWO_SHARDS = ["--uri", "leveret", "--broker-cpus", f"{harness.BROKER_CPU},{harness.BROKER_CPU}"]
STARTED = {
    "leveret": ["--uri", "leveret"],
    "busy-poll": ["--uri", "leveret", "--serve-options=--busy-poll"],
    "two-shards": TWO_SHARDS,
    # The clients would otherwise join their queue, and nothing would cross.
    "crossing": [*TWO_SHARDS, "--serve-options=--fixed-connections"],
    "relay": ["--uri", "relay"],
    "disk": ["--uri", "disk"],
}
# RabbitMQ takes minutes to set these up and to remove them, so it gets an easier size.
SMALLER = {
    "keys-10k": "--queues 500 --consumers 500 --keys 500",
    "keys-50": "--bindings 500 --keys 500",
    "topic-100k": "--bindings 1000 --keys 1000",
    "idle-10k": "--idle 1000",
    "trickle-10k": "--queues 500 --consumers 500 --producers 500 --rate 10",
}
NEEDS_PLUGIN = {"delayed"}
BACKLOG_MESSAGES = 200_000


class Survey:
    def __init__(self, rabbitmq: harness.Broker, tls_uri: str, seconds: float | None) -> None:
        self.rabbitmq, self.tls_uri, self.seconds = rabbitmq, tls_uri, seconds
        self.failures: list[str] = []

    def run(self, file: Path, side: str, seconds: float) -> harness.Run:
        flags = STARTED.get(side)
        if flags is None:
            flags = self.rabbitmq.flags(self.tls_uri if file.stem == "tls" else "")
            flags += SMALLER.get(file.stem, "").split()
        run = harness.generate(file, *flags, "--time", self.seconds or seconds, "--warmup", 0.3)
        print(f"{file.stem} on {side}: {harness.scaled(run.rate)} a second", file=sys.stderr)
        if side not in STARTED:
            self.rabbitmq.calm()
        return run

    def series(self, sides_of: dict[Path, Iterable[str]], repeat: int, seconds: float) -> Runs:
        runs: Runs = {}
        for file, sides in sides_of.items():
            usable = [side for side in dict.fromkeys(sides) if side in STARTED or file.stem not in NEEDS_PLUGIN]
            measured: dict[str, list[harness.Run]] = {side: [] for side in usable}
            try:
                for side in usable * repeat:
                    measured[side].append(self.run(file, side, seconds))
                runs[file.stem] = measured
            except harness.RunFailed as failure:
                self.failures.append(str(failure))
        return runs

    def backlogs(self, repeat: int) -> Runs:
        phases = {"backlog-fill": "-y 0 -c 5000 -C", "backlog-drain": "-x 0 -q 1000 -D"}
        runs: Runs = {phase: {} for phase in phases}
        with harness.leveret() as ours:
            for side, broker in [("leveret", ours), ("rabbitmq", self.rabbitmq)] * repeat:
                # More for leveret, or its runs would be over before they could be timed.
                count, queue = BACKLOG_MESSAGES * (10 if broker is ours else 1), f"backlog-{uuid.uuid4()}"
                for phase, flags in phases.items():
                    run = harness.generate(*broker.flags(), "-u", queue, "-s", 256, *flags.split(), count)
                    runs[phase].setdefault(side, []).append(run)
                broker.calm()
        return runs


@contextmanager
def beside_rabbitmq(port: int, seconds: float | None) -> Iterator[Survey]:
    """Starts a RabbitMQ on the port, with TLS on the next."""
    with ExitStack() as stack:
        folder = stack.enter_context(TemporaryDirectory())
        cert, key = f"{folder}/cert.pem", f"{folder}/key.pem"
        request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -subj /CN=rabbitmq"
        extensions = "-addext basicConstraints=CA:FALSE -addext subjectAltName=IP:127.0.0.1"
        command = ["openssl", *request.split(), *extensions.split(), "-out", cert, "-keyout", key]
        subprocess.run(command, capture_output=True, check=True)
        settings = f"listeners.ssl.1 = 127.0.0.1:{port + 1}\nssl_options.certfile = {cert}\nssl_options.keyfile = {key}"
        broker = stack.enter_context(harness.rabbitmq(port, settings=f"{settings}\nssl_options.verify = verify_none"))
        broker.calm()
        yield Survey(broker, f"amqps://127.0.0.1:{port + 1}?cacertfile={quote(cert)}", seconds)


def footprints(repeat: int) -> Values:
    measured = [footprint.launches() for _ in range(repeat)]
    # Memory does not depend on speed, so these share their waiting. Each process has its own limit on files.
    with ProcessPoolExecutor(4 * repeat) as pool:
        jobs = [pool.submit(footprint.idle) for _ in range(repeat)]
        jobs += [pool.submit(footprint.objects, kind) for kind in list(footprint.MAKERS) * repeat]
        measured += [job.result() for job in jobs]
    # Once, since it writes 8 GB.
    measured.append(footprint.backlog())
    values: Values = {}
    for name, value in (figure for figures in measured for figure in figures.items()):
        values.setdefault(name, []).append(value)
    return values
