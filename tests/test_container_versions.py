"""Which image a version names. No engine is needed."""

import pytest

from unimq.testing.containers import DockerServer
from unimq.testing.server import Options
from unimq_activemq.container import recipe


@pytest.mark.parametrize(
    ("repository", "tags"),
    [
        ("apache/activemq-classic", ["5.17.7", "5.19.2", "6.0.0", "6.1.8", "6.2.0"]),
        ("apache/activemq", ["5.19.3", "5.19.10", "6.2.1", "6.10.0", "7.0.0", "latest"]),
    ],
)
def test_activemq_version_is_sought_where_it_was_published(repository, tags):
    images = [DockerServer(Options(version=tag), recipe).image for tag in tags]
    assert images == [f"{repository}:{tag}" for tag in tags]
