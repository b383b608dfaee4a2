"""The runner: installs suites, runs the expected tests of each and compares. Standard library only."""

import argparse
import contextlib
import dataclasses
import fcntl
import hashlib
import inspect
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

HERE = Path(__file__).resolve().parent
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "leveret-clients"
HOST = "127.0.0.1"
PASSED = "passed"


class Unusable(Exception):
    """The run cannot be judged: no broker, or a suite that would not install."""


@dataclasses.dataclass
class Run:
    """One suite against one broker."""

    port: int
    http_port: int
    log: Path
    test_seconds: float
    deadline: float

    @property
    def url(self):
        return f"amqp://guest:guest@{HOST}:{self.port}"

    @property
    def time_left(self):
        return self.deadline - time.monotonic()

    def call(self, argv, seconds, cwd=None, env=None):
        """Returns (exit status or None on time-out, output). Nothing it started outlives it."""
        env = {
            **{k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")},
            "BROKER_PORT": str(self.port),
            "BROKER_HTTP_PORT": str(self.http_port),
            "BROKER_URL": self.url,
            **{k: str(v) for k, v in (env or {}).items()},
        }
        with self.log.open("a+b") as log:
            start = log.tell()
            child = subprocess.Popen(
                argv, cwd=cwd, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
            )
            try:
                status = child.wait(min(seconds, self.time_left))
            except subprocess.TimeoutExpired:
                status = None
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(child.pid, signal.SIGKILL)
                child.wait()
            log.seek(start)
            return status, log.read().decode(errors="replace")


class Suite:
    """Subclasses give `install`, `collect`, and either `run_one` or `run`."""

    name = ""
    leave_out = ()  # patterns of test ids that are never started
    needs_http = False
    test_seconds = 30
    suite_seconds = 300

    @property
    def home(self):
        return CACHE / self.name

    def install(self):
        """Fills `self.home`, which starts empty."""
        raise NotImplementedError

    def collect(self, run):
        """Every test id, without running a test."""
        raise NotImplementedError

    def run_one(self, run, test):
        """PASSED, or one line on why not."""
        raise NotImplementedError

    def run(self, run, tests):
        """{test id: PASSED or why not}. Tests that were not reached are absent."""
        results = {}
        for test in tests:
            if run.time_left <= 0:
                break
            with run.log.open("a") as log:
                print(f"=== {test}", file=log)
            results[test] = self.run_one(run, test)
        return results

    def recipe(self):
        """The text whose change calls for a fresh install."""
        return inspect.getsource(type(self))

    def prepare(self):
        stamp = self.home / "installed"
        digest = hashlib.sha256(self.recipe().encode()).hexdigest()
        if stamp.exists() and stamp.read_text() == digest:
            return
        print(f"{self.name}: installing", flush=True)
        shutil.rmtree(self.home, ignore_errors=True)
        self.home.mkdir(parents=True)
        self.install()
        stamp.write_text(digest)


class Pytest(Suite):
    """A suite run by pytest, from a source distribution or from files in `own/`."""

    sdist = None  # the pinned package whose source distribution holds the tests
    packages = ()
    paths = ()
    options = ()
    constraints = HERE / "constraints.txt"

    @property
    def source(self):
        return self.home / "source"

    def env(self, run):
        return {}

    def recipe(self):
        return super().recipe() + self.constraints.read_text() + sys.version

    def install(self):
        sh(sys.executable, "-m", "venv", self.home / "venv")
        pip = self.home / "venv/bin/pip"
        wanted = [self.sdist] if self.sdist else []
        sh(pip, "install", "-c", self.constraints, "pytest", *wanted, *self.packages)
        if self.sdist:
            sh(pip, "download", "--no-deps", "--no-binary", self.sdist.split("==")[0], "-d", self.home, self.sdist)
            untar(next(self.home.glob("*.tar.gz")), self.source)

    def pytest(self, run, tests):
        with tempfile.TemporaryDirectory() as scratch:
            job, out = Path(scratch, "job"), Path(scratch, "out")
            job.write_text(json.dumps({"tests": tests, "out": str(out), "seconds": run.test_seconds}))
            out.touch()
            run.call(
                [
                    self.home / "venv/bin/python",
                    "-m",
                    "pytest",
                    "-p",
                    "gate_pytest",
                    "-v",
                    "--tb=short",
                    "-p",
                    "no:cacheprovider",
                    "-o",
                    "log_cli=false",
                    "--disable-warnings",
                    "--rootdir",
                    self.source,
                    *self.options,
                    *self.paths,
                ],
                run.time_left,
                cwd=self.source,
                env={"GATE_JOB": job, "PYTHONPATH": HERE, "PYTHONDONTWRITEBYTECODE": 1, **self.env(run)},
            )
            return dict(json.loads(line) for line in out.read_text().splitlines())

    def collect(self, run):
        return list(self.pytest(run, None))

    def run(self, run, tests):
        return self.pytest(run, tests)


def sh(*argv, cwd=None, env=None):
    argv = [str(word) for word in argv]
    try:
        done = subprocess.run(
            argv,
            cwd=cwd,
            env={**os.environ, **(env or {})},
            text=True,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
    except FileNotFoundError:
        raise Unusable(f"{argv[0]} is needed and was not found") from None
    if done.returncode:
        raise Unusable(f"{' '.join(argv)} failed:\n{done.stdout[-3000:]}")
    return done.stdout


def untar(archive, into):
    into.mkdir(parents=True)
    sh("tar", "xf", archive, "--no-same-owner", "--strip-components=1", "-C", into)


def edit(path, old, new):
    """Changes an installed copy, and refuses to go on if the text is not there."""
    text = path.read_text()
    if old not in text:
        raise Unusable(f"{path} no longer holds {old!r}")
    path.write_text(text.replace(old, new))


def apt_options(state):
    """Options that keep apt's lists in `state`, so that it needs no root and changes no system file."""
    for folder in ("lists/partial", "archives/partial"):
        (state / folder).mkdir(parents=True, exist_ok=True)
    return ["-o", f"Dir::State::Lists={state}/lists", "-o", f"Dir::Cache={state}", "-o", "DPkg::Lock::Timeout=300"]


def unpack_debs(root, *packages):
    """Unpacks Debian packages under `root` without installing them."""
    options = apt_options(CACHE / "apt")
    sh("apt-get", *options, "update")
    with tempfile.TemporaryDirectory() as scratch:
        sh("apt-get", *options, "download", *packages, cwd=scratch)
        for deb in Path(scratch).glob("*.deb"):
            sh("dpkg-deb", "-x", deb, root)


def library_path(root):
    return ":".join(str(path) for path in root.glob("usr/lib/*-linux-*"))


def first_match(pattern, output, status):
    """One line on why a test process failed."""
    if status is None:
        return "timed out"
    found = re.search(pattern, output, re.M)
    return found[0].strip() if found else f"exit status {status}"


def check_broker(port):
    try:
        peer = socket.create_connection((HOST, port), 5)
    except OSError as error:
        raise Unusable(f"nothing listens on {HOST}:{port} ({error})") from None
    head = b""
    with peer, contextlib.suppress(OSError):
        peer.sendall(b"AMQP\0\0\x09\x01")
        head = peer.makefile("rb").read(11)
    if head[:3] != b"\x01\0\0" or head[7:] != b"\0\x0a\0\x0a":
        raise Unusable(f"{HOST}:{port} accepts connections but sends no connection.start")


def check_http(port):
    try:
        socket.create_connection((HOST, port), 5).close()
    except OSError as error:
        raise Unusable(f"no management API on {HOST}:{port} ({error})") from None


@contextlib.contextmanager
def no_broker():
    """A port that accepts each connection and closes it."""
    with socket.create_server((HOST, 0)) as server:

        def serve():
            with contextlib.suppress(OSError):
                while True:
                    server.accept()[0].close()

        threading.Thread(target=serve, daemon=True).start()
        yield server.getsockname()[1]
        server.shutdown(socket.SHUT_RDWR)


def new_run(suite, port, http_port, label="", test_seconds=None):
    log = CACHE / "logs" / f"{suite.name}-{label or port}.log"
    log.parent.mkdir(exist_ok=True)
    log.write_text("")
    return Run(port, http_port, log, test_seconds or suite.test_seconds, time.monotonic() + suite.suite_seconds)


def record(suite, args, path):
    """Keeps the tests that fail without a broker and pass twice with one."""
    tests = [
        test
        for test in suite.collect(new_run(suite, args.port, args.http_port))
        if not any(re.search(pattern, test) for pattern in suite.leave_out)
    ]
    with no_broker() as port:
        results = suite.run(new_run(suite, port, port, "no-broker", 3), tests)
    if len(results) < len(tests):
        raise Unusable(f"{suite.name} did not finish its run without a broker")
    for test in tests:
        if results[test] == PASSED:
            print(f"  dropped {test}: passes without a broker")
    tests = [test for test in tests if results[test] != PASSED]
    for label in ("first", "second"):
        results = suite.run(new_run(suite, args.port, args.http_port, label), tests)
        for test in tests:
            if results.get(test) != PASSED:
                print(f"  dropped {test}: {label} run: {results.get(test, 'not run')}")
        tests = [test for test in tests if results.get(test) == PASSED]
    path.write_text("".join(f"{test}\n" for test in tests))
    return len(tests), len(tests)


def judge(suite, args, path):
    tests = [test for test in path.read_text().splitlines() if args.match in test]
    if not tests:
        return 0, 0
    run = new_run(suite, args.port, args.http_port)
    results = suite.run(run, tests)
    missing = [test for test in tests if results.get(test) != PASSED]
    for test in missing:
        print(f"  MISSING {suite.name} {test}: {results.get(test, 'not run')}"[:400])
    if missing:
        print(f"  full output: {run.log}")
    return len(tests) - len(missing), len(tests)


def main(suites, folder):
    """Runs the command line over `suites`, whose lists are in `folder`/expected."""
    by_name = {suite.name: suite for suite in suites}
    parser = argparse.ArgumentParser(epilog="suites: " + " ".join(by_name))
    parser.add_argument("suites", nargs="*", metavar="SUITE", help="default: all")
    parser.add_argument("--port", type=int, default=5672, help="AMQP port on 127.0.0.1")
    parser.add_argument("--http-port", type=int, help="management port; default: PORT+10000")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("-k", dest="match", default="", metavar="TEXT", help="only test ids that hold TEXT")
    mode.add_argument("--install", action="store_true", help="install and stop; needs no broker")
    mode.add_argument("--record", action="store_true", help="rewrite expected/ (against RabbitMQ only)")
    args = parser.parse_args()
    args.http_port = args.http_port or args.port + 10000
    for name in set(args.suites) - set(by_name):
        parser.error(f"no suite {name}; there are: {' '.join(by_name)}")
    chosen = [by_name[name] for name in args.suites or by_name]
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))

    scores = {}
    try:
        if not args.install:
            check_broker(args.port)
            if any(suite.needs_http for suite in chosen):
                check_http(args.http_port)
        CACHE.mkdir(parents=True, exist_ok=True)
        with (CACHE / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            for suite in chosen:
                suite.prepare()
        if args.install:
            return 0
        for suite in chosen:
            start = time.monotonic()
            path = folder / "expected" / f"{suite.name}.txt"
            passed, total = (record if args.record else judge)(suite, args, path)
            if total or not args.match:
                scores[suite.name] = passed, total
                print(f"{suite.name}: {passed}/{total} in {time.monotonic() - start:.0f} s", flush=True)
        if not scores:
            raise Unusable(f"no test id holds {args.match!r}")
    except Unusable as error:
        print(f"clients: {error}", file=sys.stderr)
        return 2
    print(", ".join(f"{name} {passed}/{total}" for name, (passed, total) in scores.items()))
    return 0 if all(0 < passed == total for passed, total in scores.values()) else 1
