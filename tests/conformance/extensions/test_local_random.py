"""The x-local-random exchange, on one node."""

from kit import seq
from kit.amqp import refused

KIND = "x-local-random"


def test_each_message_goes_to_one_queue_whatever_its_key(ch):
    x = ch.exchange(KIND)
    queues = [ch.bound(x) for _ in range(3)]
    ch.publish(x, "same", *seq(150))
    shares = [ch.drain(q) for q in queues]
    assert all(shares) and sorted(int(body) for share in shares for body in share) == list(range(150))


def test_a_binding_has_no_key(ch):
    x = ch.exchange(KIND)
    with refused(406, "Non empty binding"):
        ch.bound(x, "key")
