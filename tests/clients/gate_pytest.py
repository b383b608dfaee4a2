"""The runner's pytest plugin: selects tests, limits their time, keeps them on loopback, reports."""

import json
import os
import signal
import sys
from pathlib import Path

import pytest

JOB = json.loads(Path(os.environ["GATE_JOB"]).read_text())
LOOPBACK = {"127.0.0.1", "::1", "localhost"}
failures = {}


def loopback_only(event, args):
    if event == "socket.connect" and isinstance(args[1], tuple):
        host = args[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname") and args[0]:
        host = args[0]
    else:
        return
    if host not in LOOPBACK:
        raise PermissionError(f"{host} is not loopback")


sys.addaudithook(loopback_only)


def report(test, outcome):
    with open(JOB["out"], "a") as out:
        print(json.dumps([test, outcome]), file=out)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    if JOB["tests"] is None:
        for item in items:
            report(item.nodeid, "collected")
    wanted = set(JOB["tests"] or ())
    items[:] = [item for item in items if item.nodeid in wanted]


def time_limited():
    # The alarm repeats because event loops and clean-up code may swallow the first one.
    signal.signal(signal.SIGALRM, lambda *_: pytest.fail("timed out"))
    signal.setitimer(signal.ITIMER_REAL, JOB["seconds"], 1)
    try:
        return (yield)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup():
    return (yield from time_limited())


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    return (yield from time_limited())


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown():
    return (yield from time_limited())


def pytest_runtest_logreport(report):
    if not report.passed:
        crash = getattr(report.longrepr, "reprcrash", None)
        why = crash.message if crash else report.outcome
        failures.setdefault(report.nodeid, why.partition("\n")[0])


def pytest_runtest_logfinish(nodeid):
    report(nodeid, failures.get(nodeid, "passed"))


@pytest.hookimpl(trylast=True)
def pytest_unconfigure():
    # A failed test can leave a client thread behind that would block the exit.
    sys.stdout.flush()
    os._exit(0)
