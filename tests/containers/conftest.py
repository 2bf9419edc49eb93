import os
import shutil
import subprocess

import pytest


@pytest.fixture
def compose_of():
    """Under a project name of its own, so that it cannot remove the volumes of a developer's stack."""
    has_plugin = subprocess.run(["docker", "compose", "version"], capture_output=True).returncode == 0
    command = ["docker", "compose"] if has_plugin else [shutil.which("docker-compose")]

    def compose(*arguments):
        return subprocess.run([*command, *arguments], stdout=subprocess.PIPE, text=True, check=True).stdout

    def compose_of(*options):
        command.extend([*options, "--project-name", f"unimq-test-{os.urandom(4).hex()}"])
        return compose

    yield compose_of
    print(compose("logs", "--tail=30"))
    compose("down", "--volumes", "--timeout=0")
