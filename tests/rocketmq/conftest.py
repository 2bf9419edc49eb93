import os
from contextlib import ExitStack, closing

import pytest
from rocketmq_rig import SETTINGS, Rig

from unimq._engine.connections import Connector
from unimq.port import Deadline
from unimq.testing import start


@pytest.fixture(scope="module")
def rig():
    with start("rocketmq", credentials=("root", "secret"), settings=SETTINGS) as server:
        rig = Rig(server)
        with rig.masters() as [channel]:
            rig.add_user(channel)
        yield rig


@pytest.fixture
def name():
    return os.urandom(6).hex()


@pytest.fixture
def port():
    """Opens the adapter's own connections."""
    with ExitStack() as stack:
        yield lambda url: stack.enter_context(closing(Connector(url).open(Deadline(90))))
