"""A program that makes a folder and a process group, and destroys both when its owner is done or dead.

Usage: janitor.py OWNER_PID PARENT_FOLDER. It prints [folder, group] as JSON, and ends at any input.
"""

import json
import os
import select
import shutil
import signal
import sys
import tempfile
import time


def found_group() -> int:
    """A group lasts only while it has a member, so this puts an idle one in it."""
    reader, writer = os.pipe()
    member = os.fork()
    if member == 0:
        os.close(writer)
        os.read(reader, 1)
        os._exit(0)
    os.setpgid(member, member)
    return member


def wait_for(owner: int) -> None:
    # The end of input is not enough: a forked child of the owner keeps the pipe open.
    while os.getppid() == owner and not select.select([sys.stdin], [], [], 0.1)[0]:
        pass


def remove(folder: str) -> None:
    # A process that was just killed may still finish a write.
    for _ in range(100):
        shutil.rmtree(folder, ignore_errors=True)
        if not os.path.exists(folder):
            return
        time.sleep(0.05)


def main(owner: int, parent: str) -> None:
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    group = found_group()
    folder = tempfile.mkdtemp(prefix="unimq-", dir=parent)
    try:
        print(json.dumps([folder, group]), flush=True)
        wait_for(owner)
    finally:
        os.killpg(group, signal.SIGKILL)
        os.waitpid(group, 0)
        remove(folder)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
