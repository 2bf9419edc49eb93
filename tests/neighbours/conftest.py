import os

import pytest

import unimq

pytest.register_assert_rewrite("every_broker")


@pytest.fixture
def name():
    """A name that no other test uses."""
    return f"t{os.urandom(5).hex()}"


@pytest.fixture
def client(server, name):
    """Dedup is on throughout, so that every test would notice a message mistaken for a duplicate."""
    with unimq.connect(server.url, dedup=f"memory://{name}") as client:
        yield client


@pytest.fixture
def group(client, name):
    return client.topic(name).group("python")
