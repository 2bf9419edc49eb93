"""A program that removes the containers with a label once their owner is dead.

Usage: python -m unimq.testing.reaper OWNER_PID LABEL. Unlike testcontainers' Ryuk it needs no image.
"""

import signal
import sys

from unimq.testing.janitor import wait_for


def main(owner: int, label: str) -> None:
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    wait_for(owner)
    from testcontainers.core.docker_client import DockerClient  # slow, and seldom needed

    for container in DockerClient().client.containers.list(all=True, filters={"label": label}):
        container.remove(force=True, v=True)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
