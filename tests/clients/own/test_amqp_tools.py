"""The command-line tools of rabbitmq-c, used as a shell script would use them."""

import os
import subprocess
import time
import uuid

import pytest

EMPTY = 2  # amqp-get's exit status on an empty queue


def command(tool, *args, url=os.environ["BROKER_URL"]):
    return [f"{os.environ['AMQP_TOOLS']}/amqp-{tool}", f"--url={url}", *args]


def amqp(tool, *args, stdin=b"", status=0, **options):
    done = subprocess.run(command(tool, *args, **options), input=stdin, capture_output=True, timeout=20)
    assert done.returncode == status, done.stderr
    return done.stderr if status else done.stdout


def get(queue):
    """Publishing is unconfirmed, so a message may take a moment to arrive."""
    for _ in range(50):
        done = subprocess.run(command("get", "-q", queue), capture_output=True, timeout=20)
        if done.returncode != EMPTY:
            break
        time.sleep(0.1)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture
def queue():
    name = f"tools-{uuid.uuid4().hex[:8]}"
    assert amqp("declare-queue", "-d", "-q", name) == f"{name}\n".encode()
    yield name
    amqp("delete-queue", "-q", name)


def test_publish_then_get(queue):
    amqp("publish", "-r", queue, "-p", "-C", "text/plain", "-H", "origin: test", "-b", "hello")
    assert get(queue) == b"hello"
    amqp("get", "-q", queue, status=EMPTY)


def test_body_of_many_frames(queue):
    body = os.urandom(3_000_000)
    amqp("publish", "-r", queue, stdin=body)
    assert get(queue) == body


def test_consume_keeps_order(queue):
    lines = b"".join(b"%d\n" % n for n in range(50))
    amqp("publish", "-r", queue, "-l", stdin=lines)
    assert amqp("consume", "-q", queue, "-c", "50", "-p", "10", "cat") == lines


def test_unacknowledged_message_returns(queue):
    amqp("publish", "-r", queue, "-b", "again")
    amqp("consume", "-q", queue, "-c", "1", "--", "sh", "-c", "cat; exit 1")
    assert get(queue) == b"again"


def test_topic_subscription():
    topic = uuid.uuid4().hex
    consume = command("consume", "-e", "amq.topic", "-r", f"{topic}.*.error", "-c", "1", "cat")
    consumer = subprocess.Popen(consume, stdout=subprocess.PIPE)
    try:
        while consumer.poll() is None:
            amqp("publish", "-e", "amq.topic", "-r", f"{topic}.disk.info", "-b", "info")
            amqp("publish", "-e", "amq.topic", "-r", f"{topic}.disk.error", "-b", "error")
            time.sleep(0.1)
        assert consumer.stdout.read() == b"error"
    finally:
        consumer.kill()


def test_server_names_the_queue():
    name = amqp("declare-queue", "-d", "-q", "").decode().strip()
    assert name.startswith("amq.gen-")
    assert amqp("delete-queue", "-q", name) == b"0\n"


def test_redeclare_must_match(queue):
    error = amqp("declare-queue", "-q", queue, status=1)
    assert b"406" in error and b"PRECONDITION_FAILED - inequivalent arg 'durable'" in error


def test_missing_queue():
    error = amqp("get", "-q", "tools-absent", status=1)
    assert b"404" in error and b"NOT_FOUND - no queue 'tools-absent' in vhost '/'" in error


def test_wrong_password():
    url = os.environ["BROKER_URL"].replace(":guest@", ":wrong@")
    error = amqp("get", "-q", "tools-absent", url=url, status=1)
    assert b"403" in error and b"ACCESS_REFUSED" in error


def test_missing_vhost():
    error = amqp("get", "-q", "tools-absent", url=os.environ["BROKER_URL"] + "/absent", status=1)
    assert b"530" in error and b"NOT_ALLOWED" in error
