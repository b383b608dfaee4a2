import machines
import pytest


@pytest.fixture(scope="session", autouse=True)
def network():
    machines.wire()


@pytest.fixture
def idle(tmp_path):
    """Machines on which nothing runs yet."""
    cluster = machines.Cluster(tmp_path)
    yield cluster
    cluster.close()


@pytest.fixture
def cluster(idle):
    for index in range(3):
        idle.start(index)
    idle.await_whole()
    return idle
