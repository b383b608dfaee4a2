"""A real Celery worker (prefork, with mingle, gossip and events) and the rpc:// result backend.

On a quorum queue Celery moves delays into the broker: a ladder of 28 quorum queues and topic
exchanges, joined by exchange bindings, message TTLs and dead-lettering.
"""

import os
import subprocess
import sys
import time
import uuid
from datetime import datetime, timedelta, timezone

import pytest
from celery.exceptions import TaskRevokedError

import jobs

WAIT = 20
WORKER = "worker@test"
classic_only = pytest.mark.parametrize("app", ["classic"], indirect=True)


@pytest.fixture(scope="module")
def workers():
    """Starts one worker for each queue type, on first use."""
    started = {}

    def start(queue_type):
        if queue_type not in started:
            name = f"jobs-{uuid.uuid4().hex[:8]}"
            env = {**os.environ, "JOBS_NAME": name, "JOBS_QUEUE_TYPE": queue_type}
            app = jobs.make_app(name, queue_type)
            with app.connection() as connection:
                connection.connect()
            started[queue_type] = app, subprocess.Popen([sys.executable, jobs.__file__], env=env)
            while not app.control.ping([WORKER], timeout=0.5):
                assert started[queue_type][1].poll() is None, "the worker exited"
        app, worker = started[queue_type]
        assert worker.poll() is None, "the worker exited"
        return app

    yield start
    for _, worker in started.values():
        worker.terminate()
    for app, worker in started.values():
        worker.wait(WAIT)
        with app.connection() as connection:
            connection.default_channel.queue_delete(app.main)
            connection.default_channel.exchange_delete(app.main)


@pytest.fixture(params=["classic", "quorum"])
def app(request, workers):
    return workers(request.param)


def test_result(app):
    assert app.tasks["add"].delay(2, 3).get(WAIT) == 5


def test_many_results(app):
    results = [app.tasks["add"].delay(n, n) for n in range(100)]
    assert [result.get(WAIT) for result in results] == list(range(0, 200, 2))


def test_retry(app):
    assert app.tasks["third_time_lucky"].delay().get(WAIT) == 2


def test_eta(app):
    due = datetime.now(timezone.utc) + timedelta(seconds=3)
    # The ladder counts whole seconds and rounds down.
    assert app.tasks["clock"].apply_async(eta=due).get(WAIT) > due.timestamp() - 1.1


def test_task_is_redelivered_when_its_process_dies(app):
    assert app.tasks["die_once"].delay().get(WAIT) == "redelivered"


def test_inspect_ping(app):
    assert app.control.inspect([WORKER], timeout=WAIT).ping() == {WORKER: {"ok": "pong"}}


@classic_only
def test_failure(app):
    with pytest.raises(ValueError, match="as asked"):
        app.tasks["fail"].delay().get(WAIT)


@classic_only
def test_large_argument(app):
    text = "x" * 2_000_000
    assert app.tasks["add"].delay(text, "y").get(WAIT) == text + "y"


@classic_only
def test_chain(app):
    add = app.tasks["add"]
    assert (add.s(1, 2) | add.s(3) | add.s(4)).delay().get(WAIT) == 10


@classic_only
def test_revoke(app):
    result = app.tasks["clock"].apply_async(countdown=2)
    result.revoke()
    with pytest.raises(TaskRevokedError):
        result.get(WAIT)


@classic_only
def test_priority_after_a_pause(app):
    assert app.control.cancel_consumer(app.main, destination=[WORKER], reply=True, timeout=WAIT)
    time.sleep(0.5)
    low, high, middle = (app.tasks["clock"].apply_async(priority=p) for p in (1, 9, 5))
    assert app.control.add_consumer(app.main, destination=[WORKER], reply=True, timeout=WAIT)
    assert high.get(WAIT) < middle.get(WAIT) < low.get(WAIT)


@classic_only
def test_events(app):
    results = []
    with app.connection() as connection:
        receiver = app.events.Receiver(
            connection, handlers={"task-succeeded": lambda event: results.append(event["result"])}
        )
        with receiver.consumer_context(wakeup=False) as (listening, _, _):
            app.tasks["add"].delay(400, 20).get(WAIT)
            while "420" not in results:
                listening.drain_events(timeout=WAIT)
