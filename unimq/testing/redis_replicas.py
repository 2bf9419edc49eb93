"""What the recipes for Sentinel and for Cluster share."""

from abc import abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any

from unimq import Unavailable
from unimq.testing.local import LocalNode
from unimq.testing.redis_server import RedisServer, quoted

#: Sends a command to the Redis on a port.
Ask = Callable[..., Any]

#: How long a node may be silent. Less would let a busy machine fail over by itself.
DOWN_AFTER_MS = 3000
REPLICATION = (
    "appendonly yes",
    "repl-diskless-sync-delay 0",
    "repl-ping-replica-period 1",
)


def check_in_sync(ask: Ask, primary: int, replica: int) -> None:
    role, _, *rest = ask(replica, "ROLE")
    if role != "slave" or rest[:2] != [primary, "connected"]:
        raise Unavailable(f"the Redis on port {replica} does not follow the one on port {primary} yet")
    # A primary sends no writes until the replica has acknowledged the first copy.
    role, _, *rest = ask(primary, "ROLE")
    if role != "master" or not any(int(port) == replica and int(offset) for _, port, offset in rest[0]):
        raise Unavailable(f"the Redis on port {replica} has acknowledged nothing yet")


class _Member(LocalNode):
    def __init__(self, server: "ReplicatedRedis", index: int) -> None:
        super().__init__(
            server.nodes[index].process, lambda: server.wait_until(lambda: server.ping_node(index))
        )
        self._server = server
        self._index = index

    def restart(self) -> None:
        self.process.terminate()
        # A primary that came back before the failover would overwrite its replica with what it had on disk.
        self._server.wait_until(lambda: self._server.check_replaced(self._index))
        super().restart()

    def thaw(self) -> None:
        was_frozen = self.frozen
        super().thaw()
        # Sentinel takes ten seconds to demote it. Another failover in that time would promote its old data.
        if was_frozen and self._server.is_deposed(self._index):
            self._wait_until_back()

    def relaunch(self) -> None:
        self._server.prepare(self._index)
        super().relaunch()


class ReplicatedRedis(RedisServer):
    #: Each node's port.
    node_ports: list[int]

    @abstractmethod
    def check_replaced(self, index: int) -> None:
        """Raise `unimq.Error` while this node, which has been stopped, is a primary that can be replaced."""

    def is_deposed(self, index: int) -> bool:
        """Whether a running node has taken over from this one, which may not know that yet."""
        return False

    def prepare(self, index: int) -> None:
        """Called before a node is run again."""

    def configure_node(self, index: int, *lines: str) -> Path:
        """The nodes share a working directory, so each has file names of its own."""
        files = [f"dbfilename redis-{index}.rdb", f"appenddirname redis-{index}"]
        login = zip(("masteruser", "masterauth"), self.options.credentials or (), strict=False)
        lines = (*REPLICATION, *files, *(f"{name} {quoted(value)}" for name, value in login), *lines)
        return self.configure(f"redis-{index}", self.node_ports[index], *lines)

    def spawn_node(self, index: int, config: Path) -> None:
        self.spawn(f"redis-{index}", [self.program(), config], self.node_ports[index])
        self._nodes[index] = _Member(self, index)

    def running_ports(self) -> list[int]:
        nodes = zip(self.node_ports, self.nodes, strict=True)
        return [port for port, node in nodes if node.is_running and not node.process.dismissed]

    def node_at(self, port: int) -> LocalNode:
        return self.nodes[self.node_ports.index(port)]
